"""Saving a run with its holders, each of whom keeps its own share, and going on from there."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushtorch.errors import DataError, RangeError, UsageError
from hushtorch.tensors.saving import delete_save, has_save, load, save
from hushtorch.training.placement import Placement
from hushtorch.workers import Worker

FORMAT_VERSION = 2
_SINCE_VERSION_2 = {"test_losses", "aucs"}
"""A run that measures neither is still saved as version 1."""

Total: TypeAlias = float | Tensor
"""A sum over samples: a number once it is revealed, and a shared tensor until then."""


@dataclass
class LoopState:
    """How far training has come. A checkpoint stores each field under its name."""

    order: Tensor
    """The state of the generator that shuffles, before the current epoch."""
    losses: list[Total] = field(default_factory=list)
    test_losses: list[Total] = field(default_factory=list)
    rights: list[Total] = field(default_factory=list)
    """For each finished epoch: the two sets' losses, and how many test samples were right."""
    aucs: list[Total] = field(default_factory=list)
    """For the latest epochs only, if a run that did not measure it was resumed."""
    batches: int = 0
    loss: Total = 0.0
    """The batches and their loss so far in the current epoch."""

    @staticmethod
    def first(seed: int) -> "LoopState":
        return LoopState(torch.Generator().manual_seed(seed).get_state())

    @property
    def epochs(self) -> int:
        return len(self.losses)


def peek(name: str, placement: Placement) -> dict[str, Any]:
    """A checkpoint's items, for what must be known before a run is set up. Empty if it has none."""
    if not has_save(name, workers=placement.holders):
        return {}
    saved = load(name, workers=placement.holders, crypto_provider=placement.dealer)
    return saved if isinstance(saved, dict) else {}


@dataclass(frozen=True, kw_only=True)
class Checkpointer:
    name: str
    every: int | None
    """Also saves after every so many batches of an epoch."""
    holders: Sequence[Worker]
    model: nn.Module
    optimizer: Optimizer
    settings: dict[str, object]
    data: str
    """A run that resumes must have the same settings, and the same description of its data."""
    spell: Callable[..., str]
    """`spell(name)` or `spell(name, value)` is an option as the user writes it, for messages."""
    rows: object = None
    """Shared rows to keep with the run, as they could not be had in the same order again."""

    def start(self, resume: bool, epochs: int) -> LoopState | None:
        """Loads the model, the optimizer and torch's generator, if there is a checkpoint."""
        name, spell = self.name, self.spell
        if not has_save(name, workers=self.holders):
            return None
        if not resume:
            raise UsageError(
                f"the holders already have a checkpoint {name!r}. Pass {spell('resume', True)} to "
                "go on from it, or give this run another name."
            )
        saved = load(name, {"model": self.model, "optimizer": self.optimizer})
        if saved.get("train") not in range(1, FORMAT_VERSION + 1):
            raise DataError(
                f"{name!r} was saved by a newer hushtorch, or not by `sy.fit` or `hushtorch "
                "train`. Upgrade this one, or give this run another name."
            )
        changes = [
            f"{spell(setting)} was {saved['settings'].get(setting)}, and is now {value}"
            for setting, value in self.settings.items()
            if saved["settings"].get(setting) != value
        ]
        if changes or saved["data"] != self.data:
            how = "; ".join(changes) or "the data, its classes or its split has changed"
            raise UsageError(
                f"cannot resume {name!r}: {how}. Run it as it was begun, or give this run another "
                "name."
            )
        state = LoopState(**saved["position"])
        if (begun := state.epochs + bool(state.batches)) > epochs:
            raise UsageError(
                f"{name!r} is already past epoch {epochs}: pass {spell('epochs', begun)} or more"
            )
        torch.set_rng_state(saved["generator"])
        return state

    def write(self, state: LoopState) -> None:
        position = {k: v for k, v in vars(state).items() if k not in _SINCE_VERSION_2 or v}
        version = FORMAT_VERSION if position.keys() & _SINCE_VERSION_2 else 1
        run: dict[str, object] = {"train": version, "settings": self.settings, "data": self.data}
        run |= {"rows": self.rows} if self.rows else {}
        learned = {"model": self.model, "optimizer": self.optimizer, "position": position}
        save({**run, **learned, "generator": torch.get_rng_state()}, self.name)

    @contextlib.contextmanager
    def kept_meanwhile(self, state: LoopState) -> Iterator[None]:
        """Saves the run until the block succeeds, so that it is not lost if an owner refuses."""
        self.write(state)
        try:
            yield
        except RangeError:  # A run that diverged is not worth keeping.
            delete_save(self.name, workers=self.holders)
            raise
        delete_save(self.name, workers=self.holders)
