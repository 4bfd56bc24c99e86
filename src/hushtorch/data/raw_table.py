"""The one reader of tables: from a text file, a workbook, Parquet or a DataFrame to columns."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import tee
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hushtorch.data import table_files
from hushtorch.data.casting import bare, cast
from hushtorch.data.cells import SAMPLE_ROWS, Row, TextRows, sample_of
from hushtorch.data.columns import Column, cell_text
from hushtorch.data.encoding import TypedColumn
from hushtorch.data.footers import rows_of_data
from hushtorch.data.layout import TableLayout
from hushtorch.data.numeric import DecimalMark, decimal_mark
from hushtorch.data.parts import Place, RowNumbers, reading
from hushtorch.data.schema import Field, Schema, tidy
from hushtorch.data.sheets import read_sheet
from hushtorch.data.table_options import TableOptions
from hushtorch.data.transposing import columns_of
from hushtorch.errors import DataError, UsageError
from hushtorch.wording import listed


@dataclass(frozen=True)
class RawTable:
    """A table's rows of data, with no types yet."""

    layout: TableLayout
    """Its `used` columns leave out those that are dropped."""
    columns: list[Column]
    """One for each of the layout's names."""
    decimal: str | None
    points_are_decimal: bool
    ends_a_line: bool = True
    lengths: NDArray[np.int32] | None = None
    """How many cells each row of a text file has."""

    def __len__(self) -> int:
        return len(self.columns[0])

    @property
    def place(self) -> Place:
        return self.columns[0].row_place

    def without(self, *dropped: int) -> Self:
        used = [at for at in self.layout.used if at not in dropped]
        return replace(self, layout=replace(self.layout, used=used))

    def typed(self, fields: Sequence[tuple[int, Field]]) -> Iterator[TypedColumn]:
        """Reads each of these columns as its field says."""
        mark = self.decimal_mark(fields)
        return (cast(self.columns[at], field, mark) for at, field in fields)

    def decimal_mark(self, fields: Sequence[tuple[int, Field]]) -> DecimalMark:
        if self.decimal is not None:
            return DecimalMark(self.decimal)
        numeric = (
            bare(self.columns[at], field.notation)
            for at, field in fields
            if field.kind in ("number", "integer") and not field.notation.decimal
        )
        return decimal_mark(numeric, points_are_decimal=self.points_are_decimal)

    def fields_of(self, schema: Schema) -> dict[int, Field]:
        """The schema's field for each column that it describes."""
        return {at: field for field in schema.fields for at in self.layout.named(field.name)}

    def kept_of(self, schema: Schema, drop: Sequence[str | int]) -> Schema:
        """The schema without the columns that are dropped, whether by name or by number."""
        names = self.layout.names
        dropped = [*drop, *(names[at] for at in set(range(len(names))) - set(self.layout.used))]
        gone = {tidy(name).casefold() for name in dropped if isinstance(name, str)}
        kept = {tidy(names[at]) for at in self.layout.used}
        return schema.without(
            *(name for name in schema.names if name.casefold() in gone and name not in kept)
        )

    def require_unique(self, schema: Schema) -> None:
        fields = {field.name: (at, field) for at, field in self.fields_of(schema).items()}
        for key in schema.unique:
            if not set(key) <= set(fields):
                continue
            typed = list(self.typed([fields[name] for name in key]))
            frame = pd.DataFrame({at: each.values for at, each in enumerate(typed)})
            repeats = frame[~np.any([each.gaps for each in typed], axis=0)].duplicated()
            if repeats.any():
                self.columns[fields[key[0]][0]].refuse(
                    repeats.idxmax(),
                    f"CELL repeats an earlier row's {listed(key)}, which the schema says is "
                    "unique. Correct it, or delete one of the rows.",
                )


def open_table(source: Any, options: TableOptions, *, is_lenient: bool = False) -> RawTable:
    """With `is_lenient`, a column to drop need not be there."""
    if isinstance(source, pd.DataFrame):
        table = _from_frame(source, "the DataFrame", options, keeps_index=False)
    elif isinstance(source, str | PathLike):
        table = _from_file(Path(source).expanduser(), options)
    else:
        raise UsageError(
            f"a table is a file's path or a pandas DataFrame, not a {type(source).__name__}"
        )
    table = _without_footer(table, options)
    _require_whole_rows(table)
    if options.schema is not None and table.layout.header is None:
        table = _named_by(table, options.schema, options.drop)
    table = table.without(*_dropped(table.layout, options, is_lenient))
    if options.schema is not None:
        table.require_unique(options.schema)
    if not table.layout.used:
        raise DataError(f"{table.layout.origin} has no column left to read. Drop fewer.")
    return table


