"""A matrix product times a factor, for raw data: only the result need fit, not the sums.

Each operand is cut into a high and a low limb, as in `squares.py`. The four products of limbs are
one matrix product, and each of its blocks is scaled apart.
"""

import itertools
import math

from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import (
    extra_bits_after,
    gradient_bits,
    real_format,
    rescale,
    with_extra_bits,
)
from hushtorch.tensors.values.products import halves
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Value

_CUT = 20
_CHUNK = 1 << 19
"""So many terms of up to 2^42 cannot overflow."""


def scaled_dots(left: Value, right: Value, factor: float) -> Value:
    """left @ right.T * factor, for two matrices with rows of one length."""
    format = max(real_format(left), real_format(right))
    is_square = left.buffer is right.buffer and left.layout == right.layout
    left = rescale(left, format)
    right = left if is_square else rescale(right, format)
    cut, length = min(format.scale, _CUT), left.shape[1]
    extra_bits = min(gradient_bits(), extra_bits_after(factor))
    factor = math.ldexp(factor, extra_bits - format.scale)
    format = with_extra_bits(format.precision, extra_bits)
    if left.ring_bound * right.ring_bound * length < RING_LIMIT:
        return primitives.rounded_product(Matmul(), left, right.movedim(0, 1), factor, format)

    terms = []
    for start in range(0, length, _CHUNK):
        rows = limbs(left[:, start : start + _CHUNK], cut)
        columns = rows if is_square else limbs(right[:, start : start + _CHUNK], cut)
        dots = primitives.ring_product(Matmul(), rows, columns.movedim(0, 1))
        blocks = primitives.reshape(dots, (2, left.shape[0], 2, right.shape[0]))
        for i, j in itertools.product(range(2), repeat=2):
            fraction, whole = math.modf(math.ldexp(factor, cut * (i + j)))
            if whole:
                terms.append((int(whole), blocks[i, :, j]))
            if fraction:
                terms.append((1, primitives.truncate(blocks[i, :, j], fraction, EXACT)))
    return primitives.combine(left.backend, terms, 0, (left.shape[0], right.shape[0]), format)


@checks.proven()
def limbs(x: Value, cut: int) -> Value:
    """The rows' low bits, and under them the rest."""
    high, low = halves(x, cut)
    return primitives.concatenate([low, high], x.ndim - 2)
