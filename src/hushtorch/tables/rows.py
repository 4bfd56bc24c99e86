"""What a `SharedTable` holds, in the forms that its analyses start from."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from hushtorch.data.schema import Field, Kind, Schema
from hushtorch.errors import UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.tables import floating
from hushtorch.tables.cells import Cells, Mask, both
from hushtorch.tables.floating import Floating
from hushtorch.tables.layout import has_numbers, word_names
from hushtorch.tensors import operands
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.backends import Backend
from hushtorch.tensors.values.call import AtenCall, current_call
from hushtorch.tensors.values.layout import contiguous
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Format, Value
from hushtorch.wording import listed

REAL = Format(DEFAULT_PRECISION, DEFAULT_PRECISION)
MOST_LEVELS = 200
"""That a column of numbers may have, to be used as a category."""


@dataclass(frozen=True, eq=False)
class Rows:
    columns: Mapping[str, Cells]
    count: int
    backend: Backend[Any]
    kept: Mask = None
    values: Mapping[str, Sequence[float]] | None = None
    """If the script itself shared the table: each numeric column's distinct values, in order."""
    is_shuffled: bool = False
    """Whether making the table again would give its rows in another order, as a join does."""
    origin: Any = None
    """The `Origin`, while these are columns of a whole table that owners host under a policy."""
    filter: Any = None
    """The `Filter` that gives `kept`, if one does."""
    allowed: frozenset[str] = frozenset()
    """With no origin: the analyses that an owner would allow on its own whole table."""

    @staticmethod
    def of(schema: Schema, words: Value) -> "Rows":
        fields = [field for field in schema.fields if field.kind != "text"]
        # A schema may be from a peer. With a level twice, a row would count twice in a noisy sum.
        if any(len({*each}) < len(each) for each in (schema.names, *(f.levels for f in fields))):
            raise UsageError("the schema lists a column or a category twice")
        by_name = {name: words[:, at] for at, name in enumerate(word_names(fields))}
        columns = {field.name: Cells.of(field, by_name) for field in fields}
        return Rows(columns, words.shape[0], words.backend)

    @property
    def schema(self) -> Schema:
        return Schema(tuple(each.field for each in self.columns.values()))

    def only(self, names: Sequence[str]) -> "Rows":
        return replace(self, columns={name: self.stored(name) for name in names})

    def field(self, name: str) -> Field:
        return self.stored(name).field

    def kind(self, name: str) -> Kind:
        """As pandas would see it: a category of integers holds integers."""
        field = self.field(name)
        return "integer" if field.levels and has_numbers(field) else field.kind

    def stored(self, name: str) -> Cells:
        if not isinstance(name, str) or name not in self.columns:
            raise UsageError(
                f"the table has no column {name!r}. Its columns are {listed([*self.columns])}."
            )
        return self.columns[name]

    def cells(self, name: str) -> Cells:
        """With gaps in the rows that are not kept."""
        return self.stored(name).within(self.kept)

    def having(self, *names: str) -> Mask:
        """The kept rows that have no gap in these columns."""
        return both(self.kept, *(self.stored(name).is_present for name in names))

    def bits(self, mask: Mask) -> Value:
        return mask or logic.as_bit(primitives.constant(self.backend, 1, EXACT, (self.count,)))

    def numbers(self, names: Sequence[str]) -> tuple[Floating, Value]:
        """[rows, names]: the values, with zeros in the gaps, and a bit that is 0 in a gap."""
        columns = [self.cells(name) for name in names]
        zeros = primitives.constant(self.backend, 0, EXACT).expand((self.count,))
        wholes = side_by_side([each.whole for each in columns])
        fractions = side_by_side([each.fraction or zeros for each in columns])
        present = side_by_side([self.bits(each.is_present) for each in columns])
        return Floating.of_parts(wholes, fractions), logic.as_bit(present)

    def levels(self, name: str) -> list[Any]:
        """The values that a column can have, as pandas would show them."""
        field = self.field(name)
        if field.kind == "category":
            levels: list[Any] = [*map(int if has_numbers(field) else str, field.levels)]
            return levels if field.is_ordered else sorted(levels)
        if field.kind == "boolean":
            return [False, True]
        values: Sequence[float] | None = (self.values or {}).get(name)
        if field.kind == "integer" and field.minimum is not None and field.maximum is not None:
            values = values or range(math.ceil(field.minimum), math.floor(field.maximum) + 1)
        if values is None or field.kind == "date":
            raise UsageError(
                f"{name!r} is a {field.kind} column, whose values the schema does not list. Have "
                'its owner give it "categories", or use histogram or where.'
            )
        if values[MOST_LEVELS:]:
            raise UsageError(
                f"{name!r} can have over {MOST_LEVELS} values, which is too many for a category. "
                "Use histogram or where."
            )
        return [*values]

    @contextlib.contextmanager
    def computing(self, name: str) -> Iterator[None]:
        """For work on values. Owners are shown the name, and so is whoever gets an overflow."""
        token = current_call.set(AtenCall(name, self.backend, DEFAULT_PRECISION))
        try:
            yield
        finally:
            current_call.reset(token)


def side_by_side(columns: Sequence[Value]) -> Value:
    """A matrix, from vectors and matrices."""
    return primitives.concatenate([c if c.ndim == 2 else c[:, None] for c in columns], 1)


def as_tensor(value: Value, dtype: torch.dtype) -> SharedTensor:
    tensor = operands.to_tensor(value, operands.ResultSpec(contiguous(value.shape), dtype))
    assert isinstance(tensor, SharedTensor)
    return tensor


def reveal(*secrets: Floating | Value) -> list[Tensor]:
    """As one release. A `Floating` gives float64, and a value its whole numbers."""
    with shared_rounds():
        canonical = [each.canonical() if isinstance(each, Floating) else each for each in secrets]
    parts = [
        part
        for each in canonical
        for part in ([each.mantissa, each.exponent] if isinstance(each, Floating) else [each])
    ]
    flat = [primitives.reshape(each, [math.prod(each.shape)]).read_as(EXACT) for each in parts]
    words = as_tensor(primitives.concatenate(flat, 0), torch.int64).decrypt()
    pieces = zip(words.split([each.shape[0] for each in flat]), parts, strict=True)
    shown = (piece.view(part.shape) for piece, part in pieces)
    return [
        floating.decode(next(shown), next(shown)) if isinstance(each, Floating) else next(shown)
        for each in secrets
    ]
