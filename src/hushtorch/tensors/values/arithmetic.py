"""Sums and multiples in fixed point, and the choice of their scale.

Note [Scales]
A value has the precision that its user chose, and a scale that is at least as fine. A small
public factor adds *extra bits* to the scale in place of shifting digits out, so `x * 1e-7` and the
1/N in a mean's gradient lose nothing. A large factor takes them back, and a sum has as many as its
coarsest term.

Extra bits cost range, and nobody can see whether a value is really small: `total / count` is not.
So they stop at twice the precision, the scale that any product passes through. So at 20 bits,
everything below 4 million is safe, whatever its extra bits.

A backward pass or an optimizer's step may go 8 bits further, as gradients are small. That lets the
gradient of a batch's mean loss go through a layer in one product, and bounds gradients to 16,384.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hushtorch.ring import encoding
from hushtorch.ring.words import broadcast_shape
from hushtorch.runtime.coordinator import kept_operands
from hushtorch.tensors.values import lazy, primitives, public_weights
from hushtorch.tensors.values.backends import CLEAR, Backend
from hushtorch.tensors.values.call import current_call, is_in_backward
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.value import EXACT, Format, Number, Operand, Value, shape_of

MINOR_BITS = 4
"""So few extra bits are not worth having: they are not granted, and a product may drop them."""
_GRADIENT_BITS = 8
_ALWAYS_A_MASK = -9.9e29
"""Just above -1e30, however a float rounds that."""

Term = tuple[Number, Operand]


def add(left: Operand, right: Operand, times: Number = 1) -> Value:
    return weighted_sum((1, left), (times, right))


def subtract(left: Operand, right: Operand) -> Value:
    return weighted_sum((1, left), (-1, right))


def negate(value: Operand) -> Value:
    return weighted_sum((-1, value))


def weighted_sum(*terms: Term) -> Value:
    """The sum of `factor * operand`, broadcast. One round for each term that must be rounded."""
    shape = broadcast_shape(*(shape_of(operand) for _, operand in terms))
    backend = _backend_of([operand for _, operand in terms])
    simple = [_simplify(term) for term in terms]
    format = _format_of_sum(simple)
    multiples, ring_constant = [], 0
    is_public = _meets_a_secret([operand for _, operand in terms])
    for factor, operand in simple:
        if isinstance(operand, Tensor):
            multiples.append((1, encode(operand, format, backend, is_public=is_public)))
        elif not isinstance(operand, Value):
            ring_constant += _encode_number(operand, format.scale)
        elif factor:
            multiples.append(_as_term(operand, format, factor))
    if len(multiples) == 1 and multiples[0][0] == 1 and not ring_constant:
        return multiples[0][1].read_as(format).expand(shape)
    return primitives.combine(backend, multiples, ring_constant, shape, format)


def rescale(value: Value, format: Format, factor: Number = 1) -> Value:
    """`value * factor` in the given format."""
    if value.format == format and factor == 1:
        return value
    multiple, value = _as_multiple(value, format, factor)
    if multiple == 1:
        return value.read_as(format)
    return primitives.combine(value.backend, [(multiple, value)], 0, value.shape, format)


def align(*operands: Operand, precision: int | None = None) -> list[Value]:
    """The operands on one back end and in one format: that of their sum."""
    simple = [_simplify((1, operand), is_added=False) for operand in operands]
    format, backend = _format_of_sum(simple, precision), _backend_of(operands)
    aligned = []
    for original, (_, operand) in zip(operands, simple, strict=True):
        if isinstance(operand, Value):
            aligned.append(rescale(operand, format))
        elif isinstance(operand, Tensor):
            aligned.append(encode(operand, format, backend, is_public=_meets_a_secret(operands)))
        else:
            ring_value = _encode_number(operand, format.scale)
            aligned.append(
                primitives.constant(backend, ring_value, format).expand(shape_of(original))
            )
    return aligned


def _meets_a_secret(operands: Sequence[Operand]) -> bool:
    """Beside a secret, a plain tensor is public. Otherwise it may be data on its way into one."""
    return any(isinstance(each, Value) for each in operands)


def secret(operand: Operand) -> Value:
    """The operand as a value of the current call, shared first if it is public."""
    return operand if isinstance(operand, Value) else align(operand)[0]


def share_plain(operand: Operand) -> Operand:
    """Shares a plain tensor that is written into a secret, even if its elements are all alike."""
    if not isinstance(operand, Tensor):
        return operand
    precision = default_precision() if operand.is_floating_point() else 0
    return encode_masked(operand, Format(precision, precision), current_call.get().backend)


def encode_masked(tensor: Tensor, format: Format, backend: Backend[Any]) -> Value:
    """`encode`, with the stand-in for a mask's infinity."""
    value = encode(finite := masked(tensor), format, backend)
    value.buffer.has_mask = finite is not tensor
    value.buffer.mask_size = encoding.magnitude(tensor) if value.buffer.has_mask else 0.0
    return value


def encode(
    tensor: Tensor, format: Format, backend: Backend[Any], *, is_public: bool = False
) -> Value:
    """Encodes a plain tensor onto a back end. Unless it is public, holders get proper shares."""
    ring = encoding.encode(tensor, format.scale)
    return primitives.store(backend, ring, format, tensor.dtype, is_public=is_public)


def encode_public(tensor: Tensor, format: Format) -> Value:
    if weight := public_weights.find(tensor):
        ring = weight.encoded(format.scale).ring
        flat = primitives.store(CLEAR, ring, format, tensor.dtype)
        value = flat.with_layout(Layout.of(tensor))
    else:
        value = encode(tensor, format, CLEAR)
    value.buffer.is_public, value.buffer.bound = True, kept_operands.magnitude(value.buffer.handle)
    return value


