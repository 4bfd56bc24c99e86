"""Follows docs/deployment.md: its files and its commands, with each party a program of its own.

With --namespaces, which needs root and iproute2, each party has its own network, and all but the
relay's refuse inbound connections. Otherwise the relay is on loopback.
"""

import contextlib
import os
import pty
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import psutil
import pytest
import torch
from parties import ENVIRONMENT, free_ports, wait_for

from hushtorch import zoo

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r'```(\w+) title="(.*?)"\n(.*?)```', re.DOTALL)
BLOCKS = BLOCK.findall((DOCS / "deployment.md").read_text())
COMMANDS = {text.split()[1]: text.replace("\\\n", "") for kind, _, text in BLOCKS if kind == "sh"}
FILES = {name: text for kind, name, text in BLOCKS if kind != "sh"}
OWNERS, WORKERS = ["north", "south"], ["north", "south", "dealer"]
PARTIES = [*WORKERS, "analyst"]
HOSTS = {name: f"10.0.0.{n}" for n, name in enumerate([*PARTIES, "relay"], 1)}
FINGERPRINT = re.compile(r"(?:[0-9a-f]{4}-){11}[0-9a-f]{4}")
LISTEN = "import socket; s = socket.create_server(('', 8777)); print(flush=True); input()"
DIAL = "import socket, sys; socket.create_connection((sys.argv[1], 8777), 2)"


def patients(count):
    scores = torch.randn(count, 3).clamp(-3, 3)
    raw = scores * torch.tensor([15, 2e4, 0.1]) + torch.tensor([55, 65_000, 0.4])
    return raw, (scores @ torch.tensor([1.0, -1, 1]) < 0).long()


def write_patients(root):
    headers = {"north": "age,income,marker,outcome", "south": "marker,outcome,income,age"}
    for owner, header in headers.items():
        rows = [header]
        for (age, income, marker), label in zip(*patients(900), strict=True):
            cells = {"age": f"{age:.0f}", "income": f"{income:.2f}", "marker": f"{marker:.3f}"}
            cells["outcome"] = ["ill", "well"][label]
            rows.append(",".join(cells[name] for name in header.split(",")))
        (root / owner / "patients.csv").write_text("\n".join(rows))


@pytest.fixture
def prefixes(request):
    """What to put before each party's commands."""
    if not request.config.getoption("--namespaces"):
        yield dict.fromkeys(HOSTS, ())
        return
    spaces = {name: f"hushtorch-{os.getpid()}-{name}" for name in [*HOSTS, "switch"]}
    inside = {name: ("ip", "netns", "exec", spaces[name]) for name in HOSTS}

    def ip(space, line):
        subprocess.run(["ip", "-n", spaces[space], *line.split()], check=True)

    def is_reachable(party):
        """From the relay's machine, while a program there does listen."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([*inside[party], sys.executable, "-c", LISTEN], **pipes) as listener:
            assert listener.stdout.readline()
            dial = [*inside["relay"], sys.executable, "-c", DIAL, HOSTS[party]]
            call = subprocess.run(dial, capture_output=True)
            listener.communicate(b"\n")
        return call.returncode == 0

    with contextlib.ExitStack() as cleanup:
        for space in spaces.values():
            subprocess.run(["ip", "netns", "add", space], check=True)
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", space])
        ip("switch", "link add name switch up type bridge")
        for name, host in HOSTS.items():
            ip("switch", f"link add name {name} type veth peer name eth0 netns {spaces[name]}")
            ip("switch", f"link set {name} master switch up")
            ip(name, f"address add {host}/24 dev eth0")
            ip(name, "link set eth0 up")
        for name in PARTIES:
            assert is_reachable(name)
            # The only TCP that gets in is from the relay's port, to a port that dials out.
            replies = f"from {HOSTS['relay']} ipproto tcp sport 443 dport 32768-60999"
            ip(name, f"rule add pref 10 iif eth0 {replies} lookup local")
            ip(name, "rule add pref 20 iif eth0 ipproto tcp prohibit")
            ip(name, "rule add pref 30 lookup local")
            ip(name, "rule delete pref 0")
            assert not is_reachable(name)
        yield inside


class Machines:
    """Runs each party's commands in its folder, at a terminal."""

    def __init__(self, root, prefixes, cleanup):
        self.root, self.prefixes, self._cleanup, self._count = root, prefixes, cleanup, 0
        local = f"127.0.0.1:{free_ports(1)[0]}"
        self.addresses = {"relay.example.org:443": local, "0.0.0.0:443": local}
        if prefixes["relay"]:
            self.addresses = {"relay.example.org:443": f"{HOSTS['relay']}:443"}

    def localised(self, text):
        for shown, real in self.addresses.items():
            text = text.replace(shown, real)
        return text

    def start(self, party, line):
        program, *arguments = shlex.split(self.localised(line))
        module = ["-m", "hushtorch"] if program == "hushtorch" else []
        self._count += 1
        log = self.root / f"{self._count}-{party}-{arguments[0]}.log"
        keyboard, terminal = pty.openpty()
        self._cleanup.callback(os.close, keyboard)
        with log.open("w") as file:
            process = subprocess.Popen(
                [*self.prefixes[party], sys.executable, *module, *arguments],
                cwd=self.root / party,
                env=ENVIRONMENT,
                stdin=terminal,
                stdout=file,
                stderr=file,
            )
        os.close(terminal)
        process.log, process.type = log.read_text, lambda text: os.write(keyboard, text.encode())
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process


