"""From the flags to the arguments of `simulate`."""

import functools
import math
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch import federated as fl
from hushtorch import zoo
from hushtorch.accounting import Privacy
from hushtorch.cli.federate import specs
from hushtorch.cli.federate.adapters import means_folder
from hushtorch.cli.options import (
    class_weight,
    flag,
    given,
    require_at_least,
    require_below,
    require_no_overwrite,
    require_positive,
)
from hushtorch.cli.user_code import reporting
from hushtorch.errors import UsageError
from hushtorch.federated.algorithms.fedbuff import fedbuff_in
from hushtorch.federated.client_data import Collate, batch_of, collated
from hushtorch.federated.clients import Clients
from hushtorch.federated.losses import weighted_cross_entropy
from hushtorch.federated.metrics import metrics_paths, pooled_path
from hushtorch.outputs import require_plottable, require_writable
from hushtorch.wording import counted
from hushtorch.zoo.weights import require_weights_suffix

_PRIVACY = ("clip", "noise_multiplier", "delta", "weight_cap", "bounds", "clip_lr")
CLOCK = ("slow", "slowdown", "jitter")
_NEEDS = {"resume": "checkpoint", "attack": "corrupted", "slowdown": "slow"}
_NEEDS |= dict.fromkeys(("hosted", "model_name", "deadline"), "cluster")
_NEEDS |= dict.fromkeys(("noise_multiplier", "weight_cap", "bounds", "clip_quantile"), "dp")
_NEEDS |= {"clip_lr": "clip_quantile"}
_CONFLICTS = [("minibatch", "num_epochs"), ("use_val_set", "eval_sets"), ("class_weight", "loss")]
_CONFLICTS += [("epsilon", "dp")]
_ROUNDS, _EVALUATIONS, _COHORT = 100, 10, 10
# LEAF's -t: the rounds, and the rounds between evaluations. Each round has two clients.
_IMAGE_TIMES = {"small": (30, 10), "medium": (100, 10), "large": (400, 20)}
_TWEET_TIMES = {"small": (10, 2), "medium": (16, 2), "large": (24, 2)}
_OTHER_TIMES = {"small": (6, 2), "medium": (8, 2), "large": (20, 1)}
_TIMES = {"femnist": _IMAGE_TIMES, "celeba": _IMAGE_TIMES, "sent140": _TWEET_TIMES}


@dataclass(frozen=True)
class Decay:
    first: float
    factor: float

    def __call__(self, round_number: int) -> float:
        return self.first * self.factor ** (round_number - 1)


def training_settings(options: Namespace) -> dict[str, Any]:
    """The arguments that need no data. They are checked first, as data may take minutes to read."""
    _check(options)
    settings = given(options, "minibatch", "seed", "eval_clients", "checkpoint", "resume")
    settings |= given(options, "stragglers", "dropouts", "corrupted", "attack", "local")
    settings["algorithm"] = specs.algorithm(options.algorithm)
    fedbuff = fedbuff_in(settings["algorithm"])
    if fedbuff and fedbuff.concurrency and options.clients_per_round:
        raise UsageError(
            "under fedbuff, --clients-per-round is the concurrency, which is given already. The "
            "updates in a round are its buffer."
        )
    settings["epochs"] = options.num_epochs or 1
    settings["batch_size"] = options.batch_size or None
    settings["lr"] = Decay(options.lr, options.lr_decay) if options.lr_decay else options.lr
    settings["batched"] = False if options.no_batching else None
    if options.optimizer:
        settings["optimizer"] = specs.optimizer(options.optimizer)
    for name, spec in given(options, "loss", "accuracy", "evaluate", "collate_fn").items():
        settings[name] = specs.function(spec)
    if options.metrics:
        settings["metrics"] = specs.metrics(options.metrics)
    if options.compress is not None:
        settings["compress"] = specs.compressor(options.compress)
    if clock := given(options, *CLOCK):
        settings["clock"] = fl.Clock(**clock)
    if options.secure is not None and not options.cluster:
        aggregators = names_in(options.secure or "a,b")
        settings["secure"] = fl.SecureAggregation(*aggregators, quorum=options.quorum)
    if options.dp:
        privacy = given(options, *_PRIVACY) | {"quantile": options.clip_quantile}
        if options.bounds is not None:
            privacy["bounds"] = specs.settings_in(options.bounds)
            if not all(isinstance(each, int | float) for each in privacy["bounds"].values()):
                raise UsageError(f"--bounds takes numbers, as in loss=5, not {options.bounds!r}")
        settings["privacy"] = fl.DifferentialPrivacy(**privacy)
    elif options.epsilon is not None:
        settings["privacy"] = Privacy(**given(options, "epsilon", "delta", "clip"))
    return settings


def plan_text(options: Namespace, settings: dict[str, Any], clients: int) -> str:
    """`clients` is how many there are in all."""
    cohort = min(settings.get("clients_per_round", clients), clients)
    plan = f"{options.algorithm}, {counted(settings['rounds'], 'round')}"
    if fedbuff := fedbuff_in(settings["algorithm"]):
        training = counted(min(fedbuff.concurrency or cohort, clients), "client")
        plan += f" of {counted(min(fedbuff.buffer, clients), 'update')}, with {training} at a time"
    elif not options.cluster:
        plan += f" of {counted(cohort, 'client')}"
    return plan + f", compressed by {options.compress}" * bool(options.compress)


def is_protected(options: Namespace) -> bool:
    """Whether the run must keep statistics of the clients' samples to itself."""
    return bool(options.dp or options.epsilon or options.secure is not None)


