"""`--check` says what a config lets out, and warns of one that protects less than it seems to."""

import datetime
import json
import re
import shutil
import ssl
from pathlib import Path

import msgspec
import pytest
import torch
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from parties import toml

from hushtorch.accounting import GaussianMechanism, epsilon_of
from hushtorch.cli.main import main
from hushtorch.deployment import checks, keys
from hushtorch.deployment.config_files import read_setup
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import PrivacyBudget
from hushtorch.policy.log_entry import LogEntry, PlanTerms, utc_now
from hushtorch.policy.release import Release
from hushtorch.policy.state_folder import StateFolder
from hushtorch.runtime.transport.tls import certify
from hushtorch.zoo import save_weights

ROLES = {"holders": ["north", "south"], "dealer": "dealer"}
PATIENTS = {"path": "rows.csv", "label": "y", "classes": ["ill", "well"], **ROLES}
SUMS = {"policy": "aggregate", "owners": ["north", "south"], "at_least": 2}
BUDGET = {"privacy": {"epsilon": 3.0}, "pointers": False}
WEIGHTS = {"path": "model.pt", "kind": "weights", **ROLES}
PEERS = {"south": {}, "dealer": {}, "east": {}}


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    """Gives what `--check` says on one line, and its warnings."""
    monkeypatch.setattr("hushtorch.cli.worker.log_to_stderr", lambda: None)
    for name in ("north", "analyst", *PEERS):
        keys.make_keys(name, tmp_path)
    rows = "".join(f"{n},{n % 7},ill\n" for n in range(40))
    (tmp_path / "rows.csv").write_text(f"id,a,y\n{rows}")
    (tmp_path / "link.csv").symlink_to("rows.csv")
    save_weights(torch.nn.Linear(1, 2), tmp_path / "model.pt")
    bounded = {"type": "integer", "constraints": {"minimum": 0, "maximum": 50}}
    for file, a in [("ranges.json", bounded), ("open.json", {"type": "number"})]:
        fields = [{"name": "id", **bounded}, {"name": "a", **a}]
        fields.append({"name": "y", "type": "string", "categories": ["ill", "well"]})
        (tmp_path / file).write_text(json.dumps({"fields": fields}))

    def run(patients=None, status=0, **changes):
        config = {"version": 2, "name": "north", "coordinators": {"analyst": {}}, "peers": PEERS}
        config["data"] = {"patients": PATIENTS | (patients or {})}
        (path := tmp_path / "worker.toml").write_text(toml(config | changes))
        assert main(["worker", "--config", str(path), "--check"]) == status
        said, warned = capsys.readouterr()
        return " ".join(said.split()), warned.replace(f"warning: {path}: ", "").splitlines()

    return run


def also(name):
    return {"coordinators": {"analyst": {}, name: {}}}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"version": 1, "patients": {"min_rows": 10}},
        {"patients": {"policy": "open"}},
        {"patients": SUMS | BUDGET | {"models": {"m": "mlp"}}},
        {"patients": SUMS | {"policy": "ask"}},
        {"patients": BUDGET | {"allow": ["describe", "fit"], "schema": "ranges.json"}},
        {"patients": {"key": "id", "join_with": ["south"]}},
        {"patients": BUDGET | {"key": "id", "join_with": []}},
        {"patients": {"coordinators": ["analyst"]}, **also("south")},
        also("north"),
        {"data": {"model": WEIGHTS | {"coordinators": ["analyst"]}}},
        {"data": {"model": WEIGHTS}, "version": 1},
        {"data": {"one": PATIENTS, "two": PATIENTS | {"drop": ["a"]}}},
        {"on_request": ["true"]},
        {"relay": "127.0.0.1:1"},
    ],
)
def test_a_sound_config_has_no_warning(check, changes):
    assert check(**changes)[1] == []


