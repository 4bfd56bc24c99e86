"""Real workers for tests: a folder, keys and a config each, and the owner's side of approving."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import psutil

from hushtorch.deployment import keys
from hushtorch.errors import UsageError
from hushtorch.policy.state_folder import StateFolder

ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1"}
# Importing torch and pandas takes seconds, so one process does it, and forks each worker.
_LAUNCHER = """
import functools, json, os, runpy, signal, sys
import hushtorch.api, hushtorch.cli.main, hushtorch.cli.worker, hushtorch.data.frames
load = functools.cache(runpy.run_path)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
for line in sys.stdin:
    arguments, log, program = json.loads(line)
    main = load(program)["main"] if program else hushtorch.cli.main.main
    if pid := os.fork():
        print(pid, flush=True)
        continue
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    file = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(file, 1), os.dup2(file, 2), os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        print("exit status", main(arguments), flush=True)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(0)
"""
_launcher = None


def launch(arguments, log, program=None):
    """Runs the command in a process group of its own, and returns its id.

    `program` is a file whose `main(arguments)` runs in place of hushtorch's.
    """
    global _launcher
    if _launcher is None:
        _launcher = subprocess.Popen(
            [sys.executable, "-c", _LAUNCHER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=ENVIRONMENT,
        )
    order = [[*map(str, arguments)], str(log), program and str(program)]
    print(json.dumps(order), file=_launcher.stdin, flush=True)
    return int(_launcher.stdout.readline())


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


# The kernel gives ports from 32768 up to whoever connects, so one of those could be taken before
# its worker starts. Each process of xdist has a range of its own.
_FIRST_PORT = 20_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 12 * 1000
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 1000))


def free_ports(count):
    found = []
    while len(found) < count:
        port = next(_ports)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            found.append(port)
    return found


def toml(table, prefix=""):
    plain = [f"{k} = {json.dumps(v, default=str)}" for k, v in table.items() if type(v) is not dict]
    tables = [
        f"\n[{prefix}{name}]\n{toml(inner, f'{prefix}{name}.')}"
        for name, inner in table.items()
        if type(inner) is dict
    ]
    return "\n".join(plain + tables)


class Parties:
    """`workers` has each one's own keys for its config, as in {"north": {"data": {...}}}.

    By default, all are each other's peers. Use it in a `with` block, which starts and stops them.
    """

    program = None
    """See `launch`."""

    def __init__(self, root, workers, coordinators=("analyst",), timeout=30, **cluster_keys):
        self.root, self.pids = root, {}
        self.names = list(workers)
        self.ports = dict(zip(workers, free_ports(len(workers)), strict=True))
        everyone = [*dict.fromkeys([*workers, *coordinators])]
        for name in everyone:
            keys.make_keys(name, root / name)
        for name in everyone:
            for other in set(everyone) - {name}:
                shutil.copy(root / other / f"{other}.crt", root / name)
        endpoints = {name: {"address": f"127.0.0.1:{port}"} for name, port in self.ports.items()}
        for name, own in workers.items():
            config = {
                "name": name,
                "listen": endpoints[name]["address"],
                "coordinators": {each: {} for each in coordinators},
                "peers": {peer: endpoints[peer] for peer in workers if peer != name},
            }
            limits = {"timeout_seconds": timeout} | own.get("limits", {})
            self.config(name).write_text(toml(config | own | {"limits": limits}))
        for name in coordinators:
            cluster = {"name": name, "timeout_seconds": timeout, "workers": endpoints}
            self.cluster_file(name).write_text(toml(cluster | cluster_keys))

    def __enter__(self):
        try:
            self.start(*self.names)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        for name in [*self.pids]:
            self.kill(name)

    def config(self, name):
        return self.root / name / "worker.toml"

    def cluster_file(self, coordinator="analyst"):
        return self.root / coordinator / "cluster.toml"

    def log(self, name):
        path = self.root / name / "worker.log"
        return path.read_text() if path.exists() else ""

    def start(self, *names):
        before = {name: len(self.log(name)) for name in names}
        for name in names:
            arguments = ["worker", "--config", self.config(name)]
            self.pids[name] = launch(arguments, self.root / name / "worker.log", self.program)
        for name in names:
            wait_for(
                lambda n=name: (
                    "listening" in self.log(n)[before[n] :] or not is_running(self.pids[n])
                )
            )
            assert is_running(self.pids[name]), self.log(name)

    def signal(self, name, number):
        """To the worker and all its sessions."""
        os.killpg(self.pids[name], number)

    def kill(self, name):
        with contextlib.suppress(ProcessLookupError):
            self.signal(name, signal.SIGKILL)
        pid = self.pids.pop(name)
        wait_for(lambda: not is_running(pid))

    def sessions(self, name):
        """The processes of its sessions."""
        return psutil.Process(self.pids[name]).children()

    @contextlib.contextmanager
    def logging(self, name, text):
        """The block must make this worker log the text."""
        before = len(self.log(name))
        yield
        try:
            wait_for(lambda: text in self.log(name)[before:], 30)
        except AssertionError:
            raise AssertionError(f"{text!r} is not in:\n{self.log(name)[before:]}") from None

    def ledger(self, name):
        return StateFolder(self.root / name / f"{name}-state")

    def releases(self, name):
        path = self.ledger(name).log_file
        return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []

    @contextlib.contextmanager
    def answering(self, *names, approves=True, always=False, **terms):
        """These owners answer all that they are asked. Yields a list of (owner, request)."""
        asked, is_over = [], threading.Event()

        def answer():
            while not is_over.wait(0.02):
                for name in names or self.names:
                    for request in self.ledger(name).waiting():
                        asked.append((name, request))
                        with contextlib.suppress(UsageError):  # It was withdrawn meanwhile.
                            self.ledger(name).answer(request, approves, always, **terms)

        thread = threading.Thread(target=answer)
        thread.start()
        try:
            yield asked
        finally:
            is_over.set()
            thread.join()
