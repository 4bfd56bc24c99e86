"""Reads a column of numbers. A file has one decimal mark, which its numbers usually settle."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hushtorch.data.columns import EXACT_FLOATS, Column, Mask
from hushtorch.data.decimals import is_number, parse, plainly
from hushtorch.errors import DataError

CURRENCIES = "$€£¥₹₩₽₪₺¢%‰"
_AMBIGUOUS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"


class DecimalMark(NamedTuple):
    mark: str
    reason: str = "as was asked"


def decimal_mark(columns: Iterable[Column], *, points_are_decimal: bool) -> DecimalMark:
    """The first number that can be read in only one way settles it.

    Where commas or spaces separate the cells, nobody writes 1.234 for a thousand, and
    `points_are_decimal`.
    """
    doubt = None
    for column in columns:
        if not column.is_text:
            continue
        marked = column.matching("[.,]")
        if column.stored is not None:
            marked &= ~column.stored
        if not marked.any():
            continue
        ambiguous = marked & column.matching(_AMBIGUOUS)
        for row in np.flatnonzero(marked & ~ambiguous):
            cell = column.text[row].as_py()
            point, comma = parse(cell, "."), parse(cell, ",")
            if (point is None) != (comma is None):
                return DecimalMark("," if point is None else ".", f"as in {cell!r}")
            ambiguous[row] = point != comma
        if points_are_decimal:
            ambiguous &= column.matching(",")
        if doubt is None and ambiguous.any():
            doubt = column, int(ambiguous.argmax())
    if doubt is not None:
        cell = doubt[0].cell(doubt[1])
        raise DataError(
            f"{doubt[0].place(doubt[1])}: {cell!r} may be {parse(cell, '.'):g} or "
            f'{parse(cell, ","):g}, and no other number settles it. Set decimal to "." or ",".'
        )
    return DecimalMark(".", "as elsewhere in the file")


def read_numbers(column: Column, gaps: Mask, decimal: DecimalMark) -> NDArray[np.float64]:
    """As float64, with NaN in the gaps."""
    if column.is_text:
        values = _parsed(column, gaps, decimal.mark)
    else:
        values = column.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if (wrong := ~np.isfinite(values) & ~gaps).any():
        row = int(wrong.argmax())
        column.refuse(row, _why_not_a_number(column.cell(row), decimal))
    return np.where(gaps, np.nan, values)


def read_integers(column: Column, gaps: Mask, decimal: DecimalMark) -> NDArray[np.int64]:
    """Exactly, with 0 in the gaps."""
    floats = np.nan_to_num(read_numbers(column, gaps, decimal))
    column.require_none(
        floats != np.floor(floats),
        'CELL is not a whole number. Correct it, or make the schema\'s type "number".',
    )
    is_large = abs(floats) >= EXACT_FLOATS
    values = np.where(is_large, 0, floats).astype(np.int64)
    if is_large.any():
        require_all_digits(column, is_large)
        rows = np.flatnonzero(is_large)
        for row, cell in zip(rows.tolist(), column.text.take(rows).to_pylist(), strict=True):
            whole = int(cell) if cell.isdecimal() else Decimal(plainly(cell, decimal.mark) or cell)
            if whole != int(whole) or not -(2**63) <= whole < 2**63:
                column.refuse(row, 'CELL does not fit 64 bits. Make the schema\'s type "string".')
            values[row] = int(whole)
    return values


def require_all_digits(column: Column, rows: Mask) -> None:
    """A long id that has passed through a float is no longer that id."""
    column.require_none(
        rows & column.matching(r"^-?\d[.,]\d+[eE]\+\d\d$|^-?\d+[eE]\+\d\d$"),
        "CELL has lost its last digits, as it was kept as a float. Export the column as text.",
    )


def _parsed(column: Column, gaps: Mask, mark: str) -> NDArray[np.float64]:
    """NaN where a cell is not a number. Arrow reads the plain ones, which are nearly all."""
    text = column.text
    if mark == ",":  # The marks change places, and Arrow then refuses what has a point.
        swapped = pc.replace_substring(pc.replace_substring(text, ".", "'"), ",", ".")
        text = swapped if column.stored is None else pc.if_else(column.stored, text, swapped)
    try:
        return _floats(pc.if_else(gaps, None, text) if gaps.any() else text)
    except pa.ArrowInvalid:
        is_plain = pc.match_substring_regex(text, r"^-?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$")
    values = _floats(pc.if_else(is_plain, text, None))
    rows = np.flatnonzero(np.isnan(values) & ~gaps)
    rest = column.text.take(rows).dictionary_encode()
    parsed = np.array([parse(cell, mark) for cell in rest.dictionary.to_pylist()], np.float64)
    values[rows] = parsed[rest.indices.to_numpy()]
    return values


def _floats(text: pa.Array) -> NDArray[np.float64]:
    values: NDArray[np.float64] = text.cast(pa.float64()).to_numpy(False, writable=True)
    return values


def _why_not_a_number(cell: str, decimal: DecimalMark) -> str:
    if re.fullmatch(r"[+-]?inf(inity)?", cell, re.IGNORECASE) or parse(cell, decimal.mark):
        return "the value is infinite, or too large. Put a number there, or leave the cell empty."
    if is_number(cell):
        return (
            f"CELL is not a number if the decimal mark is {decimal.mark!r}, {decimal.reason}. "
            "Use one mark throughout."
        )
    if re.fullmatch(rf"[{CURRENCIES}-]+ ?[\d.,]+|-?[\d., ]*\d\s*(\w*[^\W\d]|[{CURRENCIES}])", cell):
        fix = (
            'Write it with no unit. A schema can strip units with "bareNumber": false, or give the '
            'column "categories".'
        )
    else:
        fix = (
            'Correct it, or leave the cell empty. A schema can list it in "missingValues", or '
            'give the column "categories".'
        )
    return f"CELL is not a number. {fix} To leave the column out, use drop= (--drop)."
