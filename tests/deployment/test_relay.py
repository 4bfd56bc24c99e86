"""Workers that only dial out, with a real relay between them."""

import itertools
import json
import signal
import zlib
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
from parties import wait_for
from relayed import RelayedParties, edit

import hushtorch as sy
from hushtorch.cli.main import main
from hushtorch.training.loop import Loop

NAMES = ["north", "south", "dealer"]
ROLES = {"holders": ["north", "south"], "dealer": "dealer"}


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    root = tmp_path_factory.mktemp("relay")
    rows = [f"{row % 7},{row % 5},{row % 2}" for row in range(40)]
    (root / "rows.csv").write_text("\n".join(["a,b,y", *rows]))
    data = {"path": root / "rows.csv", "label": "y", "classes": [0, 1], "policy": "open"} | ROLES
    workers = {"north": {"data": {"patients": data}}, "south": {}, "dealer": {}}
    made = RelayedParties(root, workers, **ROLES)
    made.program = Path(__file__).with_name("link_programs.py")  # It rekeys every 20 records.
    with made:
        yield made


def multiply(cluster, size=4):
    north, south, dealer = cluster
    x, y = torch.randn(2, size, size, generator=torch.Generator().manual_seed(0)).double()
    left, right = (sy.share(each, north, south, crypto_provider=dealer) for each in (x, y))
    torch.testing.assert_close((left @ right).decrypt(), x @ y, atol=5e-3, rtol=0)


def test_workers_compute_and_rekey_with_no_listening_socket(parties):
    keys = parties.root / "north" / "keys.log"
    with sy.connect(parties.cluster_file()) as cluster:
        before = keys.read_text().count("CLIENT_TRAFFIC_SECRET_0")
        for _ in range(5):
            multiply(cluster, 200)
        assert keys.read_text().count("CLIENT_TRAFFIC_SECRET_0") >= before + 3
        for name in NAMES:
            for process in [psutil.Process(parties.pids[name]), *parties.sessions(name)]:
                ends = {each.raddr and each.raddr.port for each in process.net_connections()}
                assert ends == {parties.ports["relay"]}


def test_a_killed_relay_is_named_and_the_workers_come_back_with_it(parties, capsys):
    with sy.connect(parties.cluster_file()) as cluster:
        multiply(cluster)
        parties.kill("relay")
        with pytest.raises(sy.WorkerError, match=f"through the relay at {parties.relay}"):
            multiply(cluster)
    wait_for(lambda: not any(map(parties.sessions, NAMES)), 10)
    with pytest.raises(sy.WorkerError, match="the relay is down"):
        sy.connect(parties.cluster_file())
    assert main(["status", "--cluster", str(parties.cluster_file())]) == 1
    assert "the relay: DOWN" in capsys.readouterr().out
    parties.start_relay()
    with sy.connect(parties.cluster_file()) as cluster:
        multiply(cluster)
    assert main(["status", "--config", str(parties.config("north"))]) == 0


def test_all_that_the_relay_reads_is_tls(parties):
    parties.kill("relay")
    parties.start_relay(Path(__file__).with_name("relay_programs.py"))
    text = b"a patient's record, in the clear"
    secret = torch.tensor([*text] * 10_000, dtype=torch.uint8)
    with sy.connect(parties.cluster_file()) as cluster:
        assert cluster.catalogue("patients")["north"].columns == ("a", "b")
        assert secret.send(cluster["north"]).move(cluster["south"]).get().equal(secret)
    wait_for(lambda: not any(map(parties.sessions, NAMES)))
    seen = {path.stem: path.read_bytes() for path in parties.certificates.glob("*.seen")}
    assert not any(word in each for each in seen.values() for word in (text[:8], b"patients"))
    del seen["messages"]
    assert len(seen) == 12  # Three links from the script, and three between peers.
    # The tensor passed three times, and does not compress as its plain bytes would.
    large = [each for each in seen.values() if len(each) > len(secret)]
    assert len(large) == 3 and all(len(zlib.compress(each)) > 0.99 * len(each) for each in large)
    for stream in seen.values():
        at, kinds = 17 * stream.startswith(b"P"), []
        while at < len(stream):
            kinds.append(stream[at])
            at += 5 + int.from_bytes(stream[at + 3 : at + 5])
        hello, change_of_cipher, encrypted = 22, 20, 23
        assert kinds[:2] == [hello, change_of_cipher] and {*kinds[2:]} == {encrypted}


@pytest.mark.slow
def test_training_resumes_after_the_relay_is_killed(parties, tmp_path, capsys):
    line = f"train --hosted patients --model mlp --cluster {parties.cluster_file()} --epochs 2"
    line += f" --batch-size 16 --json {tmp_path / 'out.json'}"
    saving = f"{line} --checkpoint study --checkpoint-every 1"
    batches, learn = itertools.count(1), Loop._learn

    def killing(*arguments):
        if next(batches) == 4:
            parties.kill("relay")
        return learn(*arguments)

    def results(command):
        assert main(command.split()) == 0
        return json.loads((tmp_path / "out.json").read_text())

    with mock.patch.object(Loop, "_learn", killing):
        assert main(saving.split()) == 1
    assert f"the relay at {parties.relay}" in capsys.readouterr().err
    parties.start_relay()
    resumed, whole = results(f"{saving} --resume"), results(line)
    assert (resumed["training"]["batches"], whole["training"]["batches"]) == (1, 4)
    assert resumed["loss_by_epoch"] == pytest.approx(whole["loss_by_epoch"], abs=1e-3)


@pytest.mark.slow
def test_a_frozen_relay_is_named_after_the_timeout(parties):
    impatient = parties.cluster_file().with_name("impatient.toml")
    impatient.write_text(parties.cluster_file().read_text())
    edit(impatient, lambda table: table.update(timeout_seconds=2))
    with sy.connect(impatient) as cluster:
        parties.signal("relay", signal.SIGSTOP)
        try:
            with pytest.raises(sy.WorkerError, match=r"no sign of life.*through the relay"):
                multiply(cluster)
        finally:
            parties.signal("relay", signal.SIGCONT)


@pytest.mark.slow
def test_a_mixed_study_dials_directly_where_it_can(tmp_path, capsys):
    """North only dials out, south has both keys, and the dealer knows of no relay."""
    workers = {name: {} for name in NAMES}
    parties = RelayedParties(tmp_path, workers, listening=["south", "dealer"])
    edit(parties.config("dealer"), lambda table: table.pop("relay"))
    try:
        parties.start(*NAMES)
        assert "not connected to the relay" in parties.log("north")
        parties.start_relay()
        with sy.connect(parties.cluster_file()) as cluster:
            multiply(cluster)
        assert parties.log("relay").count("is linked to") == 1
        assert main(["status", "--config", str(parties.config("south"))]) == 0
        assert capsys.readouterr().out.count("south: up") == 2
        parties.kill("north")
        assert main(["status", "--cluster", str(parties.cluster_file())]) == 1
        out, err = capsys.readouterr()
        assert "not connected to the relay" in out and err.endswith("out of reach: north\n")
    finally:
        parties.__exit__()
