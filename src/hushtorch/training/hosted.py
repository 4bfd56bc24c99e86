"""Data that its owners host. This script learns its sizes and names, and never a value."""

import copy
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushtorch.data import Examples
from hushtorch.data.matching import column_order, positions
from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.tables.table import SharedTable
from hushtorch.tensors.remote.movement import get
from hushtorch.training.hosted_tokens import HostedTokens
from hushtorch.training.placement import Placement
from hushtorch.training.samples import BatchSource
from hushtorch.training.stand_ins import Noise, by_source
from hushtorch.training.table_data import require_outputs
from hushtorch.training.targets import encoding_of
from hushtorch.wording import all_of, difference, listed


class OwnerRows(NamedTuple):
    """Pointers to one owner's rows of one split."""

    owner: str
    split: str
    inputs: Tensor
    labels: Tensor | None
    classes: tuple[str, ...]
    columns: tuple[str, ...] | None


class HostedDataset:
    """The rows of every owner who hosts a data set, for `fit` and `predict`.

    Owners may order their columns and classes differently: they are matched by name. No row is
    shared until `fit` or `predict` needs it, but a table that has a schema or a key is at once.
    Owners' data of `kind = "tokens"` is pooled as a dict, by the names of its arrays.

    Args:
        cluster: What `connect` gave.
        tag: The data set's name, or a tag, in the owners' configs.
        label: For regression, the column to predict. The owners host it among their features.
        columns: The model's inputs, in order. By default the first owner's columns.
        classes: The model's outputs, in order. By default the first owner's classes.
        labelled: False leaves the labels out.

    Attributes:
        columns: The inputs' names, or None if the data is not a table with a header.
            For tokens, the arrays' names.
        classes: The outputs' names, or None unless every owner has labels.
        shape: The shape of one input. For tokens, that of a row of `input_ids`.

    Raises:
        DataError: No owner hosts it, or the owners' columns, shapes or classes differ.
        UsageError: The owners host tokens, and a label, columns or classes are named.
    """

    columns: tuple[str, ...] | None
    classes: tuple[str, ...] | None
    shape: tuple[int, ...]

    def __init__(
        self,
        cluster: Any,
        tag: str,
        *,
        label: str | None = None,
        columns: Sequence[str] | None = None,
        classes: Sequence[str] | None = None,
        labelled: bool = True,
    ) -> None:
        self._cluster, self._label, listings = cluster, label, cluster.catalogue(tag).values()
        self._tables: dict[str, SharedTable] = {}
        self._asked = tag, columns, classes
        self._tokens = HostedTokens(cluster, tag)
        if self._tokens:
            if label or columns or classes:
                raise UsageError(
                    "label, columns and classes are for tables, and these owners host tokens. "
                    'Leave them out: the array "labels" is the target.'
                )
            shapes = self._tokens.shapes
            self.columns, self.classes = tuple(shapes), None
            self.shape, self._parts = shapes.get("input_ids", ()), list[OwnerRows]()
            return
        if any(map(is_typed, listings)):
            self._take_tables(tag, listings, columns, classes)
            return
        self._parts = _find(cluster, tag, labelled and label is None)
        first = self._parts[0]
        source = "the model" if columns and first.columns else repr(first.owner)
        self.columns = tuple(columns) if columns and first.columns else first.columns
        self.shape = tuple(first.inputs.shape[1:])
        self._wanted = self.columns
        if label is not None:
            if not (found := positions([label], first.columns or ())):
                raise DataError(
                    f"{first.owner!r} has no column {label!r} among its features, "
                    f"{listed(first.columns or ())}. If that is its config's label, leave label "
                    "out, or for regression have it set labelled = false."
                )
            assert first.columns and self.columns
            self.columns = tuple(c for c in self.columns if c != first.columns[found[0]])
            self.shape, self._wanted = (len(self.columns),), (*self.columns, label)
        for part in self._parts:
            if bool(part.columns) != bool(self.columns):
                how = difference(source, self.columns or (), repr(part.owner), part.columns or ())
                raise DataError(f"the columns differ: {how}. Give every file a header.")
            column_order(self._wanted, source, part.columns, repr(part.owner))
            if part.inputs.shape[1:] != first.inputs.shape[1:]:
                raise DataError(
                    f"the inputs of {part.owner!r} have shape {list(part.inputs.shape[1:])}, and "
                    f"those of {first.owner!r} {list(first.inputs.shape[1:])}. Give them the same."
                )
        self.classes = None
        if all(part.labels is not None for part in self._parts):
            for part in () if classes else self._parts:
                pairs = repr(first.owner), first.classes, repr(part.owner), part.classes
                if how := difference(*pairs):
                    raise DataError(
                        f"the classes differ: {how}. Have the owners spell them alike. If these "
                        "really are different classes, name all with classes= (--classes on the "
                        "command)."
                    )
            self._use_classes(classes or first.classes)
        self._label_name = next(iter(listings)).label if self.classes else None

    def _take_tables(self, tag: str, listings: Any, columns: Any, classes: Any) -> None:
        """A table that has a schema is shared as `cluster.table` does it."""
        self._label = label = self._label or common_label(listings)
        self._tables = shared_tables(self._cluster, tag)
        if columns:
            chosen = [*columns, *filter(None, [label])]
            self._tables = {split: each[chosen] for split, each in self._tables.items()}
        schema = self._tables["train"].schema
        self.columns = encoding_of(schema, label).names
        own = next((each.classes for each in listings if label and each.label == label), None)
        self.classes = tuple(classes or own or ()) or None
        self.shape = (len(self.columns),)

    def _for_analysis(self, has_noise: bool) -> "HostedDataset":
        """As a table, if its owners could verify `fit` on it. They verify no pointers."""
        tag, columns, classes = self._asked
        listings = self._cluster.catalogue(tag).values()
        if self._tables or not is_for_analysis(listings, has_noise):
            return self
        table = copy.copy(self)
        table._take_tables(tag, listings, columns, classes or self.classes)
        return table

    def __repr__(self) -> str:
        if self._tokens:
            sizes = self._tokens.sizes()
        elif self._tables:
            sizes = [f"{len(table):,} {split} rows" for split, table in self._tables.items()]
        else:
            sizes = [f"{len(p.inputs):,} {p.split} rows at {p.owner}" for p in self._parts]
        return f"HostedDataset({', '.join(sizes)})"

    def _use_classes(self, classes: Sequence[str]) -> None:
        for part in self._parts:
            require_outputs(repr(part.owner), part.classes, classes)
        self.classes = tuple(classes)

    def _require_no_tokens(self) -> None:
        if self._tokens:
            raise UsageError(
                f"{self._asked[0]!r} is hosted as tokens, which only sy.fit and sy.predict take. "
                "Call those from Python."
            )

    def _require_trainable(self) -> None:
        self._require_no_tokens()
        if self._parts[0].split != "train":
            raise DataError("the owners host a test set, but nothing to train on")
        bare = [part.owner for part in self._parts if part.labels is None]
        if bare and self._label is None:
            raise DataError(
                f"training needs labels, and {bare[0]!r} hosts none. For regression, name the "
                "column to predict, as in sy.HostedDataset(cluster, tag, label=)."
            )

    def _placement(self) -> Placement:
        return Placement.on(self._cluster)

    def _stand_ins(self) -> dict[str, Examples]:
        """Noise in the shape of each split, to choose rows and try a model on before `_share`."""
        self._require_no_tokens()
        found = {}
        for split in dict.fromkeys(part.split for part in self._parts):
            sizes = [(part.owner, len(part.inputs)) for part in self._parts if part.split == split]
            noise = Noise(split, self.shape, sizes)
            found[split] = noise.examples(self.classes or (), self.columns, self._label_name)
        return found

    def _share(self, sets: Sequence[BatchSource], placement: Placement) -> None:
        """Has the owners share their rows straight to the holders, in place of the stand-ins."""
        for noise, users in by_source(sets).items():
            inputs, is_class = [], []
            for part in [each for each in self._parts if each.split == noise.split]:
                shared = get(placement.put(part.inputs))
                order = column_order(self._wanted, "the model", part.columns, repr(part.owner))
                inputs.append(shared[:, order] if order else shared)
                if self.classes and part.labels is not None:
                    own = [part.classes.index(c) if c in part.classes else -1 for c in self.classes]
                    is_class.append(get(placement.put(part.labels))[:, None] == torch.tensor(own))
            for each in users:
                each.inputs = rows = torch.cat(inputs)[each.rows]
                if self._label is not None:
                    each.inputs, each.targets = rows[:, :-1], rows[:, -1]
                elif is_class and each.one_hot:
                    each.targets = torch.cat(is_class)[each.rows] * placement.put(torch.ones(()))
                elif is_class:
                    numbers = torch.arange(len(self.classes or ()))
                    each.targets = (torch.cat(is_class)[each.rows] * numbers).sum(1)


