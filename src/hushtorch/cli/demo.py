"""`hushtorch demo`: one training loop, on two owners' digits: in the clear, then on shares."""

import argparse
import copy
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hushtorch.cli.curves import plot
from hushtorch.cli.options import require_at_least
from hushtorch.cli.progress import Progress, progress
from hushtorch.extras import require_extra
from hushtorch.outputs import require_plottable
from hushtorch.protocols.sharing import split
from hushtorch.ring.encoding import DEFAULT_PRECISION, encode
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.coordinator.traffic import synchronize, traffic
from hushtorch.tensors.conversions import share
from hushtorch.tensors.remote.movement import get, location_of, move, send
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.values.value import Format, Value
from hushtorch.training.loop import EpochRecord, Loop, Monitor
from hushtorch.workers import Worker, local_cluster
from hushtorch.zoo import digits, digits_cnn

_BATCH_SIZE = 64


def run(options: argparse.Namespace) -> None:
    require_extra("demo", "sklearn", "tqdm")
    require_at_least(1, epochs=(epochs := options.epochs))
    if options.plot:
        require_plottable(options.plot, "demo")

    torch.manual_seed(0)
    model = digits_cnn()
    hosted = dict.fromkeys(digits.OWNERS, f"{digits.__name__}:{digits.owners_half.__name__}")
    with local_cluster(*digits.OWNERS, "dealer", data=hosted) as workers:
        alice, bob, dealer = workers
        owners = [alice, bob]
        count = sum(len(owner.search("#train", "#labels")[0]) for owner in owners)
        print(
            f"Training a CNN on {count:,} handwritten "
            "digits. alice and bob own half each, and this script never has them.\n"
            "Three processes, linked by TLS:",
            ", ".join(f"{worker.id} (pid {worker.pid})" for worker in workers),
        )
        at_alice = send(copy.deepcopy(model), alice)
        in_the_clear = _train(at_alice, owners, lambda pointer: pointer, epochs, "in the clear")

        def shared(pointer: Tensor) -> Any:
            return get(share(pointer, alice, bob, crypto_provider=dealer))

        started = time.perf_counter()
        with traffic() as sent:
            weights, alices_share = _share_showing_a_share(model, alice, bob, dealer)
            encrypted = _train(model, owners, shared, epochs, "encrypted")
        seconds = time.perf_counter() - started

    print(
        f"\nTest accuracy   {encrypted[-1].accuracy:.1%} encrypted, "
        f"{in_the_clear[-1].accuracy:.1%} in the clear\n"
        f"Time            {seconds:.1f} s\n"
        f"Rounds          {sent.rounds:,}\n"
        f"Bytes           {sent.bytes / 1e6:,.0f} MB between the holders, "
        f"{sent.dealer_bytes / 1e6:,.0f} MB from the dealer\n"
        f"Revealed        each epoch's loss and test accuracy, and only to this script\n\n"
        f"First weights   {[round(weight, 4) for weight in weights.flatten()[:3].tolist()]}\n"
        f"What alice has  {alices_share.flatten()[:3].tolist()}"
    )
    if options.plot:
        plot({"encrypted": encrypted, "in the clear": in_the_clear}, options.plot)
        print(f"\nThe curves are in {options.plot}")


class _OwnersBatches:
    """Batches that each come from one owner. A model that is in the clear is taken to it."""

    mask: Tensor | None = None

    def __init__(self, model: nn.Module, halves: list[list[Tensor]]) -> None:
        self._model, self._batches, self.sizes = model, {}, list[int]()
        for half in halves:
            count = round(len(half[0]) / _BATCH_SIZE)
            for images, labels in zip(*(each.tensor_split(count) for each in half), strict=True):
                self._batches[len(self)] = images, labels
                self.sizes.append(len(labels))

    def __len__(self) -> int:
        return sum(self.sizes)

    def batch(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self._batches[int(rows[0])]
        if owner := location_of(images):
            move(self._model, owner)
        return images, labels


class _BarMonitor(Monitor):
    def __init__(self, bar: Progress) -> None:
        self._bar = bar

    def run(self, step: Callable[[], Any], size: int) -> Any:
        loss = step()
        synchronize()  # Or the bar would show what was asked for, not what is done.
        self._bar.advance(size)
        return loss


def _train(
    model: nn.Module,
    owners: Sequence[Worker],
    convert: Callable[[Tensor], Tensor],
    epochs: int,
    title: str,
) -> list[EpochRecord]:
    def batches(split: str) -> _OwnersBatches:
        tags = "#images", "#labels"
        return _OwnersBatches(model, [[convert(*o.search(split, t)) for t in tags] for o in owners])

    train, test = batches("#train"), batches("#test")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=1e-4)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    with progress(f"{title:>12}", epochs * len(train), is_verbose=True) as bar:
        loop = Loop(
            model=model,
            train_set=train,
            test_set=test,
            loss=functools.partial(nn.functional.cross_entropy, reduction="sum"),
            batch_size=train.sizes,
            test_batch_size=test.sizes,
            shuffles=False,
            # Losses in the clear are on two workers, so they are fetched one by one.
            interval=1 if location_of(next(model.parameters())) else None,
            training=_BarMonitor(bar),
        )
        for epoch, loss, _, accuracy, _ in loop.train(optimizer, epochs):
            scheduler.step()
            bar.show(f"epoch {epoch}: loss {loss:.3f}, accuracy {accuracy:.1%}")
    return loop.history()


def _share_showing_a_share(
    model: nn.Module, alice: Worker, bob: Worker, dealer: Worker
) -> tuple[Tensor, Tensor]:
    """Shares the model, and returns its first weights and alice's share of them.

    No worker gives its share out, so that one tensor is split here by hand.
    """
    first = next(model.parameters())
    weights, backend = first.detach().clone(), SharedBackend(Group.of([alice, bob], dealer))
    parts = split(encode(weights, DEFAULT_PRECISION), holders=2)
    format = Format(DEFAULT_PRECISION, DEFAULT_PRECISION)
    value = Value.stored(backend, backend.distribute(parts), weights.shape, format)
    share(model, alice, bob, crypto_provider=dealer)
    first.data = SharedTensor._over(Storage.of(value), value.layout, weights.dtype)
    return weights, parts[0]
