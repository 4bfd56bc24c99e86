"""The negative log-likelihood of secret classes, which is the second half of cross-entropy."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.protocols.wide_multiply import MOST_BITS
from hushtorch.ring.bilinear import Elementwise
from hushtorch.ring.encoding import encode
from hushtorch.tensors.functions import division
from hushtorch.tensors.rules import reductions
from hushtorch.tensors.rules.losses import MEAN, NONE
from hushtorch.tensors.rules.table import aten, composite, rule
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
from hushtorch.tensors.values.launching import in_range
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Value, visible
from hushtorch.torch_internals import DispatchKey, kernel_for

Input = Value | Tensor
_FINEST = Format(MOST_BITS, MOST_BITS)
_ALL_IGNORED = "every target is ignored, so the mean loss is NaN"


class _Picks(NamedTuple):
    """How many targets are ignored is a secret too.

    So a mean's gradient divides by the public number of targets, and a ratio makes up the rest.
    """

    chosen: Value
    """One-hot along the classes. With class weights, each score's whole weight in the loss."""
    divisor: int
    """What to divide the weighted sum by."""
    total_weight: Value
    ratio: Value | None = None
    inverse: Value | None = None
    """For a mean with no class weights, `divisor` and 1 over the targets that are not ignored."""

    def weights(self) -> Value:
        return multiply(self.chosen, self.ratio) if self.ratio else self.chosen


@composite(aten.cross_entropy_loss.default, checks_arguments=False)
def cross_entropy(*args: Any) -> Any:
    """The labels are compared in the rounds that the softmax takes anyway."""
    with shared_rounds():
        return kernel_for(aten.cross_entropy_loss.default, DispatchKey.CompositeImplicitAutograd)(
            *args
        )


@rule(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
@shared_rounds()
def nll_loss(
    x: Input, target: Input, weight: Input | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    picks = _picks(x, target, weight, reduction, ignore_index)
    scores = multiply(x, picks.chosen)
    picks.total_weight.buffer.notes["picks"] = picks.weights(), picks.divisor
    if weight is None:
        scores = _only_term(scores, _class_dim(x))
    if picks.inverse:
        loss = _mean(scores, picks.inverse)
    elif reduction != NONE:
        loss = reductions.shrink(reductions.total(scores), picks.divisor)
    else:
        loss = scores if weight is None else reductions.total(scores, _class_dim(x))
    return negate(loss), picks.total_weight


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
        weights, count = noted
    else:
        picks = _picks(x, target, weight, reduction, ignore_index)
        weights, count = picks.weights(), picks.divisor
    if reduction == NONE and x.ndim > 1:
        grad = grad[:, None]
    return multiply(multiply(weights, grad), -1 / count)


def _class_dim(x: Input) -> int:
    return min(1, x.ndim - 1)


@checks.proven()
def _only_term(terms: Value, dim: int) -> Value:
    """The sum along a dimension in which all terms but one are zero, so it has their bound."""
    total = reductions.total(checks.taken_as_in_range(terms), dim)
    total.buffer.bound = terms.ring_bound
    return total


def _mean(scores: Value, inverse: Value) -> Value:
    """In one wide product, so that their sum needs no check of its own."""
    format = scores.format if scores.scale else real_format(scores)
    flat = primitives.reshape(scores, [math.prod(scores.shape)])
    bits = scores.scale + inverse.scale - format.scale
    mean = primitives.wide_dot(
        checks.taken_as_in_range(flat), inverse.expand(flat.shape), bits, format
    )
    checked = in_range(flat)  # In the same rounds.
    return checks.with_alarm_of(checks.bounded(mean, checked.bound * (1 + 2**-20) + 1), checked[0])


def _picks(
    x: Input, target: Input, weight: Input | None, reduction: int, ignore_index: int
) -> _Picks:
    dim = _class_dim(x)
    classes, count = x.shape[dim], math.prod(target.shape)
    _check_targets(target, classes, ignore_index, reduction)
    is_secret, target = isinstance(target, Value), secret(target)
    along_classes = (..., *[None] * (x.ndim - 1 - dim))
    labels = torch.arange(classes)
    # No legal value equals this label, so an ignored target picks nothing.
    labels[labels == ignore_index] = RING_LIMIT
    candidates = primitives.store(target.backend, labels, target.format, is_public=True)[
        along_classes
    ]
    column = target.view(lambda meta: meta.unsqueeze(dim) if x.ndim > 1 else meta.view(1))
    one_hot, misses = primitives.compare("equal", column, candidates), None
    with checks.proven():
        hits = checks.bounded(reductions.total(one_hot), count)
        if is_secret:
            ignored = reductions.total(logic.equal(target, ignore_index))
            misses = checks.bounded(weighted_sum((1, count), (-1, hits), (-1, ignored)), count)
    problem, format = _out_of_bounds(classes), real_format(x if isinstance(x, Value) else one_hot)
    if reduction == MEAN and weight is None:
        ratios, is_none = _ratios(hits, count, format)
        if misses:  # One alarm for both saves a round.
            ratios = checks.flag(ratios, add(misses, is_none), f"{problem}. Or {_ALL_IGNORED}")
        ratio = checks.bounded(primitives.compact(ratios[0]).read_as(format), count)
        return _Picks(one_hot, count, hits, ratio, ratios[1].read_as(_FINEST))
    if misses:
        one_hot = checks.flag(one_hot, misses, problem)
    if weight is None:
        return _Picks(one_hot, 1, hits)
    weights = multiply(one_hot, weight[along_classes])
    total_weight = reductions.total(weights)
    if reduction != MEAN:
        return _Picks(weights, 1, total_weight)
    ratio = rescale(division.divide(1, total_weight), format, count)
    return _Picks(multiply(weights, ratio), count, total_weight)


@checks.proven()
def _ratios(hits: Value, count: int, format: Format) -> tuple[Value, Value]:
    """The ring values of count / hits and of 1 / hits, and whether there are no hits.

    There are so few whole numbers up to `count` that a table is quickest.
    """
    totals = torch.arange(count + 1)
    is_total, inverses = lookup.matches(hits, totals), 1 / totals[1:].double()
    table = torch.stack([encode(count * inverses, format.scale), encode(inverses, _FINEST.scale)])
    picked = primitives.ring_product(Elementwise(), is_total[1:], encode_public(table, EXACT))
    return primitives.total(picked, [1]), is_total[0]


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
