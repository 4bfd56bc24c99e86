"""Tokens or an owner's own map-style data set, and what the owner's limits must know of it."""

import collections
import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushtorch.data.token_labels import IGNORED, LABELS
from hushtorch.errors import DataError, PrivacyError
from hushtorch.federated.client_data import Inputs, LazySamples
from hushtorch.federated.local.flat import bytes_of
from hushtorch.policy.trial_items import Layout, layout_of, made_up
from hushtorch.runtime.aten.execution import seeded

log = logging.getLogger("hushtorch")
_ONLY_TORCH = "Draw any random numbers from torch, and not from random or numpy.random"


class Survey(NamedTuple):
    """What one pass over the items finds. All but the layout is private."""

    layout: Layout | None
    digests: list[bytes]
    """One for each item, or none if the limits do not compare rows."""
    labelled: Tensor
    """The indices of the items that have a label that counts."""
    rarest: int | None
    """The fewest items that any one class occurs in."""


@dataclass(eq=False)
class ItemSet:
    """One split. A failure to read it is hidden, so what these methods raise may leave."""

    samples: LazySamples
    hiding_errors: Callable[[], contextlib.AbstractContextManager[None]]
    is_hashed: bool
    """Whether `min_rows` applies."""
    example: Callable[[], Any] | None = None
    """Gives the owner's own made-up item."""
    classes: int = 0
    stored_layout: Layout | None = None
    """For arrays in memory. Their shapes are public, and their items cannot change."""

    def __len__(self) -> int:
        return len(self.samples)

    @functools.cached_property
    def for_work(self) -> LazySamples:
        """Under `min_rows`, an item with no label is left out, as it would only fill a group."""
        if not self.is_hashed:
            return self.samples
        survey, samples = self.survey, self.samples
        if not self.stored_layout:
            samples = replace(samples, dataset=_Unchanged(samples.dataset, survey.digests))
        return samples.subset(survey.labelled)

    def for_trial(self, labels: Sequence[int]) -> LazySamples:
        """Items that no row has a part in. `labels` are those that the model must take."""
        if self.example:
            with self.hiding_errors():
                return replace(self.samples, dataset=[self.example()])
        if self.stored_layout:
            return replace(self.samples, dataset=made_up(self.stored_layout, labels))
        assert self.survey.layout
        return LazySamples(made_up(self.survey.layout, labels), self.samples.subject)

    @functools.cached_property
    def survey(self) -> Survey:
        layout, digests, labelled = None, [], []
        counts = collections.Counter[int]()
        for index in range(len(self)):
            item, digest = self._read(index)
            digests += [digest] * self.is_hashed
            with self.hiding_errors(), seeded(0):
                alone = replace(self.samples, dataset={index: item}, rows=torch.tensor([index]))
                x, y = alone.batch(slice(None))
                layout = self._require_layout(index, layout, x, y)
                classes = self._classes_in(index, y)
            counts.update(classes)
            if classes or y.is_floating_point() or self._is_labelled_later(item):
                labelled.append(index)
        rarest = min(counts.values(), default=None)
        return Survey(layout, digests, torch.tensor(labelled, dtype=torch.int64), rarest)

    def _read(self, index: int) -> tuple[Any, bytes]:
        with self.hiding_errors():
            with seeded(0):
                item = self.samples[index]
            digest = _digest(item) if self.is_hashed else b""
            if not self.is_hashed or self.stored_layout:
                return item, digest
            with seeded(0):
                if _digest(self.samples[index]) == digest:
                    return item, digest
        log.error("item %d of %s differs between two reads", index, self.samples.subject)
        raise PrivacyError(
            f"the items of {self.samples.subject} differ between two reads under the same torch "
            f"seed, so `min_rows` cannot tell which rows have changed. {_ONLY_TORCH}, or move "
            "the random part into a collate_fn."
        )

    def _is_labelled_later(self, item: Any) -> bool:
        """Labels that a collate function makes, as by masking tokens, differ at each read."""
        has_own = LABELS in item if isinstance(item, Mapping) else isinstance(item, tuple)
        return self.samples.collate is not None and not has_own

    def _require_layout(
        self, index: int, first: Layout | None, x: Inputs, y: Tensor
    ) -> Layout | None:
        """The trial has the layout of every item, or else it would tell that of the first."""
        has_collate = self.samples.collate is not None
        if has_collate and (self.example or self.stored_layout):
            return None
        layout = layout_of(x, y, hides_lengths=has_collate)
        if first and layout != first:
            fix = "Make them alike, or name a `collate_fn` that pads a batch."
            if has_collate:
                fix = 'Name a function that gives a made-up item, as in example = "module:name".'
            own, other = (", ".join(str(p) for p in e) for e in (layout, first))
            raise DataError(f"item {index} has {own}, and item 0 has {other}. {fix}")
        return layout

    def _classes_in(self, index: int, y: Tensor) -> set[int]:
        found = set() if y.is_floating_point() else {*y.flatten().tolist()} - {IGNORED}
        if self.classes and (wrong := [each for each in found if not 0 <= each < self.classes]):
            raise DataError(
                f"item {index} has the label {wrong[0]}, and the config lists {self.classes} "
                f"`classes`. A label is a place in that list, from 0 to {self.classes - 1}."
            )
        return found


