"""The area under the ROC curve, on plain or shared scores, for the cost of a sort.

It is the chance that a row of a class scores higher than a row of another, with a tie counted as
half (the Mann-Whitney statistic). Each row's kind rides in the low bits of its score, so only
values are sorted, and no index is needed.
"""

import torch
from torch import Tensor

UNDEFINED = -1.0
"""Stands for NaN, which fixed point lacks."""
_UNITS, _TIE = 2**17, 4
"""Scores within 8 units, or 6e-5, are a tie: on shares, equal rows differ by their rounding."""


def auc(scores: Tensor, labels: Tensor, mask: Tensor | None = None) -> Tensor:
    """From a logit for each class. With more than two, it is the mean of each against the rest.

    Rows outside `mask` do not count, and nor does a class that has no rows, or all of them.
    """
    odds = _log_odds(scores)
    classes = torch.arange(scores.shape[1])[-odds.shape[1] :]
    kept = torch.ones(len(scores), 1, dtype=torch.int64) if mask is None else mask.long()[:, None]
    positives = (labels.reshape(-1, 1) == classes).long() * kept
    negatives = kept - positives

    # A tie is lost in one of the two orders and won in the other.
    keys, shift = (odds.double() * _UNITS).long(), _TIE * (positives - negatives)
    keys = torch.stack([keys - shift, keys + shift], 1)
    kinds = (4 * keys + (2 * positives + negatives)[:, None]).sort(0).values % 4
    is_positive = kinds >> 1
    wins = (is_positive * (kinds - 2 * is_positive).cumsum(0)).sum((0, 1))

    pairs = 2 * positives.sum(0) * negatives.sum(0)
    defined = (pairs > 0).sum()
    mean = (wins.double() / pairs.clamp(min=1)).sum() / defined.clamp(min=1)
    return torch.where(defined > 0, mean, UNDEFINED)


def _log_odds(scores: Tensor) -> Tensor:
    """They rank rows as the probabilities do, and keep their digits near 0 and 1."""
    if (classes := scores.shape[1]) == 2:
        return scores[:, 1:] - scores[:, :1]
    top, best = scores.max(1, keepdim=True)
    is_best = best == torch.arange(classes)
    rest = scores.masked_fill(is_best, -torch.inf).logsumexp(1, keepdim=True)
    # For any other class, the others' sum has the best in it, so it cannot cancel to nothing.
    shifted = (scores - top).exp()
    others = torch.where(is_best, 1.0, shifted.sum(1, keepdim=True) - shifted)
    return scores - torch.where(is_best, rest, top + others.log())
