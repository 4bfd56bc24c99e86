"""`describe`, `corr`, `crosstab` and `histogram`. Each reveals its result, and nothing more."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from hushtorch.errors import UsageError
from hushtorch.tables import scores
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
_MOST_BINS = 1000
_LEAST_VARIANCE = 2.0**-46
"""Of scores. Their rounding adds 2^-62, so a column with less counts as constant."""


def describe(rows: Rows, percentiles: Sequence[float] | None, include: Any, exclude: Any) -> Any:
    # Pandas chooses the rows and columns, and checks the options, for a table of the same types.
    types = {name: _DTYPES.get(rows.kind(name), "float64") for name in rows.columns}
    example = pd.DataFrame({name: np.zeros(1).astype(kind) for name, kind in types.items()})
    try:
        layout = example.describe(percentiles, include, exclude)
    except (TypeError, ValueError) as error:
        raise UsageError(f"describe cannot take these options: {error}") from None
    counted = [name for name in layout if rows.kind(name) in ("category", "boolean")]
    measured = [name for name in layout if name not in counted]
    shown = [label for label in layout.index if label.endswith("%")]
    given = np.array([*([] if percentiles is None else percentiles), 0.25, 0.5, 0.75], float)
    quantiles = [given[abs(given - float(label[:-1]) / 100).argmin()] for label in shown]

    secrets: list[Floating | Value] = [_frequencies(rows, name) for name in counted]
    secrets += _statistics(rows, measured, [0, *quantiles, 1]) if measured else []
    revealed = reveal(*secrets)
    columns = {}
    for name, found in zip(counted, revealed, strict=False):
        count, unique, top, freq = found.tolist()
        columns[name] = {"count": count, "unique": unique}
        columns[name] |= {"top": rows.levels(name)[top], "freq": freq} if count else {}
    if measured:
        counts, sums, variances, ordered = revealed[len(counted) :]
        deviations = variances.sqrt().where(counts > 1, torch.nan)
        values = torch.cat([sums / counts, deviations, ordered]).where(counts > 0, torch.nan)
        for name, count, own in zip(measured, counts[0].tolist(), values.T.numpy(), strict=True):
            labelled = pd.Series(own, ["mean", "std", "min", *shown, "max"])
            if rows.kind(name) == "date":
                labelled = dates(labelled.drop("std"))
            columns[name] = {"count": count, **labelled}
    return pd.DataFrame({name: pd.Series(columns[name]) for name in layout}, layout.index)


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


def _quantiles(x: Floating, is_present: Value, counts: Value, at: Sequence[float]) -> Floating:
    """[quantiles, columns], interpolated as in pandas. The gaps sort to the end."""
    keys = logic.where(is_present, x.mantissa, 4 << BITS)
    ordered = logic.select(logic.less(0, counts), sorting.sort(keys, descending=False)[0])
    last = logic.maximum(subtract(counts, 1), 0)
    fine = bits(min(BITS, 60 - x.shape[0].bit_length()))
    position = product_in(fine, last, encode_public(torch.tensor(at).double()[:, None], fine))
    below = rounding.floor(position)
    places = primitives.concatenate([below, logic.minimum(add(below, 1), last)], 0)
    found = lookup.read(ordered.movedim(0, 1)[:, :, None], places.movedim(0, 1))[:, :, 0]
    lower, upper = (found.movedim(0, 1)[half] for half in (slice(len(at)), slice(len(at), None)))
    weight = checks.bounded(subtract(position, below), 1)
    return Floating(add(lower, product_in(EXACT, subtract(upper, lower), weight)), x.exponent)


def _frequencies(rows: Rows, name: str) -> Value:
    """The numbers of values and of distinct ones, the commonest one's place, and its count."""
    counts = primitives.total(rows.cells(name).one_hot(levels := rows.levels(name)), [0])
    most, bracket = tournament.maximum(counts)
    top = bracket.winner(most, lambda: torch.arange(len(levels)))
    totals = [primitives.total(each, [0]) for each in (counts, logic.less(0, counts))]
    return primitives.concatenate([each[None] for each in (*totals, top, most)], 0)


def corr(rows: Rows) -> Any:
    """Each pair's is over the rows that have both, so it has its own means and variances."""
    if not (names := numeric(rows)):
        raise UsageError("the table has no columns of numbers. For categories, use crosstab.")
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
    values, is_defined = reveal(found.take(upper), variances.take(upper).is_positive())
    values = values.clamp(-1, 1).masked_fill(pairs[0] == pairs[1], 1)
    matrix = torch.empty(len(names), len(names), dtype=torch.float64)
    matrix[*pairs] = matrix[*pairs.flip(0)] = values.where(is_defined.bool(), torch.nan)
    return pd.DataFrame(matrix.numpy(), names, names)


def numeric(rows: Rows) -> list[str]:
    return [name for name in rows.columns if rows.kind(name) not in ("category", "date")]


def crosstab(rows: Rows, index: str, columns: str) -> Any:
    names = index, columns
    levels = [pd.Index(rows.levels(name), name=name) for name in names]
    hits = [rows.cells(name).one_hot([*own]) for name, own in zip(names, levels, strict=True)]
    (counts,) = reveal(scores.dots(*hits))
    frame = pd.DataFrame(counts.numpy(), *levels)
    return frame.loc[frame.any(axis=1), frame.any(axis=0)]


def histogram(rows: Rows, name: str, bins: int | Sequence[Any]) -> Any:
    if (kind := rows.kind(name)) in ("category", "boolean"):
        raise UsageError(f"{name!r} is a {kind}: count it with groupby({name!r}).size()")
    cells = rows.cells(name)
    edges = _edges(rows, cells, bins)
    past_last = cells.compare(">", edges[-1])
    reached = primitives.total(side_by_side([cells.reaches(edges[:-1]), past_last]), [0])
    (counts,) = reveal(subtract(reached[:-1], reached[1:]))
    breaks = dates(np.array(edges)) if kind == "date" else edges
    index = pd.IntervalIndex.from_breaks(breaks, closed="left", name=name)
    return pd.DataFrame({"count": counts.numpy()}, index)


def _edges(rows: Rows, cells: Cells, bins: Any) -> list[float]:
    field = cells.field
    count = int(bins) if isinstance(bins, numbers.Integral) else np.size(bins) - 1
    if not 1 <= count <= _MOST_BINS:
        raise UsageError(f"bins must be a number from 1 to {_MOST_BINS}, or a list of their edges")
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
