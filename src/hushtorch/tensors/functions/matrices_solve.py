"""Linear systems and least squares, for batches of matrices in raw units and of full rank."""

import math

from hushtorch.ring.encoding import RANGE_BITS, limit
from hushtorch.tensors.functions.matrices import (
    FINEST,
    bits,
    from_identity,
    identity,
    matmul,
    transposed,
)
from hushtorch.tensors.functions.matrices_checks import (
    SINGULAR,
    blaming,
    count_beyond,
    require,
    require_regular,
)
from hushtorch.tensors.functions.matrices_factors import (
    DATA_SCALE,
    LEAST_SINGULAR_VALUE,
    Gram,
)
from hushtorch.tensors.functions.matrices_scaling import (
    Exponents,
    column_norms,
    equilibrate,
    largest_log,
    ldexp,
    log_sizes,
)
from hushtorch.tensors.values import checks, logic
from hushtorch.tensors.values.arithmetic import add, rescale, subtract
from hushtorch.tensors.values.call import is_in_backward
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import Format, Value

_SYSTEM_SCALE, _SOLUTION_SCALE = 44, 34
_FEWEST_BITS = 6
"""A solution that keeps fewer is refused, unless the right-hand side had no more."""
_REFINEMENTS = 2


@checks.proven()
def solve(a: Value, b: Value, format: Format) -> Value:
    """The x with the least |Ax - b|, and of those the shortest."""
    _, height, width = a.shape
    if height > width:
        return _least_squares(a, b, format)
    if height == width:
        rows, columns = equilibrate(a)
        inverse, failures = invert(ldexp(a, bits(_SYSTEM_SCALE), -rows, -columns))
    else:  # Scaling the columns would change which solution is the shortest.
        rows, columns = column_norms(transposed(a)), None
        gram = Gram.of(ldexp(transposed(a), bits(DATA_SCALE), columns=-rows))
        inverse, failures = transposed(_solve_normal(gram, transposed(gram.data))), gram.failures
    inverse = require_regular(inverse, failures, a, inverse, columns, rows)
    logs = log_sizes(b)
    with shared_rounds():
        sizes = Exponents.above(largest_log(subtract(logs, rows.logs[..., None]), 1))
        largest = largest_log(logs, 1)
    scaled = matmul(inverse, ldexp(b, bits(_SYSTEM_SCALE), -rows, -sizes), _SOLUTION_SCALE)
    return _in_raw_units(scaled, format, columns, sizes, largest)


@checks.proven()
def invert(a: Value) -> tuple[Value, Value]:
    """The inverse of matrices with entries up to 1, and a count that is zero if that converged.

    This is the Newton-Schulz iteration from the transpose, so it needs no pivoting. With the
    scaling of Pan and Schreiber, the least eigenvalue of AX grows nearly fourfold a step.
    """
    slope = 1 / (1.01 * a.shape[1]) ** 2
    least = slope * LEAST_SINGULAR_VALUE**2
    x = rescale(transposed(a), bits(48), slope)
    while least < 1 - 1e-11:
        # The best parabola would send the largest eigenvalue so near zero that it lost its digits.
        root = 1 + max(least, 1 / 32)
        gain = 4 / root**2
        least, slope = gain * min(least * (root - least), root - 1), slope * gain * root
        # For a singular value s of A, that of X is at most slope * s and at most 1 / s.
        scale = min(48, math.floor(RANGE_BITS - 2 - math.log2(slope) / 2))
        x = matmul(x, from_identity(matmul(a, x, a.scale), root), scale, gain)
    return x, count_beyond(from_identity(matmul(a, x, a.scale)), 2.0**-24)


def _least_squares(a: Value, b: Value, format: Format) -> Value:
    """By the normal equations, which at 55 bits have the digits to spare."""
    with shared_rounds():
        columns, sizes = column_norms(a), column_norms(b)
        data = ldexp(a, bits(DATA_SCALE), columns=-columns)
        targets = ldexp(b, bits(DATA_SCALE), columns=-sizes)
    gram = Gram.of(data)
    dots = matmul(transposed(data), targets, FINEST)
    dots = require_regular(dots, gram.failures, a, gram.inverse_factor, columns)
    scaled = _solve_normal(gram, dots)
    return _in_raw_units(scaled, format, columns, sizes, sizes.logs)


def _solve_normal(gram: Gram, b: Value) -> Value:
    """Iterative refinement makes up for the fewer bits of the factor's inverse."""

    def roughly(b: Value) -> Value:
        half = matmul(transposed(gram.inverse_factor), b, 40)
        return matmul(gram.inverse_factor, half, _SOLUTION_SCALE + 4)

    b = rescale(b, bits(FINEST))
    x = roughly(b)
    for _ in range(_REFINEMENTS):
        x = add(x, roughly(subtract(b, matmul(gram.matrix, x, FINEST))))
    return x


def _in_raw_units(
    x: Value, format: Format, columns: Exponents | None, sizes: Exponents, logs_of_b: Value
) -> Value:
    """Undoes the scaling of A's columns and of b's. A solution that is too small is an error."""
    problem = (
        f"the result is too large or too small: it is held to {2.0**-format.scale:.0e}, and must "
        f"be below {limit(format.scale):.1e}. Change the units of either operand."
    )
    with blaming(problem):
        result = ldexp(x, format, -columns if columns else None, sizes)
    if is_in_backward():  # A gradient that is below its last digit is no mistake.
        return result
    least = subtract(sizes.logs, largest_log(columns.logs, 1)[:, None]) if columns else sizes.logs
    with shared_rounds():
        is_lost = logic.less(least, (_FEWEST_BITS - format.scale) * math.log(2))
        had_digits = logic.less((_FEWEST_BITS - format.precision) * math.log(2), logs_of_b)
    return require(result, multiply(is_lost, had_digits), problem)


@checks.proven()
def complement(q: Value) -> Value:
    """The other columns of the product of Householder reflections that takes [I; 0] to q.

    That product is I - W (W' [I; 0])^-1 W', for W = [I; 0] - q.
    """
    _, height, width = q.shape
    eye = identity(q, height, q.scale)
    vectors = subtract(eye[:, :, :width], q)
    half, failures = invert(transposed(vectors[:, :width]).read_as(bits(q.scale + 1)))
    weights = matmul(half, transposed(q[:, width:]), q.scale, 1 / 2)
    return require(add(eye[:, :, width:], matmul(vectors, weights, q.scale)), failures, SINGULAR)
