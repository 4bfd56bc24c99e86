"""DP-SGD at each client, against float64 torch and dp-accounting."""

import functools

import dp_accounting
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch.accounting import GaussianMechanism
from hushtorch.data.schema import Field
from hushtorch.federated.local import dp_sgd
from hushtorch.federated.local.batches import Batching, Schedule
from hushtorch.federated.local.round_config import LocalClient
from hushtorch.federated.local.trainer import Trainer
from hushtorch.federated.rescale import set_ranges, warn_of_raw_units

PRIVACY = sy.Privacy(1, clip=0.5)
COVERED = {"fedavg", "fedprox", "fednova", "scaffold", "innerouter", "discountedgradients"}
COVERED |= {"fedavgm", "fedadam", "fedyogi", "fedadagrad", "rfa", "median", "trimmedmean", "krum"}
COVERED |= {"fedbuff"}


@pytest.fixture
def no_noise(monkeypatch):
    monkeypatch.setattr(dp_sgd, "grid_noise", lambda count, _: torch.zeros(count, dtype=torch.long))


def samples(count=20, features=3):
    x = torch.randn(count, features, generator=torch.Generator().manual_seed(count))
    return x, (x[:, 0] > 0).long()


def noisy_sum(model, x, y, loss=functional.cross_entropy, rate=1.0, noise=1.0):
    trainer = Trainer(model, loss, None, False, ("a", (torch.zeros_like(x), y)))
    gradients = dp_sgd.NoisyGradients(trainer, PRIVACY, 1)
    client, cost = LocalClient(0, "a", (x, y), 0), GaussianMechanism(noise, rate)
    return lambda: gradients.step(*trainer.model.start(), client, cost)


def clipped_sum(model, x, y, loss=functional.cross_entropy):
    total = 0
    for row in range(len(y)):
        parts = torch.autograd.grad(loss(model(x[[row]]), y[[row]]), [*model.parameters()])
        gradient = torch.cat([each.flatten() for each in parts]).double()
        total += gradient * min(1, PRIVACY.clip / gradient.norm())
    return total


