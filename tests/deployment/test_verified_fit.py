"""`fit` as an analysis that real owners verify, with a privacy budget and without one."""

import functools
import json
from collections import OrderedDict

import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from parties import Parties
from torch import nn

import hushtorch as sy
from hushtorch.accounting import GaussianMechanism
from hushtorch.cli.main import main
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import PrivacyBudget
from hushtorch.training.private import dp_sgd
from hushtorch.training.verified import claiming

pytestmark = pytest.mark.slow
OWNERS, ROWS = ("north", "south"), 400
BUDGET = {"epsilon": 30.0, "delta": 1e-5}
SCHEMA = [
    {"name": "age", "type": "integer", "constraints": {"minimum": 0, "maximum": 120}},
    {"name": "income", "type": "number"},
    {"name": "ward", "type": "string", "categories": ["a", "b", "rare"]},
    {"name": "ill", "type": "string", "categories": ["no", "yes"]},
]
QUICK = {"label": "ill", "epochs": 2, "batch_size": 320, "lr": 1.0}
RAW = QUICK | {"epochs": 1, "batch_size": None, "standardise": False, "privacy": sy.Privacy(8)}


def frame_of(seed):
    random = np.random.default_rng(seed)
    age, income = random.integers(20, 90, ROWS), random.normal(50_000, 12_000, ROWS).round()
    ill = np.where((age - 55) / 20 > (income - 50_000) / 12_000, "yes", "no")
    frame = pd.DataFrame({"age": age, "income": income, "ward": ["a", "b"] * 200, "ill": ill})
    frame.loc[::40, "income"], frame.loc[3::50, "ill"], frame.loc[7, "ward"] = None, None, "rare"
    return frame


def accuracy(model):
    frame = frame_of(9).dropna()
    return (np.array(model.classes)[sy.predict(model, frame).argmax(1)] == frame["ill"]).mean()


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root, workers = tmp_path_factory.mktemp("fit"), {"dealer": {}}
    (root / "schema.json").write_text(json.dumps({"fields": SCHEMA}))
    for seed, name in enumerate(OWNERS):
        frame_of(seed).to_csv(root / f"{name}.csv", index=False)
        plain = {"path": root / f"{name}.csv", "schema": root / "schema.json", "allow": ["fit"]}
        plain |= {"holders": [*OWNERS], "dealer": "dealer"}
        data = {name: plain | {"privacy": BUDGET} for name in ("noisy", "other")}
        data |= {"plain": plain, "tight": plain | {"privacy": {"epsilon": 1.0}}}
        workers[name] = {"version": 2, "data": data}
    with Parties(root, workers, holders=[*OWNERS], dealer="dealer") as started:
        yield started


@pytest.fixture
def asked(parties):
    """Every request is refused."""
    with parties.answering(*OWNERS, approves=False) as requests:
        yield requests


@pytest.fixture
def hospitals(parties, asked):
    with sy.connect(parties.cluster_file()) as cluster:
        yield cluster


def spent(parties, data):
    ledger = BudgetLedger(parties.root / "north" / "north-state")
    return ledger.spent(data, PrivacyBudget(**BUDGET))


def test_a_private_run_leaves_unasked_and_is_logged_and_charged_once(parties, hospitals, asked):
    layers = [("hidden", nn.LazyLinear(8)), ("norm", nn.LayerNorm(8)), ("relu", nn.ReLU(True))]
    model = nn.Sequential(
        OrderedDict([*layers, ("drop", nn.Dropout(0.1)), ("out", nn.Linear(8, 2))])
    )
    before, options = len(parties.releases("south")), QUICK | {"epochs": 5, "lr": 0.1}
    result = sy.fit(
        model,
        hospitals.table("noisy"),
        optimizer=torch.optim.Adam,
        class_weight="balanced",
        test=0.2,
        privacy=sy.Privacy(15),
        **options,
    )
    assert 14.8 < result.epsilon <= 15
    assert result.history[-1].accuracy > 0.6
    result.reveal()
    trained = sy.decrypt(result.model)
    assert trained.model.hidden.weight.shape == (8, 8)
    assert accuracy(trained) > 0.7
    (entry,) = [each for each in parties.releases("south")[before:] if each["event"] != "shared"]
    assert "to 'ill' by DP-SGD, for 5 epochs" in json.dumps(entry)
    assert spent(parties, "noisy") == pytest.approx(result.epsilon, rel=1e-6)
    assert asked == []


def test_a_run_past_the_budget_is_refused_before_any_work(parties, hospitals, monkeypatch):
    monkeypatch.setattr(dp_sgd, "train", None)
    with pytest.raises(sy.PrivacyError, match="past its privacy budget"):
        sy.fit(nn.LazyLinear(2), hospitals.table("tight"), **RAW)
    assert spent(parties, "tight") == 0


