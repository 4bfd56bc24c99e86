"""The statistics of `groupby`, exact or with small groups hidden."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.ring.bilinear import Matmul
from hushtorch.tables import scores, suppression
from hushtorch.tables.floating import Floating
from hushtorch.tables.rows import Rows, reveal, side_by_side
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Value

Statistic: TypeAlias = Literal["size", "count", "sum", "mean", "std"]
_MOST_GROUPS = 1000
_EXACT_SUMS = 2.0**48
_UNSUITED = {"sum": ("category", "date"), "mean": ("category",), "std": ("category", "date")}


class Groups:
    def __init__(self, rows: Rows, by: Sequence[str]) -> None:
        self.rows, self.by = rows, by
        self._levels = [rows.levels(name) for name in by]
        if not by or len({*by}) < len(by):
            raise UsageError("groupby needs one column or more, each once")
        if (count := math.prod(map(len, self._levels))) > _MOST_GROUPS:
            raise UsageError(
                f"these columns make {count:,} groups, and the limit is {_MOST_GROUPS:,}. Group by "
                "fewer, or take one part at a time with where."
            )

    def names(self, statistic: Statistic, chosen: Sequence[str] | None) -> list[str]:
        """The columns to summarise. By default all the others that suit the statistic."""
        if statistic == "size":
            return []
        rows, unsuited = self.rows, _UNSUITED.get(statistic, ())
        for name in chosen or ():
            if (kind := rows.kind(name)) in unsuited:
                raise UsageError(f"{name!r} is a {kind}, which has no {statistic}. Leave it out.")
        others = [n for n in rows.columns if n not in self.by and rows.kind(n) not in unsuited]
        if not (names := others if chosen is None else [*dict.fromkeys(chosen)]):
            raise UsageError(f"there is no column to {statistic}. For numbers of rows, use size().")
        return names

    def members(self) -> Value:
        """[rows, groups]"""
        pairs = zip(self.by, self._levels, strict=True)
        return combinations([self.rows.cells(name).one_hot(levels) for name, levels in pairs])

    def frame(self, statistic: Statistic, names: Sequence[str], columns: Sequence[Any]) -> Any:
        """With a row for every group. A date is given in days."""
        import pandas as pd

        from hushtorch.tables.summaries import dates

        index = pd.MultiIndex.from_product(self._levels, names=self.by)
        index = index if len(self.by) > 1 else index.get_level_values(0)
        if statistic == "size":
            return pd.Series(columns[0], index)
        arrays = {
            name: dates(own) if (statistic, self.rows.kind(name)) == ("mean", "date") else own
            for name, own in zip(names, columns, strict=True)
        }
        return pd.DataFrame(arrays).set_axis(index)

    def reveal(self, statistic: Statistic, names: list[str], min_rows: int | None = None) -> Any:
        """A group with no rows is left out."""
        if not min_rows:
            members = self.members()
            revealed = reveal(*_secrets(self.rows, self.by, statistic, names, members))
            columns = self._columns(statistic, names, revealed)
            return self.frame(statistic, names, [c.numpy() for c in columns])[
                revealed[-1].numpy() > 0
            ]
        members, hidden = self._hidden(statistic, names, min_rows)
        # The hidden groups' rows are left out from the start, or they would show in the rounding.
        of_rows = primitives.ring_product(Matmul(), members, hidden)
        shows = logic.invert(logic.as_bit(of_rows))
        kept = {n: self.rows.stored(n).within(shows[:, at]) for at, n in enumerate(names, 1)}
        members = logic.as_bit(logic.select(shows[:, :1], members))
        rows = replace(self.rows, columns=kept, kept=self.rows.having(*self.by))
        secrets = _secrets(rows, (), statistic, names, members)
        *revealed, flags = reveal(*secrets, hidden)
        if flags.any():
            suppression.warn_of_hidden("some groups' results", min_rows)
        columns = self._columns(statistic, names, revealed)
        own_flags = flags.T[1:] if names else flags.T
        arrays = [*map(suppression.counts_with_nan, columns, own_flags)]
        return self.frame(statistic, names, arrays)[(revealed[-1] + flags[:, 0]).numpy() > 0]

    def _hidden(self, statistic: Statistic, names: list[str], min_rows: int) -> tuple[Value, Value]:
        """The members, and [groups, 1 + names]: whether the size and each statistic are hidden."""
        rows, dims = self.rows, len(self.by)
        hits = [suppression.with_gaps(rows, name) for name in self.by]
        everyone, shape = combinations(hits), [each.shape[1] for each in hits]
        present = side_by_side([rows.bits(None), *(rows.bits(rows.having(n)) for n in names)])
        counts = primitives.reshape(scores.dots(everyone, present), (*shape, -1))
        small = suppression.small_without_gaps(counts, min_rows)
        if statistic not in ("size", "count"):
            # The rows in no group count too, as their statistic follows from the whole table's.
            rare = suppression.has_small_class(rows, names, everyone, min_rows)
            small = primitives.concatenate(
                [small[..., :1], primitives.reshape(rare, (*shape, -1))], dims
            )
        hidden = suppression.without_gaps(suppression.hidden_cells(counts, small, min_rows), dims)
        hidden = primitives.reshape(hidden, (-1, 1 + len(names)))
        members = combinations([each[:, 1:] for each in hits])
        return members, suppression.either(hidden, hidden[:, :1])

    def _columns(
        self, statistic: Statistic, names: list[str], revealed: list[Tensor]
    ) -> list[Tensor]:
        values = revealed[0]
        if statistic in ("mean", "std"):
            values = values.where(revealed[1].bool(), torch.nan)
        if statistic != "sum":
            values = values.sqrt() if statistic == "std" else values
            return [values] if statistic == "size" else [*values.T]
        return [
            own.round().long()
            if self.rows.kind(name) != "number" and own.abs().max() < _EXACT_SUMS
            else own
            for name, own in zip(names, values.T, strict=True)
        ]


def _secrets(
    rows: Rows, by: Sequence[str], statistic: Statistic, names: list[str], members: Value
) -> list[Floating | Value]:
    """The first is the statistic, and the last is zero for a group with no rows."""
    if statistic == "size":
        return [primitives.total(members, [0])]
    if statistic == "count":
        present = side_by_side([rows.bits(rows.having(name)) for name in names])
        return [scores.dots(members, present), _any(members)]
    # Without the rows that are in no group, whose sizes would show in the others' rounding.
    x, is_present = replace(rows, kept=rows.having(*by)).numbers(names)
    if statistic == "sum":
        return [x.sums_over(members), _any(members)]
    counts = scores.dots(members, is_present)
    if statistic == "mean":
        return [x.sums_over(members) / Floating.of(counts), logic.less(0, counts), _any(members)]
    sizes = Floating.of(counts)
    variances = scores.squared_deviations(x, is_present, members, sizes) / (sizes - 1)
    return [variances, logic.less(1, counts), _any(members)]


def combinations(one_hots: Sequence[Value]) -> Value:
    """A column for each combination of the matrices' columns. The last one's vary fastest."""
    hits, *others = one_hots
    for each in others:
        pairs = multiply(hits[:, :, None], each[:, None])
        hits = primitives.reshape(pairs, (each.shape[0], hits.shape[1] * each.shape[1]))
    return hits


def _any(members: Value) -> Value:
    return logic.less(0, primitives.total(members, [0]))
