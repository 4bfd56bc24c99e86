"""Gradient-boosted trees on shares: how far diabetes progresses in a year, from raw measurements.

The trees stay secret, and so does which rows go down which branch. Only the score is revealed.
"""

import torch
from sklearn.datasets import load_diabetes

import hushtorch as sy

BINS, DEPTH, RATE = 16, 2, 0.3


def to_bins(x, training):
    """[features, rows]: between which of the training rows' quantiles each value lies."""
    edges = training.quantile(torch.arange(1, BINS, dtype=x.dtype) / BINS, dim=0)
    return torch.searchsorted(edges.T.contiguous(), x.T.contiguous())


def descend(bins, node, split):
    """Each row's node on the next level. A split is its feature * BINS + its last left bin."""
    feature, last_left = (split // BINS)[node], (split % BINS)[node]
    return 2 * node + (bins.gather(0, feature[None])[0] > last_left)


def grow(bins, residuals):
    """A tree's splits, level by level, and the values of its leaves."""
    node, splits = torch.zeros_like(bins[0]), []
    terms = torch.stack([residuals, torch.ones_like(residuals)], 1)
    for level in range(DEPTH):
        empty = terms.new_zeros(2**level * BINS, 2)
        histograms = torch.stack([empty.index_add(0, node * BINS + each, terms) for each in bins])
        left = histograms.view(len(bins), -1, BINS, 2).transpose(0, 1).cumsum(2)
        sums, counts = torch.stack([left, left[:, :, -1:] - left]).unbind(-1)
        gains = (sums * sums / counts.clamp(min=1)).sum(0)
        splits.append(gains.flatten(1).argmax(1))
        node = descend(bins, node, splits[-1])
    sums, counts = terms.new_zeros(2**DEPTH, 2).index_add(0, node, terms).unbind(1)
    return splits, RATE * sums / counts.clamp(min=1)


def apply(tree, bins):
    (splits, leaves), node = tree, torch.zeros_like(bins[0])
    for split in splits:
        node = descend(bins, node, split)
    return leaves[node]


def boost(x, y, trees=10):
    """Fits the first rows of x, which have targets, and predicts all of them."""
    bins, predictions = to_bins(x, x[: len(y)]), y.mean().expand(len(x))
    for _tree in range(trees):
        tree = grow(bins[:, : len(y)], y - predictions[: len(y)])
        predictions = predictions + apply(tree, bins)
    return predictions


if __name__ == "__main__":
    with sy.local_cluster("alice", "bob", "dealer") as (alice, bob, dealer):
        x, y = (
            sy.share(torch.tensor(each), alice, bob, crypto_provider=dealer)
            for each in load_diabetes(return_X_y=True, scaled=False)
        )
        errors = boost(x, y[:342])[342:] - y[342:]
        explained = 1 - errors.square().mean() / y[342:].var(correction=0)
        print(f"Variance explained on held-out rows: {explained.decrypt():.1%}")