def real_format(value: Value) -> Format:
    """The format of a real function of this value: its precision, with no extra bits."""
    precision = value.format.precision or default_precision()
    return Format(precision, precision)


def default_precision() -> int:
    return current_call.get().precision or encoding.DEFAULT_PRECISION


def gradient_bits() -> int:
    """See Note [Scales]."""
    return _GRADIENT_BITS if is_in_backward() or current_call.get().step else 0


def with_extra_bits(precision: int, wanted: int) -> Format:
    if not precision:
        return EXACT
    return Format(precision, precision + min(wanted, precision + gradient_bits()))


def extra_bits_after(factor: Number, before: int = 0) -> int:
    """The extra bits that suit a value once it is multiplied by a factor, which is not zero."""
    bits = math.log2(abs(factor))
    if bits < -MINOR_BITS:
        return before + math.floor(-bits)
    return max(0, before - math.floor(bits)) if bits > 0 else before


def is_whole(public: Tensor | Number) -> bool:
    if isinstance(public, Tensor):
        if weight := public_weights.find(public):
            return weight.is_whole
        return not public.is_floating_point() or torch.equal(public, public.round())
    return isinstance(public, int) or public.is_integer()


def as_number(operand: Operand) -> Operand:
    """A plain tensor whose elements are all the same as that number, and anything else as it is."""
    if not isinstance(operand, Tensor) or not operand.numel():
        return operand
    lowest, highest = torch.aminmax(operand)
    return lowest.item() if lowest == highest else operand


def public_magnitude(public: Tensor | Number) -> float:
    """Refuses NaN and infinity."""
    if isinstance(public, Tensor) and (weight := public_weights.find(public)):
        size = max(-weight.extremes[0], weight.extremes[1])
    else:
        size = encoding.magnitude(public) if isinstance(public, Tensor) else abs(public)
    if not math.isfinite(size):
        encoding.require_in_range(size, default_precision())
    return size


def minus_infinity(precision: int) -> float:
    """Stands in for it in masks: far below any score, and still safe to add up a few times."""
    return -encoding.limit(precision) / 2**12


def masked(public: Any, is_added: bool = False) -> Any:
    """With that stand-in for -inf, and for the numbers below the range that masks use instead.

    Data that is too large must still be refused. So above -1e30, those must be one constant, or
    multiples of it where masks were added up, and not a single number that is added to everything.
    """
    lowest, stand_in = (
        -encoding.limit(current_call.get().precision),
        minus_infinity(default_precision()),
    )
    if isinstance(public, float):
        return stand_in if public <= (_ALWAYS_A_MASK if is_added else lowest) else public
    if not (isinstance(public, Tensor) and public.is_floating_point()):
        return public
    wide = public.double()
    if not (is_masked := wide <= lowest).any():
        return public
    if len(finite := wide[is_masked & (wide > _ALWAYS_A_MASK)]):
        multiples = finite / finite.max()
        if (multiples - multiples.round()).abs().max() > 1e-5:
            return public
    return wide.masked_fill(is_masked, stand_in)


def _simplify(term: Term, is_added: bool = True) -> Term:
    """Folds the factor into a public operand."""
    factor, operand = term[0], as_number(term[1])
    if isinstance(operand, Value):
        return factor, operand
    if isinstance(operand, Tensor) and factor != 1:
        exact = isinstance(factor, int) and not operand.is_floating_point()
        operand = operand.long() if exact else operand.double()
    is_added = is_added and not shape_of(term[1])
    return 1, masked(operand if factor == 1 else operand * factor, is_added)


def _format_of_sum(terms: Sequence[Term], precision: int | None = None) -> Format:
    finest, whole, extra_bits = 0, True, []
    for factor, operand in terms:
        if isinstance(operand, Value):
            finest = max(finest, operand.format.precision)
            size, before = public_magnitude(factor), operand.format.extra_bits
            whole = whole and is_whole(factor)
        else:
            size, before = public_magnitude(operand), 0
            whole = whole and (finest > 0 or is_whole(operand))
        if size:
            extra_bits.append(extra_bits_after(size, before))
    precision = precision or finest or (0 if whole else default_precision())
    return with_extra_bits(precision, min(extra_bits, default=0))


def _as_term(value: Value, format: Format, factor: Number) -> tuple[int, Value]:
    """`_as_multiple`, for a sum, which takes a sign for free. See Note [Lazy truncation]."""
    multiple = math.ldexp(factor, format.scale - value.scale)
    if not multiple.is_integer() and (scaled := lazy.take_scaled(value, abs(multiple), format)):
        return int(math.copysign(1, multiple)), scaled
    return _as_multiple(value, format, factor)


def _as_multiple(value: Value, format: Format, factor: Number) -> tuple[int, Value]:
    """A whole number and ring values whose product is `value * factor` in the given format."""
    shift = format.scale - value.scale
    if isinstance(factor, int) and shift >= 0:
        return factor << shift, value
    multiple = math.ldexp(factor, shift)
    if multiple.is_integer():
        return int(multiple), value
    return 1, primitives.truncate(value, multiple, format)


def _encode_number(number: Number, scale: int) -> int:
    encoding.require_in_range(abs(number), scale)
    return number << scale if isinstance(number, int) else round(math.ldexp(number, scale))


def _backend_of(operands: Sequence[Operand]) -> Backend[Any]:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.backend
    return current_call.get().backend
