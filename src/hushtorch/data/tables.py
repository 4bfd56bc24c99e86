"""A table as examples, one to a row: its features encoded as inputs, and its labels."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from hushtorch.data.casting import gaps_in
from hushtorch.data.columns import Column, Mask
from hushtorch.data.dates import date_format
from hushtorch.data.encoding import EncodedRows, Encoding, TypedColumn
from hushtorch.data.inference import found_levels, infer_field, is_named_as_an_id, kind_of
from hushtorch.data.parts import LabelColumn, Part
from hushtorch.data.raw_table import RawTable, open_table
from hushtorch.data.schema import Field, Notation, Schema
from hushtorch.data.selection import Selection, select
from hushtorch.data.table_labels import MISSING_LABEL, read_classes
from hushtorch.data.table_options import TableOptions
from hushtorch.errors import DataError, DataWarning
from hushtorch.wording import counted, listed

Matrix = NDArray[np.floating[Any]]
_EXACT_FLOAT32 = 2**24
_with = msgspec.structs.replace


def read_table(
    path: Any, *, label_column: LabelColumn | None = None, trusted: bool = False, **options: Any
) -> Part:
    """Reads a table with the options of `load`, and leaves its labels as text."""
    return read_examples(path, replace(TableOptions.of(**options), trusted=trusted), label_column)


def read_examples(source: Any, options: TableOptions, like: LabelColumn | None = None) -> Part:
    """Given another table's label column, it takes the same one."""
    table = open_table(source, options, is_lenient=options.encoded_as is not None)
    (part,) = parts_of([select(table, options, like)], options)
    return part


def parts_of(selections: Sequence[Selection], options: TableOptions) -> list[Part]:
    """Encodes tables alike. Their features are the same columns, in the same order."""
    encoding = options.encoded_as or _encoding(selections, options.schema)
    read = [_read(each, encoding, options) for each in selections]
    if encoding.is_inferred and options.encoded_as is None:
        encoding = _with(encoding, fills=_means([rows for rows, _ in read]))
        _warn_of_rounding(selections[0], read[0][0])
    parts = []
    for each, (rows, targets) in zip(selections, read, strict=True):
        labels = classes = None
        if each.label is not None and targets is None:
            field = _described(each, options).get(each.label)
            labels, classes = read_classes(each.table, each.label, field, options.trusted)
        inputs, names = EncodedRows(encoding, torch.from_numpy(rows)), _names(each, encoding)
        place, label = each.table.place, each.label_column
        parts.append(
            Part(each.origin, inputs, labels, place, names, label, classes, encoding, targets)
        )
    return parts


def _encoding(selections: Sequence[Selection], schema: Schema | None) -> Encoding:
    first = selections[0]
    label = first.label_column.name if first.label_column else None
    if schema is not None:
        described = first.table.fields_of(schema)
        encoding = Encoding.of(Schema(tuple(described[at] for at in first.features)))
        return _with(encoding, label=label)
    fields = []
    for position, name in enumerate(first.names or [""] * len(first.features)):
        columns = [each.column(position) for each in selections]
        if (kind := kind_of(name, columns)) == "text":
            raise DataError(
                f"{first.origin}, {columns[0].title} looks like ids or free text, such as "
                f"{max(columns[0].distinct[0][:2], key=len)[:40]!r}, as few rows share a value. "
                f"Leave it out with drop=[{name or first.features[position] + 1!r}] (--drop on "
                'the command), or list its "categories" in a schema.'
            )
        fields.append(field := infer_field(name, columns, kind))
        if not field.is_required and all(gaps_in(each, field).all() for each in columns):
            warnings.warn(
                f"{first.origin}, {columns[0].title} has no values. Leave it out with drop= "
                "(--drop on the command). If it holds formulas, open and save the workbook.",
                DataWarning,
                stacklevel=2,
            )
    return Encoding(tuple(fields), (0.0,) * len(fields), is_inferred=True, label=label or None)


def _described(selection: Selection, options: TableOptions) -> dict[int, Field]:
    return {} if options.schema is None else selection.table.fields_of(options.schema)


def _names(selection: Selection, encoding: Encoding) -> tuple[str, ...] | None:
    if encoding.is_plain and encoding.is_inferred:
        return selection.names
    return encoding.names if any(encoding.columns) else None


