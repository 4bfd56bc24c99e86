"""Data that its owners host. This script learns its sizes and names, and never a value.

The model is built and tried on stand-ins of the same shape. The owners then share their rows
straight to the holders, and the job goes on with those.
"""

import collections
import warnings
from dataclasses import replace
from typing import Any

import torch

from hushtorch import data
from hushtorch.cli.printing import note
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.parties import Hide
from hushtorch.cli.train.pool import Part, SharedItems, shared_inputs, shared_targets, stand_in
from hushtorch.cli.train.scaling import require_foldable, standardise
from hushtorch.cli.train.settings import Settings
from hushtorch.deployment.connection import Cluster
from hushtorch.errors import DataError, RangeWarning, UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.tensors.remote.search import OTHER_ORDER
from hushtorch.wording import difference, some_of
from hushtorch.zoo.weights import Weights


class Owners:
    def __init__(self, cluster: Cluster, settings: Settings) -> None:
        assert settings.hosted
        self._settings, tag = settings, settings.hosted
        self._parts: dict[str, list[Part]] = {"train": [], "test": []}
        for owner, listing in sorted(cluster.catalogue(tag).items()):
            for split, parts in self._parts.items():
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", OTHER_ORDER)  # They are matched by name.
                    inputs = cluster[owner].search(tag, "#inputs", f"#{split}")
                    labels = cluster[owner].search(tag, "#labels", f"#{split}")
                if len(inputs) > 1:
                    raise DataError(f"{owner!r} hosts several sets as {tag!r}: name one of them")
                known = labels[0] if labels and not settings.unlabelled else None
                columns = tuple(listing.columns) if listing.columns else None
                parts += [
                    Part(str(owner), each, known, tuple(listing.classes or ()), columns)
                    for each in inputs
                ]
        self._all = [*self._parts["train"], *self._parts["test"]]
        if not self._all:
            raise DataError(
                f"no worker of {settings.cluster} hosts data as {tag!r}. Ask the owners for the "
                "name or a tag that their configs give it."
            )
        self._stand_ins: dict[data.Examples, list[Part]] = {}

    def stand_ins(self, weights: Weights | None) -> data.Splits:
        """Noise with the owners' sizes, classes and columns, once those are seen to agree."""
        columns, classes = self._columns(weights), self._classes(weights)
        made = {split: stand_in(parts, classes, columns) for split, parts in self._parts.items()}
        self._stand_ins = {each: self._parts[split] for split, each in made.items() if each}
        return data.Splits(**made)

    def describe(self, job: Job) -> str:
        sizes = collections.Counter[str]()
        for part in self._used(job)[1]:
            sizes[part.owner] += len(part.inputs)
        text = ", ".join(f"{owner} with {size:,} items" for owner, size in sizes.items())
        return text + "; columns standardised under encryption" * self._standardises()

    def check(self, job: Job) -> None:
        settings, first = self._settings, self._all[0]
        for part in self._all:
            if part.labels is not None and (unknown := set(part.classes) - set(job.classes)):
                raise DataError(
                    f"{part.owner!r} has the classes {some_of(sorted(unknown))}, which the model "
                    "has no output for. Pass --classes with the name of each output, in order."
                )
        if not self._standardises():
            if settings.train and first.inputs.ndim == 2:
                note("The columns are not standardised, and nobody can see them overflow.")
        elif settings.precision_bits != DEFAULT_PRECISION:
            raise UsageError(
                f"hosted columns are standardised at {DEFAULT_PRECISION} bits: leave "
                "--precision-bits out, or pass --no-standardise"
            )
        elif settings.save:
            require_foldable(job.model, first.inputs.shape[1], settings.model)

    def share(self, job: Job, hide: Hide) -> Job:
        """The same job, on the owners' rows."""
        sets = {name: each for name in ("train", "test") if (each := getattr(job, name))}
        used, parts = self._used(job)
        with warnings.catch_warnings():
            if self._standardises():
                warnings.simplefilter("ignore", RangeWarning)
            inputs = torch.cat([shared_inputs(part, job.columns, hide) for part in parts])
        scale, targets = None, None
        if job.train and self._standardises():  # Its examples come first.
            inputs, scale = standardise(inputs, job.train.rows)
        if used[0].labels is not None:
            targets = torch.cat([shared_targets(part, job.classes, hide) for part in parts])
        shared: dict[str, Any] = {}
        for name, items in sets.items():
            start = sum(map(len, used[: used.index(items.examples)]))
            own = slice(start, start + len(items.examples))
            shared[name] = SharedItems(
                items.examples,
                items.rows,
                items.shape,
                inputs=inputs[own],
                targets=None if targets is None else targets[own],
            )
        return replace(job, scale=scale, **shared)

    def _used(self, job: Job) -> tuple[list[data.Examples], list[Part]]:
        used = [*dict.fromkeys(items.examples for items in (job.train, job.test) if items)]
        return used, [part for examples in used for part in self._stand_ins[examples]]

    def _standardises(self) -> bool:
        settings = self._settings
        is_table = self._all[0].inputs.ndim == 2
        # Loaded weights expect the columns as they are.
        return settings.train and is_table and not (settings.no_standardise or settings.load)

    def _columns(self, weights: Weights | None) -> tuple[str, ...] | None:
        first = self._all[0]
        subject, columns = repr(first.owner), first.columns
        if columns and weights and weights.columns:
            subject, columns = weights.source, weights.columns
        for part in self._all:
            if set(part.columns or ()) != set(columns or ()):
                how = difference(subject, columns or (), repr(part.owner), part.columns or ())
                raise DataError(f"the columns differ: {how}. Give them the same names.")
            if part.inputs.shape[1:] != first.inputs.shape[1:]:
                raise DataError(
                    f"the inputs of {part.owner!r} have shape {list(part.inputs.shape[1:])}, and "
                    f"those of {first.owner!r} {list(first.inputs.shape[1:])}. Give them the same."
                )
        return columns

    def _classes(self, weights: Weights | None) -> tuple[str, ...] | None:
        """None if the rows have no labels."""
        settings, first = self._settings, self._all[0]
        if bare := [part.owner for part in self._all if part.labels is None]:
            if settings.train:
                raise DataError(f"training needs labels, and {bare[0]!r} hosts none")
            return None
        if named := settings.classes or (weights and not settings.train and weights.classes):
            return named
        for part in self._all:
            if set(part.classes) != set(first.classes):
                pairs = repr(first.owner), first.classes, repr(part.owner), part.classes
                raise DataError(
                    f"the classes differ: {difference(*pairs)}. Have the owners spell them "
                    "alike. If these really are different classes, name all with --classes."
                )
        return first.classes
