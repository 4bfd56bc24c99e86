"""Saving a run of `train` with its holders, and going on from there."""

import hashlib
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from hushtorch.cli.options import flag
from hushtorch.cli.printing import note
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.loop import Position
from hushtorch.cli.train.parties import Parties
from hushtorch.errors import DataError, UsageError
from hushtorch.tensors.saving import delete_save, has_save, load, save

FORMAT_VERSION = 1
_LASTING = ("batch_size", "lr", "momentum", "seed", "precision_bits", "hosted")
_ITEMS_COMPARED = 64


@dataclass(frozen=True)
class Checkpoint:
    name: str
    job: Job
    parties: Parties
    optimizer: Optimizer

    def start(self) -> Position:
        """With `--resume`, this also loads the model, the optimizer and torch's generator."""
        settings = self.job.settings
        if not has_save(self.name, workers=self.parties.holders):
            if settings.resume:
                note(f"The holders have no checkpoint {self.name!r}, so this run starts afresh.")
            return Position.first(settings.seed)
        if not settings.resume:
            raise UsageError(
                f"the holders already have a checkpoint {self.name!r}. Pass --resume to go on "
                "from it, or give this run another name."
            )
        saved = load(self.name, {"model": self.job.model, "optimizer": self.optimizer})
        if saved.get("train") != FORMAT_VERSION:
            raise DataError(
                f"{self.name!r} was saved by a newer hushtorch, or not by `hushtorch train`. "
                "Upgrade this one, or give this run another name."
            )
        self._require_same(saved["settings"], saved["data"])
        position = Position(**saved["position"])
        if position.epochs + bool(position.batches) > settings.epochs:
            raise UsageError(
                f"{self.name!r} is already past epoch {settings.epochs}: pass --epochs "
                f"{position.epochs + bool(position.batches)} or more"
            )
        torch.set_rng_state(saved["generator"])
        batches = f" and {position.batches} batches" if position.batches else ""
        note(f"Resuming {self.name!r} after {position.epochs} epochs{batches}.")
        return position

    def write(self, position: Position) -> None:
        state = {"model": self.job.model, "optimizer": self.optimizer, "position": vars(position)}
        run = {"train": FORMAT_VERSION, "settings": self._settings(), "data": self._data()}
        save({**run, **state, "generator": torch.get_rng_state()}, self.name)

    def delete(self) -> None:
        delete_save(self.name, workers=self.parties.holders)

    def _settings(self) -> dict[str, object]:
        job = self.job
        lasting = {name: getattr(job.settings, name) for name in _LASTING}
        return lasting | {"loss": job.loss, "no_standardise": job.scale is None}

    def _data(self) -> str:
        """A digest, as the holders can read it."""
        job = self.job
        digest = hashlib.sha256(repr((job.classes, job.columns)).encode())
        for items in filter(None, (job.train, job.test)):
            digest.update(repr((items.rows.tolist(), items.label_names)).encode())
            if job.settings.hosted is None:
                sample = torch.arange(len(items))[:: -(-len(items) // _ITEMS_COMPARED)]
                digest.update(items.batch(sample)[0].numpy().tobytes())
        return digest.hexdigest()

    def _require_same(self, settings: dict[str, object], data: str) -> None:
        changes = [
            f"{flag(name)} was {settings.get(name)}, and is now {value}"
            for name, value in self._settings().items()
            if settings.get(name) != value
        ]
        if not changes and data != self._data():
            changes = ["the data, its classes or its split has changed"]
        if changes:
            raise UsageError(
                f"cannot resume {self.name!r}: {'; '.join(changes)}. Run it as it was begun, or "
                "give this run another name."
            )
