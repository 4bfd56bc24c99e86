"""One loop of stock PyTorch, for floating point, fixed point and shares alike."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushtorch.cli.recipes import blaming
from hushtorch.cli.train.costs import Costs
from hushtorch.cli.train.items import Items
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.losses import LOSSES
from hushtorch.cli.train.parties import Hide, reveal
from hushtorch.cli.train.progress import progress
from hushtorch.errors import RangeError

_ABSURD_LOSS, _ABSURD_GROWTH = 1000, 100

Score: TypeAlias = float | Tensor
"""A sum over items. One that comes of an owner's data stays a shared tensor until the end."""


@dataclass
class Position:
    """How far training has come. A checkpoint has each field."""

    order: Tensor
    """The state of the generator that shuffles, before the current epoch."""
    losses: list[Score] = field(default_factory=list)
    rights: list[Score] = field(default_factory=list)
    """For each finished epoch: the training loss, and the test items that were right."""
    batches: int = 0
    loss: Score = 0.0
    """So far in the current epoch."""

    @staticmethod
    def first(seed: int) -> "Position":
        return Position(torch.Generator().manual_seed(seed).get_state())

    @property
    def epochs(self) -> int:
        return len(self.losses)


@dataclass
class Evaluation:
    right: Score | None = None
    """None if the items have no labels."""
    accuracy_after: dict[int, float] = field(default_factory=dict)
    """By the number of items seen."""
    predictions: list[Tensor] = field(default_factory=list)
    """Each batch's, if they were asked for. An owner's are still shared."""


class Loop:
    """Shares the data a batch at a time, and reveals only sums over `log_interval` batches.

    Where an owner would have to approve each of those, it reveals nothing.
    """

    def __init__(self, job: Job, hide: Hide, deals_ahead: bool) -> None:
        self._job, self._settings, self._model, self._hide = job, job.settings, job.model, hide
        self.training, self.testing = Costs(deals_ahead), Costs(deals_ahead)

    def train(
        self,
        items: Items,
        optimizer: Optimizer,
        position: Position,
        first_loss: float,
        save: Callable[[Position], None],
    ) -> None:
        """The rest of an epoch, in that epoch's order. It moves the position on."""
        self._model.train()
        settings, order = self._settings, torch.Generator().set_state(position.order)
        batches = [*torch.randperm(len(items), generator=order).split(settings.batch_size)]
        if len(batches[-1]) == 1 < len(batches[0]) and _has_batch_norm(self._model):
            batches[-2:] = [torch.cat(batches[-2:])]  # One item has no variance.
        title, every = f"Epoch {position.epochs + 1}/{settings.epochs}", settings.checkpoint_every
        with self.training.counting(), progress(title, len(items), settings.verbose) as bar:
            bar.advance(sum(map(len, batches[: position.batches])))
            for interval in self._intervals(batches, position.batches, every):
                losses = []
                for rows in interval:
                    batch = items.training_batch(rows, len(self._job.classes))
                    step = functools.partial(self._learn, optimizer, *batch)
                    losses.append(self.training.run(step, len(rows)))
                    bar.advance(len(rows))
                summed = self._sum(losses)
                if isinstance(summed, float):
                    require_sane(summed / sum(map(len, interval)), first_loss)
                position.loss = position.loss + summed
                position.batches += len(interval)
                is_known = isinstance(position.loss, float)
                bar.show(f"loss {position.loss / bar.done:.4f}" if is_known else "")
                if every and position.batches % every == 0 and position.batches < len(batches):
                    save(position)
        position.losses.append(position.loss)
        position.order, position.batches, position.loss = order.get_state(), 0, 0.0

    def evaluate(self, items: Items, title: str, keeps_predictions: bool) -> Evaluation:
        self._model.eval()
        batches = [*torch.arange(len(items)).split(self._settings.test_batch_size)]
        result = Evaluation()
        with (
            torch.no_grad(),
            self.testing.counting(),
            progress(title, len(items), self._settings.verbose) as bar,
        ):
            for interval in self._intervals(batches):
                counts = []
                for rows in interval:
                    step = functools.partial(self._classify, *items.batch(rows), keeps_predictions)
                    predicted, count = self.testing.run(step, len(rows))
                    if keeps_predictions:
                        result.predictions.append(predicted)
                    if count is not None:
                        counts.append(count)
                    bar.advance(len(rows))
                if counts:
                    result.right = self._sum(counts) + (0 if result.right is None else result.right)
                if isinstance(result.right, float):
                    result.accuracy_after[bar.done] = result.right / bar.done
                    bar.show(f"accuracy {result.right / bar.done:.2%}")
                else:
                    bar.show("")
        return result

    def _learn(self, optimizer: Optimizer, inputs: Tensor, one_hot: Tensor) -> Tensor:
        targets = self._hide(one_hot)
        loss = LOSSES[self._job.loss](self._logits(inputs), targets)
        (loss / len(targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def _classify(
        self, inputs: Tensor, labels: Tensor | None, are_wanted: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The predicted classes, revealed if they are wanted, and in secret how many are right."""
        predicted = self._logits(inputs).argmax(1)
        count = None if labels is None else predicted.eq(self._hide(labels)).sum()
        reveals = are_wanted and not self._settings.is_private
        return reveal(predicted) if reveals else predicted, count

    def _logits(self, inputs: Tensor) -> Tensor:
        hidden = self._hide(inputs)
        with blaming(f"{self._settings.model} failed on a batch of {len(inputs)}"):
            logits: Tensor = self._model(hidden)
        return logits

    def _intervals(
        self, batches: list[Tensor], start: int = 0, every: int | None = None
    ) -> list[list[Tensor]]:
        """One also ends at each checkpoint, so that a loss is checked before it is saved."""
        count = len(batches)
        ends = {*range(0, count, self._settings.log_interval), *range(0, count, every or count)}
        edges = sorted(edge for edge in {*ends, start, count} if edge >= start)
        return [batches[first:last] for first, last in itertools.pairwise(edges)]

    def _sum(self, scalars: list[Tensor]) -> Score:
        total = torch.stack(scalars).sum()
        return total if self._settings.is_private else float(reveal(total))


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())


def require_sane(loss: float, first_loss: float) -> None:
    """The one sign of an overflow that real workers give. Rounding can go just below zero."""
    if not -1 < loss < max(_ABSURD_LOSS, _ABSURD_GROWTH * first_loss):
        raise RangeError(
            f"the loss went from {first_loss:.3g} to {loss:.3g}, so training has diverged or "
            "overflowed"
        )
