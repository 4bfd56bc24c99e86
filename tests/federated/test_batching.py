"""Clients trained together, against a stock training loop and against our own plain loop."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch.federated.local import passes

SIZES = [13, 5, 40, 8, 2, 9, 21, 100]


class Tied(nn.Module):
    """One weight in three places, one frozen, one unused, and an in-place op after a linear."""

    def __init__(self):
        super().__init__()
        self.first, self.again = nn.Linear(8, 8, bias=False), nn.Linear(8, 8)
        self.again.weight, self.unused = self.first.weight, nn.Linear(1, 1)
        self.frozen, self.last = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 3)

    def forward(self, x):
        x = self.again(self.frozen(self.first(x).relu_())).tanh()
        return self.last((x @ self.first.weight).mean(1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.last = nn.LSTM(8, 4, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.last(self.lstm(x)[0][:, -1])


class Centred(nn.Linear):
    """It mixes a batch's samples, and replaces its buffer."""

    def __init__(self):
        super().__init__(32, 3)
        self.register_buffer("seen", torch.zeros(()))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        self.seen = self.seen + x.square().mean()
        return super().forward((x - x.mean(0) / 2).flatten(1))


class Branching(nn.Linear):
    def __init__(self):
        super().__init__(32, 3)

    def forward(self, x):
        return super().forward(x.flatten(1) * (1 if x.sum() > 0 else 2))


class Prototypes(nn.Linear):
    """Its linear layer takes a weight as its input."""

    def __init__(self):
        super().__init__(8, 8)
        self.prototypes = nn.Parameter(torch.randn(3, 8))

    def forward(self, x):
        return x.mean(1) @ super().forward(self.prototypes).T


class Checkpointed(nn.Linear):
    def __init__(self):
        super().__init__(32, 3)

    def forward(self, x):
        return checkpoint(self.dropped, x.flatten(1), use_reentrant=False)

    def dropped(self, x):
        return functional.dropout(super().forward(x), 0.5)


class Words(nn.Embedding):
    def __init__(self, **options):
        super().__init__(9, 3, padding_idx=-3, **options)

    def forward(self, x):
        return super().forward((x.flatten(1) * 3).abs().long() % 9).mean(1)


def frozen_norm():
    model = chain(nn.Linear(8, 4), nn.BatchNorm1d(4))()
    model[1].eval()
    return model


def chain(*layers):
    return lambda: nn.Sequential(*copy.deepcopy(layers), nn.Flatten(), nn.Linear(16, 3))


BATCHED = {
    "mlp": chain(nn.Linear(8, 4), nn.ReLU(inplace=True)),
    "cnn": chain(nn.Unflatten(1, (1, 4)), nn.Conv2d(1, 2, 3, padding=1), nn.MaxPool2d(2)),
    "batch norm": chain(nn.Flatten(), nn.Linear(32, 16, bias=False), nn.BatchNorm1d(16)),
    "layer norm": chain(nn.Linear(8, 4), nn.LayerNorm(4)),
    "tied": Tied,
    "centred": Centred,
    "prototypes": Prototypes,
    "padded words": Words,
    "frozen norm": frozen_norm,
    "lstm": Recurrent,
}
LOOPED = {"branching": Branching}
RANDOM = {
    "dropout": chain(nn.Dropout(0.3), nn.Linear(8, 4), nn.Dropout(0.5, inplace=True)),
    "channel dropout": chain(nn.Dropout1d(0.3), nn.Linear(8, 4)),
}
MODELS = BATCHED | LOOPED | RANDOM
OPTIMIZERS = {
    "momentum": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "adamw": functools.partial(optim.AdamW, amsgrad=True),
    "fused": functools.partial(optim.Adam, fused=True),
    "adagrad": optim.Adagrad,
    "nadam": optim.NAdam,
    "rprop": optim.Rprop,
    "lbfgs": functools.partial(optim.LBFGS, max_iter=3),
    "adafactor": optim.Adafactor,
}


@pytest.fixture
def clients():
    return {f"c{n}": (torch.randn(n, 4, 8).double(), torch.randint(3, (n,))) for n in SIZES}


def stock_round(model, clients, optimizer=optim.SGD, loss=functional.cross_entropy):
    """Three epochs of one batch each, so that the order of the samples makes no difference."""
    mean = dict.fromkeys(model.state_dict(), 0)
    for x, y in clients.values():
        local = copy.deepcopy(model)
        stepper = optimizer([p for p in local.parameters() if p.requires_grad], lr=0.1)

        def closure(local=local, x=x, y=y):
            local.zero_grad()
            (value := loss(local(x), y)).backward()
            return value

        for _ in range(3):
            stepper.step(closure)
        for name, value in local.state_dict().items():
            mean[name] = mean[name] + value.double() * len(y) / sum(SIZES)
    return mean


def assert_is_stock(model, clients, **options):
    before = copy.deepcopy(model.state_dict())
    result = fl.simulate(model, clients, rounds=1, epochs=3, batch_size=None, lr=0.1, **options)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    expected = stock_round(model, clients, **options)
    assert_close(dict(result.model.state_dict()), expected, check_dtype=False)
    return result


def assert_same_as_loop(model, clients, algorithm=None, **options):
    options |= {"rounds": 2, "epochs": 2, "batch_size": 4, "lr": 0.02, "stragglers": 0.3}
    algorithm = algorithm or fl.FedProx(0.1)
    ours, loop = (
        fl.simulate(model, clients, algorithm, batched=b, **options) for b in (None, False)
    )
    assert not loop.is_batched
    assert_close(ours.model.state_dict(), loop.model.state_dict())
    assert ours.history[-1].loss == pytest.approx(loop.history[-1].loss)
    return ours


