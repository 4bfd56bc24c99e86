"""Products with an inverse, which is a reciprocal or a negative power.

An inverse has extra bits for the sake of its digits, and may well be large. So unlike a small
multiple, it does not pass them on to a product, where they would cost range.

Clamping one drops its extra bits, as a sum with a number would. But `(limit / norm).clamp(max=1)`
then goes on to multiply values as large as the norm. So a note says how to clamp it again with all
its digits, and a product reads that.

Note [Gradients of quotients]
Torch's gradient of a / d for d is `-grad * ((a / d) / d)`, and that of 1 / d is `-grad * (r * r)`.
The last factor can be far smaller or larger than the gradient, and no one scale suits both. So that
factor is left uncomputed, and its product with `grad` is taken in an order that keeps the digits:
a small d divides first, and a large one last.
"""

import math
from collections.abc import Callable

from torch import Tensor

from hushtorch.ring.bilinear import Bilinear, Elementwise
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.functions.elementary import (
    fine_format,
    fit_to_square,
    is_gradient_of,
    product_in,
)
from hushtorch.tensors.functions.reduction import fits
from hushtorch.tensors.values import lazy, primitives
from hushtorch.tensors.values.arithmetic import (
    as_number,
    extra_bits_after,
    public_magnitude,
    real_format,
    rescale,
    secret,
    with_extra_bits,
)
from hushtorch.tensors.values.call import current_call, is_in_backward
from hushtorch.tensors.values.layout import contiguous
from hushtorch.tensors.values.products import product
from hushtorch.tensors.values.value import Number, Operand, Value, shape_of
from hushtorch.torch_internals import current_autograd_node

_INVERSE_ROOT_BITS = 12
_FINE_BITS = 8
"""A clamp that drops fewer extra bits than this leaves no note."""
_IS_INVERSE, _TIMES_GRADIENT, _FINE = "is inverse", "times gradient", "fine factor"


def noted(inverse: Value) -> Value:
    """For a new value."""
    inverse.buffer.notes[_IS_INVERSE] = True
    return inverse


def note_choice(
    result: Value, choose: Callable[[Operand, Operand], Value], left: Operand, right: Operand
) -> Value:
    """For the result of `choose`, which picks between a value and a number in each place."""
    pair = [_fine(each) or as_number(each) for each in (left, right)]
    value, number = pair if isinstance(pair[0], Value) else reversed(pair)
    if not (isinstance(value, Value) and isinstance(number, Number)) or is_in_backward():
        return result
    format = value.format
    if format.scale - result.scale < _FINE_BITS or not fits(abs(number), format.scale):
        return result
    result = primitives.for_notes(result)
    layout, backend = result.layout, result.backend

    def compute() -> Value:
        constant = primitives.constant(backend, round(math.ldexp(number, format.scale)), format)
        chosen = choose(*(each if each is value else constant for each in pair))
        return primitives.lay_out(chosen.expand(layout.shape), layout)

    result.buffer.notes[_FINE] = (
        result.format,
        lazy.deferred(compute, backend, layout.shape, format),
    )
    return result


def with_clamped(form: Bilinear, left: Operand, right: Operand) -> Value | None:
    """The product, if one factor has the note of `note_choice`."""
    if isinstance(right, Value) and (fine := _fine(left)):
        return product(form, fine, right, most_extra_bits=right.format.extra_bits)
    if isinstance(left, Value) and (fine := _fine(right)):
        return product(form, left, fine, most_extra_bits=left.format.extra_bits)
    return None


def multiply(left: Operand, right: Operand) -> Value | None:
    """The product, or None if it needs nothing from here. Gradients do keep the extra bits."""
    if clamped := with_clamped(Elementwise(), left, right):
        return clamped
    if is_in_backward():
        return _times_gradient(left, right) or _for_inverse_root(left, right)
    if isinstance(left, Number) or isinstance(right, Number) or current_call.get().on_gradients:
        return None
    inverse, other = (left, right) if _is_inverse(left) else (right, left)
    if not (isinstance(inverse, Value) and _is_inverse(inverse)):
        return None
    size = public_magnitude(other) if isinstance(other, Tensor) else other.bound
    format = fine_format(inverse, size * inverse.bound)
    if isinstance(other, Value) and _is_inverse(other):
        return noted(product_in(format, fit_to_square(inverse), fit_to_square(other)))
    own = extra_bits_after(size or 1) if isinstance(other, Tensor) else other.format.extra_bits
    return product(Elementwise(), left, right, most_extra_bits=max(own, format.extra_bits))


def power_for_gradient(inverse: Value, exponent: int, least_extra_bits: int = 0) -> Value:
    """A whole power, which goes into the gradient one factor at a time."""

    def times(grad: Operand) -> Value:
        result = secret(grad)
        extra_bits = max(result.format.extra_bits, least_extra_bits)
        format = with_extra_bits(inverse.format.precision, extra_bits)
        for _ in range(exponent):
            result = product_in(format, result, inverse)
        return result

    return awaiting_gradient(inverse, lambda: times(1), times)


def awaiting_gradient(
    like: Value, compute: Callable[[], Value], times: Callable[[Operand], Value]
) -> Value:
    """A value that is computed only if something other than that product reads it."""
    is_dense = like.layout.fills(like.buffer.size)
    layout, format = like.layout if is_dense else contiguous(like.shape), real_format(like)
    result = lazy.deferred(
        lambda: primitives.lay_out(rescale(compute(), format), layout),
        like.backend,
        like.shape,
        format,
    )
    result.buffer.notes[_TIMES_GRADIENT] = (layout, format), times
    return result.with_layout(layout)


def _times_gradient(grad: Operand, factor: Operand) -> Value | None:
    """The product, if the factor has waited for it."""
    waiting = factor.buffer.notes.get(_TIMES_GRADIENT) if isinstance(factor, Value) else None
    if not (isinstance(factor, Value) and waiting and waiting[0] == (factor.layout, factor.format)):
        return None
    product: Value = waiting[1](grad)
    return product.expand(broadcast_shape(shape_of(grad), factor.shape))


def _for_inverse_root(grad: Operand, x: Operand) -> Value | None:
    """The gradient of `x * r` for an inverse root r, as in RMSNorm.

    Where x is small, so is this, and r cubed then magnifies its rounding. So it gets extra bits.
    """
    node = current_autograd_node()
    if not (isinstance(grad, Value) and isinstance(x, Value) and node and is_gradient_of("Mul")):
        return None
    sources = [each.name() for each, _ in node.next_functions if each]
    if _is_inverse(x) or not (grad.scale and x.scale and any("Rsqrt" in each for each in sources)):
        return None
    extra_bits = max(grad.format.extra_bits + x.format.extra_bits, _INVERSE_ROOT_BITS)
    return product_in(with_extra_bits(real_format(grad).precision, extra_bits), grad, x)


def _fine(operand: Operand) -> Value | None:
    """The same view of what `note_choice` noted."""
    if not (isinstance(operand, Value) and _FINE in operand.buffer.notes):
        return None
    format, fine = operand.buffer.notes[_FINE]
    return fine.with_layout(operand.layout) if format == operand.format else None


def _is_inverse(operand: Operand) -> bool:
    return isinstance(operand, Value) and _IS_INVERSE in operand.buffer.notes
