"""A table as a matrix of ring words, which is what its owner shares.

Each column has a word for its whole part, which for a category is its `codes` entry. A number
or a date has another for its fraction, and a column that may have gaps one that is 0 in a gap. So
integers stay exact, and no choice of scale tells anything of the values.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushtorch.data.schema import Field
from hushtorch.data.table import Table
from hushtorch.errors import DataError
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.tables.floating import BITS

Word: TypeAlias = tuple[str, Literal["whole", "fraction", "present"]]
LARGEST = 1 << RANGE_BITS - 1
_SMALLEST = 1e-10
"""A column whose values are all smaller would keep fewer than seven digits."""


def word_names(fields: Iterable[Field]) -> list[Word]:
    """What each column of the matrix holds. Text has no words."""
    names: list[Word] = []
    for field in fields:
        if field.kind != "text":
            names.append((field.name, "whole"))
            names += [(field.name, "fraction")] * (field.kind in ("number", "date"))
            names += [(field.name, "present")] * (not field.is_required)
    return names


def words_of(table: Table, names: Sequence[str]) -> Tensor:
    """[rows, words], for these columns in this order."""
    fields = [table.schema[name] for name in names]
    order = word_names(fields)
    matrix = np.empty((len(table), len(order)), np.int64)
    for field in fields:
        if field.kind == "text":
            continue
        values, gaps = table.typed(field.name)
        values = np.where(
            gaps, 0, np.take([*codes(field).values()], values) if field.levels else values
        )
        _require_in_range(table, field, values)
        whole, fraction = split(values)
        for part, words in [("whole", whole), ("fraction", fraction), ("present", ~gaps)]:
            if (field.name, part) in order:
                matrix[:, order.index((field.name, part))] = words  # type: ignore[arg-type]
    return torch.from_numpy(matrix)


def split(values: NDArray[Any]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The two words of each number. In their lexicographic order, the numbers rise."""
    whole = np.round(values)
    return whole.astype(np.int64), np.round(np.ldexp(values - whole, BITS)).astype(np.int64)


def codes(field: Field) -> dict[str, int]:
    """A category's word for each level. Owners may list those in any order, so it is by name."""
    if has_numbers(field):
        return {name: int(name) for name in field.levels}
    ranks = {name: rank for rank, name in enumerate(sorted(field.levels))}
    return {name: ranks[name] for name in field.levels}


def has_numbers(field: Field) -> bool:
    """False only for a category with names. One of integers, such as grades, is both."""
    return all(re.fullmatch(r"0|-?[1-9][0-9]{0,11}", name) for name in field.levels)


def _require_in_range(table: Table, field: Field, values: NDArray[Any]) -> None:
    sizes = np.abs(values.astype(np.float64))
    if (largest := sizes.max(initial=0)) >= LARGEST:
        raise DataError(
            f"{table.place(int(sizes.argmax()))}, column {field.name!r}: {largest:.3g} is past the "
            f"limit of {LARGEST:.2g}. Give the column a larger unit, or drop it."
        )
    if 0 < largest < _SMALLEST:
        raise DataError(
            f"{table.place(int(sizes.argmax()))}, column {field.name!r}: no value is above "
            f"{largest:.3g}, which is too small to keep its digits. Give it a smaller unit."
        )
