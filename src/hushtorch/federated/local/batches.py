"""Which samples each client takes at each of its steps, and which clients share a pass."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[np.int64]
_FREE_PADDING = 32  # Rows that cost less than another pass would.


class Plan(NamedTuple):
    """One client's batches."""

    samples: Numbers
    """[steps, width]. A short batch is padded with its own first sample."""
    sizes: Numbers


@dataclass(frozen=True)
class Batching:
    epochs: int
    batch_size: int | None
    minibatch: float | None
    smallest: int
    """If 2, a last batch of one sample joins the one before it."""

    def sizes(self, count: int) -> list[int]:
        """Of the batches in one epoch."""
        if self.minibatch is not None:
            return [max(self.smallest, int(self.minibatch * count))]
        size = min(self.batch_size or count, count)
        whole, rest = divmod(count, size)
        if rest < self.smallest:
            return [size] * (whole - 1) + [size + rest]
        return [size] * whole + [rest]

    def steps(self, count: int, work: float | None) -> int:
        """A straggler's `work` is from 0 to 1: it stops after an earlier epoch, or mid-epoch."""
        per_epoch = len(self.sizes(count))
        if work is None:
            return self.epochs * per_epoch
        if self.epochs > 1:
            return (1 + int(work * (self.epochs - 1))) * per_epoch
        return 1 + int(work * (per_epoch - 1))

    def plan(
        self, count: int, steps: int, generator: np.random.Generator | None, keep: float = 1
    ) -> Plan:
        """Shuffles anew for each epoch, unless there is no generator."""
        sizes = np.array(self.sizes(count))
        taken = np.arange(steps)
        if generator and keep < 1:
            taken = generator.geometric(keep, steps).cumsum() - 1
        epochs, batches = np.divmod(taken, len(sizes))
        if keep < 1:
            epochs = np.unique(epochs, return_inverse=True)[1]
        orders = np.tile(np.arange(count), (epochs[-1] + 1, 1))
        if generator:
            generator.permuted(orders, axis=1, out=orders)
        within, sizes_taken = np.arange(sizes.max()), sizes[batches]
        places = batches[:, None] * sizes[0] + within * (within < sizes_taken[:, None])
        return Plan(orders[epochs[:, None], places], sizes_taken)


class Schedule:
    """Several clients' plans side by side, over their samples laid end to end."""

    def __init__(self, plans: Sequence[Plan], counts: Sequence[int], can_pad: bool) -> None:
        self.steps = max(len(plan.sizes) for plan in plans)
        width = max(plan.samples.shape[1] for plan in plans)
        samples = np.empty((self.steps, len(plans), width), np.int64)
        self.sizes = np.zeros((self.steps, len(plans)), np.int64)
        """0 where a client has finished."""
        offsets = itertools.accumulate(counts, initial=0)
        for client, (plan, offset) in enumerate(zip(plans, offsets, strict=False)):
            steps, own_width = plan.samples.shape
            samples[:steps, client, :own_width] = plan.samples + offset
            samples[:steps, client, own_width:] = plan.samples[:, :1] + offset
            self.sizes[:steps, client] = plan.sizes
        self.samples, self._can_pad = torch.from_numpy(samples), can_pad

    def passes(self, step: int) -> Iterator[tuple[slice, list[int]]]:
        """Neighbours whose batches can go through the model together, and their sizes."""
        sizes, start, low, high = self.sizes[step].tolist(), 0, math.inf, 0
        for client, size in enumerate([*sizes, 0]):
            low, high = min(low, size), max(high, size)
            is_near = self._can_pad and low and high <= max(2 * low, low + _FREE_PADDING)
            if low != high and not is_near:
                if sizes[start]:
                    yield slice(start, client), sizes[start:client]
                start, low, high = client, size, size
