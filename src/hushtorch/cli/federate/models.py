"""What `--model` names, made to fit the clients' data."""

import inspect
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from hushtorch import zoo
from hushtorch.cli.recipes import ZOO, Recipe, blaming, find_recipe, shape_text
from hushtorch.errors import DataError, UsageError
from hushtorch.federated.clients import Clients

_DIGIT, _FACE = (1, 28, 28), (3, 84, 84)
# LEAF's names for its models, by set. Each set's first is its reference model.
_LEAF = {
    recipe.name: recipe
    for recipe in [
        Recipe("femnist.cnn", zoo.femnist_cnn, shapes=(_DIGIT,)),
        Recipe("celeba.cnn", zoo.celeba_cnn, shapes=(_FACE,)),
        Recipe("synthetic.log_reg", zoo.logistic_regression),
        Recipe("shakespeare.stacked_lstm", zoo.shakespeare_lstm),
        Recipe("sent140.stacked_lstm", zoo.sent140_lstm),
        Recipe("sent140.bag_log_reg", zoo.sent140_bag_of_words),
        Recipe("reddit.stacked_lstm", zoo.reddit_lstm),
    ]
}
_TEXT_SETS = ("shakespeare", "sent140", "reddit")
MODEL_NAMES = (*dict.fromkeys(name.partition(".")[2] for name in _LEAF), *ZOO)


def build_model(options: Namespace, clients: Clients) -> tuple[str, nn.Module, Clients]:
    """Its name, the model, and the clients with their inputs in the shape that it takes."""
    shape = tuple(clients.fetch(next(iter(clients)), slice(1))[0].shape[1:])
    recipe = _recipe(options.model, clients, shape)
    wanted = (math.prod(shape),) if recipe.name == "log_reg" else recipe.shape_for(shape)
    if wanted != shape:
        clients = clients.transformed(lambda x: x.reshape(len(x), *wanted))
    model = _made(options, recipe, wanted, clients.classes, clients.class_names, clients.columns)
    return recipe.name, model, clients


def build_for_hosted(
    options: Namespace,
    shape: tuple[int, ...],
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
) -> tuple[str, nn.Module]:
    """From what the owners list of their data. Their factories are told the same."""
    recipe = _recipe(options.model, None, shape)
    with blaming(f"{recipe.name} failed"):
        if "features" in inspect.signature(recipe.factory).parameters:
            recipe = replace(recipe, factory=partial(recipe.factory, features=math.prod(shape)))
    count = len(classes) if classes else None
    return recipe.name, _made(options, recipe, recipe.shape_for(shape), count, classes, columns)


def _made(
    options: Namespace,
    recipe: Recipe,
    shape: tuple[int, ...],
    count: int | None,
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
) -> nn.Module:
    torch.manual_seed(options.seed)
    model = recipe.build(count, shape)
    if options.load:
        weights = zoo.load_weights(model, options.load)
        for kind, learned, own in [
            ("classes", weights.classes, classes),
            ("columns", weights.columns, columns),
        ]:
            if learned and own and [*learned] != [*own]:
                raise DataError(
                    f"{options.load} was trained with the {kind} {', '.join(learned[:12])}, and "
                    f"the data has {', '.join(own[:12])}. Give the data the same, in that order."
                )
    return model


def _recipe(name: str | None, clients: Clients | None, shape: tuple[int, ...]) -> Recipe:
    home = clients.dataset if clients and clients.dataset in _TEXT_SETS else None
    if name is not None and ":" in name:
        return find_recipe(name)
    if name is not None and name.lower() in ZOO and not home:
        return ZOO[name.lower()]
    suitable = [key for key in _LEAF if _suits(key, home, shape)]
    asked = (name or "").lower()
    key = next((key for key in suitable if asked in ("", key, *key.split("."))), None)
    if key is None:
        choices = [key.partition(".")[2] for key in suitable] + ([] if home else [*ZOO])
        raise UsageError(
            f"there is no model {name!r} for {home or f'inputs of {shape_text(shape)}'}: choose "
            f"from {', '.join(choices)}, or name your own as module:factory or file.py:factory"
        )
    recipe = _LEAF[key]
    if key == "synthetic.log_reg":
        return Recipe("log_reg", partial(recipe.factory, features=math.prod(shape)))
    if clients and home in ("sent140", "reddit"):
        words = len(clients.vocabulary or ())
        return replace(recipe, factory=partial(recipe.factory, vocabulary=words))
    return recipe


def _suits(key: str, home: str | None, shape: tuple[int, ...]) -> bool:
    dataset = key.partition(".")[0]
    if home or dataset in _TEXT_SETS:
        return dataset == home
    return all(shape in (each, each[1:], (math.prod(each),)) for each in _LEAF[key].shapes)
