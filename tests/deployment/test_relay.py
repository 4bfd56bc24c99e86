"""Workers that only dial out, with a real relay between them."""

from pathlib import Path

import psutil
import pytest
import torch
from parties import wait_for
from relayed import RelayedParties

import hushtorch as sy
from hushtorch.cli.main import main

NAMES = ["north", "south", "dealer"]


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    made = RelayedParties(tmp_path_factory.mktemp("relay"), {name: {} for name in NAMES})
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
