"""`hushtorch init`, and the one fingerprint that each party confirms."""

import os
import re
import shutil
import signal
import sys
import tomllib

import pytest
import torch
from parties import free_ports, is_running, launch, wait_for

import hushtorch as sy
from hushtorch.cli.main import main
from hushtorch.deployment import checks, keys
from hushtorch.deployment.config_files import read_cluster_setup, read_setup
from hushtorch.errors import ConfigError

ROLES = ["--owners", "north", "south", "--dealer", "dealer", "--coordinator", "analyst"]
PARTIES = ["north", "south", "dealer", "analyst"]
FINGERPRINT = re.compile(r"(?:[0-9a-f]{4}-){11}[0-9a-f]{4}")


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Gives the exit status, and all that was printed. With `answer`, it is at a terminal."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hushtorch.cli.worker.log_to_stderr", lambda: None)
    monkeypatch.setattr("hushtorch.cli.status.run", lambda options: None)  # Nobody is up.

    def run(*arguments, answer=None):
        monkeypatch.setattr(sys.stdin, "isatty", lambda: answer is not None)
        monkeypatch.setattr("builtins.input", lambda prompt: answer)
        status = main([*map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def study(run, tmp_path):
    """The plainest study, once every party has made its key."""
    assert run("init", "study", *ROLES)[0] == 0
    assert not [*tmp_path.rglob("*.key"), *tmp_path.rglob("*.crt")]
    for name in PARTIES:
        assert run("certs", name, "--dir", f"study/{name}")[0] == 0
    for name in PARTIES[:2]:
        (tmp_path / "study" / name / "data.csv").write_text("a,b\n" + "1,2\n" * 12)
    return tmp_path / "study"


def second_command(root, name):
    if (cluster := root / name / "cluster.toml").exists():
        return "status", "--cluster", cluster
    return "worker", "--check", "--config", root / name / "worker.toml"


def shown(run, root, name):
    status, said = run(*second_command(root, name))
    assert status == 1 and "--fingerprint THEIRS" in said, said
    return FINGERPRINT.findall(said)[0]


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def pinned(folder):
    return sorted(path.stem for path in folder.glob("*.crt"))


def test_every_party_sees_one_fingerprint_and_is_asked_once(run, study):
    (fingerprint,) = {shown(run, study, name) for name in PARTIES}
    answers = ["yes", fingerprint, fingerprint.upper().replace("-", " "), "y"]
    for name, answer in zip(PARTIES, answers, strict=True):
        assert pinned(study / name) == [name]
        assert run(*second_command(study, name), answer=answer)[0] == 0
        assert pinned(study / name) == sorted(PARTIES)
        status, said = run(*second_command(study, name))
        assert status == 0 and "warning" not in said and "Compare" not in said
        assert name == "analyst" or f"study: {fingerprint}" in said
    data = read_setup(study / "north" / "worker.toml").config.data["data"]
    assert (data.policy, data.min_rows, data.allow) == ("ask", 10, [])


def test_an_owner_sees_its_terms_before_it_confirms(run, study):
    config = study / "north" / "worker.toml"
    config.write_text(config.read_text().replace('"ask"', '"open"'))
    status, said = run(*second_command(study, "north"), answer="no")
    assert status == 1 and "everything, in the clear" in said


@pytest.mark.parametrize("answer", ["no", "", "maybe", "0000-" * 11 + "0000"])
def test_nothing_is_pinned_without_a_yes(run, study, answer):
    status, said = run(*second_command(study, "north"), answer=answer)
    assert status == 1 and "nothing was pinned" in said and pinned(study / "north") == ["north"]


def test_the_flag_needs_the_whole_fingerprint_even_once_it_is_pinned(run, study):
    fingerprint, command = shown(run, study, "south"), second_command(study, "north")
    for given, status in [("", 1), (fingerprint[:-1], 1), (fingerprint, 0), (fingerprint[:9], 1)]:
        assert run(*command, "--fingerprint", given)[0] == status


@pytest.mark.parametrize("place", ["certificates", "."])
def test_a_swapped_certificate_changes_the_fingerprint(run, study, tmp_path, place):
    """Whether it comes with the others, or is put where the config would trust it."""
    shutil.copytree(study / "certificates", own := study / "north" / "certificates")
    (own / "south.crt").unlink()
    _, false = keys.make_keys("south", tmp_path / "elsewhere")
    shutil.copy(false, study / "north" / place)
    assert shown(run, study, "north") != shown(run, study, "south") == shown(run, study, "dealer")


def test_no_folder_can_skip_the_check_that_was_asked_for(run, study):
    for certificate in (study / "certificates").iterdir():
        shutil.copy(certificate, study / "north")
    command = (*second_command(study, "north"), "--confirm")
    assert run(*command, answer="no")[0] == 1 and run(*command, answer="yes")[0] == 0
    (study / "north" / "study.toml").unlink()
    status, said = run(*command, answer="yes")
    assert status == 1 and "study.toml" in said


def test_a_party_notices_another_certificate_in_its_name(run, study, tmp_path):
    shutil.copy(keys.make_keys("north", tmp_path / "elsewhere")[1], study / "certificates")
    status, said = run(*second_command(study, "north"), answer="yes")
    assert status == 1 and "another key than yours" in said


def test_other_roles_change_the_fingerprint(run, study):
    for file in ("study.toml", "worker.toml"):
        path, holders = study / "north" / file, 'holders = ["north", "south"]'
        text = path.read_text().replace(holders, 'holders = ["north", "dealer"]')
        path.write_text(text.replace('dealer = "dealer"', 'dealer = "south"'))
    assert shown(run, study, "north") != shown(run, study, "south")


@pytest.mark.parametrize(
    ("name", "old", "new", "key"),
    [
        ("north", '["north", "south"]', '["south", "dealer"]', "data.data.holders"),
        ("north", 'dealer = "dealer"', 'dealer = "south"', "data.data.dealer"),
        ("north", "[peers]", "[coordinators.south]\n[peers]", "coordinators"),
        ("north", "[peers]", "[peers]\neast = {}", "peers"),
        ("north", "south = {", 'south = { certificate = "x.crt",', "peers.south.certificate"),
        ("north", "listen =", 'certificate = "x.crt"\nlisten =', "certificate"),
        ("analyst", '["north", "south"]', '["south", "dealer"]', "holders"),
    ],
)
def test_a_config_must_have_the_roles_that_the_fingerprint_covers(run, study, name, old, new, key):
    *_, path = command = second_command(study, name)
    path.write_text(path.read_text().replace(old, new))
    status, said = run(*command, answer="yes")
    assert status == 1 and f".toml: {key}: " in said and pinned(study / name) == [name]


def test_a_new_key_counts_only_once_it_is_confirmed(run, study, tmp_path):
    command, config = second_command(study, "north"), study / "north" / "worker.toml"
    run(*command, answer="yes")
    before = read_setup(config).peers["south"]
    shutil.copy(keys.make_keys("south", tmp_path / "new")[1], study / "certificates")
    assert run(*command)[0] == 0 and read_setup(config).peers["south"] == before
    (study / "north" / "south.crt").unlink()
    assert run(*command)[0] == 1 and run(*command, answer="yes")[0] == 0
    assert read_setup(config).peers["south"] != before


def test_what_is_missing_is_named(run, study):
    with pytest.raises(ConfigError, match="confirm the study's fingerprint, with `hushtorch stat"):
        sy.connect(study / "analyst" / "cluster.toml")
    (study / "certificates" / "dealer.crt").unlink()
    assert "lacks 'dealer.crt'" in run(*second_command(study, "north"))[1]
    (study / "north" / "north.crt").unlink()
    assert "Run `hushtorch certs north`" in run(*second_command(study, "north"))[1]


def test_a_shared_folder_carries_the_certificates(run, tmp_path):
    said = run("init", "study", *ROLES, "--certificates", "drive", "--relay", "[::1]:8443")[1]
    assert "lacks the certificates of north, south, dealer, analyst" in " ".join(said.split())
    for name in PARTIES:
        shutil.move(tmp_path / "study" / name, tmp_path)
        run("certs", name, "--dir", name)
    assert len({shown(run, tmp_path, name) for name in PARTIES}) == 1
    assert not [*(tmp_path / "drive").glob("*.key")]
    relay = f"hushtorch relay --listen '[::1]:8443' --certificates {tmp_path / 'drive'}"
    assert relay in (tmp_path / "study" / "relay" / "NEXT.txt").read_text()


def test_it_overwrites_nothing(run, study):
    (study / "north" / "worker.toml").unlink()
    before = contents(study)
    status, said = run("init", study, *ROLES)
    assert status == 1 and "exists, so nothing was written" in said and contents(study) == before
    assert "exists" in run("init", study / "north" / "data.csv", *ROLES)[1]


def test_names_stay_text(run, tmp_path):
    odd = "a\"b' \\ # ]\u00e9\U0001f600"
    roles = ["--owners", "st.mary", "true", "--dealer", "1.5", "--coordinator", "data"]
    table = ["--data", odd, "--file", odd, "--label", odd, "--classes", odd, "0"]
    assert run("init", ".", *roles, *table)[0] == 0
    config = tomllib.loads((tmp_path / "st.mary" / "worker.toml").read_text())
    data = config["data"][odd]
    assert (data["path"], data["label"], data["classes"]) == (odd, odd, [odd, "0"])
    assert ([*config["peers"]], [*config["coordinators"]]) == (["true", "1.5"], ["data"])


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ("--owners north", "two or more holders"),
        ("--owners north north", "'north' twice"),
        ("--owners north North", "share its folder with 'north'"),
        ("--owners north ../south", "cannot name a party"),
        ("--owners north certificates", "share its folder"),
        ("--dealer relay --relay a:1", "share its folder"),
        ("--dealer north", "both the dealer and a holder"),
        ("--dealer north --holders south east", "both the dealer and an owner"),
        ("--coordinator dealer", "both the coordinator and the study's dealer"),
        ("--coordinator north", "both the coordinator and the study's owner"),
        ("--relay https://a", "--relay: write a host and a port"),
        ("--relay 0.0.0.0:443", "cannot be dialled"),
        ("--addresses north=a:1", "one for each of 'north', 'south', 'dealer'"),
        ("--addresses north=a:1 south=a:1 dealer=a:2", "the same host and port"),
        ("--label y", "--classes ill well"),
        ("--classes a b", "--label outcome"),
        ("--label y --classes a,b", "two or more classes"),
        ("--label y --classes a b --task regression", "has no classes"),
        ("--data a\x1bb", "--data needs one line of printable text"),
        ("--schema missing.json", "missing.json"),
        ("--allow mean", "and not 'mean'"),
        ("--min-rows 0", "1 or more"),
        ("--epsilon nan", "--epsilon from"),
        ("--delta 1e-6", "--epsilon from"),
        ("--label y --classes a b --federated mlp", "needs a budget"),
        ("--label y --classes a b --epsilon 1 --federated nets:risk", "as in nets.py:risk"),
        ("--label y --classes a b --epsilon 1 --federated nets.py:risk", "cannot read 'nets.py'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(run, tmp_path, flags, text):
    status, said = run("init", "study", *ROLES, *flags.split())
    assert status == 1 and text in said and not [*tmp_path.iterdir()], said


def test_it_warns_of_weak_terms_that_it_is_asked_for(run):
    assert "warning" not in run("init", "one", *ROLES, "--allow", "crosstab", "--epsilon", 1)[1]
    assert (
        'warning: allow: "fit" has no `privacy`' in run("init", "two", *ROLES, "--allow", "fit")[1]
    )


@pytest.mark.slow
def test_one_owner_and_an_outside_holder_listen_at_their_addresses(run, tmp_path):
    workers, ports = ["clinic", "notary", "dealer"], free_ports(3)
    addresses = [f"{name}=127.0.0.1:{port}" for name, port in zip(workers, ports, strict=True)]
    roles = ["--owners", "clinic", "--holders", "clinic", "notary", *ROLES[3:]]
    assert run("init", ".", *roles, "--addresses", *addresses)[0] == 0
    for name in [*workers, "analyst"]:
        run("certs", name, "--dir", name)
    (tmp_path / "clinic" / "data.csv").write_text("a,b\n1,2\n")
    flag = ["--fingerprint", shown(run, tmp_path, "analyst")]
    assert run(*second_command(tmp_path, "analyst"), *flag)[0] == 0
    pids, cluster_file = [], tmp_path / "analyst" / "cluster.toml"
    try:
        for name in workers:
            config, log = tmp_path / name / "worker.toml", tmp_path / name / "worker.log"
            log.touch()
            pids.append(launch(["worker", "--config", config, *flag], log))
            wait_for(lambda log=log: "listening" in log.read_text() or not is_running(pids[-1]))
            assert f"the study's fingerprint is {flag[1]}" in log.read_text()
            assert checks.policy_warnings(read_setup(config)) == []
        assert read_cluster_setup(cluster_file).config.holders == ["clinic", "notary"]
        with sy.connect(cluster_file) as cluster:
            x = sy.share(torch.tensor([2, 3]), *cluster.holders, crypto_provider=cluster.dealer)
            assert (x * x).get().tolist() == [4, 9]
            assert cluster.catalogue("data")["clinic"].min_rows == 10
    finally:
        for pid in filter(is_running, pids):
            os.killpg(pid, signal.SIGKILL)
