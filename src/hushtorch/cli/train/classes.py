"""Which of a model's outputs each label stands for. It is never guessed."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from hushtorch import data
from hushtorch.cli.printing import note
from hushtorch.cli.recipes import ZOO
from hushtorch.cli.train.items import Items
from hushtorch.cli.train.settings import Settings
from hushtorch.errors import DataError
from hushtorch.wording import some_of
from hushtorch.zoo.weights import Weights


def output_names(
    settings: Settings, weights: Weights | None, sets: Sequence[Items]
) -> tuple[str, ...] | None:
    """None if they are to be known by their numbers."""
    learned = weights.classes if weights else None
    own = sets[0].examples.classes or None
    if settings.classes:
        _require_no_swap(own or (), learned or ())
        return own
    if learned and _labels_in(sets) <= set(learned):
        return learned
    if learned:
        note(f"The weights were trained on other classes: {some_of(learned)}.")
    is_untrained = settings.model.lower() in ZOO and not settings.load
    return own if settings.train or is_untrained or settings.dataset in data.NAMES else None


def numbered(items: Items, classes: Sequence[str]) -> Items:
    """Matches labels to outputs by name."""
    if items.examples.labels is None:
        return items
    outputs = {name: number for number, name in enumerate(classes)}
    if unknown := sorted(_labels_in([items]) - outputs.keys()):
        raise DataError(
            f"the labels {some_of([*map(repr, unknown)])} match none of the model's "
            f"{len(classes)} outputs, which are known as {some_of(classes)}. "
            "Pass --classes with the name of each output, in order."
        )
    # A class with no item here needs no output.
    numbers = [outputs.get(name, -1) for name in items.examples.classes]
    return replace(items, outputs=torch.tensor(numbers))


def _labels_in(sets: Sequence[Items]) -> set[str]:
    return {name for items in sets for name in items.label_names or ()}


def _require_no_swap(asked: Sequence[str], learned: Sequence[str]) -> None:
    if len(asked) != len(learned):
        return
    for number, name in enumerate(asked):
        if name in learned and learned[number] != name:
            raise DataError(
                f"--classes makes {name!r} output {number}, but the weights were trained with it "
                f"as output {learned.index(name)}. Leave --classes out."
            )
