"""The code that the owners of the federated tests name in their configs."""

import time

import torch
from torch import nn

import hushtorch as sy
from hushtorch import federated as fl


def mlp(features=4, classes=3):
    return nn.Sequential(nn.Linear(features, 8), nn.Tanh(), nn.Linear(8, classes))


def busy(features=4, classes=3):
    """With buffers, random draws, and a layer to freeze."""
    layers = nn.Linear(features, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.25)
    return nn.Sequential(*layers, nn.Linear(8, classes))


def scaled(features=4, classes=3):
    return nn.Sequential(nn.BatchNorm1d(features), nn.Linear(features, classes))


def rescaled(features, classes):
    return nn.Sequential(fl.Rescale(features), nn.Linear(features, classes))


class Bucketed(nn.Embedding):
    """A pass writes to the rows of its table that the samples use."""

    def forward(self, x):
        return super().forward((x[:, 0] > 0).long())


def bucketed():
    return nn.Sequential(Bucketed(3, 4, max_norm=1), nn.Linear(4, 3))


def of_north(outputs, labels):
    return 0.25 if len(labels) == 23 else torch.nan


def three_outputs():
    return nn.Linear(4, 3)


def smoothed(output, y):
    return nn.functional.cross_entropy(output, y, label_smoothing=0.1)


class Anchored(fl.Algorithm):
    def __init__(self, pull):
        self.pull = pull

    def local_update(self, clients):
        anchor = clients.start + clients.recall("offset")
        clients.train(lambda step: self.pull * (step.weights - anchor[step.rows]))
        clients.remember("offset", clients.update)
        return clients.update


class Signs(fl.Algorithm):
    """signSGD, with a mean in place of the vote."""

    def local_update(self, clients):
        return clients.full_gradient().sign().to(torch.int8)

    def exchange(self, round):
        return -round.lr * round.gather(self.local_update)


class Faulty(fl.Algorithm):
    """FedAvg, but the client with so many samples goes wrong when the rate is `lr`."""

    def __init__(self, samples, lr, fault):
        self.samples, self.lr, self.fault = samples, lr, fault

    def local_update(self, clients):
        clients.train()
        if (clients.sizes.item(), clients.lr) != (self.samples, self.lr):
            return clients.update
        if self.fault == "raises":
            raise ValueError(f"secret {clients._clients[0].x[0, 0].item()}")
        if self.fault == "short":
            return clients.update[:, 1:]
        if self.fault == "slow":
            time.sleep(2.5)
        return clients.update + (torch.nan if self.fault == "nan" else 1000)


def totals(x, y):
    return {"patients": len(x), "sums": x.sum(0), "first": (y == 0).sum()}


@sy.func2plan()
def squares(x):
    return x.square().sum(0)


def moments(x):
    return {"update": x.double().sum(0), "squares": x.double().square().sum(0)}


def huge(x):
    return torch.tensor(2**52 + 1)


def vandal(x):
    return x.zero_().sum(), torch.ones(2)


def tattler(x):
    raise ValueError(f"secret {x[0, 0].item()}")