@pytest.mark.parametrize(
    ("changes", "key", "text"),
    [
        ({"version": 1}, "min_rows", "single row. Add min_rows = 10"),
        ({"version": 1, "patients": SUMS}, "min_rows", "two sums may differ by one row"),
        ({"version": 1, "patients": SUMS | {"policy": "ask"}}, "min_rows", "do not limit a sum"),
        ({"patients": {"min_rows": 2}}, "min_rows", "may rest on 2 rows"),
        ({"patients": {"min_rows": 41}}, "min_rows", "only 40 rows"),
        ({"patients": SUMS | {"models": {"m": "mlp"}}}, "policy", "can read single rows"),
        ({"patients": SUMS | {"owners": ["north", "south", "east"]}}, "at_least", "at_least = 3"),
        (also("south"), "holders", "'south' both holds shares and coordinates"),
        (also("dealer"), "dealer", "'dealer' both deals and coordinates"),
        ({"patients": {"owners": ["north", "east"]}, **also("east")}, "owners", "subtract"),
        ({"patients": {"policy": "open", "allow": ["glm"]}}, "allow", "protects nothing"),
        ({"patients": {"policy": "open", "min_rows": 20}}, "min_rows", "protects nothing"),
        (
            {"patients": {"policy": "open", "privacy": {"epsilon": 3}}},
            "privacy",
            "protects nothing",
        ),
        ({"patients": {"policy": "open", "pointers": False}}, "pointers", "protects nothing"),
        ({"patients": BUDGET | {"pointers": True}}, "pointers", "from the time"),
        ({"patients": {"allow": ["crosstab"]}}, "allow", "difference of two answers"),
        ({"patients": {"allow": ["fit"]}}, "allow", "trained without noise"),
        ({"patients": BUDGET | {"allow": ["glm"]}}, "allow", "still waits for you"),
        ({"patients": BUDGET | {"key": "id", "join_with": ["south"]}}, "key", "has no noise"),
        ({"patients": {"key": "id"}}, "key", "any other owner may join"),
        ({"patients": BUDGET | {"privacy": {"epsilon": 20}}}, "privacy.epsilon", "almost nothing"),
        (
            {"patients": BUDGET | {"privacy": {"epsilon": 1, "delta": 0.025}}},
            "privacy.delta",
            "= 1e-3",
        ),
        ({"patients": BUDGET | {"allow": ["corr"]}}, "privacy", "no `schema`"),
        ({"patients": BUDGET | {"allow": ["corr"], "schema": "open.json"}}, "privacy", "to 'a'."),
    ],
)
def test_each_weakness_has_its_one_warning(check, changes, key, text):
    (warning,) = check(**changes)[1]
    assert warning.startswith(f"data.patients.{key}: ") and text in warning


def test_analyses_need_holders(check):
    alone = {key: PATIENTS[key] for key in PATIENTS.keys() - ROLES} | BUDGET
    said, (warning,) = check(data={"patients": alone | {"allow": ["crosstab"]}})
    assert "none can run" in warning and "Leaves unasked: no result" in said


def test_a_file_that_is_hosted_twice_is_seen_through_a_link(check):
    again = PATIENTS | {"path": "link.csv"}
    (warning,) = check(data={"one": PATIENTS, "two": again | {"policy": "open"}})[1]
    assert "data.two: it has a file of data.one, with another 'policy'" in warning
    (warning,) = check(data={"one": PATIENTS | BUDGET, "two": again | BUDGET})[1]
    assert "up to epsilon 6" in warning


@pytest.mark.parametrize(
    ("file", "mode", "text"),
    [
        ("north.key", 0o640, "pose as this worker"),
        ("north-state", 0o755, "read what was asked for"),
        ("north-state", 0o770, "approve requests"),
        (".", 0o777, "replace this config"),
    ],
)
def test_access_for_other_users_is_a_warning(check, tmp_path, file, mode, text):
    StateFolder(tmp_path / "north-state").create()
    assert check()[1] == []
    (tmp_path / file).chmod(mode)
    (warning,) = check()[1]
    assert text in warning


