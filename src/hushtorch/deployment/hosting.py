"""An owner's data sets, read from its files when a session first needs them."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from hushtorch import data
from hushtorch.data.keys import keys_of
from hushtorch.data.table import Table
from hushtorch.data.tokens import read_tokens
from hushtorch.deployment import hosted_items, hosted_tables
from hushtorch.deployment.config import DataConfig
from hushtorch.errors import UsageError, WorkerError
from hushtorch.policy.datasets import GuardedDataset, Listing, SplitName
from hushtorch.policy.item_sets import ItemSet
from hushtorch.policy.lazy_rows import HostedPair, LazyRows, in_chunks
from hushtorch.policy.lineage import DataSource
from hushtorch.policy.provenance.record import HostedColumns
from hushtorch.runtime.transport.messages import Metadata
from hushtorch.tables.analysis import words_tag
from hushtorch.tables.layout import word_names, words_of
from hushtorch.training.hosted_tokens import TOKENS
from hushtorch.training.targets import encoding_of
from hushtorch.zoo.weights import read_weights

CATALOGUE = "catalogue"
INPUTS, LABELS, WEIGHTS = "#inputs", "#labels", "#weights"
_SPLITS: tuple[SplitName, ...] = ("train", "test")


class HostedData(GuardedDataset):
    def __init__(self, owner: str, name: str, config: DataConfig) -> None:
        super().__init__(owner, name, config.tags, config)
        self.config = config
        self._tables: dict[SplitName, Table] = {}
        self._items: dict[SplitName, ItemSet] = {}

    @property
    def _splits(self) -> tuple[SplitName, ...]:
        """Those of a table, of tokens or of a loader."""
        return _SPLITS if self.config.test else _SPLITS[:1]

    def check(self) -> None:
        """Reads all that a session could. The owner's log gets the text of an error."""
        self.shapes()
        for inputs, _ in self._batches.values():
            for _ in in_chunks(inputs) if isinstance(inputs, LazyRows) else ():
                pass
        for split in self._splits if self.config.is_federated else ():
            if items := self.items(split):
                items.survey  # noqa: B018  # It reads every item.
                with self.hiding_read_errors():
                    items.for_trial([0]).batch(slice(1))
        for words in self.words() if self.config.is_typed else ():
            words.tensors()
        if not self.config.has_items and (key := self.config.key_names):
            table = self.table()
            with self.hiding_read_errors():
                keys_of(table, key)

    def shapes(self) -> list[list[int]]:
        """Those of its tensors, or for a loader the number of items in each split."""
        if self.config.kind == "dataset":
            return [[len(self.items(split) or ())] for split in self._splits]
        if self.config.kind == "samples":
            parts = [part for batch in self._batches.values() for part in batch]
            return [[*part.shape] for part in parts if part is not None]
        return [[*tensor.shape] for tensor, _ in self.tensors()]

    def contents(self) -> str:
        """What it holds, for its owner."""
        if self.config.kind != "dataset":
            return f"tensors of {', '.join(map(str, self.shapes()))}"
        sizes = zip(self.shapes(), self._splits, strict=True)
        text = " and ".join(f"{size:,} items to {split} on" for (size,), split in sizes)
        if (items := self.items("train")) and (layout := items.survey.layout):
            text += f". A model is tried on {', '.join(map(str, layout))}"
        return text

    def words(self) -> list["HostedWords"]:
        return [HostedWords(self, split) for split in self._splits]

    def may_match(self, tags: Sequence[str]) -> bool:
        if self.config.kind == "weights":
            return {*tags} <= {*self.tags, WEIGHTS}
        if self.config.kind == "dataset":  # A search that names it is told why it finds nothing.
            parts = [TOKENS, INPUTS, LABELS, "#train", "#test"]
            return bool(self.tags & {*tags}) and {*tags} <= {*self.tags, *parts}
        parts = [TOKENS] if self.config.kind == "tokens" else [INPUTS, LABELS]
        return {*tags} <= {*self.tags, *parts, *(f"#{split}" for split in _SPLITS)}

    def samples(self, split: SplitName) -> HostedPair | None:
        inputs, labels = self._batches.get(split, (None, None))
        if inputs is None or labels is None:
            return None
        if not self.config.is_typed or isinstance(inputs, LazyRows):
            return inputs, labels
        is_number = labels.is_floating_point()
        has_label = ~labels.isnan() if is_number else labels != hosted_tables.NO_LABEL
        targets = labels.float()[:, None] if is_number else labels
        return inputs[has_label].float(), targets[has_label]

    def items(self, split: SplitName) -> ItemSet | None:
        config = self.config
        if not config.has_items or not (path := config.path if split == "train" else config.test):
            return None
        if split not in self._items:
            arrays = self._content[split] if config.kind == "tokens" else None
            with self.hiding_read_errors(), torch.inference_mode(False):
                if arrays:
                    self._items[split] = hosted_items.of_tokens(self, config, arrays)
                else:
                    self._items[split] = hosted_items.of_loader(self, config, path)
        return self._items[split]

    def _require_arrays(self) -> None:
        if self.config.kind == "dataset":
            raise UsageError(
                f'{self.owner!r} hosts {self.name!r} with kind = "dataset", which only fl.train '
                "takes: its owner's code makes the items one at a time. For pointers, shares or "
                "tables, host a table, an array file, an image folder or tokens."
            )

    def tensors(self) -> list[tuple[Tensor, Metadata]]:
        self._require_arrays()
        if self.config.kind == "weights":
            tags, named = sorted([*self.tags, WEIGHTS]), self._content.tensors.items()
            return [(tensor.detach().clone(), Metadata(tags, name)) for name, tensor in named]
        if self.config.kind == "tokens":
            return [
                (array.clone(), Metadata(sorted([*self.tags, f"#{split}", TOKENS]), name))
                for split, arrays in self._content.items()
                for name, array in arrays.items()
            ]
        about, names = self.config.description, self.listing().names
        own_names = {INPUTS: names.columns, LABELS: names.classes}
        return [
            (_whole(part), Metadata(sorted([*self.tags, f"#{split}", tag]), about, own))
            for split, batch in self._batches.items()
            for (tag, own), part in zip(own_names.items(), batch, strict=True)
            if part is not None
        ]

    def columns_of(self, metadata: Metadata) -> HostedColumns | None:
        if self.config.kind == "weights":
            return None
        own_tags, listing = Counter(metadata.tags) - Counter(self.tags), self.listing()
        split = "test" if "#test" in own_tags else "train"
        if self.config.kind == "tokens":
            return HostedColumns(split, str(metadata.description))
        if LABELS in own_tags:
            return HostedColumns(split, "labels", (listing.label,) if listing.label else ())
        return HostedColumns(split, "inputs", listing.columns or ())

    def table(self, split: SplitName = "train") -> Table:
        self._require_arrays()
        if (schema := self.listing().schema) is None:
            raise WorkerError(f"{self.source} is not a table with a header")
        if split not in self._tables:
            path = self.config.path if split == "train" else self.config.test
            assert path
            with self.hiding_read_errors():
                self._tables[split] = hosted_tables.read(self.config, path, schema)
        return self._tables[split]

    def listing(self) -> Listing:
        return self._listing

    @functools.cached_property
    def _listing(self) -> Listing:
        config = self.config
        terms = self.name, config.policy, config.description
        bare = Listing(*terms, None, None, None, tuple(config.holders), config.dealer)
        bare = replace(
            bare,
            has_test=bool(config.test),
            allow=tuple(config.allow),
            min_rows=config.min_rows,
            privacy=config.privacy,
            pointers=config.pointers,
        )
        if config.kind == "weights":
            return replace(bare, classes=self._content.classes, columns=self._content.columns)
        if config.kind == "tokens":
            # With no shape they would count as weights, to which `min_rows` does not apply.
            return replace(bare, columns=tuple(self._content["train"]), shape=())
        if config.kind == "dataset":
            return replace(bare, classes=config.class_names or None, shape=(), pointers=False)
        if not config.is_typed:
            found = self._content.train or self._content.test
            label = found.label if config.labelled else None
            names = [*(found.columns or ()), *filter(None, [label])]
            schema = found.columns and hosted_tables.numbers_only(names, label, found.classes)
            bare = replace(bare, classes=found.classes, columns=found.columns, shape=found.shape)
            return replace(bare, schema=schema, label=label)
        with self.hiding_read_errors():
            schema, label = hosted_tables.schema_of(config)
            classes = hosted_tables.classes(config, schema[label]) if label else ()
        columns = encoding_of(schema, label, *config.key_names).names
        return replace(
            bare,
            classes=classes,
            columns=columns,
            shape=(len(columns),),
            schema=schema,
            label=label,
            key=config.key_names,
            has_own_schema=bool(config.schema),
        )

    @functools.cached_property
    def _batches(self) -> dict[SplitName, tuple[Tensor | LazyRows | None, Tensor | None]]:
        config = self.config
        if config.kind != "samples":
            return {}
        if config.is_typed:
            return {split: self._encoded(split) for split in self._splits}
        found = {split: getattr(self._content, split) for split in _SPLITS}
        return {split: self._batch(each) for split, each in found.items() if each}

    def _batch(self, examples: data.Examples) -> tuple[Tensor | LazyRows, Tensor | None]:
        """A table is read whole, and images and arrays as they are needed."""
        if not (examples.columns or examples.encoding):
            return hosted_items.lazy_rows(self, examples), examples.labels
        with self.hiding_read_errors(), torch.inference_mode(False):
            return examples.batch(torch.arange(len(examples)))

    def _encoded(self, split: SplitName) -> tuple[Tensor | None, Tensor | None]:
        table, listing = self.table(split), self.listing()
        label, classes = listing.label, listing.classes or ()
        with self.hiding_read_errors(), torch.inference_mode(False):
            inputs = hosted_tables.inputs_of(table, encoding_of(table.schema, label, *listing.key))
            return inputs, hosted_tables.labels_of(table, label, classes) if label else None

    @functools.cached_property
    def _content(self) -> Any:
        config = self.config
        with self.hiding_read_errors(), torch.inference_mode(False):
            if config.kind == "weights":
                return read_weights(config.path)
            if config.kind == "tokens":
                paths = {"train": config.path, "test": config.test}
                return {split: read_tokens(path) for split, path in paths.items() if path}
            splits = data.load(
                config.path,
                test=config.test,
                label=config.label,
                classes=[*map(str, config.classes)] if config.classes else None,
                image_size=config.image_size,
                labelled=config.labelled,
                columns=config.columns,
                **config.reading,
            )
            hosted_tables.require_only_numbers(config.path, splits)
            return splits


