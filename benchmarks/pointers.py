"""Times work on pointers beside the same work on local tensors, and checks each result."""

import copy
import statistics
import time
from collections.abc import Callable

import torch
from workloads import WORKLOADS

import hushtorch as sy

REPEATS = 15
Work = Callable[[], object]


def seconds_each(work: Work, count: int) -> float:
    started = time.perf_counter()
    for _ in range(count):
        work()
    sy.synchronize()
    return (time.perf_counter() - started) / count


def compare(title: str, local: Work, remote: Work, count: int) -> None:
    """The two take turns, so that the machine's moods fall on both."""
    pairs = [(seconds_each(local, count), seconds_each(remote, count)) for _ in range(REPEATS)]
    here, there = (statistics.median(each) * 1e6 for each in zip(*pairs, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in pairs)
    print(f"| {title} | {here:,.1f} | {there:,.1f} | {ratio:.1f}x |", flush=True)


def time_on(worker: sy.Worker, kind: str) -> None:
    x, y = torch.randn(5), torch.randn(5)
    p, q = sy.send(x, worker), sy.send(y, worker)
    assert torch.equal(sy.get(p + q), x + y)
    compare(f"`x + y` on 5 elements, {kind}", lambda: x + y, lambda: p + q, 5000)

    workload = WORKLOADS["network1-step"]()
    local = workload.converted(copy.copy).runner()
    remote = workload.converted(lambda each: sy.send(each, worker)).runner()
    torch.testing.assert_close([sy.get(each) for each in remote()], local())
    compare(f"network1 step, {kind}", local, remote, 50)


def round_trip(worker: sy.Worker) -> None:
    large = torch.rand(2**28)
    started = time.perf_counter()
    back = sy.get(sy.send(large, worker))
    seconds = time.perf_counter() - started
    assert torch.equal(back, large)
    print(f"\n1 GiB to a process and back: {seconds:.1f} s\n")


def main() -> None:
    torch.manual_seed(0)
    print("| Work | Local, µs | On pointers, µs | Ratio |\n|---|---|---|---|")
    time_on(sy.VirtualWorker(id="virtual"), "virtual worker")
    torch.set_num_threads(1)  # As in a worker's process.
    with sy.local_cluster("process") as (worker,):
        time_on(worker, "process")
        round_trip(worker)


if __name__ == "__main__":
    main()