def test_a_shared_key_and_a_near_expiry_are_warnings(check, tmp_path):
    key = load_pem_private_key((tmp_path / "analyst.key").read_bytes(), None)
    (tmp_path / "dealer.crt").write_text(ssl.DER_cert_to_PEM_cert(certify(key, "dealer", 5)))
    same, expiring = check()[1]
    assert "'dealer' has the same key as 'analyst'" in same and "'dealer' expires on" in expiring


def test_a_program_that_is_not_there_is_a_mistake(check):
    assert "on_request: 'mail me' is not a program" in check(on_request=["mail me"], status=1)[1][0]


@pytest.mark.parametrize(
    ("changes", "texts"),
    [
        ({}, ["Who may use it: analyst They", "unasked: no result", "south colludes with dealer"]),
        ({"patients": {"policy": "open"}}, ["Leaves unasked: everything, in the clear"]),
        ({"patients": {"coordinators": ["east"]}, **also("east")}, ["Who may use it: east They"]),
        ({"patients": {"coordinators": []}}, ["Who may use it: nobody"]),
        ({"patients": {"holders": ["south", "east"]}}, ["Together they could read the data"]),
        ({"patients": {"allow": ["glm"], "min_rows": 7}}, ["of glm, exactly", "than 7 rows"]),
        ({"patients": BUDGET | {"allow": ["glm", "corr"]}}, ["results of corr, with noise"]),
        ({"patients": SUMS, "version": 1}, ["over north and south", "may rest on a single row"]),
        ({"patients": SUMS | BUDGET}, ["You add noise", "3 left of epsilon 3"]),
        (
            {"patients": SUMS | {"policy": "ask"}},
            ["no result", "fewer than 10 of your rows, or is not"],
        ),
        ({"patients": {"key": "id", "join_with": ["east"]}}, ["also in a table of east"]),
        ({"data": {}}, ["hosts no data"]),
    ],
)
def test_it_says_what_leaves(check, changes, texts):
    said, _ = check(**changes)
    assert all(text in said for text in texts), said


def test_it_shows_the_budget_left_and_notices_a_new_name(check, tmp_path):
    StateFolder(state := tmp_path / "north-state").create()
    cost = [GaussianMechanism(4.0, 1.0, 1)]
    BudgetLedger(state).spend("patients", PrivacyBudget(epsilon=3), cost)
    said, warnings = check(BUDGET)
    assert f"{3 - epsilon_of(cost, 1e-5):.3g} left of epsilon 3" in said and not warnings
    (warning,) = check(data={"people": PATIENTS | BUDGET})[1]
    assert "what 'patients' spent does not count here" in warning


def approve_for_good(folder, terms):
    release = Release("values", "the coordinator analyst", ["patients"], shapes=(), ops=[])
    plan = LogEntry(time=utc_now(), event="", id="ab12", coordinator="analyst", release=release)
    plan.terms = terms
    StateFolder(folder / "north-state").create()
    (folder / "north-state" / "plans" / "1.json").write_bytes(msgspec.json.encode(plan))


def test_it_lists_the_plans_in_force(check, tmp_path):
    approve_for_good(tmp_path, PlanTerms("pinned", uses=3, used=1))
    said, warnings = check()
    assert "plan ab12, to the coordinator analyst, 2 more times" in said and not warnings
    approve_for_good(tmp_path, PlanTerms("open"))
    said, (warning,) = check()
    assert "for any secret inputs" in said and "`hushtorch approve ab12 --revoke`" in warning
    approve_for_good(tmp_path, PlanTerms("open", utc_now() - datetime.timedelta(1)))
    said, warnings = check()
    assert "ab12" not in said and not warnings


def test_an_earlier_releases_plan_is_a_warning_until_min_rows_ends_it(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats" / "bb06db7", tmp_path / "old")
    config = tmp_path / "old" / "north" / "worker.toml"

    def of_plans():
        return [each for each in checks.policy_warnings(read_setup(config)) if "plan " in each]

    assert "pins neither its public operands" in of_plans()[0]
    config.write_text("version = 2\n" + re.sub(r"version = 1\n", "", config.read_text()))
    assert of_plans() == []