def data_settings(options: Namespace, clients: Clients, training: dict[str, Any]) -> dict[str, Any]:
    """The arguments whose defaults depend on the clients. `training` has the others."""
    settings, cohort = schedule(options), _COHORT
    if options.time:
        times = _TIMES.get(clients.dataset or "", _OTHER_TIMES)
        settings, cohort = schedule(options, *times[options.time]), 2
    if fedbuff := fedbuff_in(training["algorithm"]):  # Enough train at a time to fill a buffer.
        cohort = max(cohort, fedbuff.buffer)
    settings["clients_per_round"] = min(options.clients_per_round or cohort, len(clients))
    if options.use_val_set:
        if clients.val is None:
            raise UsageError(f"--use-val-set needs a val folder, and {options.data} has none")
        sets = ["val"] if is_protected(options) else ["train", "val"]
        settings["eval_sets"] = [*sets, "held_out"] if clients.held_out else sets
    if clients.dataset == "reddit":
        settings |= {"loss": zoo.reddit_loss, "accuracy": zoo.reddit_accuracy}
    counts = functools.partial(_class_sizes, clients, training.get("collate_fn"))
    return settings | task_settings(options, options.task == "regression", clients.classes, counts)


def task_settings(
    options: Namespace,
    is_regression: bool,
    classes: int | None,
    class_sizes: Callable[[], Tensor] | None = None,
) -> dict[str, Any]:
    """The loss that --task and --class-weight ask for."""
    if options.class_weight is None:
        squared_error = functional.mse_loss if options.cluster else _squared_error
        return {"loss": squared_error} if is_regression else {}
    if is_regression or not classes:
        raise UsageError("--class-weight is for labels that are classes")
    weights = class_weight(options.class_weight)
    if isinstance(weights, str):
        if class_sizes is None or is_protected(options):
            raise UsageError(
                "--class-weight balanced would count the clients' labels, which are private: "
                "give the weights, as in 1,5"
            )
        sizes = class_sizes().double()
        weights = (sizes.sum() / classes / sizes.clamp(min=1)).tolist()
    if len(weights) != classes:
        raise UsageError(f"--class-weight needs a weight for each of the {classes} classes")
    return {"loss": functools.partial(weighted_cross_entropy, weight=tuple(weights))}


def _class_sizes(clients: Clients, collate: Collate | None) -> Tensor:
    sets = (collated(samples, collate, f"client {client!r}") for client, samples in clients.items())
    with reporting("cannot count the labels"):
        labels = (batch_of(each, slice(None))[1] for each in sets)
        sizes = [y[y >= 0].bincount(minlength=clients.classes or 0) for y in labels]
        return torch.stack(sizes).sum(0)


def _squared_error(output: Tensor, y: Tensor) -> Tensor:
    return functional.mse_loss(output, y.reshape(output.shape))


def schedule(options: Namespace, rounds: int = _ROUNDS, every: int = 0) -> dict[str, Any]:
    """The rounds and their evaluations. Flags take precedence over these defaults."""
    rounds = options.num_rounds or rounds
    every = every or math.ceil(rounds / _EVALUATIONS)
    return {
        "rounds": rounds,
        "eval_every": every if options.eval_every is None else options.eval_every,
        "eval_sets": None if options.eval_sets is None else names_in(options.eval_sets),
    }


def check_outputs(options: Namespace) -> None:
    # Whether the model can be saved as a folder is known only once it is built.
    is_folder = options.save and means_folder(options.save)
    if options.save and not is_folder:
        require_weights_suffix(options.save)
    if options.plot:
        require_plottable(options.plot, "train")
    outputs = given(options, "save", "plot", "checkpoint")
    for name, path in outputs.items():
        is_filled = name == "save" and is_folder and os.path.lexists(path)
        require_writable(path / "adapter_config.json" if is_filled else path)
    outputs |= given(options, "save_personal")
    place = options.metrics_dir, options.metrics_name
    for path in *metrics_paths(*place), pooled_path(*place):
        # Folders that are missing are made when there is something to write.
        require_writable(next(p for p in [path, *path.parents] if os.path.lexists(p.parent)))
    require_no_overwrite(outputs | given(options, "data", "test_data", "load", "schema"), outputs)


def names_in(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _check(options: Namespace) -> None:
    for name in ("num_rounds", "clients_per_round", "eval_every"):
        if getattr(options, name) == -1:  # LEAF's way to ask for the default.
            setattr(options, name, None)
    require_at_least(1, **given(options, "num_rounds", "clients_per_round", "num_epochs"))
    require_at_least(0, **given(options, "batch_size", "eval_every", "seed"))
    require_positive(**given(options, "lr", "lr_decay"))
    require_below(1, **given(options, "split", "hold_out"))
    require_below(2**63, seed=options.seed)
    for name, value in given(options, *_NEEDS).items():
        if value is not False and not getattr(options, _NEEDS[name]):
            raise UsageError(f"{flag(name)} needs {flag(_NEEDS[name])}")
    for name in given(options, "clip", "delta"):
        if not options.dp and options.epsilon is None:
            raise UsageError(f"{flag(name)} needs --dp or --epsilon")
    require_positive(**given(options, "epsilon"))
    for name in given(options, "metrics", "evaluate") if options.eval_every == 0 else ():
        raise UsageError(f"{flag(name)} does not go with --eval-every 0, which scores no round")
    for name, names in given(options, "local", "metrics").items():
        if not (names and all(names)):
            raise UsageError(f"{flag(name)} has an empty name: put one comma between names")
    if options.quorum is not None and options.secure is None and not options.cluster:
        raise UsageError("--quorum needs --secure")
    for first, second in _CONFLICTS:
        if getattr(options, first) and getattr(options, second):
            raise UsageError(f"{flag(first)} does not go with {flag(second)}: drop one of them")
