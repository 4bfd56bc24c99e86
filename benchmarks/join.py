"""Times `cluster.join` on real workers, from their CSV files, and checks it against pandas."""

import argparse
import contextlib
import json
import tempfile
import time
from pathlib import Path

import local_workers
import numpy as np
import pandas as pd
import psutil
from timing import memory_of, print_row

import hushtorch as sy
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


def running(folder: Path, holders: list[str]) -> contextlib.AbstractContextManager[dict[str, int]]:
    """The data is open, for the check's sake."""
    roles, tables = (
        f'holders = {holders}\ndealer = "dealer"\n',
        dict.fromkeys([*holders, "dealer"], ""),
    )
    for name in OWNERS:
        tables[name] = f'[data.{name}]\npath = "{name}.csv"\nschema = "{name}.json"\nkey = "id"\n'
        tables[name] += f'policy = "open"\n{roles}'
    return local_workers.running(folder, tables, roles)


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
