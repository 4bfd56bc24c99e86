"""Systems, least squares and inverses. One solver serves them all, and their gradients too."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.ring.words import broadcast_shape
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.functions import inverses, matrices, matrices_solve
from hushtorch.tensors.operands import ResultSpec, to_operand, to_tensor
from hushtorch.tensors.rules.linalg_factors import (
    as_batch,
    as_matrices,
    with_spare_bits,
    zeros_with_alarm,
)
from hushtorch.tensors.rules.statistics import as_tensor_like, value_of
from hushtorch.tensors.rules.table import aten, composite_rule, on_values
from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.arithmetic import add, real_format
from hushtorch.tensors.values.layout import contiguous
from hushtorch.torch_internals import OpOverload

_SOLUTION_BITS, _COEFFICIENT_BITS, _PRODUCT_BITS = 20, 16, 10
"""Extra bits. At 20 bits they leave ranges of 4e6, 6.7e7 and 4e9."""
_LEAST_TOLERANCE = 1e-14
"""For singular values. A smaller one, as torch's default is, would cut nothing off."""

_Tolerance: TypeAlias = Tensor | float | None


class _Solve(torch.autograd.Function):
    """pinv(A) @ B, for batches of one shape, and an A of full rank."""

    @staticmethod
    def forward(ctx: Any, op: OpOverload, a: Tensor, b: Tensor) -> Tensor:
        with on_values(op, a, b):
            left, right = as_matrices(to_operand(a)), as_batch(to_operand(b))
            format = with_spare_bits(max(map(real_format, (left, right))), _result_bits(op))
            solution = primitives.for_notes(matrices_solve.solve(left, right, format))
            x = as_tensor_like(inverses.noted(solution), a, (*a.shape[:-2], *solution.shape[1:]))
        ctx.op = op
        ctx.save_for_backward(a, b, x)
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor | None, Tensor]:
        op, (a, b, x), (grad,) = ctx.op, ctx.saved_tensors, grads
        for_b = solve(op, a.mT, grad)
        if not ctx.needs_input_grad[1]:
            return None, None, for_b
        for_a = -_product(op, for_b, x.mT)
        if a.shape[-2] > a.shape[-1]:
            for_a += _product(op, b - _product(op, a, x), solve(op, a, for_b).mT)
        elif a.shape[-2] < a.shape[-1]:
            for_a += _product(op, solve(op, a.mT, x), (grad - _product(op, a.mT, for_b)).mT)
        return None, for_a, for_b


