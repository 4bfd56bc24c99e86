"""One aggregator's side of a secure sum. An `OwnerQuorum` holds if any aggregator is honest.

Rounds  Each owner sends each aggregator a share. The aggregators then tell each other whose shares
        they received.
Bytes   From an owner, a row to the first aggregator and a PRG key to each of the others. From each
        aggregator, a row to the coordinator. `RowRing` describes a row.
Opens   To the coordinator, one sum and who is in it. The sum is over owners that reached every
        aggregator, that were all given the same job and tensors, and whose quorums it meets.
        A job that was summed over some owners is never summed over a different set that overlaps
        them, nor with other owners' columns swapped, as the difference could be one owner's report.
        With `min_rows`, nor may some owners' parts be the same in two sums while too few differ,
        and the owners' own state must come of the same jobs. A metric needs a quorum of its own.
"""

import collections
import contextlib
from collections.abc import Generator, Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, UsageError
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.run_setup import digest_of
from hushtorch.policy.approval_queue import ApprovalQueue
from hushtorch.policy.federation.descriptions import RECIPIENT
from hushtorch.policy.federation.differences import DifferenceLedger
from hushtorch.policy.federation.ledger import Ledger
from hushtorch.policy.release import Release
from hushtorch.ring.prg import KEY_SHAPE
from hushtorch.runtime.transport.base import Payload, decode_reply
from hushtorch.runtime.transport.messages import COORDINATOR, WorkerId
from hushtorch.runtime.transport.tls_transport import TlsTransport

_Shares: TypeAlias = Mapping[WorkerId, wire.ReportShare]
_ORDER_FIX = "Give every file a header, and every config the same `columns` and `classes`"
_OTHER_HISTORIES = (
    "the owners have kept state, such as local layers, from different rounds. Under `min_rows` "
    "that could single one out, so all must be in every round. Start a new run from this model"
)


class Aggregator:
    def __init__(
        self, own_id: WorkerId, transport: TlsTransport, approvals: ApprovalQueue, ledger: Ledger
    ) -> None:
        self._id, self._transport = own_id, transport
        self._approvals, self._ledger = approvals, ledger
        self._differences = DifferenceLedger(approvals.state.folder)
        self.own_share: Payload[wire.ReportShare] | None = None
        """This worker's share of its own report, if it is one of the owners too."""

    def sum(
        self, request: wire.SumRequest, step: int, tensors: Sequence[Tensor]
    ) -> Generator[None, None, wire.SumReply | Payload[wire.SumReply]]:
        """Replies with this aggregator's share of the sum, or with why it is withheld."""
        config, transport = request.sum_config, self._transport
        named = config.aggregators
        is_ordered = step == config.step < request.agreement_step
        if self._id not in named or COORDINATOR in [*named, *request.owners] or not is_ordered:
            raise UsageError(f"{self._id!r} cannot be an aggregator of such a sum")
        received = self._collect(request)
        digests = [(owner, digest_of(each.body)) for owner, each in received.items()]
        peers = [each for each in dict.fromkeys(named) if each != self._id]
        for peer in peers:
            transport.send_reply(peer, request.agreement_step, wire.ReceivedShares(digests))
        yield
        agreed, waiting = {*digests}, {*peers}
        for peer in transport.arrivals(peers, request.agreement_step, request.seconds):
            agreed &= {*transport.reply(peer, request.agreement_step, wire.ReceivedShares).digests}
            waiting.remove(peer)
        if waiting:
            return wire.SumReply(withheld=f"{waiting.pop()!r} missed the deadline")
        shares = {owner: received[owner].body for owner, _ in agreed}
        owners = eligible_owners(shares)
        try:
            self._authorize({owner: shares[owner] for owner in owners}, config.quorum)
        except PrivacyError as refusal:
            is_split = len({*_histories(shares).values()}) > 1 and len(owners) < config.quorum
            return wire.SumReply(withheld=_OTHER_HISTORIES if is_split else str(refusal))
        spec, is_first = received[owners[0]].body.spec, self._id == named[0]
        ring = spec.format.ring
        total = ring.sum_shares((received[owner].tensors[0] for owner in owners), is_first)
        for name in {name for owner in owners for name in shares[owner].undefined}:
            defined = [owner for owner in owners if name not in shares[owner].undefined]
            is_enough = (
                len(defined) >= config.quorum and _with_quorums_met(defined, shares) == defined
            )
            if not is_enough and name in spec.format.wide:
                spec.format.clear(total, name)
        what = f"this aggregator's share of a sum over {', '.join(map(str, owners))}"
        release = Release(what, RECIPIENT, [], [(ring.length,)], ["secure sum"])
        self._approvals.record("released", release)
        return Payload(wire.SumReply(owners, spec), [total])

    def _collect(self, request: wire.SumRequest) -> dict[WorkerId, Payload[wire.ReportShare]]:
        """Takes at most one share from each owner's link, and keeps none for a later sum."""
        config, transport, arrived = request.sum_config, self._transport, {}
        own, self.own_share = self.own_share, None
        if own and self._id in request.owners:
            arrived[self._id] = own
        others = {*request.owners} - {self._id}
        for owner in transport.arrivals(others, config.step, request.seconds):
            with contextlib.suppress(HushError):  # The owner failed, or has nothing to share.
                frame = transport.answer(owner, config.step)
                arrived[owner] = decode_reply(owner, frame, wire.ReportShare)

        def is_valid(share: wire.ReportShare, parts: Sequence[Tensor]) -> bool:
            is_first = self._id == config.aggregators[0]
            shape = (share.spec.format.ring.length,) if is_first else KEY_SHAPE
            is_whole = [(part.shape, part.dtype) for part in parts] == [(shape, torch.int64)]
            return is_whole and share.sum_config == config

        return {owner: each for owner, each in arrived.items() if is_valid(*each)}

    def _authorize(self, shares: _Shares, quorum: int) -> None:
        """Raises PrivacyError unless these may be summed. Under `aggregate`, it records the sum."""
        if len(shares) < quorum:
            # Their number stays hidden, as it would tell whether one owner's report was usable.
            raise PrivacyError(
                f"too few reports for the quorum of {quorum}, or for the owners' terms. An "
                "owner withholds a report that failed, has NaN or is too large, and its log says so"
            )
        _require_one_order(shares)
        if not any(share.owner_quorum for share in shares.values()):
            return
        self._require_no_isolation(shares)
        participants = [(owner, share.data) for owner, share in shares.items()]
        reports = [digest_of((shares[each[0]].job_digest, each)) for each in participants]
        moved = [owner for owner, share in shares.items() if share.order.is_reordered]
        if not self._ledger.record_sum(reports, digest_of([*participants, *moved])):
            raise PrivacyError(
                "this was summed over other owners before, or in another order of the columns, and "
                "would give away the difference"
            )

    def _require_no_isolation(self, shares: _Shares) -> None:
        """Compares the sum with those at the same weights, and its batches with any sum's.

        A report is about its number of steps times a gradient, and that hardly changes with a small
        change of the weights. So steps and batches are compared whatever the weights were.
        """
        trusted = {o for s in shares.values() if s.owner_quorum for o in s.owner_quorum.owners}
        bases = {
            o: s.basis for o, s in shares.items() if s.basis and (o in trusted or s.owner_quorum)
        }
        if not (models := {basis.model for basis in bases.values() if basis.model}):
            return
        states, steps, batches = {}, {}, {}
        for owner, basis in bases.items():
            name = owner, shares[owner].data
            states[digest_of(name)] = basis.state, basis.at_least
            if basis.work:
                key = digest_of((name, basis.rows))
                steps[key], batches[key] = ((b"%d" % each, basis.at_least) for each in basis.work)
        topics = {b"steps": (steps, False), b"batches": (batches, False)}
        topic = self._differences.record_sum(topics | dict.fromkeys(models, (states, True)))
        if topic in topics:
            raise PrivacyError(
                "some owners have the same steps or batches as in an earlier sum and others do "
                "not, which would give away the difference. Use the earlier batch size and epochs, "
                "or ones that change them at every owner"
            )
        if topic:
            raise PrivacyError(
                "these weights were used in a sum over other owners, or with other state at some "
                "of them, which would give away the difference. Wait for the same owners, or "
                "start a new run with another seed"
            )


