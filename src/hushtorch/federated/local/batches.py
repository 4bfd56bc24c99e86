"""Which samples each client takes at each of its steps, and which clients share a pass."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from hushtorch.federated import rng

Numbers: TypeAlias = NDArray[np.int64]
_FREE_PADDING = 32  # Padding a batch by this many rows costs less than another pass.
_KEEPING, _SHUFFLING = range(2)


@dataclass(frozen=True)
class Batching:
    epochs: int
    batch_size: int | None
    minibatch: float | None
    smallest: int
    """The fewest samples that the model can train on. A shorter last batch joins the one before."""
    group: int = 1
    """Batches are made of fixed groups of at least this many samples. It is for a lone client."""

    def epoch(self, count: int) -> tuple[int, int, int]:
        """For `count` samples: the number of batches, their size in groups, and the last one's."""
        count, smallest = count // self.group, -(-self.smallest // self.group)
        if self.minibatch is not None:
            return 1, (size := max(smallest, int(self.minibatch * count))), size
        size = min(max(1, round(self.batch_size / self.group)), count) if self.batch_size else count
        whole, rest = divmod(count, size)
        return (whole, size, size + rest) if rest < smallest else (whole + 1, size, rest)

    def sampling_rate(self, count: int) -> float:
        """Each sample's chance to be in a batch, if the batches are Poisson samples."""
        if self.minibatch is None:
            return 1 / self.epoch(count)[0]
        return self.minibatch if self.group == 1 else self.epoch(count)[1] / (count // self.group)

    def steps(self, count: int, work: float | None) -> int:
        """A straggler's `work` is from 0 to 1: it stops after an earlier epoch, or mid-epoch."""
        per_epoch = self.epoch(count)[0]
        if work is None:
            return self.epochs * per_epoch
        if self.epochs > 1:
            return (1 + int(work * (self.epochs - 1))) * per_epoch
        return 1 + int(work * (per_epoch - 1))


class Schedule:
    """The batches of a cohort's steps, as indices into its clients' concatenated samples."""

    def __init__(
        self,
        batching: Batching,
        counts: Sequence[int],
        steps: Sequence[int],
        seeds: NDArray[np.uint64],
        keep: float = 1,
    ) -> None:
        """A client shuffles anew for each epoch, and uses a batch with the probability `keep`."""
        self.steps = max(steps)
        self.offsets = np.cumsum(counts) - counts
        """Where each client's samples start."""
        step, client = np.nonzero(np.arange(self.steps)[:, None] < steps)
        taken = step
        if keep < 1:
            draws = rng.uniform(seeds, _KEEPING, np.arange(self.steps)[:, None])
            waits = 1 + (np.log1p(-draws) / math.log1p(-keep)).astype(np.int64)
            taken = waits.cumsum(0)[step, client] - 1
        epochs = {count: batching.epoch(count) for count in {*counts}}
        per_epoch, size, last_size = np.array([epochs[count] for count in counts]).T[:, client]
        epoch, batch = np.divmod(taken, per_epoch)
        sizes = size + (last_size - size) * (batch == per_epoch - 1)
        orders, starts = _shuffled(np.array(counts) // batching.group, seeds, client, epoch)

        self.sizes = np.zeros((self.steps, len(counts)), np.int64)
        """[steps, clients]. 0 where a client has finished."""
        self.sizes[step, client] = sizes
        within = np.arange(sizes.max())
        samples = np.zeros((*self.sizes.shape, len(within)), np.int64)
        indices = (starts + batch * size)[:, None] + within * (within < sizes[:, None])
        samples[step, client] = orders[indices]
        if batching.group > 1:
            (count,) = counts
            self.sizes, samples = _members(self.sizes, samples, count // batching.group, count)
        self.samples = torch.from_numpy(samples)
        """[steps, clients, width]. A short batch is padded with its own first sample."""

    def passes(self, step: int, can_pad: bool, most: int) -> Iterator[tuple[slice, list[int]]]:
        """Groups neighbouring clients whose batches can go through the model together.

        Yields each group with its batch sizes. A group has at most `most` samples, unless one
        client's batch is larger.
        """
        sizes = self.sizes[step].tolist()
        if sizes.count(sizes[0]) == len(sizes) and sum(sizes) <= most:
            yield slice(0, len(sizes)), sizes
            return
        start, low, high = 0, sizes[0], sizes[0]
        for client, size in enumerate([*sizes, 0]):
            low, high = min(low, size), max(high, size)
            is_near = can_pad and low and high <= max(2 * low, low + _FREE_PADDING)
            is_full = client > start and (client + 1 - start) * high > most
            if is_full or (low != high and not is_near):
                if sizes[start]:
                    yield slice(start, client), sizes[start:client]
                start, low, high = client, size, size


def _members(sizes: Numbers, chosen: Numbers, groups: int, count: int) -> tuple[Numbers, Numbers]:
    """From batches of groups to batches of samples. Sample i is in the group i % groups."""
    members = chosen[..., None] + np.arange(0, count, groups)
    is_real = (members < count) & (np.arange(chosen.shape[-1]) < sizes[..., None])[..., None]
    members, is_real = members.reshape(*sizes.shape, -1), is_real.reshape(*sizes.shape, -1)
    members = np.where(is_real, members, members[..., :1])
    return is_real.sum(-1), np.take_along_axis(members, (~is_real).argsort(kind="stable"), -1)


def _shuffled(
    counts: Numbers, seeds: NDArray[np.uint64], client: Numbers, epoch: Numbers
) -> tuple[Numbers, Numbers]:
    """A permutation for each client and epoch, concatenated, and where each step's one begins."""
    distinct, of_step = np.unique(epoch * len(counts) + client, return_inverse=True)
    epochs, clients_of = np.divmod(distinct, len(counts))
    lengths = counts[clients_of]
    starts, order = lengths.cumsum() - lengths, np.repeat(np.arange(len(clients_of)), lengths)
    sample = np.arange(len(order)) - starts[order]
    keys = rng.mixed(rng.mixed(seeds[clients_of], _SHUFFLING, epochs)[order], sample)
    # The top bits keep each order's samples together, and the others sort them at random.
    ranks = np.argsort(order.astype(np.uint64) << 40 | keys >> 24)
    return sample[ranks] + (counts.cumsum() - counts)[clients_of][order], starts[of_step]
