"""Rounding a matrix product only once its use is known.

Note [Late rounding]
Rounding costs a round and up to 32 bytes an element, and often something better comes next.
Max-pooling picks among the unrounded values, and rounds only the winners. An optimizer rounds a
gradient and its product with the learning rate in one go. Any other use rounds the product then,
and so does `synchronize()`, which leaves no work hidden from a clock.
"""

import contextvars
import dataclasses
from typing import Any

import torch

from hushtorch.ring.bilinear import Bilinear
from hushtorch.tensors import primitives
from hushtorch.tensors.backends import CLEAR
from hushtorch.tensors.call import watcher
from hushtorch.tensors.value import Format, Value
from hushtorch.workers.traffic import unfinished


@dataclasses.dataclass(frozen=True)
class _Pending:
    source: Value | tuple[Bilinear, Value, Value]
    """The unrounded product, or what gives it."""
    format: Format
    bits: int
    """To be rounded off."""
    is_gradient: bool
    bias: Value | None = None

    def unrounded(self) -> Value:
        source = self.source
        exact = source if isinstance(source, Value) else primitives.ring_product(*source)
        return self._biased(exact, 1 << self.bits)

    def rounded(self, factor: float = 1) -> Value:
        factor *= 2.0**-self.bits
        if isinstance(self.source, Value):
            return self._biased(primitives.truncate(self.source, factor, self.format), 1)
        return self._biased(primitives.rounded_product(*self.source, factor, self.format), 1)

    def _biased(self, value: Value, multiple: int) -> Value:
        if self.bias is None:
            return value
        terms = [(1, value), (multiple, self.bias)]
        return primitives.combine(value.backend, terms, 0, value.shape, value.format)


def product(form: Bilinear, left: Value, right: Value, format: Format) -> Value:
    """In a format that is coarser than the exact product's."""
    shape, bits = form.shape(left.shape, right.shape), left.scale + right.scale - format.scale
    is_gradient = torch._C._current_graph_task_id() != -1
    # A weight's gradient waits for the optimizer, and must not keep larger activations alive.
    keeps_much = is_gradient and left.buffer.size + right.buffer.size > torch.Size(shape).numel()
    if keeps_much or left.buffer.is_public or right.buffer.is_public:
        exact = primitives.ring_product(form, left, right)
        return _defer(_Pending(exact, format, bits, is_gradient), exact)
    primitives.require_product_fits(form, left, right)
    like = Value.stored(left.backend, None, shape, format)
    return _defer(_Pending((form, left, right), format, bits, is_gradient), like)


def with_bias(fresh: Value, bias: Value) -> Value | None:
    """A product that nothing else has seen, plus a bias, if that too can be left unrounded."""
    pending = fresh.buffer.pending
    if not isinstance(pending, _Pending) or bias.format != fresh.format:
        return None
    unfinished.discard(fresh.buffer)
    return _defer(dataclasses.replace(pending, bias=bias), fresh)


def unrounded(value: Value) -> Value:
    """The finest form that there is of a value."""
    pending = value.buffer.pending
    if not isinstance(pending, _Pending):
        return value
    format = value.format._replace(scale=value.scale + pending.bits)
    return Value(pending.unrounded().buffer, value.layout, format, value.dtype)


def take_unrounded(value: Value) -> Value:
    """The same, for a rule that does the rounding itself."""
    if not value.layout.fills(value.buffer.size):
        return value
    unfinished.discard(value.buffer)
    return unrounded(value)


def take_scaled(gradient: Value, factor: float, format: Format) -> Value | None:
    """Its ring values times a factor, with one rounding in all, if it is still unrounded."""
    pending = gradient.buffer.pending
    is_fit = isinstance(pending, _Pending) and pending.is_gradient and pending.bias is None
    if not is_fit or not gradient.layout.fills(gradient.buffer.size):
        return None
    assert isinstance(pending, _Pending)
    unfinished.discard(gradient.buffer)
    return pending.rounded(factor).with_layout(gradient.layout).read_as(format)


def _defer(pending: _Pending, like: Value) -> Value:
    context = contextvars.copy_context()  # So that the work is put down to this op.

    def compute() -> Any:
        return context.run(pending.rounded).buffer.handle

    result = Value.deferred(like.backend, compute, like.shape, pending.format)
    result.buffer.pending = pending
    if like.backend is not CLEAR or watcher.get():
        unfinished.add(result.buffer)
    return result