def eligible_owners(shares: _Shares) -> list[WorkerId]:
    """The largest group of owners that had the same job, and that meets all its members' quorums.

    If jobs could differ, a coordinator could give all but one owner a job whose report is zero.
    """
    groups, histories = collections.defaultdict(list), _histories(shares)
    for owner in sorted(shares, key=repr):  # Every aggregator must choose alike.
        share = shares[owner]
        groups[
            digest_of((share.job_digest, share.round_digest, share.spec, histories[owner]))
        ].append(owner)
    return max((_with_quorums_met(group, shares) for group in groups.values()), key=len, default=[])


def _histories(shares: _Shares) -> dict[WorkerId, bytes]:
    """State takes the place of a job's weights, so under `min_rows` it is part of the job."""
    is_strict = any(share.basis and share.basis.model for share in shares.values())
    return {owner: share.history if is_strict else b"" for owner, share in shares.items()}


def _with_quorums_met(group: list[WorkerId], shares: _Shares) -> list[WorkerId]:
    """Repeats until nobody leaves, as one who leaves may take the others below their quorums."""
    while True:
        kept = [
            owner
            for owner in group
            if not (quorum := shares[owner].owner_quorum)
            or len({owner, *quorum.owners}.intersection(group)) >= quorum.at_least
        ]
        if kept == group:
            return kept
        group = kept


def _require_one_order(shares: _Shares) -> None:
    """Checks the order in which each owner used its columns and classes.

    The coordinator names that order. It must not use the choice to change one owner's report alone,
    as two sums would then give that report away, nor to point a plan at a column of its choosing.
    """
    orders = [share.order for share in shares.values()]
    in_own_order = {owner for owner, share in shares.items() if not share.order.is_reordered}
    is_any_reordered = len(in_own_order) < len(shares)
    if is_any_reordered and len({order.plan for order in orders}) > 1:
        # Each owner may have written its plan for its own order.
        raise PrivacyError(
            "the owners' columns or classes are in different orders, and the files that have their "
            f"plans differ. Give all the same file. Or else: {_ORDER_FIX}"
        )
    quorums = {owner: share.owner_quorum for owner, share in shares.items()}
    trusted_groups = [{owner, *quorum.owners} for owner, quorum in quorums.items() if quorum]
    if not trusted_groups:
        return
    for lists in [o.names.columns for o in orders], [o.names.classes for o in orders]:
        longest = max(lists, key=len)
        # An owner with fewer names, or none, would not follow the others into a new order.
        if any(each != (longest if is_any_reordered else longest[: len(each)]) for each in lists):
            raise PrivacyError(
                f"the owners' columns or classes cannot be put in one order. {_ORDER_FIX}"
            )
    if orders[0].plan and any(map(in_own_order.isdisjoint, trusted_groups)):
        raise PrivacyError(
            "a plan runs only in the order of one of the owners, and none in the sum has this one"
        )
