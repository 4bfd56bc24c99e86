"""Finds the totals and notes under a table, so that they do not become rows of data."""

import re
import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow.compute as pc

from hushtorch.data.columns import Column, RowPlaces
from hushtorch.data.decimals import is_number, parse
from hushtorch.data.gaps import NUMBER_GAPS
from hushtorch.data.headers import looks_like_a_date
from hushtorch.data.numeric import DecimalMark, read_numbers
from hushtorch.data.parts import Place
from hushtorch.errors import DataError, DataWarning

TOTAL = re.compile(r"((grand |sub-?)?totals?|summe|gesamt|totale):?", re.IGNORECASE)
SUMMARY = re.compile(rf"{TOTAL.pattern}|(sum|mean|average):?", re.IGNORECASE)
_MOST_ROWS = 10


def rows_of_data(columns: Sequence[Column], known: Collection[str]) -> int:
    """How many rows are above the footer. `known` are categories and classes, which are data.

    A note, or a total that adds up, is left out with a warning. Any other total is an error.
    """
    end = count = len(columns[0])
    while end > max(count - _MOST_ROWS, 1) and _is_note(columns, end - 1, known):
        end -= 1
    last = end
    while end > max(last - _MOST_ROWS, 1) and _summary_word(columns, end - 1, known):
        end -= 1
    for row in range(end, last):
        if not _summarises(columns, row, end):
            raise DataError(
                f"{columns[0].row_place(row)}: {_summary_word(columns, row, known)!r} looks like a "
                "sum of the rows above, but does not add up. Delete the row, or list the word "
                "among the classes or a schema's categories if it is one."
            )
    if end == last > 3 and _is_bare_total(columns, end - 1):
        raise DataError(
            f"{columns[0].row_place(end - 1)} has gaps, and its numbers are the sums of the rows "
            "above. Delete it, or start it with Total. If it is data, move it up."
        )
    if end < count:
        rows = "this row is" if count - end == 1 else "the rows from here on are"
        notice = f"{columns[0].row_place(end)}: {rows} left out, as totals or notes"
        warnings.warn(notice, DataWarning, stacklevel=2)
    return end


def _filled(columns: Sequence[Column], row: int) -> list[tuple[Column, str]]:
    return [(column, cell) for column in columns if (cell := column.cell(row))]


def _is_note(columns: Sequence[Column], row: int, known: Collection[str]) -> bool:
    """Words in the first cell alone, such as "Source: the ward's register"."""
    filled = _filled(columns, row)
    if len(filled) != 1 or len(columns) < 2 or not filled[0][0].is_text:
        return False
    column, cell = filled[0]
    is_first = column is next(each for each in columns if each.cell(0) or each is column)
    is_value = is_number(cell) or looks_like_a_date(cell) or cell in known
    # Two words may be a person's name.
    is_prose = len(cell.split()) > 2 or ": " in cell or cell[0] in "#*("
    is_note = is_prose or _is_under_a_blank(column.row_place, row)
    return is_first and is_note and not is_value and _is_alone(column, cell)


def _is_under_a_blank(place: Place, row: int) -> bool:
    return isinstance(place, RowPlaces) and place.numbers[row] - place.numbers[row - 1] > 1


def _summary_word(columns: Sequence[Column], row: int, known: Collection[str]) -> str | None:
    """The word that starts the row, if it is one like Total and no other row has it."""
    for column, cell in _filled(columns, row)[:1]:
        # "Total (all wards)" is one if it adds up. "Total hip replacement" is a category.
        is_summary = SUMMARY.fullmatch(cell) or (
            TOTAL.fullmatch(cell.split()[0])
            and row > 1
            and any(is_number(other) for _, other in _filled(columns, row))
            and _summarises(columns, row, row, or_mean=False)
        )
        if is_summary and cell not in known and _is_alone(column, cell):
            return cell
    return None


def _is_alone(column: Column, cell: str) -> bool:
    return bool(pc.sum(pc.equal(column.text, cell)).as_py() == 1)


def _is_bare_total(columns: Sequence[Column], row: int) -> bool:
    cells = [cell for _, cell in _filled(columns, row)]
    if not all(map(is_number, cells)) or len(cells) == len(_filled(columns, row - 1)):
        return False
    # In a column of small counts, a last value may equal the sum by chance.
    is_large = any(abs(parse(cell, ".") or parse(cell, ",") or 0) > 20 for cell in cells)
    return is_large and _summarises(columns, row, row, or_mean=False)


def _summarises(columns: Sequence[Column], row: int, end: int, or_mean: bool = True) -> bool:
    """Whether each number in the row is the sum, the mean or the count of the rows before `end`."""
    return all(
        any(_is_summary(column.rows(slice(end)), cell, mark, or_mean) for mark in ".,")
        for column, cell in _filled(columns, row)
        if is_number(cell)
    )


def _is_summary(column: Column, cell: str, mark: str, or_mean: bool) -> bool:
    gaps = column.among(NUMBER_GAPS)
    if (value := parse(cell, mark)) is None or gaps.all():
        return False
    if or_mean and value == (~gaps).sum():
        return True
    try:
        values = read_numbers(column, gaps, DecimalMark(mark))[~gaps]
    except DataError:
        return False
    if not or_mean:
        return bool(np.isclose(value, values.sum(), 1e-9, 0) and np.count_nonzero(values) > 1)
    rounding = 0.5 * 10.0 ** -len(cell.partition(mark)[2])
    return bool(np.isclose(value, [values.sum(), values.mean()], 1e-3, rounding).any())
