"""Tries the model on the data, and converts the sets to suit it and its loss."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from hushtorch.errors import HushError, UsageError, warn_of_data
from hushtorch.torch_internals import BatchNormBase
from hushtorch.training import scaling
from hushtorch.training.checks import DataChecks
from hushtorch.training.loop import Loss
from hushtorch.training.placement import Placement
from hushtorch.training.samples import BatchSource, ModelInputs, outputs_of
from hushtorch.training.scaling import Standardised, TableModel, dtype_of
from hushtorch.training.stand_ins import light_stand_in
from hushtorch.training.table_data import TableDataset
from hushtorch.training.task import ClassWeight, Task, is_logistic

_RESHAPES = ("View", "Squeeze", "Unsqueeze", "Select")


def choose_task(
    table: TableDataset, model: nn.Module, task: object, class_weight: object, loss: object
) -> None:
    """Gives the table its classes, unless this is regression. It also sizes any lazy layers."""
    if task not in (None, "classification", "regression"):
        raise UsageError(f'task must be "classification" or "regression", not {task!r}')
    label, (width,) = table.field, table.shape
    assert label
    where = Placement.of(model)
    advice = f"The table gives {width} inputs, which nn.LazyLinear would find out by itself."
    outputs = try_model(model, where.put(torch.zeros(2, width, dtype=dtype_of(model))), advice)[
        0
    ].numel()
    own = model.classes if isinstance(model, TableModel) else table.possible_classes
    if label.kind == "category" and task == "regression":
        raise UsageError(f"{label.name!r} is a category, so it cannot be the label of a regression")
    is_binary = own in (("0", "1"), ("False", "True")) or is_logistic(loss)
    suggests_classes = (
        label.kind == "category" or outputs > 1 or is_binary or class_weight is not None
    )
    if task == "regression":
        table.classes = ()
    elif not table.classes and (task or suggests_classes):
        is_named = label.kind in ("category", "boolean") or len(own) == max(2, outputs)
        table._use_classes(own if is_named else [*map(str, range(max(2, outputs)))])


def warn_of_last_sigmoid(model: nn.Module, train: BatchSource, loss: object) -> None:
    """A probability is never below 0, so as a logit it puts every row in class 1."""
    has_classes = train.targets is not None and not train.targets.is_floating_point()
    is_lazy = any(map(nn.parameter.is_lazy, model.parameters()))
    if is_lazy or not (is_logistic(loss) or (has_classes and loss is None)):
        return
    inner = light_stand_in(model.model if isinstance(model, Standardised) else model).eval()
    is_float = train.inputs is None or train.inputs.is_floating_point()
    zeros = torch.zeros(2, *train.shape, dtype=dtype_of(inner) if is_float else torch.int64)
    try:
        with torch.random.fork_rng([]):
            outputs = outputs_of(inner, zeros)
        last: Any = outputs.grad_fn if outputs.numel() == 2 else None
    except Exception:  # The model's trial on real rows comes later, and explains any failure.
        return
    while last and last.name().startswith(_RESHAPES):
        last = last.next_functions[0][0]
    if last and last.name().startswith("Sigmoid"):
        warn_of_data(
            "the model ends in a sigmoid, and its output is read as a logit, so every row counts "
            "as class 1. Leave the sigmoid out, or pass loss=nn.BCELoss()."
        )


def prepare(
    model: nn.Module,
    sets: list[BatchSource],
    placement: Placement,
    loss: Loss | None,
    class_weight: ClassWeight | None,
    standardises: bool,
    table: TableDataset | None,
) -> tuple[nn.Module, Task]:
    """Converts the sets to suit the model and the loss. The model returned takes raw units."""
    require_alike(sets[0], sets[-1])
    inputs = targets = None
    means: Tensor | None = model.means if isinstance(model, TableModel) else None
    if isinstance(model, Standardised):
        inputs, targets, model = model.inputs, model.targets, model.model
    is_new = inputs is None
    if sets[0].mask is not None and any(isinstance(m, BatchNormBase) for m in model.modules()):
        raise UsageError(
            "some rows may be masked out or have no label, and batch norm would count them. Use "
            "nn.LayerNorm, or no such layer, as the columns are standardised."
        )
    for each in sets:
        each.dtype = dtype_of(model)
    if table:
        if means is None:
            scaler = inputs or scaling.table_scaler(sets[0], table.encoding)
            means, inputs = scaler.mean.clone(), scaler if standardises else None
        scaling.fill(sets, means)
    if standardises:
        inputs = scaling.standardise(sets, "inputs", placement, inputs)
    two = placement.put(sets[0].batch(torch.arange(len(sets[0]))[:2])[0])
    outputs = try_model(model, two, "A table needs a row for each sample, and floats.")
    task = Task(
        outputs, sets, placement, loss, class_weight, table.checks if table else DataChecks()
    )
    if targets and not task.is_regression:
        raise UsageError("this model was fitted to standardised targets: use a regression loss")
    if targets or (standardises and task.is_regression and is_new):
        targets = scaling.standardise(sets, "targets", placement, targets)
    scaled = Standardised(model, inputs, targets)
    if table and means is not None:
        return TableModel(scaled, table.encoding, means, table.classes), task
    return scaled if standardises else model, task


def try_model(model: nn.Module, batch: ModelInputs, advice: str) -> Tensor:
    """The model's outputs in eval mode."""
    named = batch if isinstance(batch, Mapping) else {"": batch}
    try:
        with evaluating(model):
            outputs = outputs_of(model, batch)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        if isinstance(error, HushError) or ("" in named and not isinstance(error, RuntimeError)):
            raise
        given = ", ".join(f"{k} {[*x.shape]} and {x.dtype}".strip() for k, x in named.items())
        raise UsageError(f"the model cannot take a batch of {given}: {error}. {advice}") from error
    if outputs.shape[:1] != next(iter(named.values())).shape[:1]:
        raise UsageError("the model must return one tensor, with a row for each sample")
    return outputs


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In eval mode and without gradients. Afterwards its layers have their own modes again."""
    modes = {layer: layer.training for layer in model.modules()}
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for layer, is_training in modes.items():
            layer.training = is_training


def require_alike(train: BatchSource, test: BatchSource) -> None:
    shapes = [[[*s.shape], [*cast(Tensor, s.targets).shape[1:]]] for s in (train, test)]
    if shapes[0] != shapes[1]:
        raise UsageError(
            f"a test sample's input and target have the shapes {shapes[1]}, and a training "
            f"sample's {shapes[0]}. Give them the same."
        )
    one, other = train.examples, test.examples
    if one and other and (one.classes, one.columns) != (other.classes, other.columns):
        raise UsageError(
            "the test set's classes or columns are not the training set's, in the same order. "
            "Load it with classes= and columns=, or both with sy.data.load(file, test=)."
        )
