"""Losses of a prediction's error. They are right for raw units, wherever the loss fits."""

import math
import weakref

from hushtorch.protocols.wide_multiply import MOST_BITS
from hushtorch.tensors.rules import reductions
from hushtorch.tensors.rules.losses import MEAN, NONE
from hushtorch.tensors.rules.table import aten, rule
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, real_format, rescale, subtract
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Operand, Value


@rule(aten.mse_loss.default)
def mse_loss(x: Operand, target: Operand, reduction: int = MEAN) -> Value:
    error = _error(x, target)
    count = math.prod(error.shape)
    divisor = count if reduction == MEAN else 1
    # The sum need not fit, as it is divided by a power of two while it is in the wide ring.
    format, shift = real_format(error), (divisor - 1).bit_length()
    bits = 2 * error.scale - format.scale + shift
    if reduction == NONE or not count or not 0 < bits <= MOST_BITS:
        return _reduce(multiply(error, error), reduction)
    vector = primitives.reshape(error, (count,))
    return rescale(primitives.wide_dot(vector, vector, bits, format), format, 2**shift / divisor)


@rule(aten.mse_loss_backward.default)
def mse_loss_backward(grad: Operand, x: Operand, target: Operand, reduction: int) -> Value:
    return _gradient(_error(x, target), 2, grad, reduction)


@rule(aten.huber_loss.default)
def huber_loss(x: Operand, target: Operand, reduction: int = MEAN, delta: float = 1) -> Value:
    """Torch squares every error, even a large one, and only then picks."""
    size = logic.magnitude_and_sign(subtract(x, target))[0]
    inner = _capped(size, delta)
    return _reduce(multiply(inner, add(size, inner, times=-0.5)), reduction)


@rule(aten.huber_loss_backward.default)
def huber_loss_backward(
    grad: Operand, x: Operand, target: Operand, reduction: int, delta: float
) -> Value:
    slopes = _capped(logic.maximum(subtract(x, target), -delta), delta)
    return _gradient(slopes, 1, grad, reduction)


@rule(aten.smooth_l1_loss.default)
def smooth_l1_loss(x: Operand, target: Operand, reduction: int = MEAN, beta: float = 1) -> Value:
    size = logic.magnitude_and_sign(subtract(x, target))[0]
    if not beta:
        return _reduce(size, reduction)
    inner = _capped(size, beta)
    return _reduce(add(size, multiply(inner, add(-1, inner, times=0.5 / beta))), reduction)


@rule(aten.smooth_l1_loss_backward.default)
def smooth_l1_loss_backward(
    grad: Operand, x: Operand, target: Operand, reduction: int, beta: float
) -> Value:
    error = subtract(x, target)
    if not beta:
        return _gradient(logic.sign(error), 1, grad, reduction)
    # The limit is rounded to a step, so the slope is capped only once it is scaled.
    reach = 2 * max(beta, 2.0**-error.scale)
    slopes = multiply(_capped(logic.maximum(error, -reach), reach), 1 / beta)
    return _gradient(_capped(logic.maximum(slopes, -1), 1), 1, grad, reduction)


def _error(x: Operand, target: Operand) -> Value:
    """Kept for the backward pass, so that its range is checked once."""
    if not (isinstance(x, Value) and isinstance(target, Value)):
        return subtract(x, target)
    key = weakref.ref(target.buffer), target.layout, target.format
    return x.remember("error", key, lambda: subtract(x, target))


def _capped(x: Value, limit: float) -> Value:
    """For an x that is at least -limit."""
    capped = logic.minimum(x, limit)
    return checks.bounded(capped, limit + 2.0**-capped.scale)


def _gradient(slopes: Value, factor: float, grad: Operand, reduction: int) -> Value:
    count = math.prod(slopes.shape) if reduction == MEAN else 1
    return multiply(multiply(slopes, grad), factor / max(count, 1))


def _reduce(losses: Value, reduction: int) -> Value:
    if reduction == NONE:
        return losses
    return reductions.mean(losses) if reduction == MEAN else reductions.total(losses)
