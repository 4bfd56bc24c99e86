"""Eigenvalues and singular values, for batches of matrices in raw units.

Cyclic Jacobi takes n - 1 steps a sweep, and each needs a division. Here every pair of columns
rotates at once, so a step is a few matrix products, and about 6 sqrt(n) steps are enough. That is
measured and not proved, so the result is tested.
"""

import math

import torch

from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.functions.matrices import (
    FINEST,
    at_scale,
    bits,
    diagonal,
    from_identity,
    identity,
    magnitude,
    matmul,
    orthogonalised,
    short_matmul,
    times,
    transposed,
)
from hushtorch.tensors.functions.matrices_checks import count_beyond, require
from hushtorch.tensors.functions.matrices_factors import DATA_SCALE, VECTOR_SCALE, Gram
from hushtorch.tensors.functions.matrices_scaling import column_norms, frobenius_norm, ldexp
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.functions.tables import WORKING
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, encode, real_format, rescale, subtract
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Value

_NOT_CONVERGED = "the iteration did not converge. Standardise the columns."
_POLAR_SCALE = 50
_LARGEST_STRETCH = 4.2
"""Of I + K, as no K of `_rotation` has a norm above 4."""


@checks.proven()
def eigh(a: Value) -> tuple[Value, Value]:
    """The rising eigenvalues of a symmetric matrix, as [batch, 1, n], and its eigenvectors."""
    norm = frobenius_norm(a)
    values, vectors = _diagonalise(ldexp(a, bits(FINEST), columns=-norm), is_rising=True)
    return ldexp(values, real_format(a), columns=norm), vectors


@checks.proven()
def svd(a: Value, needs_vectors: bool) -> tuple[Value | None, Value, Value]:
    """U, the falling singular values as [batch, 1, n], and V, for a matrix that is not wide.

    They come from the eigenvalues of H, for the polar factors A = PH. Those of A'A would have half
    the digits. A tall matrix first gives way to its triangular factor.
    """
    norm, gram = frobenius_norm(a), None
    if a.shape[1] > a.shape[2]:
        lengths = column_norms(a)
        gram = Gram.of(ldexp(a, bits(DATA_SCALE), columns=-lengths))
        square = ldexp(gram.factor, bits(_POLAR_SCALE), -norm, lengths)
    else:
        square = ldexp(a, bits(_POLAR_SCALE), columns=-norm)
    polar = orthogonalised(rescale(square, square.format, 0.99), 2.0**-44)
    values, v = _diagonalise(matmul(transposed(polar), square, FINEST), is_rising=False)
    values = ldexp(logic.maximum(values, 0), real_format(a), columns=norm)
    if not needs_vectors:
        return None, values, v
    # P takes a null vector to zero. Once it is disturbed, the iteration makes it orthogonal.
    disturbed = add(at_scale(polar, VECTOR_SCALE), _arbitrary(polar, 2.0**-24))
    polar = orthogonalised(rescale(disturbed, disturbed.format, 0.99), 2.0**-40)
    errors = count_beyond(from_identity(matmul(transposed(polar), polar, polar.scale)), 2.0**-24)
    u = require(matmul(polar, v, VECTOR_SCALE), errors, _NOT_CONVERGED)
    return matmul(_full_basis(gram), u, VECTOR_SCALE) if gram else u, values, v


def _full_basis(gram: Gram) -> Value:
    """Q, with other orthonormal columns in the place of those that were not kept."""
    q = gram.basis()
    others = primitives.select(transposed(primitives.flip(gram.is_kept)), _arbitrary(q, 1))
    others = subtract(others, matmul(q, matmul(transposed(q), others, q.scale), q.scale))
    filled = Gram.of(at_scale(add(q, others), DATA_SCALE))
    return require(filled.basis(), filled.failures, _NOT_CONVERGED)


def _arbitrary(like: Value, length: float) -> Value:
    """Fixed public columns in general position, of that length."""
    generator = torch.Generator().manual_seed(like.shape[1])
    columns = torch.randn(like.shape[1:], generator=generator, dtype=torch.float64)
    columns = length * torch.linalg.qr(columns).Q
    return encode(columns, bits(VECTOR_SCALE), like.backend, is_public=True).expand(like.shape)


