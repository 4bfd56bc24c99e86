"""Times the same work on real workers, linked directly and through `hushtorch relay`.

All run on this machine, so this shows the cost of copying and of waking the relay, and not that of
a longer way over a network.
"""

import argparse
import contextlib
import functools
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import torch
from local_workers import free_address, started
from timing import OUR_TOLERANCE, median_seconds, memory_of, print_row, time_workload
from workloads import classify

import hushtorch as sy
from hushtorch import zoo
from hushtorch.deployment.keys import make_keys

WORKERS = ["north", "south", "dealer"]
ROLES = 'holders = ["north", "south"]\ndealer = "dealer"\n'
DATA = '[data.rows]\npath = "rows.csv"\nlabel = "y"\ntask = "regression"\npolicy = "open"\n'
FORMULA = "y ~ a + b + c + d"


def make_rows(count: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(count, 4)).round(3), columns=[*"abcd"])
    return frame.assign(y=(frame @ [1, -1, 0.5, 0] > rng.logistic(size=count)).astype(int))


@contextlib.contextmanager
def running(folder: Path, relay: str | None) -> Iterator[None]:
    """Starts the workers, and writes the cluster file. With a relay, none of them listens."""
    addresses = {name: free_address() for name in WORKERS}

    def parties(table: str, own: str) -> str:
        lines = {name: "" if relay else f'address = "{at}"\n' for name, at in addresses.items()}
        return "".join(f"[{table}.{name}]\n{line}" for name, line in lines.items() if name != own)

    shared = f'relay = "{relay}"\n' if relay else ""
    cluster = f'name = "analyst"\n{shared}{ROLES}{parties("workers", "")}'
    (folder / "cluster.toml").write_text(cluster)
    with contextlib.ExitStack() as stack:
        for name, address in addresses.items():
            config = f'name = "{name}"\n' + (shared or f'listen = "{address}"\n')
            config += f"[coordinators.analyst]\n{parties('peers', name)}"
            config += (DATA + ROLES) * (name == "north")
            (path := folder / f"{name}.toml").write_text(config)
            stack.enter_context(started(folder / f"{name}.log", "worker", "--config", path))
        yield


def measure(cluster_file: Path, frame: pd.DataFrame, repeats: int) -> dict[str, float]:
    seconds = {"`sy.connect`": median_seconds(lambda: sy.connect(cluster_file).close(), repeats)}
    with sy.connect(cluster_file) as cluster:

        def share(target: torch.Tensor) -> torch.Tensor:
            return sy.share(target, *cluster.holders, crypto_provider=cluster.dealer)

        for factory in zoo.network1, zoo.network2:
            torch.manual_seed(0)
            workload = classify(factory(), (128, 1, 28, 28), "cross_entropy")
            timing = time_workload(workload, share, repeats)
            if timing.error > OUR_TOLERANCE:
                sys.exit(f"Wrong results for {factory.__name__}")
            seconds[f"A training step of {factory.__name__}, batch 128"] = timing.warm.seconds

        fit = functools.partial(cluster.table("rows").glm, FORMULA, "binomial")
        expected = sm.GLM.from_formula(FORMULA, frame, family=sm.families.Binomial()).fit()
        np.testing.assert_allclose(fit().params, expected.params, atol=1e-3)
        seconds[f"A logistic `glm` of {len(frame):,} rows"] = median_seconds(fit, repeats)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder, frame, relay = Path(name), make_rows(options.rows), free_address()
        frame.to_csv(folder / "rows.csv", index=False)
        for party in [*WORKERS, "analyst"]:
            make_keys(party, folder)
        with running(folder, None):
            direct = measure(folder / "cluster.toml", frame, options.repeats)
        command = ["relay", "--listen", relay, "--certificates", folder]
        with started(folder / "relay.log", *command) as pid, running(folder, relay):
            relayed = measure(folder / "cluster.toml", frame, options.repeats)
            peak = memory_of(pid, "VmHWM")
    for number, work in enumerate(direct, 1):
        row = {"Work": work, "Direct, s": f"{direct[work]:.3f}"}
        row["Relayed, s"] = f"{relayed[work]:.3f}"
        print_row(row | {"Ratio": f"{relayed[work] / direct[work]:.2f}"}, number)
    print(f"\nThe relay's peak memory was {peak / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
