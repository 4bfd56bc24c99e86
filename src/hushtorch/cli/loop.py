"""One loop of stock PyTorch, for floating point, fixed point and shares alike."""

import functools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushtorch.cli.costs import Costs
from hushtorch.cli.items import Items
from hushtorch.cli.job import Job
from hushtorch.cli.losses import LOSSES, one_hot_of
from hushtorch.cli.parties import Hide, reveal
from hushtorch.cli.progress import progress
from hushtorch.cli.recipes import blaming
from hushtorch.errors import RangeError

_ABSURD_LOSS, _ABSURD_GROWTH = 1000, 100


@dataclass
class Evaluation:
    accuracy_after: dict[int, float] = field(default_factory=dict)
    """By the number of items seen. Empty if they have no labels."""
    predictions: list[int] = field(default_factory=list)
    """Empty unless they were asked for."""

    @property
    def accuracy(self) -> float | None:
        return next(reversed(self.accuracy_after.values()), None)


class Loop:
    """Shares the data a batch at a time, and reveals only sums over `log_interval` batches."""

    def __init__(self, job: Job, hide: Hide, deals_ahead: bool) -> None:
        self._job, self._settings, self._model, self._hide = job, job.settings, job.model, hide
        self._order = torch.Generator().manual_seed(job.settings.seed)
        self.training, self.testing = Costs(deals_ahead), Costs(deals_ahead)

    def train(self, items: Items, optimizer: Optimizer, title: str, first_loss: float) -> float:
        """One epoch, in a fresh order. Returns the mean loss of its items."""
        self._model.train()
        order = torch.randperm(len(items), generator=self._order)
        batches = [*order.split(self._settings.batch_size)]
        if len(batches[-1]) == 1 < len(batches[0]) and _has_batch_norm(self._model):
            batches[-2:] = [torch.cat(batches[-2:])]  # One item has no variance.
        total = 0.0
        with (
            self.training.counting(),
            progress(title, len(items), self._settings.verbose) as bar,
        ):
            for interval in self._intervals(batches):
                losses = []
                for rows in interval:
                    step = functools.partial(self._learn, optimizer, *items.labelled_batch(rows))
                    losses.append(self.training.run(step, len(rows)))
                    bar.advance(len(rows))
                summed = _reveal_sum(losses)
                _require_sane(summed / sum(map(len, interval)), first_loss)
                total += summed
                bar.show(f"loss {total / bar.done:.4f}")
        return total / len(items)

    def evaluate(self, items: Items, title: str, keeps_predictions: bool) -> Evaluation:
        self._model.eval()
        batches = [*torch.arange(len(items)).split(self._settings.test_batch_size)]
        result, correct = Evaluation(), 0.0
        with (
            torch.no_grad(),
            self.testing.counting(),
            progress(title, len(items), self._settings.verbose) as bar,
        ):
            for interval in self._intervals(batches):
                counts = []
                for rows in interval:
                    step = functools.partial(self._classify, *items.batch(rows), keeps_predictions)
                    predictions, count = self.testing.run(step, len(rows))
                    result.predictions += predictions
                    if count is not None:
                        counts.append(count)
                    bar.advance(len(rows))
                if counts:
                    correct += _reveal_sum(counts)
                    result.accuracy_after[bar.done] = correct / bar.done
                bar.show(f"accuracy {correct / bar.done:.2%}" if counts else "")
        return result

    def _learn(self, optimizer: Optimizer, inputs: Tensor, labels: Tensor) -> Tensor:
        targets = self._hide(one_hot_of(labels, len(self._job.classes)))
        loss = LOSSES[self._job.loss](self._logits(inputs), targets)
        (loss / len(labels)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    def _classify(
        self, inputs: Tensor, labels: Tensor | None, reveals: bool
    ) -> tuple[list[int], Tensor | None]:
        """The predicted classes if it reveals them, and in secret how many are right."""
        predicted = self._logits(inputs).argmax(1)
        count = None if labels is None else predicted.eq(self._hide(labels)).sum()
        return reveal(predicted).tolist() if reveals else [], count

    def _logits(self, inputs: Tensor) -> Tensor:
        hidden = self._hide(inputs)
        with blaming(f"{self._settings.model} failed on a batch of {len(inputs)}"):
            logits: Tensor = self._model(hidden)
        return logits

    def _intervals(self, batches: list[Tensor]) -> list[list[Tensor]]:
        size = self._settings.log_interval
        return [batches[start : start + size] for start in range(0, len(batches), size)]


def _reveal_sum(scalars: list[Tensor]) -> float:
    return float(reveal(torch.stack(scalars).sum()))


def _has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules())


def _require_sane(loss: float, first_loss: float) -> None:
    """The one sign of an overflow that real workers give. Rounding can go just below zero."""
    if not -1 < loss < max(_ABSURD_LOSS, _ABSURD_GROWTH * first_loss):
        raise RangeError(
            f"the loss went from {first_loss:.3g} to {loss:.3g}, so training has diverged or "
            "overflowed"
        )