def _diagonalise(a: Value, is_rising: bool) -> tuple[Value, Value]:
    """`eigh`, for a Frobenius norm of up to 1.

    A rotation has only 30 bits, but it is applied to both sides exactly. So its rounding changes
    each eigenvalue in proportion to its own size, and not to the largest.
    """
    size = a.shape[1]
    vectors = identity(a, size, WORKING.scale)
    for _ in range(min(6 * (size - 1), round(5.5 * math.sqrt(size) + 7))):
        rotation = _rotation(a)
        with shared_rounds():
            a = matmul(transposed(rotation), matmul(a, rotation, FINEST), FINEST)
            vectors = short_matmul(vectors, rotation, WORKING.scale)
    values, sizes = diagonal(a), magnitude(a)
    allowed = add(rescale(diagonal(sizes), a.format, 2.0**-23), 2.0**-48)
    is_over = logic.less(add(allowed[:, None], allowed[..., None]), sizes)
    failures = subtract(primitives.total(is_over, [1, 2]), primitives.total(diagonal(is_over), [1]))
    both = require(primitives.concatenate([values[:, None], vectors], 1), failures, _NOT_CONVERGED)
    order = _order(values if is_rising else rescale(values, values.format, -1))
    both = primitives.ring_product(Matmul(), both, order)
    return both[:, :1].read_as(a.format), both[:, 1:].read_as(WORKING)


def _rotation(a: Value) -> Value:
    """The orthogonal matrix nearest to I + K, where K has the tangent of each pair's angle.

    For an entry b and a gap d between two diagonal entries, that is about b / (|d| + |b|). The
    other entries of the two rows damp it, as their rotations would otherwise spoil each other.
    """
    places = torch.arange(math.prod(a.shape)).view(a.shape)
    i, j = torch.triu_indices(a.shape[1], a.shape[2], 1)
    upper, lower = places[:, i, j], places[:, j, i]
    zeros = primitives.constant(a.backend, 0, a.format).expand(a.shape)

    taken = primitives.take(a, torch.stack([upper, places[:, j, j], places[:, i, i]]))
    pairs = primitives.concatenate([taken[:1], subtract(taken[1:2], taken[2:])], 0)
    sizes, is_negative = primitives.larger(pairs, rescale(pairs, a.format, -1))
    with shared_rounds():
        signed = add(pairs[0], primitives.select(is_negative[1], pairs[0]), times=-2)
        # What a rotation's rounding leaves beside a large eigenvalue must not damp the small ones.
        excess = logic.maximum(subtract(sizes[0], rescale(sizes[1], a.format, 2.0**-26)), 0)
    excess = primitives.put(zeros, upper, excess, adds=False)
    rows = add(primitives.total(excess, [1]), primitives.total(excess, [2]))
    damping = primitives.take(add(rows[:, None], rows[..., None]), upper)
    terms = [(8, sizes[1]), (6, sizes[0]), (1, damping)]
    divisor = Normalised(primitives.combine(a.backend, terms, 1 << 8, upper.shape, a.format))
    assert divisor.digits is not None
    with shared_rounds():
        powers = divisor.digits.pick([*map(int, divisor.by_exponent(lambda e: 2 ** (4 - e), 0))])
        shifted = times(signed, powers[0], FINEST).read_as(bits(FINEST + 1))
        tangents = times(shifted, divisor.mantissa_power(-1), WORKING.scale)
    both = primitives.concatenate([tangents, rescale(tangents, WORKING, -1)], 1)
    eye = identity(a, a.shape[1], WORKING.scale)
    stretched = primitives.put(eye, torch.cat([upper, lower], 1), both, adds=False)
    return orthogonalised(rescale(stretched, WORKING, 1 / _LARGEST_STRETCH), 1 / _LARGEST_STRETCH)


def _order(keys: Value) -> Value:
    """The permutation matrix that sorts them, stably. 8 rounds."""
    positions, keys = torch.arange(keys.shape[1]), keys.read_as(EXACT)
    is_later = (positions[:, None] > positions).long()
    ranks = primitives.total(logic.less(keys[:, None], add(keys[..., None], is_later)), [2])
    return logic.equal(ranks[..., None], positions).expand((*keys.shape, keys.shape[1]))
