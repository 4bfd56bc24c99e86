"""Tests of a factorisation's result. Each gives a secret count of failures, for the alarm."""

import contextlib
import math
from collections.abc import Iterator

from hushtorch.errors import RangeError
from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.functions.matrices import bits, magnitude, transposed
from hushtorch.tensors.functions.matrices_scaling import Exponents, ldexp
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add
from hushtorch.tensors.values.value import EXACT, Value

SINGULAR = (
    "the matrix is singular or too ill-conditioned. Standardise the columns, drop those that are "
    "collinear, or add a small multiple of the identity. pinv and lstsq also take a tolerance."
)


def require(result: Value, failures: Value, problem: str) -> Value:
    """The result, whose reveal raises unless these counts are zero."""
    return checks.flag(result, failures, problem, is_error=True)


@contextlib.contextmanager
def blaming(problem: str) -> Iterator[None]:
    """Where the values can be seen, an overflow raises at once. This names its real cause."""
    try:
        yield
    except RangeError:
        raise RangeError(problem) from None


@checks.proven()
def count_beyond(x: Value, limit: float) -> Value:
    """How many entries are larger in size."""
    return primitives.total(logic.less(limit, magnitude(x)), range(x.ndim))


def largest_inverse(a: Value) -> float:
    """The norm of an inverse from which the rounding of A's entries could have made it singular.

    That rounding moves a singular value by up to 2 steps, and more for a matrix that is not square.
    """
    return 2.0**a.scale / (2 + math.sqrt(abs(a.shape[1] - a.shape[2])) / 2)


@checks.proven(False)
def count_longer(
    x: Value, limit: float, rows: Exponents | None, columns: Exponents | None = None
) -> Value:
    """How many matrices have a larger Frobenius norm, once they are divided by these powers."""
    scale = 9 - round(math.log2(limit))
    raw = ldexp(x, bits(scale), rows and -rows, columns and -columns).read_as(EXACT)
    flat = primitives.reshape(raw, (x.shape[0], 1, -1))
    squares = primitives.ring_product(Matmul(), flat, transposed(flat))
    return primitives.total(logic.less(round(math.ldexp(limit, scale) ** 2), squares), range(3))


def require_regular(
    result: Value,
    failures: Value,
    a: Value,
    inverse: Value,
    rows: Exponents | None,
    columns: Exponents | None = None,
) -> Value:
    """`require`, and that A is not singular but for its rounding.

    A matrix that was singular before it was encoded is seldom so afterwards. Its inverse would be
    that of the rounding errors. `inverse` is of the scaled A, and the powers undo that scaling.
    """
    with blaming(SINGULAR):
        failures = add(failures, count_longer(inverse, largest_inverse(a), rows, columns))
    return require(result, failures, SINGULAR)
