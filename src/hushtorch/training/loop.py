"""One loop of stock PyTorch, for floating point, fixed point and shares alike."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer

from hushtorch.errors import RangeError
from hushtorch.tensors.releases import check_unless_private, request
from hushtorch.torch_internals import BatchNormBase, tree_leaves
from hushtorch.training.auc import UNDEFINED, auc
from hushtorch.training.checkpoint import Checkpointer, LoopState, Total
from hushtorch.training.checks import DataChecks
from hushtorch.training.optimizers import needs_closure
from hushtorch.training.placement import Placement, reveal
from hushtorch.training.samples import ModelInputs, outputs_of

_ABSURD_LOSS, _ABSURD_GROWTH = 1000, 100

Loss: TypeAlias = Callable[[Tensor, Tensor], Tensor]


class Batched(Protocol):
    mask: Tensor | None
    """Which rows or tokens count, if not all do. It is as secret as the rows."""

    def __len__(self) -> int: ...

    def batch(self, rows: Tensor, /) -> tuple[ModelInputs, Tensor | None]:
        """These rows' inputs, and their targets if there are any. The loop shares plain ones."""


class EpochRecord(NamedTuple):
    """One epoch's means over the samples. Each is None if it is secret, or was not measured."""

    epoch: int
    """From 1."""
    loss: float | None
    """Of the batches, as they were trained on."""
    test_loss: float | None
    accuracy: float | None
    auc: float | None = None
    """The last three are on the test set. The AUC is NaN if that has only one class."""


def as_scores(outputs: Tensor) -> Tensor:
    """A score for each class. One logit z stands for (0, z), which gives the logistic loss."""
    scores = outputs.reshape(len(outputs), -1)
    return functional.pad(scores, (1, 0)) if scores.shape[1] == 1 else scores


class Monitor:
    """Hooks for showing progress and measuring costs. These do nothing."""

    def watching(self, title: str, total: int, done: int) -> contextlib.AbstractContextManager[Any]:
        """Encloses a pass over `total` samples, of which a resumed run has already `done` some."""
        return contextlib.nullcontext()

    def run(self, step: Callable[[], Any], size: int) -> Any:
        return step()

    def report(self, measure: str, total: Total | None) -> None:
        """Is told the sum so far of a pass's "loss" or "accuracy"."""


