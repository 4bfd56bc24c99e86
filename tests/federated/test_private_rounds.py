"""Secure aggregation and differential privacy."""

import contextlib
import math
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import regression
import torch
from regression import CLIENTS, START, batches_of, updates, weights_of
from scipy import stats
from torch import nn
from torch.testing import assert_close

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch.federated.aggregation import privacy, secure
from hushtorch.federated.aggregation.accountant import epsilon_after
from hushtorch.federated.aggregation.rows import RowRing
from hushtorch.federated.processes import ProcessGroup

SECURE = fl.SecureAggregation("x", "y", "z")
MEANS = [fl.FedAvg(), fl.FedDANE(), fl.Scaffold() + fl.FedYogi(), fl.FedNova(), fl.FineTune()]


@pytest.fixture
def received(monkeypatch):
    """What each aggregator is sent, and what it gives out."""
    log, total, sum_shares = [], secure.SecureSum.total, RowRing.sum_shares

    def tapped_total(self, noise=None):
        log.extend({slot: t.clone() for slot, t in parts.items()} for parts in self.received)
        waiting[:] = log[-len(self.received) :]
        return total(self, noise)

    def tapped_sum_shares(ring, parts, is_first):
        share = sum_shares(ring, parts, is_first)
        waiting.pop(0)["released"] = share.clone()
        return share

    waiting = []
    monkeypatch.setattr(secure.SecureSum, "total", tapped_total)
    monkeypatch.setattr(RowRing, "sum_shares", tapped_sum_shares)
    return log


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(privacy, "secret_normal", lambda count: torch.zeros(count))


@pytest.mark.parametrize("algorithm", MEANS, ids=repr)
def test_secure_aggregation_gives_the_plain_result_and_no_clients_metrics(algorithm):
    options = {"clients_per_round": 4, "eval_every": None, "eval_sets": ["train"]}
    hidden = regression.simulate(algorithm, secure=SECURE, **options)
    plain = regression.simulate(algorithm, **options)
    assert_close(weights_of(hidden), weights_of(plain), rtol=0, atol=1e-6)
    assert hidden.history[-1].loss == pytest.approx(plain.history[-1].loss)
    scores = hidden.scores["train"]
    assert (scores.samples, scores.loss) == pytest.approx((30, plain.scores["train"].loss))
    assert scores.clients is scores.loss_percentiles is hidden.history[-1].costs is None


def test_a_secure_score_does_not_hide_a_nan():
    spoilt = CLIENTS | {"b": (CLIENTS["b"][0] * torch.nan, CLIENTS["b"][1])}
    result = regression.simulate(None, spoilt, secure=SECURE, eval_every=1, eval_sets=["train"])
    assert (result.scores["train"].samples, math.isnan(result.scores["train"].loss)) == (30, True)
    assert regression.simulate(secure=SECURE, eval_every=1).scores == {}


def test_an_aggregator_sees_only_noise(received):
    clients = dict.fromkeys("abc", (torch.zeros(2, 4000), torch.zeros(2, dtype=torch.int64)))
    for _ in range(2):
        fl.simulate(nn.Linear(4000, 2), clients, rounds=1, secure=SECURE, eval_every=0)
    parts = [part for seen in received for part in seen.values()]
    assert len({tuple(part[:2].tolist()) for part in parts}) == len(parts) == 2 * 3 * 4
    for part in (part for part in parts if len(part) > 2):  # The others are keys.
        for place in part.numpy().view(np.uint8).reshape(-1, 8).T:
            assert stats.chisquare(np.bincount(place, minlength=256)).pvalue > 1e-10


def test_the_aggregators_agree_on_who_survived(received):
    options = {"dropouts": 0.3, "seed": 3, "rounds": 1}
    hidden, plain = regression.simulate(secure=SECURE, **options), regression.simulate(**options)
    assert len({frozenset(seen) for seen in received}) > 1
    assert hidden.history[0].participants == 5 - len(hidden.history[0].dropouts) >= 3
    assert_close(weights_of(hidden), weights_of(plain), rtol=0, atol=1e-6)


