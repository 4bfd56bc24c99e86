"""`groupby`: statistics for each combination of some columns' values."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.tables import scores
from hushtorch.tables.floating import Floating
from hushtorch.tables.rows import Rows, reveal, side_by_side
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Value

_MOST_GROUPS = 1000
_EXACT_SUMS = 2.0**48


class SharedGroups:
    """What `SharedTable.groupby` gives. Index it with a column or a list, to choose among them.

    Each method reveals one result, laid out as in pandas. A gap is skipped, and a group with no
    rows is left out.

    Args:
        rows: The table's.
        by: The columns whose values make the groups.
        chosen: The columns to summarise. By default all the others that suit the method.

    Raises:
        UsageError: A column's values are not listed in the schema, or the groups are too many.
    """

    def __init__(self, rows: Rows, by: Sequence[str], chosen: str | list[str] | None = None):
        self._rows, self._by, self._chosen = rows, by, chosen
        self._levels = [rows.levels(name) for name in by]
        if not by or len({*by}) < len(by):
            raise UsageError("groupby needs one column or more, each once")
        if (count := math.prod(map(len, self._levels))) > _MOST_GROUPS:
            raise UsageError(
                f"these columns make {count:,} groups, and the limit is {_MOST_GROUPS:,}. Group by "
                "fewer, or take one part at a time with where."
            )

    def __getitem__(self, names: str | Sequence[str]) -> "SharedGroups":
        for name in [names] if isinstance(names, str) else names:
            self._rows.field(name)
        return SharedGroups(self._rows, self._by, names if isinstance(names, str) else [*names])

    def size(self) -> Any:
        """Counts each group's rows.

        Returns:
            A Series.
        """
        import pandas as pd

        with self._rows.computing("groupby.size"):
            (sizes,) = reveal(primitives.total(self._members(), [0]))
        return pd.Series(sizes.numpy(), self._index())[sizes.numpy() > 0]

    def count(self) -> Any:
        """Counts each column's values.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        names, rows = self._names("count", lambda kind: True), self._rows
        with rows.computing("groupby.count"):
            members = self._members()
            present = side_by_side([rows.bits(rows.having(name)) for name in names])
            counts, occurs = reveal(scores.dots(members, present), _any(members))
        return self._frame(names, counts, occurs)

    def sum(self) -> Any:
        """Adds up each column of numbers.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        names, rows = self._names("sum", lambda kind: kind not in ("category", "date")), self._rows
        with rows.computing("groupby.sum"):
            members = self._members()
            sums, occurs = reveal(self._numbers(names)[0].sums_over(members), _any(members))
        is_whole = [
            rows.kind(name) != "number" and own.abs().max() < _EXACT_SUMS
            for name, own in zip(names, sums.T, strict=True)
        ]
        columns = [s.round().long() if w else s for s, w in zip(sums.T, is_whole, strict=True)]
        return self._frame(names, columns, occurs)

    def mean(self) -> Any:
        """Averages each column of numbers or dates.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        from hushtorch.tables.summaries import dates

        names, rows = self._names("mean", lambda kind: kind != "category"), self._rows
        with rows.computing("groupby.mean"):
            members, (x, is_present) = self._members(), self._numbers(names)
            counts = scores.dots(members, is_present)
            secret = x.sums_over(members) / Floating.of(counts)
            means, is_defined, occurs = reveal(secret, logic.less(0, counts), _any(members))
        columns = [
            dates(own) if rows.kind(name) == "date" else own
            for name, own in zip(names, _defined(means, is_defined).T.numpy(), strict=True)
        ]
        return self._frame(names, columns, occurs)

    def std(self) -> Any:
        """Takes the sample standard deviation of each column of numbers.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        names, rows = self._names("std", lambda kind: kind not in ("category", "date")), self._rows
        with rows.computing("groupby.std"):
            members, (x, is_present) = self._members(), self._numbers(names)
            counts = scores.dots(members, is_present)
            sizes = Floating.of(counts)
            secret = scores.squared_deviations(x, is_present, members, sizes) / (sizes - 1)
            variances, is_defined, occurs = reveal(secret, logic.less(1, counts), _any(members))
        return self._frame(names, _defined(variances, is_defined).sqrt(), occurs)

    def _members(self) -> Value:
        """[rows, groups]"""
        pairs = zip(self._by, self._levels, strict=True)
        return combinations([self._rows.cells(name).one_hot(levels) for name, levels in pairs])

    def _numbers(self, names: list[str]) -> tuple[Floating, Value]:
        """Without the rows that are in no group, whose sizes would show in the others' rounding."""
        return replace(self._rows, kept=self._rows.having(*self._by)).numbers(names)

    def _names(self, method: str, suits: Callable[[str], bool]) -> list[str]:
        rows, chosen = self._rows, [self._chosen] if isinstance(self._chosen, str) else self._chosen
        for name in chosen or ():
            if not suits(kind := rows.kind(name)):
                raise UsageError(f"{name!r} is a {kind}, which has no {method}. Leave it out.")
        others = [n for n in rows.columns if n not in self._by and suits(rows.kind(n))]
        if not (names := others if chosen is None else chosen):
            raise UsageError(f"there is no column to {method}. For numbers of rows, use size().")
        return names

    def _index(self) -> Any:
        import pandas as pd

        index = pd.MultiIndex.from_product(self._levels, names=self._by)
        return index if len(self._by) > 1 else index.get_level_values(0)

    def _frame(self, names: list[str], values: Tensor | list[Any], occurs: Tensor) -> Any:
        import pandas as pd

        columns = values.T if isinstance(values, Tensor) else values
        arrays = (each.numpy() if isinstance(each, Tensor) else each for each in columns)
        frame = pd.DataFrame(dict(zip(names, arrays, strict=True))).set_axis(self._index())
        frame = frame[occurs.bool().numpy()]
        return frame[self._chosen] if isinstance(self._chosen, str) else frame


def combinations(one_hots: Sequence[Value]) -> Value:
    """A column for each combination of the matrices' columns. The last one's vary fastest."""
    hits, *others = one_hots
    for each in others:
        pairs = multiply(hits[:, :, None], each[:, None])
        hits = primitives.reshape(pairs, (each.shape[0], hits.shape[1] * each.shape[1]))
    return hits


def _any(members: Value) -> Value:
    return logic.less(0, primitives.total(members, [0]))


def _defined(values: Tensor, is_defined: Tensor) -> Tensor:
    return values.where(is_defined.bool(), torch.nan)
