"""Reads clients' tables with the reader of `data.load`, and gives all of them one encoding."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from hushtorch.data.inference import kind_of
from hushtorch.data.layout import NoRowsError
from hushtorch.data.matching import column_order
from hushtorch.data.numeric import require_all_digits
from hushtorch.data.parts import Part
from hushtorch.data.raw_table import RawTable, open_table
from hushtorch.data.schema import Field, Schema, tidy
from hushtorch.data.selection import Selection, select
from hushtorch.data.table_files import stem
from hushtorch.data.table_options import TableOptions
from hushtorch.data.tables import parts_of
from hushtorch.errors import DataError, DataWarning
from hushtorch.federated.clients.table_folders import doubt, is_csv
from hushtorch.wording import listed


def read_files(files: list[Path], options: TableOptions) -> dict[Path, Part]:
    """A fault in one of the surest kind of file is an error. Another is skipped with a warning."""
    surest = min(map(doubt, files))
    tables: dict[Path, RawTable] = {}
    for file in files:
        try:
            tables[file] = open_table(file, options)
        except NoRowsError:
            warnings.warn(f"{file}: skipped, as it has no samples", DataWarning, stacklevel=3)
        except DataError as error:
            _skip(file, error, surest)
    if options.label is None:
        sure = [table for file, table in tables.items() if doubt(file) == surest]
        options = replace(options, label=_agreed_label(sure))
    chosen: dict[Path, Selection] = {}
    clients: dict[Path, Path] = {}
    for file, table in tables.items():
        try:
            if (client := file.with_name(stem(file))) in clients:
                raise DataError(f"{file} and {clients[client]} name the same client")
            first = next(iter(chosen.values()), None)
            selection = _like(first, table, options, needs_header=not is_csv(file))
            if doubt(file) > surest:
                _try_beside(first, selection, options)
            chosen[file], clients[client] = selection, file
        except DataError as error:
            _skip(file, error, surest)
    parts = parts_of([*chosen.values()], options) if chosen else []
    return dict(zip(chosen, parts, strict=True))


def read_keyed(source: Any, column: str | int, options: TableOptions) -> tuple[Part, list[str]]:
    """The table without one column, and that column's text in each row."""
    if options.schema is not None:  # It need not describe the clients' column.
        options = replace(options, schema=_with_key(options.schema, column))
    table = open_table(source, options)
    layout = table.layout
    if not any(layout.names):
        raise DataError(
            f"{layout.origin} needs a header, to tell the clients' column from the features"
        )
    try:
        key = table.columns[at := layout.find(column, "")]
    except DataError:
        raise DataError(
            f"{layout.origin} needs one column {column!r}, and its columns are "
            f"{listed(layout.names)}"
        ) from None
    key.require_none(key.among(()), "the cell is empty, so the row belongs to no client")
    require_all_digits(key, ~key.among(()))
    is_label = layout.label_column(options.label) == at
    (part,) = parts_of([select(table if is_label else table.without(at), options)], options)
    cells, indices = key.distinct
    return part, [cells[index] for index in indices.tolist()]


def _with_key(schema: Schema, column: str | int) -> Schema:
    if not isinstance(column, str) or column.isdecimal():
        return schema
    if tidy(column).casefold() in map(str.casefold, schema.names):
        return schema
    return msgspec.structs.replace(schema, fields=(*schema.fields, Field(tidy(column), "text")))


def _skip(file: Path, error: DataError, surest: int) -> None:
    if doubt(file) == surest:
        raise error
    warnings.warn(f"{file} is not read as a client: {error}", DataWarning, stacklevel=4)


def _try_beside(first: Selection | None, selection: Selection, options: TableOptions) -> None:
    """Raises what reading it with the others would."""
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        parts_of([first, selection] if first else [selection], options)


def _like(
    first: Selection | None, table: RawTable, options: TableOptions, *, needs_header: bool
) -> Selection:
    """The table's features, in the order of the first file's."""
    if first is None:
        return select(table, options)
    own = select(table, options, first.label_column)
    wanted_by, owner = first.origin, own.origin
    if needs_header and first.names and not own.names:
        raise DataError(f"{owner} has no header, and {wanted_by} has one. Give it the same.")
    order = column_order(
        first.names, wanted_by, own.names, owner, f"Give {owner} the same as {wanted_by}."
    )
    if len(own.features) != len(first.features):
        raise DataError(
            f"{owner} has {len(own.features)} features, and {wanted_by} has "
            f"{len(first.features)}. Give every file the same columns."
        )
    return own if order is None else replace(own, features=[own.features[at] for at in order])


def _agreed_label(tables: list[RawTable]) -> str | None:
    """The label's name, if the files end in different columns and so the default cannot apply."""
    candidates: dict[str, RawTable] = {}
    for table in tables:
        layout = table.layout
        if not any(layout.names) or layout.label_column(None) is not None:
            return None
        candidates.setdefault(layout.names[layout.used[-1]].casefold(), table)
    if len(candidates) < 2:
        return None
    # Where a table has only one column of words, that is the label.
    layout, columns = tables[0].layout, tables[0].columns
    worded = [layout.names[at] for at in layout.used if kind_of("", [columns[at]]) != "number"]
    if len(worded) == 1 and worded[0].casefold() in candidates:
        return worded[0]
    (first, one), (second, other), *_ = candidates.items()
    raise DataError(
        f"{one.layout.origin} ends in the column {first!r} and {other.layout.origin} in "
        f"{second!r}, so either may be the label. Name it with label= (--label on the command)."
    )
