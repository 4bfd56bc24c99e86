"""Drafts a Frictionless Table Schema from a table, for its owner to edit.

A schema is public, so the draft gives away no exact extreme, no id and no free text.
"""

import math
from dataclasses import dataclass, field
from datetime import date, timedelta
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtorch.data.casting import cast, gaps_in
from hushtorch.data.columns import Column
from hushtorch.data.frames import unique_names
from hushtorch.data.inference import exact_kind_of, infer_field, is_named_as_an_id
from hushtorch.data.numeric import DecimalMark
from hushtorch.data.raw_table import open_table
from hushtorch.data.schema import Field, Kind
from hushtorch.data.table_options import TableOptions
from hushtorch.errors import DataError
from hushtorch.wording import listed

_MOST_CATEGORIES = 60
_MOST_CLASSES = 20
_FEW_ROWS = 5


@dataclass
class Draft:
    fields: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the owner should check. These may quote cells, and are not public."""


def draft_schema(source: Any, options: TableOptions) -> Draft:
    """A column that cannot be read is still drafted, as the schema is often the fix."""
    table, draft = open_table(source, options), Draft()
    names = unique_names(table)
    kinds = {at: _kind(name, table.columns[at]) for name, at in names.items()}
    mark = table.decimal_mark([(at, Field("", kind)) for at, kind in kinds.items()])
    label = table.layout.label_column(options.label)
    for name, at in names.items():
        column, kind = table.columns[at], kinds[at]
        entry = {"name": name, "type": "string" if kind in ("category", "text") else kind}
        try:
            entry |= _details(name, column, kind, mark, at == label, draft.notes)
        except DataError as error:
            draft.notes.append(f"{name!r} needs an edit. {error}")
        draft.fields.append(entry)
    return draft


def _kind(name: str, column: Column) -> Kind:
    """Stricter than `load` about what is a category, as its values would be published."""
    kind = exact_kind_of(name, column)
    if kind not in ("category", "integer") or column.levels is not None:
        return kind
    gaps = gaps_in(column, Field(name, kind))
    rows, distinct = int((~gaps).sum()), len(np.unique(column.distinct[1][~gaps]))
    if is_named_as_an_id(name) and distinct > 2:
        return "text"
    if kind == "integer":
        return "text" if distinct == rows and column.matching(r"\d{10}").any() else kind
    is_varied = distinct == rows > 1 or distinct > min(max(rows / 2, 5), _MOST_CATEGORIES)
    is_prose = column.matching(r"@|\S+(\s+\S+){7}").any()
    are_codes = distinct > 5 and (column.matching(r"\d{3}") | gaps).all()
    return "text" if is_varied or is_prose or are_codes else kind


def _details(
    name: str, column: Column, kind: Kind, mark: DecimalMark, is_label: bool, notes: list[str]
) -> dict[str, Any]:
    found = infer_field(name, [column], kind)
    values, gaps = cast(column, found, mark)
    known, details = values[~gaps], dict[str, Any]()
    constraints: dict[str, Any] = {"required": True} if found.is_required else {}
    if kind == "text":
        notes.append(
            f"{name!r} looks like ids or free text, so its values are not listed. It can be a "
            'key. If it is a category, list its "categories".'
        )
    elif kind == "category":
        details["categories"] = list(found.levels)
        counts = np.bincount(known, minlength=len(found.levels))
        if rare := [each for each, n in zip(found.levels, counts, strict=True) if n < _FEW_ROWS]:
            notes.append(
                f"{name!r} has fewer than {_FEW_ROWS} rows of {listed(rare)}. Listing a rare "
                "category may point to a person: merge it with another, or list all that could be."
            )
    elif not len(known):
        notes.append(f"{name!r} has no values, so its type is a guess.")
    elif kind == "date":
        details |= _date_details(found, known)
        constraints |= _years_around(known, details)
    elif kind == "integer" and is_label and len(classes := np.unique(known)) <= _MOST_CLASSES:
        details["categories"] = classes.tolist()
    elif kind != "boolean":
        constraints |= _range_around(known)
    cells, indices = column.distinct if column.is_text else ([], np.zeros(len(gaps), np.int32))
    if marks := {cells[index] for index in np.unique(indices[gaps]) if cells} - {""}:
        details["missingValues"] = ["", *sorted(marks)]
    return details | ({"constraints": constraints} if constraints else {})


def _date_details(found: Field, days: NDArray[np.float64]) -> dict[str, Any]:
    details = {"type": "date" if (days == np.floor(days)).all() else "datetime"}
    written = found.notation.date_format
    return details | ({"format": written} if written else {})


def _years_around(days: NDArray[np.float64], details: dict[str, Any]) -> dict[str, str]:
    """Whole years, in fives."""
    first, last = (date(1970, 1, 1) + timedelta(int(day)) for day in (days.min() - 1, days.max()))
    years = max(first.year // 5 * 5, 1), min(last.year // 5 * 5 + 5, 9999)
    time = "T00:00:00" * (details["type"] == "datetime")
    low, high = (date(year, 1, 1) for year in years)
    high = high if high > last else date.max
    return {"minimum": f"{low}{time}", "maximum": f"{high}{time}"}


def _range_around(values: NDArray[Any]) -> dict[str, float]:
    """Round numbers past both extremes. Only 0, and the 1 of a yes or no, may be reached."""
    low, high = (Decimal(str(each)) for each in (values.min(), values.max()))
    if np.isin(values, (0, 1)).all():
        return {"minimum": 0, "maximum": 1}
    step = Decimal(10) ** (high - low or abs(high)).adjusted()
    if (values == np.floor(values)).all():
        step = max(step, Decimal(5))
    below, above = (math.ceil(low / step) - 1) * step, (math.floor(high / step) + 1) * step
    bounds = {"minimum": max(below, Decimal(0)) if low >= 0 else below, "maximum": above}
    return {key: int(each) if each == int(each) else float(each) for key, each in bounds.items()}
