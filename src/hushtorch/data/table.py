"""A table from a file or a DataFrame, with a type for each column."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hushtorch.data.encoding import TypedColumn
from hushtorch.data.parts import Place, RowNumbers
from hushtorch.data.schema import Field, Kind, Schema, SchemaLike
from hushtorch.errors import DataError
from hushtorch.extras import require_extra


@dataclass(frozen=True, eq=False)
class Table:
    """Typed columns.

    Attributes:
        schema: The given one, checked against every value, or else inferred from the values.
        frame: A DataFrame in the schema's order. A number is float64 with NaN for a gap, an
            integer Int64, a boolean "boolean", a category a Categorical of the levels, a date
            float64 days since 1970-01-01, and text "string".
        place: From a row's index to where a user would look for it.
    """

    schema: Schema
    frame: Any
    place: Place

    def __len__(self) -> int:
        return len(self.frame)

    def typed(self, name: str) -> TypedColumn:
        """A column as arrays, for `Encoding.inputs`."""
        column, kind = self.frame[name], self.schema[name].kind
        gaps = column.isna().to_numpy()
        if kind == "category":
            return TypedColumn(column.cat.codes.to_numpy(), gaps)
        dtype = {"integer": "int64", "boolean": "bool", "text": object}.get(kind, "float64")
        return TypedColumn(column.to_numpy(dtype, na_value=0), gaps)


def read_table(
    source: Any,
    *,
    schema: "SchemaLike | None" = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    decimal: str | None = None,
    drop: Sequence[str] = (),
) -> Table:
    """Reads a CSV, Excel or Parquet file, or a DataFrame. The options are those of `load`."""
    require_extra("tables", "pandas", "pyarrow")
    import pandas as pd

    if isinstance(source, pd.DataFrame):
        raw = source.reset_index(drop=True)
    elif Path(source).suffix == ".parquet":
        raw = pd.read_parquet(source)
    elif Path(source).suffix == ".xlsx":
        raw = pd.read_excel(source, sheet_name=sheet or 0)
    else:
        raw = pd.read_csv(source, encoding=encoding, decimal=decimal or ".")
    raw = raw.drop(columns=list(drop))
    place = RowNumbers("the DataFrame" if isinstance(source, pd.DataFrame) else str(source))
    kinds: dict[str, Kind] = {"f": "number", "i": "integer", "b": "boolean", "M": "date"}
    fields = []
    for name, column in raw.items() if schema is None else ():
        kind = kinds.get(column.dtype.kind, "category")
        levels = tuple(sorted(map(str, column.dropna().unique()))) if kind == "category" else ()
        fields.append(Field(name, kind, levels, not column.isna().any()))
    known = Schema(tuple(fields)) if schema is None else Schema.of(schema).without(*drop)
    types = {"number": "float64", "integer": "Int64", "boolean": "boolean", "text": "string"}
    frame = {}
    for field in known.fields:
        column = raw[field.name]
        if field.kind == "date":
            typed = (pd.to_datetime(column) - pd.Timestamp(0)) / pd.Timedelta(days=1)
        elif field.kind == "category":
            codes = pd.Index(field.levels).get_indexer(column.astype(str))
            typed = pd.Series(pd.Categorical.from_codes(codes, field.levels))
        else:
            typed = column.astype(types[field.kind])
        wrong = typed.isna() & (column.notna() | field.is_required)
        if field.minimum is not None:
            wrong |= (typed < field.minimum).fillna(False)
        if field.maximum is not None:
            wrong |= (typed > field.maximum).fillna(False)
        if wrong.any():
            raise DataError(f"{place(wrong.argmax())}, column {field.name!r}: outside the schema")
        frame[field.name] = typed
    return Table(known, pd.DataFrame(frame), place)
