"""Factorisations. Their gradients are torch's own formulas, which use the other rules."""

import math

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.functions import inverses, matrices_factors, matrices_spectra
from hushtorch.tensors.functions.elementary import FINE_SCALE, public_value
from hushtorch.tensors.functions.matrices import symmetric, times, transposed
from hushtorch.tensors.functions.matrices_solve import complement
from hushtorch.tensors.rules.table import aten, composite_rule, rule, tensor_rule
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import encode, real_format, rescale, with_extra_bits
from hushtorch.tensors.values.call import current_call
from hushtorch.tensors.values.value import EXACT, Format, Value

_MOST_COLUMNS, _MOST_ROWS = 128, 1 << 22
_VECTOR_BITS = 10


def with_spare_bits(format: Format, wanted: int) -> Format:
    """With so many extra bits, as far as the finest scale of a tensor allows."""
    return with_extra_bits(format.precision, min(wanted, max(0, FINE_SCALE - format.precision)))


def as_batch(x: Value | Tensor) -> Value:
    """As [batch, rows, columns]. A public matrix keeps all its digits."""
    if not math.prod(x.shape):
        raise UnsupportedError("an empty matrix cannot be factorised")
    if isinstance(x, Tensor):
        x = encode(x, public_value(x).format, current_call.get().backend)
    return primitives.reshape(x, (-1, *x.shape[-2:]))


def as_matrices(a: Value | Tensor) -> Value:
    """`as_batch`, for the matrix to factorise."""
    short, long = sorted(a.shape[-2:])
    if short > _MOST_COLUMNS or long > _MOST_ROWS:
        raise UnsupportedError(
            f"a matrix of {a.shape[-2]} by {a.shape[-1]} is too large: its shorter side can be "
            f"{_MOST_COLUMNS}, and its longer one {_MOST_ROWS:,}. Work on blocks of it."
        )
    return as_batch(a)


def zeros_with_alarm(result: Value) -> Value:
    """A whole number for each matrix of a batch, such as its `info`."""
    zeros = primitives.constant(result.backend, 0, EXACT, result.shape[:1])
    return checks.bounded(checks.with_alarm_of(zeros, result[:, 0, 0]), 0)


@tensor_rule(aten._linalg_check_errors.default)
def check_errors(*args: object, **kwargs: object) -> None:
    """The alarm reports a failure, when the result is revealed."""


@tensor_rule(aten.diagonal_scatter.default)
def diagonal_scatter(op: object, x: Tensor, source: Tensor, *where: int) -> Tensor:
    """The gradient of `eigh` needs it."""
    result = x.clone() if isinstance(x, EncodedTensor) else source.new_zeros(x.shape).copy_(x)
    result.diagonal(*where).copy_(source)
    return result


@rule(aten.linalg_cholesky_ex.default)
def cholesky_ex(a: Value, upper: bool = False, check_errors: bool = False) -> tuple[Value, Value]:
    factor = matrices_factors.cholesky(symmetric(as_matrices(a), upper))
    return factor if upper else transposed(factor), zeros_with_alarm(factor)


@composite_rule(aten.cholesky.default)
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    factor: Tensor = torch.linalg.cholesky(a, upper=upper)
    return factor


@rule(aten.linalg_qr.default)
def qr(a: Value, mode: str = "reduced") -> tuple[Value, Value]:
    q, r, reflected = matrices_factors.qr(as_matrices(a))
    if mode == "complete" and (missing := q.shape[1] - q.shape[2]):
        q = primitives.concatenate([q, complement(reflected)], 2)
        r = primitives.padded(r, [(0, missing), (0, 0)])
    return _nothing(a) if mode == "r" else _as_vectors(q, a), r


@rule(aten._linalg_eigh.default)
def eigh(a: Value, triangle: str = "L", compute_v: bool = True) -> tuple[Value, Value]:
    values, vectors = matrices_spectra.eigh(symmetric(as_matrices(a), triangle.upper() == "U"))
    return values, _as_vectors(vectors, a) if compute_v else _nothing(a)


@rule(aten._linalg_svd.default)
def svd(
    a: Value, full_matrices: bool = False, compute_uv: bool = True, driver: None = None
) -> tuple[Value, Value, Value]:
    batch, is_wide = as_matrices(a), a.shape[-2] < a.shape[-1]
    u, values, v = matrices_spectra.svd(transposed(batch) if is_wide else batch, compute_uv)
    if u is None:
        return _nothing(a), values, _nothing(a)
    if full_matrices and u.shape[1] > u.shape[2]:
        signs = rescale(matrices_factors.reflections(u).signs, EXACT, -1)
        u = primitives.concatenate([u, complement(times(u, signs[:, None], u.scale))], 2)
    u, v = (v, u) if is_wide else (u, v)
    return _as_vectors(u, a), values, _as_vectors(transposed(v), a)


@composite_rule(aten.linalg_svdvals.default)
def svdvals(a: Tensor, driver: None = None) -> Tensor:
    """For a subclass torch would always ask for the vectors, which only a gradient needs."""
    values: Tensor = aten._linalg_svd(a, False, a.requires_grad and torch.is_grad_enabled())[1]
    return values


@checks.proven()
def _as_vectors(vectors: Value, like: Value) -> Value:
    """With extra bits, as their small entries multiply the raw columns that are largest."""
    rounded = rescale(vectors, with_spare_bits(real_format(like), _VECTOR_BITS))
    # Torch's results are in column-major order. A copy into that order would lose the note.
    columns = primitives.reshape(transposed(rounded), (*like.shape[:-2], *rounded.shape[:0:-1]))
    return transposed(inverses.noted(checks.bounded(primitives.for_notes(columns), 1.01)))


def _nothing(like: Value) -> Value:
    return primitives.constant(like.backend, 0, real_format(like), (0,))