def finish(*processes):
    for process in processes:
        assert process.wait(timeout=300) == 0, process.log()
    return "".join(process.log() for process in processes)


def await_line(process, text):
    wait_for(lambda: text in process.log() or process.poll() is not None, 300)
    assert text in process.log()


def is_back(log):
    return "INFO connected to the relay" in log.partition("not connected to the relay")[2]


def set_up(machines):
    """Steps 1 to 4. Returns the relay and the workers."""
    root, start = machines.root, machines.start
    for party in HOSTS:
        (root / party).mkdir()
    write_patients(root)
    for name in [name for name in FILES if name.startswith("analyst/")]:
        (root / name).write_text(FILES[name])
    finish(*[start(party, COMMANDS["certs"].replace("north", party)) for party in PARTIES])
    for party in WORKERS:
        shutil.copy(root / party / f"{party}.crt", root / "analyst")
    (announced,) = FINGERPRINT.findall(finish(start("analyst", COMMANDS["init"])))
    for party in HOSTS:
        shutil.copytree(root / "analyst" / "study" / party, root / party, dirs_exist_ok=True)
    written = tomllib.loads((root / "north" / "worker.toml").read_text())
    assert written == tomllib.loads(machines.localised(FILES["north/worker.toml"]))

    relay = start("relay", COMMANDS["relay"])
    await_line(relay, "listening")
    workers = [start(party, COMMANDS["worker"]) for party in WORKERS]
    status = start("analyst", COMMANDS["status"])
    for process in [*workers, status]:
        await_line(process, "Do they all have the same?")
        assert FINGERPRINT.findall(process.log()) == [announced]
    for worker, answer in zip(workers, ["yes", announced, "y"], strict=True):
        worker.type(f"{answer}\n")
        await_line(worker, "is listening through the relay")
        assert "warning" not in worker.log().lower()
        if not machines.prefixes["north"]:  # psutil sees only its own network.
            sockets = psutil.Process(worker.pid).net_connections()
            assert {each.status for each in sockets} == {psutil.CONN_ESTABLISHED}
    ((_, _, terms),) = BLOCK.findall((DOCS / "checking.md").read_text())
    assert terms.partition("Privacy budget")[0] in workers[0].log()
    status.type("yes\n")
    said = finish(status)
    assert all(f"{name}: up" in said for name in WORKERS)
    keys = sorted(str(path.relative_to(root)) for path in root.rglob("*.key"))
    assert keys == sorted(f"{party}/{party}.key" for party in PARTIES)
    return relay, workers


@pytest.mark.slow
def test_two_hospitals_train_together_from_the_manual(tmp_path, prefixes):
    def accuracy(model, name):
        zoo.load_weights(model, tmp_path / "analyst" / name)
        x, y = patients(1000)
        return (model.eval()(x).argmax(1) == y).float().mean()

    with contextlib.ExitStack() as cleanup:
        machines = Machines(tmp_path, prefixes, cleanup)
        start = machines.start
        relay, workers = set_up(machines)

        training = start("analyst", COMMANDS["train"])
        await_line(training, "Epoch 2")
        relay.kill()
        assert training.wait(timeout=300) == 1 and "--resume" in training.log()
        relay = start("relay", COMMANDS["relay"])
        for worker in workers:
            wait_for(lambda worker=worker: is_back(worker.log()), 300)

        training = start("analyst", f"{COMMANDS['train']} --resume")
        for owner in OWNERS:
            await_line(training, f"Waiting for '{owner}' to approve")
        assert re.search("Resuming 'study' after [1-5] epochs", training.log())
        for owner in OWNERS:
            assert not (tmp_path / "analyst" / "risk.pt").exists()
            approving = start(owner, COMMANDS["approve"])
            approving.type("y\n")
            shown = finish(approving)
            assert "[32, 3]" in shown and "Multiply" in shown and "Approved." in shown
        assert "Its inputs  'age', 'income', 'marker'" in finish(training)
        assert "the columns' means and deviations [2, 3], the weights." in training.log()
        assert accuracy(zoo.mlp(2, 3), "risk.pt") > 0.9

        predicting = start("analyst", "python predict.py")
        assert "epsilon 2 for the whole run" in finish(start("analyst", COMMANDS["federate"]))
        assert finish(predicting) == "ill\n"
        exec(FILES["analyst/nets.py"], nets := {})
        # No seed fixes the noise. In a simulation this is 0.96, with a deviation of 0.008.
        assert accuracy(nets["risk"](3, 2), "federated.pt") > 0.88
        flags = "--model nets.py:risk --load federated.pt --dataset ../north/patients.csv"
        scored = finish(start("analyst", f"hushtorch infer {flags} --virtual"))
        assert float(re.search(r"Accuracy +([\d.]+)%", scored)[1]) > 85
        assert re.search(r"epsilon (1|1\.0\d*) left of 3", finish(start("north", COMMANDS["log"])))

        for process in [*workers, relay]:
            process.terminate()
        said = finish(*workers)
        assert all(f"{name} has stopped" in said for name in WORKERS)
        finish(relay)