class _Product(torch.autograd.Function):
    """A matrix product with the range that solutions need, which may be large as well as small."""

    @staticmethod
    def forward(ctx: Any, op: OpOverload, left: Tensor, right: Tensor, extra_bits: int) -> Tensor:
        ctx.op = op
        ctx.save_for_backward(left, right)
        with on_values(op, left, right):
            factors = [as_batch(value_of(each)) for each in (left, right)]
            format = with_spare_bits(max(map(real_format, factors)), extra_bits)
            product = matrices.matmul(factors[0], factors[1], format.scale).read_as(format)
            return as_tensor_like(product, left, (*left.shape[:-1], right.shape[-1]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor, Tensor, None]:
        (left, right), (grad,) = ctx.saved_tensors, grads
        return None, _product(ctx.op, grad, right.mT), _product(ctx.op, left.mT, grad), None


def _product(
    op: OpOverload, left: Tensor, right: Tensor, extra_bits: int = _PRODUCT_BITS
) -> Tensor:
    x: Tensor = _Product.apply(op, *_broadcast(left, right), extra_bits)  # type: ignore[no-untyped-call]
    return x


def _result_bits(op: OpOverload) -> int:
    """A regression's intercept is as large as its target, and an inverse can be tiny."""
    return _COEFFICIENT_BITS if op is aten.linalg_lstsq.default else _SOLUTION_BITS


def _broadcast(*operands: Tensor) -> list[Tensor]:
    batch = broadcast_shape(*(tuple(each.shape[:-2]) for each in operands))
    return [each.expand(*batch, *each.shape[-2:]) for each in operands]


def solve(op: OpOverload, a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    """With broadcasting. Unless it is on the `left`, it solves XA = B."""
    if not left:
        return solve(op, a.mT, b.mT).mT
    if a.ndim == 2 and b.ndim > 2:  # One factorisation serves the whole batch.
        columns = b.movedim(-2, 0)
        solved = solve(op, a, columns.flatten(1))
        return solved.reshape(-1, *columns.shape[1:]).movedim(0, -2)
    x: Tensor = _Solve.apply(op, *_broadcast(a, b))  # type: ignore[no-untyped-call]
    return x


def _is_vector(a: Tensor, b: Tensor) -> bool:
    """As torch decides whether the right-hand side is a vector or a batch of them."""
    return b.ndim == 1 or b.shape == a.shape[:-1]


def identity_like(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-2], dtype=a.dtype)


def _count_beside(op: OpOverload, x: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """A number for each matrix that is right unless its solution's alarm is set."""
    with on_values(op, x):
        counts = add(zeros_with_alarm(as_batch(value_of(x))), count)
        return to_tensor(counts, ResultSpec(contiguous(tuple(x.shape[:-2])), dtype))


@composite_rule(aten.linalg_solve_ex.default)
def solve_ex(
    a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    op, is_vector = aten.linalg_solve.default, _is_vector(a, b)
    x = solve(op, a, b[..., None] if is_vector else b, left)
    return x[..., 0] if is_vector else x, _count_beside(op, x, 0, torch.int32)


@composite_rule(aten.linalg_inv_ex.default)
def inv_ex(a: Tensor, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    op = aten.linalg_inv.default
    x = solve(op, a, identity_like(a))
    return x, _count_beside(op, x, 0, torch.int32)


@composite_rule(aten.linalg_solve_triangular.default)
def solve_triangular(
    a: Tensor, b: Tensor, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    kept = a.triu(int(unitriangular)) if upper else a.tril(-unitriangular)
    op = aten.linalg_solve_triangular.default
    return solve(op, kept + identity_like(a) if unitriangular else kept, b, left)


@composite_rule(aten.cholesky_solve.default)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    op, lower = aten.cholesky_solve.default, (factor.mT if upper else factor).tril()
    return solve(op, lower.mT, solve(op, lower, b))


@composite_rule(aten.cholesky_inverse.default)
def cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return cholesky_solve(identity_like(factor), factor, upper)


@composite_rule(aten.linalg_lstsq.default)
def lstsq(
    a: Tensor, b: Tensor, rcond: float | None = None, driver: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    op, is_vector = aten.linalg_lstsq.default, _is_vector(a, b)
    driver, b = (driver or "gelsy").lower(), b[..., None] if is_vector else b
    if rcond is None or rcond < _LEAST_TOLERANCE or driver == "gels":
        x = solve(op, a, b)
        rank = _count_beside(op, x, min(a.shape[-2:]), torch.int64)
    else:
        x, rank = _truncated_solve(op, a, b, None, torch.tensor(rcond, dtype=torch.float64))
    residuals = values = torch.empty(0, dtype=a.dtype)
    if driver != "gelsy" and a.shape[-2] > a.shape[-1]:
        residuals = (b - _product(op, a, x, 0)).square().sum(-2)
    if driver in ("gelsd", "gelss"):
        values = torch.linalg.svdvals(a.detach())
    rank = torch.empty(0, dtype=torch.int64) if driver == "gels" else rank
    return x[..., 0] if is_vector else x, residuals, rank, values


@composite_rule(aten.linalg_pinv.atol_rtol_tensor)
def pinv(
    a: Tensor, atol: Tensor | None = None, rtol: Tensor | None = None, hermitian: bool = False
) -> Tensor:
    if a.shape[-2] > a.shape[-1]:  # So that the identity is small.
        return pinv(a.mT, atol, rtol).mT
    op, a = aten.linalg_pinv.default, a.tril() + a.tril(-1).mT if hermitian else a
    if _has_tolerance(atol, rtol):
        return _truncated_solve(op, a, identity_like(a), atol, rtol)[0]
    return solve(op, a, identity_like(a))


@composite_rule(aten.linalg_matrix_rank.atol_rtol_tensor, aten.linalg_matrix_rank.atol_rtol_float)
def matrix_rank(
    a: Tensor, atol: _Tolerance = None, rtol: _Tolerance = None, hermitian: bool = False
) -> Tensor:
    limits = [None if each is None else torch.as_tensor(each) for each in (atol, rtol)]
    if not _has_tolerance(*limits):
        raise UnsupportedError(
            "matrix_rank needs a tolerance, as fixed point's rounding is above torch's default. "
            "Pass one such as rtol=1e-5."
        )
    a = a.detach()
    values = torch.linalg.eigvalsh(a).abs() if hermitian else torch.linalg.svdvals(a)
    return _is_above(values, *limits).sum(-1)


def _has_tolerance(*limits: Tensor | None) -> bool:
    given = [each for each in limits if each is not None]
    return any(isinstance(x, EncodedTensor) or (x >= _LEAST_TOLERANCE).any() for x in given)


def _is_above(values: Tensor, atol: Tensor | None, rtol: Tensor | None) -> Tensor:
    is_above = values > (0 if atol is None else atol[..., None])
    if rtol is not None:
        is_above &= values > rtol[..., None] * values.amax(-1, keepdim=True)
    return is_above


def _truncated_solve(
    op: OpOverload, a: Tensor, b: Tensor, atol: Tensor | None, rtol: Tensor | None
) -> tuple[Tensor, Tensor]:
    """V inv(S) U' b over the singular values above the tolerances, and their number."""
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    is_kept = _is_above(values.detach(), atol, rtol)
    divisors = torch.where(is_kept, values, 1).diag_embed()
    x = solve(op, divisors, _product(op, u.mT, b) * is_kept[..., None])
    return _product(op, vh.mT, x, _result_bits(op)), is_kept.sum(-1)
