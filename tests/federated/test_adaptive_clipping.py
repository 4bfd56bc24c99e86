"""Adaptive clipping (Andrew et al., 2021)."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import regression
import torch
from regression import START, batches_of, updates, weights_of
from scipy import stats
from torch.testing import assert_close

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch.federated.aggregation import privacy
from hushtorch.federated.aggregation.privacy import CLIP, PrivateMean
from hushtorch.federated.aggregation.secure import SecureSum
from hushtorch.federated.processes import ProcessGroup

SECURE = fl.SecureAggregation("x", "y", "z")


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(privacy, "secret_normal", lambda count: torch.zeros(count))


def exchange(settings, expected, parts, state, aggregators=0):
    count, processes = len(parts["update"]), ProcessGroup()
    secure = SecureSum(aggregators, 0, processes, count) if aggregators else None
    mean = PrivateMean(settings, expected, processes, secure, state)
    mean.add(range(count), torch.ones(count), parts)
    return mean.close().parts


@pytest.mark.parametrize("secure", [None, SECURE])
@pytest.mark.parametrize(("clip", "quantile"), [(0.3, 0.5), (3, 0.3), (0.5, 0.9)])
def test_it_is_the_papers_algorithm(noiseless, secure, clip, quantile):
    private = fl.DifferentialPrivacy(clip, quantile=quantile, clip_lr=0.7)
    result = regression.simulate(privacy=private, secure=secure, rounds=8)
    w, fractions = START, set()
    for batches in batches_of(rounds=8):
        deltas = updates(w, batches).values()
        w = w + sum(delta * min(1, clip / delta.norm()) for delta in deltas) / 5
        fractions.add(within := sum(float(delta.norm() <= clip) for delta in deltas) / 5)
        clip *= math.exp(-0.7 * (within - quantile))
    assert len(fractions) > 1
    assert_close(weights_of(result), w, rtol=0, atol=1e-7)
    assert_close(result.state[CLIP], torch.tensor(clip, dtype=torch.float64), rtol=1e-8, atol=0)


@pytest.mark.parametrize(
    ("expected", "aggregators", "count_multiplier"), [(10, 0, 3), (50, 2, 5), (1000, 0, 10)]
)
def test_the_update_and_the_count_have_the_noise_of_one_part(
    expected, aggregators, count_multiplier
):
    settings = fl.DifferentialPrivacy(clip=5, quantile=0.75)
    parts, means, counts = dict.fromkeys(["update", "other"], torch.zeros(0, 400)), [], []
    for _ in range(500):
        state = {CLIP: torch.tensor(2.0, dtype=torch.float64)}
        means.append(exchange(settings, expected, parts, state, aggregators))
        counts.append(math.log(state[CLIP] / 2) / -0.2)
    assert [*means[0]] == ["update", "other"]
    update, other = (torch.cat([each[name] for each in means]) for name in parts)
    for noise, sensitivity, multiplier in [
        (torch.tensor(counts), 0.75, count_multiplier),
        (update, 2, (1 - count_multiplier**-2) ** -0.5),
        (other, 5, 1),
    ]:
        unit = noise * expected / (sensitivity * multiplier * max(aggregators, 1) ** 0.5)
        assert stats.kstest(unit, "norm").pvalue > 1e-9
        assert 1e-9 < stats.chi2.cdf(float(unit.square().sum()), len(unit)) < 1 - 1e-9


@pytest.mark.parametrize("noise", [0.001, 1, 1e6])
@pytest.mark.parametrize("clients", [1, 10, 50, 10**6])
def test_the_two_multipliers_cost_exactly_the_given_one(noise, clients):
    update, count = privacy.split_noise(noise, clients)
    assert (noise / update) ** 2 + (noise / count) ** 2 == pytest.approx(1, rel=1e-12)
    assert update < 1.061 * noise


def test_missing_clients_do_not_shift_the_quantile(noiseless):
    settings, state = fl.DifferentialPrivacy(quantile=0.9, clip_lr=1), {}
    for _ in range(200):
        exchange(settings, 40, {"update": torch.arange(1.0, 21)[:, None]}, state)
    assert 18 <= state[CLIP] < 19


def test_the_bound_stays_in_range_under_any_noise():
    settings, state = fl.DifferentialPrivacy(noise_multiplier=1e6, quantile=0.5), {}
    for _ in range(30):
        exchange(settings, 1, {"update": torch.ones(1, 2)}, state)
        assert 1e-12 <= state[CLIP] <= 1e12


@pytest.mark.parametrize(
    "algorithm",
    [fl.Scaffold(), fl.FedNova(), fl.FedSVRG(), fl.PipelinedFedSVRG(), fl.FedProx() + fl.FedYogi()],
    ids=repr,
)
def test_each_algorithm_adapts_once_a_round_at_the_same_epsilon(noiseless, algorithm):
    bounds = {"steps": 8, "update": 1e-9}
    adaptive, fixed = (
        regression.simulate(algorithm, privacy=fl.DifferentialPrivacy(bounds=bounds, quantile=each))
        for each in (0.5, None)
    )
    assert float(adaptive.state[CLIP]) / 1e-9 == pytest.approx(math.exp(3 * 0.2 * 0.5))
    assert adaptive.epsilon == fixed.epsilon
    assert CLIP not in fixed.state


class NoUpdate(fl.Algorithm):
    def exchange(self, round):
        return -round.gather(self.gradient)

    def gradient(self, clients):
        return clients.full_gradient()


def test_an_algorithm_with_no_update_is_refused():
    with pytest.raises(sy.UsageError, match="reported none"):
        regression.simulate(NoUpdate(), privacy=fl.DifferentialPrivacy(quantile=0.5))


def test_a_resumed_run_goes_on_from_its_bound(noiseless, tmp_path):
    options = {"privacy": fl.DifferentialPrivacy(0.1, quantile=0.5), "checkpoint": tmp_path / "run"}
    regression.simulate(rounds=2, **options)
    resumed = regression.simulate(rounds=5, resume=True, **options)
    straight = regression.simulate(rounds=5, privacy=options["privacy"])
    assert torch.equal(weights_of(resumed), weights_of(straight))
    assert (resumed.state[CLIP], resumed.epsilon) == (straight.state[CLIP], straight.epsilon)
    with pytest.raises(sy.UsageError, match="another run"):
        regression.simulate(resume=True, **options | {"privacy": fl.DifferentialPrivacy(0.1)})


def test_the_settings():
    fixed = (
        "DifferentialPrivacy(clip=1.0, noise_multiplier=1.0, delta=1e-05, weight_cap=1, bounds={}"
    )
    assert repr(fl.DifferentialPrivacy()) == fixed + ")"
    assert repr(fl.DifferentialPrivacy(quantile=0.5)) == fixed + ", quantile=0.5, clip_lr=0.2)"
    for name, value in ("quantile", 0), ("quantile", 1), ("quantile", "median"), ("clip_lr", 0):
        with pytest.raises(sy.UsageError, match=name):
            fl.DifferentialPrivacy(**{name: value})


PROGRAM = f"""
import os, sys, torch
sys.path.insert(0, {str(Path(__file__).parent)!r})
import regression
from hushtorch import federated as fl

options = dict(privacy=fl.DifferentialPrivacy(quantile=0.5), clients_per_round=2, rounds=6)
runs = [regression.simulate(secure=s, **options) for s in (None, fl.SecureAggregation("a", "b"))]
ends = [(each.state["privacy.clip"], regression.weights_of(each)) for each in runs]
torch.save(ends, os.path.join(sys.argv[1], os.environ["RANK"]))
"""


@pytest.mark.slow
def test_two_processes_agree_on_the_bound(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (tmp_path / "program.py").write_text(PROGRAM)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    on_loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *on_loopback, tmp_path / "program.py", tmp_path]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stderr
    assert_close(torch.load(tmp_path / "0"), torch.load(tmp_path / "1"), rtol=0, atol=0)
