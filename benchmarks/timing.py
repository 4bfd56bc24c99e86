"""What the benchmarks share: their clocks, their tables, and what counts as right."""

import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

import hushtorch as sy

OUR_TOLERANCE = 0.01
"""In relative L2 norm."""
Finding = tuple[str, bool]


def report(checks: Iterable[Iterable[Finding]]) -> None:
    failures = 0
    for check in checks:
        torch.manual_seed(0)
        for finding, holds in check:
            print("ok    " if holds else "FAILED", finding, flush=True)
            failures += not holds
    sys.exit(f"{failures} checks failed" if failures else 0)


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    sy.synchronize()
    return time.perf_counter() - started


def median_seconds(work: Callable[[], object], repeats: int) -> float:
    return statistics.median(seconds_of(work) for _ in range(repeats))


def online_seconds(work: Callable[[], object], repeats: int) -> float:
    """The same, with each run's material dealt before the clock starts."""
    seconds = []
    for _ in range(repeats):
        sy.preprocess(work)
        seconds.append(seconds_of(work))
    return statistics.median(seconds)


def memory_of(pid: int | str, field: str) -> int:
    """On Linux only."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(rf"{field}:\s+(\d+) kB", status)[1]) * 1024


def print_row(row: dict[str, str], number: int) -> None:
    """Of a Markdown table, whose first row has the number 1."""
    if number == 1:
        print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
    print("| " + " | ".join(row.values()) + " |", flush=True)
