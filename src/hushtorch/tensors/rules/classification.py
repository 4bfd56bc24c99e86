"""The negative log-likelihood of secret classes, which is the second half of cross-entropy."""

import math

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.ring.bilinear import Elementwise
from hushtorch.tensors.functions import division
from hushtorch.tensors.rules import reductions
from hushtorch.tensors.rules.losses import MEAN, NONE
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import checks, logic, lookup, primitives
from hushtorch.tensors.values.arithmetic import (
    add,
    encode_public,
    negate,
    real_format,
    rescale,
    secret,
    weighted_sum,
)
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import RING_LIMIT, Value, visible

Input = Value | Tensor
_ALL_IGNORED = "every target is ignored, so the mean loss is NaN"


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    x: Input, target: Input, weight: Input | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    picks, total_weight, count = _picks(x, target, weight, reduction, ignore_index)
    picked = negate(multiply(x, picks))
    if reduction == NONE:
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
    if reduction == NONE and x.ndim > 1:
        grad = grad[:, None]
    return multiply(multiply(picks, grad), -1 / count)


def _class_dim(x: Input) -> int:
    return min(1, x.ndim - 1)


def _picks(
    x: Input, target: Input, weight: Input | None, reduction: int, ignore_index: int
) -> tuple[Value, Value, int]:
    """Each score's weight in the loss, the targets' total weight, and what to divide the sum by.

    How many targets are ignored is a secret too. So a mean divides by the public number of
    targets, and the picks make up the difference.
    """
    dim = _class_dim(x)
    classes, count = x.shape[dim], math.prod(target.shape)
    _check_targets(target, classes, ignore_index, reduction)
    is_secret, target = isinstance(target, Value), secret(target)
    along_classes = (..., *[None] * (x.ndim - 1 - dim))
    labels = torch.arange(classes)
    # No legal value equals this label, so an ignored target picks nothing.
    labels[labels == ignore_index] = RING_LIMIT
    candidates = primitives.store(target.backend, labels, target.format)[along_classes]
    column = target.view(lambda meta: meta.unsqueeze(dim) if x.ndim > 1 else meta.view(1))
    picks = primitives.compare("equal", column, candidates)
    with checks.proven():
        total_weight = hits = checks.bounded(reductions.total(picks), count)
        if is_secret:
            ignored = reductions.total(logic.equal(target, ignore_index))
            misses = weighted_sum((1, count), (-1, hits), (-1, ignored))
    problem = _out_of_bounds(classes)
    if weight is not None:
        picks = multiply(picks, weight[along_classes])
        total_weight = reductions.total(picks)
    format = real_format(x if isinstance(x, Value) else picks)
    if reduction == MEAN and weight is not None:
        picks = multiply(picks, rescale(division.divide(1, total_weight), format, count))
    elif reduction == MEAN:
        with checks.proven():  # The total is one of so few integers that a table is quickest.
            totals = torch.arange(count + 1)
            is_total = lookup.matches(hits, totals)
            table = encode_public(count / totals[1:].double(), format)
            ratio = reductions.total(primitives.ring_product(Elementwise(), is_total[1:], table))
        picks = multiply(picks, checks.bounded(ratio, count))
        if is_secret:  # One alarm for both saves a round.
            misses = add(checks.bounded(misses, count), is_total[0])
            problem = f"{problem}. Or {_ALL_IGNORED}"
    if is_secret:
        picks = checks.flag(picks, misses, problem)
    return picks, total_weight, count if reduction == MEAN else 1


def _out_of_bounds(classes: int) -> str:
    return f"a target is out of bounds: class indices run from 0 to {classes - 1}"


def _check_targets(target: Input, classes: int, ignore_index: int, reduction: int) -> None:
    if reduction == MEAN and not math.prod(target.shape):
        raise RangeError("the mean loss of no targets is NaN, which fixed point cannot hold")
    if (seen := visible(target)) is None:
        return
    counted = seen[seen.long() != ignore_index]
    if ((counted < 0) | (counted >= classes)).any():
        raise RangeError(_out_of_bounds(classes))
    if reduction == MEAN and not counted.numel():
        raise RangeError(_ALL_IGNORED)