class Recurrent(nn.Module):
    """vmap cannot run it."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(1, 2, batch_first=True)

    def forward(self, x):
        return self.lstm(x[..., None])[0][:, -1]


def frozen_norm():
    return nn.Sequential(nn.BatchNorm1d(3).eval(), nn.Linear(3, 2))


def layer_norm():
    return nn.Sequential(nn.Linear(3, 5), nn.LayerNorm(5), nn.ReLU(), nn.Linear(5, 2))


@pytest.mark.parametrize("factory", [layer_norm, frozen_norm, Recurrent])
def test_a_step_sums_each_rows_clipped_gradient(no_noise, factory):
    model, (x, y) = factory(), samples()
    expected = clipped_sum(model, x, y)
    torch.testing.assert_close(noisy_sum(model, x, y)(), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 3e38])
@pytest.mark.parametrize("loss", [functional.mse_loss, functional.binary_cross_entropy])
def test_no_row_can_fail_a_step_or_move_it_past_the_clip(no_noise, value, loss):
    model, (x, y) = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid()), samples()
    x[0], y = value, y[:, None].float()
    others = clipped_sum(model, x[1:], y[1:], loss)
    assert (noisy_sum(model, x, y, loss)() - others).norm() < PRIVACY.clip + 1e-5


def test_samples_are_poisson_and_no_seed_fixes_them(no_noise):
    """Each bound is over 5.5 standard errors."""
    step = noisy_sum(
        nn.Linear(100, 2, bias=False), torch.eye(100), torch.zeros(100).long(), rate=0.2
    )
    taken = torch.stack([(torch.manual_seed(0), step()[:100] != 0)[1] for _ in range(300)]).double()
    assert taken.mean().item() == pytest.approx(0.2, abs=0.014)
    assert taken.sum(1).var().item() == pytest.approx(16, rel=0.55)
    assert taken.mean(0).max() < 0.4


def test_the_noise_has_its_size_even_if_no_row_is_sampled():
    noise = noisy_sum(nn.Linear(20_000, 2), *samples(3, 20_000), rate=1e-12, noise=3)()
    assert noise.std().item() == pytest.approx(1.5, rel=0.02) and noise.mean().abs() < 0.045


@pytest.mark.slow
def test_a_run_takes_the_steps_that_cost_its_epsilon(monkeypatch):
    costs, step = [], dp_sgd.NoisyGradients.step
    monkeypatch.setattr(dp_sgd.NoisyGradients, "step", lambda *a: costs.append(a[-1]) or step(*a))
    options = {"rounds": 3, "epochs": 2, "batch_size": 25, "privacy": sy.Privacy(2, 1e-6)}
    result = fl.simulate(nn.Linear(3, 2), {"a": samples(100)}, **options)
    assert len(costs) == 24 and {each.sampling_rate for each in costs} == {0.25}
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3)
    gaussian = dp_accounting.GaussianDpEvent(costs[0].noise_multiplier)
    accountant.compose(dp_accounting.PoissonSampledDpEvent(0.25, gaussian), 24)
    assert accountant.get_epsilon(1e-6) == pytest.approx(2, rel=0.005)
    assert result.epsilon == 2 and result.history[0].loss is None and not result.scores


@pytest.mark.parametrize("name", fl.ALGORITHMS)
def test_an_algorithm_is_the_same_but_for_clip_and_noise_or_is_refused(no_noise, name):
    algorithm = fl.ALGORITHMS[name](**({"f": 0} if name == "krum" else {}))
    model, clients = nn.Linear(3, 2), {size: samples(size) for size in (8, 9, 10)}
    run = functools.partial(fl.simulate, model, clients, algorithm, rounds=2, epochs=2, lr=0.1)
    if name not in COVERED:
        with pytest.raises(sy.PrivacyError, match="outside the noisy steps"):
            run(privacy=PRIVACY)
        return
    private, plain = run(privacy=sy.Privacy(1, clip=100)), run()
    torch.testing.assert_close(private.model.weight, plain.model.weight, rtol=0, atol=1e-5)


def test_later_draws_do_not_tell_the_size_of_a_sample():
    step = noisy_sum(nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 2)), *samples(), rate=0.5)
    before = torch.get_rng_state()
    step()
    assert torch.equal(torch.get_rng_state(), before)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(3), Centred()])
def test_a_layer_that_mixes_rows_is_refused_with_the_fix(layer):
    with pytest.raises(sy.PrivacyError, match=r"use fl\.Rescale"):
        model = nn.Sequential(layer, nn.Dropout(0.1), nn.Linear(3, 2))
        fl.simulate(model, {"a": samples()}, rounds=1, privacy=PRIVACY)


def test_what_epsilon_would_not_cover_is_refused(tmp_path):
    run = functools.partial(fl.simulate, nn.Linear(3, 2), {"a": samples(10)}, privacy=PRIVACY)
    with pytest.raises(sy.PrivacyError, match="LBFGS"):
        run(rounds=1, optimizer=torch.optim.LBFGS)
    with pytest.raises(sy.PrivacyError, match="have no noise"):
        run(rounds=1, eval_sets=["train"])
    run(rounds=1, checkpoint=tmp_path / "run")
    with pytest.raises(sy.UsageError, match="over 1 rounds"):
        run(rounds=2, checkpoint=tmp_path / "run", resume=True)


def test_rescale_takes_ranges_by_name_from_the_schema_or_the_user():
    fields = [Field("age", minimum=20, maximum=80), Field("job", "category", ("a", "b"), True)]
    columns = ["pay", "Age", "age=missing", "job=a", "job=b"]
    set_ranges(layer := fl.Rescale(5, {"PAY": (0, 1000)}), columns, fields)
    assert layer(torch.tensor([[250, 80, 0, 1, 0]])).tolist() == [[-0.5, 1, 0, 1, 0]]
    with pytest.raises(sy.UsageError, match=r"no range for .?pay"):
        set_ranges(fl.Rescale(5), columns, fields)
    with pytest.raises(sy.UsageError, match=r"names .?wage"):
        set_ranges(fl.Rescale(5, {"wage": (0, 1)}), columns, fields)
    with pytest.raises(sy.UsageError, match="least, greatest"):
        fl.Rescale(1, [(1, 1)])
    with pytest.warns(sy.DataWarning, match="raw units"):
        warn_of_raw_units(nn.Linear(5, 2), columns, fields)


@pytest.mark.parametrize("count", [10, 19, 20, 61, 305])
@pytest.mark.parametrize("size", [10, 32, 60, None])
def test_an_epoch_of_groups_has_each_row_once_in_whole_groups(count, size):
    batching = Batching(1, size, None, 2, group=10)
    schedule = Schedule(batching, [count], [batching.steps(count, None)], np.uint64([count]))
    batches = [rows[0, :n] for rows, (n,) in zip(schedule.samples, schedule.sizes, strict=True)]
    assert sorted(torch.cat(batches).tolist()) == [*range(count)]
    groups = [{*(each % (count // 10)).tolist()} for each in batches]
    assert sum(map(len, groups)) == count // 10 and min(map(len, batches)) >= 10