def _from_file(path: Path, options: TableOptions) -> RawTable:
    suffix = table_files.table_suffix(path)
    if suffix in table_files.PARQUET:
        with reading(path, "a Parquet file"):
            # With NumPy's types, a column of integers that has a gap would become floats.
            frame = pd.read_parquet(path, dtype_backend="numpy_nullable")
        return _from_frame(frame, str(path), options, keeps_index=True)
    if suffix in table_files.EXCEL:
        return _from_rows(*read_sheet(path, options.sheet), options, is_sheet=True)
    rows = TextRows(path, options.encoding)
    table = _from_rows(str(path), rows, options, is_sheet=False)
    return replace(table, points_are_decimal=rows.separator in ", ", ends_a_line=rows.ends_a_line)


def _from_frame(frame: Any, origin: str, options: TableOptions, *, keeps_index: bool) -> RawTable:
    """A named index is a column if it was saved in a file, or if an option names it."""
    wanted = {options.label, *options.drop, *(options.columns or ()), *options.known_names}
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if levels := [name for name in levels if keeps_index or name in wanted]:
        frame = frame.reset_index(levels)
    if frame.columns.empty:
        raise DataError(f"{origin} has no columns")
    names = [
        " ".join(map(cell_text, name)) if isinstance(name, tuple) else cell_text(name)
        for name in frame.columns
    ]
    # Only a column with no name is judged by its cells.
    is_named = all(name.strip() and not name.startswith("Unnamed") for name in names)
    head = frame.head(1 if is_named else SAMPLE_ROWS).to_numpy(object).tolist()
    body = [Row(1, [*map(cell_text, cells)], len(names)) for cells in head]
    layout, place = TableLayout.under(origin, Row(0, names, len(names)), body), RowNumbers(origin)
    with reading(origin, "a table of numbers, dates and text"):
        columns = [
            Column.of_series(series, layout.column(at), place)
            for at, (_, series) in enumerate(frame.items())
        ]
    return RawTable(layout, columns, options.decimal, points_are_decimal=True)


def _from_rows(
    origin: str, rows: Iterable[list[str]], options: TableOptions, *, is_sheet: bool
) -> RawTable:
    head, rows = tee(rows)
    layout = TableLayout.of(origin, sample_of(head), options.label, options.known_names)
    del head  # Or `tee` would keep every row for it.
    columns, lengths = columns_of(rows, layout, is_sheet=is_sheet)
    return RawTable(layout, columns, options.decimal, points_are_decimal=False, lengths=lengths)


def _without_footer(table: RawTable, options: TableOptions) -> RawTable:
    fields = options.schema.fields if options.schema else ()
    fields += options.encoded_as.fields if options.encoded_as else ()
    known = {*(options.classes or ()), *(level for field in fields for level in field.levels)}
    kept = slice(rows_of_data(table.columns, known))
    lengths = None if table.lengths is None else table.lengths[kept]
    return replace(table, columns=[each.rows(kept) for each in table.columns], lengths=lengths)


def _require_whole_rows(table: RawTable) -> None:
    """A short row is not taken to end in gaps, as the cell that it lacks may be any."""
    width = len(table.columns)
    if table.lengths is not None and (is_short := table.lengths < width).any():
        length = table.lengths[row := int(is_short.argmax())]
        table.columns[length].refuse(
            row,
            f"the row ends after {length} of {width} columns. Complete it, with a separator for "
            "each empty cell, or delete it.",
        )
    for at in table.layout.empty:
        table.columns[at].require_none(
            ~table.columns[at].among(()),
            "CELL is in a column that is empty above it. Give the column a name, or delete it.",
        )


def _named_by(table: RawTable, schema: Schema, drop: Sequence[str | int]) -> RawTable:
    """A table with no header has the schema's columns, in order."""
    layout = table.layout
    described = layout.used
    if len(described) != len(schema.fields):
        numbered = {layout.find(each, "A column to drop") for each in drop if each not in schema}
        described = [at for at in described if at not in numbered]
    if len(described) != len(schema.fields):
        raise DataError(
            f"{layout.origin} has {len(described)} columns and no header, and the schema has "
            f"{len(schema.fields)} fields. Give the table a header, or the schema's columns."
        )
    names = dict(zip(described, schema.names, strict=True))
    layout = replace(layout, names=[names.get(at, "") for at in range(len(layout.names))])
    return replace(table, layout=layout)


def _dropped(layout: TableLayout, options: TableOptions, is_lenient: bool) -> set[int]:
    schema, dropped = options.schema, set()
    for column in options.drop:
        is_name = isinstance(column, str) and not column.lstrip("-").isdecimal()
        if named := isinstance(column, str) and layout.named(column):
            dropped.update(named)
        elif not (is_name and (is_lenient or column in (schema or ()))):
            dropped.add(layout.find(column, "A column to drop"))
    if schema is None:
        return dropped
    described = {at for name in schema.names for at in layout.named(name)}
    others = [at for at in layout.used if at not in described and at not in dropped]
    if others and not (schema.allows_other_columns or is_lenient or options.columns):
        raise DataError(
            f"{layout.origin}, {layout.column(others[0])} is not in the schema, which has "
            f"{listed(schema.names)}. Add a field for it, or leave it out with drop= (--drop)."
        )
    return dropped.union(others)
