"""Establishes that a release is a built-in analysis, and whether that may leave unasked.

See Note [Verified analyses]. The script sends `BeginAnalysis` to the owners, the holders and the
dealer, and `EndAnalysis` before it asks for the result.
"""

import importlib
import logging
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from torch import Tensor

from hushtorch.accounting import GaussianMechanism, epsilon_of
from hushtorch.data.matching import require_same_schema
from hushtorch.data.schema import Schema
from hushtorch.errors import UsageError
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import GuardedDataset, PrivacyBudget, SplitName
from hushtorch.policy.digests import digest
from hushtorch.policy.enforcement import require_roles
from hushtorch.policy.messages import BeginAnalysis, EndAnalysis
from hushtorch.policy.node import GuardedNode
from hushtorch.policy.replay import replay
from hushtorch.runtime.party.services import Service
from hushtorch.tables.analysis import ANALYSES, Analysis, Claim

log = logging.getLogger("hushtorch")
_MODULES = (
    "hushtorch.tables.summary_analyses",
    "hushtorch.tables.glm_analysis",
    "hushtorch.training.fitting",
)
"""Those that register analyses. They import pandas, so they are loaded at the first claim."""
_UNHIDDEN = "it does not hide what rests on fewer than {} rows"


class Verified(NamedTuple):
    """An analysis that a release has been shown to be."""

    dataset: GuardedDataset
    summary: str
    cost: Sequence[GaussianMechanism]
    why_asked: str | None
    """Why it needs a person all the same, if it does."""
    why_disclosive: str | None = None
    """For that person: how it could give away single rows, if it has no noise."""


