"""The limits on a release that need no person: `min_rows`, and `owners` with `at_least`.

Under a strict policy, a release that certainly breaks one is refused. Otherwise it has a warning.
"""

from collections.abc import Mapping
from typing import NamedTuple

from hushtorch.policy.analyses import Verified
from hushtorch.policy.datasets import DEFAULT_MIN_ROWS, DataPolicy
from hushtorch.policy.provenance.dependence import RowRisk
from hushtorch.policy.provenance.findings import RowFindings
from hushtorch.policy.release import Release
from hushtorch.wording import counted, listed

_RISKS = {
    RowRisk.SECRET_WEIGHTS: "rows are weighted by values that no worker can see",
    RowRisk.OWN_ROWS: "some of its numbers go with {rows} each",
    RowRisk.FEW_ROWS: "a part of it comes down to a sum over {rows}",
    RowRisk.DIFFERENCE: "it has sums that differ by {rows}",
    RowRisk.WEIGHTS: "its weights may put almost all on {rows}",
    RowRisk.CONDITION: "rows are chosen by their values, and any number may be left",
    RowRisk.EXTREME: "it has a maximum, a minimum or the like, which is one row's value",
    RowRisk.RANK: "it picks among sorted or shuffled rows, as a quantile or a maximum does",
    RowRisk.UNTRACKED_PART: "it has a part of something whose rows could not be followed",
    RowRisk.UNTRACKED: "its rows could not be followed through every op",
}


class LimitsVerdict(NamedTuple):
    refusal: str | None
    warnings: list[str]


def judge(
    release: Release,
    findings: RowFindings,
    owner: str,
    samples: Mapping[str, DataPolicy | None],
    verified: Verified | None,
) -> LimitsVerdict:
    """`samples` has the rules, if any, for each of the owner's private data sets in the release."""
    warnings, risk = [], _risk(findings, samples)
    for name, rules in samples.items():
        if rules is None:
            continue
        # An analysis that may leave unasked hides small groups itself.
        is_allowed = verified is not None and verified.why_asked is None
        few_rows = None if is_allowed else _too_few_rows(release, name, rules)
        few_owners = _too_few_owners(release, findings, name, owner, rules)
        if rules.is_strict and (few_rows or few_owners):
            return LimitsVerdict(few_rows or few_owners, [])
        risk = few_rows or risk
        if few_owners:
            warnings.append(few_owners)
        if rules.privacy and not (verified and verified.cost):
            warnings.append(f"the privacy budget of {name!r} does not cover it")
    if verified:  # Its own guards say more than the estimate. The request has `why_asked` already.
        risk = verified.why_disclosive if verified.why_disclosive != verified.why_asked else None
    if risk:
        warnings.insert(0, f"it could give away single rows: {risk}")
    return LimitsVerdict(None, warnings)


def _too_few_rows(release: Release, name: str, rules: DataPolicy) -> str | None:
    """A release with none of the rows tells nothing of them."""
    (rows, total), least = release.rows.get(name, (0, 0)), rules.least_rows
    if not 0 < rows < least:
        return None
    limit = f"min_rows = {least}" if rules.is_strict else str(least)
    bound = "at most " * (release.rows_are_a_bound and rows < total)
    return f"it rests on {bound}{rows} of {counted(total, 'row')} of {name!r}, fewer than {limit}"


def _too_few_owners(
    release: Release, findings: RowFindings, name: str, owner: str, rules: DataPolicy
) -> str | None:
    """Of an older save, only the owners are known, so each of them counts."""
    if rules.at_least is None or release.rows.get(name, (1, 1))[0] == 0:
        return None
    least, known = rules.min_rows or 1, findings.private_rows
    present = {owner, *release.other_owners} & {*rules.owners}
    counting = sorted(each for each in present if known is None or known.get(each, 0) >= least)
    if len(counting) >= rules.at_least:
        return None
    return (
        f"{name!r} must be pooled over at_least = {rules.at_least} of {listed(rules.owners)}, with "
        f"{counted(least, 'row')} or more from each, and that is so of {listed(counting) or 'none'}"
    )


def _risk(findings: RowFindings, samples: Mapping[str, DataPolicy | None]) -> str | None:
    least = max(map(_least_rows, samples.values()), default=0)
    if samples and findings.private_rows is None:
        return "it comes from an older save, so its rows are unknown"
    if (narrowing := findings.narrowing) and narrowing.rows < least:
        return _RISKS[narrowing.risk].format(rows=counted(narrowing.rows, "row"))
    return None


def _least_rows(rules: DataPolicy | None) -> int:
    return rules.least_rows if rules else DEFAULT_MIN_ROWS
