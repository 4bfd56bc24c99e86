"""Times Krum and the other robust rules on one thread, with the memory that each adds. On Linux."""

import argparse
import multiprocessing
import time
from pathlib import Path

import torch
from timing import memory_of, print_row

from hushtorch import federated as fl

RULES = {"krum": fl.Krum, "median": fl.Median, "trimmed_mean": fl.TrimmedMean, "rfa": fl.RFA}
REPORTS = {
    "random": lambda rows: rows,
    "offset": lambda rows: rows.mul_(1e-3).add_(100),
    "attacked": lambda rows: rows[:2].fill_(1e30),
    "colluding": lambda rows: rows[: len(rows) // 3].mul_(1e-3).add_(1e3),
    "identical": lambda rows: rows.copy_(rows[0].clone()),
}
"""Each changes normal random numbers in place. A matrix product alone gets the later ones wrong."""


def measure(rule: str, kind: str, clients: int, numbers: int) -> dict[str, str]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    algorithm, shares = RULES[rule](), torch.full((clients,), 1 / clients)
    reports = torch.randn(clients, numbers)
    REPORTS[kind](reports)
    algorithm.aggregate(torch.randn(7, 7), shares[:7])  # The first call loads torch's kernels.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started, cpu = memory_of("self", "VmRSS"), time.perf_counter(), time.thread_time()
    algorithm.aggregate(reports, shares)
    return {
        "Rule": rule,
        "Reports": f"{clients:,} x {numbers:,}, {kind}, {reports.nbytes / 1e6:,.0f} MB",
        "Seconds": f"{time.perf_counter() - started:.2f}",
        "CPU seconds": f"{time.thread_time() - cpu:.2f}",
        "Added at the peak, MB": f"{(memory_of('self', 'VmHWM') - before) / 1e6:,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=10_000)
    parser.add_argument("--numbers", type=int, default=610, help="nn.Linear(60, 10) has 610")
    parser.add_argument("--rules", nargs="+", choices=RULES, default=[*RULES])
    parser.add_argument("--reports", nargs="+", choices=REPORTS, default=["random"])
    flags = parser.parse_args()
    cases = [(rule, kind) for rule in flags.rules for kind in flags.reports]
    for number, case in enumerate(cases, 1):
        # Each has its own process, so that none reuses the memory that another freed.
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print_row(pool.apply(measure, (*case, flags.clients, flags.numbers)), number)


if __name__ == "__main__":
    main()
