"""The rows and columns that one value rests on.

Note [Pooled and own rows]
An element rests on its own row, which a map gives, and on the rows that are pooled in the whole
value. So in x - x.mean(0), each element has its own row, and all rows are pooled. A sum over rows
pools them. Where an element has several rows of its own, one stands for them and the rest are
pooled. That counts too many for a slice of the value, but never too few. Columns go the same way.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from hushtorch.policy.provenance import id_maps
from hushtorch.policy.provenance.id_maps import EMPTY, Ids, IdSet, StridedView, set_of, union
from hushtorch.ring.words import Shape


class SourceTable(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """A hosted tensor of samples, or one side of a join."""

    owner: str
    data: str
    split: str
    is_open: bool
    total: int
    """The rows in the owner's file."""
    length: int
    first_id: int
    """The same for inputs and labels, which have the same rows."""
    columns: tuple[tuple[str, int], ...]
    """Each name, and how many numbers it has in a row."""


class RowRisk(enum.IntEnum):
    """Why a result could tell of few rows. Saves hold these numbers."""

    SECRET_WEIGHTS = 0
    OWN_ROWS = 1
    FEW_ROWS = 2
    DIFFERENCE = 3
    WEIGHTS = 4
    CONDITION = 5
    EXTREME = 6
    UNTRACKED = 7
    RANK = 8
    UNTRACKED_PART = 9
    """Unlike `UNTRACKED`, a sum does not clear it."""


class Narrowing(NamedTuple):
    rows: int
    risk: RowRisk


class Support(NamedTuple):
    """Rows, or columns. See Note [Pooled and own rows]."""

    own: Ids | None = None
    pooled: IdSet = EMPTY

    @property
    def ids(self) -> IdSet:
        return union(self.pooled, set_of(self.own))


class Dependence(NamedTuple):
    shape: Shape = ()
    """With length 1 where the value is known to repeat. A stored value's maps need it in full."""
    tables: frozenset[SourceTable] = frozenset()
    rows: Support = Support()
    columns: Support = Support()
    summed: IdSet | None = EMPTY
    """The rows of the last sum behind it, without those that only went into a mean or a model.

    None for an accumulation of such sums over time, as a model's weights are.
    """
    rows_each: int = 1
    """The fewest rows that an element's own row stands for."""
    narrowing: Narrowing | None = None
    is_bound: bool = False
    """Whether it may rest on fewer rows."""
    is_constant: bool = False
    """Whether it favours no row, as one public number or dropout's mask does not."""
    is_condition: bool = False
    """Whether it is a comparison's result."""
    has_signed_zeros: bool = False
    """Whether floats were multiplied by 0. That keeps their signs and NaNs, until it is summed."""
    is_unknown: bool = False
    """Whether some of it comes from a save that has no rows."""
    pivots: IdSet = EMPTY
    """Rows that were combined with every other. A mean is often x[0] + (x - x[0]).mean()."""

    @staticmethod
    def of_table(table: SourceTable, shape: Shape, names: Sequence[str]) -> "Dependence":
        """`names` has one for each element of a row, or one for them all."""
        rows = id_maps.along(table.first_id + np.arange(shape[0]), 0, len(shape))
        ids = np.array([*map(id_maps.first_id, names)], np.int64)
        columns = ids.reshape((1, *shape[1:]) if len(names) > 1 else (1,) * len(shape))
        return Dependence(shape, frozenset([table]), Support(rows), Support(columns))

    @property
    def has_rows(self) -> bool:
        return self.rows.own is not None or bool(self.rows.pooled)

    @property
    def has_maps(self) -> bool:
        return self.rows.own is not None or self.columns.own is not None

    def with_maps(self, shape: Shape, rows: Ids | None, columns: Ids | None) -> "Dependence":
        down, across = Support(rows, self.rows.pooled), Support(columns, self.columns.pooled)
        return Dependence(shape, self.tables, down, across, *self[4:])

    def viewed(self, view: StridedView) -> "Dependence":
        """A view of the stored value, which must stay within it."""
        shape = view[0]
        if 0 in shape:
            return self.nothing(shape)
        if not self.has_maps:
            whole = self.in_part() if math.prod(shape) < math.prod(self.shape) else self
            return whole if shape == self.shape else Dependence(shape, *whole[1:])
        if view == id_maps.whole_view(self.shape):
            return self
        try:
            rows, columns = (
                None
                if each.own is None
                else id_maps.viewed(each.own, self.shape, view, self.is_bound)
                for each in (self.rows, self.columns)
            )
        except id_maps.MapTooLargeError:
            return self.untracked(shape)
        return self.with_maps(shape, rows, columns)

    def reshaped(self, shape: Shape) -> "Dependence":
        if self.has_maps and math.prod(shape) != math.prod(self.shape):
            raise ValueError("the sizes differ")
        return self.viewed(id_maps.whole_view(shape))

    def permuted(self, order: Sequence[int]) -> "Dependence":
        maps = [
            None if e.own is None else e.own.transpose(order) for e in (self.rows, self.columns)
        ]
        return self.with_maps(tuple(self.shape[axis] for axis in order), *maps)

    def unsqueezed(self, axis: int) -> "Dependence":
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        rows, columns = (
            None if own is None else own.reshape((*own.shape[:axis], 1, *own.shape[axis:]))
            for own in (self.rows.own, self.columns.own)
        )
        return self.with_maps(shape, rows, columns)

    def in_part(self) -> "Dependence":
        """For when only some elements go on. If their rows were lost, those may be very few."""
        if self.narrowing and self.narrowing.risk is RowRisk.UNTRACKED:
            return self._replace(narrowing=self.narrowing._replace(risk=RowRisk.UNTRACKED_PART))
        return self

    def nothing(self, shape: Shape) -> "Dependence":
        """A value that carries this one's label, and none of its data."""
        return Dependence(shape, self.tables, is_unknown=self.is_unknown)

    def untracked(self, shape: Shape = ()) -> "Dependence":
        """A value in which any element may rest on any of this one's."""
        own, narrowing = set_of(self.rows.own), self.narrowing
        return Dependence(
            shape,
            self.tables,
            Support(None, union(self.rows.pooled, own)),
            Support(None, self.columns.ids),
            None if self.summed is None else union(self.summed, own),
            narrowing=narrowing or (Narrowing(self.rows_each, RowRisk.UNTRACKED) if own else None),
            is_bound=self.is_bound or id_maps.size_of(own) > 1,
            has_signed_zeros=self.has_signed_zeros,
            pivots=self.pivots,
            is_unknown=self.is_unknown,
        )

    def everything(self, shape: Shape = ()) -> "Dependence":
        """A value that may rest on any part of this one's tables."""
        rows, columns = EMPTY, EMPTY
        for table in self.tables:
            rows = union(rows, {table.first_id >> 32: (1 << table.length) - 1})
            columns = columns | {id_maps.first_id(name) >> 32: 1 for name, _ in table.columns}
        return Dependence(
            shape,
            self.tables,
            Support(None, rows),
            Support(None, columns),
            rows,
            narrowing=Narrowing(1, RowRisk.UNTRACKED) if rows else None,
            is_bound=True,
            is_unknown=self.is_unknown,
        )
