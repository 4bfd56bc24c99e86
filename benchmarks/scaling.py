"""How an encrypted step's time and memory grow with the batch, and with the holders."""

import sys

import torch
from timing import OUR_TOLERANCE, Run, memory_of, print_row, time_workload
from workloads import WORKLOADS, Workload, classify

import hushtorch as sy
from hushtorch import zoo

REPEATS = 3


def measure(workload: Workload, holders: int = 2) -> tuple[Run, float]:
    """A warm run, and how far any worker's peak memory rose over its idle size, in MB."""
    with sy.local_cluster(*range(holders), "dealer") as workers:
        *holding, dealer = workers
        idle = [memory_of(worker.pid, "VmHWM") for worker in workers]
        timing = time_workload(
            workload, lambda x: sy.share(x, *holding, crypto_provider=dealer), REPEATS
        )
        peaks = [memory_of(worker.pid, "VmHWM") for worker in workers]
    if timing.error > OUR_TOLERANCE:
        sys.exit(f"Wrong results, off by {timing.error:.0e}")
    return timing.warm, max(peak - start for peak, start in zip(peaks, idle, strict=True)) / 1e6


def by_batch() -> None:
    cases = [(zoo.network1, "mse", 128), (zoo.network2, "cross_entropy", 64)]
    for number, (factory, loss, batch) in enumerate(cases, 1):
        (small, small_mb), (large, large_mb) = (
            measure(classify(factory(), (size, 1, 28, 28), loss)) for size in (batch, 10 * batch)
        )
        row = {"Step": factory.__name__, "Batches": f"{batch} and {10 * batch:,}"}
        row["Seconds"] = f"{small.seconds:.3f} and {large.seconds:.3f}"
        row["Ratio"] = f"{large.seconds / small.seconds:.1f}"
        row["A worker's MB"] = f"{small_mb:,.0f} and {large_mb:,.0f}"
        print_row(row, number)


def by_holders() -> None:
    for number, name in enumerate(["relu", "network1-step", "network2-step"], 1):
        row, workload = {"Workload": name}, WORKLOADS[name]()
        for holders in 2, 3, 5:
            (seconds, sent), _ = measure(workload, holders)
            megabytes = (sent.bytes + sent.dealer_bytes) / 1e6
            row[f"{holders} holders"] = f"{seconds:.2f} s, {megabytes:,.0f} MB"
        print_row(row, number)


if __name__ == "__main__":
    torch.manual_seed(0)
    by_batch()
    print()
    by_holders()
