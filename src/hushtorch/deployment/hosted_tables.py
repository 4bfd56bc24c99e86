"""An owner's table. Its types come from the owner's schema or config, and never from its values."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from hushtorch.data.encoding import Encoding
from hushtorch.data.examples import Splits
from hushtorch.data.keys import as_key
from hushtorch.data.labels import class_name, numbered
from hushtorch.data.schema import Field, Notation, Schema
from hushtorch.data.table import Table, column_names, read_table
from hushtorch.deployment.config import DataConfig
from hushtorch.errors import DataError
from hushtorch.training.targets import classes_of
from hushtorch.wording import difference, listed

NO_LABEL = -100
"""The class of a row that has none, which torch's losses ignore."""


def read(config: DataConfig, path: Path, schema: Schema) -> Table:
    fields = tuple(as_key(f) if f.name in config.key_names else f for f in schema.fields)
    schema = replace(schema, fields=fields)
    with contextlib.nullcontext() if config.schema else needing_schema(path):
        return read_table(path, schema=schema, **config.reading)


@contextlib.contextmanager
def needing_schema(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(
            f"{error}\nA table with no schema may hold only numbers, with no gaps. For categories, "
            f"dates or gaps, run `hushtorch schema {path.name} > schema.json`, edit that draft, "
            'and add schema = "schema.json" to the config.'
        ) from error


def require_only_numbers(path: Path, splits: Splits) -> None:
    """`data.load` finds categories and gaps in the values, which a listing must not show."""
    encoding = splits.train.encoding if splits.train else None
    with needing_schema(path):
        for field in encoding.fields if encoding else ():
            if field.kind != "number" or not field.is_required:
                found = "has gaps" if field.kind == "number" else f"is a {field.kind}"
                raise DataError(f"{path}: the column {field.name!r} {found}.")


def schema_of(config: DataConfig) -> tuple[Schema, str | None]:
    """The hosted columns of a table that has a schema, a key or a numeric label, and that label."""
    if config.schema:
        whole = Schema.of(config.schema)
        names = whole.names
    elif config.key_names or config.columns or (config.labelled and isinstance(config.label, str)):
        names = column_names(config.path, **config.reading)
    else:  # Only a name shows that the first row is a header, and not a record to be published.
        raise DataError(
            f"with no schema, the config must name a column of {config.path.name}, as in "
            'label = "price". If the file has no header, give it one.'
        )
    label = _label(config, names)
    names = tuple(name for name in names if name not in config.drop)
    roles = [*config.key_names, *filter(None, [label])]
    for name in [*roles, *(config.columns or ())]:
        if name not in names:
            raise DataError(
                f"the config names the column {name!r}, and {config.schema or config.path} hosts "
                f"only {listed(names)}. Correct it."
            )
    if label in config.key_names:
        raise DataError(f"{label!r} is a key, so it cannot be the label. Choose another.")
    chosen = dict.fromkeys([*config.columns, *roles] if config.columns else names)
    if not config.schema:
        return numbers_only([*chosen], label, config.class_names, config.key_names), label
    others = whole.without(*(name for name in whole.names if name not in chosen))
    allows_others = whole.allows_other_columns or bool(config.columns)
    fields = tuple(whole[name] for name in chosen)
    return replace(others, fields=fields, allows_other_columns=allows_others), label


def numbers_only(
    names: Sequence[str], label: str | None, classes: Sequence[str], key: Sequence[str] = ()
) -> Schema:
    """What a table with no schema is taken to be."""

    def field(name: str) -> Field:
        if name == label and classes:
            is_numeric = all(each.removeprefix("-").isdecimal() for each in classes)
            notation = Notation(has_numeric_codes=is_numeric)
            return Field(name, "category", tuple(classes), is_required=True, notation=notation)
        return Field(name, "text" if name in key else "number", is_required=True)

    return Schema(tuple(map(field, names)), allows_other_columns=True)


def classes(config: DataConfig, label: Field) -> tuple[str, ...]:
    """It is empty for regression."""
    own = classes_of(label)
    is_number = label.kind in ("number", "date") and not (config.task or config.classes)
    if config.task == "regression" or is_number:
        if label.kind in ("category", "text"):
            raise DataError(f"the label {label.name!r} is not a number. Remove task = regression.")
        return ()
    if label.kind == "text" or not (own or config.classes):
        raise DataError(
            f'give the label {label.name!r} its "categories" in the schema. If it is a number to '
            'predict, write task = "regression" in the config.'
        )
    how = difference("the config", config.class_names, "the schema", own)
    if own and config.classes and how:
        raise DataError(f"the classes of {label.name!r} differ: {how}. Remove `classes`.")
    return config.class_names or own


def inputs_of(table: Table, encoding: Encoding) -> Tensor | None:
    return encoding.inputs([*map(table.typed, encoding.columns)]) if encoding.fields else None


def labels_of(table: Table, name: str, classes: Sequence[str]) -> Tensor:
    """A gap keeps its row, as NO_LABEL or NaN, or the shape would tell how many there are."""
    (values, gaps), own = table.typed(name), classes_of(table.schema[name])
    if not classes:
        return torch.tensor(values).double().masked_fill(torch.tensor(gaps), torch.nan)
    is_index = table.schema[name].kind in ("category", "boolean")
    written = [
        classes[0] if is_gap else own[value] if is_index else class_name(value)
        for value, is_gap in zip(values.tolist(), gaps, strict=True)
    ]
    return numbered(written, classes, table.place).masked_fill(torch.tensor(gaps), NO_LABEL)


def _label(config: DataConfig, names: Sequence[str]) -> str | None:
    if not config.labelled or isinstance(config.label, str | None):
        return str(config.label) if config.labelled and config.label else None
    if not 1 <= config.label <= len(names):
        raise DataError(f"label must be a name, or a number from 1 to {len(names)}")
    return names[config.label - 1]
