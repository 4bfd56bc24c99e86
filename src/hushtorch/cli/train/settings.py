"""What the flags of `train` and `infer` ask for, and whether it can be done."""

import argparse
import functools
from collections.abc import Callable

from torch import nn
from torch.optim import SGD, Optimizer

from hushtorch.accounting import Privacy
from hushtorch.cli import models, options
from hushtorch.cli.federate import specs
from hushtorch.cli.options import flag, given
from hushtorch.cli.user_code import reporting
from hushtorch.errors import UsageError
from hushtorch.outputs import require_plottable, require_writable
from hushtorch.protocols import comparison
from hushtorch.runtime.devices import find_device
from hushtorch.runtime.saves.messages import require_name
from hushtorch.tensors.fixed import precision_in_bits
from hushtorch.training.optimizers import new_optimizer
from hushtorch.zoo.weights import require_weights_suffix

_CONFLICTS = [
    ("public", "fp_only", "choose floating point or fixed point"),
    ("virtual", "websockets", "choose one process or several"),
    ("momentum", "optimizer", "write it as in --optimizer sgd:momentum=0.9"),
    ("unlabelled", "train", "training needs labels"),
    ("unlabelled", "label", "drop one of them"),
    ("unlabelled", "test", "accuracy needs labels"),
    *(("preprocess", mode, "nothing is dealt without sharing") for mode in ("public", "fp_only")),
    *(
        (link, mode, "only separate processes have a link")
        for link in ("latency_ms", "bandwidth_mbps")
        for mode in ("public", "fp_only", "virtual")
    ),
    *(("device", mode, "it is where shares are kept") for mode in ("public", "fp_only")),
    ("device", "cluster", "each worker's config names its own"),
    *(("checkpoint", mode, "a checkpoint is made of shares") for mode in ("public", "fp_only")),
    *(
        ("cluster", local, "that is for parties on this machine")
        for local in ("public", "fp_only", "virtual", "latency_ms", "bandwidth_mbps")
    ),
    ("hosted", "dataset", "choose the owners' data or your own"),
    *(
        ("hosted", reading, "each owner's config says how its files are read")
        for reading in (
            "data_dir",
            "test_data",
            "decimal",
            "image_size",
            "schema",
            "sheet",
            "encoding",
        )
    ),
    ("auc", "no_auc", "drop one of them"),
    ("auc", "unlabelled", "it needs labels"),
    *(("epsilon", each, "the noise does not cover it") for each in ("auc", "predictions")),
    ("epsilon", "checkpoint", "a run's noise is accounted for as a whole"),
    ("epsilon", "plot", "no loss is computed, and only the last epoch is tested"),
    ("epsilon", "preprocess", "its batches are not dealt ahead"),
]
_NEEDS = {
    "resume": "checkpoint",
    "checkpoint_every": "checkpoint",
    "checkpoint": "train",
    "hosted": "cluster",
    "join": "hosted",
    "on": "join",
    "class_weight": "train",
    "epsilon": "train",
    "delta": "epsilon",
    "clip": "epsilon",
}
_HOSTED_PREFIX, _MOMENTUM = "hosted:", 0.9


