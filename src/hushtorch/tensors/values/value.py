"""What rules compute with: an immutable view of stored ring values, and their number format."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor

from hushtorch.ring.encoding import RANGE_BITS, decode
from hushtorch.ring.words import Shape
from hushtorch.runtime.coordinator.trace import save_if_tracing, traces
from hushtorch.runtime.op import Op
from hushtorch.tensors.values.backends import Backend
from hushtorch.tensors.values.layout import Layout, contiguous


class Format(NamedTuple):
    """See Note [Scales] in arithmetic.py."""

    precision: int
    """The fractional bits that the user asked for. 0 for whole numbers, which are exact."""
    scale: int
    """The fractional bits that the ring values have."""

    @property
    def extra_bits(self) -> int:
        return self.scale - self.precision


EXACT = Format(0, 0)
RING_LIMIT = 1 << RANGE_BITS
_Kept = TypeVar("_Kept")


class Buffer:
    """Ring values on a back end, which may be left uncomputed until something needs them."""

    def __init__(self, backend: Backend[Any], size: int, compute: Callable[[], object]) -> None:
        self.backend = backend
        self.size = size
        self.bound = float(RING_LIMIT)
        """No value is larger in size, unless its alarm is set. See Note [Bounds]."""
        self.op_name = "an op before a save"
        """The ATen op that made it, which is to blame if it is out of range."""
        self.has_mask = False
        """Whether a stand-in for a mask's infinity went into it. See `masks.py`."""
        self.mask_size = 0.0
        """The size of the largest constant that was stood in for, of either sign."""
        self.is_public = False
        """Whether it is a public operand, encoded here. Products with one need no protocol."""
        self.notes: dict[str, Any] = {}
        """By-products that a later rule can use. They stay true, as a buffer never changes."""
        self.op: Op[Value] | None = None
        """The op that will compute it, until that has run. See Note [Lazy truncation]."""
        self.compute = compute

    @property
    def has_infinity(self) -> bool:
        return self.mask_size == math.inf

    @functools.cached_property
    def handle(self) -> Any:
        if traces:
            save_if_tracing(self)
        handle = self.compute()
        self.op = None
        del self.compute  # This frees the operands.
        return handle


@dataclass(slots=True, eq=False)
class Value:
    buffer: Buffer
    layout: Layout
    format: Format
    dtype: torch.dtype

    @staticmethod
    def deferred(
        backend: Backend[Any],
        make_handle: Callable[[], object],
        shape: Sequence[int],
        format: Format,
        dtype: torch.dtype | None = None,
    ) -> "Value":
        buffer = Buffer(backend, math.prod(shape), make_handle)
        dtype = dtype or (torch.float64 if format.scale else torch.int64)
        return Value(buffer, contiguous(tuple(shape)), format, dtype)

    @staticmethod
    def stored(
        backend: Backend[Any],
        handle: object,
        shape: Sequence[int],
        format: Format,
        dtype: torch.dtype | None = None,
    ) -> "Value":
        value = Value.deferred(backend, lambda: handle, shape, format, dtype)
        value.buffer.handle = handle
        return value

    @property
    def backend(self) -> Backend[Any]:
        return self.buffer.backend

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def scale(self) -> int:
        return self.format.scale

    @property
    def bound(self) -> float:
        """A public bound on the size of its numbers."""
        return math.ldexp(self.ring_bound, -self.scale)

    @property
    def ring_bound(self) -> float:
        return 1.0 if self.dtype is torch.bool and not self.scale else self.buffer.bound

    @property
    def whole_buffer(self) -> "Value":
        """All of its buffer, flat."""
        return self.with_layout(contiguous((self.buffer.size,)))

    @property
    def is_whole_buffer(self) -> bool:
        return self.layout.is_contiguous() and self.layout.fills(self.buffer.size)

    def note(self, name: str) -> Any:
        """What the rule that made this value left on it, or None."""
        return self.buffer.notes.get(name) if self.is_whole_buffer else None

    def remember(self, name: str, key: object, compute: Callable[[], _Kept]) -> _Kept:
        """Computes once for this view and key. The result must not refer to this buffer."""
        key = key, self.layout, self.format, self.backend.generation
        if self.buffer.notes.get(name, [None])[0] != key:
            save_if_tracing(self.buffer)
            self.buffer.notes[name] = key, compute()
        kept: _Kept = self.buffer.notes[name][1]
        return kept

    def peek(self) -> Tensor | None:
        """The numbers in float64, for checking a domain. None if real workers hold them."""
        ring = self.backend.peek(self.buffer.handle, self.layout)
        return None if ring is None else decode(ring, self.scale, torch.float64)

    def read_as(self, format: Format, dtype: torch.dtype | None = None) -> "Value":
        """The same ring values in another format, which multiplies them by a power of two."""
        dtype = dtype or (torch.float64 if format.scale else torch.int64)
        return Value(self.buffer, self.layout, format, dtype)

    def alias(self) -> "Value":
        """The same ring values and notes in another buffer, which can take notes of its own."""
        copy = Value.stored(self.backend, self.buffer.handle, [self.buffer.size], self.format)
        copy.buffer.notes, copy.buffer.bound = dict(self.buffer.notes), self.buffer.bound
        copy.buffer.op_name, copy.buffer.has_mask = self.buffer.op_name, self.buffer.has_mask
        copy.buffer.mask_size = self.buffer.mask_size
        return Value(copy.buffer, self.layout, self.format, self.dtype)

    def with_layout(self, layout: Layout) -> "Value":
        return Value(self.buffer, layout, self.format, self.dtype)

    def view(self, take_view: Callable[[Tensor], Tensor]) -> "Value":
        return self.with_layout(Layout.of(take_view(self.layout.meta())))

    def __getitem__(self, slices: Any) -> "Value":
        return self.view(lambda meta: meta[slices])

    def expand(self, shape: Sequence[int]) -> "Value":
        return self if shape == self.shape else self.view(lambda meta: meta.expand(shape))

    def movedim(self, source: int, destination: int) -> "Value":
        return self.view(lambda meta: meta.movedim(source, destination))

    def permute(self, dims: Sequence[int]) -> "Value":
        return self.view(lambda meta: meta.permute(tuple(dims)))


Number: TypeAlias = int | float
Operand: TypeAlias = Value | Tensor | Number
"""A plain tensor or a number is public."""


def visible(operand: Value | Tensor) -> Tensor | None:
    """The numbers, for checking them: a public operand's always, a secret's as `peek` has them."""
    return operand if isinstance(operand, Tensor) else operand.peek()


def shape_of(operand: Operand) -> Shape:
    return tuple(operand.shape) if isinstance(operand, Value | Tensor) else ()