class _Unchanged:
    """Refuses an item that is not the one that was hashed, as the ledger would miss the change."""

    def __init__(self, dataset: Any, digests: Sequence[bytes]) -> None:
        self._dataset, self._digests = dataset, digests

    def __getitem__(self, index: int) -> Any:
        with seeded(0):
            before = torch.get_rng_state()
            item = self._dataset[index]
            is_random = not torch.equal(before, torch.get_rng_state())
        if _digest(item) != self._digests[index]:
            raise DataError(
                f"item {index} has changed since this session first read it. Connect again. If no "
                f"file has changed: {_ONLY_TORCH}."
            )
        return self._dataset[index] if is_random else item


def _digest(item: Any) -> bytes:
    digest = hashlib.blake2b(digest_size=16)
    for piece in _pieces(_without_padding(item)):
        digest.update(len(piece).to_bytes(8) + piece)
    return digest.digest()


def _without_padding(item: Any) -> Any:
    """A text gives the same gradient however it is padded, so it must count as the same row."""
    if not isinstance(item, Mapping):
        return item
    rows = {key: row for key, each in item.items() if (row := _as_row(each)) is not None}
    kept = {LABELS: rows[LABELS][rows[LABELS] != IGNORED]} if LABELS in rows else {}
    for key, row in rows.items():
        is_target = str(key).startswith("decoder_")
        mask = rows.get("decoder_attention_mask" if is_target else "attention_mask")
        if key != LABELS and mask is not None and len(mask) == len(row):
            kept[key] = row[mask != 0]
    return {**item, **kept}


def _as_row(value: Any) -> Tensor | None:
    """None unless it is one sequence of numbers."""
    if isinstance(value, list | tuple) and all(isinstance(e, int | float) for e in value):
        return torch.tensor(value, dtype=torch.float64)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.ndim == 1:
        return torch.from_numpy(value.astype(np.float64))
    return value.double() if isinstance(value, Tensor) and value.ndim == 1 else None


def _pieces(value: Any) -> Iterator[bytes]:
    """Equal numbers give equal pieces, whether a list, an array or a tensor holds them."""
    if isinstance(value, Tensor):
        yield bytes(bytes_of(value.double()))
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield str(key).encode()
            yield from _pieces(value[key])
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, list | tuple) and not all(isinstance(e, int | float) for e in value):
        for each in value:
            yield from _pieces(each)
    elif (array := np.asarray(value)).dtype.kind in "biuf":
        yield array.astype(np.float64).tobytes()
    elif hasattr(value, "__dict__"):
        yield from _pieces(vars(value))
    else:
        yield repr(array.tolist()).encode()
