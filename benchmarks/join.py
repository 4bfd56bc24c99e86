"""Times `cluster.join` on real workers, from their CSV files, and checks it against pandas."""

import argparse
import contextlib
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from timing import memory_of, print_row

import hushtorch as sy
from hushtorch.deployment.keys import make_keys
from hushtorch.tables.table import SharedTable

OWNERS, COLUMNS = ["bank", "shop"], 10


def write_table(folder: Path, owner: str, people: np.ndarray) -> pd.DataFrame:
    """Text ids, and numbers that may have gaps, which take the most words. The first is unique."""
    rng = np.random.default_rng(OWNERS.index(owner))
    values = rng.lognormal(8, 1, (len(people), COLUMNS)).round(2)
    frame = pd.DataFrame(values, columns=[f"{owner}{each}" for each in range(COLUMNS)])
    frame[f"{owner}0"] = np.arange(len(people))
    fields = [{"name": name, "type": "number"} for name in frame]
    frame["id"] = [f"P-{each:09}" for each in rng.permutation(people)]
    frame.to_csv(folder / f"{owner}.csv", index=False)
    schema = {"fields": [*fields, {"name": "id", "type": "string"}]}
    (folder / f"{owner}.json").write_text(json.dumps(schema))
    return frame


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as held:
        return f"127.0.0.1:{held.getsockname()[1]}"


@contextlib.contextmanager
def running(folder: Path, holders: list[str]) -> Iterator[dict[str, int]]:
    """Starts the workers, and yields their process ids. The data is open, for the check's sake."""
    addresses = {name: free_address() for name in [*OWNERS, *holders, "dealer"]}
    roles = f'holders = {holders}\ndealer = "dealer"\n'

    def parties(table: str, own: str) -> str:
        return "".join(
            f'[{table}.{n}]\naddress = "{a}"\n' for n, a in addresses.items() if n != own
        )

    for name in [*addresses, "analyst"]:
        make_keys(name, folder)
    (folder / "cluster.toml").write_text(f'name = "analyst"\n{roles}{parties("workers", "")}')
    with contextlib.ExitStack() as stack:
        workers = {}
        for name, address in addresses.items():
            config = f'name = "{name}"\nlisten = "{address}"\n[coordinators.analyst]\n'
            data = f'[data.{name}]\npath = "{name}.csv"\nschema = "{name}.json"\nkey = "id"\n'
            data += f'policy = "open"\n{roles}'
            path = folder / f"{name}.toml"
            path.write_text(config + parties("peers", name) + data * (name in OWNERS))
            command = [sys.executable, "-m", "hushtorch", "worker", "--config", path]
            workers[name] = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
            stack.enter_context(workers[name])
            stack.callback(workers[name].terminate)
        for name, worker in workers.items():
            if not any("listening" in line for line in worker.stderr):
                sys.exit(f"{name} did not start")
        yield {name: worker.pid for name, worker in workers.items()}


def require_same(table: SharedTable, expected: pd.DataFrame) -> None:
    found = pd.DataFrame({name: table[name].decrypt().numpy() for name in table.columns})
    found = found.sort_values("bank0", ignore_index=True)
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-7, atol=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="?", default=100_000, help="in each table")
    parser.add_argument("--overlap", type=float, default=1, help="the part that both tables have")
    parser.add_argument("--holders", nargs="+", default=OWNERS, help="owners, or any other names")
    options = parser.parse_args()
    people, shift = np.arange(options.rows), round(options.rows * (1 - options.overlap))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        bank, shop = (
            write_table(folder, "bank", people),
            write_table(folder, "shop", people + shift),
        )
        with (
            running(folder, options.holders) as pids,
            sy.connect(folder / "cluster.toml") as cluster,
        ):
            started = time.perf_counter()
            with sy.traffic() as sent:
                table = cluster.join(*OWNERS, on="id")
            seconds = time.perf_counter() - started
            sessions = {name: psutil.Process(pid).children()[0] for name, pid in pids.items()}
            total = sent.bytes + sent.dealer_bytes + sent.coordinator_bytes
            busy = sum(sum(each.cpu_times()[:2]) for each in sessions.values())
            row = {
                "Rows": f"{options.rows:,}",
                "Matches": f"{len(table):,}",
                "Seconds": f"{seconds:.1f}",
                "Processor seconds": f"{busy:.1f}",
                "MB sent": f"{total / 1e6:,.0f}",
            }
            for name, session in sessions.items():
                row[f"Peak MB, {name}"] = f"{memory_of(session.pid, 'VmHWM') / 1e6:,.0f}"
            require_same(table, bank.merge(shop, on="id").drop(columns="id"))
    print_row(row, 1)


if __name__ == "__main__":
    main()
