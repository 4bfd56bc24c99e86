"""`hushtorch federate --cluster`, on two owners' CSV files."""

import runpy
import sys

import hospital_code
import numpy as np
import pytest
import torch
from hospitals import SECURE, gap, simulate
from parties import Parties

from hushtorch import federated as fl
from hushtorch import zoo
from hushtorch.cli.main import main


@pytest.fixture
def federate(hospitals, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(flags):
        status = main(["federate", "--cluster", str(hospitals.cluster_file()), *flags.split()])
        return status, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("flags", "factory"),
    [
        ("--model hospital_code:mlp --model-name mlp", hospital_code.mlp),
        ("--model-name line", lambda: torch.nn.Linear(4, 3)),
        ("--model mlp --model-name small", lambda: zoo.mlp(3, 4)),
    ],
)
def test_two_owners_train_in_secret(federate, tmp_path, flags, factory):
    usual = "--rounds 3 --epochs 2 --batch-size 5 --lr 0.1 --seed 7 --deadline 60 --save model.pt"
    status, text = federate(f"--hosted patients {flags} {usual}")
    assert status == 0, text
    assert "north (aggregate), south (aggregate)" in text and "secret by alice and north" in text
    torch.manual_seed(7)
    expected = simulate(model=(saved := factory()), owners=["north", "south"], secure=SECURE)
    assert zoo.load_weights(saved, tmp_path / "model.pt").classes == ("ill", "unsure", "well")
    assert gap(saved, expected.model) == 0
    rows = (tmp_path / "metrics/metrics_stat.csv").read_text().splitlines()
    assert rows[-1].startswith(",3,,18,test,")


def test_columns_in_another_order_are_matched_and_saved_by_name(federate, tmp_path):
    flags = "--model-name line --rounds 3 --epochs 2 --batch-size 5 --lr 0.1 --seed 7"
    status, text = federate(f"--hosted shuffled {flags} --save model.pt")
    assert status == 0, text
    torch.manual_seed(7)
    expected = simulate(model=(saved := torch.nn.Linear(4, 3)), secure=SECURE)
    assert zoo.load_weights(saved, tmp_path / "model.pt").columns == (*"abcd",)
    assert gap(saved, expected.model) == 0


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--local 2 --compress quantize:8", {"local": ["2"], "compress": fl.Quantize(8)}),
        ("--algorithm ditto --local 2.bias", {"algorithm": fl.Ditto(), "local": ["2.bias"]}),
    ],
)
def test_an_owners_own_layers_complete_the_shared_model(
    federate, hospitals, capsys, flags, options
):
    usual = "--rounds 3 --epochs 2 --batch-size 5 --lr 0.1 --seed 7 --metrics auc --save model.pt"
    status, text = federate(
        f"--hosted free --model hospital_code:mlp --model-name mlp {flags} {usual}"
    )
    assert status == 0, text
    assert "only the shared model" in text and "hushtorch personal" in text
    torch.manual_seed(7)
    expected = simulate(model=(model := hospital_code.mlp()), metrics="auc", **options)
    assert f"{expected.scores['test'].metrics['auc']:.4f}" in text
    for owner in ("north", "south"):
        config = str(hospitals.config(owner))
        assert main(["personal", "--config", config, "--data", "free", "--save", "own.pt"]) == 0
        assert ", round 3: " in capsys.readouterr().out
        zoo.load_weights(model, "model.pt")
        assert gap(model, expected.model_for(owner)) > 0
        assert not model.load_state_dict(torch.load("own.pt"), strict=False).unexpected_keys
        assert gap(model, expected.model_for(owner)) == 0


def test_fedbuff_steps_without_waiting_for_all(federate):
    flags = "--model-name line --rounds 3 --algorithm fedbuff:buffer=2 --compress topk:0.2"
    status, text = federate(f"--hosted free {flags}")
    assert status == 0, text
    assert "3 rounds of 2 updates, with 3 clients at a time" in text
    assert "mean staleness" in text and "the clients sent" in text


TEXT_CODE = """
import numpy, torch

class Bag(torch.nn.Embedding):
    def __init__(self):
        super().__init__(9, 3)

    def forward(self, input_ids):
        return super().forward(input_ids).mean(1)

def items(path):
    return [dict(zip(("input_ids", "labels"), row)) for row in zip(*numpy.load(path).values())]
"""


@pytest.mark.slow
def test_owners_may_host_tokens_or_their_own_data_sets(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])  # The commands add to it.
    usual = {"path": "texts.npz", "policy": "open", "models": {"bag": "text_code:Bag"}}
    data = {"tokens": usual | {"kind": "tokens"}}
    data["dataset"] = usual | {"kind": "dataset", "loader": "text_code:items"}
    parties = Parties(tmp_path, {"north": {"data": data}})
    ids = np.random.default_rng(0).integers(9, size=(12, 4))
    texts = {"input_ids": ids, "labels": ids[:, 0] % 3}
    np.savez("north/texts.npz", **texts)
    (tmp_path / "north/text_code.py").write_text(TEXT_CODE)
    torch.manual_seed(0)
    model = runpy.run_path("north/text_code.py")["Bag"]()
    expected = fl.simulate(model, {"north": texts}, rounds=2, batched=False).model
    monkeypatch.setattr("hushtorch.cli.worker.log_to_stderr", lambda: None)  # It would outlast us.
    assert main(["worker", "--check", "--config", str(parties.config("north"))]) == 0
    assert "12 items to train on" in capsys.readouterr().out
    with parties:
        for name in data:
            line = ["federate", "--cluster", str(parties.cluster_file()), "--hosted", name]
            assert main(line) == 1 and "name your own" in capsys.readouterr().err
            own = ["--model", "north/text_code.py:Bag", "--rounds", "2", "--save", f"{name}.pt"]
            assert main([*line, *own]) == 0, capsys.readouterr().err
            zoo.load_weights(model, f"{name}.pt")
            assert gap(model, expected) == 0


def test_a_run_in_which_no_round_counted_fails_and_saves_nothing(federate, hospitals, tmp_path):
    with hospitals.logging("south", "is withheld: its 'update' reaches"):
        status, text = federate(
            "--hosted raw --model-name line --rounds 2 --lr 1e3 --save model.pt"
        )
    assert status == 1
    assert "In 2 of 2 rounds: too few reports" in text.splitlines()[-1]
    assert text.count("no round counted") == 1
    assert not any(each.is_file() for each in tmp_path.rglob("*"))


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("", "--cluster needs --hosted"),
        ("--hosted nothing", "named or tagged 'nothing'"),
        ("--hosted free --data synthetic", "--data does not go with --cluster"),
        ("--hosted renamed", "only 'north' has 'd', and only 'south' has 'e'"),
        ("--hosted free --jitter 0", "workers take real time"),
        ("--hosted free --collate-fn absent:pad", "each owner names its own"),
        ("--hosted free --local 2 --save-personal kept", "hushtorch personal"),
        ("--hosted patients --compress topk", "'north' and 'south' lets only secure sums"),
        ("--hosted patients --algorithm fedbuff", "Use --deadline and --quorum"),
        ("--hosted free --dp", "--dp does not go with --cluster"),
        ("--hosted free --model-name line --quorum 4", "the quorum needs 4 clients"),
    ],
)
def test_a_wrong_flag_is_one_line(federate, flags, text):
    status, printed = federate(flags)
    assert status and text in printed.splitlines()[-1]
