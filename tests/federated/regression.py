"""A tiny federated regression, with its gradient written out by hand."""

import collections

import torch
from torch import nn
from torch.nn import functional

from hushtorch import federated as fl

LR, EPOCHS, BATCH, ROUNDS = 0.05, 2, 3, 3
_generator = torch.Generator().manual_seed(0)


def _draw(*shape):
    return torch.randn(shape, generator=_generator, dtype=torch.float64)


CLIENTS = {
    name: (x := _draw(size, 2), x @ _draw(2, 1) + _draw(1))
    for name, size in zip("abcde", [7, 3, 11, 4, 5], strict=True)
}
SHARES = {name: len(y) / 30 for name, (_, y) in CLIENTS.items()}
START = _draw(3)


def model(weights=START):
    linear = nn.Linear(2, 1).double()
    nn.utils.vector_to_parameters(weights.clone(), linear.parameters())
    return linear


def weights_of(result):
    return nn.utils.parameters_to_vector(result.model.parameters()).detach()


def simulate(algorithm=None, clients=CLIENTS, start=None, **options):
    usual = {"rounds": ROUNDS, "clients_per_round": 5, "epochs": EPOCHS, "batch_size": BATCH}
    usual |= {"lr": LR, "loss": functional.mse_loss, "eval_every": 0}
    return fl.simulate(start or model(), clients, algorithm, **usual | options)


def errors(w, client, rows=slice(None)):
    x, y = CLIENTS[client]
    return x[rows] @ w[:2] + w[2] - y[rows, 0]


def loss(w, client, rows=slice(None)):
    return errors(w, client, rows).square().mean()


def gradient(w, client, rows=slice(None)):
    x, error = CLIENTS[client][0][rows], errors(w, client, rows)
    return 2 * torch.cat([error @ x, error.sum()[None]]) / len(x)


def mean(by_client):
    total = sum(SHARES[client] for client in by_client)
    return sum(SHARES[client] / total * each for client, each in by_client.items())


def batches_of(algorithm=None, **options):
    """For each round, the rows that each client took at each step, as the model itself saw them."""
    owners = {float(x[i, 0]): (name, i) for name, (x, _) in CLIENTS.items() for i in range(len(x))}
    rounds = [collections.defaultdict(list)]

    def note(module, args):
        if torch.is_grad_enabled():
            names, rows = zip(*(owners[value] for value in args[0][:, 0].tolist()), strict=True)
            rounds[-1][names[0]].append(list(rows))

    spy = model()
    spy.register_forward_pre_hook(note)
    begin_round = lambda _: rounds.append(collections.defaultdict(list))  # noqa: E731
    simulate(algorithm, start=spy, batched=False, on_round=begin_round, **options)
    return rounds[1:-1]


def descend(w, client, batches, extra=lambda w, rows: 0, lr=LR):
    """Local SGD. Returns the last weights, and each step's plain gradient."""
    gradients = []
    for rows in batches[client]:
        gradients.append(gradient(w, client, rows))
        w = w - lr * (gradients[-1] + extra(w, rows))
    return w, gradients


def updates(w, batches):
    return {client: descend(w, client, batches)[0] - w for client in batches}
