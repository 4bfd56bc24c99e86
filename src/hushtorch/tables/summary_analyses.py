"""The summaries as analyses that an owner can verify: guarded by `min_rows`, or with noise."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, TypeAlias

import numpy as np
from msgspec import Meta, structs

from hushtorch.accounting import GaussianMechanism, Privacy, calibrate
from hushtorch.data.schema import Field, Schema
from hushtorch.errors import warn_of_data
from hushtorch.tables import forms, summaries
from hushtorch.tables.analysis import register
from hushtorch.tables.forms import Names, TableAnalysis
from hushtorch.tables.group_statistics import Groups, Statistic
from hushtorch.tables.noisy_summaries import NoisySummaries
from hushtorch.tables.noisy_sums import Span, span_of
from hushtorch.tables.rows import MOST_LEVELS, Rows
from hushtorch.tables.summaries import MOST_BINS, Description
from hushtorch.wording import listed

_PERCENTILES = 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95
"""DataSHIELD's. With any choice, repeated calls would list the column's values."""
_MOST_EQUAL_BINS = 20
_MOST_KEYS = 3
_Fraction: TypeAlias = Annotated[float, Meta(ge=0, le=1)]


class Summary(TableAnalysis, frozen=True, kw_only=True):
    noise_multiplier: Annotated[float, Meta(ge=0.01, le=1e7)] | None = None
    """With it, noise takes the place of suppression."""

    def cost(self, schema: Schema, rows: int) -> Sequence[GaussianMechanism]:
        return [GaussianMechanism(self.noise_multiplier)] if self.noise_multiplier else []

    def why_disclosive(self, schema: Schema, rows: int) -> str | None:
        if self.noise_multiplier:
            return "with no privacy budget, repeats could average its noise away"
        return super().why_disclosive(schema, rows)

    def summary(self) -> str:
        return super().summary() + ", with noise" * bool(self.noise_multiplier)

    def run(self, rows: Rows) -> Any:
        if not self.noise_multiplier:
            return super().run(rows)
        with rows.computing(self.op_name):
            rows = self.filtered(rows)
            return self.with_noise(NoisySummaries(rows, self.noise_multiplier, self.min_rows))

    def with_noise(self, noisy: NoisySummaries) -> Any:
        raise NotImplementedError


@register
class Describe(Summary, frozen=True, kw_only=True):
    name = "describe"
    exact_risk = "a minimum, a maximum or a percentile is a single row's value"
    columns: Names
    percentiles: Annotated[tuple[_Fraction, ...], Meta(max_length=1001)] | None

    def why_unguarded(self, schema: Schema) -> str | None:
        if not {*(self.percentiles or ())} <= {*_PERCENTILES}:
            allowed = ", ".join(map(str, _PERCENTILES))
            return f"percentiles other than {allowed} could list single rows' values"
        return None

    def subject(self) -> str:
        return f"describe of {listed(self.columns)}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.describe(rows, self._wanted(rows), min_rows)

    def with_noise(self, noisy: NoisySummaries) -> Any:
        return noisy.describe(self._wanted(noisy.rows))

    def _wanted(self, rows: Rows) -> Description:
        return Description.of(rows.only(self.columns), self.percentiles)


@register
class Corr(Summary, frozen=True, kw_only=True):
    name = "corr"
    exact_risk = "a pair of columns that few rows have is not hidden"
    columns: Names

    def subject(self) -> str:
        return f"corr of {listed(self.columns)}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.corr(rows.only(self.columns), min_rows)

    def with_noise(self, noisy: NoisySummaries) -> Any:
        return noisy.corr(summaries.numeric(noisy.rows.only(self.columns)))


@register
class Crosstab(Summary, frozen=True, kw_only=True):
    name = "crosstab"
    index: str
    columns: str

    def subject(self) -> str:
        return f"crosstab of {self.index!r} and {self.columns!r}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.crosstab(rows, self.index, self.columns, min_rows)

    def with_noise(self, noisy: NoisySummaries) -> Any:
        return noisy.crosstab(self.index, self.columns)


@register
class Histogram(Summary, frozen=True, kw_only=True):
    name = "histogram"
    column: str
    edges: Annotated[tuple[int | float, ...], Meta(min_length=2, max_length=MOST_BINS + 1)]

    def why_unguarded(self, schema: Schema) -> str | None:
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

    def subject(self) -> str:
        return f"histogram of {self.column!r} in {len(self.edges) - 1} bins"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        return summaries.histogram(rows, self.column, self._checked_edges(rows), min_rows)

    def with_noise(self, noisy: NoisySummaries) -> Any:
        return noisy.histogram(self.column, self._checked_edges(noisy.rows))

    def _checked_edges(self, rows: Rows) -> list[float]:
        """A row is in one bin at most only if the edges rise."""
        return summaries.edges_of(rows, self.column, self.edges)


@register
class GroupBy(Summary, frozen=True, kw_only=True):
    name = "groupby"
    by: Names
    statistic: Statistic
    columns: Names

    @property
    def op_name(self) -> str:
        return f"groupby.{self.statistic}"

    def why_unguarded(self, schema: Schema) -> str | None:
        if len(self.by) > _MOST_KEYS:
            return f"small groups are hidden only among those of up to {_MOST_KEYS} columns"
        return None

    def subject(self) -> str:
        columns = f" of {listed(self.columns)}" * bool(self.columns)
        return f"{self.statistic}{columns} by {listed(self.by)}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        groups = Groups(rows, self.by)
        return groups.reveal(self.statistic, groups.names(self.statistic, self.columns), min_rows)

    def with_noise(self, noisy: NoisySummaries) -> Any:
        groups = Groups(noisy.rows, self.by)
        return noisy.groupby(groups, self.statistic, groups.names(self.statistic, self.columns))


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
    # The script's own extremes would show in the edges.
    found = summaries.edges_of(replace(rows, values=None) if privacy else rows, name, bins)
    edges = tuple(edge if abs(edge) < 2**63 else float(edge) for edge in found)
    analysis = Histogram(min_rows=forms.min_rows_of(rows), column=name, edges=edges)
    return _release(rows, analysis, privacy, exact)


def groupby(
    groups: Groups, statistic: Statistic, names: Sequence[str], privacy: Privacy | None, exact: bool
) -> Any:
    least, by = forms.min_rows_of(groups.rows), tuple(groups.by)
    analysis = GroupBy(min_rows=least, by=by, statistic=statistic, columns=tuple(names))
    return _release(groups.rows, analysis, privacy, exact)


def _release(rows: Rows, analysis: Summary, privacy: Privacy | None, exact: bool) -> Any:
    def with_noise(privacy: Privacy) -> Any:
        multiplier = calibrate(privacy).noise_multiplier
        noisy, whole = (
            structs.replace(_in_ranges(rows, analysis), noise_multiplier=multiplier),
            rows,
        )
        if rows.values:  # Which values occur must not show, where the schema lists them all.
            unranged = {
                n: rows.values.get(n, ()) for n in rows.columns if not Span.of(rows.field(n))
            }
            whole = replace(rows, values={name: own for name, own in unranged.items() if own})
        result = forms.run_filtered(noisy, whole)
        result.attrs |= {"epsilon": privacy.epsilon, "delta": privacy.delta}
        return result

    lacking = _lacking_ranges(rows, analysis)
    if privacy is None and lacking and len(lacking) == len(_summed(analysis)):
        why = f'noise needs a "minimum" and a "maximum" in their schema for {listed(lacking)}'
        return forms.release(rows, analysis, exact, why_noiseless=why)
    return forms.release(rows, analysis, exact, privacy, with_noise)


def _summed(analysis: Summary) -> Sequence[str]:
    """The columns whose values it adds up, and does not only count."""
    if isinstance(analysis, GroupBy) and analysis.statistic in ("size", "count"):
        return ()
    return analysis.columns if isinstance(analysis, Describe | Corr | GroupBy) else ()


def _lacking_ranges(rows: Rows, analysis: Summary) -> list[str]:
    names = _summed(analysis)
    return [n for n in names if rows.kind(n) != "category" and not Span.of(rows.field(n))]


def _in_ranges(rows: Rows, analysis: Summary) -> Summary:
    """Without the columns that need a range and have none, if that leaves any."""
    names, lacking = _summed(analysis), _lacking_ranges(rows, analysis)
    if not lacking:
        return analysis
    if len(lacking) == len(names):
        span_of(rows, lacking[0])
    warn_of_data(
        f"the result leaves out {listed(lacking)}. Noise must cover all that a column could "
        'be, so the schema must give its "minimum" and "maximum".'
    )
    return structs.replace(analysis, columns=tuple(n for n in names if n not in lacking))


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
