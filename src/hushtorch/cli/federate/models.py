"""What `--model` names, made to fit the clients' data."""

import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hushtorch.cli.federate import adapters
from hushtorch.cli.federate.own_data import is_function
from hushtorch.cli.models import GENERAL_MODELS, find_model, input_shape, new_model
from hushtorch.cli.user_code import reporting, shape_text
from hushtorch.errors import DataError, UsageError
from hushtorch.federated.client_data import LazySamples, batch_of
from hushtorch.federated.clients import Clients
from hushtorch.federated.model_copies import copy_of
from hushtorch.zoo.registry import MODELS, ModelSpec

_LEAF = {spec.leaf_name: spec for spec in MODELS.values() if spec.leaf_name}
_TEXT_SETS = {name.partition(".")[0] for name, spec in _LEAF.items() if spec.reads_text}
MODEL_NAMES = (*dict.fromkeys(name.partition(".")[2] for name in _LEAF), *GENERAL_MODELS)


def build_model(options: Namespace, clients: Clients) -> tuple[str, nn.Module, Clients]:
    """Returns its name, the model, and the clients with their inputs reshaped for it."""
    count = 1 if options.task == "regression" else clients.classes
    with reporting(f"cannot read the items of {options.data}"):
        first = clients.fetch(next(iter(clients)), slice(1))
        x = None if options.collate_fn else batch_of(first, slice(None))[0]
    if not isinstance(x, Tensor):
        spec = _own_spec(options.model, options.data)
        return spec.name, _build(options, spec, None, count, clients.class_names, None), clients
    spec = _find_spec(options.model, clients, shape := tuple(x.shape[1:]))
    if not count and is_function(options.data) and ":" not in spec.name:
        raise UsageError(
            f"{spec.name} needs to know how many outputs to have: pass --classes N, or --task "
            "regression"
        )
    if (wanted := input_shape(spec, shape)) != shape:
        clients = clients.transformed(lambda x: x.reshape(len(x), *wanted))
    model = _build(options, spec, wanted, count, clients.class_names, clients.columns)
    return spec.name, model, clients


def build_for_hosted(
    options: Namespace,
    shape: tuple[int, ...],
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
) -> tuple[str, nn.Module]:
    """Builds it from the owners' catalogue. The owners' factories get the same arguments."""
    count = len(classes) if classes else 1 if options.task == "regression" else None
    if not shape:  # The owners host tokens, or data sets of their own.
        spec = _own_spec(options.model, repr(options.hosted))
        return spec.name, _build(options, spec, None, count, classes, columns)
    spec = _find_spec(options.model, None, shape)
    if spec.arguments == ("classes",):  # The user's own factory.
        spec = replace(spec, arguments=("classes", "features"))
    return spec.name, _build(options, spec, input_shape(spec, shape), count, classes, columns)


def _build(
    options: Namespace,
    spec: ModelSpec,
    shape: tuple[int, ...] | None,
    count: int | None,
    classes: Sequence[str] | None,
    columns: Sequence[str] | None,
) -> nn.Module:
    """`shape` is None if the inputs are not one tensor of a known shape."""
    torch.manual_seed(options.seed)
    if shape is None:  # It keeps its dtypes: in float32, a frozen base may not fit in memory.
        with reporting(f"{spec.name} failed"):
            model = spec.build(count, ())
    else:
        model = new_model(spec, count, shape)
    weights, options.has_loaded_base = (
        adapters.load(model, options.load) if options.load else (None, False)
    )
    adapters.require_savable(options, model)
    if weights:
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


def _own_spec(name: str | None, source: str) -> ModelSpec:
    if name is None or ":" not in name:
        raise UsageError(
            f"the built-in models take one tensor of a known shape, which {source} does not give: "
            "name your own, with --model module:factory or file.py:factory"
        )
    return find_model(name)


def _find_spec(name: str | None, clients: Clients | None, shape: tuple[int, ...]) -> ModelSpec:
    text_set = clients.dataset if clients and clients.dataset in _TEXT_SETS else None
    if name is not None and (":" in name or (name.lower() in GENERAL_MODELS and not text_set)):
        return find_model(name)
    suitable = [key for key in _LEAF if _suits(key, text_set, shape)]
    asked = (name or "").lower()
    key = next((key for key in suitable if asked in ("", key, *key.split("."))), None)
    if key is None:
        inputs = text_set or f"inputs of {shape_text(shape)}"
        choices = [key.partition(".")[2] for key in suitable]
        choices += [] if text_set else GENERAL_MODELS
        raise UsageError(
            f"there is no model {name!r} for {inputs}: choose "
            f"from {', '.join(choices)}, or name your own as module:factory or file.py:factory"
        )
    spec = _LEAF[key] if key == "synthetic.log_reg" else replace(_LEAF[key], name=key)
    if clients and text_set in ("sent140", "reddit"):
        words = len(clients.vocabulary or ())
        return replace(spec, factory=partial(spec.factory, vocabulary=words))
    return spec


def _suits(key: str, text_set: str | None, shape: tuple[int, ...]) -> bool:
    dataset = key.partition(".")[0]
    if text_set or dataset in _TEXT_SETS:
        return dataset == text_set
    return all(shape in (each, each[1:], (math.prod(each),)) for each in _LEAF[key].shapes)


def try_model(name: str, model: nn.Module, clients: Clients, settings: dict[str, Any]) -> None:
    """Tries it on a few samples, so that a mismatch gives one line and not a traceback."""
    if not any(each.requires_grad for each in model.parameters()):
        raise UsageError(f"{name} has no parameters to train")
    largest = max(clients, key=clients.sizes.__getitem__)
    if isinstance(samples := clients.fetch(largest, slice(2)), LazySamples):
        return  # The library tries these itself, as it must first find the model's own loss.
    if "collate_fn" in settings:
        return
    x, y = samples
    with torch.random.fork_rng([]):
        with reporting(f"{name} cannot take inputs of {shape_text(tuple(x.shape[1:]))}"):
            output = (trial := copy_of(model).train())(x.clone())
        if hasattr(output, "logits"):  # Likewise.
            return
        if "loss" not in settings:
            _require_an_output_for_each_label(name, output, clients)
        with reporting(f"the loss cannot score the output of {name}"):
            settings.get("loss", nn.functional.cross_entropy)(output, y).backward()
        if "accuracy" in settings:
            with reporting(f"the accuracy cannot score the output of {name}"), torch.no_grad():
                settings["accuracy"](output, y)
        if "optimizer" in settings:
            with reporting("the optimizer cannot take a step"):
                settings["optimizer"](trial.parameters(), lr=0.01).step()


def _require_an_output_for_each_label(name: str, output: object, clients: Clients) -> None:
    if not isinstance(output, Tensor) or output.ndim < 2:
        raise UsageError(f"{name} must give a row of class scores for each sample, or pass --loss")
    if (count := output.shape[1]) >= (clients.classes or 0):
        return
    # A set may have fewer classes than its kind allows, so the labels themselves decide.
    for samples in filter(None, (clients, clients.test, clients.val, clients.held_out)):
        for client, own in samples.items():
            if (label := int(batch_of(own, slice(None))[1].max())) >= count:
                raise DataError(
                    f"{name} has {count} outputs, and client {client!r} has the label {label}. "
                    f"Give its last layer {clients.classes} outputs."
                )