def test_nothing_is_revealed_below_the_quorum(received):
    result = regression.simulate(secure=fl.SecureAggregation("x", "y", quorum=5), stragglers=0.2)
    assert torch.equal(weights_of(result), START)
    assert "below the quorum of 5" in result.history[0].skipped
    assert received
    assert not any("released" in seen for seen in received)


def test_a_secure_sum_is_opened_once():
    total = secure.SecureSum(aggregators=2, quorum=2, processes=ProcessGroup(), slots=3)
    total.add(range(3), torch.arange(3)[:, None], RowRing(1))
    assert total.total() == 3
    del total.received[0][2]
    with pytest.raises(sy.PrivacyError, match="second sum"):
        total.total()


@pytest.mark.parametrize("attack", ["nan", lambda report, _: report + 1e15])
def test_a_client_withholds_a_report_that_would_spoil_the_sum(attack):
    hidden = regression.simulate(secure=SECURE, corrupted=0.2, attack=attack)
    plain = regression.simulate(corrupted=0.2, attack="nan")
    assert len(hidden.history[0].rejected) == 1
    assert_close(weights_of(hidden), weights_of(plain), rtol=0, atol=1e-6)


@pytest.mark.parametrize("secure", [None, SECURE])
def test_clipping_bounded_weights_and_a_fixed_divisor(noiseless, secure):
    (batches,) = batches_of(rounds=1, dropouts=0.3, seed=3)
    by_client = updates(START, batches)
    assert len(by_client) < 5
    assert min(map(torch.norm, by_client.values())) < 1 < max(map(torch.norm, by_client.values()))
    total = sum(min(1, len(CLIENTS[c][1]) / 6) * u / max(1, u.norm()) for c, u in by_client.items())
    private = fl.DifferentialPrivacy(clip=1, weight_cap=6)
    result = regression.simulate(privacy=private, secure=secure, rounds=1, dropouts=0.3, seed=3)
    assert_close(weights_of(result), START + total / 5, rtol=0, atol=1e-8)


@pytest.mark.filterwarnings("ignore::hushtorch.DataWarning")
def test_one_clients_samples_move_the_sum_by_the_clip_at_most_whatever_the_faults(noiseless):
    clients = {f"{name}{copy}": each for copy in range(10) for name, each in CLIENTS.items()}
    options = {"stragglers": 0.3, "dropouts": 0.3, "corrupted": 0.3, "clients_per_round": 50}
    options |= {"privacy": fl.DifferentialPrivacy(clip=0.1), "rounds": 1}
    whole = regression.simulate(fl.FedProx(), clients, **options)
    moves = []
    for name in "a0", "b0", "c0":
        emptied = clients | {name: tuple(each[:0] for each in clients[name])}
        without = regression.simulate(fl.FedProx(), emptied, **options)
        moves.append((weights_of(whole) - weights_of(without)).norm() * 50)
        assert whole.epsilon == without.epsilon
    assert 0.099 < max(moves) <= 0.1  # Some of them took part, and were clipped.


def test_a_weight_cap_does_not_shrink_the_loss(noiseless):
    private = fl.DifferentialPrivacy(weight_cap=1000, bounds={"loss": 100})
    (record,) = regression.simulate(privacy=private, rounds=1, lr=0).history
    assert record.loss == pytest.approx(np.mean([regression.loss(START, c) for c in CLIENTS]))


class Gathering(fl.Algorithm):
    def exchange(self, round):
        round.state.update(round.gather(self.report))
        return round.state["update"]

    def report(self, clients):
        clients.train()
        return {"update": clients.update * 1e6, "other": clients.full_gradient() * 1e6}


def test_one_client_moves_each_part_and_the_buffers_by_its_bound_at_most(noiseless):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    model.register_buffer("constant", torch.ones(2))
    clients = {0: (1e3 + torch.randn(8, 4), torch.randint(2, (8,)))}
    private = fl.DifferentialPrivacy(clip=0.5, bounds={"other": 2, "loss": 1e-3})
    result = fl.simulate(model, clients, Gathering(), rounds=1, privacy=private)
    norm = result.model[0]
    moved = torch.cat([norm.running_mean, norm.running_var - 1])
    sizes = [result.state["update"].norm(), result.state["other"].norm(), moved.norm()]
    assert [*sizes, result.history[0].loss] == pytest.approx([0.5, 2, 0.5, 1e-3], rel=1e-5)
    assert norm.num_batches_tracked == 0


