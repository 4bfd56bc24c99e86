"""The synthetic(alpha, beta) of Li et al., "Federated Optimization in Heterogeneous Networks"."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from hushtorch.errors import UsageError
from hushtorch.federated.client_data import Pair, Rows
from hushtorch.federated.clients.clients import Clients
from hushtorch.federated.clients.samples import SampleSet
from hushtorch.federated.history import ClientId
from hushtorch.federated.rng import generator_for
from hushtorch.ranges import require_count, require_fraction


def synthetic(
    alpha: float = 1.0,
    beta: float = 1.0,
    clients: int = 30,
    seed: int = 0,
    *,
    samples: int | None = None,
    features: int = 60,
    classes: int = 10,
    test_fraction: float = 0.1,
    iid: bool = False,
) -> Clients:
    """Generates clients that each label their inputs by a linear rule of their own.

    Args:
        alpha: The standard deviation, over the clients, of the rule's mean.
        beta: The standard deviation, over the clients, of the inputs' mean.
        clients: How many clients to make. Their ids are 0, 1, and so on.
        seed: Fixes the samples.
        samples: How many each client has. By default a log-normal number.
        features: The length of an input.
        classes: The number of classes.
        test_fraction: The fraction of each client's samples that is for testing.
        iid: Gives all the clients one rule and one distribution.

    Returns:
        The clients. Their samples are generated anew whenever they are loaded.

    Raises:
        UsageError: If a number is out of range.
    """
    for name, spread in {"alpha": alpha, "beta": beta}.items():
        if not 0 <= spread < math.inf:
            raise UsageError(f"{name} must be 0 or more, not {spread!r}")
    for name, count in {"clients": clients, "features": features, "classes": classes}.items():
        require_count(name, count)
    if samples is None:
        totals = generator_for(seed, "sizes").lognormal(4, 2, clients).astype(np.int64) + 50
    else:
        require_count("samples", samples, least=2 if test_fraction else 1)
        totals = np.full(clients, samples)
    kept = totals
    if test_fraction:
        require_fraction("test_fraction", test_fraction)
        kept = np.clip(np.floor(totals * (1 - test_fraction) + 1e-9).astype(int), 1, totals - 1)
    source = _SyntheticData(alpha, beta, features, classes, seed, iid)

    def part(name: str, counts: list[int]) -> SampleSet:
        sizes: dict[ClientId, int] = dict(enumerate(counts))
        return SampleSet(sizes, partial(source.draw, name, sizes))

    test = part("test", (totals - kept).tolist()) if test_fraction else None
    return Clients(part("train", kept.tolist()), test, classes=classes, dataset="synthetic")


@dataclass(frozen=True)
class _SyntheticData:
    alpha: float
    beta: float
    features: int
    classes: int
    seed: int
    iid: bool

    def draw(self, part: str, sizes: dict[ClientId, int], client: ClientId, rows: Rows) -> Pair:
        random = generator_for(self.seed, "rule", 0 if self.iid else client)
        rule_mean, input_mean = random.normal(0, [self.alpha, self.beta])
        rule = random.normal(rule_mean, 1, (self.features + 1, self.classes)).astype(np.float32)
        x = generator_for(self.seed, part, client).standard_normal(
            (sizes[client], self.features), dtype=np.float32
        )
        x *= np.arange(1, self.features + 1, dtype=np.float32) ** -0.6  # Variances of j^-1.2.
        if not self.iid:
            x += random.normal(input_mean, 1, self.features).astype(np.float32)
        inputs, weights = torch.from_numpy(x), torch.from_numpy(rule)
        labels = torch.addmm(weights[-1], inputs, weights[:-1]).argmax(1)
        return inputs[rows], labels[rows]
