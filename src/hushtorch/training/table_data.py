"""A shared table as a model's inputs and labels."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from hushtorch.data import Examples, load
from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Field, Schema
from hushtorch.errors import DataError, DataWarning, UsageError
from hushtorch.tables.table import SharedTable
from hushtorch.training.checkpoint import peek
from hushtorch.training.checks import DataChecks
from hushtorch.training.placement import Placement
from hushtorch.training.samples import BatchSource
from hushtorch.training.scaling import columns_or_zeros, gaps_of
from hushtorch.training.stand_ins import Noise, by_source
from hushtorch.training.targets import classes_of, encoding_of
from hushtorch.wording import listed, some_of


class TableDataset:
    """Has the methods by which `fit` and the command use a `HostedDataset`.

    `tables` has a "train" split, a "test" split or both. A trained model gives its `encoding`.
    With a label and no classes, the task is regression.
    """

    def __init__(
        self,
        tables: Mapping[str, SharedTable],
        label: str | None,
        encoding: Encoding | None = None,
        source: str = "the table",
    ) -> None:
        self._tables, self._source, self.label = tables, source, label
        first = next(iter(tables.values()))
        self.field = None if label is None else first.schema[label]
        self.encoding = encoding or replace(encoding_of(first.schema, label), label=label)
        if not self.encoding.fields:
            raise UsageError(f"the table has no column but its label, {label!r}")
        if label in self.encoding.columns:
            raise UsageError(f"{label!r} is one of the model's inputs, so it cannot be its label")
        self.columns, self.shape = self.encoding.names, (len(self.encoding.names),)
        self.classes: tuple[str, ...] = ()
        self.checks = DataChecks()
        self.checkpoint: str | None = None
        """One that is to be resumed."""
        self.rows_to_save: dict[str, Sequence[Tensor | None]] = {}
        """A join has a new order each time, so a run that joined again would test on rows that it
        had trained on. These go into its checkpoint, and come back from there."""
        self.marks_unknown_labels = False
        """Whether a label that is none of the classes becomes -1."""
        self.reorder: Callable[[Sequence[Tensor | None]], Sequence[Tensor | None]] = tuple
        """Is applied to the inputs, gaps, targets and mask, before any rows are held out."""
        for table in tables.values():
            _require_columns(self.encoding, table.schema)

    @property
    def possible_classes(self) -> tuple[str, ...]:
        """The label's values, if the script knows them to be few and they could be classes."""
        assert self.field
        known = next(iter(self._tables.values()))._rows.values or {}
        return classes_of(self.field, known.get(self.field.name, ()))

    def _use_classes(self, classes: Sequence[str]) -> None:
        assert self.label
        for field in [table.schema[self.label] for table in self._tables.values()]:
            if field.kind in ("category", "boolean"):
                require_outputs(f"the label {field.name!r}", classes_of(field), classes)
            elif field.kind == "date" or None in map(_number, classes):
                raise DataError(
                    f"the label {field.name!r} is a {field.kind}, so its classes cannot be "
                    f"{listed(classes)}. Name them as numbers, or make it a category."
                )
        self.classes = tuple(classes)

    def _require_trainable(self) -> None:
        if self.label is None:
            raise UsageError(
                "name the column to predict with label= (--label on the command): one of "
                f"{listed(self.encoding.columns)}"
            )

    def _placement(self) -> Placement:
        table = next(iter(self._tables.values()))
        return Placement.of(table[table.columns[0]])

    def _stand_ins(self) -> dict[str, Examples]:
        noises = (Noise(s, self.shape, [(self._source, len(t))]) for s, t in self._tables.items())
        return {
            noise.split: noise.examples(self.classes, self.columns, self.label) for noise in noises
        }

    def _share(self, sets: Sequence[BatchSource], placement: Placement) -> None:
        """Puts the rows in place of the stand-ins."""
        for noise, users in by_source(sets).items():
            table, names = self._tables[noise.split], self.encoding.columns
            own = Encoding.of(Schema(tuple(table.schema[name] for name in names)))
            inputs, gaps = _matched(table.tensor(*names), own, self.encoding)
            mask = table.has(*filter(None, [self.label]))
            targets = self._targets(table, mask) if self.label else None
            whole = self.reorder([inputs, gaps, targets, mask])
            if table._rows.is_shuffled:
                saved = peek(self.checkpoint, placement) if self.checkpoint else {}
                earlier = saved.get("rows", {}).get(noise.split, ())
                # Rows of other shapes are those of another run, which is refused later.
                whole = earlier if _shapes(earlier) == _shapes(whole) else whole
                self.rows_to_save[noise.split] = whole
            for each in users:
                parts = (None if t is None else t[each.rows] for t in whole)
                each.inputs, each.gaps, each.targets, each.mask = parts
                if each.one_hot and each.targets is not None:
                    is_class = each.targets[:, None] == torch.arange(each.one_hot)
                    each.targets = is_class.to(each.dtype)
                if each.mask is not None and self.label:
                    self.checks.add(each.mask.any(), _NO_ROWS)

    def _targets(self, table: SharedTable, mask: Tensor | None) -> Tensor:
        assert self.label
        field, values = table.schema[self.label], table.tensor(self.label)
        if not self.classes:
            return values[:, :1].double()
        is_class = _is_class(field, values, self.classes)
        if self.marks_unknown_labels:
            return (is_class * torch.arange(1, len(self.classes) + 1)).sum(1) - 1
        if field.kind not in ("category", "boolean"):
            is_known = is_class.any(1) if mask is None else is_class.any(1) | ~mask
            self.checks.add(
                is_known.all(),
                f"some values of the label {field.name!r} are none of the classes, "
                f'{listed(self.classes)}. To predict a number, pass task="regression" (--task '
                "regression on the command). Or else give the model an output for each class, and "
                "on the command name them all with --classes.",
            )
        return (is_class * torch.arange(len(self.classes))).sum(1)


