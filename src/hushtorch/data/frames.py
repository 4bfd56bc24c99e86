"""From a table's raw columns to a typed DataFrame and its schema."""

from typing import Any

import pandas as pd

from hushtorch.data.encoding import TypedColumn
from hushtorch.data.inference import exact_kind_of, infer_field
from hushtorch.data.parts import Place
from hushtorch.data.raw_table import RawTable, open_table
from hushtorch.data.schema import Field, Schema, tidy
from hushtorch.data.table_options import TableOptions
from hushtorch.errors import DataError


def typed_frame(source: Any, options: TableOptions) -> tuple[Schema, Any, Place]:
    table = open_table(source, options)
    if options.schema is None:
        fields = [
            (at, infer_field(name, [table.columns[at]], exact_kind_of(name, table.columns[at])))
            for name, at in unique_names(table).items()
        ]
        schema = Schema(tuple(field for _, field in fields))
    else:
        schema = table.kept_of(options.schema, options.drop)
        found = table.layout.matched(schema.names, table.layout.used, "the schema")
        fields = list(zip(found, schema.fields, strict=True))
    columns = zip(schema.fields, table.typed(fields), strict=True)
    frame = pd.DataFrame({field.name: _array(field, each) for field, each in columns}, copy=False)
    return schema, frame, table.place


def unique_names(table: RawTable) -> dict[str, int]:
    """Each column by its name. One that has none is called by its number, as in "column 3"."""
    layout = table.layout
    names: dict[str, int] = {}
    for at in layout.used:
        if (other := names.setdefault(tidy(layout.names[at]) or layout.column(at), at)) != at:
            raise DataError(
                f"{layout.origin}: {layout.column(other)} and {layout.column(at)} have one name. "
                "Rename one, or drop it by its number."
            )
    return names


def _array(field: Field, column: TypedColumn) -> Any:
    values, gaps = column
    match field.kind:
        case "integer":
            return pd.arrays.IntegerArray(values, gaps.copy())
        case "boolean":
            return pd.arrays.BooleanArray(values, gaps.copy())
        case "category":
            return pd.Categorical.from_codes(values, field.levels)
        case "text":
            return pd.Series(values, dtype="string").mask(gaps)
    return values
