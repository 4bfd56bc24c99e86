"""Times federated rounds beside pfl and our own plain loop, and shows how they scale."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from federated_workloads import BATCH_SIZE, LETTERS, WORKLOADS, Shakespeare, loss_of
from timing import memory_of, print_row
from torch import nn

from hushtorch import federated as fl

ROUNDS = 10


def time_ours(model: nn.Module, clients: Mapping, **options: object) -> tuple[float, nn.Module]:
    """The median from the end of one round to the end of the next."""
    times = []
    options = {"rounds": ROUNDS, "batch_size": BATCH_SIZE, "lr": 0.05} | options
    result = fl.simulate(
        model,
        clients,
        eval_every=0,
        on_round=lambda _: times.append(time.perf_counter()),
        **options,
    )
    return statistics.median(b - a for a, b in itertools.pairwise(times[1:])), result.model


def best_of_ours(model: nn.Module, clients: Mapping, runs: int, **options: object) -> float:
    """The better of one thread and all, as for pfl. Each is a median of so many runs."""
    seconds = []
    for threads in 1, torch.get_num_threads():
        torch.set_num_threads(threads)
        times = [time_ours(model, clients, **options)[0] for _ in range(runs)]
        seconds.append(statistics.median(times))
    return min(seconds)


def time_pfl(python: str, name: str) -> tuple[float, ...]:
    """The better of one thread and all."""
    command = [python, Path(__file__).with_name("pfl_peer.py"), name, str(ROUNDS)]
    runs = []
    for threads in {"OMP_NUM_THREADS": "1"}, {}:
        ran = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
        if ran.returncode:
            sys.exit(f"pfl failed:\n{ran.stderr}")
        runs.append(tuple(map(float, ran.stdout.split())))
    return min(runs)


def against_pfl(python: str | None) -> None:
    for number, (name, workload) in enumerate(WORKLOADS.items(), 1):
        model, clients = workload.build()
        options = {"clients_per_round": workload.clients_per_round, "lr": workload.lr}
        looped, _ = time_ours(model, clients, batched=False, **options)
        _, trained = time_ours(model, clients, **options)
        seconds = best_of_ours(model, clients, workload.runs, **options)
        loss = loss_of(trained, clients)
        row = {"Workload": name, "Seconds": f"{seconds:.3f}", "In a loop": f"{looped:.3f}"}
        row["Loss after"] = f"{loss:.3f}"
        if python:
            theirs, their_loss = time_pfl(python, name)
            row |= {"pfl": f"{theirs:.3f}", "Its loss": f"{their_loss:.3f}"}
            row["Speed-up"] = f"{theirs / seconds:.1f}x"
            if abs(loss - their_loss) > 0.25 * their_loss:  # They sample other clients.
                sys.exit(f"The two did not learn alike: {row}")
        print_row(row, number)


def scaling() -> None:
    """Small to large, as the peak of a process only rises."""
    sizes = [(1000, 100), (100_000, 100), (100_000, 1000), (100_000, 10_000)]
    for number, (population, cohort) in enumerate(sizes, 1):
        clients = fl.synthetic(clients=population, samples=100)
        seconds, _ = time_ours(nn.Linear(60, 10), clients, clients_per_round=cohort, rounds=4)
        row = {
            "Clients": f"{population:,}",
            "In a round": f"{cohort:,}",
            "Seconds": f"{seconds:.3f}",
        }
        print_row(row | {"Peak MB": f"{memory_of('self', 'VmHWM') / 1e6:.0f}"}, number)


def recurrent() -> None:
    """W4's model with other recurrent layers. Each of ten clients takes one batch."""
    torch.set_num_threads(1)
    kinds = [(nn.LSTM, 20), (nn.LSTM, 80), (nn.GRU, 40), (nn.RNN, 40)]
    for number, (kind, length) in enumerate(kinds, 1):
        x = torch.randint(LETTERS, (10, BATCH_SIZE, length + 1))
        clients = {client: (each[:, :-1], each[:, -1]) for client, each in enumerate(x)}
        row = {"Layers": kind.__name__, "Length": str(length)}
        for width in 32, 64, 128, 256:
            model = Shakespeare()
            model.lstm, model.head = kind(8, width, 2, batch_first=True), nn.Linear(width, LETTERS)
            alone, together = (
                time_ours(model, clients, rounds=4, batched=b)[0] for b in (False, True)
            )
            row[f"Width {width}"] = f"{alone / together:.1f}x"
        print_row(row, number)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pfl-python", help="the interpreter of an environment with pfl")
    python = parser.parse_args().pfl_python
    if sys.platform == "linux":
        scaling()
        print()
    against_pfl(python)
    print()
    recurrent()


if __name__ == "__main__":
    main()
