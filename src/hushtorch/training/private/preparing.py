"""Fills gaps, scales columns and converts targets, from public facts and noisy sums alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Field
from hushtorch.errors import UsageError
from hushtorch.training import scaling
from hushtorch.training.checks import DataChecks
from hushtorch.training.dict_source import DictSource
from hushtorch.training.dict_task import TokenTask, dict_task
from hushtorch.training.placement import Placement
from hushtorch.training.preparing import require_alike, try_model
from hushtorch.training.private import gradients, scales
from hushtorch.training.private.noise_plan import NoisePlan
from hushtorch.training.private.scales import Range
from hushtorch.training.private.sums import NoisySums
from hushtorch.training.samples import BatchSource
from hushtorch.training.scaling import Scaler, Standardised, TableModel, dtype_of
from hushtorch.training.settings import FitSettings
from hushtorch.training.stand_ins import plain_stand_in
from hushtorch.training.table_data import TableDataset
from hushtorch.training.task import Task


class ScaledColumn(NamedTuple):
    name: str
    place: int
    """Among the inputs, followed by the targets."""
    range: Range


class PreparedModel(NamedTuple):
    whole: nn.Module
    """It takes raw units."""
    task: Task | TokenTask
    lost: dict[str, Tensor]
    """By column, a bit that says that its scale was not found."""


def encoding_of(train: BatchSource, table: TableDataset | None) -> Encoding | None:
    """Less any fills and ranges that were found in the rows."""
    if table:
        return table.encoding
    found = train.examples.encoding if train.examples else None
    if found is None or len(train.shape) != 1:
        return None
    return Encoding(found.fields, (0.0,) * len(found.fields), True) if found.is_inferred else found


def columns_to_scale(
    model: nn.Module, train: BatchSource, table: TableDataset | None, standardises: bool
) -> list[ScaledColumn]:
    """It needs only the stand-ins. One-hot columns, flags and booleans stay 0 or 1."""
    if isinstance(model, Standardised) or not standardises:
        return []
    width = math.prod(train.shape)
    columns = [ScaledColumn(f"input {at}", at, None) for at in range(width)]
    if encoding := encoding_of(train, table):
        columns = [
            ScaledColumn(each.name, at, None if encoding.is_inferred else _range(field))
            for at, each in enumerate(encoding.features)
            if (field := encoding.fields[each.column]).kind != "boolean"
            and each.level is None
            and not each.is_flag
        ]
    assert train.targets is not None
    if train.targets.is_floating_point():
        label = table and table.field
        name, known = (label.name, _range(label)) if label else ("the target", None)
        count = math.prod(train.targets.shape[1:])
        columns += [ScaledColumn(name, width + at, known) for at in range(count)]
    return columns


def prepare(
    model: nn.Module,
    sets: Sequence[BatchSource],
    table: TableDataset | None,
    placement: Placement,
    settings: FitSettings,
    plan: NoisePlan,
) -> PreparedModel:
    """Leaves the sets at the placement, as the model inside the result takes them."""
    if dicts := [each for each in sets if isinstance(each, DictSource)]:
        return PreparedModel(model, _prepare_dicts(model, dicts, placement, settings), {})
    train, encoding = sets[0], encoding_of(sets[0], table)
    require_alike(train, sets[-1])
    columns = columns_to_scale(model, train, table, settings.standardises)
    inner = model.model if isinstance(model, Standardised) else model
    for each in sets:
        each.dtype = dtype_of(inner)
        each.inputs = each.read(dtype=torch.float64).reshape(len(each), *each.shape)
        if encoding and not table:
            each.gaps = scaling.gaps_of(each.inputs, encoding, encoding)
    outputs = _made_up_outputs(inner, train)
    task = Task(outputs, sets, placement, settings.loss, settings.class_weight, DataChecks(), True)
    if not task.checks.are_secret:
        task.checks.require()
    for each in sets:
        assert each.inputs is not None and each.targets is not None
        each.inputs, each.targets = placement.put(each.inputs), placement.put(each.targets)
    assert train.inputs is not None and train.targets is not None

    width, lost = math.prod(train.shape), dict[str, Tensor]()
    fills = [encoding.fills[each.column] for each in encoding.features] if encoding else [0] * width
    means = placement.put(torch.tensor(fills, dtype=torch.float64))
    inputs = targets = None
    if isinstance(model, Standardised):
        inputs, targets = model.inputs, model.targets
        means = model.means if isinstance(model, TableModel) else means
        if targets and not task.is_regression:
            raise UsageError("this model was fitted to standardised targets: use a regression loss")
    elif settings.standardises:
        both, lost = _scaler(train, columns, placement, plan)
        inputs = Scaler(*(t[:width].reshape(train.shape).clone() for t in both))
        is_scaled = torch.isin(torch.arange(width), torch.tensor([c.place for c in columns]))
        means = torch.where(is_scaled, both[0][:width], means)
        if task.is_regression and len(both[0]) > width:
            targets = Scaler(*(t[width:].reshape(train.targets.shape[1:]).clone() for t in both))
    if encoding:
        scaling.fill(sets, means)
    for part, scaler in [("inputs", inputs), ("targets", targets)]:
        if scaler:
            scaling.standardise(sets, part, placement, scaler)
    scaled = Standardised(inner, inputs, targets)
    if encoding and (table or settings.standardises):
        classes = table.classes if table else train.examples.classes if train.examples else ()
        return PreparedModel(TableModel(scaled, encoding, means, classes), task, lost)
    return PreparedModel(scaled if inputs or targets else inner, task, lost)


def _prepare_dicts(
    model: nn.Module, sets: Sequence[DictSource], placement: Placement, settings: FitSettings
) -> Task | TokenTask:
    stand_in = plain_stand_in(model)
    task = dict_task(stand_in, sets, placement, settings, is_private=True)
    gradients.require_clippable(stand_in, sets[0].made_up(5, torch.float64))
    if not task.checks.are_secret:
        task.checks.require()
    for each in sets:
        assert each.targets is not None
        each.keywords = {name: placement.put(own) for name, own in each.keywords.items()}
        each.targets = placement.put(each.targets)
    return task


def _made_up_outputs(model: nn.Module, train: BatchSource) -> Tensor:
    """For two samples. It refuses a model whose gradients cannot be clipped."""
    assert train.inputs is not None
    batch = torch.rand(5, *train.shape, generator=torch.Generator().manual_seed(0)).double()
    if not train.inputs.is_floating_point():
        batch = batch.round().to(train.inputs.dtype)
        batch[0], batch[1] = 1, 0
    stand_in = plain_stand_in(model)
    outputs = try_model(stand_in, batch[:2], "A table needs a row for each sample, and floats.")
    gradients.require_clippable(stand_in, batch)
    return outputs.to(torch.promote_types(dtype_of(model), torch.float32))


def _scaler(
    train: BatchSource, columns: Sequence[ScaledColumn], placement: Placement, plan: NoisePlan
) -> tuple[tuple[Tensor, Tensor], dict[str, Tensor]]:
    """The mean and deviation of the inputs and then any scaled targets, and `lost`."""
    assert train.inputs is not None and train.targets is not None
    rows, width = train.inputs.double().reshape(len(train), -1), math.prod(train.shape)
    places, ranges = [each.place for each in columns], [each.range for each in columns]
    if places and places[-1] >= width:
        rows = torch.cat([rows, train.targets.double().reshape(len(train), -1)], 1)
    mean, deviation = (
        placement.put(torch.full(rows.shape[1:], each, dtype=torch.float64)) for each in (0, 1)
    )
    if not columns:
        return (mean, deviation), {}
    if plan.scaling:
        present = None
        if train.gaps is not None:
            present = ~nn.functional.pad(placement.put(train.gaps), (0, rows.shape[1] - width))
        if train.mask is not None:
            kept = train.mask[:, None].expand(rows.shape)
            present = kept if present is None else present & kept
        present = None if present is None else present[:, places]
        sums = NoisySums(plan.scaling)
        found = scales.noisy_scales(rows[:, places], present, ranges, sums, placement)
    elif None in ranges:
        raise UsageError("a column with no range needs noisy sums to be scaled")
    else:
        found = scales.ColumnScales(placement.put(scales.from_ranges(ranges)))
    mean[places], deviation[places] = found.scaler.mean, found.scaler.deviation
    if found.is_lost is None:
        return (mean, deviation), {}
    return (mean, deviation), dict(zip((c.name for c in columns), found.is_lost, strict=True))


def _range(field: Field) -> Range:
    if field.minimum is None or field.maximum is None:
        return (0.0, 1.0) if field.kind == "boolean" else None
    is_usable = max(-field.minimum, field.maximum) < 2.0**39
    return (field.minimum, field.maximum) if is_usable else None
