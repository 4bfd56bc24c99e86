"""FedBuff against a plain float64 loop over events, written from its paper."""

import collections
import sqlite3

import pytest
import regression
import torch
from regression import CLIENTS, EPOCHS, LR, START, gradient, weights_of
from torch import nn
from torch.testing import assert_close

import hushtorch as sy
from hushtorch import federated as fl

SECONDS = {"a": 1.0, "b": 1.3, "c": 1.7, "d": 2.9, "e": 6.1}


def simulate(algorithm, **options):
    usual = {"batch_size": None, "clock": fl.Clock(SECONDS), "rounds": 12}
    return regression.simulate(algorithm, **usual | options)


def by_hand(buffer, exponent=0.5, server_lr=1, mu=0, lr=lambda round: LR):
    """All five clients train at once. Gives the weights, and each step's time and staleness."""
    w, now, jobs, steps = START, 0, {}, []
    for version in range(12):
        for client in CLIENTS.keys() - jobs.keys():
            own = w
            for _ in range(EPOCHS):
                own = own - lr(version + 1) * (gradient(own, client) + mu * (own - w))
            jobs[client] = now + SECONDS[client], version, own - w
        first = sorted(jobs, key=lambda client: jobs[client][:2])[:buffer]
        arrived = {client: jobs.pop(client) for client in sorted(first)}
        now = max(finish for finish, _, _ in arrived.values())
        scaled = [delta / (1 + version - at) ** exponent for _, at, delta in arrived.values()]
        w = w + server_lr * sum(scaled) / buffer
        steps.append((now, [(client, version - at) for client, (_, at, _) in arrived.items()]))
    return w, steps


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("buffer", [1, 2, 5])
def test_steps_times_and_staleness(batched, buffer):
    result, (w, steps) = simulate(fl.FedBuff(buffer), batched=batched), by_hand(buffer)
    assert_close(weights_of(result), w)
    assert [(record.clock, record.staleness) for record in result.history] == steps
    assert {record.participants for record in result.history} == {buffer}


def test_its_settings_a_schedule_of_rates_and_a_proximal_term():
    def rate(round):
        return LR / round

    result = simulate(fl.FedBuff(2, exponent=1, server_lr=0.7) + fl.FedProx(2), lr=rate)
    assert_close(weights_of(result), by_hand(2, 1, 0.7, mu=2, lr=rate)[0])


def test_each_buffer_is_one_secure_sum():
    result = simulate(fl.FedBuff(3), secure=fl.SecureAggregation("x", "y"))
    assert_close(weights_of(result), by_hand(3)[0], rtol=0, atol=1e-6)
    with pytest.raises(sy.UsageError, match=r"quorum needs 3.*raise the buffer"):
        simulate(fl.FedBuff(2), secure=fl.SecureAggregation("x", "y"))


def test_no_more_clients_train_than_the_concurrency_and_none_twice_on_one_model():
    clients = fl.synthetic(clients=20, samples=10)
    options = {"rounds": 40, "eval_every": 0, "clock": fl.Clock()}
    result = fl.simulate(nn.Linear(60, 10), clients, fl.FedBuff(3, concurrency=6), **options)
    assert [record.clock for record in result.history] == [1 + at // 2 for at in range(40)]
    jobs = [(c, record.round - age) for record in result.history for c, age in record.staleness]
    assert len({*jobs}) == 120 and {client for client, _ in jobs} == {*clients}


def test_late_statistics_do_not_overshoot():
    x = torch.full((8, 1), 100.0) + torch.randn(8, 1, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.BatchNorm1d(1, momentum=1), nn.Linear(1, 2))
    clients = dict.fromkeys(SECONDS, (x, torch.arange(8) % 2))
    result = fl.simulate(model, clients, fl.FedBuff(1), rounds=4, clock=fl.Clock(SECONDS))
    assert_close(result.model[0].running_mean, x.mean(0))


def test_a_resumed_run_has_the_models_that_slow_clients_train_on(tmp_path):
    options = {"clock": fl.Clock(slow=0.2, jitter=0.3), "compress": fl.TopK(0.6), "dropouts": 0.1}
    algorithm, path = fl.FedBuff(2, concurrency=4) + fl.FedAvgM(), tmp_path / "run"
    simulate(algorithm, **options, rounds=7, checkpoint=path)
    resumed = simulate(algorithm, **options, rounds=25, checkpoint=path, resume=True)
    whole = simulate(algorithm, **options, rounds=25)
    assert torch.equal(weights_of(resumed), weights_of(whole))
    assert [(r.clock, r.staleness) for r in resumed.history] == [
        (r.clock, r.staleness) for r in whole.history
    ]
    assert any(r.round > 7 >= r.round - age for r in whole.history for _, age in r.staleness)
    database = sqlite3.connect(path)
    assert 1 <= len(database.execute("SELECT 1 FROM tensors WHERE owner < -2").fetchall()) <= 4
    database.close()


def test_a_synchronous_round_takes_as_long_as_its_slowest_client():
    result = simulate(fl.FedAvg(), clients_per_round=2)
    slowest = [max(SECONDS[cost.client] for cost in record.costs) for record in result.history]
    assert result.history[-1].clock == pytest.approx(sum(slowest)) and len({*slowest}) > 1


def test_a_tenth_of_the_clients_are_always_slow():
    clients = fl.synthetic(clients=20, samples=10)
    options = {"rounds": 150, "clients_per_round": 1, "clock": fl.Clock(slow=0.1), "eval_every": 0}
    result, times = fl.simulate(nn.Linear(60, 10), clients, **options), collections.defaultdict(set)
    for before, record in zip([result.initial, *result.history], result.history, strict=False):
        times[record.costs[0].client].add(record.clock - before.clock)
    assert sorted(map(sorted, times.values())) == [[1]] * 18 + [[10]] * 2


@pytest.mark.parametrize("other", [fl.Scaffold(), fl.Superquantile(), fl.FedBuff()], ids=repr)
def test_an_algorithm_that_needs_one_model_for_all_is_refused(other):
    with pytest.raises(sy.UsageError, match="cannot be asynchronous"):
        simulate(fl.FedBuff() + other)


def test_wrong_options_are_refused():
    with pytest.raises(sy.PrivacyError, match="secret, random sample"):
        simulate(fl.FedBuff(), clock=None, privacy=fl.DifferentialPrivacy())
    with pytest.raises(sy.UsageError, match="no entry for client 'b'"):
        simulate(fl.FedBuff(), clock=fl.Clock({"a": 1}))
    with pytest.raises(sy.UsageError, match="seconds of client 'a'"):
        simulate(fl.FedBuff(), clock=fl.Clock(lambda client: -1))