@dataclass(kw_only=True)
class Loop:
    """Trains and tests a model at `placement`. It reveals only sums of scores, and the alarm."""

    model: nn.Module
    placement: Placement = field(default_factory=Placement)
    train_set: Batched | None
    test_set: Batched | None
    loss: Callable[..., Tensor]
    """Summed over a batch. If the set has a mask, the batch's part is a third argument."""
    mean_loss: Callable[..., Tensor] | None = None
    """The same as a mean over the mask, if that has a cheaper gradient than a secret division."""
    classify: Callable[[Tensor], Tensor] | None = lambda scores: scores.argmax(1)
    """From outputs to classes. None for regression."""
    batch_size: int | list[int]
    test_batch_size: int | list[int]
    """One size, or that of each batch."""
    state: LoopState = field(default_factory=lambda: LoopState.first(seed=0))
    reveals: bool = True
    """False keeps every sum shared until `reveal`, as an owner may have to approve each."""
    interval: int | None = None
    """How many batches go into each sum. By default all of a pass."""
    shuffles: bool = True
    measures_test_loss: bool = False
    measures_auc: bool = False
    first_loss: float | None = None
    """A sample's loss before training, or 0 if that is surely small. By default the first seen."""
    kept_in_eval: Sequence[nn.Module] = ()
    """Layers that stay in eval mode, such as a frozen batch norm."""
    advice: str = "Lower the learning rate."
    """Ends the message if training diverges."""
    keeps_predictions: bool = False
    """Whether the last test puts each batch's classes in `predictions`."""
    training: Monitor = field(default_factory=Monitor)
    testing: Monitor = field(default_factory=Monitor)
    predictions: list[Tensor] = field(default_factory=list)

    def train(
        self,
        optimizer: Optimizer,
        epochs: int,
        checkpointer: Checkpointer | None = None,
        before_epoch: Callable[[int], object] = lambda epoch: None,
    ) -> Iterator[EpochRecord]:
        """Goes on from `state` to the last epoch. After each it tests, saves and yields."""
        if not self.measures_auc:
            self.state.aucs = []
        if self.keeps_predictions and self.state.epochs == epochs:
            self.test("Test")
        while (epoch := self.state.epochs + 1) <= epochs:
            before_epoch(epoch)
            with self._advising(f"in epoch {epoch}"):
                self._train(f"Epoch {epoch}/{epochs}", optimizer, checkpointer)
                self.test("Test", is_last=epoch == epochs)
            if checkpointer:
                checkpointer.write(self.state)
            yield self.record(epoch)

    def test(self, title: str, is_last: bool = True) -> None:
        """Scores the test set, if there is one, as the latest epoch's."""
        if not (samples := self.test_set):
            return
        self.model.eval()
        keeps_predictions = self.keeps_predictions and is_last
        batches = [*torch.split(torch.arange(len(samples)), self.test_batch_size)]
        totals: dict[str, Total] = {}
        labelled = []
        with torch.no_grad(), self.testing.watching(title, len(samples), 0):
            for interval in self._intervals(batches):
                scores = []
                for rows in interval:
                    inputs, targets, *mask = _batch(samples, rows)
                    step = functools.partial(self._score, keeps_predictions, inputs, targets, *mask)
                    outputs, predicted, batch_scores = self.testing.run(step, len(rows))
                    self.predictions += [predicted] * keeps_predictions
                    if self.measures_auc and targets is not None:
                        # Plain labels would be shown to the holders.
                        labelled.append((outputs, self.placement.put(targets)))
                    scores.append(batch_scores)
                for name in scores[0]:
                    total = _over_kept(samples, [each[name] for each in scores])
                    totals[name] = self._shown(total) + totals.get(name, 0)
                self.testing.report("accuracy", totals.get("rights"))
        if labelled:
            outputs, labels = map(torch.cat, zip(*labelled, strict=True))
            area = self._shown(auc(as_scores(outputs), labels, samples.mask))
            is_repeat = len(self.state.rights) == self.state.epochs
            self.state.aucs[len(self.state.aucs) - is_repeat :] = [area]
        for name in totals:
            getattr(self.state, name)[self.state.epochs - 1 :] = [totals[name]]

    def record(self, epoch: int) -> EpochRecord:
        """Epoch 0 is a test with no training."""

        def mean(totals: list[Total], samples: Batched | None) -> float | None:
            total = totals[epoch - 1] if totals else None
            return total / len(samples) if samples and isinstance(total, float) else None

        state, test = self.state, self.test_set
        losses = mean(state.losses, self.train_set), mean(state.test_losses, test)
        later = state.epochs - epoch
        area = state.aucs[-1 - later] if later < len(state.aucs) else None
        area = (math.nan if area == UNDEFINED else area) if isinstance(area, float) else None
        return EpochRecord(epoch, *losses, mean(state.rights, test), area)

    def history(self) -> list[EpochRecord]:
        return [self.record(epoch + 1) for epoch in range(self.state.epochs)]

    def reveal(
        self, *secrets: Tensor | nn.Module, checks: DataChecks, granted: Sequence[nn.Module] = ()
    ) -> list[Any]:
        """Reveals the scores, the checks and the secrets that it returns.

        Owners are asked once, also for what is `granted`, which stays shared.
        """
        stacked = {
            name: torch.stack([torch.as_tensor(each, dtype=torch.float64) for each in totals])
            for name in ("losses", "test_losses", "rights", "aucs")
            if (totals := getattr(self.state, name))
        }
        with self._advising("at the results") if self.train_set else contextlib.nullcontext():
            request(*stacked.values(), *checks.passed, *secrets, *granted)
            checks.require()
            for name, totals in stacked.items():
                setattr(self.state, name, reveal(totals).tolist())
            for record in self.history():
                self._require_sane(record.loss or 0)
            return [*map(reveal, secrets)]

    def _train(self, title: str, optimizer: Optimizer, checkpointer: Checkpointer | None) -> None:
        samples, state = self.train_set, self.state
        assert samples
        self.model.train()
        for layer in self.kept_in_eval:
            layer.training = False
        generator = torch.Generator().set_state(state.order)
        order = torch.randperm(len(samples), generator=generator)
        batches = [*torch.split(order if self.shuffles else order.sort().values, self.batch_size)]
        has_batch_norm = any(isinstance(each, BatchNormBase) for each in self.model.modules())
        if len(batches[-1]) == 1 < len(batches[0]) and has_batch_norm:
            batches[-2:] = [torch.cat(batches[-2:])]  # One sample has no variance.
        every = checkpointer.every if checkpointer else None
        with self.training.watching(title, len(order), sum(map(len, batches[: state.batches]))):
            for interval in self._intervals(batches, state.batches, every):
                losses = []
                for rows in interval:
                    step = functools.partial(self._learn, optimizer, *_batch(samples, rows))
                    losses.append(self.training.run(step, len(rows)))
                total: Total = _over_kept(samples, losses)
                if self.interval:
                    total = self._checked(total, sum(map(len, interval)))
                state.loss, state.batches = state.loss + total, state.batches + len(interval)
                self.training.report("loss", state.loss)
                is_due = every and state.batches % every == 0 and state.batches < len(batches)
                if checkpointer and is_due:
                    self._require_no_overflow(optimizer)
                    checkpointer.write(state)
        self._require_no_overflow(optimizer)
        state.losses.append(self._checked(state.loss, len(order)))
        state.order, state.batches, state.loss = generator.get_state(), 0, 0.0

    def _learn(
        self, optimizer: Optimizer, inputs: ModelInputs, targets: Any, *mask: Tensor
    ) -> Tensor:
        targets, inputs, losses = self.placement.put(targets), self.placement.put_inputs(inputs), []
        count = mask[0].sum().clamp(min=1) if mask else len(targets)

        def backward() -> Any:
            self.model.zero_grad()
            arguments = outputs_of(self.model, inputs), targets, *mask
            if self.mean_loss:
                mean = self.mean_loss(*arguments)
                losses.append(mean.detach() * count)
            else:
                losses.append(self.loss(*arguments))
                mean = losses[-1] / count
            del arguments  # Or the outputs would stay in memory throughout the backward pass.
            mean.backward()
            return mean

        if needs_closure(optimizer):
            optimizer.step(backward)
        else:
            backward()
            optimizer.step()
        self.model.zero_grad()  # Or the gradients would be revealed with the weights.
        return losses[0].detach()

    def _score(
        self, keeps_predictions: bool, inputs: ModelInputs, targets: Tensor | None, *mask: Tensor
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The outputs, the predictions, and the batch's sums by their names in `state`."""
        outputs, scores = outputs_of(self.model, self.placement.put_inputs(inputs)), {}
        predicted = self.classify(outputs) if self.classify else outputs
        if targets is not None:
            targets = self.placement.put(targets)
            if self.classify:
                is_right = predicted.eq(targets)
                is_right = is_right.reshape(mask[0].shape) & mask[0] if mask else is_right
                scores["rights"] = is_right.sum()
            if self.measures_test_loss:
                scores["test_losses"] = self.loss(outputs, targets, *mask)
        is_shown = keeps_predictions and self.reveals
        return outputs, reveal(predicted) if is_shown else predicted, scores

    def _intervals(
        self, batches: list[Tensor], start: int = 0, every: int | None = None
    ) -> list[list[Tensor]]:
        """The batches between two sums. An interval also ends at each checkpoint."""
        count = len(batches)
        ends = {*range(0, count, self.interval or count), *range(0, count, every or count)}
        edges = sorted(edge for edge in {*ends, start, count} if edge >= start)
        return [batches[first:last] for first, last in itertools.pairwise(edges)]

    def _checked(self, loss: Total, samples: int) -> Total:
        """Reveals a summed loss, if scores are revealed, and raises if it is absurd."""
        if self.reveals and isinstance(loss, Tensor):
            loss = float(reveal(loss))
            self._require_sane(loss / samples)
        return loss

    def _shown(self, total: Tensor) -> Total:
        return float(reveal(total)) if self.reveals else total

    def _require_no_overflow(self, optimizer: Optimizer) -> None:
        """Comes before each checkpoint, so that a bad one does not replace a good one."""
        kept = tree_leaves([self.state.loss, *optimizer.state.values()])
        check_unless_private(self.model, *(each for each in kept if isinstance(each, Tensor)))

    def _require_sane(self, loss: float) -> None:
        """Training can diverge long before it overflows, and floating point has no alarm."""
        first = self.first_loss = loss if self.first_loss is None else self.first_loss
        if not abs(loss) < max(_ABSURD_LOSS, _ABSURD_GROWTH * abs(first)):
            change = f"went from {first:.3g} to" if first and first != loss else "is"
            raise RangeError(f"the loss {change} {loss:.3g}, so training has diverged")

    @contextlib.contextmanager
    def _advising(self, when: str) -> Iterator[None]:
        try:
            yield
        except RangeError as error:
            raise RangeError(f"stopped {when}: {error}\n{self.advice}") from error


def _batch(samples: Batched, rows: Tensor) -> tuple[Any, ...]:
    """Their inputs and targets, and their mask if the set has one."""
    return (*samples.batch(rows), *([] if samples.mask is None else [samples.mask[rows]]))


def _over_kept(samples: Batched, sums: list[Tensor]) -> Tensor:
    """Their total, scaled up as if every row counted, so that their number is not needed."""
    total = torch.stack(sums).sum()
    if samples.mask is None:
        return total
    if samples.mask.ndim > 1:  # Rows over tokens is a small ratio, which would keep few digits.
        return total.double() / samples.mask.sum().clamp(min=1).double() * len(samples)
    return total.double() * (len(samples) / samples.mask.sum().clamp(min=1).double())
