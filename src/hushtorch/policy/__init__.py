"""The data owner's policy: every decision on what may leave an owner's worker.

Workers enforce it, so it holds whatever the coordinator sends. Read it in this order.

What an owner can set
    datasets        The policy's keys, and what is public about a data set.

Pointers and shares
    lineage         A taint label beside each value says whose data is in it, and by which ops.
    store, taint    Labels on plain tensors. An op that fails on private data seems to succeed.
    aliasing        Which labels an op's results share, whether or not it fails.
    node            Labels on shares. The holders must agree on a value before they reveal it.
    label_transfer  A label follows its tensor when that is shared or moved.
    join            `JoinService._allowed` says whether a table may be joined with another's.
    enforcement     The two refusals: no release without a grant, no sharing with other parties.
    consent         How a grant is obtained. `ConsentService._decide` says what leaves unasked.
    limits          What is refused with no person: too few rows, or too few owners.
    digests         The one hash behind labels and plans.
    pins            The digests by which an approved plan pins its public operands.
    share_lineage   What a primitive adds to those digests.
    provenance      The rows, columns and steps behind each value. `plain_provenance` puts them on
                    plain tensors.
    release         What an owner is shown. `messages` has the requests for it.
    network         The coordinator's side, which only asks and is not trusted.

Analyses that leave unasked
    analyses        `AnalysisService.verify` says whether a release is the one that was claimed.
    programs        The digests of exact ops that it compares. `replay` gives those that it expects.
    budget          What each data set has spent of its privacy budget.

Federated rounds and secure sums, in `federation`
    owner           `Owner.run_job` says whether a report leaves, and in what form.
    aggregator      `Aggregator._authorize` says whether a sum is opened.
    allowed_code    Only built-in code, and the code that the config names, is run.
    ledger          Earlier reports and sums, so that none can be repeated with a difference.
    limits          `min_rows` and `privacy` for reports. `differences` has what they remember.

The owner's answer, for both
    approval_queue  Asks the owner, and logs each release before it leaves.
    state_folder    The requests, the approved plans and the log, on disk.
    log_entry       The record of each, and a plan's terms.
    hash_chain      How a change to the log shows.
"""
