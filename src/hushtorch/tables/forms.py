"""Chooses a table analysis's form, from the owners' terms: exact, guarded or noisy.

The choice only spares the owners a request. Each owner's worker decides for itself what may leave:
see Note [Verified analyses].
"""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Annotated, Any, ClassVar, TypeAlias

from msgspec import Meta, structs

from hushtorch.accounting import Privacy
from hushtorch.data.schema import Schema
from hushtorch.errors import UsageError
from hushtorch.runtime.coordinator.purpose import LONGEST_PURPOSE, stating
from hushtorch.tables import filters
from hushtorch.tables.analysis import Analysis, public_constants, run_verified
from hushtorch.tables.rows import Rows

log = logging.getLogger("hushtorch")
DEFAULT_MIN_ROWS = 10
"""In a config of version 2, and for what `allow` lets out in any."""
DEFAULT_SHARE = 0.1
"""Of a budget's epsilon, for a call that names none."""
MinRows: TypeAlias = Annotated[int, Meta(ge=1, le=10**9)]
Names: TypeAlias = Annotated[tuple[str, ...], Meta(max_length=10_000)]


class TableAnalysis(Analysis, frozen=True, kw_only=True):
    min_rows: MinRows
    is_exact: bool = False
    """Whether it hides nothing. It is then claimed only so that its request says what it is."""
    where: filters.Steps = ()
    exact_risk: ClassVar[str] = "small groups are not hidden, and one of them can be a single row"

    def why_always_asked(self) -> str | None:
        if self.is_exact and self.where:
            return "it is exact, and its filter may keep a single row"
        return f"it is exact: {self.exact_risk}" if self.is_exact else None

    def why_disclosive(self, schema: Schema, rows: int) -> str | None:
        if self.is_exact:
            return self.why_always_asked()
        return "two filters could differ by one row" if self.where else self.why_unguarded(schema)

    def why_unguarded(self, schema: Schema) -> str | None:
        """Why suppression is not enough for these arguments, if it is not."""
        return None

    def summary(self) -> str:
        return self.subject() + f" where {filters.text_of(self.where):.500}" * bool(self.where)

    def subject(self) -> str:
        raise NotImplementedError

    def run(self, rows: Rows) -> Any:
        # An owner replays even a claim that needs a person, and must not run such arguments.
        if why := self.why_unguarded(rows.schema):
            raise UsageError(f"this {self.name} has no guarded form, as {why}")
        with rows.computing(self.op_name):
            return self.compute(self.filtered(rows), None if self.is_exact else self.min_rows)

    def filtered(self, rows: Rows) -> Rows:
        return replace(rows, kept=filters.evaluate(rows, self.where)) if self.where else rows

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        """With no `min_rows`, the exact result."""
        raise NotImplementedError

    @property
    def op_name(self) -> str:
        return self.name


def run_filtered(analysis: TableAnalysis, rows: Rows) -> Any:
    """As `run_verified`. The analysis makes the mask of a filter again, verifiably."""
    if rows.filter and rows.origin:
        analysis = structs.replace(analysis, where=rows.filter.steps)
        rows = replace(rows, columns={**rows.filter.columns, **rows.columns}, kept=None)
    return run_verified(analysis, rows)


def allowed_by_any(rows: Rows) -> frozenset[str]:
    return rows.allowed.union(*(each.allow for each in _listings(rows)))


def min_rows_of(rows: Rows) -> int:
    limits = [each.min_rows or DEFAULT_MIN_ROWS * bool(each.allow) for each in _listings(rows)]
    return max([1, *limits])


def release(
    rows: Rows,
    guarded: TableAnalysis,
    exact: bool,
    privacy: Privacy | None = None,
    with_noise: Callable[[Privacy], Any] | None = None,
    why_noiseless: str = "it has no form with noise, so their privacy budget does not cover it",
) -> Any:
    """Runs the form that the caller names, or else the one that an owner lets out unasked."""
    if not isinstance(privacy, Privacy | None):
        raise UsageError(f"privacy must be such as sy.Privacy(epsilon=1.0), not {privacy!r:.60}")
    if exact and privacy:
        raise UsageError("an exact result has no noise. Pass exact=True or privacy=, not both.")
    name, why = guarded.name, _why_unverified(rows)
    allowing = [each for each in _listings(rows) if name in each.allow]
    budgets = [each.privacy for each in allowing if each.privacy]
    if rows.filter and with_noise and (privacy or budgets) and rows.origin:
        why = None
    if with_noise and budgets and not (exact or privacy or why):
        epsilon = max(DEFAULT_SHARE * min(each.epsilon for each in budgets), 0.001)
        privacy = Privacy(float(f"{epsilon:.12g}"), min(each.delta for each in budgets))
        log.warning(
            "%s adds noise for epsilon %g, a tenth of the owners' privacy budget. To choose it, "
            "pass privacy=sy.Privacy(epsilon).",
            name,
            epsilon,
        )
    if privacy and with_noise:
        if why is None and len(budgets) < len(allowing):
            why = "one of them has no privacy budget, so repeats could average the noise away"
        _say_why_asked(rows, name, why)
        return with_noise(privacy)
    if allowing and not (exact or why):
        if len(budgets) == len(allowing):
            why = why_noiseless
        elif (why := guarded.why_disclosive(rows.schema, rows.count)) is None:
            return run_verified(guarded, rows)
    _say_why_asked(rows, name, None if exact else why)
    # A plan can be approved only with public constants. Older configs' plans have secret ones.
    is_strict = bool(rows.origin) and all(each.min_rows for each in _listings(rows))
    if is_strict and _can_be_claimed(rows, guarded):
        return run_filtered(structs.replace(guarded, is_exact=True), rows)
    constants = public_constants() if is_strict else nullcontext()
    purpose = guarded.summary() + ", in some of the rows" * bool(rows.kept)
    with rows.computing(guarded.op_name), constants, stating(purpose[:LONGEST_PURPOSE]):
        return guarded.compute(rows, None)


def _can_be_claimed(rows: Rows, analysis: TableAnalysis) -> bool:
    """Whether the owners would replay it."""
    # In a formula, a dot would take in the filter's columns.
    keeps_columns = rows.filter and {*rows.filter.columns} <= {*rows.columns}
    is_whole = not rows.kept or bool(rows.filter and (keeps_columns or analysis.name != "glm"))
    return is_whole and analysis.why_unguarded(rows.schema) is None


def _why_unverified(rows: Rows) -> str | None:
    if rows.origin is None:
        return "they cannot verify an analysis of a join, or of tables put side by side"
    if rows.kept and rows.filter:
        return "two filters could differ by one row, which only a privacy budget covers"
    return "they cannot verify which rows this where() keeps" if rows.kept else None


def _say_why_asked(rows: Rows, name: str, why: str | None) -> None:
    if why and name in allowed_by_any(rows):
        log.warning("this %s needs the owners' approval, as %s", name, why)


def _listings(rows: Rows) -> list[Any]:
    return [*rows.origin.listings.values()] if rows.origin else []
