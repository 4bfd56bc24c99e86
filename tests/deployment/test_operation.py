"""Running a worker for a long time: its status, reloading its config, and expiry."""

import copy
import functools
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from callers import after_handshake, impostor
from parties import Parties, toml, wait_for
from relayed import edit

import hushtorch as sy
from hushtorch.cli.main import main
from hushtorch.deployment import handshake, keys, reloading, server
from hushtorch.deployment.config_files import read_cluster_setup, read_setup
from hushtorch.errors import ConfigError, WorkerError


def study(root):
    (root / "rows.csv").write_text("\n".join(["a,y", *(f"{n},{n % 2}" for n in range(20))]))
    data = {"path": root / "rows.csv", "label": "y", "classes": [0, 1]}
    north = {"data": {"patients": data, "trial": data | {"coordinators": ["auditor"]}}}
    return Parties(root, {"north": north, "south": {}}, ["analyst", "auditor"])


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with study(tmp_path_factory.mktemp("operation")) as parties:
        yield parties


def reload(parties, logged="has reloaded its config"):
    with parties.logging("north", logged):
        parties.signal("north", signal.SIGHUP)  # Its sessions get it too.


@pytest.fixture
def parties(running):
    original = running.config("north").read_text()
    yield running
    running.config("north").write_text(original)
    reload(running)


@pytest.fixture
def stopped(tmp_path):
    return study(tmp_path)


def status(capsys, flag, path):
    return main(["status", flag, str(path)]), *capsys.readouterr()


def total(cluster):
    (x,) = cluster["north"].search("patients", "#inputs", "#train")
    return x.sum().get().item()


def test_status_shows_a_request_to_its_coordinator_and_its_owner_only(parties, capsys):
    with ThreadPoolExecutor() as pool, sy.connect(parties.cluster_file()) as cluster:
        result = pool.submit(total, cluster)
        (request,) = wait_for(parties.ledger("north").waiting)
        opened = parties.log("north").count("opened for")
        shown = [
            status(capsys, "--cluster", parties.cluster_file("analyst")),
            status(capsys, "--config", parties.config("north")),
            status(capsys, "--cluster", parties.cluster_file("auditor")),
            status(capsys, "--config", parties.config("south")),
        ]
        with parties.answering("north"):
            assert result.result() == sum(range(20))
    assert [request.id in out for _, out, _ in shown] == [True, True, False, False]
    assert all(code == 0 and "north: up" in out and "south: up" in out for code, out, _ in shown)
    assert parties.log("north").count("opened for") == opened


def test_a_stranger_gets_no_status(parties):
    with (
        pytest.raises(OSError),
        after_handshake(parties, "north", impostor("analyst"), preamble=handshake.STATUS),
    ):
        pass


def test_status_names_who_is_down(parties, capsys):
    parties.kill("south")
    try:
        for flag, path in (
            ("--cluster", parties.cluster_file()),
            ("--config", parties.config("south")),
        ):
            code, out, err = status(capsys, flag, path)
            assert (code, err) == (1, "hushtorch: down or out of reach: south\n")
            assert "north: up" in out and "south: DOWN" in out
    finally:
        parties.start("south")


@pytest.mark.parametrize("wrong", ["name = ", 'name = "north"\n[coordinators.nobody]'])
def test_a_bad_config_is_logged_and_the_old_one_stays(parties, wrong):
    with sy.connect(parties.cluster_file()) as cluster:
        parties.config("north").write_text(wrong)
        reload(parties, "the config was not reloaded")
        assert "north" in cluster.catalogue("patients")
    sy.connect(parties.cluster_file()).close()


def test_a_reload_ends_only_the_sessions_whose_terms_changed(parties):
    with (
        sy.connect(parties.cluster_file("analyst")) as analyst,
        sy.connect(parties.cluster_file("auditor")) as auditor,
    ):
        edit(parties.config("north"), lambda table: table["data"]["trial"].update(min_rows=15))
        reload(parties, "session: its owner reloaded its config")
        with pytest.raises(WorkerError, match="the terms of the data 'trial' have changed"):
            auditor["north"].search("trial")
        assert "north" in analyst.catalogue("patients")
    with sy.connect(parties.cluster_file("auditor")) as auditor:
        assert auditor.catalogue("trial")["north"].min_rows == 15


def test_a_lost_owners_rows_are_not_quietly_left_out(parties):
    with sy.connect(parties.cluster_file()) as cluster:
        edit(parties.config("north"), lambda table: table["data"]["patients"].update(min_rows=15))
        reload(parties, "session: its owner reloaded its config")
        wait_for(lambda: "north" not in cluster._network.worker_ids)
        for pool in cluster.table, functools.partial(sy.HostedDataset, cluster):
            with pytest.raises(WorkerError, match=r"(?s)'north' is gone.*would be left out"):
                pool("patients")


def test_a_removed_coordinator_loses_its_request_and_cannot_return(parties):
    with ThreadPoolExecutor() as pool, sy.connect(parties.cluster_file()) as cluster:
        result = pool.submit(total, cluster)
        wait_for(parties.ledger("north").waiting)
        edit(parties.config("north"), lambda table: table["coordinators"].pop("analyst"))
        reload(parties)
        with pytest.raises(WorkerError, match="'analyst' is no longer among its coordinators"):
            result.result(30)
    wait_for(lambda: not parties.ledger("north").waiting())
    with pytest.raises(WorkerError, match="did not accept the certificate of 'analyst'"):
        sy.connect(parties.cluster_file())


