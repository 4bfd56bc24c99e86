"""The loop of DP-SGD (Abadi et al., 2016). See Note [Private training]."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.optim import SGD

from hushtorch.errors import RangeError, UsageError
from hushtorch.tensors.rules.randomness import secret_dropout
from hushtorch.tensors.values import checks, primitives
from hushtorch.training.dict_source import DictSource
from hushtorch.training.dict_task import TokenTask, known_tokens
from hushtorch.training.loop import EpochRecord, as_scores
from hushtorch.training.optimizers import needs_closure, new_optimizer, set_rates
from hushtorch.training.placement import Placement
from hushtorch.training.private import gradients
from hushtorch.training.private.findings import MOST_LOSS, Findings
from hushtorch.training.private.noise_plan import NoisePlan
from hushtorch.training.private.preparing import prepare
from hushtorch.training.private.sampling import PoissonSampler
from hushtorch.training.private.sums import NoisySums, mean_gradient, tensor_of
from hushtorch.training.samples import BatchSource, ModelInputs, outputs_of
from hushtorch.training.scaling import Standardised
from hushtorch.training.settings import FitSettings
from hushtorch.training.table_data import TableDataset
from hushtorch.training.task import Task, class_weights, each_row

_MOST_GRADIENT = 512
"""That an adaptive optimizer takes. See Note [Optimizer steps]."""
_WATCHED, _MOST_OUTPUT = 16, 2.0**18
"""An output that overflowed is some millions, so the sum of a row's first few shows it."""
_TEST_BATCH = 2048


@checks.unchecked()
def train(
    model: nn.Module,
    sets: Sequence[BatchSource],
    table: TableDataset | None,
    placement: Placement,
    settings: FitSettings,
    plan: NoisePlan,
) -> tuple[nn.Module, Findings]:
    """Trains the model in place. Returns one that takes raw units, and what the run found."""
    if table:
        table.marks_unknown_labels = True
        table._share(sets, placement)
    kept_in_eval = [each for each in model.modules() if model.training and not each.training]
    placement.put(model).train()
    for layer in kept_in_eval:
        layer.training = False
    whole, task, lost = prepare(model, sets, table, placement, settings, plan)
    model = whole.model if isinstance(whole, Standardised) else whole
    is_scored = task.classify or (isinstance(whole, Standardised) and whole.targets)
    if sets[1:] and not is_scored:
        raise UsageError(NO_TEST)

    stepper = _PrivateStepper(model, sets[0], task, placement, settings, plan)
    left_out = []
    for epoch in range(1, settings.epochs + 1):
        try:
            left_out.append(stepper.run_epoch(epoch))
        except RangeError as error:
            raise RangeError(f"stopped in epoch {epoch}: {error}\n{settings.advice}") from error
        if settings.on_epoch and epoch < settings.epochs:
            settings.on_epoch(EpochRecord(epoch, None, None, None))
    whole.eval()
    with torch.no_grad():
        score = _test(model, sets[1], task, settings, plan) if sets[1:] else None
        findings = Findings(
            model, left_out, lost, score, task, len(sets[0]), settings, plan, stepper.checks_ids
        )
    return whole, findings


NO_TEST = (
    "with privacy, a test gives the accuracy, or the loss on standardised targets, and this run "
    "has neither. Leave test out, or for a regression pass standardise=True."
)