@pytest.mark.parametrize("name", BATCHED | LOOPED)
def test_weights_and_buffers_match_a_stock_loop(name, clients):
    assert assert_is_stock(MODELS[name]().double(), clients).is_batched == (name in BATCHED)


def slow_except(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize("name", slow_except(BATCHED | RANDOM, "mlp", "batch norm", "dropout"))
@pytest.mark.parametrize("algorithm", [fl.FedProx(0.1), fl.FedSVRG()], ids=repr)
def test_both_ways_agree_when_sizes_differ(name, algorithm, clients):
    result = assert_same_as_loop(MODELS[name]().double(), clients, algorithm)
    assert result.is_batched == (name != "channel dropout")


@pytest.mark.parametrize("name", slow_except(OPTIMIZERS, "momentum"))
def test_any_optimizer(name, clients):
    model = Tied().double()
    assert_is_stock(model, clients, optimizer=OPTIMIZERS[name])
    result = assert_same_as_loop(model, clients, optimizer=OPTIMIZERS[name])
    assert result.is_batched == (name not in ("lbfgs", "adafactor"))


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(torch.tensor([1.0, 5, 2]).double(), label_smoothing=0.1),
        lambda output, y: (output[:, 0] - y).square().max(),
        lambda output, y: functional.nll_loss(output.log_softmax(1), y, reduction="sum") / 10,
    ],
)
def test_any_loss(loss, clients):
    assert assert_is_stock(MODELS["mlp"]().double(), clients, loss=loss).is_batched
    assert_same_as_loop(MODELS["mlp"]().double(), clients, loss=loss)


def test_soft_and_ignored_labels(clients):
    soft = {
        name: (x, torch.rand(len(y), 3).double().softmax(1)) for name, (x, y) in clients.items()
    }
    assert_is_stock(MODELS["mlp"]().double(), soft)
    clients["c40"][1][:7] = -100
    assert_is_stock(MODELS["mlp"]().double(), clients)


def test_clients_whose_sequences_differ_in_length(clients):
    clients = {name: (x[:, : 2 + len(y) % 3], y) for name, (x, y) in clients.items()}
    assert_is_stock(Tied().double(), clients)


def test_sparse_gradients(clients):
    assert_is_stock(Words(sparse=True).double(), clients)


def test_scoring_does_not_thaw_a_frozen_layer(clients):
    result = fl.simulate(frozen_norm().double(), clients, rounds=2, eval_every=1)
    assert not result.model[1].running_mean.any()
    assert [layer.training for layer in result.model] == [True, False, True, True]


def test_a_model_that_vmap_gets_wrong_is_trained_in_the_loop(clients, monkeypatch):
    monkeypatch.setattr("hushtorch.federated.local.interception._embedding", functional.embedding)
    clients["c13"][0][:, 0] = 2.1  # The padding's index.
    assert not assert_is_stock(Words().double(), clients).is_batched


def test_checkpointed_dropout_is_trained_in_the_loop(clients):
    assert not assert_same_as_loop(Checkpointed().double(), clients).is_batched


def test_a_lazy_module(clients):
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(3).double())
    assert fl.simulate(model, clients, rounds=1).model[1].weight.shape == (3, 32)


def test_dropout_drops_and_differs_from_client_to_client_and_step_to_step():
    class Reporting(fl.Algorithm):
        def local_update(self, clients):
            clients.train(lambda step: masks.append(step.gradient[:, :1000]), lr=0)
            return clients.update

    masks, model = [], nn.Sequential(nn.Dropout(0.25), nn.Linear(1000, 1))
    clients = dict.fromkeys("ab", (torch.ones(2, 1000), torch.zeros(2)))
    fl.simulate(model, clients, Reporting(), rounds=2, batch_size=1, loss=lambda o, _: o.mean())
    assert torch.cat(masks).unique().tolist() == pytest.approx([0, 4 / 3])
    assert len(torch.cat(masks).unique(dim=0)) == 8
    assert torch.cat(masks).mean() == pytest.approx(1, abs=0.04)


def test_batch_norm_is_never_given_one_sample(clients):
    clients["lone"] = tuple(each[:1] for each in clients["c5"])
    with pytest.warns(sy.DataWarning, match="'lone' has one sample"):
        result = fl.simulate(MODELS["batch norm"]().double(), clients, rounds=1, batch_size=4)
    assert result.history[0].participants == len(SIZES)
    with pytest.raises(sy.UsageError, match="raise batch_size"):
        fl.simulate(MODELS["batch norm"]().double(), clients, rounds=1, batch_size=1)


def test_insisting_on_batching_says_what_is_in_the_way(clients):
    with pytest.raises(sy.UsageError, match="control flow"):
        fl.simulate(Branching().double(), clients, rounds=1, batched=True)


def test_large_activations_are_spread_over_several_passes(clients, monkeypatch):
    monkeypatch.setattr("hushtorch.federated.local.trainer._PASS_BYTES", 10_000)
    widths, together = [], passes.ModelWithLoss._together

    def noted(*arguments):
        widths.append(len(arguments[-1].sizes))
        return together(*arguments)

    monkeypatch.setattr(passes.ModelWithLoss, "_together", noted)
    assert_same_as_loop(MODELS["mlp"]().double(), clients)
    assert 2 < max(widths) < len(SIZES) - 1