class AnalysisService(Service):
    def __init__(
        self, node: GuardedNode, hosted: Mapping[str, GuardedDataset], budgets: BudgetLedger
    ) -> None:
        super().__init__(BeginAnalysis | EndAnalysis, self._handle)
        self._node, self._hosted, self._budgets = node, hosted, budgets
        self._claim: Claim | None = None
        self._own: tuple[Claim, Analysis, Verified] | None = None
        self.ended: bytes | None = None
        """On a holder, the last claim in which the dealer was given the same ops as itself."""

    def verify(self, claim: bytes | None, programs: Sequence[bytes | None]) -> Verified | None:
        """The analysis, if these are its results. The arguments are from the holders."""
        own, self._own = self._own, None
        if own is None or claim != digest(own[0]) or None in programs:
            return None
        claimed, analysis, verified = own
        try:
            expected = replay(claimed, analysis)
        except Exception as error:  # Its arguments are the script's, so torch may refuse them too.
            log.warning("the claimed analysis cannot be run: %.500s", error)
            return None
        if not expected.programs.issuperset(programs):
            log.warning("a result is not that of the analysis that was claimed")
            return None
        if verified.cost and expected.has_alarm:
            log.warning("a result has an alarm, which its noise does not cover")
            return None
        if verified.why_asked and not verified.cost:
            return verified._replace(why_disclosive=_why_disclosive(*own))
        return verified

    def spend(self, verified: Verified) -> float | None:
        """The epsilon that the data has spent after this, if it has a budget that covers it."""
        if (budget := verified.dataset.rules.privacy) is None or not verified.cost:
            return None
        return self._budgets.spend(verified.dataset.name, budget, verified.cost)

    def _handle(
        self, request: BeginAnalysis | EndAnalysis, step: int, tensors: Sequence[Tensor]
    ) -> Generator[None, None, None]:
        claim, self._claim, self.ended = self._claim, None, None
        if isinstance(request, BeginAnalysis):
            self._begin(request.claim)
        elif claim:
            yield from self._end(claim, step)

    def _begin(self, claim: Claim) -> None:
        node, self._own = self._node, None
        node.programs.end()
        if any(part.owner == node.name for part in claim.parts):
            self._own = self._examine(claim)
        node.programs.begin(digest(claim))
        self._claim = claim

    def _end(self, claim: Claim, step: int) -> Generator[None, None, None]:
        """A dealer that was given other ops would turn a value of the script's choice to noise."""
        node, roles = self._node, claim.roles
        node.programs.end()
        if node.id == roles.dealer:
            for holder in roles.holders:
                node.transport.send_reply(holder, step, node.programs.dealt)
            node.transport.flush()
        yield
        if node.id in roles.holders:
            dealt = node.transport.reply(roles.dealer, step, bytes)
            self.ended = digest(claim) if dealt == node.programs.dealt else None

    def _examine(self, claim: Claim) -> tuple[Claim, Analysis, Verified]:
        """Raises if the claim is false or over the budget, before any work is done for it."""
        dataset, analysis = self._dataset(claim), _decoded(claim)
        schema, rows = _table(claim)
        # The limits on a cost are checked where it is decoded.
        cost = msgspec.convert(
            msgspec.to_builtins(analysis.cost(schema, rows)), list[GaussianMechanism]
        )
        if cost and dataset.rules.privacy:
            self._budgets.require_room(dataset.name, dataset.rules.privacy, cost)
        why_asked = self._why_asked(dataset, claim, analysis, bool(cost))
        if why_asked is None and not dataset.rules.privacy:
            why_asked = analysis.why_disclosive(schema, rows)
        summary = analysis.summary()
        if cost and why_asked:  # Noise can be so slight that it hides nothing.
            summary += _guarantee(cost, dataset.rules.privacy)
        return claim, analysis, Verified(dataset, summary, cost, why_asked)

    def _dataset(self, claim: Claim) -> GuardedDataset:
        """Each row must be in the table once, and be what the claim says."""
        node, owners = self._node, [part.owner for part in claim.parts]
        part = claim.parts[owners.index(node.name)]
        dataset = self._hosted.get(part.data)
        if dataset is None or len({*owners}) < len(owners) or claim.split not in ("train", "test"):
            raise UsageError(f"the claimed table is not one that {node.name!r} hosts")
        listing = dataset.listing()
        if listing.schema is None or part.schema != listing.schema.without(*listing.key):
            raise UsageError(f"the claimed columns are not those of {dataset.source}")
        # The first few rows have the lineage of the whole table, so only their number tells.
        split: SplitName = "test" if claim.split == "test" else "train"
        if (split == "test" and not listing.has_test) or part.rows != len(dataset.table(split)):
            raise UsageError(f"the claimed rows are not those of {dataset.source}")
        require_same_schema({each.owner: each.schema for each in claim.parts})
        require_roles(frozenset([dataset.source]), claim.roles, node.approvals.coordinator)
        return dataset

    def _why_asked(
        self, dataset: GuardedDataset, claim: Claim, analysis: Analysis, has_noise: bool
    ) -> str | None:
        rules, name = dataset.rules, self._node.name
        least = rules.least_rows
        known = rules.owners or {*rules.holders} - {self._node.approvals.coordinator}
        strangers = [part.owner for part in claim.parts if part.owner not in (name, *known)]
        if why := analysis.why_always_asked():
            return why
        if analysis.name not in rules.allow:
            return f"`allow` does not list {analysis.name!r}"
        if rules.privacy and not has_noise:
            return "it has no noise, so the privacy budget does not cover it"
        if analysis.min_rows < least:
            return _UNHIDDEN.format(least)
        own_rows = sum(part.rows for part in claim.parts if part.owner == name)
        if 0 < own_rows < least and not rules.privacy:  # It can also be run without this owner.
            return f"fewer than {least} of its rows are this owner's"
        if strangers and not rules.privacy:  # Their rows could be made up, to fill small cells.
            return f"it has rows of {strangers[0]!r}, whom `owners` does not list"
        return None


def _table(claim: Claim) -> tuple[Schema, int]:
    """Its columns, and its number of rows."""
    whole = claim.parts[0].schema
    if {*claim.columns} - {*whole.names}:
        raise UsageError("the claimed columns are not the table's")
    schema = Schema(tuple(whole[name] for name in claim.columns))
    return schema, sum(part.rows for part in claim.parts)


def _why_disclosive(claim: Claim, analysis: Analysis, verified: Verified) -> str | None:
    """`why_asked` has only the first reason, which may be as mild as a missing `allow`."""
    least = verified.dataset.rules.least_rows
    if analysis.min_rows < least:
        return _UNHIDDEN.format(least)
    return analysis.why_disclosive(*_table(claim))


def _guarantee(cost: Sequence[GaussianMechanism], budget: PrivacyBudget | None) -> str:
    delta = (budget or PrivacyBudget(epsilon=1)).delta
    try:
        return f", at epsilon {epsilon_of(cost, delta):.3g} and delta {delta:g}"
    except UsageError:
        return ", at an epsilon that is unknown without the `privacy` extra"


def _decoded(claim: Claim) -> Analysis:
    for module in _MODULES:
        importlib.import_module(module)
    try:
        return msgspec.msgpack.decode(claim.arguments, type=ANALYSES[claim.kind])
    except (KeyError, msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"the claimed analysis is malformed: {error}") from None
