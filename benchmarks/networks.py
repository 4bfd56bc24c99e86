"""AriaNN's networks under both protocols: speed, traffic, memory, and agreement with float64.

Each row runs in a process of its own, so that its peak memory is its own. Linux only.
"""

import argparse
import concurrent.futures
import copy
import functools
import itertools
import multiprocessing
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from huggingface_hub import hf_hub_download
from timing import OUR_TOLERANCE, memory_of, print_row, seconds_of
from torch import Tensor, nn
from torch.nn import functional

import hushtorch as sy
from hushtorch import data, zoo

MARGIN = 0.01
"""An input counts if its top two logits differ by more."""
MEMORY_LIMIT = 8e9


class Case(NamedTuple):
    factory: Callable[[], nn.Module]
    source: str
    size: int
    items: int
    batch: int
    train_batch: int


def pretrained_resnet18() -> nn.Module:
    model = zoo.resnet18()
    zoo.load_weights(model, hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    return model


CASES = {
    "network1": Case(zoo.network1, "mnist", 28, 1280, 128, 128),
    "network2": Case(zoo.network2, "mnist", 28, 256, 128, 128),
    "lenet": Case(zoo.lenet, "mnist", 28, 256, 128, 128),
    "alexnet, 32": Case(zoo.alexnet, "cifar10", 32, 256, 128, 128),
    "alexnet, 64": Case(functools.partial(zoo.alexnet, 200, 64), "cifar10", 64, 128, 64, 32),
    "vgg16, 32": Case(zoo.vgg16, "cifar10", 32, 112, 16, 8),
    "vgg16, 64": Case(functools.partial(zoo.vgg16, 200, 64), "cifar10", 64, 16, 4, 2),
    "resnet18": Case(pretrained_resnet18, "photos", 224, 8, 2, 2),
}


def prepare(case: Case, source: Path) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    model, splits = case.factory().eval(), data.load(source, image_size=case.size, labelled=False)
    examples = splits.test or splits.train
    inputs, _ = examples.batch(torch.randperm(len(examples))[: case.items])
    if case.factory is not pretrained_resnet18:
        # An untrained network gives nearly all inputs one class. Centred logits are a harder test.
        with torch.no_grad():
            [*model.parameters()][-1] -= model(inputs).mean(0)
    return model, inputs


def infer(model: nn.Module, inputs: Tensor, batch: int, share: Callable) -> tuple[dict, bool]:
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(inputs.double())
        # Another copy fills the caches, so that opening the weights is in the figures.
        share(copy.deepcopy(model))(share(inputs[:1]))
        hidden = share(copy.deepcopy(model))
        with sy.traffic() as sent:
            started = time.perf_counter()
            got = torch.cat([sy.decrypt(hidden(share(part))) for part in inputs.split(batch)])
            seconds = time.perf_counter() - started
    best, second = exact.topk(2).values.unbind(1)
    agrees = (got.argmax(1) == exact.argmax(1))[best - second > MARGIN]
    same_five = (got.topk(5).indices == exact.topk(5).indices).all(1)
    row = {
        "Batch": str(batch),
        "s an item": f"{seconds / len(inputs):.3g}",
        "MB, holders": f"{sent.bytes / len(inputs) / 1e6:.3g}",
        "MB, dealer": f"{sent.dealer_bytes / len(inputs) / 1e6:.4g}",
        "Rounds": str(sent.rounds // len(inputs.split(batch))),
        "Same class": f"{agrees.sum()} of {len(agrees)}",
        "Same top five": f"{same_five.sum()} of {len(inputs)}",
        "Logits off by": f"{(got - exact).abs().max():.0e}",
    }
    return row, agrees.double().mean() >= 0.99


def train(model: nn.Module, inputs: Tensor, share: Callable) -> tuple[dict, bool]:
    def step(model: nn.Module, inputs: Tensor, labels: Tensor) -> None:
        functional.cross_entropy(model.train()(inputs), labels).backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()

    labels, exact = torch.randint(10, (len(inputs),)), copy.deepcopy(model).double()
    step(exact, inputs.double(), labels)
    hidden = share(model), share(inputs), share(labels)
    with sy.traffic() as sent:
        seconds = seconds_of(lambda: step(*hidden))
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    norms = [((sy.decrypt(p.grad) - q.grad).norm(), q.grad.norm()) for p, q in pairs]
    errors, sizes = torch.tensor(norms).T
    row = {
        "Batch": str(len(inputs)),
        "s an item": f"{seconds / len(inputs):.3g}",
        "MB, holders": f"{sent.bytes / len(inputs) / 1e6:.4g}",
        "MB, dealer": f"{sent.dealer_bytes / len(inputs) / 1e6:.4g}",
        "Rounds": str(sent.rounds),
        "Gradient off by": f"{errors.norm() / sizes.norm():.2%}",
        "Worst parameter": f"{(errors / sizes).max():.2%}",
    }
    return row, errors.norm() / sizes.norm() < OUR_TOLERANCE


def measure(task: str, name: str, protocol: str, source: Path) -> tuple[dict, bool]:
    case = CASES[name]
    model, inputs = prepare(case, source)
    with sy.local_cluster("a", "b", "dealer") as workers:

        def share(target: Tensor) -> Tensor:
            return sy.share(target, "a", "b", crypto_provider="dealer", protocol=protocol)

        if task == "inference":
            row, is_right = infer(model, inputs, case.batch, share)
        else:
            row, is_right = train(model, inputs[: case.train_batch], share)
        peak = sum(memory_of(pid, "VmHWM") for pid in ["self", *(each.pid for each in workers)])
    row = {"Model": name, "Protocol": f"`{protocol}`", **row, "Peak GB": f"{peak / 1e9:.1f}"}
    return row, bool(is_right) and peak < MEMORY_LIMIT


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for source in "mnist", "cifar10", "photos":
        parser.add_argument(f"--{source}", type=Path, required=True, help="a folder")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tasks", nargs="+", default=["inference", "training"])
    parser.add_argument("--protocols", nargs="+", default=["tree", "fss"])
    options, wrong = parser.parse_args(), []
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for task in options.tasks:
            rows = itertools.product(options.only, options.protocols)
            for number, (name, protocol) in enumerate(rows, 1):
                source = getattr(options, CASES[name].source)
                row, is_right = pool.submit(measure, task, name, protocol, source).result()
                print_row(row, number)
                wrong += [] if is_right else [f"{name} {task} with {protocol}"]
            print()
    if wrong:
        sys.exit(f"Wrong results, or too much memory, in: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
