"""What a tensor and its views have in common, and how they write to it."""

import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.tensors import moments
from hushtorch.tensors.values import arithmetic, logic, masks, primitives, residuals
from hushtorch.tensors.values.backends import Backend
from hushtorch.tensors.values.call import AtenCall, OptimizerStep, is_in_backward
from hushtorch.tensors.values.layout import Layout, contiguous
from hushtorch.tensors.values.value import Format, Operand, Value

next_serial = itertools.count().__next__


@dataclass(slots=True, weakref_slot=True, eq=False)
class Storage:
    """Buffers never change, so a write points the storage at a new one, and all views follow.

    A write that fails therefore changes nothing, and a clone costs nothing.
    """

    content: Value | Tensor
    """A plain tensor is a public constant, as from `ones_like`, that has not met a secret yet."""
    backend: Backend[Any]
    precision: int
    digits: tuple[int, int] | None = None
    """The base and the number of digits, if `fix_precision` made it. See `fixed.py`."""
    step: OptimizerStep | None = None
    """The optimizer's step that it belongs to. See Note [Optimizer steps]."""
    is_gradient: bool = False
    """Whether it holds a gradient, or was computed from one outside autograd."""
    serial: int = field(default_factory=next_serial)
    """The order in which storages were made, by which an undo log tells which ones are new."""
    origin: "weakref.ref[Storage] | None" = None
    """For a constant, the secret that it was made like. It does not keep those shares alive."""

    @staticmethod
    def of(value: Value) -> "Storage":
        """For a value that fills its buffer."""
        return Storage(value, value.backend, value.format.precision)

    def secret_origin(self) -> "Storage | None":
        """Itself if it is secret, or else its origin. A draw into it gets that one's owners."""
        if isinstance(self.content, Value):
            return self
        return None if self.origin is None else self.origin()

    def follow(self, call: AtenCall) -> None:
        """Inherits from the operands of the call that made it."""
        self.step, self.is_gradient = call.step, call.on_gradients or is_in_backward()

    def read(self, layout: Layout, dtype: torch.dtype) -> Value | Tensor:
        if isinstance(self.content, Tensor):
            return layout.on(self.content)
        return Value(self.content.buffer, layout, self.content.format, dtype)

    def share_constant(self) -> None:
        """Turns a public constant into shares, as it may now stand for data."""
        if isinstance(self.content, Tensor):
            bits = (self.precision or DEFAULT_PRECISION) if self.content.is_floating_point() else 0
            whole = contiguous((self._size(),)).on(self.content)
            self.content = arithmetic.encode_masked(whole, Format(bits, bits), self.backend)
            self.precision = bits

    def write(self, layout: Layout, dtype: torch.dtype, source: Operand) -> None:
        """Keeps the storage's precision. The extra bits are those of the coarsest part."""
        if any(n > 1 and step == 0 for n, step in zip(layout.shape, layout.strides, strict=True)):
            raise RuntimeError("cannot write to an expanded tensor: clone() it first")
        size, kept = self._size(), self.precision if isinstance(self.content, Value) else 0
        if isinstance(source, Value):
            source = logic.cast(source, dtype)
        if layout.fills(size):
            (value,) = arithmetic.align(source, precision=kept)
            content = primitives.lay_out(value.expand(layout.shape), layout)
            if content.buffer is not value.buffer:
                moments.carry_over(value, content)
                residuals.carry_over(value, content)
        else:
            before = self.read(contiguous((size,)), dtype)
            before, value = arithmetic.align(before, source, precision=kept)
            content = moments.note_if_lost(primitives.place(before, layout, value), before, source)
        masks.note_if_masked(content, [source])
        self.content, self.precision = content, content.format.precision

    def _size(self) -> int:
        if isinstance(self.content, Value):
            return self.content.buffer.size
        return self.content.untyped_storage().nbytes() // self.content.element_size()