def test_a_key_that_needs_a_restart_does_not_hold_up_the_others(parties):
    edit(parties.config("north"), lambda table: table.update(listen="1", state="elsewhere"))
    edit(parties.config("north"), lambda table: table["data"].pop("patients"))
    reload(parties)
    for key in "listen", "state":
        assert f"`{key}` has changed in the config, but keeps its value" in parties.log("north")
    with sy.connect(parties.cluster_file()) as cluster:
        assert cluster.catalogue("patients") == {}


def renew(parties, name, days=keys.DEFAULT_DAYS):
    for suffix in "key", "crt":
        (parties.root / name / f"{name}.{suffix}").unlink()
    _, certificate = keys.make_keys(name, parties.root / name, days)
    for other in {"north", "south", "analyst", "auditor"} - {name}:
        shutil.copy(certificate, parties.root / other)


def test_a_workers_own_key_is_replaced_by_a_reload(parties):
    renew(parties, "north")
    reload(parties)
    with parties.logging("south", "has reloaded"):
        parties.signal("south", signal.SIGHUP)
    with sy.connect(parties.cluster_file()) as cluster:
        assert "north" in cluster.catalogue("patients")


def patients(**changes):
    return lambda table: table["data"]["patients"].update(changes)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (patients(description="Adults"), None),
        (patients(coordinators=["analyst"]), None),
        (lambda table: table["data"].update(more=copy.copy(table["data"]["patients"])), None),
        (lambda table: table["data"].pop("trial"), None),
        (lambda table: table["peers"]["south"].update(address="1"), None),
        (lambda table: table["limits"].update(sessions=1), None),
        (patients(coordinators=["auditor"]), "'patients' have changed"),
        (patients(allow=["describe"]), "'patients' have changed"),
        (lambda table: table.update(version=2), "'patients' have changed"),
        (lambda table: table["data"].pop("patients"), "'patients' have changed"),
        (lambda table: table["peers"].pop("south"), "peers was removed"),
        ("analyst", "certificate of 'analyst' was replaced"),
        ("south", "has a new certificate"),
        ("north", "its own certificate"),
        ("auditor", None),
    ],
)
def test_which_changes_end_a_session(stopped, change, reason):
    old = read_setup(stopped.config("north"))
    renew(stopped, change) if isinstance(change, str) else edit(stopped.config("north"), change)
    found = reloading.changed_terms(old, reloading.read_again(old), "analyst")
    assert found is None if reason is None else reason in found


def test_everyone_is_warned_before_a_certificate_expires(stopped, caplog, capsys, monkeypatch):
    renew(stopped, "south", days=5)
    warning = "the certificate of 'south' expires on"
    sy.connect(stopped.cluster_file(), missing_ok=True).close()
    assert caplog.text.count(warning) == 1 and "'north' expires" not in caplog.text
    assert warning in status(capsys, "--config", stopped.config("south"))[1]
    monkeypatch.setattr(server, "REMINDER_SECONDS", 0)
    monkeypatch.setattr(server.gc, "freeze", lambda: None)
    worker = server.Server(read_setup(stopped.config("north")))
    (thread := threading.Thread(target=worker.serve)).start()
    try:
        wait_for(lambda: caplog.text.count(warning) > 4, 10)
    finally:
        worker.stop()
        thread.join()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (patients(coordinators=["analist"]), "patients.coordinators: 'analist' is unknown"),
        (patients(min_rows=5, at_least=2), "patients.owners: name two or more"),
        (patients(min_rows=5, owners=["south", "east"], at_least=2), "each once, with 'north'"),
        (patients(min_rows=5, owners=["north", "south"], at_least=3), "at_least: .* from 2 to 2"),
        (patients(min_rows=5, owners=["north", "south"]), "patients.at_least: say how many"),
        (lambda table: table.update(relay="https://relay"), "relay: write a host and a port"),
        (lambda table: table.update(relay="relay:0"), "relay: port 0"),
    ],
)
def test_the_keys_of_version_2_are_checked(stopped, change, problem):
    edit(stopped.config("north"), change)
    with pytest.raises(ConfigError, match=problem):
        read_setup(stopped.config("north"))


def test_a_budget_needs_the_privacy_extra(stopped, monkeypatch):
    edit(stopped.config("north"), patients(privacy={"epsilon": 1.0}))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"patients.privacy: .*hushtorch\[privacy\]"):
        read_setup(stopped.config("north"))


@pytest.mark.parametrize(("version", "at_least"), [(1, None), (2, 3)])
def test_only_version_2_has_a_sum_cover_all_owners_by_default(stopped, version, at_least):
    edit(stopped.config("north"), patients(owners=["north", "south", "east"]))
    edit(stopped.config("north"), lambda table: table.update(version=version))
    assert read_setup(stopped.config("north")).config.data["patients"].at_least == at_least


def test_a_cluster_file_needs_an_address_or_a_relay(stopped):
    path, cluster = stopped.cluster_file(), {"name": "analyst", "workers": {"north": {}}}
    path.write_text(toml(cluster))
    with pytest.raises(ConfigError, match="or name a `relay`"):
        read_cluster_setup(path)
    path.write_text(toml(cluster | {"relay": "relay.example.org:443"}))
    assert read_cluster_setup(path).relay == ("relay.example.org", 443)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("page", ["workers.md", "relay.md"])
def test_systemd_accepts_the_units_in_the_docs(page, tmp_path):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    ((name, unit),) = re.findall(r'```ini title="(.*?)"\n(.*?)```', text, re.DOTALL)
    (tmp_path / name).write_text(unit.replace("/opt/hushtorch/bin/hushtorch", sys.executable))
    command = ["systemd-analyze", "verify", tmp_path / name]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0 and name not in ran.stderr, ran.stderr
