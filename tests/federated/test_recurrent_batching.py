"""Recurrent layers for clients that train together, against float64 autograd and the loop."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing import assert_close

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch import zoo

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")


class Reader(nn.Module):
    """Its scores depend on every output of the layer, and on each of its last states."""

    def __init__(self, kind, learns_start=False, hidden=4, **options):
        super().__init__()
        self.layer = layer = kind(5, hidden, **options)
        directions, width = 1 + layer.bidirectional, layer.proj_size or hidden
        self.last = nn.Linear(directions * width, 3)
        shape = layer.num_layers * directions, 1, width
        self.start = nn.Parameter(torch.randn(shape)) if learns_start else None

    def forward(self, x):
        start = None if self.start is None else self.start.expand(-1, len(x), -1).contiguous()
        if start is not None and isinstance(self.layer, nn.LSTM):
            start = start, start.cos()
        time = int(self.layer.batch_first)
        output, last = self.layer(x if time else x.transpose(0, 1), start)
        states = last if isinstance(last, tuple) else (last,)
        ends = sum(each[0, :, :3] + 2 * each[-1, :, :3] for each in states)
        return self.last(output.cumsum(time).mean(time)) + ends


class Packing(Reader):
    def forward(self, x):
        packed = pack_padded_sequence(x, [x.shape[1] - 1] * len(x), batch_first=True)
        return self.last(self.layer(packed)[1][-1])


def clients_of(dtype=torch.float64):
    return {n: (torch.randn(n, 3, 5, dtype=dtype), torch.randint(3, (n,))) for n in (4, 5, 2)} | {
        "same": (torch.randn(4, 3, 5, dtype=dtype), torch.randint(3, (4,)))
    }


def assert_is_autograd(model, is_batched=True):
    with torch.no_grad():
        model, clients = model.double(), clients_of()
    result = fl.simulate(model, clients, rounds=1, epochs=2, batch_size=None, lr=0.3)
    expected = dict.fromkeys(model.state_dict(), 0)
    for x, y in clients.values():
        local = copy.deepcopy(model)
        optimizer = optim.SGD(local.parameters(), lr=0.3)
        for _ in range(2):
            optimizer.zero_grad()
            functional.cross_entropy(local(x), y).backward()
            optimizer.step()
        for name, each in local.state_dict().items():
            expected[name] = expected[name] + each * len(y) / 15
    assert result.is_batched == is_batched
    assert_close(dict(result.model.state_dict()), expected)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_first": True, "bias": False},
        {"num_layers": 2, "bidirectional": True, "learns_start": True},
    ],
    ids=str,
)
def test_each_layer(kind, options):
    assert_is_autograd(Reader(kind, **options))


def test_relu():
    assert_is_autograd(Reader(nn.RNN, nonlinearity="relu"))


@pytest.mark.parametrize("bias", [True, False])
def test_projections(bias):
    assert_is_autograd(Reader(nn.LSTM, proj_size=3, num_layers=2, bidirectional=True, bias=bias))


@pytest.mark.parametrize("frozen", ["layer", "layer.weight_ih", "layer.weight_hh", "layer.bias"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_frozen_parameters(kind, frozen):
    model = Reader(kind)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    assert_is_autograd(model)


def test_a_weight_that_is_computed():
    model = Reader(nn.GRU)
    with torch.no_grad():  # Otherwise the layer keeps a result that torch cannot copy.
        nn.utils.parametrize.register_parametrization(model.layer, "weight_hh_l0", nn.Tanh())
    assert_is_autograd(model)


def test_packed_sequences_train_in_the_loop():
    assert_is_autograd(Packing(nn.GRU), is_batched=False)
    with pytest.raises(sy.UsageError, match="cannot train together"):
        fl.simulate(Packing(nn.GRU).double(), clients_of(), rounds=1, batched=True)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropout_draws_the_loops_masks(kind, dtype):
    model = Reader(kind, num_layers=3, dropout=0.4, bidirectional=True, batch_first=True).to(dtype)
    clients, options = clients_of(dtype), {"rounds": 1, "batch_size": 2, "lr": 0.1}
    ours, loop = (fl.simulate(model, clients, batched=b, **options) for b in (True, False))
    assert ours.is_batched
    assert_close(ours.model.state_dict(), loop.model.state_dict())


@pytest.mark.parametrize(
    ("kind", "hidden", "is_batched"),
    [(nn.LSTM, 32, True), (nn.LSTM, 33, False), (nn.GRU, 256, True), (nn.GRU, 257, False)],
)
def test_wide_layers_train_in_the_loop(kind, hidden, is_batched):
    result = fl.simulate(Reader(kind, hidden=hidden), clients_of(torch.float32), rounds=1)
    assert result.is_batched == is_batched


@pytest.mark.slow
def test_leafs_model_is_batched_only_on_request_and_then_padded():
    model = zoo.shakespeare_lstm(9).double()
    clients = {n: (torch.randint(9, (n, 4)), torch.randint(9, (n,))) for n in (3, 5)}
    ours, loop = (
        fl.simulate(model, clients, rounds=1, batch_size=4, batched=b) for b in (True, False)
    )
    assert ours.is_batched
    assert_close(ours.model.state_dict(), loop.model.state_dict())
    assert not fl.simulate(model.float(), clients, rounds=1).is_batched
