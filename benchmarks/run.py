"""Times the encrypted workloads beside CrypTen and float32, and checks each result."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import OUR_TOLERANCE, median_seconds, online_seconds, print_row
from torch import nn
from workloads import LEARNING_RATE, WORKLOADS, Workload

import hushtorch as sy

CRYPTEN_TOLERANCE = 0.25  # It has 16 bits and rougher functions.
CRYPTEN_MODES = {"TFP": "holder 0 deals", "TTP": "real dealer"}
CRYPTEN_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 34),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def time_ours(workload: Workload, options: argparse.Namespace) -> tuple[float, float, sy.Traffic]:
    link = {"latency_ms": options.latency_ms, "bandwidth_mbps": options.bandwidth_mbps}
    with sy.local_cluster(*range(options.holders), "dealer", **link) as (*holding, dealer):
        work = workload.converted(
            lambda x: sy.share(x, *holding, crypto_provider=dealer, protocol=options.protocol)
        ).runner()
        with sy.traffic() as sent:
            results = work()
        error = workload.error([sy.decrypt(each) for each in results])
        clock = online_seconds if options.preprocess else median_seconds
        return clock(work, options.repeats), error, sent


def time_crypten(workload: Workload, python: str, mode: str, repeats: int) -> tuple[float, float]:
    one_hot = workload.targets
    if workload.loss == "cross_entropy":  # CrypTen takes no class indices.
        one_hot = nn.functional.one_hot(one_hot, 10).float()
    job = {
        "layers": [(type(layer).__name__, layer_arguments(layer)) for layer in workload.model],
        "weights": [parameter.detach() for parameter in workload.model.parameters()],
        "inputs": workload.inputs,
        "one_hot": one_hot,
        "loss": workload.loss,
        "learning_rate": LEARNING_RATE,
        "repeats": repeats,
    }
    with tempfile.TemporaryDirectory() as folder:
        source, destination = Path(folder, "job.pt"), Path(folder, "answer.pt")
        torch.save(job, source)
        command = [python, Path(__file__).with_name("crypten_peer.py"), source, destination, mode]
        environment = os.environ | CRYPTEN_ENVIRONMENT
        finished = subprocess.run(command, env=environment, capture_output=True, text=True)
        if not destination.exists():
            sys.exit(f"CrypTen failed in mode {mode}:\n{finished.stderr}")
        answer = torch.load(destination, weights_only=True)
    return statistics.median(answer["seconds"]), workload.error(answer["results"])


def layer_arguments(layer: nn.Module) -> tuple[object, ...]:
    match layer:
        case nn.Linear():
            return layer.in_features, layer.out_features, layer.bias is not None
        case nn.Conv2d():
            return layer.in_channels, layer.out_channels, layer.kernel_size
        case nn.MaxPool2d():
            return (layer.kernel_size,)
    return ()


def measure(name: str, options: argparse.Namespace) -> tuple[dict[str, str], bool]:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    plain = median_seconds(workload.converted(lambda x: x).runner(), 3 * options.repeats)
    seconds, error, sent = time_ours(workload, options)
    is_right = error < OUR_TOLERANCE
    row = {
        "Workload": name,
        "Seconds": f"{seconds:.3f}",
        "Error": f"{error:.0e}",
        "Rounds": str(sent.rounds),
        "MB, holders": f"{sent.bytes / 1e6:.1f}",
        "MB, dealer": f"{sent.dealer_bytes / 1e6:.1f}",
        "Times float32": f"{seconds / plain:.0f}",
    }
    if options.crypten_python:
        theirs = {
            title: time_crypten(workload, options.crypten_python, mode, options.repeats)
            for mode, title in CRYPTEN_MODES.items()
        }
        row |= {f"CrypTen, {title}": f"{run[0]:.3f}" for title, run in theirs.items()}
        fastest, its_error = min(theirs.values())
        row |= {"Its error": f"{its_error:.0e}", "Speed-up": f"{fastest / seconds:.1f}x"}
        is_right = is_right and its_error < CRYPTEN_TOLERANCE
    return row, is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--crypten-python", help="the interpreter of an environment with CrypTen")
    parser.add_argument("--holders", type=int, default=2, help="ours: CrypTen always has two")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--protocol", choices=["tree", "fss"], default="tree")
    parser.add_argument("--preprocess", action="store_true", help="time the online phase alone")
    parser.add_argument("--latency-ms", type=float, default=0, help="one way")
    parser.add_argument("--bandwidth-mbps", type=float)
    options = parser.parse_args()
    is_simulated = options.latency_ms or options.bandwidth_mbps
    if options.crypten_python and (is_simulated or options.preprocess):
        parser.error("CrypTen runs on plain loopback and deals live, so that would be no match")
    wrong = []
    for number, name in enumerate(options.only, 1):
        row, is_right = measure(name, options)
        print_row(row, number)
        wrong += [] if is_right else [name]
    if wrong:
        sys.exit(f"Wrong results in: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