@pytest.mark.parametrize(("secure", "copies"), [(None, 1), (SECURE, 3)])
def test_noise_leaves_no_variance_below_its_own_deviation(secure, copies):
    model = nn.Sequential(nn.BatchNorm1d(200), nn.Linear(200, 2))
    clients = dict.fromkeys("abcd", (torch.randn(8, 200), torch.randint(2, (8,))))
    private = fl.DifferentialPrivacy(clip=1, noise_multiplier=2, bounds={"buffers": 3})
    result = fl.simulate(model, clients, rounds=2, privacy=private, secure=secure)
    assert result.model[0].running_var.min().item() == pytest.approx(3 * 2 / 4 * copies**0.5)


def test_buffers_that_share_the_updates_bound_come_with_a_warning():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).double()
    with pytest.warns(sy.DataWarning, match="move by at most 0.5 a round"):
        regression.simulate(start=model, privacy=fl.DifferentialPrivacy(clip=0.5))


@pytest.mark.slow
def test_the_accountant_prints_nothing_and_leaves_logging_alone():
    program = """
import logging
from hushtorch.federated.aggregation.privacy import Accountant, DifferentialPrivacy
accountant = Accountant(DifferentialPrivacy(), 1 / 3)
accountant.rounds[1] = 5
print(accountant.epsilon(), logging.root.handlers, logging.getLogger("absl").disabled)
"""
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    epsilon, rest = ran.stdout.split(" ", 1)
    assert (rest, ran.stderr) == ("[] False\n", "")
    assert float(epsilon) == reference_epsilon(1 / 3, 1, 5)


@pytest.mark.parametrize(("secure", "copies"), [(None, 1), (SECURE, 3)])
@pytest.mark.parametrize("dropouts", [0, 1])
def test_the_noise_is_gaussian_of_the_stated_size_whatever_the_seed(secure, copies, dropouts):
    model = nn.Linear(10_000, 2)
    model.register_buffer("constant", torch.ones(2))
    clients = dict.fromkeys("abcd", (torch.ones(1, 10_000), torch.ones(1).long()))
    options = {"privacy": fl.DifferentialPrivacy(3, 2), "secure": secure, "dropouts": dropouts}
    first, second = (fl.simulate(model, clients, rounds=1, lr=0, **options).model for _ in range(2))
    noises = [(each.weight - model.weight).detach().flatten() for each in (first, second)]
    for noise in noises:
        assert stats.kstest(noise / (3 * 2 / 4 * copies**0.5), "norm").pvalue > 1e-9
    assert stats.pearsonr(*noises).pvalue > 1e-9
    assert first.constant.tolist() == [1, 1]


def test_sampling_is_poisson_and_ignores_the_seed():
    class Loads(dict):
        def __getitem__(self, client):
            loaded[-1].append(client)
            return super().__getitem__(client)

    clients, runs = Loads.fromkeys(range(40), CLIENTS["b"]), []
    for _ in range(2):
        loaded = [[]]
        options = {"rounds": 60, "clients_per_round": 10, "on_round": lambda _: loaded.append([])}  # noqa: B023
        regression.simulate(clients=clients, privacy=fl.DifferentialPrivacy(), **options)
        runs.append(loaded[1:-1])
    counts = [len(each) for run in runs for each in run]
    assert runs[0] != runs[1]
    assert stats.binomtest(sum(counts), 120 * 40, 0.25).pvalue > 1e-9
    assert 2.5 < np.var(counts) < 16  # A binomial's is 7.5, and a fixed cohort's 0.


def reference_epsilon(rate, multiplier, rounds):
    """test_accountant.py checks this function against independent oracles."""
    return epsilon_after({multiplier: rounds}, rate, 1e-5)


