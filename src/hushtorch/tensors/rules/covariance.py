"""Covariances and correlations. Like variances, they are right for raw inputs."""

from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.functions.wide_matmul import scaled_dots
from hushtorch.tensors.rules.statistics import as_tensor_like, value_of
from hushtorch.tensors.rules.table import aten, composite, on_values
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.value import EXACT


@composite(aten.cov.default)
def cov(
    x: Tensor,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    rows = _variables(x)
    count = rows.shape[1]
    if fweights is None and aweights is None:
        _require_freedom(count - correction)
        deviations = rows - rows.mean(1, keepdim=True)
        return _dots(deviations, deviations, 1 / (count - correction)).squeeze()

    frequencies, analytic = (_as_weights(each, count) for each in (fweights, aweights))
    weights = frequencies * analytic
    relative = weights / weights.mean()  # Near one, so that they keep their digits.
    average = relative.mean()
    freedom = average - correction * (relative * analytic).mean() / weights.mean() / count
    if not isinstance(freedom, EncodedTensor):
        _require_freedom(freedom.item())
    deviations = rows - rows.mean(1, keepdim=True)
    deviations = deviations - (deviations * relative).mean(1, keepdim=True) / average
    return (_dots(deviations * relative, deviations, 1 / count) / freedom).squeeze().to(rows.dtype)


@composite(aten.corrcoef.default)
def corrcoef(x: Tensor) -> Tensor:
    """It does not depend on the variables' units, so they are standardised first."""
    rows = _variables(x)
    spread, mean = torch.std_mean(rows.detach(), 1, keepdim=True)
    covariances = torch.atleast_2d(cov((rows - mean) / spread))
    inverses = covariances.diagonal().rsqrt()
    correlations: Tensor = covariances * inverses[:, None] * inverses
    return correlations.clamp(-1, 1).squeeze()


class _ScaledDots(torch.autograd.Function):
    """`scaled_dots` of tensors. Its gradients are such products too."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor, factor: float) -> Tensor:
        ctx.save_for_backward(left, right)
        ctx.factor = factor
        with on_values(aten.cov.default, left, right):
            return as_tensor_like(scaled_dots(value_of(left), value_of(right), factor), left)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        (left, right), (grad,) = ctx.saved_tensors, grads
        return _dots(grad, right.t(), ctx.factor), _dots(grad.t(), left.t(), ctx.factor), None


def _dots(left: Tensor, right: Tensor, factor: float) -> Tensor:
    dots: Tensor = _ScaledDots.apply(left, right, factor)  # type: ignore[no-untyped-call]
    return dots


def _variables(x: Tensor) -> Tensor:
    rows: Tensor = torch.atleast_2d(x)
    return rows if rows.is_floating_point() else rows.to(torch.get_default_dtype())


def _as_weights(weights: Tensor | None, count: int) -> Tensor:
    if weights is None:
        return torch.ones(count, dtype=torch.float64)
    problem = "the weights of a covariance cannot be negative"
    if not isinstance(weights, EncodedTensor):
        if (weights < 0).any():
            raise RangeError(problem)
        return weights.double()
    with on_values(aten.cov.default, weights):
        value = value_of(weights)
        zero = primitives.constant(value.backend, 0, EXACT)
        flagged = as_tensor_like(checks.flag(zero, logic.less(value, 0), problem), weights)
    return weights.double() + flagged


def _require_freedom(degrees: float) -> None:
    if not degrees > 0:
        raise RangeError("so few observations have no covariance: it would be NaN")
