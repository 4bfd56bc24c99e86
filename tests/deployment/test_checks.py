"""`--check` fails on what cannot work, and warns of what has no effect. Both still start."""

import signal
import sys

import pytest
import torch
from parties import Parties, toml

from hushtorch.cli.main import main
from hushtorch.deployment import checks, keys, probe
from hushtorch.deployment.config_files import read_setup
from hushtorch.errors import ConfigError
from hushtorch.zoo import save_weights

PATIENTS = {
    "path": "rows.csv",
    "classes": ["ill", "well"],
    "holders": ["north", "south"],
    "dealer": "dealer",
    "policy": "aggregate",
    "owners": ["north", "south"],
    "at_least": 2,
    "models": {"own": "checked_nets:risk", "plain": "mlp"},
    "plans": {"totals": "checked_nets:totals"},
}
PEERS = {"south": {"address": "127.0.0.1:8778"}, "dealer": {}, "east": {}}
NO_HOLDER = {"holders": ["south", "east"]}
WEIGHTS = {"path": "model.pt", "kind": "weights", "holders": ["north", "south"], "dealer": "dealer"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("checks")
    for name in ("north", "analyst", *PEERS):
        keys.make_keys(name, made)
    (made / "rows.csv").write_text("a,y\n1,ill\n2,well\n")
    (made / "checked_nets.py").write_text("def risk(): ...\ndef totals(x): ...\nRATE = 0.1\n")
    (made / "checked_broken.py").write_text("import a_package_that_is_missing\n")
    save_weights(torch.nn.Linear(1, 2), made / "model.pt")
    yield made
    sys.modules.pop("checked_nets", None)


@pytest.fixture
def check(folder, capsys):
    """Gives whether it passed, and what it said."""

    def run(patients=None, **changes):
        config = {"name": "north", "coordinators": {"analyst": {}}, "peers": PEERS}
        config["data"] = {"patients": PATIENTS | (patients or {})}
        path = folder / "worker.toml"
        path.write_text(toml(config | changes))
        setup = read_setup(path)  # A worker starts with each of these configs.
        try:
            checks.require_no_mistakes(setup, path)
        except ConfigError as error:
            return False, str(error)
        return True, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"patients": NO_HOLDER | {"dealer": "bank", "owners": ["north", "clinic"]}},
        {"patients": NO_HOLDER | {"dealer": "north"}, "coordinators": {"north": {}}},
        {"coordinators": {"analyst": {}, "dealer": {}}},
        {"data": {"model": WEIGHTS}, "state": "not/made/yet"},
    ],
)
def test_a_config_that_can_work_passes_in_silence(check, changes):
    assert check(**changes) == (True, "")


@pytest.mark.parametrize(
    ("changes", "texts"),
    [
        ({"patients": {"dealer": "deeler"}}, ["patients.dealer: 'deeler' is unknown", "'dealer'?"]),
        ({"patients": {"dealer": "analyst"}}, ["Add [peers.analyst]", "the only coordinator"]),
        ({"patients": {"dealer": ""}}, ["dealer: '' cannot name a party"]),
        ({"patients": NO_HOLDER | {"dealer": "the dealer"}}, ["cannot name a party"]),
        ({"patients": {"owners": ["north", "South"]}}, ["owners: 'South' is unknown", "'south'?"]),
        ({"patients": {"models": {"m": "logreg"}}}, ["models.m: write", "'log_reg'?"]),
        ({"patients": {"models": {"m": "checked_nets.py:risk"}}}, ['as in "nets:risk"']),
        ({"patients": {"models": {"m": "checked_nets:riks"}}}, ["no attribute 'riks'"]),
        ({"patients": {"plans": {"p": "mlp"}}}, ['plans.p: write "module:name"']),
        ({"patients": {"plans": {"p": "checked_nets:RATE"}}}, ["is a float"]),
        ({"patients": {"algorithms": {"A": "checked_broken:A"}}}, ["a_package_that_is_missing"]),
        ({"data": {"m": {k: WEIGHTS[k] for k in ("path", "kind", "holders")}}}, ["m.dealer"]),
        ({"peers": PEERS | {"east": {"address": "127.0.0.1:0"}}}, ["east.address: port 0"]),
        ({"inbox": "rows.csv/inbox"}, ["inbox: ", "is a file"]),
    ],
)
def test_what_cannot_work_fails_the_check(check, changes, texts):
    has_passed, said = check(**changes)
    assert not has_passed and all(text in said for text in ["worker.toml: ", *texts]), said


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        ({"coordinators": {"analyst": {"address": "10.0.0.9:1"}}}, "analyst.address: it has no"),
        ({"patients": {"policy": "open"}}, 'at_least: it has no effect with policy = "open"'),
        ({"data": {"m": WEIGHTS | {"label": "y"}}}, "m.label: it has no effect"),
        ({"patients": NO_HOLDER | {"dealer": "deeler"}}, "Did you mean 'dealer'?"),
        ({"listen": "8778"}, "south.address: 127.0.0.1:8778 is also where this worker listens"),
        ({"peers": PEERS | {"east": PEERS["south"]}}, "is also the address of 'south'"),
    ],
)
def test_what_has_no_effect_or_only_looks_wrong_is_a_warning(check, changes, text):
    has_passed, said = check(**changes)
    assert has_passed and text in said


def test_a_worker_starts_with_a_mistake_and_logs_it(folder, tmp_path):
    data = {"model": WEIGHTS | {"path": folder / "model.pt", "dealer": "deeler"}}
    with Parties(tmp_path, {"north": {"data": data}, "south": {}}) as parties:
        assert "WARNING in the config, data.model.dealer: 'deeler'" in parties.log("north")
        assert "WARNING" not in parties.log("south")


def test_a_driver_that_hangs_is_an_error(monkeypatch):
    monkeypatch.setattr(probe, "_START_SECONDS", 1)
    monkeypatch.setattr(probe, "start_device", lambda name: signal.pause())
    with pytest.raises(ConfigError, match="'cuda' did not start in 1 s"):
        probe.require_device("cuda")


def test_the_command_fails_on_a_mistyped_dealer(check, folder, capsys, monkeypatch):
    monkeypatch.setattr("hushtorch.cli.worker.log_to_stderr", lambda: None)  # It would outlast us.
    command = ["worker", "--config", str(folder / "worker.toml"), "--check"]
    check()
    assert main(command) == 0
    check({"dealer": "deeler"})
    assert main(command) == 1 and "Did you mean 'dealer'?" in capsys.readouterr().err
