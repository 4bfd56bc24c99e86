"""`hushtorch federate --cluster`, on two owners' CSV files."""

import hospital_code
import pytest
import torch
from hospitals import SECURE, gap, simulate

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
        ("--hosted free --dp", "--dp does not go with --cluster"),
        ("--hosted free --model-name line --quorum 4", "the quorum needs 4 clients"),
    ],
)
def test_a_wrong_flag_is_one_line(federate, flags, text):
    status, printed = federate(flags)
    assert status and text in printed.splitlines()[-1]