@pytest.mark.parametrize(
    ("algorithm", "bounds", "parts"),
    [
        (fl.FedAvg(), {}, 1),
        (fl.FedAvg(), {"loss": 1}, 2),
        (fl.FedSVRG(), {}, 2),
        (fl.Scaffold(), {"loss": 1}, 3),
        (fl.FedNova(), {"steps": 8}, 2),
    ],
)
def test_epsilon_counts_every_part_that_leaves(algorithm, bounds, parts):
    private = fl.DifferentialPrivacy(noise_multiplier=3, bounds=bounds)
    result = regression.simulate(algorithm, privacy=private, clients_per_round=2)
    expected = [reference_epsilon(0.4, 3 / math.sqrt(parts), rounds) for rounds in (1, 2, 3)]
    assert [record.epsilon for record in result.history] == pytest.approx(expected)


def test_epsilon_survives_a_resume(tmp_path):
    options = {"privacy": fl.DifferentialPrivacy(), "checkpoint": tmp_path / "run"}
    regression.simulate(fl.FedSVRG(), rounds=2, clients_per_round=2, **options)
    result = regression.simulate(
        fl.FedSVRG(), rounds=5, clients_per_round=2, resume=True, **options
    )
    assert result.epsilon == pytest.approx(reference_epsilon(0.4, 0.5**0.5, 5))


def test_a_checkpoint_with_renyi_epsilons_resumes_with_all_of_its_rounds_counted(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "run")) as database:
        database.executescript(Path(__file__).with_name("private_checkpoint_1.sql").read_text())
    options = {"privacy": fl.DifferentialPrivacy(), "checkpoint": tmp_path / "run", "resume": True}
    result = regression.simulate(fl.FedSVRG(), rounds=5, clients_per_round=2, **options)
    assert result.history[1].epsilon == pytest.approx(8.127248)
    assert result.epsilon == pytest.approx(reference_epsilon(0.4, 0.5**0.5, 5))


def test_a_checkpoint_with_clients_own_state_comes_with_a_warning(tmp_path):
    with pytest.warns(sy.DataWarning, match="guard it"):
        regression.simulate(fl.Scaffold(), secure=SECURE, checkpoint=tmp_path / "run")


def test_the_history_shows_nothing_of_who_trained_or_on_what():
    clients = fl.Clients(CLIENTS, test=CLIENTS)
    options = {"eval_every": 1, "stragglers": 0.3, "corrupted": 0.2, "attack": "nan"}
    result = regression.simulate(clients=clients, privacy=fl.DifferentialPrivacy(), **options)
    for record in result.history:
        assert record.loss is record.participants is record.rejected is record.stragglers is None
        assert record.costs is record.scores["test"].clients is None
        assert ([*record.scores], record.seconds) == (["test"], None)
    assert weights_of(result).isfinite().all()


PRIVATE = {"privacy": fl.DifferentialPrivacy()}


@pytest.mark.parametrize(
    ("algorithm", "options", "reason"),
    [
        (fl.Median(), {"secure": SECURE}, "each client's own update"),
        (fl.FedProx() + fl.RFA(), PRIVATE, "each client's own update"),
        (fl.Superquantile(), {"secure": SECURE}, "each client's own answer"),
        (fl.Superquantile(), PRIVATE, "each client's own answer"),
        (fl.FineTune(), PRIVATE, "trained with no noise"),
        (fl.FedAvg(), PRIVATE | {"eval_sets": ["train"]}, "with no noise"),
        (fl.FedAvg(), PRIVATE | {"secure": fl.SecureAggregation(1, 2, quorum=2)}, "quorum out"),
        (fl.FedNova(), PRIVATE, "bound of its own"),
        (fl.FedAvg(), {"secure": SECURE, "clients_per_round": 2}, "quorum needs 3"),
    ],
)
def test_what_cannot_be_private_is_refused(algorithm, options, reason):
    with pytest.raises(sy.HushError, match=reason):
        regression.simulate(algorithm, **options)


def test_bad_settings():
    for names in [["x"], ["x", "x"], ["x", "y", "x"]]:
        with pytest.raises(sy.UsageError, match="two or more different"):
            fl.SecureAggregation(*names)
    with pytest.raises(sy.UsageError, match="noise_multiplier"):
        fl.DifferentialPrivacy(noise_multiplier=0)
