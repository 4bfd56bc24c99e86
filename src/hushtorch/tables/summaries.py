"""`describe`, `corr`, `crosstab` and `histogram`. Each reveals its result, and nothing more.

With `min_rows`, whatever rests on fewer rows is zeroed before the reveal, and a flag says so.
"""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from hushtorch.errors import UsageError
from hushtorch.ring.bilinear import Matmul
from hushtorch.tables import scores, suppression
from hushtorch.tables.cells import Cells
from hushtorch.tables.floating import BITS, Floating
from hushtorch.tables.rows import Rows, reveal, side_by_side
from hushtorch.tensors.functions.elementary import product_in
from hushtorch.tensors.functions.matrices import bits
from hushtorch.tensors.values import (
    checks,
    logic,
    lookup,
    primitives,
    rounding,
    sorting,
    tournament,
)
from hushtorch.tensors.values.arithmetic import add, encode_public, subtract
from hushtorch.tensors.values.value import EXACT, Format, Value

_DTYPES = {"integer": "int64", "boolean": "bool", "category": "str", "date": "datetime64[us]"}
MOST_BINS = 1000
_LEAST_VARIANCE = 2.0**-46
"""Of scores. Their rounding adds 2^-62, so a column with less counts as constant."""


class Description(NamedTuple):
    """What `describe` has to find."""

    labels: Any
    columns: list[str]
    counted: list[str]
    measured: list[str]
    quantiles: dict[str, float]
    """By their labels."""

    @staticmethod
    def of(
        rows: Rows, percentiles: Sequence[float] | None, include: Any = "all", exclude: Any = None
    ) -> "Description":
        """Pandas chooses the rows and columns, and checks the options, for a table like this."""
        types = {name: _DTYPES.get(rows.kind(name), "float64") for name in rows.columns}
        example = pd.DataFrame({name: np.zeros(1).astype(kind) for name, kind in types.items()})
        try:
            layout = example.describe(percentiles, include, exclude)
        except (TypeError, ValueError) as error:
            raise UsageError(f"describe cannot take these options: {error}") from None
        counted = [name for name in layout if rows.kind(name) in ("category", "boolean")]
        measured = [name for name in layout if name not in counted]
        given = np.array([*([] if percentiles is None else percentiles), 0.25, 0.5, 0.75], float)
        quantiles = {
            label: float(given[abs(given - float(label[:-1]) / 100).argmin()])
            for label in layout.index
            if label.endswith("%")
        }
        return Description(layout.index, [*layout], counted, measured, quantiles)

    def measures(self, values: Any, is_date: bool) -> dict[str, Any]:
        labelled = pd.Series(values, ["mean", "std", "min", *self.quantiles, "max"])
        return {**(dates(labelled.drop("std")) if is_date else labelled)}

    def frame(self, columns: Mapping[str, Any]) -> Any:
        return pd.DataFrame({name: pd.Series(columns[name]) for name in self.columns}, self.labels)