def _read(
    selection: Selection, encoding: Encoding, options: TableOptions
) -> tuple[Matrix, torch.Tensor | None]:
    """The features as `EncodedRows` holds them, and the labels of a regression."""
    table, described = selection.table, _described(selection, options)
    own = [
        (at, described.get(at) or _as_found(table.columns[at], field, encoding))
        for at, field in zip(selection.features, encoding.fields, strict=True)
    ]
    target = []
    if (label := selection.label) is not None and options.task == "regression":
        target = [(label, _target_field(table, label, described.get(label)))]
    typed = table.typed([*own, *target])
    rows: Matrix = np.zeros((len(table), len(own)), np.float32)
    for position, ((at, field), wanted) in enumerate(zip(own, encoding.fields, strict=True)):
        values = _conformed(table.columns[at], next(typed), field, wanted, encoding)
        if not np.array_equal(values.astype(rows.dtype), values, equal_nan=True):
            rows = rows.astype(np.float64)  # Only if it must, as pixels and counts fit in half.
        rows[:, position] = values
    if not target:
        return rows, None
    column, (values, gaps) = table.columns[target[0][0]], next(typed)
    column.require_none(gaps, MISSING_LABEL)
    return rows, torch.from_numpy(_within_float32(column, values.astype(np.float64)))


def _target_field(table: RawTable, at: int, field: Field | None) -> Field:
    column = table.columns[at]
    if field is not None and field.notation.has_numeric_codes:
        next(table.typed([(at, field)]))  # Checks the values, which are then read as numbers.
        return Field(field.name, notation=field.notation)
    kind = field.kind if field else kind_of("", [replace(column, levels=None)])
    if kind in ("category", "text"):
        raise DataError(
            f"{table.layout.origin}, {column.title} is the label and holds text, and "
            'task="regression" needs numbers. Name another column with label=, or leave out task=.'
        )
    return field or Field("", kind)


def _as_found(column: Column, field: Field, encoding: Encoding) -> Field:
    """The field to read a column with. One that was inferred from other rows does not bind it."""
    if not encoding.is_inferred:
        return field
    field = _with(field, is_required=False)
    if field.kind == "category":
        return _with(field, levels=tuple(dict.fromkeys([*field.levels, *found_levels(column)])))
    if field.kind == "date":
        written = date_format(column, gaps_in(column, field), field.notation.date_format)
        return _with(field, notation=Notation(date_format=written))
    return field


def _conformed(
    column: Column, typed: TypedColumn, own: Field, wanted: Field, encoding: Encoding
) -> NDArray[np.float64]:
    """With the levels numbered as the encoding has them, and NaN in the gaps."""

    def notice(rows: Mask, what: str, handling: str) -> None:
        if not encoding.is_inferred:
            column.require_none(rows, f"CELL is {what} that the model's schema does not allow")
        elif rows.any():
            row = int(rows.argmax())
            warnings.warn(
                f"{column.place(row)}: {column.cell(row)!r} is {what} that the training data did "
                f"not have. In {counted(int(rows.sum()), 'such row')}, {handling}.",
                DataWarning,
                stacklevel=2,
            )

    if own.kind != wanted.kind and not {own.kind, wanted.kind} <= {"number", "integer", "boolean"}:
        raise DataError(
            f"{column.title} has the type {own.kind} in the schema, and had {wanted.kind} in the "
            "training data. Give it the same."
        )
    values, gaps = typed
    if wanted.kind == "category":
        indices = {level: index for index, level in enumerate(wanted.levels)}
        values = np.array([*(indices.get(level, -1) for level in own.levels), -1])[values]
        handling = f"none of {listed(wanted.levels)} is set"
        notice((values < 0) & ~gaps, "a category", handling)
    else:
        handling = "the gap is filled with the training data's mean"
    if wanted.is_required:
        notice(gaps, "a gap", handling)
    return _within_float32(column, np.where(gaps, np.nan, values))


def _within_float32(column: Column, values: NDArray[np.float64]) -> NDArray[np.float64]:
    with np.errstate(over="ignore"):
        is_too_large = np.isinf(values.astype(np.float32))
    column.require_none(is_too_large, "CELL is too large for float32. Correct it, or rescale.")
    return values


def _means(matrices: list[Matrix]) -> tuple[float, ...]:
    """Of each column, over all the matrices. It is 0 for a column with no values."""
    known = [~np.isnan(each) for each in matrices]
    sums = sum(
        each.sum(0, np.float64, where=mask) for each, mask in zip(matrices, known, strict=True)
    )
    return tuple((sums / np.maximum(sum(mask.sum(0) for mask in known), 1)).tolist())


def _warn_of_rounding(selection: Selection, rows: Matrix) -> None:
    for position in np.flatnonzero(np.fmax.reduce(rows) > _EXACT_FLOAT32).tolist():
        distinct = np.unique(rows[~np.isnan(rows[:, position]), position])
        rounded = distinct.astype(np.float32)
        name = selection.table.layout.names[selection.features[position]]
        is_id = is_named_as_an_id(name) or (np.diff(rounded) == 0).any()
        if is_id and (distinct == np.floor(distinct)).all() and (rounded != distinct).any():
            warnings.warn(
                f"{selection.origin}, {selection.column(position).title} has whole numbers that a "
                "float32 input rounds. If they are ids, leave the column out with drop= (--drop "
                "on the command).",
                DataWarning,
                stacklevel=2,
            )
