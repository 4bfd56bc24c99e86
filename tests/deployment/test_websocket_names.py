import subprocess
import sys

import pytest
import torch
from parties import ENVIRONMENT, wait_for

import hushtorch as sy
from hushtorch.deployment.config_files import Address

SERVERS = """
import os, threading, torch, syft as sy
from syft.workers.websocket_server import WebsocketServerWorker
hook = sy.TorchHook(torch)
torch.ones(500, 500) @ torch.ones(500, 500)
for name, policy in [("alice", "open"), ("bob", "ask"), ("carol", "ask")]:
    if os.fork() == 0:
        data = [torch.tensor([1.0, 2.0]).tag("#x")]
        server = WebsocketServerWorker(
            id=name, host="localhost", port=0, hook=hook, data=data, policy=policy
        )
        threading.Thread(target=lambda: (os.read(0, 1), server.stop()), daemon=True).start()
        server.start()
        os._exit(0)
for _ in range(3):
    os.wait()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "servers.py").write_text(SERVERS)
    command = [sys.executable, "-m", "hushtorch", "run", folder / "servers.py"]
    environment = ENVIRONMENT | {"HUSHTORCH_KEYS": str(folder)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment):
        wait_for(lambda: sum(bool(each.read_text()) for each in folder.glob("*.address")) == 3)
        yield folder


def client(folder, name, at=None):
    host, port = Address.of((folder / f"{at or name}.address").read_text())
    return sy.WebsocketClientWorker(id=name, host=host, port=port, keys_folder=folder)


def test_the_old_names_send_search_and_share(folder):
    alice = client(folder, "alice")
    assert (torch.ones(2).send(alice) + alice.search("#x")[0]).get().tolist() == [2, 3]
    bob, carol = client(folder, "bob"), client(folder, "carol")
    x = alice.search("#x")[0].fix_precision().share(alice, bob, crypto_provider=carol).get()
    assert (x * x).decrypt().tolist() == [1, 4]
    with pytest.raises(sy.PrivacyError, match="must name holders"):
        bob.search("#x")[0].share(alice, bob, crypto_provider=carol)
    for each in (alice, bob, carol):
        each.close()
    with pytest.raises(sy.WorkerError, match=r"close\(\) was called"):
        alice.search("#x")


def test_another_server_at_the_address_is_refused(folder):
    with pytest.raises(sy.WorkerError, match="did not show the certificate"):
        client(folder, "alice", at="bob")