def describe(rows: Rows, wanted: Description, min_rows: int | None = None) -> Any:
    counted, measured, at = wanted.counted, wanted.measured, [*wanted.quantiles.values()]
    secrets: list[Floating | Value] = [_frequencies(rows, name, min_rows) for name in counted]
    if measured and min_rows:
        secrets += _guarded_statistics(rows, measured, at, min_rows)
    elif measured:
        secrets += _statistics(rows, measured, [0, *at, 1])
    revealed, columns, hides = reveal(*secrets), {}, False
    for name, found in zip(counted, revealed, strict=False):
        count, unique, top, freq, *hidden = found.tolist()
        columns[name] = {"count": count, "unique": unique}
        columns[name] |= {"top": rows.levels(name)[top], "freq": freq} if count else {}
        for is_hidden, labels in zip(hidden, [("count", "unique"), ("top", "freq")], strict=False):
            columns[name] |= dict.fromkeys(labels * is_hidden, np.nan)
        hides |= any(hidden)
    if measured:
        counts, sums, variances, ordered, *flags = revealed[len(counted) :]
        deviations = variances.sqrt().where(counts > 1, torch.nan)
        values = torch.cat([sums / counts, deviations, ordered]).where(counts > 0, torch.nan)
        if flags:  # They are for the count, the moments, and then each quantile.
            is_hidden, none = flags[0].bool(), torch.full_like(sums, torch.nan)
            values = values.masked_fill(is_hidden[[1, *range(1, len(is_hidden))]], torch.nan)
            values = torch.cat([values[:2], none, values[2:], none])
            counts = counts.double().masked_fill(is_hidden[:1], torch.nan)
            hides |= bool(is_hidden.any())
        for name, count, own in zip(measured, counts[0].tolist(), values.T.numpy(), strict=True):
            columns[name] = {"count": count, **wanted.measures(own, rows.kind(name) == "date")}
    if min_rows and (hides or measured):
        parts = ["the extremes"] * bool(measured) + ["some statistics"] * hides
        suppression.warn_of_hidden(" and ".join(parts), min_rows)
    return wanted.frame(columns)


def dates(days: Any) -> Any:
    """A float64 of days has no finer digits than milliseconds."""
    return pd.to_datetime(np.round(days * 86_400_000), unit="ms")


def _statistics(rows: Rows, names: Sequence[str], quantiles: Sequence[float]) -> list[Any]:
    """Each column's count, sum, variance and quantiles."""
    x, is_present = rows.numbers(names)
    counts = scores.count(is_present)
    everyone, sizes = rows.bits(None)[:, None], Floating.of(counts)
    variances = scores.squared_deviations(x, is_present, everyone, sizes) / (sizes - 1)
    is_date = torch.tensor([rows.kind(name) == "date" for name in names])
    variances = variances.where(
        primitives.store(rows.backend, (~is_date).long(), EXACT, torch.bool)
    )
    return [counts, x.sum(0), variances, _quantiles(x, is_present, counts, quantiles)]


def _guarded_statistics(
    rows: Rows, names: Sequence[str], quantiles: Sequence[float], min_rows: int
) -> list[Any]:
    """The same, and the flags. A quantile needs `min_rows` rows on either side of it."""
    counts, sums, variances, ordered = _statistics(rows, names, quantiles or [0.5])
    needs = [math.ceil(round(min_rows / min(at, 1 - at), 6)) for at in quantiles]
    few = suppression.is_small(counts, min_rows)
    rare = suppression.has_small_class(rows, names, rows.bits(None)[:, None], min_rows)
    hidden = primitives.concatenate(
        [few, rare, *(suppression.is_small(counts, each) for each in needs)], 0
    )
    shows = logic.invert(hidden)
    moments = [each.where(shows[1:2]) for each in (sums, variances)]
    ordered = ordered.where(shows[2:]) if quantiles else counts[:0]
    return [logic.select(shows[:1], counts), *moments, ordered, hidden]


def _quantiles(x: Floating, is_present: Value, counts: Value, at: Sequence[float]) -> Floating:
    """[quantiles, columns], interpolated as in pandas. The gaps sort to the end."""
    keys = logic.where(is_present, x.mantissa, 4 << BITS)
    ordered = logic.select(logic.less(0, counts), sorting.sort(keys, descending=False)[0])
    last = logic.maximum(subtract(counts, 1), 0)
    fine = bits(min(BITS, 60 - x.shape[0].bit_length()))
    position = product_in(
        fine, last, encode_public(torch.tensor(at, dtype=torch.float64)[:, None], fine)
    )
    below = rounding.floor(position)
    places = primitives.concatenate([below, logic.minimum(add(below, 1), last)], 0)
    found = lookup.read(ordered.movedim(0, 1)[:, :, None], places.movedim(0, 1))[:, :, 0]
    lower, upper = (found.movedim(0, 1)[half] for half in (slice(len(at)), slice(len(at), None)))
    weight = checks.bounded(subtract(position, below), 1)
    return Floating(add(lower, product_in(EXACT, subtract(upper, lower), weight)), x.exponent)


