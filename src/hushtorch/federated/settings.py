"""The options that `simulate` and `train` share, checked. `simulate` documents each one."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, fields
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.accounting import Privacy
from hushtorch.errors import PrivacyError, UsageError
from hushtorch.federated.aggregation.privacy import DifferentialPrivacy
from hushtorch.federated.aggregation.secure import DEFAULT_QUORUM, SecureAggregation
from hushtorch.federated.algorithms import ALGORITHMS, Algorithm, FedAvg
from hushtorch.federated.algorithms.fedbuff import FedBuff, fedbuff_in
from hushtorch.federated.client_data import Collate
from hushtorch.federated.clock import Clock
from hushtorch.federated.compression import Compressor
from hushtorch.federated.local.passes import Loss
from hushtorch.federated.local.trainer import OptimizerFactory
from hushtorch.ranges import require_between, require_count

SETS = ("train", "test", "val", "held_out")
Attack: TypeAlias = Callable[[Tensor, torch.Generator], Tensor]
"""Gives what a corrupted client sends in place of one part of its report."""

ATTACKS: dict[str, Attack] = {
    "flip": lambda report, _: -10 * report,
    "noise": lambda report, seeded: 10 * torch.randn(report.shape, generator=seeded).to(report),
    "nan": lambda report, _: report * torch.nan,
}
_STEPS_ONLY = ("FedProx", "FedNova", "Scaffold", "InnerOuter", "DiscountedGradients")
"""Of the algorithms that change the clients' work, those that use only their steps' gradients."""


@dataclass(frozen=True)
class RunSettings:
    """Everything that decides the trained weights, apart from the model and the clients.

    Checkpoints store each field's name and repr, so those must not change.
    """

    algorithm: Algorithm
    clients_per_round: int
    epochs: int
    batch_size: int | None
    minibatch: float | None
    lr: float | Callable[[int], float]
    optimizer: OptimizerFactory | None
    loss: Loss
    seed: int
    stragglers: float = 0.0
    dropouts: float = 0.0
    corrupted: float = 0.0
    attack: str | Attack = "flip"
    secure: SecureAggregation | None = None
    privacy: DifferentialPrivacy | None = None
    row_privacy: Privacy | None = None
    """The option `privacy`, if it is for one row and not for one client."""
    rounds: int = 0
    """It decides the weights only under `row_privacy`, whose noise depends on it."""
    local: Sequence[str] | None = None
    compress: Compressor | None = None
    clock: Clock | None = None
    collate_fn: Collate | None = None
    is_loss_given: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Takes its fields by name from the arguments of `simulate` or `train`."""
        given = {each.name: arguments[each.name] for each in fields(cls) if each.name in arguments}
        if isinstance(given["privacy"], Privacy):
            given["row_privacy"] = Privacy(*map(float, astuple(given.pop("privacy"))))
        given["is_loss_given"] = given["loss"] is not None
        defaults: dict[str, Any] = {"algorithm": FedAvg(), "loss": functional.cross_entropy}
        return cls(**given | {name: each for name, each in defaults.items() if given[name] is None})

    def __post_init__(self) -> None:
        for each in fields(self):  # Torch's generators and msgspec refuse NumPy's numbers.
            if isinstance(value := getattr(self, each.name), np.generic):
                object.__setattr__(self, each.name, value.item())
        if self.local is not None:
            patterns = [self.local] if isinstance(self.local, str) else self.local
            if not isinstance(patterns, Collection) or not all(
                isinstance(p, str) for p in patterns
            ):
                raise UsageError(
                    f'local must list names, as in ["*.bn.*"], not {self.local!r:.200}'
                )
            object.__setattr__(self, "local", sorted({*patterns}) or None)
        if not (self.collate_fn is None or callable(self.collate_fn)):
            raise UsageError(f"collate_fn must be a function, not {self.collate_fn!r}")
        kinds = [
            ("compress", Compressor | None, "fl.TopK(0.01) or fl.Quantize(8)"),
            ("clock", Clock | None, "fl.Clock(slow=0.1)"),
            ("algorithm", Algorithm, "fl.FedAvg()"),
            ("secure", SecureAggregation | None, 'fl.SecureAggregation("a", "b")'),
            ("privacy", DifferentialPrivacy | None, "sy.Privacy(3) or fl.DifferentialPrivacy()"),
        ]
        for name, kind, example in kinds:
            if not isinstance(value := getattr(self, name), kind):
                raise UsageError(f"{name} must be something like {example}, not {value!r}")
        require_count("clients_per_round", self.clients_per_round)
        require_count("epochs", self.epochs)
        require_count("seed", self.seed, least=0)
        require_between("seed", self.seed, 0, 2**63)
        if self.batch_size is not None:
            require_count("batch_size", self.batch_size)
        if self.minibatch is not None:
            require_between("minibatch", self.minibatch, 1e-9, 1)
            if self.epochs > 1:
                raise UsageError("minibatch means one step a round: give it or epochs, not both")
        for name in "stragglers", "dropouts", "corrupted":
            require_between(name, getattr(self, name), 0, 1)
        if not callable(self.attack) and self.attack not in ATTACKS:
            raise UsageError(f"attack must be a function or one of {', '.join(ATTACKS)}")
        self.lr_at(1)
        self._require_private()

    @functools.cached_property
    def fedbuff(self) -> FedBuff | None:
        return fedbuff_in(self.algorithm)

    @property
    def concurrency(self) -> int:
        """How many clients train at once."""
        return (self.fedbuff and self.fedbuff.concurrency) or self.clients_per_round

    @property
    def hides_clients(self) -> bool:
        return bool(self.secure or self.privacy)

    @property
    def quorum(self) -> int:
        return 0 if self.privacy or not self.secure else self.secure.quorum or DEFAULT_QUORUM

    def lr_at(self, round: int) -> float:
        lr = self.lr(round) if callable(self.lr) else self.lr
        require_between(f"lr in round {round}" if callable(self.lr) else "lr", lr, 0)
        return float(lr)

    def require_seeing_clients(self, need: str) -> None:
        if self.hides_clients:
            guard = "secure aggregation reveals" if self.secure else "differential privacy protects"
            raise PrivacyError(
                f"{self.algorithm!r} needs {need}, and {guard} only a sum over clients. "
                "Choose an algorithm that takes the mean."
            )

    def require_enough(self, per_round: int) -> None:
        needs = {"the quorum": self.quorum, repr(self.algorithm): self.algorithm.fewest_clients}
        for name, needed in needs.items():
            if per_round < needed:
                raise UsageError(
                    f"{name} needs {needed} clients, and a round has {per_round}: raise "
                    f"{'the buffer' if self.fedbuff else 'clients_per_round'}, or ask for less"
                )

    def sets_to_score(self, wanted: Sequence[str] | None, present: Sequence[str]) -> list[str]:
        if wanted is None:
            # A pooled score on "train" and the next round's loss may differ by a single client.
            unasked = ["val", "train"] if self.hides_clients or self.row_privacy else ["val"]
            return [name for name in present if name not in unasked]
        if isinstance(wanted, str) or not {*wanted} <= {*present}:
            raise UsageError(f"eval_sets must list some of {[*present]}, not {wanted!r}")
        if self.row_privacy and "train" in wanted:
            raise PrivacyError("scores on the training samples have no noise: score another set")
        if self.privacy and "train" in wanted:
            raise PrivacyError(
                "scores on the training samples would leave the clients with no noise. Score "
                'another set, or pass bounds={"loss": ...} for a private training loss.'
            )
        return [*wanted]

    def described(self) -> dict[str, str]:
        """Each field as text that is the same in every process. A function is only its name."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        rounds, row_privacy = values.pop("rounds"), values.pop("row_privacy")
        del values["is_loss_given"]
        if row_privacy:
            values["privacy"] = row_privacy, f"over {rounds} rounds"
        # A collator's repr has its whole tokenizer.
        if (collate := self.collate_fn) and not isinstance(collate, functools.partial):
            values["collate_fn"] = collate if hasattr(collate, "__name__") else type(collate)
        texts = {name: getattr(each, "__name__", repr(each)) for name, each in values.items()}
        return {name: re.sub(r" at 0x\w+", "", text) for name, text in texts.items()}

    def _require_private(self) -> None:
        if (self.fedbuff or self.clock) and self.privacy:
            raise PrivacyError(
                "fl.DifferentialPrivacy needs a secret, random sample in each round. FedBuff takes "
                "the fastest clients, and a clock would show who took part. Leave them out, or "
                "protect each row with privacy=sy.Privacy(epsilon=...)."
            )
        if self.compress and self.secure:
            raise UsageError(
                "compress does not go with a secure sum: a share is a random number for every "
                "weight, however few or short the real ones are. Leave one of them out. To send "
                "less in secret, train fewer weights, as with LoRA."
            )
        if self.row_privacy:
            require_only_steps(self.algorithm, self.optimizer)
        if self.algorithm.overrides("aggregate"):
            self.require_seeing_clients("each client's own update")
        if self.privacy and self.algorithm.overrides("personalise"):
            raise PrivacyError(
                f"{self.algorithm!r} scores models that were trained with no noise, so its scores "
                "cannot be differentially private. Fine-tune in a separate run."
            )
        if self.privacy and self.secure and self.secure.quorum:
            raise PrivacyError(
                "a round that misses its quorum would show how many clients were sampled, which "
                "differential privacy must hide. Leave the quorum out: the noise protects any sum."
            )


def require_only_steps(algorithm: Algorithm, optimizer: object) -> None:
    """Refuses what DP-SGD does not cover: any use of the rows but one gradient for each step."""
    covered = [each for each in ALGORITHMS.values() if each.__name__ in _STEPS_ONLY]
    for part in algorithm._components:
        hooks = "choose", "exchange", "local_update", "personalise"
        if any(map(part.overrides, hooks)) and type(part) not in covered:
            raise PrivacyError(
                f"{part!r} may use the rows outside the noisy steps that epsilon counts, as for a "
                f"full gradient or a loss. Use FedAvg, {', '.join(_STEPS_ONLY)} or a server "
                "optimizer. FedAvg with no batch size takes one step on all the rows."
            )
    if getattr(optimizer, "func", optimizer) is torch.optim.LBFGS:
        raise PrivacyError("LBFGS needs losses and more gradients than epsilon counts: use another")
