"""A table from a file or a DataFrame, with a type for each column.

This module loads without pandas. Those that it imports on first use need the `tables` extra.
"""

import sys
from dataclasses import dataclass
from typing import Any

from hushtorch.data.encoding import TypedColumn
from hushtorch.data.parts import Place
from hushtorch.data.schema import Schema, SchemaLike
from hushtorch.data.table_options import Dropped, TableOptions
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
    drop: Dropped = (),
) -> Table:
    """Reads a CSV, Excel or Parquet file, or a DataFrame. The options are those of `load`."""
    options = TableOptions.of(
        schema=schema, encoding=encoding, sheet=sheet, decimal=decimal, drop=drop
    )
    require_pandas()
    from hushtorch.data.frames import typed_frame

    return Table(*typed_frame(source, options))


def column_names(source: Any, **options: Any) -> tuple[str, ...]:
    """Those that `read_table` would give, whatever types their values suggest."""
    require_pandas()
    from hushtorch.data.frames import unique_names
    from hushtorch.data.raw_table import open_table

    return tuple(unique_names(open_table(source, TableOptions.of(**options))))


def require_pandas() -> None:
    require_extra("tables", "pandas", "pyarrow")


def is_frame(source: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(source, pandas.DataFrame)
