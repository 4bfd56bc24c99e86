"""Truncating a gradient, or taking a ReLU, only once its use is known.

Note [Lazy truncation]
Truncation costs a round and up to 32 bytes an element. So the buffer of a weight's gradient only
records the `Op` that would compute it, and an optimizer then truncates the gradient and its product
with the learning rate in one go. In inference, ReLU likewise waits for max-pooling, which leaves it
fewer elements. Any other use runs the op as it stands, and so does `synchronize()`, so that no
clock misses it.
"""

import contextvars
import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from hushtorch.protocols import Multiply
from hushtorch.protocols.compare import Compare
from hushtorch.ring.bilinear import Bilinear
from hushtorch.ring.words import Shape
from hushtorch.runtime.coordinator.traffic import unfinished
from hushtorch.runtime.op import Op
from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.backends import CLEAR, Backend
from hushtorch.tensors.values.bounds import bound_of
from hushtorch.tensors.values.call import current_call, is_in_backward
from hushtorch.tensors.values.launching import check_range, in_range, launch, observer, op_of
from hushtorch.tensors.values.value import Format, Value

_SMALL_OPERANDS = 1 << 18


def product(form: Bilinear, left: Value, right: Value, format: Format) -> Value:
    """The product, in a format that is coarser than the exact product's."""
    shape = form.shape(left.shape, right.shape)
    factor = 2.0 ** (format.scale - left.scale - right.scale)
    # A weight's gradient waits for the optimizer, and must not keep larger activations alive.
    is_heavy = left.buffer.size + right.buffer.size > max(math.prod(shape), _SMALL_OPERANDS)
    if not is_in_backward() or is_heavy or left.buffer.is_public or right.buffer.is_public:
        return primitives.rounded_product(form, left, right, factor, format)
    op = op_of(Multiply(form, factor), left, right)
    check_range(left.backend, op, format)  # So that the op that overflows is the one to raise.
    return _pending(left.backend, op, shape, format)


def rectified(x: Value) -> Value:
    """ReLU, where no backward pass will want its signs."""
    if _relu_input(x):
        return x
    zero = deferred(lambda: primitives.constant(x.backend, 0, x.format), x.backend, (), x.format)
    zero.buffer.bound = 0.0
    # A check that waited with the op would not lower the result's bound, and so would be repeated.
    op = primitives.comparison_of("max", zero, in_range(x))
    return _pending(x.backend, op, x.shape, x.format)


def take_scaled(gradient: Value, factor: float, format: Format) -> Value | None:
    """A gradient's ring values times a factor, with one truncation in all, if none has run yet."""
    match gradient.buffer.op:
        case Op(name, Multiply(form, float(pending)), [left, right]) if (
            gradient.layout.fills(gradient.buffer.size) and factor * pending < 1
        ):
            op = Op(name, Multiply(form, factor * pending), [left, right])
            scaled = launch(left.backend, op, form.shape(left.shape, right.shape), format)
            unfinished.discard(gradient.buffer)
            return scaled.with_layout(gradient.layout).read_as(format)
    return None


def take_unrectified(value: Value) -> Value | None:
    """The input of a pending ReLU, for a rule that does the ReLU itself."""
    x = _relu_input(value)
    if not (x and value.is_whole_buffer and (value.shape, value.format) == (x.shape, x.format)):
        return None
    unfinished.discard(value.buffer)
    return x


def preview(value: Value) -> Tensor | None:
    """As `Value.peek`, but a pending op stays pending."""
    if x := _relu_input(value):
        seen = preview(x)
        return None if seen is None else value.layout.on(seen.relu().contiguous())
    return value.peek()


def deferred(
    compute: Callable[[], Value], backend: Backend[Any], shape: Shape, format: Format
) -> Value:
    """A value that is computed when it is first read."""
    return _in_context(lambda: in_range(compute()), backend, shape, format)


def postponed(
    compute: Callable[[], Value], backend: Backend[Any], shape: Shape, format: Format, bound: float
) -> Value:
    """As `deferred`, but it keeps this bound on its ring values, and `synchronize()` runs it."""
    result = _in_context(compute, backend, shape, format)
    result.buffer.bound, result.buffer.op_name = bound, current_call.get().op_name
    if backend is not CLEAR or observer.get():
        unfinished.add(result.buffer)
    return result


def _in_context(
    compute: Callable[[], Value], backend: Backend[Any], shape: Shape, format: Format
) -> Value:
    context = contextvars.copy_context()  # So that a dry run counts the work in the current layer.
    return Value.deferred(backend, lambda: context.run(compute).buffer.handle, shape, format)


def _pending(backend: Backend[Any], op: Op[Value], shape: Shape, format: Format) -> Value:
    result = postponed(
        lambda: launch(backend, op, shape, format), backend, shape, format, bound_of(op)
    )
    result.buffer.op, result.buffer.op_name = op, op.name
    return result


def _relu_input(value: Value) -> Value | None:
    op = value.buffer.op
    return op.inputs[1] if op and isinstance(op.primitive, Compare) else None
