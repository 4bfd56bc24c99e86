"""Products in fixed point, which keep their range whatever extra bits the operands carry.

A product's scale is the sum of its operands'. An elementwise product that may not fit the ring at
that scale is taken in a wider one. A dot product stays in the ring. Where extra bits would push its
scale past the budget (see Note [Scales] in arithmetic.py), an operand is split into a coarse part
and a small remainder, and each is multiplied apart. That costs a second product, and loses neither
range nor digits.
"""

import math

import torch
from torch import Tensor

from hushtorch.protocols.wide_multiply import MOST_BITS
from hushtorch.ring import encoding
from hushtorch.ring.bilinear import Bilinear, Elementwise
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.values import arithmetic, checks, lazy, primitives
from hushtorch.tensors.values.arithmetic import MINOR_BITS, rescale
from hushtorch.tensors.values.call import is_proven
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Operand, Value, shape_of


def multiply(left: Operand, right: Operand) -> Value:
    """Elementwise, with broadcasting."""
    shape = broadcast_shape(shape_of(left), shape_of(right))
    left, right = arithmetic.as_number(left), arithmetic.as_number(right)
    if not isinstance(right, Value | Tensor):
        return arithmetic.weighted_sum((right, left)).expand(shape)
    if not isinstance(left, Value | Tensor):
        return arithmetic.weighted_sum((left, right)).expand(shape)
    return product(Elementwise(), left, right).expand(shape)


def product(
    form: Bilinear,
    left: Value | Tensor,
    right: Value | Tensor,
    is_narrow: bool = False,
    most_extra_bits: int = encoding.RANGE_BITS,
) -> Value:
    """A narrow elementwise product is cheaper, and has only the range of a dot product."""
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        left = arithmetic.secret(left)
    (a, a_extra), (b, b_extra) = as_factor(left, right, form), as_factor(right, left, form)
    if isinstance(form, Elementwise) and torch.bool in (a.dtype, b.dtype):
        selected = primitives.ring_product(form, a, b)  # No larger than before: no rounding.
        return selected.read_as(EXACT, torch.bool) if a.dtype is b.dtype else selected

    format, budget = format_of_product(a, b, min(a_extra + b_extra, most_extra_bits))
    precision = format.precision

    if isinstance(form, Elementwise):
        if a.ring_bound * b.ring_bound <= RING_LIMIT:
            return rounded(form, a, b, format)
        can_be_wide = 0 < a.scale + b.scale - format.scale <= MOST_BITS and all(a.shape + b.shape)
        if can_be_wide and not (is_narrow or is_proven.get()):
            return primitives.wide_product(a, b, format)

    # The operand with fewer extra bits gives them up first, which keeps both remainders small.
    excess = max(0, a.scale + b.scale - budget)
    if a.format.extra_bits <= b.format.extra_bits:
        a_cut = min(excess, a.format.extra_bits)
    else:
        a_cut = excess - min(excess, b.format.extra_bits)
    (a, a_rest), (b, b_rest) = split(a, a_cut), split(b, excess - a_cut)
    pairs = [(a, b), (a_rest, b), (a, b_rest)]
    if not (a_rest or b_rest or isinstance(form, Elementwise)) and a.scale + b.scale > format.scale:
        # Bits that an operand has dropped would be noise, which the next layer would drop again.
        kept = max(0, a_extra + b_extra - excess)
        format = format._replace(scale=min(format.scale, precision + kept))
        return lazy.product(form, a, b, format)
    parts = [rounded(form, x, y, format) for x, y in pairs if x and y]
    if len(parts) == 1:
        return parts[0]
    return primitives.combine(parts[0].backend, [(1, p) for p in parts], 0, parts[0].shape, format)


def format_of_product(a: Value, b: Value, extra_bits: int) -> tuple[Format, int]:
    """With at most so many extra bits. Also the finest scale that it may pass through."""
    precision = max(a.format.precision, b.format.precision)
    budget = (a.format.precision or precision) + (b.format.precision or precision)
    budget += arithmetic.gradient_bits()
    return Format(precision, min(precision + extra_bits, a.scale + b.scale, budget)), budget


def rounded(form: Bilinear, left: Value, right: Value, format: Format) -> Value:
    if (bits := left.scale + right.scale - format.scale) > 0:
        return primitives.rounded_product(form, left, right, 2.0**-bits, format)
    return rescale(primitives.ring_product(form, left, right), format)


def split(value: Value, bits: int) -> tuple[Value, Value | None]:
    """The value with fewer extra bits, and what that leaves out, if it matters."""
    if not bits:
        return value, None

    def cut() -> tuple[Value, Value | None]:
        coarse = rescale(value, Format(value.format.precision, value.scale - bits))
        if bits <= MINOR_BITS:
            return coarse, None
        terms = [(1, value), (-(1 << bits), coarse)]
        with checks.proven():
            rest = primitives.combine(value.backend, terms, 0, value.shape, value.format)
        return coarse, checks.bounded(rest, 2.0**-coarse.scale)

    return value.remember("split", bits, cut)


@checks.proven()
def halves(x: Value, bits: int) -> tuple[Value, Value]:
    """Whole numbers high and low, such that the ring values are high * 2^bits + low."""
    high = primitives.truncate(x := x.read_as(EXACT), 2.0**-bits, EXACT)
    return high, checks.bounded(arithmetic.add(x, high, times=-(1 << bits)), 1 << bits)


def as_factor(operand: Value | Tensor, other: Value | Tensor, form: Bilinear) -> tuple[Value, int]:
    """The operand as a value, in the clear if it is public, and the extra bits it passes on."""
    if isinstance(operand, Value):
        return operand, operand.format.extra_bits
    largest = arithmetic.public_magnitude(operand)
    if arithmetic.is_whole(operand):
        return arithmetic.encode_public(operand, EXACT), 0

    assert isinstance(other, Value)
    precision = arithmetic.real_format(other).precision
    passed_on = needed = arithmetic.extra_bits_after(largest)
    if isinstance(form, Elementwise):
        # Each element decides a result alone, as in x / std, so the smallest must keep its digits.
        smallest = operand.abs().masked_fill(operand == 0, largest).min().item()
        room = math.floor(math.log2(encoding.limit(precision) / largest)) - 1
        needed = max(0, min(arithmetic.extra_bits_after(smallest), room))
    format = arithmetic.with_extra_bits(precision, needed)
    return arithmetic.encode_public(operand, format), passed_on
