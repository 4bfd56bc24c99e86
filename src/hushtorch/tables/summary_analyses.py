"""The summaries as analyses that an owner can verify: guarded by `min_rows`, or with noise."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from msgspec import Meta

from hushtorch.accounting import Privacy
from hushtorch.data.schema import Field, Schema
from hushtorch.tables import forms, summaries
from hushtorch.tables.analysis import register
from hushtorch.tables.forms import Names, TableAnalysis
from hushtorch.tables.group_statistics import Groups, Statistic
from hushtorch.tables.rows import MOST_LEVELS, Rows
from hushtorch.tables.summaries import MOST_BINS, Description
from hushtorch.wording import listed

_PERCENTILES = 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95
"""DataSHIELD's. With any choice, repeated calls would list the column's values."""
_MOST_EQUAL_BINS = 20
_MOST_KEYS = 3
_Fraction: TypeAlias = Annotated[float, Meta(ge=0, le=1)]


@register
class Describe(TableAnalysis, frozen=True, kw_only=True):
    name = "describe"
    columns: Names
    percentiles: Annotated[tuple[_Fraction, ...], Meta(max_length=1001)] | None

    def why_disclosive(self, schema: Schema, rows: int) -> str | None:
        if not {*(self.percentiles or ())} <= {*_PERCENTILES}:
            allowed = ", ".join(map(str, _PERCENTILES))
            return f"percentiles other than {allowed} could list single rows' values"
        return None

    def summary(self) -> str:
        return f"describe of {listed(self.columns)}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.describe(rows, self._wanted(rows), min_rows)

    def _wanted(self, rows: Rows) -> Description:
        return Description.of(rows.only(self.columns), self.percentiles)


@register
class Corr(TableAnalysis, frozen=True, kw_only=True):
    name = "corr"
    columns: Names

    def summary(self) -> str:
        return f"corr of {listed(self.columns)}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.corr(rows.only(self.columns), min_rows)


@register
class Crosstab(TableAnalysis, frozen=True, kw_only=True):
    name = "crosstab"
    index: str
    columns: str

    def summary(self) -> str:
        return f"crosstab of {self.index!r} and {self.columns!r}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.crosstab(rows, self.index, self.columns, min_rows)


@register
class Histogram(TableAnalysis, frozen=True, kw_only=True):
    name = "histogram"
    column: str
    edges: Annotated[tuple[int | float, ...], Meta(min_length=2, max_length=MOST_BINS + 1)]

    def why_disclosive(self, schema: Schema, rows: int) -> str | None:
        """Two histograms tell the rows between their edges, so those must be from a coarse grid."""
        field, bins = schema[self.column], len(self.edges) - 1
        low, high = _range(field)
        divides = math.isfinite(high - low) and bins <= _MOST_EQUAL_BINS
        if divides and [*self.edges] == np.histogram_bin_edges([], bins, (low, high)).tolist():
            return None
        inside = [edge for edge in self.edges if low < edge < high]
        if field.kind == "date":
            grid, fits = "firsts of a month", all(map(_is_first_of_month, inside))
        elif 0 < high - low < math.inf:
            power = 10.0 ** math.floor(math.log10((high - low) / MOST_LEVELS))
            step = next(n * power for n in (1, 5, 10) if n * power * MOST_LEVELS >= high - low)
            grid = f"multiples of {step:g}"
            fits = all(_is_near(edge, round(edge / step) * step) for edge in inside)
        else:
            grid = "numbers of two significant digits"
            fits = all(_is_near(edge, float(f"{edge:.2g}")) for edge in inside)
        why = (
            f"finer edges could find single rows' values. Those of {self.column!r} must be {grid}, "
            f"or divide the schema's range into at most {_MOST_EQUAL_BINS} bins"
        )
        return None if fits else why

    def summary(self) -> str:
        return f"histogram of {self.column!r} in {len(self.edges) - 1} bins"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.histogram(rows, self.column, self._checked_edges(rows), min_rows)

    def _checked_edges(self, rows: Rows) -> list[float]:
        """A row is in one bin at most only if the edges rise."""
        return summaries.edges_of(rows, self.column, self.edges)


@register
class GroupBy(TableAnalysis, frozen=True, kw_only=True):
    name = "groupby"
    by: Names
    statistic: Statistic
    columns: Names

    @property
    def op_name(self) -> str:
        return f"groupby.{self.statistic}"

    def why_disclosive(self, schema: Schema, rows: int) -> str | None:
        if len(self.by) > _MOST_KEYS:
            return f"small groups are hidden only among those of up to {_MOST_KEYS} columns"
        return None

    def summary(self) -> str:
        columns = f" of {listed(self.columns)}" * bool(self.columns)
        return f"{self.statistic}{columns} by {listed(self.by)}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        groups = Groups(rows, self.by)
        return groups.reveal(self.statistic, groups.names(self.statistic, self.columns), min_rows)


def describe(
    rows: Rows, percentiles: Any, include: Any, exclude: Any, privacy: Privacy | None, exact: bool
) -> Any:
    columns = tuple(Description.of(rows, percentiles, include, exclude).columns)
    at = None if percentiles is None else tuple(map(float, percentiles))
    analysis = Describe(min_rows=forms.min_rows_of(rows), columns=columns, percentiles=at)
    return _release(rows, analysis, privacy, exact)


def corr(rows: Rows, privacy: Privacy | None, exact: bool) -> Any:
    analysis = Corr(min_rows=forms.min_rows_of(rows), columns=tuple(summaries.numeric(rows)))
    return _release(rows, analysis, privacy, exact)


def crosstab(rows: Rows, index: str, columns: str, privacy: Privacy | None, exact: bool) -> Any:
    rows.levels(index), rows.levels(columns)  # A wrong name is refused before any claim.
    analysis = Crosstab(min_rows=forms.min_rows_of(rows), index=index, columns=columns)
    return _release(rows, analysis, privacy, exact)


def histogram(rows: Rows, name: str, bins: Any, privacy: Privacy | None, exact: bool) -> Any:
    edges = tuple(e if abs(e) < 2**63 else float(e) for e in summaries.edges_of(rows, name, bins))
    analysis = Histogram(min_rows=forms.min_rows_of(rows), column=name, edges=edges)
    return _release(rows, analysis, privacy, exact)


def groupby(
    groups: Groups, statistic: Statistic, names: Sequence[str], privacy: Privacy | None, exact: bool
) -> Any:
    least, by = forms.min_rows_of(groups.rows), tuple(groups.by)
    analysis = GroupBy(min_rows=least, by=by, statistic=statistic, columns=tuple(names))
    return _release(groups.rows, analysis, privacy, exact)


def _release(rows: Rows, analysis: Any, privacy: Privacy | None, exact: bool) -> Any:
    return forms.release(rows, analysis, exact, privacy)


def _range(field: Field) -> tuple[float, float]:
    low = -math.inf if field.minimum is None else field.minimum
    return low, math.inf if field.maximum is None else field.maximum


def _is_near(edge: float, on_grid: float) -> bool:
    """Only a float's own rounding, as in 3 * 0.1, which leaves no room for a value between."""
    return abs(edge - on_grid) <= 2 * math.ulp(on_grid)


def _is_first_of_month(days: float) -> bool:
    if abs(days) > 10**6 or days != int(days):
        return False
    day = np.datetime64(int(days), "D")
    return bool(day == day.astype("datetime64[M]"))
