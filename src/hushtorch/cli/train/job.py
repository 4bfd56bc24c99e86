"""A model and data that fit each other, made before any worker starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from hushtorch import data
from hushtorch.cli.printing import note
from hushtorch.cli.recipes import ZOO, blaming, find_recipe, shape_text
from hushtorch.cli.train.classes import numbered, output_names
from hushtorch.cli.train.items import Items, choose_items, read_splits
from hushtorch.cli.train.scaling import Scale, note_lost_digits
from hushtorch.cli.train.settings import Settings
from hushtorch.errors import DataError, UsageError
from hushtorch.extras import require_extra
from hushtorch.wording import some_of
from hushtorch.zoo.weights import Weights, read_weights

_HUB_PREFIX = "hf:"


@dataclass(frozen=True)
class Job:
    settings: Settings
    model: nn.Module
    loss: str
    classes: tuple[str, ...]
    """The name of each output."""
    columns: tuple[str, ...] | None
    train: Items | None
    test: Items | None
    scale: Scale | None = None
    """Still shared, if the inputs were standardised on shares."""


def prepare(settings: Settings, stand_ins: Callable[[Weights | None], data.Splits] | None) -> Job:
    recipe = find_recipe(settings.model)
    has_file = not settings.hosted_weights
    weights = read_weights(_local_file(settings.load)) if settings.load and has_file else None
    splits = stand_ins(weights) if stand_ins else read_splits(settings, weights)
    sets = choose_items(settings, splits)
    sets = {name: replace(each, shape=recipe.shape_for(each.shape)) for name, each in sets.items()}
    if settings.predictions and "test" not in sets:
        raise UsageError("--predictions needs a test set: pass --test-data or --test-fraction")
    if not settings.train and not settings.predictions and sets["test"].examples.labels is None:
        note("There are no labels to score. To see the predictions, pass --predictions FILE.csv.")
    first = next(iter(sets.values()))
    names = output_names(settings, weights, [*sets.values()])
    if settings.train and names and len(names) < 2:
        raise DataError(f"every label is {names[0]!r}: training needs two classes or more")

    torch.manual_seed(settings.seed)
    model = recipe.build(len(names or first.examples.classes) or None, first.shape)
    if weights and not names and (count := weights.other_outputs(model)):
        model = recipe.build(count, first.shape)
    count = _count_outputs(model, first, settings)
    if names and count != len(names):
        raise DataError(
            f"{settings.model} has {count} outputs, but there are {len(names)} classes "
            f"({some_of(names)}). Change its last layer, or name every output with --classes."
        )
    _start_from(weights, model, settings)
    classes = names or tuple(map(str, range(count)))
    sets = {name: numbered(each, classes) for name, each in sets.items()}
    loss = settings.loss or recipe.loss
    columns = first.examples.columns or (weights.columns if weights else None)
    if weights and columns and not settings.public:
        note_lost_digits(model, columns, settings.precision_bits)
    return Job(settings, model, loss, classes, columns, sets.get("train"), sets.get("test"))


def _count_outputs(model: nn.Module, items: Items, settings: Settings) -> int:
    inputs, _ = items.batch(torch.arange(min(2, len(items))))
    subject = f"{settings.model} cannot take inputs of {shape_text(items.shape)}"
    with blaming(subject), torch.no_grad():
        logits = model.eval()(inputs)
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(inputs):
        found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
        raise UsageError(
            f"{settings.model} must give a row of class scores for each item, but for "
            f"{len(inputs)} items it gave {found}"
        )
    return logits.shape[1]


def _start_from(weights: Weights | None, model: nn.Module, settings: Settings) -> None:
    if settings.train and not any(each.requires_grad for each in model.parameters()):
        raise UsageError(f"{settings.model} has no parameters to train")
    if weights and (layer := weights.load_into(model, fresh_last_layer=settings.train)):
        note(f"The last layer, {layer}, starts afresh: the weights have another number of classes.")
    if not settings.load and not settings.train and settings.model.lower() in ZOO:
        note("The weights are random, so only the costs mean anything. Pass --load for others.")


def _local_file(source: str) -> Path:
    if not source.startswith(_HUB_PREFIX):
        return Path(source)
    require_extra("train", "huggingface_hub")
    from huggingface_hub import hf_hub_download

    with blaming(f"cannot fetch model.safetensors from {source!r}"):
        return Path(hf_hub_download(source.removeprefix(_HUB_PREFIX), "model.safetensors"))