def test_less_noise_than_was_claimed_is_not_released(parties, hospitals, asked, monkeypatch):
    honest, before = dp_sgd.train, spent(parties, "other")

    def quieter(*arguments):
        *others, plan = arguments
        true = plan.gradients
        false = GaussianMechanism(true.noise_multiplier / 2, true.sampling_rate, true.steps)
        return honest(*others, msgspec.structs.replace(plan, gradients=false))

    monkeypatch.setattr(dp_sgd, "train", quieter)
    with pytest.raises(sy.PrivacyError):
        sy.fit(nn.LazyLinear(2), hospitals.table("other"), **RAW)
    assert asked
    assert spent(parties, "other") == before


def test_divergence_raises_though_there_is_no_alarm(hospitals, asked):
    with pytest.raises(sy.RangeError, match=r"left out.*standardise=True"):
        sy.fit(nn.LazyLinear(2), hospitals.table("other"), **RAW)
    assert asked == []


def test_a_model_of_ones_own_trains_and_asks_a_person(hospitals, asked, caplog):
    class Own(nn.Linear):
        pass

    result = sy.fit(Own(8, 2), hospitals.table("other"), **RAW)
    assert "a person must approve it: the model has a Own" in caplog.text
    assert asked == []
    with pytest.raises(sy.PrivacyError):
        result.reveal(result.model)
    assert asked


def test_a_run_with_no_noise_under_a_budget_is_told_what_to_pass(hospitals, caplog):
    sy.fit(nn.LazyLinear(2), hospitals.table("noisy"), label="ill", batch_size=None)
    assert "pass privacy=sy.Privacy(epsilon=10)" in caplog.text


def test_with_no_budget_a_run_leaves_unasked_and_rare_inputs_have_no_weight(hospitals, asked):
    options = QUICK | {"batch_size": 159, "test": 0.2}  # The last 4 rows join the batch before.
    result = sy.fit(nn.LazyLinear(2), hospitals.table("plain"), **options)
    assert result.epsilon is None
    assert result.history[-1].auc > 0.9
    (trained,) = result.reveal(result.model)
    assert accuracy(trained) > 0.8
    used = dict(zip(trained.encoding.names, trained.model.weight.any(0).tolist(), strict=True))
    assert [name for name in used if not used[name]] == ["age=missing", "ward=rare", "ward=missing"]
    assert asked == []


@pytest.mark.parametrize(
    ("width", "options", "reason"),
    [
        (2, {"batch_size": 5}, "fewer than 10 rows"),
        (2, {"test": 0.005}, "fewer than 10 rows"),
        (40, {}, "over a third of its 800 training rows"),
        (2, {"optimizer": functools.partial(torch.optim.SGD, weight_decay=1.0)}, "weight_decay"),
        (2, {"dropout": 0.99}, "its dropout leaves"),
        (2, {"class_weight": [1, 1000]}, "over 100 times"),
    ],
)
def test_the_owner_holds_a_run_with_no_budget_to_its_terms(
    hospitals, monkeypatch, caplog, width, options, reason
):
    monkeypatch.setattr("hushtorch.training.fitting.place", lambda *given: 1 / 0)
    options = QUICK | options
    dropout = nn.Dropout(options.pop("dropout", 0.0))
    model = nn.Sequential(nn.LazyLinear(width), dropout, nn.Linear(width, 2))
    with pytest.raises(ZeroDivisionError):  # It went on to the loop that asks a person.
        sy.fit(model, hospitals.table("plain"), **options)
    assert reason in caplog.text


def test_a_script_that_skips_those_terms_is_asked(hospitals, asked, monkeypatch):
    monkeypatch.setattr(claiming.analysis.Fit, "why_disclosive", lambda *given: None)
    with pytest.raises(sy.PrivacyError):
        sy.fit(nn.LazyLinear(2), hospitals.table("plain"), **QUICK | {"epochs": 1, "test": 0.005})
    assert "fewer than 10 rows" in str(asked[0][1])


@pytest.mark.parametrize(
    "flags", [["--hosted", "noisy", "--epsilon", "12", "--lr", "1"], ["--hosted", "plain"]]
)
def test_the_command_goes_the_same_way(parties, asked, tmp_path, flags):
    (tmp_path / "own.py").write_text("from torch import nn\nmake = lambda: nn.Linear(8, 2)")
    files = ["--save", tmp_path / "w.safetensors", "--json", tmp_path / "r.json"]
    files += ["--model", f"{tmp_path / 'own.py'}:make", "--cluster", parties.cluster_file()]
    loop = ["--label", "ill", "--epochs", "3", "--batch-size", "320", "--lr", "0.5"]
    assert main(["train", *map(str, files), *loop, *flags]) == 0
    results = json.loads((tmp_path / "r.json").read_text())
    assert results["accuracy"] > 0.6
    assert ("--epsilon" in flags) == (11.8 < results.get("privacy", {}).get("epsilon", 0) <= 12)
    frame_of(9).dropna().to_csv(tmp_path / "new.csv", index=False)
    infer = ["--load", files[1], "--dataset", tmp_path / "new.csv", "--public", *files[2:6]]
    assert main(["infer", *map(str, infer)]) == 0
    assert json.loads((tmp_path / "r.json").read_text())["accuracy"] > 0.7
    assert asked == []
