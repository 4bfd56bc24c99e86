"""A run with no noise, on the terms on which `allow = ["fit"]` lets it leave unasked.

No party knows the rows' order or the first weights. Whatever would rest on fewer than `min_rows`
rows is suppressed under encryption: a rare class, a rare input, a step and the test.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hushtorch.tensors.functions import noise
from hushtorch.tensors.shuffling import shuffle
from hushtorch.training.checkpoint import LoopState
from hushtorch.training.checks import DataChecks
from hushtorch.training.loop import Loop
from hushtorch.training.optimizers import new_optimizer, set_rates
from hushtorch.training.placement import Placement
from hushtorch.training.preparing import prepare
from hushtorch.training.private.sums import tensor_of, value_of
from hushtorch.training.samples import BatchSource
from hushtorch.training.scaling import Standardised
from hushtorch.training.settings import FitSettings
from hushtorch.training.table_data import TableDataset

_THIN_BATCHES = (
    "over a tenth of the rows were left out, as fewer than {0} rows with a label were in their "
    "batch or their class. Raise batch_size, or choose a label with fewer gaps or classes."
)


def train(
    model: nn.Sequential,
    sets: list[BatchSource],
    table: TableDataset,
    placement: Placement,
    settings: FitSettings,
    min_rows: int,
) -> tuple[nn.Module, Loop, DataChecks]:
    table.reorder = _shuffled
    table._share(sets, placement)
    full, rest = divmod(len(sets[0]), settings.batch_size)
    sizes = [settings.batch_size] * full + [rest] * bool(rest)
    if sizes[-1] < min_rows:
        sizes[-2:] = [sum(sizes[-2:])]
    is_common = _suppress(sets, sizes, table, min_rows)
    _draw_weights(placement.put(model), is_common)
    whole, task = prepare(
        model, sets, placement, None, settings.class_weight, settings.standardises, table
    )
    assert isinstance(whole, Standardised)
    loop = Loop(
        model=model,
        placement=placement,
        train_set=sets[0],
        test_set=sets[1] if sets[1:] else None,
        loss=task.loss,
        classify=task.classify,
        batch_size=sizes,
        test_batch_size=settings.batch_size,
        state=LoopState.first(0),
        reveals=False,
        shuffles=False,
        measures_test_loss=True,
        measures_auc=bool(task.classify and settings.auc),
        first_loss=0 if settings.standardises or task.classify else None,
        advice=settings.advice,
    )
    stepper = new_optimizer(settings.optimizer, model, settings.lr, epoch=1)

    def before_epoch(epoch: int) -> None:
        set_rates(stepper, settings.optimizer, model, settings.lr, epoch)

    for record in loop.train(stepper, settings.epochs, None, before_epoch):
        if settings.on_epoch:
            settings.on_epoch(record)
    return whole.eval(), loop, task.checks


def looks_untrained(model: nn.Module) -> bool:
    """Whether every weight is where torch's own initialisation could have put it."""
    for layer in model.modules():
        for name, each in layer.named_parameters(recurse=False):
            if isinstance(layer, nn.Linear):
                is_usual = each.abs().max() <= 1.0001 / math.sqrt(layer.in_features)
            else:
                is_usual = (each == float(name == "weight")).all()
            if not is_usual:
                return False
    return True


def _shuffled(parts: Sequence[Tensor | None]) -> list[Tensor | None]:
    shuffled = iter(shuffle(*(each for each in parts if each is not None)))
    return [None if each is None else next(shuffled) for each in parts]


def _suppress(
    sets: Sequence[BatchSource], sizes: Sequence[int], table: TableDataset, min_rows: int
) -> Tensor:
    """Masks rows, and zeroes rare inputs. Returns whether each input is common enough to stay."""
    for each in sets:
        assert each.targets is not None
        labelled = kept = each.mask
        if labelled is None or kept is None:
            labelled = kept = torch.ones_like(each.targets.reshape(len(each)), dtype=torch.bool)
        if each is sets[0]:
            batches = [own & (own.sum() >= min_rows) for own in kept.split([*sizes])]
            kept = kept if each.mask is None else torch.cat(batches)
        if table.classes:
            is_class = (each.targets[:, None] == torch.arange(len(table.classes))) & kept[:, None]
            kept = (is_class & (is_class.sum(0) >= min_rows)).any(1)
        if each is sets[0] and table.classes:  # A batch may have lost rows of a rare class.
            kept = torch.cat([own & (own.sum() >= min_rows) for own in kept.split([*sizes])])
        if table.classes or each.mask is not None:
            each.mask = kept & (kept.sum() >= min_rows)
            is_most = (10 * each.mask.sum() >= 9 * labelled.sum()) & each.mask.any()
            table.checks.add(is_most, _THIN_BATCHES.format(min_rows))
    train = sets[0]
    assert train.inputs is not None
    counts = torch.ones_like(train.inputs, dtype=torch.bool) if train.gaps is None else ~train.gaps
    counts = counts if train.mask is None else counts & train.mask[:, None]
    rarer = torch.minimum(*(((train.inputs != usual) & counts).sum(0) for usual in (0, 1)))
    is_common = rarer >= min_rows
    for each in sets:
        assert each.inputs is not None
        each.inputs = each.inputs * is_common
    return is_common


@torch.no_grad()
def _draw_weights(model: nn.Sequential, is_common: Tensor) -> None:
    """As `nn.Linear` does. A suppressed input gets no weight, so it has no effect later either."""
    linear = [each for each in model if isinstance(each, nn.Linear)]
    for layer in linear:
        for each in layer.parameters():
            drawn = tensor_of(noise.uniform(value_of(is_common), each.shape, 20), each.dtype)
            own = (2 * drawn - 1) / math.sqrt(layer.in_features)
            each.copy_(own * is_common if each is linear[0].weight else own)