def is_typed(listing: Any) -> bool:
    """Whether it is to be shared as a table: it has more than numbers and classes, or must be."""
    has_more = listing.has_own_schema or listing.key or (listing.label and not listing.classes)
    return bool(has_more or not listing.pointers)


def is_for_analysis(listings: Iterable[Any], has_noise: bool) -> bool:
    """Whether it is a table for which an owner's `allow` or `privacy` bears on such a run."""
    has_terms = any("fit" in each.allow or (has_noise and each.privacy) for each in listings)
    return has_terms and all(each.schema is not None for each in listings)


def common_label(listings: Iterable[Any]) -> str | None:
    """The label that the owners' configs name."""
    labels = sorted({each.label for each in listings if each.label})
    if labels[1:]:
        raise UsageError(
            f"the owners' configs name the labels {all_of(labels)}. Choose one, with label= "
            "(--label on the command)."
        )
    return labels[0] if labels else None


def shared_tables(cluster: Any, tag: str) -> dict[str, SharedTable]:
    """The owners' training rows, and the test rows of those who have any."""
    tables = {"train": cluster.table(tag)}
    if any(each.has_test for each in cluster.catalogue(tag).values()):
        tables["test"] = cluster.table(tag, split="test")
    return tables


def _find(cluster: Any, tag: str, labelled: bool) -> list[OwnerRows]:
    """All the training rows, and then all the test rows, each by their owners' names."""
    parts, listings = [], sorted(cluster.catalogue(tag).items())
    cluster._require_none_lost(tag)
    for split in ("train", "test"):
        for owner, listing in listings:
            # A search warns of columns in different orders, but here they are matched by name.
            with warnings.catch_warnings(action="ignore", category=DataWarning):
                inputs = cluster[owner].search(tag, "#inputs", f"#{split}")
                labels = cluster[owner].search(tag, "#labels", f"#{split}")
            if len(inputs) > 1:
                raise DataError(f"{owner!r} hosts several sets as {tag!r}: name one of them")
            names = tuple(listing.classes or ()), tuple(listing.columns or ()) or None
            known = labels[0] if labels and labelled else None
            parts += [OwnerRows(str(owner), split, each, known, *names) for each in inputs]
    if not parts:
        raise DataError(
            f"no worker of the cluster hosts data as {tag!r}. Ask the owners for the name or a tag "
            "that their configs give it."
        )
    return parts
