"""Judges a column's type from its values, where there is no schema.

A column that is mostly numbers or dates is given that type, so that a typo in it is an error.
"""

import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hushtorch.data.casting import gaps_in
from hushtorch.data.columns import Column
from hushtorch.data.dates import date_format
from hushtorch.data.decimals import is_number
from hushtorch.data.footers import TOTAL
from hushtorch.data.gaps import GAPS, NUMBER_GAPS
from hushtorch.data.headers import looks_like_a_date
from hushtorch.data.numeric import CURRENCIES
from hushtorch.data.schema import Field, Kind, Notation, tidy
from hushtorch.errors import DataWarning

MOST_LEVELS = 1000
_SAMPLE_CELLS = 200
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key|name|e-?mail))$|[a-z](Id|ID)$")
_MONEY = re.compile(rf"[-(]?[A-Z]{{0,2}}[{CURRENCIES}]\s?-?[\d.,]+\)?|-?[\d.,\s]+[{CURRENCIES}]")
_QUANTITY = re.compile(r"-?\d+([.,]\d+)?\s?[^\W\d]{1,6}(/\w+)?")


def kind_of(name: str, columns: Sequence[Column]) -> Kind:
    """Number, date, category or text. The columns are one column of one or more files."""
    if any(column.levels is not None for column in columns):
        return "category"
    if not any(column.is_text for column in columns):
        return "number"
    cells = _sample(columns)
    is_numeric = not cells or _is_mostly(cells, _is_numeric) or _are_quantities(cells)
    # Strings that repeat are codes, such as "250.1" and "250.10", if the source has types.
    if is_numeric and not (cells and all(column.is_string for column in columns)):
        return "number"
    if not is_numeric and _is_mostly(cells, looks_like_a_date):
        return "date"
    text = pa.concat_arrays([column.text.filter(~column.among(GAPS)) for column in columns])
    rows, distinct = len(text), pc.count_distinct(text).as_py()
    is_prose = sum(len(cell.split()) for cell in cells) > 4 * len(cells)
    is_unique = distinct == rows >= (3 if is_prose or is_named_as_an_id(name) else 10)
    if is_unique or distinct > min(max(rows / 2, 20), MOST_LEVELS):
        return "number" if is_numeric else "text"
    return "category"


def infer_field(name: str, columns: Sequence[Column], kind: Kind) -> Field:
    """Finds the levels, the format of dates, and whether there are gaps."""
    levels, notation = _levels(columns) if kind == "category" else (), Notation()
    gaps = [gaps_in(column, Field(name, kind, levels)) for column in columns]
    if kind == "date":
        formats = set(map(date_format, columns, gaps)) - {None}
        notation = Notation(date_format=formats.pop() if len(formats) == 1 else None)
    return Field(name, kind, levels, not any(map(np.any, gaps)), notation=notation)


def exact_kind_of(name: str, column: Column) -> Kind:
    """Also tells booleans and integers from other numbers. An id such as 00123 is not a number."""
    kind = kind_of(name, [column])
    if kind != "number" or (gaps := column.among(NUMBER_GAPS)).all():
        return kind
    if not column.is_text:
        is_integer = pa.types.is_integer(column.values.type)
        fits = not is_integer or pc.max(column.values).as_py() < 2**63
        return ("integer" if is_integer else "number") if fits else "text"
    if (column.matching("(?i)^(true|false)$") | gaps).all():
        return "boolean"
    if not (column.matching(r"^[+-]?\d+$") | gaps).all():
        return "number"
    long = column.text.filter(column.matching(r"\d{19}")).to_pylist()
    is_too_long = any(len(cell) > 20 or abs(int(cell)) >= 2**63 for cell in long)
    return "text" if is_too_long or column.matching(r"^0\d\d").any() else "integer"


def is_named_as_an_id(name: str) -> bool:
    return _ID_NAME.search(name) is not None


def found_levels(column: Column) -> list[str]:
    """In order of appearance, unless the column declares them."""
    if column.levels is not None:
        return list(dict.fromkeys(map(tidy, column.levels)))
    gaps = [""] if column.is_string else GAPS
    return list(dict.fromkeys(tidy(cell) for cell in column.distinct[0] if cell not in gaps))


def _levels(columns: Sequence[Column]) -> tuple[str, ...]:
    """Refuses what is probably one category in two spellings."""
    spellings: dict[str, str] = {}
    for column in columns:
        for level in found_levels(column):
            is_spared = len(level) <= 2 or column.levels is not None  # Such as genotypes AA and Aa.
            loosely = level if is_spared else unicodedata.normalize("NFKC", level).casefold()
            if (other := spellings.setdefault(loosely, level)) != level:
                cells, indices = column.distinct
                column.require_none(
                    indices == [*map(tidy, cells)].index(level),
                    f"CELL is also written {other!r}. Correct it, or list both among a schema's "
                    '"categories" if they differ.',
                )
    is_declared = all(column.levels is not None for column in columns)
    if total := next((each for each in spellings.values() if TOTAL.fullmatch(each)), None):
        notice = f"{columns[0].title} has the category {total!r}. If those are sums, delete them."
        warnings.warn(notice, DataWarning, stacklevel=2)
    return tuple(spellings.values() if is_declared else sorted(spellings.values()))


def _sample(columns: Sequence[Column]) -> Counter[str]:
    """How often each text occurs among evenly spaced cells that are not gaps."""
    cells: Counter[str] = Counter()
    for column in columns:
        rows = np.flatnonzero(~column.among(NUMBER_GAPS))
        rows = rows[:: len(rows) * len(columns) // _SAMPLE_CELLS + 1]
        cells.update(map(str, column.values.take(rows).to_pylist()))
    return cells


def _is_mostly(cells: Counter[str], test: Callable[[str], bool]) -> bool:
    """Whether half of the rows pass, or half of the different texts."""
    counts = [count for cell, count in cells.items() if test(cell)]
    return 2 * len(counts) >= len(cells) or 2 * sum(counts) >= cells.total()


def _is_numeric(cell: str) -> bool:
    return cell.replace(".", "", 1).isdecimal() or is_number(cell) or bool(_MONEY.fullmatch(cell))


def _are_quantities(cells: Counter[str]) -> bool:
    """Such as 71 kg. A few, such as the doses of a trial, may be categories."""
    return len(cells) > 10 and sum(bool(_QUANTITY.fullmatch(cell)) for cell in cells) > 0.9 * len(
        cells
    )