def _frequencies(rows: Rows, name: str, min_rows: int | None) -> Value:
    """The numbers of values and of distinct ones, the commonest one's place, and its count.

    With `min_rows`, a flag follows for each of those two pairs.
    """
    counts = primitives.total(rows.cells(name).one_hot(levels := rows.levels(name)), [0])
    most, bracket = tournament.maximum(counts)
    top = bracket.winner(most, lambda: torch.arange(len(levels)))
    totals = [primitives.total(each, [0]) for each in (counts, logic.less(0, counts))]
    found = primitives.concatenate([each[None] for each in (*totals, top, most)], 0)
    if not min_rows:
        return found
    cells = counts[:, None]
    cells = suppression.hidden_cells(cells, suppression.is_small(cells, min_rows), min_rows)
    is_top = logic.equal(top, torch.arange(len(levels)))
    top_is_hidden = primitives.total(logic.select(is_top, cells[:, 0]), [0], keepdim=True)
    few = suppression.is_small(totals[0][None], min_rows)
    hidden = logic.as_bit(primitives.concatenate([few, top_is_hidden], 0))
    shown = logic.select(logic.invert(hidden)[:, None], primitives.reshape(found, (2, 2)))
    return primitives.concatenate([primitives.reshape(shown, (4,)), hidden], 0)


def corr(rows: Rows, min_rows: int | None = None) -> Any:
    """Each pair's is over the rows that have both, so it has its own means and variances."""
    names = numeric(rows)
    x, is_present = rows.numbers(names)
    z = scores.scores(x, is_present, scores.mean(x, is_present)).values
    counts = Floating.of(scores.dots(is_present, is_present))
    sums = Floating.of(scores.dots(is_present, z))
    squares = Floating.of(scores.dots(is_present, product_in(Format(60, 60), z, z)))
    squares -= sums * sums / counts
    squares = squares.where((squares - counts * _LEAST_VARIANCE).is_positive())
    products = Floating.of(scores.dots(z, z)) - sums * sums.transposed() / counts
    variances = squares * squares.transposed()
    pairs = torch.triu_indices(len(names), len(names))
    found = products * variances.power(-0.5)
    upper = pairs[0] * len(names) + pairs[1]
    found, varies = found.take(upper), variances.take(upper).is_positive()
    if min_rows:
        hidden = primitives.take(_hidden_pairs(rows, names, min_rows), upper)
        shows = logic.invert(hidden)
        values, is_defined, flags = reveal(found.where(shows), logic.select(shows, varies), hidden)
        if flags.any():
            suppression.warn_of_hidden("some correlations", min_rows)
    else:
        values, is_defined = reveal(found, varies)
    values = values.clamp(-1, 1).masked_fill(pairs[0] == pairs[1], 1)
    matrix = torch.empty(len(names), len(names), dtype=torch.float64)
    matrix[*pairs] = matrix[*pairs.flip(0)] = values.where(is_defined.bool(), torch.nan)
    return pd.DataFrame(matrix.numpy(), names, names)


def _hidden_pairs(rows: Rows, names: Sequence[str], min_rows: int) -> Value:
    classes, whose = suppression.value_classes(rows, names)
    small = suppression.is_small(scores.dots(classes, classes), min_rows)
    by_name = primitives.ring_product(Matmul(), small, whose).movedim(0, 1)
    return suppression.either(primitives.ring_product(Matmul(), by_name, whose))


def numeric(rows: Rows) -> list[str]:
    if names := [name for name in rows.columns if rows.kind(name) not in ("category", "date")]:
        return names
    raise UsageError("the table has no columns of numbers. For categories, use crosstab.")


