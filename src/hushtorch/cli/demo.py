"""`hushtorch demo`: one training loop, run in the clear and then on secret shares."""

import argparse
import copy
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hushtorch.cli.curves import Curves, plot, require_plottable
from hushtorch.cli.extras import require_extra
from hushtorch.errors import UsageError
from hushtorch.protocols.sharing import split
from hushtorch.ring.encoding import DEFAULT_PRECISION, encode
from hushtorch.tensors.backends import SharedBackend
from hushtorch.tensors.conversions import share
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.value import Format, Value
from hushtorch.workers.cluster import local_cluster
from hushtorch.workers.group import Group
from hushtorch.workers.traffic import synchronize, traffic
from hushtorch.workers.worker import Worker
from hushtorch.zoo import digits_cnn

_BATCH_SIZE = 64


class Digits(NamedTuple):
    train_images: Tensor
    train_labels: Tensor
    test_images: Tensor
    test_labels: Tensor


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the curves to this file")
    parser.add_argument("--epochs", type=int, default=8, help="default: %(default)s")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> None:
    require_extra("demo", "sklearn", "tqdm")
    if options.epochs < 1:
        raise UsageError(f"--epochs must be at least 1, not {options.epochs}")
    if options.plot:
        require_plottable(options.plot)

    torch.manual_seed(0)
    digits, model = _load_digits(), digits_cnn()
    print(f"Training a CNN on {len(digits.train_images):,} handwritten digits.")
    in_the_clear = _train(copy.deepcopy(model), digits, options.epochs, "in the clear")

    with local_cluster("alice", "bob", "dealer") as workers:
        print(
            "Three processes, linked by TLS:", ", ".join(f"{w.id} (pid {w.pid})" for w in workers)
        )
        alice, bob, dealer = workers
        started = time.perf_counter()
        with traffic() as sent:
            share(model, alice, bob, crypto_provider=dealer)
            images, alices_share = _share_and_keep_receipt(digits.train_images, alice, bob, dealer)
            rest = (share(each, alice, bob, crypto_provider=dealer) for each in digits[1:])
            secret = Digits(images, *rest)
            encrypted = _train(model, secret, options.epochs, "encrypted")
        seconds = time.perf_counter() - started

    pixels = (0, 0, 3, slice(2, 5))
    print(
        f"\nTest accuracy   {encrypted.accuracy[-1]:.1%} encrypted, "
        f"{in_the_clear.accuracy[-1]:.1%} in the clear\n"
        f"Time            {seconds:.1f} s\n"
        f"Rounds          {sent.rounds:,}\n"
        f"Bytes           {sent.bytes / 1e6:,.0f} MB between the holders, "
        f"{sent.dealer_bytes / 1e6:,.0f} MB from the dealer\n"
        f"Revealed        each epoch's loss and test accuracy, and only to this script\n\n"
        f"Three pixels    {digits.train_images[pixels].tolist()}\n"
        f"What alice has  {alices_share[pixels].tolist()}"
    )
    if options.plot:
        plot({"encrypted": encrypted, "in the clear": in_the_clear}, options.plot)
        print(f"\nThe curves are in {options.plot}")


def _train(model: nn.Module, digits: Digits, epochs: int, title: str) -> Curves:
    """Stock PyTorch. It does not know whether its tensors are shared."""
    from tqdm import tqdm

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    batches = list(
        zip(
            digits.train_images.split(_BATCH_SIZE),
            digits.train_labels.split(_BATCH_SIZE),
            strict=True,
        )
    )
    curves = Curves()
    with tqdm(total=epochs * len(batches), desc=f"{title:>12}", unit="batch") as progress:
        for _ in range(epochs):
            losses = []
            for images, labels in batches:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
                synchronize()  # Or the bar would show what was asked for, not what is done.
                progress.update()
            with torch.no_grad():
                correct = model(digits.test_images).argmax(1).eq(digits.test_labels).sum()
            curves.loss.append(_reveal(torch.stack(losses).mean()))
            curves.accuracy.append(_reveal(correct) / len(digits.test_labels))
            progress.set_postfix(
                loss=f"{curves.loss[-1]:.3f}", accuracy=f"{curves.accuracy[-1]:.1%}"
            )
    return curves


def _share_and_keep_receipt(
    images: Tensor, alice: Worker, bob: Worker, dealer: Worker
) -> tuple[Tensor, Tensor]:
    """`share`, by hand, with a copy of what alice is sent. No worker will give its share out."""
    backend = SharedBackend(Group.of([alice, bob], dealer))
    parts = split(encode(images, DEFAULT_PRECISION), holders=2)
    format = Format(DEFAULT_PRECISION, DEFAULT_PRECISION)
    value = Value.stored(backend, backend.hand_out(parts), images.shape, format)
    return SharedTensor._over(Storage.of(value), value.layout, images.dtype), parts[0]


def _reveal(scalar: Tensor) -> float:
    return float(scalar.decrypt() if isinstance(scalar, SharedTensor) else scalar)


def _load_digits() -> Digits:
    from sklearn.datasets import load_digits

    pixels, classes = load_digits(return_X_y=True)
    images = (torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) - 4) / 8
    order = torch.randperm(len(images))
    train, test = order.tensor_split([len(order) * 4 // 5])
    labels = torch.tensor(classes, dtype=torch.int64)
    return Digits(images[train], labels[train], images[test], labels[test])
