"""Losses whose formulas in torch read values, overflow, or have no gradient in ordinary ops."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.errors import RangeError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.rules.table import aten, composite
from hushtorch.tensors.values.value import visible

NONE, MEAN = range(2)  # torch's reductions


@composite(aten.soft_margin_loss.default)
def soft_margin(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    return _reduce(functional.softplus(-x * target), reduction)


@composite(aten.poisson_nll_loss.default)
def poisson(
    x: Tensor, target: Tensor, is_log: bool, full: bool, epsilon: float, reduction: int
) -> Tensor:
    losses = x.exp() - target * x if is_log else x - target * (x + epsilon).log()
    if full:
        count = target.clamp(min=1)
        stirling = (count + 0.5) * count.log() - count + 0.5 * math.log(math.tau)
        losses = losses + stirling * (target > 1)
    return _reduce(losses, reduction)


@composite(aten.cosine_embedding_loss.default)
def cosine_embedding(
    left: Tensor, right: Tensor, target: Tensor, margin: float = 0, reduction: int = MEAN
) -> Tensor:
    """Torch multiplies the squared norms, which overflows, and which is zero for a zero row."""
    cosine = functional.cosine_similarity(left * 1.0, right, dim=target.ndim)
    losses = (1 - cosine) * (target == 1) + (cosine - margin).clamp(min=0) * (target == -1)
    return _reduce(losses, reduction)


@composite(aten.multi_margin_loss.default)
def multi_margin(
    x: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1,
    weight: Any = None,
    reduction: int = MEAN,
) -> Tensor:
    scores = torch.atleast_2d(x)
    classes, column = scores.shape[1], target.reshape(-1, 1)
    _require_within(target, 0, classes - 1, f"class indices run from 0 to {classes - 1}")
    margins = (margin - scores.gather(1, column) + scores).relu() ** p
    losses = (margins * (column != torch.arange(classes))).sum(1) / classes
    losses = losses if weight is None else losses * weight[column[:, 0]]
    return _reduce(losses.view(target.shape), reduction)


@composite(aten.multilabel_margin_loss.default)
def multilabel_margin(x: Tensor, target: Tensor, reduction: int = MEAN) -> Tensor:
    scores, target = torch.atleast_2d(x), torch.atleast_2d(target)
    classes = scores.shape[1]
    _require_within(target, -1, classes - 1, f"targets run from 0 to {classes - 1}, or are -1")
    is_listed = (target < 0).cumsum(1) == 0
    hits = functional.one_hot(target + 1, classes + 1)[..., 1:]  # This checks secret targets.
    counts = (hits * is_listed[..., None]).sum(1)
    margins = (1 - scores[:, :, None] + scores[:, None, :]).relu()
    losses = (margins * (counts[:, :, None] * (counts == 0)[:, None, :])).sum((1, 2)) / classes
    return _reduce(losses.view(x.shape[:-1]), reduction)


@composite(aten.ctc_loss.IntList, aten.ctc_loss.Tensor)
def ctc(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    """The forward recursion of Graves et al. (2006). The lengths may be secret too."""
    batch = log_probs.shape[1:-1]
    log_probs = log_probs.reshape(len(log_probs), -1, log_probs.shape[-1])
    frames, lengths = (
        torch.as_tensor(each).reshape(-1, 1) for each in (input_lengths, target_lengths)
    )
    labels = _padded_targets(targets.long(), lengths, is_joined=targets.ndim == len(batch) == 1)
    states = functional.pad(labels[..., None] - blank, (1, 0)).flatten(1)
    states = functional.pad(states, (0, 1)) + blank
    cannot_skip = states == functional.pad(states, (2, 0), value=blank)[:, :-2]
    emissions = log_probs.permute(1, 2, 0).gather(
        1, states[..., None].expand(-1, -1, len(log_probs))
    )
    impossible = -(2.0**16)  # Unlike a mask's stand-in for -inf, this can be added at every frame.
    paths = emissions[..., 0].masked_fill(torch.arange(states.shape[1]) > 1, impossible)
    for frame in range(1, len(log_probs)):
        earlier = functional.pad(paths, (2, 0), value=impossible)
        ways = torch.stack(
            [paths, earlier[:, 1:-1], earlier[:, :-2].masked_fill(cannot_skip, impossible)]
        )
        paths = torch.where(frame < frames, ways.logsumexp(0) + emissions[..., frame], paths)
    ends = torch.cat([2 * lengths + 1, 2 * lengths], 1)
    losses = -functional.pad(paths, (1, 0), value=impossible).gather(1, ends).logsumexp(1)
    # Torch's gradient assumes that a log_softmax came before, and has this term more.
    mass = (log_probs.exp().sum(2).t() * (torch.arange(len(log_probs)) < frames)).sum(1)
    losses = losses + (mass - mass.detach())
    losses = losses * (losses < -impossible / 2) if zero_infinity else losses
    if reduction == MEAN:
        return (losses / lengths[:, 0].clamp(min=1)).mean()
    return _reduce(losses.view(batch), reduction)


def _padded_targets(targets: Tensor, lengths: Tensor, is_joined: bool) -> Tensor:
    """[batch, longest], with zeros past each one's end."""
    longest = int(lengths.max()) if type(lengths) is Tensor else targets.shape[-1]
    places = torch.arange(longest)
    is_inside = places < lengths
    if is_joined:
        return targets[(lengths.cumsum(0) - lengths + places) * is_inside] * is_inside
    rows: Tensor = torch.atleast_2d(targets)
    return rows[:, :longest] * is_inside


def _require_within(x: Tensor, lowest: float, highest: float, bounds: str) -> None:
    content = x._read() if isinstance(x, EncodedTensor) else x
    if (seen := visible(content)) is not None and ((seen < lowest) | (seen > highest)).any():
        raise RangeError(f"a value is out of bounds: {bounds}")


def _reduce(losses: Tensor, reduction: int) -> Tensor:
    if reduction == NONE:
        return losses
    return losses.mean() if reduction == MEAN else losses.sum()