_NO_ROWS = (
    "the training set or the test set has no row that is kept and has a label. Widen the "
    "condition of `where`, or choose another label or a larger test set."
)


def require_outputs(subject: str, own: Sequence[str], classes: Sequence[str]) -> None:
    if unknown := sorted({*own} - {*classes}):
        raise DataError(
            f"{subject} has the classes {some_of(unknown)}, which the model has no output for. "
            "Name each output, in order, with classes= (--classes on the command)."
        )


def read_like(source: Any, encoding: Encoding) -> BatchSource:
    """A file's or a DataFrame's rows. Any column may have gaps, and any number a fraction."""
    fields = tuple(
        replace(each, is_required=False, kind="number" if each.kind == "integer" else each.kind)
        for each in encoding.fields
    )
    own = replace(encoding, fields=fields)
    examples = load(source, encoded_as=own, labelled=False).train
    assert examples
    rows, _ = examples.batch(torch.arange(len(examples)), torch.float64)
    inputs, gaps = _matched(rows, own, encoding)
    return dataclasses.replace(BatchSource.of_tensors(inputs, None), gaps=gaps)


def _shapes(tensors: Sequence[Tensor | None]) -> list[torch.Size | None]:
    return [None if each is None else each.shape for each in tensors]


def _matched(rows: Tensor, own: Encoding, wanted: Encoding) -> tuple[Tensor, Tensor | None]:
    """The wanted inputs and their gaps, from rows that may have other categories and flags."""
    places = {name: at for at, name in enumerate(own.names)}
    return columns_or_zeros(rows, [*map(places.get, wanted.names)]), gaps_of(rows, own, wanted)


def _require_columns(encoding: Encoding, schema: Schema) -> None:
    if missing := [name for name in encoding.columns if name not in schema]:
        raise DataError(
            f"the model takes the columns {listed(missing)}, which this table lacks. It has "
            f"{listed(schema.names)}."
        )
    for wanted in encoding.fields:
        own = schema[wanted.name]
        if (kinds := {own.kind, wanted.kind}) & {"category", "date", "text"} and len(kinds) > 1:
            raise DataError(
                f"{own.name!r} has the type {own.kind} here, and had the type {wanted.kind} in "
                "training. Give this table the training table's schema."
            )
        if new := [level for level in own.levels if level not in wanted.levels]:
            problem = f"the model was trained without the categories {listed(new)} of {own.name!r}"
            warnings.warn(f"{problem}, so they count as none of its own", DataWarning, stacklevel=4)


def _is_class(label: Field, values: Tensor, classes: Sequence[str]) -> Tensor:
    """[rows, classes], from the label's own encoding."""
    if label.kind == "category":
        places = {name: at for at, name in enumerate(label.levels)}
        return columns_or_zeros(values, [*map(places.get, classes)]) > 0.5
    own = classes_of(label) if label.kind == "boolean" else ()
    numbers = [(own.index(c) if c in own else -1) if own else _number(c) for c in classes]
    return values[:, :1].double() == torch.tensor(numbers, dtype=torch.float64)


def _number(name: str) -> float | None:
    try:
        return float(name)
    except ValueError:
        return None
