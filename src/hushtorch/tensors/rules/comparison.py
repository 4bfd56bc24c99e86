"""Comparisons, boolean logic and selection, ReLU among them."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hushtorch.protocols.bitwise import Gate
from hushtorch.tensors import moments
from hushtorch.tensors.functions import inverses
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import (
    bitwise,
    lazy,
    logic,
    mask_comparisons,
    masks,
    primitives,
    residuals,
    tournament,
)
from hushtorch.tensors.values.arithmetic import add, secret, weighted_sum
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Number, Operand, Value

rule(aten.eq)(mask_comparisons.equal)


@rule(aten.where.self)
def where(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    chosen = masks.where(condition, if_true, if_false)
    chosen = residuals.note_choice(chosen, condition, if_true, if_false)
    return inverses.note_choice(chosen, partial(logic.where, condition), if_true, if_false)


@rule(aten.lt)
def less(left: Operand, right: Operand) -> Value:
    if isinstance(left, Value) and isinstance(right, Number) and not right:
        left = moments.with_its_sign(left)
    elif isinstance(right, Value) and isinstance(left, Number) and not left:
        right = moments.with_its_sign(right)
    return residuals.less(left, right) or mask_comparisons.less(left, right)


rule(aten.gt)(lambda left, right: less(right, left))
rule(aten.le)(lambda left, right: logic.invert(less(right, left)))
rule(aten.ge)(lambda left, right: logic.invert(less(left, right)))


@rule(aten.ne)
def unequal(left: Operand, right: Operand) -> Value:
    return logic.invert(mask_comparisons.equal(left, right))


@rule(aten.logical_not)
def logical_not(x: Value) -> Value:
    return logic.invert(_truth(x))


@rule(aten.logical_and)
def logical_and(left: Operand, right: Operand) -> Value:
    return logic.as_bit(multiply(_truth(left), _truth(right)))


@rule(aten.logical_or)
def logical_or(left: Operand, right: Operand) -> Value:
    a, b = _truth(left), _truth(right)
    return logic.as_bit(weighted_sum((1, a), (1, b), (-1, multiply(a, b))))


@rule(aten.logical_xor)
def logical_xor(left: Operand, right: Operand) -> Value:
    a, b = _truth(left), _truth(right)
    return logic.as_bit(weighted_sum((1, a), (1, b), (-2, multiply(a, b))))


@rule(aten.bitwise_not)
def bitwise_not(x: Value) -> Value:
    if x.dtype is torch.bool:
        return logic.invert(x)
    return add(-1 if x.dtype.is_signed else torch.iinfo(x.dtype).max, x, times=-1)


def _bitwise(gate: Gate, left: Operand, right: Operand) -> Value:
    like = [
        torch.empty([1] * each.ndim, dtype=each.dtype) if isinstance(each, Value) else each
        for each in (left, right)
    ]
    if (dtype := torch.result_type(like[0], like[1])) is torch.bool:
        return {"and": logical_and, "or": logical_or, "xor": logical_xor}[gate](left, right)
    value, other = (left, right) if isinstance(left, Value) else (right, left)
    if not isinstance(other, Value):  # As in torch, a number wraps around into the result's dtype.
        other = torch.as_tensor(other).to(dtype)
    return bitwise.apply(gate, secret(value), other)


rule(aten.bitwise_and)(partial(_bitwise, "and"))
rule(aten.bitwise_or)(partial(_bitwise, "or"))
rule(aten.bitwise_xor)(partial(_bitwise, "xor"))


@rule(aten.masked_fill)
def masked_fill(x: Value | Tensor, mask: Operand, filler: Operand) -> Value:
    if not x.dtype.is_floating_point:
        is_secret = isinstance(filler, Value)
        filler = logic.cast(filler, x.dtype) if is_secret else _public_cast(filler, x.dtype)
    return where(mask, filler, x)


@rule(aten.maximum)
def maximum(left: Operand, right: Operand) -> Value:
    largest = mask_comparisons.checked_order(logic.maximum(left, right), left, right)
    largest = moments.note_maximum(largest, left, right)
    largest = residuals.note_maximum(largest, left, right)
    return inverses.note_choice(largest, logic.maximum, left, right)


@rule(aten.minimum)
def minimum(left: Operand, right: Operand) -> Value:
    least = mask_comparisons.checked_order(logic.minimum(left, right), left, right)
    least = residuals.note_minimum(least, left, right)
    return inverses.note_choice(least, logic.minimum, left, right)


@rule(aten.clamp, aten.clamp_min)
def clamp(x: Operand, min: Operand | None = None, max: Operand | None = None) -> Value:
    if min is not None and not (isinstance(min, float) and min == -math.inf):
        x = maximum(x, min)
    if max is not None and not (isinstance(max, float) and max == math.inf):
        x = minimum(x, max)
    return secret(x)


@rule(aten.clamp_max)
def clamp_max(x: Operand, max: Operand) -> Value:
    return clamp(x, max=max)


@rule(aten.relu)
def relu(x: Value) -> Value:
    if x.ndim == 4 and not torch.is_grad_enabled():  # Pooling may come next.
        return lazy.rectified(x)
    result, positive = primitives.rectify(x)
    result.buffer.notes["positive"] = positive
    if span := x.note(tournament.ChannelSpan.NOTE):  # ReLU moves no two values apart.
        result.buffer.notes[span.NOTE] = span
    return result


@rule(aten.threshold_backward)
def threshold_backward(grad: Operand, x: Operand, threshold: Number) -> Value:
    if not isinstance(x, Value):
        return multiply(grad, x > threshold)
    if threshold == 0 and (positive := x.note("positive")):
        return logic.select(primitives.reshape(positive, x.shape), grad)
    return logic.select(logic.less(threshold, x), grad)


def _public_cast(public: Any, dtype: torch.dtype) -> Tensor:
    """Unlike `to`, it refuses a number that does not fit."""
    return torch.full((), public.item() if isinstance(public, Tensor) else public, dtype=dtype)


def _truth(operand: Operand) -> Operand:
    return logic.cast(operand, torch.bool) if isinstance(operand, Value) else operand != 0
