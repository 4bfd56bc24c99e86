"""The summaries under differential privacy: which sums each needs, and what it makes of them.

All that follows the reveal is post-processing in the script, which costs no privacy.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from hushtorch.tables import scores, summaries
from hushtorch.tables.group_statistics import Groups, Statistic
from hushtorch.tables.noisy_sums import (
    ROUNDED_UNIT,
    UNIT,
    BoundedSums,
    Span,
    moments,
    reveal_with_noise,
    scaled,
    span_of,
    squares,
)
from hushtorch.tables.rows import Rows, side_by_side
from hushtorch.tables.suppression import warn_of_hidden
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import subtract
from hushtorch.tensors.values.value import EXACT, Value

_FEWEST_BINS, _MOST_BINS = 6, 64


@dataclass
class NoisySummaries:
    rows: Rows
    noise_multiplier: float
    min_rows: int
    _deviation: float = 0.0
    _hides: bool = False

    def crosstab(self, index: str, columns: str) -> Any:
        (counts,) = self._reveal(
            [BoundedSums(summaries.pair_counts(self.rows, index, columns), 1, 1)]
        )
        levels = [pd.Index(self.rows.levels(name), name=name) for name in (index, columns)]
        return self._finished(pd.DataFrame(self._counts(counts), *levels))

    def histogram(self, name: str, edges: Sequence[float]) -> Any:
        (counts,) = self._reveal([self._binned(name, edges)])
        cells = self.rows.stored(name)
        return self._finished(summaries.histogram_frame(cells, edges, self._counts(counts)))

    def groupby(self, groups: Groups, statistic: Statistic, names: list[str]) -> Any:
        """A row is in one group, so the number of groups adds no noise."""
        masks, places = self._masks(names or [None])
        members = groups.members()
        sums = [BoundedSums(scores.dots(members, masks), 1, masks.shape[1])]
        if statistic in ("size", "count"):
            counts = self._reveal(sums)[0][:, places]
            return self._finished(groups.frame(statistic, names, [*map(self._counts, counts.T)]))
        x, x2 = self._powers(names, statistic == "std")
        sums += [BoundedSums(scores.dots(members, x), UNIT, len(names))]
        sums += [BoundedSums(scores.dots(members, x2), ROUNDED_UNIT, len(names))] if x2 else []
        counts, totals, *rest = self._reveal(sums)
        counts, (middle, radius) = counts[:, places], self._spans(names)
        mean, variance = moments(counts, totals, rest[0] if rest else totals)
        found = {
            "sum": middle * counts + radius * totals,
            "mean": middle + radius * mean,
            "std": radius * _sample_deviation(variance, counts),
        }
        values = self._unless_few(found[statistic], counts)
        return self._finished(groups.frame(statistic, names, [*values.T]), names)

    def describe(self, wanted: summaries.Description) -> Any:
        rows, names, at = self.rows, wanted.measured, [*wanted.quantiles.values()]
        hits = [rows.cells(name).one_hot(rows.levels(name)) for name in wanted.counted]
        sums = [BoundedSums(primitives.total(each, [0]), 1, 1) for each in hits]
        if names:
            (masks, places), (x, x2) = self._masks(names), self._powers(names, True)
            assert x2
            sums.append(BoundedSums(scores.count(masks), 1, masks.shape[1]))
            sums += [BoundedSums(scores.count(x), UNIT, len(names))]
            sums += [BoundedSums(scores.count(x2), ROUNDED_UNIT, len(names))]
            reach = sum(each.reach for each in sums) + len(names)
            edges = [self._edges(name, reach) for name in names] if at else []
            sums += [*map(self._binned, names, edges)]
        revealed, columns = self._reveal(sums), {}
        for name, counts in zip(wanted.counted, revealed, strict=False):
            total = self._total(name, counts.sum())
            count, freq = self._counts(np.array([total, min(counts.max(), total)])).tolist()
            top = rows.levels(name)[counts.argmax()] if freq > 0 else np.nan
            columns[name] = {"count": count, "top": top, "freq": freq}
        for place, name in enumerate(names):
            counts, totals, square_totals, *histograms = revealed[len(hits) :]
            count, span = self._total(name, counts[0, places[place]]), span_of(rows, name)
            mean, variance = moments(count, totals[0, place], square_totals[0, place])
            deviation = _sample_deviation(variance, count)
            found = _quantiles(histograms[place], edges[place], count, at) if at else []
            found = np.round(found) + 0.0 if rows.kind(name) == "integer" else found
            values = [span.middle + span.radius * mean, span.radius * deviation, np.nan]
            values += [*np.clip(found, *span), np.nan]
            # The extremes are never given, so they count as resting on enough rows.
            shares = np.array([1, 1, np.inf, *(min(each, 1 - each) for each in at), np.inf])
            values = self._unless_few(np.array(values), max(count, 0.1) * shares)
            columns[name] = wanted.measures(values, rows.kind(name) == "date")
            columns[name]["count"] = float(self._counts(np.array([count]))[0])
        return self._finished(wanted.frame(columns), names)

    def corr(self, names: list[str]) -> Any:
        """Each pair's is over the rows that have both, as in pandas."""
        (masks, places), (x, x2) = self._masks(names), self._powers(names, True)
        assert x2
        width, kinds = len(names), masks.shape[1]
        first, second = torch.triu_indices(width, width, 1)
        with checks.proven():
            products = primitives.take(scores.dots(x, x), first * width + second)
            products = primitives.truncate(products, 1 / UNIT, EXACT)
        sums = [
            BoundedSums(scores.dots(masks, masks), 1, kinds**2),
            BoundedSums(scores.dots(masks, x), UNIT, kinds * width),
            BoundedSums(scores.dots(masks, x2), ROUNDED_UNIT, kinds * width),
            BoundedSums(products, ROUNDED_UNIT, len(first)),
        ]
        counts, totals, square_totals, upper = self._reveal(sums)
        counts = ((counts + counts.T) / 2)[places][:, places]
        mean, variance = moments(counts, totals[places], square_totals[places])
        crossed = np.zeros((width, width))
        crossed[first.numpy(), second.numpy()] = upper
        covariance = (crossed + crossed.T) / np.maximum(counts, 1) - mean * mean.T
        found = np.clip(covariance / np.sqrt(variance * variance.T), -1, 1)
        np.fill_diagonal(found, 1)
        return self._finished(pd.DataFrame(self._unless_few(found, counts), names, names), names)

    def _masks(self, names: Sequence[str | None]) -> tuple[Value, list[int]]:
        """The distinct masks of the rows that have these columns, and each column's place."""
        rows = self.rows
        keys = [name if name and rows.stored(name).is_present else None for name in names]
        distinct = [*dict.fromkeys(keys)]
        masks = [rows.bits(rows.kept if key is None else rows.having(key)) for key in distinct]
        return logic.as_bit(side_by_side(masks)), [*map(distinct.index, keys)]

    def _powers(self, names: Sequence[str], has_squares: bool) -> tuple[Value, Value | None]:
        rows = self.rows
        x = side_by_side([scaled(rows, name) for name in names])
        if not has_squares:
            return x, None
        present = side_by_side([rows.bits(rows.having(name)) for name in names])
        return x, squares(x, logic.as_bit(present))

    def _spans(self, names: Sequence[str]) -> Any:
        spans = [span_of(self.rows, name) for name in names]
        return np.array([(each.middle, each.radius) for each in spans]).T

    def _edges(self, name: str, reach: int) -> list[float]:
        """For quantiles. More bins are finer, and add up more noise."""
        signal = self.rows.count / (self.noise_multiplier * math.sqrt(reach))
        bins = min(max(round(2 * math.sqrt(signal)), _FEWEST_BINS), _MOST_BINS)
        low, high = span_of(self.rows, name)
        if self.rows.kind(name) == "integer":
            low, high = math.ceil(low), math.floor(high) + 1
            edges = {low + (high - low) * step // bins - 0.5 for step in range(bins + 1)}
        else:
            edges = {low + (high - low) * step / bins for step in range(bins + 1)}
        return sorted(edges) * (1 if len(edges) > 1 else 2)

    def _binned(self, name: str, edges: Sequence[float]) -> BoundedSums:
        reached = summaries.counts_from(self.rows.cells(name), edges)
        return BoundedSums(subtract(reached[:-1], reached[1:]), 1, 1)

    def _total(self, name: str, noisy: float) -> float:
        """The number of rows is public, so a column with no gaps needs no estimate."""
        is_whole = not (self.rows.kept or self.rows.stored(name).is_present)
        return self.rows.count if is_whole else min(noisy, self.rows.count)

    def _reveal(self, sums: Sequence[BoundedSums]) -> list[Any]:
        revealed, self._deviation = reveal_with_noise(sums, self.noise_multiplier)
        return revealed

    def _counts(self, noisy: Any) -> Any:
        counts = np.clip(np.round(noisy), 0, self.rows.count).astype(np.int64)
        is_hidden = self.min_rows > 1 and (counts < self.min_rows).any()
        return self._unless_few(counts, counts) if is_hidden else counts

    def _unless_few(self, values: Any, counts: Any) -> Any:
        is_few = np.round(counts) < self.min_rows
        self._hides |= bool(is_few.any())
        return np.where(is_few, np.nan, values)

    def _finished(self, result: Any, names: Sequence[str] = ()) -> Any:
        if self._hides and self.min_rows > 1:
            warn_of_hidden("the results whose noisy counts are small", self.min_rows)
        result.attrs["count_noise"] = self._deviation
        if names:
            spans: list[Span] = [span_of(self.rows, name) for name in names]
            deviations = [self._deviation * each.radius for each in spans]
            result.attrs["sum_noise"] = dict(zip(names, deviations, strict=True))
        return result


def _sample_deviation(variance: Any, counts: Any) -> Any:
    return np.sqrt(variance * counts / np.where(counts >= 2, counts - 1, np.nan))


def _quantiles(counts: Any, edges: Sequence[float], total: float, at: Sequence[float]) -> Any:
    """From a noisy histogram, made to add up to the total and to have no negative bin."""
    total = max(total, 1)
    below = np.append(0, np.cumsum(counts + (total - counts.sum()) / len(counts))).clip(0, total)
    rising = np.maximum.accumulate(below) + np.minimum.accumulate(below[::-1])[::-1]
    return np.interp(at, rising / (2 * total), edges)
