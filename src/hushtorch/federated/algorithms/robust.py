"""Aggregation rules that a minority of corrupted clients cannot move far."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hushtorch.federated.algorithms.base import Algorithm
from hushtorch.ranges import require_between, require_count

_SMOOTHING = 1e-5
_BLOCK_NUMBERS = 2**19
"""About how many numbers are worked on at once, so that no rule copies all the reports."""
_FEW_CLIENTS = 128
"""Up to here, subtracting each pair of reports is faster than finding the medians."""


@dataclass
class RFA(Algorithm):
    """The weighted geometric median (Pillutla et al., 2022), by Weiszfeld's iteration.

    Args:
        iterations: How many to run. They start from zero, as an attacker controls the mean.
    """

    iterations: int = 20

    def __post_init__(self) -> None:
        require_count("iterations", self.iterations)

    def aggregate(self, reports: Tensor, shares: Tensor) -> Tensor:
        median = torch.zeros_like(reports[0])
        for _ in range(self.iterations):
            pulls = shares / _distances(reports, median[None])[:, 0].clamp(min=_SMOOTHING)
            median = pulls @ reports / pulls.sum()
        return median


@dataclass
class Median(Algorithm):
    """The unweighted median of each coordinate (Yin et al., 2018)."""

    def aggregate(self, reports: Tensor, shares: Tensor) -> Tensor:
        return _mean_without_ends(reports, (len(reports) - 1) // 2)


@dataclass
class TrimmedMean(Algorithm):
    """The unweighted mean of each coordinate, without its extreme values (Yin et al., 2018).

    Args:
        fraction: The fraction of the values that is dropped at each end.
    """

    fraction: float = 0.2

    def __post_init__(self) -> None:
        require_between("fraction", self.fraction, 0, 0.499)

    def aggregate(self, reports: Tensor, shares: Tensor) -> Tensor:
        return _mean_without_ends(reports, int(self.fraction * len(reports) + 1e-9))


@dataclass
class Krum(Algorithm):
    """The update that is closest to its n - f - 2 nearest neighbours (Blanchard et al., 2017).

    Args:
        f: How many corrupted clients it withstands. A round needs 2f + 3 clients.
        m: Takes the mean of the best m updates.
    """

    f: int = 2
    m: int = 1

    def __post_init__(self) -> None:
        require_count("f", self.f, least=0)
        require_count("m", self.m)

    @property
    def fewest_clients(self) -> int:
        return max(2 * self.f + 3, self.m)

    def aggregate(self, reports: Tensor, shares: Tensor) -> Tensor:
        estimate = _scores_by_pairs if len(reports) <= _FEW_CLIENTS else _scores_by_products
        scores = estimate(reports, self.f)
        # Rounding could decide between the scores near the cut, so those are computed directly.
        cut = scores.kthvalue(self.m).values
        is_close = (scores - cut).abs() <= 4 * _relative_error(reports) * cut
        is_close &= scores.isfinite()
        if is_close.sum() > 1:
            while is_close.any():
                row = reports[is_close.nonzero()[0, 0]]
                squares = _squared_distances(reports, row)
                is_copy = squares == 0  # Duplicates share one score, so the first of them wins.
                scores[is_copy] = squares.sort().values[: len(reports) - self.f - 1].sum()
                is_close &= ~is_copy
        return reports[scores.argsort(stable=True)[: self.m]].mean(0)


def _scores_by_pairs(reports: Tensor, f: int) -> Tensor:
    """Krum's scores in float64, from the difference of each pair of reports."""
    count = len(reports)
    squares = reports.new_zeros(count, count, dtype=torch.float64)
    first, second = torch.triu_indices(count, count, 1, device=reports.device)
    for block in reports.split(_block_size(reports), 1):
        squares[first, second] += torch.pdist(block.double()).square()
    return _sum_of_nearest(squares + squares.T, f)


def _scores_by_products(reports: Tensor, f: int) -> Tensor:
    """Krum's scores in float64, from |x - y|² = |x|² + |y|² - 2xy, a block of rows at a time.

    That formula cancels far from the origin, so the origin moves to each coordinate's median,
    which a minority cannot control as it can the mean.
    """
    step = _block_size(reports)
    blocks = reports.split(step, 1)
    medians = _by_columns(lambda block: block.nanmedian(0).values, reports).split(step)
    scores = reports.new_empty(len(reports), dtype=torch.float64)
    norms = torch.zeros_like(scores)
    for start in range(0, len(reports), step):
        rows = slice(start, start + step)
        squares = scores.new_zeros(len(scores[rows]), len(reports))
        for block, median in zip(blocks, medians, strict=True):
            centred = block.to(torch.float64, copy=True).sub_(median.double())
            squares.addmm_(centred[rows], centred.T, alpha=-2)
            if start == 0:
                norms += centred.square_().sum(1)
        scores[rows] = _sum_of_nearest(squares.add_(norms).add_(norms[rows, None]), f)
    return scores


def _sum_of_nearest(squares: Tensor, f: int) -> Tensor:
    """Sums each row of squared distances without its f + 1 largest. It overwrites them."""
    # A report that is not finite, or that overflows, is infinitely far from all the others.
    squares.nan_to_num_(math.inf, math.inf, math.inf)
    return squares.scatter_(1, squares.topk(f + 1, sorted=False).indices, 0).sum(1)


def _relative_error(reports: Tensor) -> float:
    """A bound on the relative error of an estimated score.

    A squared distance errs by at most about `numbers` * eps * (|x|² + |y|²). A report and its
    neighbours are a majority, so the median lies among them, and |x|² is at most x's score.
    """
    clients, numbers = reports.shape
    return (3 * clients + 2) * (numbers + 8) * torch.finfo(torch.float64).eps


def _squared_distances(reports: Tensor, row: Tensor) -> Tensor:
    """In float64, from the differences themselves, which do not cancel."""
    step, squares = _block_size(reports), reports.new_zeros(len(reports), dtype=torch.float64)
    for block, part in zip(reports.split(step, 1), row.split(step), strict=True):
        squares += block.to(torch.float64, copy=True).sub_(part.double()).square_().sum(1)
    return squares


def _block_size(reports: Tensor) -> int:
    """How many rows or columns a block has. A matrix product is slow on fewer than 128."""
    return max(128, _BLOCK_NUMBERS // len(reports))


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    # By default cdist uses a matrix product, which loses precision for near neighbours.
    return torch.cdist(rows, others, compute_mode="donot_use_mm_for_euclid_dist")


def _mean_without_ends(reports: Tensor, count: int) -> Tensor:
    # A sort also makes int64 indices, so sorting all the columns at once would triple the memory.
    kept = slice(count, len(reports) - count)
    return _by_columns(lambda block: block.sort(0).values[kept].mean(0), reports)


def _by_columns(reduce: Callable[[Tensor], Tensor], reports: Tensor) -> Tensor:
    """Reduces the reports to one row, a block of columns at a time."""
    # A list of the blocks' results would fragment the heap, and freed blocks would go unused.
    step, row = _block_size(reports), reports.new_empty(reports.shape[1])
    for start in range(0, len(row), step):
        row[start : start + step] = reduce(reports[:, start : start + step])
    return row
