"""The one record of an op on shares, which every stage from a rule to a worker reads.

A rule makes an `Op[Value]`, whose operands know their shape, scale and public bound. Lazy
truncation keeps and rewrites it, and a dry run adds up its cost. On its way to the workers each
operand becomes a `Ref` to stored shares. The round scheduler orders that `Op[Ref]`, preprocessing
deals for it, and the command `Run` is the same record with a step's number. A worker derives the
digest that an owner approves from the `Run` that it carried out.
"""

from collections.abc import Sequence
from typing import Generic, Protocol, TypeVar

import msgspec

from hushtorch.protocols import Operation, Primitive
from hushtorch.ring.words import Shape


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


_Operand = TypeVar("_Operand", bound=_Shaped)


class Op(msgspec.Struct, Generic[_Operand], frozen=True, array_like=True):
    """One primitive, applied to its secret operands. All of the record is public."""

    name: str
    """The ATen op that it is a part of, for errors and reports."""
    primitive: Operation
    inputs: Sequence[_Operand]

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(each.shape for each in self.inputs)

    @property
    def dealing(self) -> tuple[Primitive, tuple[Shape, ...]]:
        """All that its correlated randomness depends on."""
        return self.primitive, self.primitive.dealt_for(self.shapes)