class _PrivateStepper:
    def __init__(
        self,
        model: nn.Module,
        samples: BatchSource,
        task: Task | TokenTask,
        placement: Placement,
        settings: FitSettings,
        plan: NoisePlan,
    ) -> None:
        self._model, self._task, self._settings, self._plan = model, task, settings, plan
        self._sums, self._size = (
            NoisySums(plan.gradients),
            len(samples) * plan.gradients.sampling_rate,
        )
        self._optimizer = new_optimizer(settings.optimizer, model, settings.lr, epoch=1)
        if needs_closure(self._optimizer):
            raise UsageError("with privacy, a step has one gradient and no loss: use SGD or Adam")
        reach = plan.clip * (1 + (6 * self._size**0.5 + 6 * self._sums.multiplier) / self._size)
        if type(self._optimizer) is not SGD and reach > _MOST_GRADIENT:
            raise UsageError(
                f"with this clip and noise, a gradient can reach {reach:,.0f}, and an adaptive "
                f"optimizer takes up to {_MOST_GRADIENT}. Lower clip, or raise batch_size."
            )
        targets, kept = samples.targets, samples.mask
        assert targets is not None
        if kept is None or isinstance(task, TokenTask):  # A text with no labels has no gradient.
            kept = placement.put(torch.ones(len(samples), dtype=torch.bool))
        faults, weights = placement.put(torch.zeros(len(samples), dtype=torch.int64)), []
        if isinstance(task, TokenTask):
            faults = 2 * task.is_unknown(targets).any(1)
        elif task.classify:
            labels = targets.reshape(len(samples), -1).long()
            is_class = labels[:, :1] == torch.arange(task.classes)
            faults = 2 - 2 * is_class.sum(1)
            if settings.loss is None:
                targets = is_class.to(samples.dtype)
            else:
                kept = kept & (labels[:, 0] != getattr(settings.loss, "ignore_index", -100))
            if settings.class_weight is not None:
                weights = [is_class.to(samples.dtype) @ self._class_weights(is_class, kept)]
        self._names: list[str] = []
        """Of the inputs, if they are keywords."""
        self.checks_ids = False
        if isinstance(samples, DictSource):
            named = samples.batch(torch.arange(len(samples)))[0]
            # The check of all the ids at once would go around the noise.
            if "input_ids" in named and (size := known_tokens(model)):
                ids, self.checks_ids = named["input_ids"], True
                is_unknown = (ids < 0) | (ids >= size)
                named["input_ids"] = ids.masked_fill(is_unknown, 0)
                faults = faults + 2 * is_unknown.reshape(len(samples), -1).any(1)
            self._names, inputs = [*named], [*named.values()]
        else:
            inputs = [samples.read(dtype=samples.dtype)]
        self._sampler = PoissonSampler([kept, faults, *inputs, targets, *weights], plan.gradients)

    def run_epoch(self, epoch: int) -> Tensor:
        """Returns the noisy count of the rows that its steps left out."""
        settings, steps = self._settings, self._plan.gradients.steps // self._settings.epochs
        set_rates(self._optimizer, settings.optimizer, self._model, settings.lr, epoch)
        counts = (self._step(*batch) for batch in self._sampler.batches(steps))
        return functools.reduce(torch.add, counts)

    def _step(self, kept: Tensor, faults: Tensor, *batch: Tensor) -> Tensor:
        targets, *weights = batch[len(self._names) or 1 :]
        if self._names:
            # A sample has room for several times batch_size rows, too many for a language model.
            inputs, size = dict(zip(self._names, batch, strict=False)), self._settings.batch_size
            runs = [slice(start, start + size) for start in range(0, len(kept), size)]
            chunks = [self._gradients(gradients.some_rows(inputs, r), targets[r]) for r in runs]
            found, watched = (
                gradients.joined([c[0] for c in chunks]),
                torch.cat([c[1] for c in chunks]),
            )
        else:
            found, watched = self._gradients(batch[0], targets)
        with torch.no_grad():
            sums, count = self._sums.of_gradients(
                found.parts, self._plan.clip, kept, faults + watched / _MOST_OUTPUT, *weights
            )
            for parameter, total in gradients.by_parameter(found, sums, primitives.concatenate):
                parameter.grad = mean_gradient(total, self._plan.clip, self._size, parameter)
        self._optimizer.step()
        self._model.zero_grad()
        return tensor_of(count, torch.float64)

    def _gradients(
        self, inputs: ModelInputs, targets: Tensor
    ) -> tuple[gradients.RowGradients, Tensor]:
        """Each row's gradient, and the sum of its first few outputs."""
        # Known masks would mark the places in a batch, and a sampled row moves the others there.
        with secret_dropout():
            outputs, calls = gradients.forward(self._model, inputs)
        found = gradients.backward(calls, outputs, self._loss_gradient(outputs.detach(), targets))
        with torch.no_grad():
            return found, outputs.reshape(len(outputs), -1)[:, :_WATCHED].sum(1)

    def _loss_gradient(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Of each row's own loss."""
        if isinstance(self._task, TokenTask):
            losses = self._task.row_losses(outputs.requires_grad_(), targets)
            return torch.autograd.grad(losses.sum(), outputs)[0]
        if loss := self._task.given_loss:
            losses = each_row(loss, outputs.requires_grad_(), targets)
            return torch.autograd.grad(losses.sum(), outputs)[0]
        if not self._task.classify:
            return (outputs - targets) * (2 / outputs[0].numel())
        if outputs[0].numel() == 1:
            return outputs.sigmoid() - targets[:, 1].reshape(outputs.shape)
        return (as_scores(outputs).softmax(1) - targets).reshape(outputs.shape)

    def _class_weights(self, is_class: Tensor, kept: Tensor) -> Tensor:
        """The largest is 1, as they apply after the clipping, which would undo them."""
        asked, dtype = self._settings.class_weight, next(self._model.parameters()).dtype
        if not self._settings.is_balanced:
            assert asked is not None
            weights = class_weights(asked, torch.empty(0, is_class.shape[1], dtype=dtype), None)
            return weights / weights.max()
        if self._plan.classes is None:
            raise UsageError("balanced classes need noisy sums")
        sums = NoisySums(self._plan.classes)
        least = max(1.0, 3 * sums.deviation(is_class.shape[1]))
        sizes = sums.of_columns(is_class, kept[:, None]).clamp(min=least)
        return (sizes.amin() / sizes).to(dtype)


def _test(
    model: nn.Module,
    samples: BatchSource,
    task: Task | TokenTask,
    settings: FitSettings,
    plan: NoisePlan,
) -> Tensor:
    """The noisy mean of each row's score, which is from 0 to 1."""
    if plan.test is None:
        raise UsageError("a test needs noisy sums")
    scores, size = [], settings.batch_size if isinstance(samples, DictSource) else _TEST_BATCH
    for rows in torch.arange(len(samples)).split(size):
        inputs, targets = samples.batch(rows)
        assert targets is not None
        outputs = outputs_of(model, inputs)
        if isinstance(task, TokenTask):
            losses = task.row_losses(outputs, targets)
        elif task.classify:
            scores.append(task.classify(outputs).eq(targets).flatten().double())
            continue
        else:
            losses = each_row(task.row_loss, outputs, targets)
        scores.append(losses.clamp(0, MOST_LOSS).double() / MOST_LOSS)
    sums, centred = NoisySums(plan.test), 2 * torch.cat(scores)[:, None] - 1
    if samples.mask is None:
        mean = sums.of_columns(centred)[0] / len(samples)
    else:
        cells = torch.cat([centred, torch.ones_like(centred)], 1)
        kept = samples.mask.any(1) if isinstance(task, TokenTask) else samples.mask
        total, count = sums.of_columns(cells, kept[:, None])
        mean = total / count.clamp(min=1)
    return (mean.clamp(-1, 1) + 1) / 2
