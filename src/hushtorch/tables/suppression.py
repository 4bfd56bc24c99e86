"""Chooses, under encryption, the cells of a table of counts that must stay hidden.

A small cell is one of 1 to `min_rows - 1` rows. The margins and the number of rows would give it
away, so other cells are hidden with it (complementary suppression, by the hypercube method). They
are the corners of a box that has the small cell as one corner. Adding to some corners and taking
from the others then changes no margin.

The other corners are chosen by their places and not by their counts, which would bound them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hushtorch.data.schema import Field
from hushtorch.errors import warn_of_data
from hushtorch.ring.bilinear import Matmul
from hushtorch.tables import scores
from hushtorch.tables.rows import Rows, side_by_side
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, encode_public, subtract, weighted_sum
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Value

_FEW_VALUES = 3
"""A count, a sum and a variance give the number of rows for each of so many values."""


def is_small(counts: Value, min_rows: int) -> Value:
    return logic.as_bit(subtract(logic.less(counts, min_rows), logic.less(counts, 1)))


def either(*counts: Value) -> Value:
    return logic.less(0, weighted_sum(*((1, each) for each in counts)))


@checks.proven()
def hidden_cells(counts: Value, sensitive: Value, min_rows: int) -> Value:
    """The sensitive cells and their complements. The last dimension is of separate tables."""
    dims = range(counts.ndim - 1)
    corners = [_corners(counts, dim, min_rows) for dim in dims]
    hidden = _boxes(sensitive, corners)
    is_large = logic.less(min_rows - 1, counts)
    # How far a cell is above the least that one of its kind can be.
    spare = weighted_sum((1, counts), (-1, logic.less(0, counts)), (1 - min_rows, is_large))
    is_candidate = multiply(is_large, logic.invert(hidden))

    def hidden_before(values: Value, dim: int) -> Value:
        already = primitives.total(multiply(hidden, values), [dim], keepdim=True)
        return add(already, _sums_after(multiply(is_candidate, values), dim))

    # A line's hidden total is known. It must leave a small cell free to be any small number.
    chosen = sensitive
    for dim in dims:
        is_tight = logic.less(hidden_before(spare, dim), min_rows - 2)
        is_alone = logic.less(hidden_before(is_large, dim), 1)
        in_line = multiply(is_candidate, primitives.total(sensitive, [dim], keepdim=True))
        chosen = add(chosen, multiply(in_line, add(is_tight, is_alone)))
    return _boxes(chosen, corners)


def _corners(counts: Value, dim: int, min_rows: int) -> tuple[Value, Value]:
    """One-hot: the last level that has enough rows, and the one before it.

    They go by the margins, so that every table of a column hides the same levels of it.
    If no level has enough, both are all the levels. Otherwise the empty cells would be shown, and
    twelve rows in twelve hidden cells would be one in each.
    """
    others = [each for each in range(counts.ndim - 1) if each != dim]
    is_large = logic.less(min_rows - 1, primitives.total(counts, others, keepdim=True))
    rank = multiply(is_large, add(_sums_after(is_large, dim), 1))
    has_none = logic.less(primitives.total(is_large, [dim], keepdim=True), 1)
    first, second = (logic.as_bit(add(logic.equal(rank, each), has_none)) for each in (1, 2))
    return first, second


def _boxes(chosen: Value, corners: Sequence[tuple[Value, Value]]) -> Value:
    for dim, (first, second) in enumerate(corners):
        at_first = primitives.total(multiply(first, chosen), [dim], keepdim=True)
        elsewhere = subtract(primitives.total(chosen, [dim], keepdim=True), at_first)
        chosen = either(chosen, multiply(first, elsewhere), multiply(second, at_first))
    return chosen


def _sums_after(x: Value, dim: int) -> Value:
    """For each place along a dimension, the sum of the later ones."""
    x, length = x.movedim(dim, -1), x.shape[dim]
    later = encode_public(torch.ones(length, length, dtype=torch.int64).tril(-1), EXACT)
    sums = primitives.ring_product(Matmul(), primitives.reshape(x, (-1, length)), later)
    return primitives.reshape(sums, x.shape).movedim(-1, dim)


def with_gaps(rows: Rows, name: str) -> Value:
    """[rows, 1 + levels]: a column's one-hot form, with a first level for its gaps."""
    cells = rows.cells(name)
    gaps = logic.invert(rows.bits(cells.is_present))
    return logic.as_bit(side_by_side([gaps, cells.one_hot(rows.levels(name))]))


def without_gaps(table: Value, dims: int) -> Value:
    return table[(slice(1, None),) * dims]


def small_without_gaps(counts: Value, min_rows: int) -> Value:
    """For tables of `with_gaps`. The number of a column's gaps is not hidden."""
    mask = torch.zeros(counts.shape, dtype=torch.int64)
    mask[(slice(1, None),) * (counts.ndim - 1)] = 1
    return multiply(is_small(counts, min_rows), mask)


def has_few_values(field: Field) -> bool:
    if field.kind == "integer" and field.minimum is not None and field.maximum is not None:
        return math.floor(field.maximum) - math.ceil(field.minimum) < _FEW_VALUES
    return field.kind == "boolean" or 0 < len(field.levels) <= _FEW_VALUES


def value_classes(rows: Rows, names: Sequence[str]) -> tuple[Value, Value]:
    """The sets of rows whose sizes follow from these columns' statistics.

    Gives their bits, as [rows, classes], and whose each is, as a public [classes, names].
    """
    parts = [
        rows.cells(name).one_hot(rows.levels(name))
        if has_few_values(rows.field(name))
        else rows.bits(rows.having(name))[:, None]
        for name in names
    ]
    widths = torch.tensor([each.shape[1] for each in parts])
    whose = torch.eye(len(names), dtype=torch.int64).repeat_interleave(widths, 0)
    return logic.as_bit(side_by_side(parts)), encode_public(whose, EXACT)


def has_small_class(rows: Rows, names: Sequence[str], groups: Value, min_rows: int) -> Value:
    """[groups, names]: whether a statistic of the column in that group would tell a small count."""
    classes, whose = value_classes(rows, names)
    small = is_small(scores.dots(groups, classes), min_rows)
    return either(primitives.ring_product(Matmul(), small, whose))


def counts_with_nan(counts: Tensor, hidden: Tensor | None) -> Any:
    """As in pandas, whole numbers become floats if one is missing."""
    if hidden is None or not hidden.any():
        return counts.numpy()
    return np.where(hidden.bool().numpy(), np.nan, counts.numpy())


def warn_of_hidden(what: str, min_rows: int) -> None:
    warn_of_data(
        f"{what} are NaN. The data's owners hide what rests on fewer than {min_rows} rows, and "
        "what would give that away. For the whole result, by their approval, pass exact=True."
    )
