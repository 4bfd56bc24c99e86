"""Softmax and its logarithm."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.tensors.functions import elementary, tails
from hushtorch.tensors.functions.reduction import Normalised
from hushtorch.tensors.functions.tables import WORKING, bounded_function
from hushtorch.tensors.rules import reductions
from hushtorch.tensors.rules.table import aten, composite, composite_rule, rule
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import (
    add,
    minus_infinity,
    real_format,
    rescale,
    secret,
    subtract,
)
from hushtorch.tensors.values.layout import positive_dims
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import Value

Input = Value | Tensor
_NEAR = 0.25
"""Softmax is the same whatever is subtracted, so that need only be so near the maximum."""
_FEW_CLASSES = 64
"""Their errors add up to 1e-7 at most, which is half a step at 22 bits."""
_TOP = 0.75
"""At most one probability is above this. What it lacks to 1 is the sum of the others."""


class _Softmax:
    """The work that softmax and its logarithm have in common."""

    def __init__(self, x: Value, dim: int) -> None:
        self._format, self._dim = real_format(x), dim
        x = rescale(x, self._format)
        kept = [1 if each in positive_dims(dim, x.ndim) else n for each, n in enumerate(x.shape)]
        self.largest = primitives.reshape(reductions.near_maximum(x, dim, _NEAR), kept)
        self._shifted = subtract(x, self.largest)
        # The table gives zero all the way down to twice the limit, so it needs no check.
        unchecked = checks.taken_as_in_range(self._shifted)
        classes = x.shape[dim] if x.ndim else 1
        self._exps = _exps_to_add_up(unchecked, classes)
        high = WORKING.scale + int(classes * self._exps.bound).bit_length()
        self._total = Normalised(_total_along(self._exps, dim), WORKING.scale - 1, high)

    @checks.proven()
    def probabilities(self, is_kept: Value | None = None) -> Value:
        """With zeros in each row that is not kept."""
        exps = self._exps if is_kept is None else multiply(self._exps, is_kept)
        inverse = self._total.power(-1, WORKING)
        result = bounded_function(elementary.product_in(self._format, exps, inverse), 1)
        result.buffer.has_mask, result.buffer.mask_size = False, 0.0  # A mask has become zeros.
        return result

    def with_tails(self) -> Value:
        """The probabilities, with a residual. That keeps only one tensor of their size alive."""
        result, shifted, total, dim = self.probabilities(), self._shifted, self._total, self._dim

        def compute() -> tuple[Value, Value]:
            is_top = logic.less(_TOP, result)
            exps = tails.fine_exp(subtract(shifted, total.log(result.format)))
            others = multiply(exps, logic.invert(is_top))
            return add(others, multiply(subtract(1, _total_along(others, dim)), is_top)), result

        return tails.noted(result, compute)

    def logs(self) -> Value:
        return subtract(self._shifted, self.log_of_total())

    def log_of_total(self) -> Value:
        return self._total.log(self._format)


@rule(aten._softmax.default)
def softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    return x if 0 in x.shape else _Softmax(x, dim).with_tails()


@rule(aten._safe_softmax.default)
def safe_softmax(x: Value, dim: int, dtype: object = None) -> Value:
    """A row that is all masked gives zeros."""
    work = _Softmax(x, dim)
    is_seen = logic.less(minus_infinity(real_format(x).precision) / 2, work.largest)
    return work.probabilities(is_seen)


@rule(aten.logsumexp.default)
def logsumexp(x: Value, dim: Sequence[int], keepdim: bool = False) -> Value:
    work = _Softmax(reductions.gathered(x, dim), 0)
    return add(work.largest, work.log_of_total())


@composite(aten.logaddexp.default)
def logaddexp(left: Tensor, right: Tensor) -> Tensor:
    """Torch's gradient takes the exponential of the difference, which overflows."""
    return right + functional.softplus(left - right)


@composite(aten.logaddexp2.default)
def logaddexp2(left: Tensor, right: Tensor) -> Tensor:
    return right + functional.softplus(left - right, beta=math.log(2))


@composite_rule(aten.logcumsumexp.default)
def logcumsumexp(x: Tensor, dim: int) -> Tensor:
    """Joins neighbours, scans those and fills in the rest, so no one shift has to suit them all."""
    if not x.ndim or x.shape[dim] < 2:
        return x.clone()
    x = x.movedim(dim, 0)
    pairs = len(x) // 2
    odd = logcumsumexp(logaddexp(x[: 2 * pairs : 2], x[1::2]), 0)
    even = torch.cat([x[:1], logaddexp(odd[: len(x) - pairs - 1], x[2::2])])
    interleaved = torch.stack([even[:pairs], odd], 1).flatten(0, 1)
    return torch.cat([interleaved, even[pairs:]]).movedim(0, dim).contiguous()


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
    weighted = tails.times_gradient(grad, output) or multiply(grad, output)
    total = _total_along(weighted, dim)
    return subtract(weighted, tails.times_gradient(total, output) or multiply(output, total))


@rule(aten._log_softmax_backward_data.default)
def log_softmax_backward(grad: Input, output: Input, dim: int, dtype: object) -> Value:
    probabilities: Input
    if isinstance(output, Tensor):
        probabilities = output.double().exp()
    elif work := output.note("softmax"):
        probabilities = work.probabilities()
    else:
        probabilities = bounded_function(elementary.exp_of_negative(output, real_format(output)), 1)
    grad = secret(grad)
    return subtract(grad, multiply(probabilities, _total_along(grad, dim)))


def _exps_to_add_up(x: Value, classes: int) -> Value:
    """A table's last digit is off the same way for equal arguments, so many such errors add up.

    Squaring the exponential of half of x shrinks the error of a small result with that result.
    """
    if classes <= max(_FEW_CLASSES, _FEW_CLASSES << 22 >> x.scale):
        return bounded_function(elementary.exp_of_negative(x), math.exp(_NEAR))
    root = elementary.exp_of_negative(x.read_as(x.format._replace(scale=x.scale + 1)))
    root = bounded_function(root, math.exp(_NEAR / 2))
    return elementary.product_in(WORKING, root, root)


def _total_along(x: Value, dim: int) -> Value:
    return primitives.total(x, positive_dims(dim, x.ndim), keepdim=True)
