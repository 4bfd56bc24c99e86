"""Products and elimination at 40 to 55 fractional bits, for matrices that are scaled to about 1.

A value here is a batch of matrices, [batch, rows, columns]. Nothing here checks for overflow or
sets the alarm: the caller scales its operands, and tests the result.
"""

import math
from typing import NamedTuple

import torch

from hushtorch import protocols
from hushtorch.protocols.leading_digit import SPREAD
from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.functions.tables import WORKING
from hushtorch.tensors.functions.wide_matmul import limbs
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, encode, rescale, subtract
from hushtorch.tensors.values.launching import launch, op_of
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Format, Value

FINEST = 55
"""The scale of elimination. It leaves room for entries up to 128."""
INVERSE_SCALE = 35
"""The scale of a triangular factor's inverse, whose entries are far larger."""
LEAST_THRESHOLD = 2.0**-41


def bits(scale: int) -> Format:
    return Format(scale, scale)


def at_scale(x: Value, scale: int) -> Value:
    return rescale(x, bits(scale))


def transposed(x: Value) -> Value:
    return x.movedim(-1, -2)


def diagonal(x: Value) -> Value:
    return x.view(lambda meta: meta.diagonal(0, -2, -1))


def symmetric(x: Value, is_upper: bool) -> Value:
    """From one of its triangles."""
    places = torch.arange(math.prod(x.shape)).view(x.shape)
    return primitives.take(x, (torch.minimum if is_upper else torch.maximum)(places, places.mT))


@checks.proven()
def magnitude(x: Value) -> Value:
    return primitives.larger(x, rescale(x, x.format, -1))[0]


def identity(like: Value, size: int, scale: int, factor: float = 1) -> Value:
    eye = encode(
        factor * torch.eye(size, dtype=torch.float64), bits(scale), like.backend, is_public=True
    )
    return eye.expand((like.shape[0], size, size))


@checks.proven()
def from_identity(x: Value, factor: float = 1) -> Value:
    """factor * I - x."""
    return subtract(identity(x, x.shape[2], x.scale, factor), x)


@checks.proven()
def times(left: Value, right: Value, scale: int) -> Value:
    """The elementwise product at a scale that drops up to 56 bits. 2 rounds, or 1 for none."""
    if not (dropped := left.scale + right.scale - scale):
        return primitives.ring_product(Elementwise(), left, right).read_as(bits(scale))
    op = op_of(protocols.WideMultiply(dropped, checks=False), left, right)
    return launch(left.backend, op, broadcast_shape(left.shape, right.shape), bits(scale))


