"""Multilayer perceptrons in closed form, and their deferred steps, against float64 autograd."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.testing import assert_close

from hushtorch import federated as fl
from hushtorch.federated.local.deferred import DeferredWeight
from hushtorch.federated.local.passes import ModelWithLoss

SIZES = [9, 8, 7, 9, 6]


@pytest.fixture
def calls(monkeypatch):
    """The names of the fast paths that have run."""
    seen = set()

    def spy(kind, name):
        original = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: seen.add(name) or original(*args))

    spy(ModelWithLoss, "_in_closed_form")
    spy(DeferredWeight, "linear")
    return seen


def clients_of(*shape, sizes=SIZES, dtype=torch.float64):
    return {
        at: (torch.randn(size, *shape).to(dtype), torch.randint(3, (size,)))
        for at, size in enumerate(sizes)
    }


def assert_is_autograd(model, clients, loss=functional.cross_entropy):
    """Three epochs of one batch each, so that the order of the samples makes no difference."""
    model, total = model.double(), sum(len(y) for _, y in clients.values())
    result = fl.simulate(model, clients, rounds=1, epochs=3, batch_size=None, lr=0.1, loss=loss)
    expected, mean_loss = dict.fromkeys(model.state_dict(), 0), 0
    for x, y in clients.values():
        local, share = copy.deepcopy(model), len(y) / total
        optimizer = optim.SGD(local.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (value := loss(local(x), y)).backward()
            optimizer.step()
            mean_loss += value.item() * share / 3
        for name, each in local.state_dict().items():
            expected[name] = expected[name] + each * share
    assert_close(dict(result.model.state_dict()), expected)
    assert result.history[-1].loss == pytest.approx(mean_loss)


def assert_is_loop(model, clients, algorithm=None, **options):
    options = {"rounds": 2, "epochs": 2, "batch_size": 4, "lr": 0.05} | options
    ours, loop = (
        fl.simulate(model, clients, algorithm, batched=b, **options) for b in (True, False)
    )
    assert_close(ours.model.state_dict(), loop.model.state_dict())
    assert_close(ours.personal, loop.personal)
    assert ours.history[-1].loss == pytest.approx(loop.history[-1].loss)


def narrow(*middle):
    return nn.Sequential(nn.Linear(6, 6), *middle, nn.Linear(6, 3))


def wide(*middle):
    return nn.Sequential(nn.Linear(150, 120), nn.Tanh(), *middle, nn.Linear(120, 3)).double()


@pytest.mark.parametrize(
    "layer",
    [
        *(nn.ReLU(inplace=True), nn.Tanh(), nn.Sigmoid(), nn.SiLU(), nn.GELU(), nn.GELU("tanh")),
        *(nn.LeakyReLU(0.3), nn.Identity(), nn.Flatten(), nn.Dropout(0), nn.Dropout(0.5).eval()),
    ],
    ids=repr,
)
def test_each_layer(layer, calls):
    assert_is_autograd(narrow(layer), clients_of(6))
    assert calls == {"_in_closed_form"}


def test_a_lone_layer_with_equal_batches(calls):
    assert_is_autograd(nn.Linear(6, 3, bias=False), clients_of(6, sizes=[4, 4]))
    assert calls


def test_nested_flattened_and_repeated_layers(calls):
    again = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    model = nn.Sequential(nn.Sigmoid(), nn.Flatten(), again, again, nn.Linear(6, 3))
    assert_is_autograd(model, clients_of(2, 3))
    assert calls


@pytest.mark.parametrize("frozen", ["0.", "0.weight", "0.bias", "2.", "4."])
def test_frozen_parameters(frozen, calls):
    model = narrow(nn.Tanh(), nn.Linear(6, 6), nn.Tanh())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    assert_is_autograd(model, clients_of(6))
    assert calls


def test_other_losses_and_labels(calls):
    clients = clients_of(6)
    assert_is_autograd(narrow(), clients, lambda output, y: (output[:, 0] - y).square().max())
    assert_is_autograd(narrow(), clients, nn.CrossEntropyLoss(label_smoothing=0.1))
    soft = {c: (x, torch.rand(len(y), 3).double().softmax(1)) for c, (x, y) in clients.items()}
    assert_is_autograd(narrow(), soft)
    clients[1][1][:3] = -100
    assert_is_autograd(narrow(), clients)
    assert calls


def hooked():
    model = narrow()
    model[0].register_forward_hook(lambda module, x, output: 2 * output)
    return model


def replaced():
    model = narrow(nn.Tanh())
    model[1].forward = torch.sin
    return model


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    "factory",
    [
        *(hooked, replaced, lambda: narrow(Doubled(6, 6)), lambda: narrow(nn.Softplus())),
        lambda: narrow(nn.utils.parametrizations.weight_norm(nn.Linear(6, 6))),
    ],
)
def test_other_models_are_left_to_autograd(factory, calls):
    assert_is_autograd(factory(), clients_of(6))
    assert not calls


def test_a_patched_class_is_left_to_autograd(calls, monkeypatch):
    monkeypatch.setattr(nn.Tanh, "forward", torch.sin)
    assert_is_autograd(narrow(nn.Tanh()), clients_of(6))
    assert not calls


def test_a_patched_function_is_left_to_autograd(monkeypatch):
    monkeypatch.setattr(functional, "silu", lambda x, inplace=False: x.cos())
    assert_is_autograd(narrow(nn.SiLU()), clients_of(6))


def test_dropout_draws_the_loops_masks(calls):
    model = nn.Sequential(nn.Dropout(0.2), nn.Flatten(), *narrow(nn.Dropout(0.5))).double()
    assert_is_loop(model, clients_of(2, 3))
    assert calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_as_near_to_float64_as_the_loop(dtype, calls):
    model, clients = wide().to(dtype), clients_of(150, dtype=dtype)

    def weights(model, clients, batched):
        result = fl.simulate(model, clients, rounds=1, batch_size=4, lr=0.1, batched=batched)
        return nn.utils.parameters_to_vector(result.model.parameters()).double()

    doubles = {client: (x.double(), y) for client, (x, y) in clients.items()}
    exact = weights(copy.deepcopy(model).double(), doubles, False)
    ours, loop = ((weights(model, clients, b) - exact).norm() for b in (True, False))
    assert ours < 1.5 * loop
    assert calls == {"_in_closed_form"}


@pytest.mark.parametrize("sizes", [SIZES, [8, 8, 8], [7]], ids=str)
def test_deferred_steps(sizes, calls):
    assert_is_autograd(wide(), clients_of(150, sizes=sizes))
    assert "linear" in calls


def test_deferred_steps_behind_a_frozen_layer(calls):
    model = nn.Sequential(nn.Linear(6, 150).requires_grad_(False), nn.ReLU(), wide())
    assert_is_autograd(model, clients_of(6))
    assert "linear" in calls


def test_a_weight_that_is_used_twice_is_not_deferred(calls):
    again = nn.Linear(150, 150)
    assert_is_autograd(nn.Sequential(again, nn.Tanh(), again, nn.Linear(150, 3)), clients_of(150))
    assert calls == {"_in_closed_form"}


class Patient(fl.Algorithm):
    keeps_stragglers = True


class Twice(fl.Algorithm):
    """It reads the update between two trainings, and the weights after them."""

    def local_update(self, clients):
        clients.train()
        first = clients.update
        clients.train(keep=0.5)
        return first + clients.weights - clients.start


@pytest.mark.parametrize(
    ("algorithm", "options", "is_deferred"),
    [
        (None, {}, True),
        (Twice(), {}, True),
        (Patient(), {"stragglers": 0.2}, True),
        (None, {"local": ["0"]}, True),
        (None, {"local": ["2"]}, True),
        (None, {"optimizer": functools.partial(optim.SGD, momentum=0.9)}, False),
        (fl.FedProx(0.1), {}, False),
        (fl.FedSGD(), {}, False),
    ],
)
def test_deferred_steps_match_the_loop(algorithm, options, is_deferred, calls):
    assert_is_loop(wide(), clients_of(150, sizes=[8, 7, 8, 7, 6]), algorithm, **options)
    assert is_deferred == ("linear" in calls)


def test_deferred_steps_when_a_step_takes_several_passes(calls):
    assert_is_loop(wide(nn.Dropout(0.2)), clients_of(150))
    assert "linear" in calls


def test_a_client_that_diverges_spoils_no_other_and_no_later_round(calls):
    clients = clients_of(150, sizes=SIZES * 4)  # Enough for their memory to be reused.
    clients[3][0][:] = torch.nan
    assert_is_loop(wide(), clients, clients_per_round=15, rounds=3)
    assert "linear" in calls
