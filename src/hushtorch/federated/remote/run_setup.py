"""Describes a run's model, algorithm, loss and optimizer by names and settings. No code is sent."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch.errors import UsageError
from hushtorch.federated import losses
from hushtorch.federated.algorithms import ALGORITHMS, Algorithm
from hushtorch.federated.compression import COMPRESSORS
from hushtorch.federated.local.flat import FlatModel, bytes_of
from hushtorch.federated.local.scoring import Accuracy
from hushtorch.federated.model_copies import named_tensors
from hushtorch.federated.named_metrics import METRICS, Metric
from hushtorch.federated.remote.wire import (
    Code,
    PartSpec,
    PrivateRun,
    RunOptions,
    RunSetup,
    Setting,
)
from hushtorch.federated.settings import RunSettings

BUILT_IN_ALGORITHMS = {each.__name__: each for each in [*ALGORITHMS.values(), Algorithm]}
LOSSES = {
    name: getattr(functional, name)
    for name in [
        *("cross_entropy", "nll_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits"),
        *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    ]
} | {
    each.__name__: each
    for each in (losses.weighted_cross_entropy, losses.squared_error, *losses.TOKEN_LOSSES)
}
OPTIMIZERS = {
    name: each
    for name, each in vars(torch.optim).items()
    if isinstance(each, type) and each is not torch.optim.Optimizer
}


def setup_of(
    flat: FlatModel, name: str | None, settings: RunSettings, accuracy: Accuracy | None
) -> RunSetup:
    model, optimizer, privacy = flat.template, settings.optimizer, settings.row_privacy
    return RunSetup(
        model=name,
        layers=layers_of(model),
        frozen=[key for key, each in model.named_parameters() if not each.requires_grad],
        frozen_digest=digest_of(None, flat.frozen),
        eval_modules=[key for key, each in model.named_modules() if not each.training],
        algorithm=[_instance(each, BUILT_IN_ALGORITHMS) for each in settings.algorithm._components],
        loss=_function("loss", settings.loss, LOSSES),
        accuracy=_function("accuracy", accuracy, {}) if accuracy else None,
        optimizer=_function("optimizer", optimizer, OPTIMIZERS) if optimizer else None,
        epochs=int(settings.epochs),
        batch_size=None if settings.batch_size is None else int(settings.batch_size),
        minibatch=None if settings.minibatch is None else float(settings.minibatch),
        seed=int(settings.seed),
        privacy=PrivateRun(privacy, max(1, int(settings.rounds))) if privacy else None,
    )


def options_of(
    settings: RunSettings, metrics: Mapping[str, Metric], can_pool: bool
) -> RunOptions | None:
    """`can_pool` says that the owners' outputs may leave, so the metrics are computed here."""
    options = RunOptions(
        local=tuple(settings.local or ()),
        compress=_instance(settings.compress, COMPRESSORS) if settings.compress else None,
        metrics={}
        if can_pool
        else {k: _function("metric", v, METRICS) for k, v in metrics.items()},
        sends_outputs=can_pool and bool(metrics),
        is_loss_given=settings.is_loss_given and settings.loss is functional.cross_entropy,
    )
    return None if options == RunOptions() else options


def layers_of(model: nn.Module) -> list[PartSpec]:
    return [PartSpec.of(*each) for each in named_tensors(model)]


def locate_method(algorithm: Algorithm, report: Callable[..., object]) -> tuple[int | None, str]:
    """How an owner finds this method: the index of its algorithm in a sum of them, and its name."""
    instance, name = getattr(report, "__self__", None), getattr(report, "__name__", "")
    component = next((i for i, each in enumerate(algorithm._components) if each is instance), None)
    if not isinstance(instance, Algorithm) or (component is None and name != "local_update"):
        raise UsageError(
            f"{algorithm!r} gathers {name or report!r}, which is not one of its methods. Workers "
            "run no code but their own: make it a method, and list it in `reports`."
        )
    if name not in instance.reports:
        raise UsageError(
            f"{instance!r} gathers {name!r}, which it does not declare: give its class "
            f"`reports = ({name!r},)`, here and on the workers"
        )
    return component, name


def digest_of(body: object, tensors: Iterable[Tensor] = ()) -> bytes:
    digest = hashlib.sha256(msgspec.msgpack.encode(body))
    for tensor in tensors:
        digest.update(msgspec.msgpack.encode(PartSpec.of("", tensor)))
        digest.update(bytes_of(tensor))
    return digest.digest()


def _instance(given: object, built_in: Mapping[str, type]) -> Code:
    kind, settings = type(given), {}
    for name in inspect.signature(kind).parameters:
        if not hasattr(given, name):
            raise UsageError(
                f"workers make their own {kind.__name__}, from the arguments of its constructor: "
                f"keep {name!r} as an attribute of that name"
            )
        settings[name] = getattr(given, name)
    return Code(kind.__name__, built_in.get(kind.__name__) is kind, _plain(kind.__name__, settings))


def _function(role: str, given: Any, built_in: Mapping[str, object]) -> Code:
    settings: Mapping[str, object] = {}
    if isinstance(given, functools.partial) and not given.args:
        given, settings = given.func, given.keywords
    name = getattr(given, "__name__", "")
    if not name.isidentifier():
        raise UsageError(
            f"workers look the {role} up by its name, and {given!r} has none: pass a function or a "
            "class, or a functools.partial of one with keywords"
        )
    return Code(name, built_in.get(name) is given, _plain(name, settings))


def _plain(owner: str, settings: Mapping[str, object]) -> dict[str, Setting]:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in settings.items()}
    try:
        return msgspec.convert(plain, dict[str, Setting])
    except msgspec.ValidationError:
        raise UsageError(
            f"the settings of {owner} go to the workers, so each must be a number, a string, None "
            f"or a tuple of those, not {plain}"
        ) from None
