"""Cholesky and QR factors and determinants, for batches of matrices in raw units."""

import math
from typing import NamedTuple

from torch import Tensor

from hushtorch.tensors.functions.matrices import (
    FINEST,
    LEAST_THRESHOLD,
    at_scale,
    bits,
    cholesky_factors,
    count_left_out,
    diagonal,
    eliminate,
    from_identity,
    identity,
    matmul,
    orthogonalised,
    times,
    transposed,
)
from hushtorch.tensors.functions.matrices_checks import (
    SINGULAR,
    blaming,
    count_beyond,
    count_longer,
    largest_inverse,
    require,
    require_regular,
)
from hushtorch.tensors.functions.matrices_scaling import (
    Exponents,
    column_norms,
    equilibrate,
    ldexp,
    log_sizes,
)
from hushtorch.tensors.functions.reduction import Intervals, Normalised
from hushtorch.tensors.functions.tables import WORKING, Domain, look_up
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, real_format, rescale, subtract
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Value

DATA_SCALE = 46
"""Of columns of length 1. Their rounding then adds less to a Gram matrix than its own does."""
VECTOR_SCALE = 40
"""Of orthonormal columns."""
LEAST_SINGULAR_VALUE = 2.0**-22
"""That the iterations allow for, in an equilibrated matrix."""
_NOT_DEFINITE = (
    "the matrix is not positive definite, or is too ill-conditioned. Standardise the columns, drop "
    "those that are collinear, or add a small multiple of the identity."
)


@checks.proven()
def cholesky(a: Value) -> Value:
    """The upper triangular R for which R'R is the symmetric A."""
    logs = log_sizes(diagonal(a))
    roots = Exponents.above(rescale(logs, logs.format, 0.5))
    with blaming(_NOT_DEFINITE):
        scaled = ldexp(a, bits(FINEST), -roots, -roots)
        steps = eliminate(scaled, 2.0**-32)
        factor, inverse = cholesky_factors(steps)
        # An indefinite matrix can overflow on its way to a pivot, which may then look positive.
        coarse = at_scale(factor, VECTOR_SCALE)
        product = matmul(transposed(coarse), coarse, VECTOR_SCALE)
        errors = count_beyond(subtract(product, at_scale(scaled, VECTOR_SCALE)), 2.0**-30)
        errors = add(errors, count_longer(inverse, largest_inverse(a) ** 0.5, roots))
    factor = require(factor, add(errors, count_left_out(steps)), _NOT_DEFINITE)
    return ldexp(factor, real_format(a), columns=roots)


class Gram(NamedTuple):
    """Columns of about length 1, and the Cholesky factor of their dot products."""

    data: Value
    matrix: Value
    factor: Value
    inverse_factor: Value
    is_kept: Value
    """[batch, n, 1]: whether a column is independent of those before it."""
    failures: Value

    @staticmethod
    @checks.proven()
    def of(data: Value) -> "Gram":
        matrix = matmul(transposed(data), data, FINEST)
        steps = eliminate(matrix, 2.0**-40, is_precise=True)
        return Gram(data, matrix, *cholesky_factors(steps), steps.is_kept, count_left_out(steps))

    @checks.proven()
    def basis(self) -> Value:
        """Q, for data = QR. A column that was not kept is zero."""
        return matmul(self.data, self.inverse_factor, VECTOR_SCALE)


class Reflections(NamedTuple):
    """What Householder's QR of orthonormal columns would do at each, as [batch, n]."""

    signs: Value
    """Of the diagonal entry, which a reflection reverses."""
    is_diagonal: Value
    """Whether the column is done already, as far as its first n rows and its length show."""


@checks.proven()
def reflections(q: Value) -> Reflections:
    """From an LU factorisation of the first n rows, as in Ballard et al. (2014). 9 rounds each."""
    size = q.shape[2]
    block, columns, flips = q[:, :size], [], []
    for done in range(size):
        with shared_rounds():
            corner, below = block[:, :1, :1], block[:, 1:, :1]
            height, is_negative = primitives.larger(corner, rescale(corner, q.format, -1))
            column = primitives.concatenate([height, below], 1)
            columns.append(primitives.padded(column, [(0, done), (0, 0)]))
            flips.append(is_negative[:, 0])
            if done + 1 < size:
                outer = times(below, block[:, :1, 1:], q.scale)
                outer = add(outer, primitives.select(is_negative, outer), times=-2)
                inverse = look_up(height, _over_one_plus, Domain(0, 2), WORKING, relative=3e-8)
                block = subtract(block[:, 1:, 1:], times(outer, inverse, q.scale))
    found = primitives.concatenate(columns, 2)
    with shared_rounds():
        is_whole = logic.less(1 - 1e-4, found[:, :1])
        tests = primitives.concatenate([is_whole, logic.equal(found[:, 1:], 0)], 1)
    return Reflections(add(1, primitives.concatenate(flips, 1), times=-2), _all_rows(tests))