def _whole(part: Tensor | LazyRows) -> Tensor:
    """A copy, which a session may write to."""
    return part.clone() if isinstance(part, Tensor) else part[:]


class HostedWords:
    """A hosted table as `cluster.table` shares it: all its columns but the key."""

    def __init__(self, hosted: HostedData, split: SplitName) -> None:
        self.source, self._hosted, self._split = hosted.source, hosted, split
        self._tag = words_tag(hosted.name, split)

    def may_match(self, tags: Sequence[str]) -> bool:
        return [*tags] == [self._tag]

    def tensors(self) -> list[tuple[Tensor, Metadata]]:
        table, key = self._hosted.table(self._split), self._hosted.listing().key
        with self._hosted.hiding_read_errors(), torch.inference_mode(False):
            words = words_of(table, table.schema.without(*key).names)
        return [(words, Metadata([self._tag], None))]

    def columns_of(self, metadata: Metadata) -> HostedColumns:
        schema = self._hosted.table(self._split).schema.without(*self._hosted.listing().key)
        names = tuple(name for name, _ in word_names(schema.fields))
        return HostedColumns(self._split, "table", names)


class HostedTensors:
    """Tensors that a program gave its worker, with their own tags."""

    def __init__(self, source: DataSource, tensors: Sequence[Tensor]) -> None:
        self.source, self._tensors = source, tensors

    def may_match(self, tags: Sequence[str]) -> bool:
        return True

    def tensors(self) -> list[tuple[Tensor, Metadata]]:
        return [(tensor.detach().clone(), Metadata.of(tensor)) for tensor in self._tensors]

    def columns_of(self, metadata: Metadata) -> HostedColumns:
        """Each tensor is taken to have a sample at each place of its first axis."""
        return HostedColumns(" ".join(metadata.tags), "values")