def matmul(left: Value, right: Value, scale: int, factor: float = 1) -> Value:
    """The matrix product times a factor, to a few units of a scale that drops up to 52 bits.

    With up to 128 terms it can drop 55. The result must fit, and so must each operand times the
    root of the number of terms. Outside `proven`, that is checked. 3 rounds.
    """
    dropped = left.scale + right.scale - scale
    cut, (batch, height, _), width = max(0, -(-dropped // 2)), left.shape, right.shape[2]
    columns = transposed(right)
    is_gram = columns.buffer is left.buffer and columns.layout == left.layout
    with shared_rounds():
        rows = limbs(left, cut)
        dots = primitives.ring_product(
            Matmul(), rows, transposed(rows if is_gram else limbs(columns, cut))
        )
        blocks = primitives.reshape(dots, (batch, 2, height, 2, width))
        parts = blocks[:, 0, :, 0], add(blocks[:, 0, :, 1], blocks[:, 1, :, 0]), blocks[:, 1, :, 1]
        terms = [(math.ldexp(factor, cut * i - dropped), part) for i, part in enumerate(parts)]
        whole = [
            (int(each), part) if each.is_integer() else (1, primitives.truncate(part, each, EXACT))
            for each, part in terms
        ]
        return primitives.combine(left.backend, whole, 0, (batch, height, width), bits(scale))


@checks.proven()
def short_matmul(left: Value, right: Value, scale: int, factor: float = 1) -> Value:
    """`matmul` in 2 rounds and a quarter of the bytes, where the exact product fits."""
    factor = math.ldexp(factor, scale - left.scale - right.scale)
    return primitives.rounded_product(Matmul(), left, right, factor, bits(scale))


class Elimination(NamedTuple):
    """A = U' diag(1 / m) U, and its inverse is G' diag(1 / m) G, over the columns that are kept."""

    upper: Value
    """U. The row of a column that was left out is zero, here and in G."""
    lower_inverse: Value
    """G."""
    mantissas: Value
    """m, as [batch, n, 1]: each pivot, times the power of 16 that puts it between 1 and 32."""
    reciprocals: Value
    """1 / m."""
    pivots: Value
    is_kept: Value


@checks.proven()
def eliminate(a: Value, threshold: float, is_precise: bool = False) -> Elimination:
    """Gaussian elimination of [A | I], for a symmetric A. See `inverse_and_pivots`.

    A column takes 14 rounds. Its pivot's reciprocal then has 43 bits. If it `is_precise`, a second
    Newton step gives all 55, in 4 more rounds.
    """
    batch, size, _ = a.shape
    # The identity is read at a finer scale than it has, so that one product serves both halves.
    unit = identity(a, size, INVERSE_SCALE).read_as(bits(FINEST))
    block, steps = at_scale(a, FINEST), []
    for done in range(size):
        with shared_rounds():
            block = primitives.concatenate([block, unit[:, done:, done : done + 1]], 2)
            row = block[:, :1]
            factors, reciprocal, is_kept = _pivot(row, done, threshold)
            if is_precise:  # There is a round to spare, so a row that is left out cannot overflow.
                row = times(row, primitives.select(is_kept, factors[0]), FINEST)
            else:
                row = primitives.select(is_kept, times(row, factors[0], FINEST))
            mantissa = times(block[:, :1, :1], factors[1], FINEST)
            if is_more := done + 1 < size:
                outer = times(transposed(row[:, :, 1 : size - done]), row[:, :, 1:], FINEST)
            for _ in range(1 + is_precise):
                square = times(reciprocal, reciprocal, FINEST + 1)
                twice = rescale(reciprocal, bits(FINEST), 2)
                reciprocal = subtract(twice, times(mantissa, square, FINEST))
            steps.append((row, mantissa, reciprocal, block[:, :1, :1], is_kept))
            if is_more:
                block = subtract(block[:, 1:, 1:], times(outer, reciprocal, FINEST))
    rows, *others = (primitives.concatenate(each, 1) for each in zip(*steps, strict=True))
    zeros = primitives.constant(a.backend, 0, rows.format, (batch, size, 2 * size))
    skewed = Layout(rows.shape, (2 * size * size, 2 * size + 1, 1))
    both = primitives.place(zeros, skewed, rows)
    return Elimination(both[:, :, :size], both[:, :, size:].read_as(bits(INVERSE_SCALE)), *others)


def _pivot(row: Value, done: int, threshold: float) -> tuple[Value, Value, Value]:
    """A power of two near the pivot's inverse root and its square, about 1 / m, and `is_kept`."""
    pivot, weights = row[:, :, :1], row[:, :, -1 - done :].read_as(bits(INVERSE_SCALE))
    normalised = Normalised(pivot)
    assert normalised.digits is not None
    lowest = math.log2(threshold) - 6
    roots = normalised.by_exponent(lambda e: 2 ** (-e // 2) if lowest < e <= 0 else 0, 0)
    factors = normalised.digits.pick([*map(int, roots)], [int(each) ** 2 for each in roots])
    # Rounding errors reach the pivot in proportion to these squares, so its threshold grows too.
    squares = times(weights, weights, FINEST + round(math.log2(LEAST_THRESHOLD)))
    least = primitives.total(squares, [2], keepdim=True).read_as(EXACT)
    least = rescale(least, EXACT, max(1, round(threshold / LEAST_THRESHOLD)))
    is_kept = logic.less(least.read_as(pivot.format), pivot)
    guess = normalised.mantissa_power(-1, format=bits(28))  # Its square needs no rounding.
    return factors, guess, is_kept


@checks.proven()
def cholesky_factors(steps: Elimination) -> tuple[Value, Value]:
    """The upper triangular R for which A = R'R, and its inverse. 10 rounds."""
    mantissas = Normalised(steps.mantissas, FINEST, FINEST + SPREAD)
    guess = mantissas.mantissa_power(-0.5, format=bits(28))
    near_one = times(times(guess, guess, 56), steps.mantissas, FINEST)
    roots = times(guess, subtract(3, near_one).read_as(bits(FINEST + 1)), FINEST)  # Newton's step.
    with shared_rounds():
        inverse = times(steps.lower_inverse, roots, INVERSE_SCALE)
        return times(steps.upper, roots, FINEST), transposed(inverse)


def count_left_out(steps: Elimination) -> Value:
    return primitives.total(primitives.flip(steps.is_kept), range(3))


@checks.proven()
def orthogonalised(x: Value, least: float) -> Value:
    """The polar factor of square matrices whose singular values are from `least` to 1.

    This is the scaled Newton-Schulz iteration, in which the least grows 2.5 times a step.
    """
    multiply = short_matmul if x.scale <= WORKING.scale else matmul
    while least < 1 - 2.0 ** (3 - x.scale):
        # The best cubic would send the largest value so near zero that it lost its digits.
        aim = max(least, 1 / 16)
        centre = 1 + aim + aim**2
        gain = 1.5 * math.sqrt(3 / centre) / centre
        x = multiply(x, from_identity(multiply(transposed(x), x, x.scale), centre), x.scale, gain)
        least = gain * min(least * (centre - least**2), centre - 1)
    return x


class PivotedInverse(NamedTuple):
    inverse: Value
    """The inverse of the columns that are kept, with zeros in the others' rows and columns."""
    pivots: Value
    """What is left of each diagonal entry after the kept columns before it: 1 - R^2, for a 1."""
    is_kept: Value
    """A bit for each column, which is 0 if it is collinear with those before it."""


@checks.proven()
def inverse_and_pivots(a: Value, threshold: float = 1e-8) -> PivotedInverse:
    """Inverts a symmetric positive semi-definite matrix, leaving out its collinear columns.

    It takes 14 rounds a column and 5 more, and never sets the alarm. The error is that of the
    entries' own rounding: at 40 bits, about 1e-6 of the inverse at a condition number of 1e6.

    Args:
        a: [n, n] or [batch, n, n], at a scale of up to 55. Its diagonal should be about 1, and
            must be below 8.
        threshold: A column is left out if its pivot is below this times 1 + |w|^2, for the weights
            w of its regression on the kept columns before it. It should be at least 100 times the
            error of the entries. No entry of the inverse is then above n / threshold.

    Returns:
        The inverse at the finest scale up to 40 that holds that bound, which is 30 for 20 columns
        and the default. The pivots at 40 bits, and the bits. All have the precision of `a`.
    """
    size, precision = a.shape[-1], a.format.precision
    steps = eliminate(a if a.ndim == 3 else a[None], threshold)
    scale = min(40, math.floor(RANGE_BITS - 1 - math.log2(size / threshold)))
    with shared_rounds():
        divided = times(steps.lower_inverse, steps.reciprocals, INVERSE_SCALE)
        pivots = at_scale(steps.pivots, 40).read_as(Format(precision, 40))
    inverse = matmul(transposed(steps.lower_inverse), divided, scale)
    inverse = checks.bounded(inverse, size / threshold).read_as(Format(precision, scale))
    return PivotedInverse(
        primitives.reshape(inverse, a.shape),
        primitives.reshape(checks.bounded(pivots, 8), a.shape[:-1]),
        logic.as_bit(primitives.reshape(steps.is_kept, a.shape[:-1])),
    )