def _over_one_plus(x: Tensor) -> Tensor:
    return 1 / (1 + x)


def _all_rows(conditions: Value) -> Value:
    return logic.equal(primitives.total(conditions, [1]), conditions.shape[1])


class QR(NamedTuple):
    q: Value
    r: Value
    reflected: Value
    """Q with the signs that it would have if every column were reflected."""


@checks.proven()
def qr(a: Value) -> QR:
    """The reduced factors with LAPACK's signs, by shifted Cholesky QR (Fukaya et al., 2020).

    The factor of A'A plus a small shift makes A well enough conditioned for a second pass.
    """
    size, norms = min(a.shape[1:]), column_norms(a)
    scaled = ldexp(a, bits(DATA_SCALE), columns=-norms)
    leading = scaled[:, :, :size]
    shifted = add(matmul(transposed(leading), leading, FINEST), identity(a, size, FINEST, 2.0**-36))
    first, first_inverse = cholesky_factors(eliminate(shifted, LEAST_THRESHOLD))
    gram = Gram.of(matmul(leading, first_inverse, DATA_SCALE))
    with shared_rounds():
        q, inverse = gram.basis(), matmul(first_inverse, gram.inverse_factor, 20)
        r = matmul(gram.factor, first, FINEST)
    inverse = primitives.padded(inverse, [(0, a.shape[2] - size), (0, 0)])
    q = require_regular(q, gram.failures, a, inverse, norms)
    if a.shape[2] > size:
        r = primitives.concatenate([r, matmul(transposed(q), scaled[:, :, size:], FINEST)], 2)
    signs, is_skipped = reflections(q)
    # LAPACK does not reflect a column that has only zeros under the diagonal.
    if a.shape[1] > size:
        is_skipped = multiply(is_skipped, _all_rows(logic.equal(a[:, size:], 0)))
    final = multiply(signs, add(-1, is_skipped, times=2))
    with shared_rounds():
        reflected = times(q, rescale(signs, EXACT, -1)[:, None], q.scale)
        q, r = times(q, final[:, None], q.scale), times(r, final[..., None], FINEST)
    return QR(q, ldexp(r, real_format(a), columns=norms), reflected)


@checks.proven()
def slogdet(a: Value) -> tuple[Value, Value]:
    """The sign, and the logarithm of the size at 30 bits.

    They come from the polar factors A = UH: U has the sign, and H is positive definite and has
    the size. So nothing needs pivoting, and the condition number is not squared.
    """
    size, (rows, columns) = a.shape[1], equilibrate(a)
    scaled = ldexp(a, bits(DATA_SCALE), -rows, -columns)
    shrink = 1 / (1.01 * size)
    u = orthogonalised(rescale(scaled, scaled.format, shrink), shrink * LEAST_SINGULAR_VALUE)
    errors = count_beyond(from_identity(matmul(transposed(u), u, u.scale)), 2.0**-24)
    u = require(u, errors, SINGULAR)
    quarter = matmul(transposed(u), scaled, FINEST, 1 / 4)  # Elimination needs entries below 8.
    steps = eliminate(quarter, 2.0**-32)
    _, root = cholesky_factors(steps)
    inverse = matmul(root, matmul(transposed(root), transposed(u), 34), 30, 1 / 4)
    logs = Normalised(steps.pivots).log(WORKING)
    logs = require_regular(logs, count_left_out(steps), a, inverse, columns, rows)
    powers = add(add(rows.total(), columns.total()), 2 * size)
    logarithm = add(primitives.total(logs, [1, 2]), rescale(powers, WORKING, math.log(2)))
    negatives = subtract(size, primitives.total(reflections(u).signs, [1]))  # Twice their number.
    sign = checks.with_alarm_of(_sign_of_count(negatives, size), logarithm)
    return checks.bounded(sign, 1), checks.bounded(logarithm, 110 * size)


def _sign_of_count(twice: Value, most: int) -> Value:
    """-1 to the power of half of it."""
    intervals = Intervals.between(checks.bounded(twice, 2 * most), range(2, 2 * most + 1, 2))
    return intervals.pick([(-1) ** count for count in range(most + 1)])[0]
