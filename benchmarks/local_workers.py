"""Real workers on this machine, from config files, for the benchmarks that need hosted data."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from hushtorch.deployment.keys import make_keys


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return f"127.0.0.1:{held.getsockname()[1]}"


@contextlib.contextmanager
def started(log: Path, *arguments: object) -> Iterator[int]:
    """Runs a command of ours that serves, and yields its process id once it is ready."""
    command = [sys.executable, "-m", "hushtorch", *map(str, arguments)]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while "listening" not in log.read_text():
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield process.pid
        finally:
            process.terminate()


@contextlib.contextmanager
def running(
    folder: Path, tables: Mapping[str, str], roles: str, version: int = 1
) -> Iterator[dict[str, int]]:
    """Starts a worker for each name, with those tables in its config. Yields the process ids.

    It writes `cluster.toml` too, with `roles` at its top.
    """
    addresses = {name: free_address() for name in tables}

    def parties(table: str, own: str) -> str:
        others = [(name, address) for name, address in addresses.items() if name != own]
        return "".join(f'[{table}.{name}]\naddress = "{address}"\n' for name, address in others)

    for name in [*addresses, "analyst"]:
        make_keys(name, folder)
    (folder / "cluster.toml").write_text(f'name = "analyst"\n{roles}{parties("workers", "")}')
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, address in addresses.items():
            top = f'version = {version}\nname = "{name}"\nlisten = "{address}"\n'
            path, log = folder / f"{name}.toml", folder / f"{name}.log"
            path.write_text(f"{top}[coordinators.analyst]\n{parties('peers', name)}{tables[name]}")
            workers[name] = stack.enter_context(started(log, "worker", "--config", path))
        yield workers
