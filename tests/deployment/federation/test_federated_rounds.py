"""Rounds over real workers give the simulator's results."""

import functools

import hospital_code
import pytest
import torch
from hospitals import OWNERS, SECURE, connect, first_model, gap, simulate, train

import hushtorch as sy
from hushtorch import federated as fl

SETTINGS = {"krum": {"f": 0}, "trimmedmean": {"fraction": 0.34}, "fedprox": {"mu": 1.0}}
SEE_CLIENTS = {"rfa", "median", "trimmedmean", "krum", "superquantile"}
SYNCHRONOUS = [name for name in fl.ALGORITHMS if name != "fedbuff"]


def algorithms(names):
    """One of each kind is quick: plain, with two exchanges, with clients' state, and robust."""
    quick = {"fedavg", "fedsvrg", "scaffold", "median"}
    cases = [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in names]
    return pytest.mark.parametrize("name", cases)


def assert_same_history(result, expected):
    assert result.scores.keys() == expected.scores.keys() != set()
    for name, scores in result.scores.items():
        other = expected.scores[name]
        assert (scores.samples, scores.accuracy) == (other.samples, pytest.approx(other.accuracy))
        assert scores.loss == pytest.approx(other.loss, abs=1e-6)
        assert [each.client for each in scores.clients or ()] == [
            each.client for each in other.clients or ()
        ]
    for record, other in zip(result.history, expected.history, strict=True):
        assert (record.participants, record.costs) == (other.participants, other.costs)
        assert record.loss == pytest.approx(other.loss, abs=1e-6)


@algorithms(SYNCHRONOUS)
def test_each_algorithm_gives_the_simulators_weights(session, name):
    algorithm = fl.ALGORITHMS[name](**SETTINGS.get(name, {}))
    result, expected = train(session, algorithm), simulate(algorithm)
    assert gap(result.model, expected.model) == 0 < gap(result.model, first_model())
    assert_same_history(result, expected)


@algorithms(name for name in SYNCHRONOUS if name not in SEE_CLIENTS)
def test_each_algorithm_gives_the_simulators_weights_in_secret(session, name):
    algorithm = fl.ALGORITHMS[name](**SETTINGS.get(name, {}))
    result = train(session, algorithm, data="pooled", secure=SECURE)
    expected = simulate(algorithm, secure=SECURE)
    assert gap(result.model, expected.model) == 0 < gap(result.model, first_model())
    assert_same_history(result, expected)
    assert result.scores["test"].clients is None and result.history[-1].costs is None


@pytest.mark.parametrize("secure", [None, SECURE])
def test_sampled_clients_keep_their_state_and_a_resume_changes_no_bit(hospitals, secure, tmp_path):
    algorithm, options = fl.Scaffold() + fl.FedAvgM(), {"clients_per_round": 2, "secure": secure}
    with connect(hospitals) as session:
        train(session, algorithm, **options, rounds=3, checkpoint=tmp_path / "run")
    with connect(hospitals) as session:
        result = train(
            session, algorithm, **options, rounds=6, checkpoint=tmp_path / "run", resume=True
        )
    assert gap(result.model, simulate(algorithm, **options, rounds=6).model) == 0


def test_buffers_dropout_frozen_layers_and_the_owners_own_code(session):
    model = first_model(hospital_code.busy)
    model[0].requires_grad_(False)
    options = {
        "model": model,
        "algorithm": hospital_code.Anchored(0.5) + fl.FedAdam(),
        "loss": hospital_code.smoothed,
        "optimizer": functools.partial(torch.optim.Adam, betas=(0.8, 0.9)),
        "lr": lambda round: 0.05 / round,
    }
    result = train(session, model_name="busy", **options)
    assert gap(result.model, simulate(**options).model) == 0
    assert torch.equal(result.model[0].weight, model[0].weight)
    assert result.model[1].running_mean.any()


def test_a_list_of_workers_and_a_tag_and_a_zoo_model(session):
    model, owners = first_model(lambda: torch.nn.Linear(4, 3)), OWNERS[::-1][:2]
    result = train([session[each] for each in owners], model=model, model_name="line", data="#free")
    assert gap(result.model, simulate(model=model, owners=owners).model) == 0


def test_an_owner_sends_one_aggregator_its_numbers_and_the_other_a_key(session):
    with sy.traffic() as traffic:
        train(session, data="pooled", secure=SECURE, rounds=1, eval_every=0)
    numbers = sum(each.numel() for each in first_model().parameters()) + 2  # The loss, the size.
    assert 3 * 8 * numbers < traffic.bytes < 3 * 8 * numbers + 5 * 500


class Unsendable(fl.FedAvg):
    def __init__(self, table):
        self.table = table


def undeclared():
    algorithm = fl.FedSVRG()
    algorithm.reports = ("update",)
    return algorithm


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"data": "nothing"}, "no worker has a data set named or tagged 'nothing'"),
        ({"model_name": None}, "name one of them"),
        ({"model": torch.nn.Linear(4, 3)}, "other layers than this one: it has no weight"),
        ({"privacy": fl.DifferentialPrivacy()}, "for fl.simulate alone"),
        ({"quorum": 4}, "the quorum needs 4 clients"),
        ({"deadline": 0}, "deadline must be"),
        ({"loss": lambda output, y: 0}, "look the loss up by its name"),
        ({"algorithm": Unsendable({})}, "must be a number, a string"),
        ({"algorithm": undeclared()}, "which it does not declare"),
        ({"algorithm": fl.Median(), "secure": SECURE}, "each client's own update"),
    ],
)
def test_what_cannot_work_is_refused(session, options, text):
    with pytest.raises(sy.HushError, match=text):
        train(session, **options)


def test_virtual_workers_are_pointed_to_the_simulator():
    with pytest.raises(sy.UsageError, match=r"use fl\.simulate"):
        train([sy.VirtualWorker(id="alice")])
