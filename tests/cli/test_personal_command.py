"""`hushtorch personal`, on a ledger that the test fills."""

from pathlib import Path

import pytest
import torch

from hushtorch.cli.main import main
from hushtorch.policy.federation.ledger import PRIVATE_STATE, Ledger
from hushtorch.policy.state_folder import StateFolder


@pytest.fixture
def personal(capsys):
    Path("state").mkdir()

    def run(flags, status=0):
        code = main(["personal", "--state", "state", *flags.split()])
        text = "".join(capsys.readouterr())
        assert code == status, text
        return text

    return run


def keep(data, run, round, **state):
    tensors = {name.replace("_", ":"): torch.tensor(value) for name, value in state.items()}
    Ledger(StateFolder(Path("state")).ledger_file).remember(data, run, round, tensors)


def saved():
    return {name: each.item() for name, each in torch.load("own.pt").items()}


def test_the_latest_run_is_the_default_and_others_can_be_chosen(personal):
    keep("rows", 0xB, 4, local_a=1, residual_update=9)
    keep("rows", 0xB, 5, local_a=2, residual_update=9)
    keep("rows" + PRIVATE_STATE, 0xA, 2, local_a=3, personal_a=4, personal_b=5)
    keep("rows", 0xC, 7, control=9)
    keep("others", 0xD, 1, local_a=6)
    Path("own.pt").touch(0o644)
    text = personal("--data rows --save own.pt")
    assert "0000000a, round 2" in text and "DP-SGD" in text and "latest of 2 runs" in text
    assert saved() == {"a": 4, "b": 5} and Path("own.pt").stat().st_mode & 0o777 == 0o600
    lines = personal("--data rows --list").splitlines()
    assert len(lines) == 2 and lines[1] == "0000000b    rounds 4 and 5: a"
    assert "--round 4" in personal("--data rows --save own.pt --run 0000000b")
    assert saved() == {"a": 2}
    personal("--data rows --save own.pt --run 0000000b --round 4")
    assert saved() == {"a": 1}
    assert "no round 9" in personal("--data rows --save own.pt --round 9", 1)
    assert "choose from 0000000a, 0000000b" in personal("--data rows --save own.pt --run c", 1)
    assert "but does for 'others', 'rows'" in personal("--data tag --save own.pt", 1)


def test_an_owner_with_no_layers_is_told_how_to_get_some(personal):
    assert "--local or --algorithm ditto" in personal("--data rows --save own.pt", 1)
    assert not any(Path("state").iterdir()) and not Path("own.pt").exists()
