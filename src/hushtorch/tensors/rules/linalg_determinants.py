"""Determinants, and their signs and logarithms."""

import math
from typing import Any

import torch
from torch import Tensor

from hushtorch.tensors.functions import matrices_factors
from hushtorch.tensors.functions.elementary import flag_domain, saturating_exp
from hushtorch.tensors.functions.matrices_checks import require
from hushtorch.tensors.rules.linalg_factors import (
    as_matrices,
    with_spare_bits,
)
from hushtorch.tensors.rules.linalg_systems import identity_like, solve
from hushtorch.tensors.rules.statistics import as_tensor_like, value_of
from hushtorch.tensors.rules.table import aten, composite_rule, on_values
from hushtorch.tensors.values import logic
from hushtorch.tensors.values.arithmetic import add, real_format, rescale
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Format, Value
from hushtorch.torch_internals import OpOverload

_DETERMINANT_BITS = 8
"""Extra bits. At 20 bits they leave a range of 1.7e10."""


class _Determinant(torch.autograd.Function):
    """The sign and the logarithm of the size, or else the determinant in the logarithm's place."""

    @staticmethod
    def forward(ctx: Any, op: OpOverload, a: Tensor) -> tuple[Tensor, Tensor]:
        with on_values(op, a):
            value = as_matrices(value_of(a))
            sign, size = matrices_factors.slogdet(value)
            format = real_format(value)
            if op is aten.linalg_det.default:
                size = multiply(sign, _exp(size, with_spare_bits(format, _DETERMINANT_BITS)))
            else:
                size = rescale(size, format)
            if op is aten.logdet.default:
                domain = "logdet needs a determinant above zero. Use slogdet."
                size = flag_domain(size, logic.less(sign, 0), domain)
            results = [
                as_tensor_like(each, a, a.shape[:-2]) for each in (rescale(sign, format), size)
            ]
        ctx.op = op
        ctx.save_for_backward(a, results[1])
        ctx.mark_non_differentiable(results[0])
        return results[0], results[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        (a, size), grad = ctx.saved_tensors, grads[1]
        grad = grad * size if ctx.op is aten.linalg_det.default else grad
        return None, solve(ctx.op, a.mT, grad[..., None, None] * identity_like(a))


def _exp(logarithm: Value, format: Format) -> Value:
    """A determinant's size, which must neither overflow nor be left with under 8 bits."""
    size, is_too_large = saturating_exp(logarithm, format)
    is_too_small = logic.less(logarithm, (8 - format.scale) * math.log(2))
    problem = "the determinant is too large or too small for fixed point. Use slogdet."
    return require(size, add(is_too_small, is_too_large or 0), problem)


def _determinant(op: OpOverload, a: Tensor) -> tuple[Tensor, Tensor]:
    results: tuple[Tensor, Tensor] = _Determinant.apply(op, a)  # type: ignore[no-untyped-call]
    return results


@composite_rule(aten.linalg_slogdet.default)
def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    return _determinant(aten.linalg_slogdet.default, a)


@composite_rule(aten.linalg_det.default)
def det(a: Tensor) -> Tensor:
    return _determinant(aten.linalg_det.default, a)[1]


@composite_rule(aten.logdet.default)
def logdet(a: Tensor) -> Tensor:
    return _determinant(aten.logdet.default, a)[1]
