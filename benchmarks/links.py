"""Times inference with each protocol on simulated links, dealt live and dealt ahead."""

import argparse
import functools
import sys

import torch
from timing import OUR_TOLERANCE, print_row, time_workload
from workloads import classify

import hushtorch as sy
from hushtorch import zoo

LINKS = {
    "loopback": {},
    "1 ms, 1 Gbit/s": {"latency_ms": 1, "bandwidth_mbps": 1000},
    "40 ms, 10 Gbit/s": {"latency_ms": 40, "bandwidth_mbps": 10_000},
    "40 ms, 100 Mbit/s": {"latency_ms": 40, "bandwidth_mbps": 100},
}
CASES = [(zoo.network1, 1), (zoo.network2, 1), (zoo.network1, 128)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats, rows = parser.parse_args().repeats, 0
    for name, link in LINKS.items():
        with sy.local_cluster("a", "b", "dealer", **link):
            for factory, batch in CASES:
                torch.manual_seed(0)
                workload = classify(factory(), (batch, 1, 28, 28))
                row = {"Link": name, "Inference": f"{factory.__name__}, batch {batch}"}
                for protocol in "tree", "fss":
                    share = functools.partial(_share, protocol=protocol)
                    for title, ahead in ("live", False), ("dealt ahead", True):
                        timing = time_workload(workload, share, repeats, ahead)
                        if timing.error > OUR_TOLERANCE:
                            sys.exit(f"Wrong results in {row}")
                        row[f"`{protocol}`, {title}"] = f"{timing.warm.seconds:.3f}"
                print_row(row, rows := rows + 1)


def _share(target: torch.Tensor, protocol: str) -> torch.Tensor:
    return sy.share(target, "a", "b", crypto_provider="dealer", protocol=protocol)


if __name__ == "__main__":
    main()