class TrainFlags(argparse.Namespace):
    """Has an attribute for each flag in `flags.py`."""

    @staticmethod
    def of(parsed: argparse.Namespace) -> "TrainFlags":
        flags = TrainFlags(**vars(parsed))
        if flags.test_batch_size is None:
            flags.test_batch_size = flags.batch_size
        if flags.classes is not None:
            flags.classes = options.class_names(flags.classes)
        if flags.class_weight is not None:
            flags.class_weight = options.class_weight(flags.class_weight)
        if flags.momentum is None and flags.optimizer is None:
            flags.momentum = _MOMENTUM
        flags.check()
        flags.model_spec = models.find_model(flags.model)
        return flags

    def check(self) -> None:
        self._check_numbers()
        self._check_conflicts()
        self._check_sources()
        self._check_outputs()
        find_device(self.device or "cpu")

    def new_optimizer(self, model: nn.Module) -> Optimizer:
        if self.optimizer is None:
            return SGD(model.parameters(), self.lr, self.momentum)
        factory = specs.optimizer(self.optimizer)
        with reporting(f"cannot make {self.optimizer}"):
            return new_optimizer(factory, model, self.lr, epoch=1)

    @property
    def optimizer_factory(self) -> Callable[..., Optimizer]:
        if self.optimizer is None:
            return functools.partial(SGD, momentum=self.momentum)
        return specs.optimizer(self.optimizer)

    @property
    def privacy(self) -> Privacy | None:
        return Privacy(**given(self, "epsilon", "delta", "clip")) if self.epsilon else None

    @property
    def suits_fit(self) -> bool:
        """Whether it asks for nothing that only the command's own loop does."""
        own = (
            "checkpoint",
            "predictions",
            "preprocess",
            "load",
            "train_items",
            "test_items",
            "join",
        )
        return self.train and self.loss != "mse" and not any(getattr(self, each) for each in own)

    @property
    def source(self) -> str:
        joined = f" joined with {self.join}" if self.join else ""
        return self.dataset or f"{_HOSTED_PREFIX}{self.hosted}{joined}"

    @property
    def hosted_weights(self) -> tuple[str, str] | None:
        """The worker and the tag."""
        if not (self.load and self.load.startswith(_HOSTED_PREFIX)):
            return None
        worker, _, tag = self.load.removeprefix(_HOSTED_PREFIX).partition("/")
        return worker, tag

    @property
    def is_private(self) -> bool:
        """Whether the results come of what an owner hosts, so that a reveal may need approval."""
        return bool(self.hosted or self.hosted_weights)

    @property
    def is_untrained(self) -> bool:
        """A user's own factory may load weights by itself, so this is only for the zoo."""
        return self.model.lower() in models.GENERAL_MODELS and not self.load

    @property
    def mode(self) -> str:
        if self.cluster:
            return "cluster"
        if self.is_shared:
            return "virtual" if self.virtual else "processes"
        return "float" if self.public else "fixed"

    @property
    def is_shared(self) -> bool:
        return not (self.public or self.fp_only)

    def _check_numbers(self) -> None:
        counts = ["batch_size", "test_batch_size", "epochs", "log_interval", "train_items"]
        counts += ["test_items", "image_size", "precision_bits", "checkpoint_every"]
        options.require_at_least(1, **{name: getattr(self, name) for name in counts})
        options.require_at_least(2, holders=self.holders)
        options.require_at_least(0, latency_ms=self.latency_ms)
        precision_in_bits(None, self.precision_bits, base=2)
        options.require_positive(**given(self, "lr", "bandwidth_mbps", "epsilon", "delta", "clip"))
        _ = self.privacy
        options.require_below(1, **given(self, "momentum", "test_fraction"))
        options.require_below(2**63, seed=self.seed)

    def _check_conflicts(self) -> None:
        for first, second, reason in _CONFLICTS:
            if getattr(self, first) and getattr(self, second):
                raise UsageError(f"{flag(first)} does not go with {flag(second)}: {reason}")
        for name, needed in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needed):
                raise UsageError(f"{flag(name)} needs {flag(needed)}")
        comparison(self.protocol, self.holders)

    def _check_sources(self) -> None:
        if not (self.dataset or self.hosted):
            raise UsageError("name the data: --dataset SOURCE, or --hosted TAG with --cluster")
        if self.hosted_weights and not (self.cluster and all(self.hosted_weights)):
            raise UsageError("hosted weights need --cluster, and are named hosted:WORKER/TAG")
        if self.epsilon and self.hosted and (self.train_items or self.test_items):
            raise UsageError(
                "--epsilon uses all the hosted rows: drop --train-items and --test-items"
            )
        if self.is_private and self.test and not self.train:
            raise UsageError("--test computes in the clear, which nothing hosted allows: drop it")

    def _check_outputs(self) -> None:
        if self.checkpoint is not None:
            require_name(self.checkpoint)
        if self.save:
            require_weights_suffix(self.save)
        if self.plot:
            require_plottable(self.plot, "train")
        outputs = given(self, "save", "json", "plot", "predictions")
        for path in outputs.values():
            require_writable(path)
        inputs = given(self, "dataset", "test_data", "load", "cluster", "schema")
        options.require_no_overwrite(outputs | inputs, outputs)
