"""A table's column as a shared tensor, whose comparisons know of categories, dates and gaps."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.tables import filters, scores
from hushtorch.tables.cells import Cells, Relation
from hushtorch.tables.filters import Filter
from hushtorch.tables.layout import codes, has_numbers
from hushtorch.tables.mask import SharedMask, TableTensor
from hushtorch.tables.rows import REAL, Rows, as_tensor
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add
from hushtorch.tensors.values.launching import in_range
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Value

_LARGEST_REAL = 2.0**41
_OPS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne"}


class SharedColumn(TableTensor):
    """What `table[name]` gives: a shared vector in raw units.

    Numbers are float64, and a date is in days since 1970. A boolean is bool. A category is the
    int64 place of its name in the schema, unless its names are integers, which it then holds.
    Integers that may be past 2e12, as ids are, stay int64.

    Comparisons with a constant or another column are exact, and are as in pandas: they take a
    category's name or a date, and a gap is only ever unequal. `sum()` and `mean()` skip gaps. Any
    other op reads a gap, or a row that `where` left out, as 0. If there is one, revealing the
    result gives a `RangeWarning`. `fillna` avoids that.
    """

    _rows: Rows
    _cells: Cells
    _original: Value | None = None
    """A view has none."""

    @staticmethod
    def _of(rows: Rows, name: str) -> "SharedColumn":
        with rows.computing(f"table[{name!r}]"):
            cells, dtype = rows.cells(name), _dtype(rows, name)

        def compute() -> object:
            with rows.computing(f"table[{name!r}]"):
                values = in_range(primitives.compact(_values(cells, dtype)))
                if cells.is_present:
                    problem = f"{name!r} has gaps, or rows that where() left out. Use fillna()."
                    gaps = logic.invert(cells.is_present)
                    values = checks.flag(values, gaps, problem, at_once=False)
                return values.buffer.handle

        format = REAL if dtype.is_floating_point else EXACT
        value = Value.deferred(rows.backend, compute, (rows.count,), format, dtype)
        column = SharedColumn._over(Storage.of(value), value.layout, dtype)
        column._rows, column._cells, column._original = rows, cells, value
        return column

    def __lt__(self, other: Any) -> Tensor:
        return self._compare("<", other)

    def __le__(self, other: Any) -> Tensor:
        return self._compare("<=", other)

    def __gt__(self, other: Any) -> Tensor:
        return self._compare(">", other)

    def __ge__(self, other: Any) -> Tensor:
        return self._compare(">=", other)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return self._compare("==", other)

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return self._compare("!=", other)

    __hash__ = SharedTensor.__hash__

    def between(self, left: object, right: object) -> Tensor:
        """Finds the rows whose value is in a range, with both its ends.

        Args:
            left: The lowest number or date.
            right: The highest.

        Returns:
            A shared mask.
        """
        return (self >= left) & (self <= right)

    def isin(self, values: Iterable[object]) -> Tensor:
        """Finds the rows that have one of these values.

        Args:
            values: Categories' names, numbers or dates.

        Returns:
            A shared mask.

        Raises:
            UsageError: A value does not suit the column.
        """
        with self._computing("isin"):
            cells = self._unchanged_cells()
            if isinstance(values, str) or not (values := [*values]):
                raise UsageError('isin needs a list of one value or more, as in isin(["a", "b"])')
            return self._mask(filters.is_in(cells, values), "isin", values)

    def notna(self) -> Tensor:
        """Finds the rows that have a value.

        Returns:
            A shared mask.
        """
        with self._computing("notna"):
            return self._mask(self._rows.bits(self._cells.is_present), "notna")

    def isna(self) -> Tensor:
        """Finds the gaps.

        Returns:
            A shared mask.
        """
        return ~self.notna()

    def fillna(self, value: object) -> Tensor:
        """Fills the gaps.

        Args:
            value: A number, a category's name or a date.

        Returns:
            A shared tensor of the same dtype.

        Raises:
            UsageError: The value does not suit the column.
        """
        with self._computing("fillna"):
            cells = self._unchanged_cells()
            number = cells.number_of(value)
            if not has_numbers(cells.field):
                number = [*codes(cells.field).values()].index(int(number))
            if not self.is_floating_point() and torch.tensor(number).to(self.dtype) != number:
                raise UsageError(f"{cells.field.name!r} is {self.dtype}, and cannot hold {value!r}")
            gaps = logic.invert(self._rows.bits(cells.is_present))
            filled = add(_values(cells, self.dtype), multiply(gaps, number))
            return as_tensor(filled, self.dtype)

    def sum(self, *args: Any, **kwargs: Any) -> Tensor:
        """As on any tensor. With no arguments, it skips gaps."""
        if args or kwargs or not self._is_unchanged or not has_numbers(self._cells.field):
            return super().sum(*args, **kwargs)
        return self.fillna(0).sum()

    def mean(self, *args: Any, **kwargs: Any) -> Tensor:
        """As on any tensor. With no arguments, it skips gaps."""
        if args or kwargs or not self._is_unchanged or not has_numbers(self._cells.field):
            return super().mean(*args, **kwargs)
        with self._rows.computing("mean"):
            x, is_present = self._rows.numbers([self._cells.field.name])
            is_empty = logic.equal(scores.count(is_present), 0)
            mean = scores.mean(x, is_present).fixed(REAL)
            return as_tensor(checks.flag(mean, is_empty, "a mean of no rows")[0, 0], torch.float64)

    @property
    def _is_unchanged(self) -> bool:
        """After a write, it is a tensor like any other."""
        original = self._original
        return self._live_storage.content is original and self.shape == getattr(
            original, "shape", ()
        )

    def _computing(self, name: str) -> AbstractContextManager[None]:
        if self._original is None:
            raise UsageError(f"{name} needs a whole column. Call it first, and index its result.")
        return self._rows.computing(name)

    def _unchanged_cells(self) -> Cells:
        if not self._is_unchanged:
            raise UsageError("this column was changed in place. Take it from the table again.")
        return self._cells

    def _compare(self, relation: Relation, other: Any) -> Tensor:
        is_column = isinstance(other, SharedColumn) and other._is_unchanged
        is_alike = is_column and (other._backend, other.shape) == (self._backend, self.shape)
        compare: Callable[[Tensor, Any], Tensor] = getattr(torch, _OPS[relation])
        if not self._is_unchanged:
            return compare(self, other)
        if isinstance(other, Tensor) and not is_alike:
            if self._cells.is_present is None or not has_numbers(self._cells.field):
                return compare(self, other)
            holds = compare(self.fillna(0), other)
            return holds | self.isna() if relation == "!=" else holds & self.notna()
        with self._rows.computing(_OPS[relation]):
            bits = self._cells.compare(relation, other._cells if is_column else other)
            return as_tensor(bits, torch.bool) if is_column else self._mask(bits, relation, [other])

    def _mask(self, bits: Value, test: filters.Test, values: Sequence[object] = ()) -> Tensor:
        own = Filter.of(self._rows, self._cells.field.name, test, values)
        return SharedMask._of(as_tensor(bits, torch.bool), own)


def _dtype(rows: Rows, name: str) -> torch.dtype:
    field = rows.field(name)
    values = (rows.values or {}).get(name, ())
    known = [field.minimum or 0, field.maximum or 0, *values[:1], *values[-1:]]
    is_id = field.kind == "integer" and max(map(abs, known)) >= _LARGEST_REAL
    if is_id or not has_numbers(field):
        return torch.int64
    return torch.bool if field.kind == "boolean" else torch.float64


def _values(cells: Cells, dtype: torch.dtype) -> Value:
    if not has_numbers(cells.field):
        if [*(levels := cells.field.levels)] == sorted(levels):
            return cells.whole
        return primitives.total(multiply(cells.one_hot(levels), torch.arange(len(levels))), [1])
    if dtype is torch.bool:
        return logic.as_bit(cells.whole)
    return cells.fixed(REAL) if dtype.is_floating_point else cells.whole
