"""Softmax, cross-entropy and squared error."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.ring.bilinear import Elementwise
from hushtorch.tensors import logic, primitives
from hushtorch.tensors.arithmetic import (
    add,
    lift_public,
    minus_infinity,
    negate,
    real_format,
    rescale,
    secret,
    subtract,
)
from hushtorch.tensors.functions import elementary
from hushtorch.tensors.functions.polynomials import WORKING
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.layout import positive_dims
from hushtorch.tensors.products import multiply
from hushtorch.tensors.rules import reductions
from hushtorch.tensors.rules.activations import softplus
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.value import Operand, Value

_NONE, _MEAN, _SUM = range(3)  # torch's reductions

Input = Value | Tensor


@rule(aten.mse_loss.default)
def mse_loss(x: Operand, target: Operand, reduction: int = _MEAN) -> Value:
    error = subtract(x, target)
    squares = multiply(error, error)
    if reduction == _NONE:
        return squares
    return reductions.mean(squares) if reduction == _MEAN else reductions.total(squares)


@rule(aten.mse_loss_backward.default)
def mse_loss_backward(grad: Operand, x: Operand, target: Operand, reduction: int) -> Value:
    error = subtract(x, target)
    count = math.prod(error.shape) if reduction == _MEAN else 1
    return multiply(multiply(error, grad), 2 / count)


class _Softmax:
    """The work that softmax and its logarithm have in common."""

    def __init__(self, x: Value, dim: int) -> None:
        self._format = real_format(x)
        x = rescale(x, self._format)
        kept = [1 if each in positive_dims(dim, x.ndim) else n for each, n in enumerate(x.shape)]
        self.largest = primitives.reshape(reductions.amax(x, dim), kept)
        self._shifted = subtract(x, self.largest)
        self._exps = elementary.exp_of_negative(self._shifted)
        classes = x.shape[dim] if x.ndim else 1
        self._total = Normalised(
            _total_along(self._exps, dim), WORKING.scale - 1, WORKING.scale + classes.bit_length()
        )

    def probabilities(self) -> Value:
        inverse = self._total.power(-1, WORKING)
        return rescale(primitives.ring_product(Elementwise(), self._exps, inverse), self._format)

    def logs(self) -> Value:
        return subtract(self._shifted, self.log_of_total())

    def log_of_total(self) -> Value:
        return self._total.log(self._format)


@rule(aten._softmax.default)
def softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    return x if 0 in x.shape else _Softmax(x, dim).probabilities()


@rule(aten._safe_softmax.default)
def safe_softmax(x: Value, dim: int, dtype: object = None) -> Value:
    """A row that is all masked gives zeros."""
    work = _Softmax(x, dim)
    is_seen = logic.less(minus_infinity(real_format(x).precision) / 2, work.largest)
    return multiply(work.probabilities(), is_seen)


@rule(aten.logsumexp.default)
def logsumexp(x: Value, dim: Sequence[int], keepdim: bool = False) -> Value:
    work = _Softmax(reductions.gathered(x, dim), 0)
    return add(work.largest, work.log_of_total())


@rule(aten.logaddexp.default)
def logaddexp(left: Operand, right: Operand) -> Value:
    return add(right, softplus(subtract(left, right)))


@rule(aten._log_softmax.default)
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    if 0 in x.shape:
        return x
    work = _Softmax(x, dim)
    logs = work.logs()
    if torch.is_grad_enabled():
        logs.buffer.notes["softmax"] = work
    return logs


@rule(aten._softmax_backward_data.default)
def softmax_backward(grad: Input, output: Input, dim: int, dtype: object) -> Value:
    weighted = multiply(grad, output)
    return subtract(weighted, multiply(output, _total_along(weighted, dim)))


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: Input, output: Input, dim: int, dtype: object) -> Value:
    probabilities: Input
    if isinstance(output, Tensor):
        probabilities = output.double().exp()
    elif work := output.note("softmax"):
        probabilities = work.probabilities()
    else:
        probabilities = rescale(elementary.exp_of_negative(output), real_format(output))
    grad = secret(grad)
    return subtract(grad, multiply(probabilities, _total_along(grad, dim)))


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    x: Input, target: Input, weight: Input | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    picks, total_weight, count = _picks(x, target, weight, reduction, ignore_index)
    picked = negate(multiply(x, picks))
    if reduction == _NONE:
        loss = reductions.total(picked, _class_dim(x))
    else:
        loss = reductions.shrink(reductions.total(picked), count)
    total_weight.buffer.notes["picks"] = picks, count
    return loss, total_weight


@rule(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Input,
    x: Input,
    target: Input,
    weight: Input | None,
    reduction: int,
    ignore_index: int,
    total_weight: Input,
) -> Value:
    if isinstance(total_weight, Value) and (noted := total_weight.note("picks")):
        picks, count = noted
    else:
        picks, _, count = _picks(x, target, weight, reduction, ignore_index)
    if reduction == _NONE and x.ndim > 1:
        grad = grad[:, None]
    return multiply(multiply(picks, grad), -1 / count)


def _total_along(x: Value, dim: int) -> Value:
    return primitives.total(x, positive_dims(dim, x.ndim), keepdim=True)


def _class_dim(x: Input) -> int:
    return min(1, x.ndim - 1)


def _picks(
    x: Input, target: Input, weight: Input | None, reduction: int, ignore_index: int
) -> tuple[Value, Value, int]:
    """Each score's weight in the loss, the targets' total weight, and what to divide the sum by.

    How many targets are ignored is a secret too. So a mean divides by the public number of
    targets, and the picks make up the difference.
    """
    dim, target = _class_dim(x), secret(target)
    classes, count = x.shape[dim], math.prod(target.shape)
    _check_targets(target, classes, ignore_index, reduction)
    along_classes = (..., *[None] * (x.ndim - 1 - dim))
    labels = torch.arange(classes)
    # No legal value equals this label, so an ignored target picks nothing.
    labels[labels == ignore_index] = primitives.RING_LIMIT
    candidates = primitives.store(target.backend, labels, target.format)[along_classes]
    column = target.view(lambda meta: meta.unsqueeze(dim) if x.ndim > 1 else meta.view(1))
    picks = primitives.compare("equal", column, candidates)
    if weight is not None:
        picks = multiply(picks, weight[along_classes])
    total_weight = reductions.total(picks)
    if reduction != _MEAN:
        return picks, total_weight, 1

    format = real_format(x if isinstance(x, Value) else picks)
    if weight is None:  # The total is one of so few integers that a table is quickest.
        totals = torch.arange(1, count + 1)
        table = lift_public(count / totals.double(), format)
        looked_up = primitives.ring_product(Elementwise(), logic.equal(total_weight, totals), table)
        ratio = reductions.total(looked_up)
    else:
        ratio = rescale(elementary.divide(1, total_weight), format, count)
    return multiply(picks, ratio), total_weight, count


def _check_targets(target: Value, classes: int, ignore_index: int, reduction: int) -> None:
    if reduction == _MEAN and not math.prod(target.shape):
        raise RangeError("the mean loss of no targets is NaN, which fixed point cannot hold")
    if (seen := target.peek()) is None:
        return
    counted = seen[seen != ignore_index]
    if ((counted < 0) | (counted >= classes)).any():
        raise RangeError(f"a target is out of bounds: class indices run from 0 to {classes - 1}")
    if reduction == _MEAN and not counted.numel():
        raise RangeError("every target is ignored, so the mean loss is NaN")