def crosstab(rows: Rows, index: str, columns: str, min_rows: int | None = None) -> Any:
    names = index, columns
    levels = [pd.Index(rows.levels(name), name=name) for name in names]
    if min_rows:
        cells = scores.dots(*(suppression.with_gaps(rows, name) for name in names))[:, :, None]
        small = suppression.small_without_gaps(cells, min_rows)
        hidden = suppression.hidden_cells(cells, small, min_rows)
        counts = _shown_counts(cells[1:, 1:, 0], hidden[1:, 1:, 0], min_rows)
    else:
        counts = reveal(pair_counts(rows, index, columns))[0].numpy()
    frame = pd.DataFrame(counts, *levels)
    return frame.loc[frame.ne(0).any(axis=1), frame.ne(0).any(axis=0)]


def pair_counts(rows: Rows, *names: str) -> Value:
    return scores.dots(*(rows.cells(name).one_hot(rows.levels(name)) for name in names))


def _shown_counts(counts: Value, hidden: Value, min_rows: int) -> Any:
    shown, flags = reveal(logic.select(logic.invert(hidden), counts), hidden)
    if flags.any():
        suppression.warn_of_hidden("some counts", min_rows)
    return suppression.counts_with_nan(shown, flags)


def histogram(rows: Rows, name: str, edges: Sequence[float], min_rows: int | None = None) -> Any:
    reached = counts_from(cells := rows.cells(name), edges)
    inside = subtract(reached[:-1], reached[1:])
    if not min_rows:
        return histogram_frame(cells, edges, reveal(inside)[0].numpy())
    # The rows beyond the edges follow from the others, so they are cells too.
    below = subtract(scores.count(rows.bits(cells.is_present)), reached[:1])
    counts = primitives.concatenate([below, reached[-1:], inside], 0)[:, None]
    hidden = suppression.hidden_cells(counts, suppression.is_small(counts, min_rows), min_rows)
    return histogram_frame(cells, edges, _shown_counts(inside, hidden[2:, 0], min_rows))


def counts_from(cells: Cells, edges: Sequence[float]) -> Value:
    """How many values reach each bin, and then how many are past the last."""
    past_last = cells.compare(">", edges[-1])
    return primitives.total(side_by_side([cells.reaches(edges[:-1]), past_last]), [0])


def histogram_frame(cells: Cells, edges: Sequence[float], counts: Any) -> Any:
    breaks = dates(np.array(edges)) if cells.field.kind == "date" else [*edges]
    index = pd.IntervalIndex.from_breaks(breaks, closed="left", name=cells.field.name)
    return pd.DataFrame({"count": counts}, index)


def edges_of(rows: Rows, name: str, bins: Any) -> list[float]:
    if (kind := rows.kind(name)) in ("category", "boolean"):
        raise UsageError(f"{name!r} is a {kind}: count it with groupby({name!r}).size()")
    cells = rows.stored(name)
    field = cells.field
    count = int(bins) if isinstance(bins, numbers.Integral) else np.size(bins) - 1
    if not 1 <= count <= MOST_BINS:
        raise UsageError(f"bins must be a number from 1 to {MOST_BINS}, or a list of their edges")
    if not isinstance(bins, numbers.Integral):
        edges = [*map(cells.number_of, bins)]
        if sorted({*edges}) != edges:
            raise UsageError(f"the edges of the bins must rise, and {bins!r:.80} do not")
        return edges
    own: Sequence[float | None] = (rows.values or {}).get(field.name) or [None]
    own = sorted(rows.levels(field.name)) if field.levels else own
    low = own[0] if field.minimum is None else field.minimum
    high = own[-1] if field.maximum is None else field.maximum
    if low is None or high is None:
        raise UsageError(
            f"the schema gives {field.name!r} no minimum and maximum to divide into bins. List "
            "their edges, as in bins=[0, 18, 65, 120]."
        )
    return [*np.histogram_bin_edges([], int(bins), (low, high)).tolist()]
