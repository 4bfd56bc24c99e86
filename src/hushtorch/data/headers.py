"""Tells a table's header from its titles and its data, given its first rows."""

import re
from collections import Counter
from collections.abc import Sequence

from hushtorch.data.cells import Row
from hushtorch.data.decimals import is_number
from hushtorch.data.gaps import GAPS, NUMBER_GAPS
from hushtorch.data.schema import tidy
from hushtorch.errors import DataError

LABEL_NAMES = (
    {"label", "labels", "target", "targets"},
    {"class"},
    {"y"},
)  # The surest first.
_SAMPLE_COLUMNS = 100
_YEAR = re.compile(r"(19|20)\d\d")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(\d{4}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?(?P<mark>[-/.]) ?\d\d?(?P=mark) ?(\d\d){1,2}"
    rf"|\d\d?[- ]?{_MONTH}[- ]?(\d\d){{1,2}}|{_MONTH}[- ](\d\d?,?[- ])?\d{{4}}"
    r"|(19|20)\d\d-(0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/(19|20)\d\d)([ T]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)


def looks_like_a_date(cell: str) -> bool:
    return _DATE.fullmatch(cell.strip()) is not None


def header_and_body(
    origin: str, sample: list[Row], label: str | int | None, known: Sequence[str]
) -> tuple[Row | None, list[Row]]:
    """Only titles are left out. A doubtful row stays in the body, where it will be an error."""
    if not sample:
        return None, []
    wanted = {name.casefold() for name in known}
    for at, row in enumerate(sample if len(wanted) > 1 else ()):
        if wanted <= {tidy(cell).casefold() for cell in row.cells}:
            return row, sample[at + 1 :]
    width = _usual_width(sample)
    start = next((at for at, row in enumerate(sample) if _may_be_data(row, width)), len(sample))
    if start < len(sample) and (
        _is_header_of_years(sample[start], sample[start + 1 :], width)
        or _is_header_of_numbers(origin, sample[start:], label)
    ):
        return sample[start], sample[start + 1 :]
    worded = [row for row in sample[:start] if not any(map(is_number, row.cells))]
    header = max(worded, key=lambda row: min(_span(row), width), default=None)
    if header is not None and len(_filled(header)) >= min(2, width - 1):
        below = sample[sample.index(header) + 1 :]
        if not _is_like_the_rows_below(header, below, label):
            return header, below
    elif start < len(sample) and _names_numeric_columns(sample[start], sample[start + 1 :]):
        is_title = sample[start].length < width  # Such as 178,13,class_0,class_1,class_2.
        return None if is_title else sample[start], sample[start + 1 :]
    titles = [
        row
        for row in worded
        if len(_filled(row)) == 1 and not _is_like_the_rows_below(row, sample[start:], label)
    ]
    return None, [row for row in sample if row not in titles]


def _is_like_the_rows_below(row: Row, below: list[Row], label: str | int | None) -> bool:
    """Whether a row with no numbers is data all the same, such as NA,NA,ill or red,small,ill."""
    below = [each for each in below if each.cells != row.cells] or below
    cells = [cell.strip() for cell in row.cells]
    if not below or label in cells or row.length < _usual_width(below):
        return False
    width = min(max(len(cells), _usual_width(below)), _SAMPLE_COLUMNS)
    columns = [_cells_of(below, at) for at in range(width)]
    cells = [*cells, *[""] * width][:width]
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if column]
    if any(looks_like_a_date(cell) and looks_like_a_date(column[0]) for cell, column in pairs):
        return True
    above_values = [cell for cell, column in pairs if _holds_values(column)]
    if not NUMBER_GAPS.issuperset(above_values):
        return False
    if sum(cell in GAPS for cell, _ in pairs if cell) > 1:
        return True
    words = [(cell, column) for cell, column in pairs if cell not in GAPS]
    recur = [cell in column for cell, column in words if not _holds_values(column)]
    if above_values and (any(recur) or sum(map(bool, above_values)) > 1):
        return True
    return 2 * sum(recur) > len(recur) and any(each.cells != row.cells for each in below)


def _names_numeric_columns(row: Row, below: list[Row]) -> bool:
    """Such as age,weight,2019,outcome. One word above numbers may be a typo, and two are not."""
    words = [at for at, cell in enumerate(row.cells) if cell.strip() not in NUMBER_GAPS]
    words = [at for at in words if not _holds_values([row.cells[at]])]
    columns = [_cells_of(below, at) for at in words]
    return sum(bool(column) and all(map(is_number, column)) for column in columns) > 1


def _cells_of(rows: list[Row], at: int) -> list[str]:
    cells = (row.cells[at].strip() for row in rows if at < len(row.cells))
    return [cell for cell in cells if cell not in NUMBER_GAPS]


def _holds_values(cells: list[str]) -> bool:
    """Whether they start with a number or a date."""
    return is_number(cells[0]) or looks_like_a_date(cells[0])


def _may_be_data(row: Row, width: int) -> bool:
    cells = _filled(row)
    is_note = _span(row) < width and not is_number(cells[0])
    return any(map(is_number, cells)) and not is_note


def _is_header_of_numbers(origin: str, rows: list[Row], label: str | int | None) -> bool:
    """Such as 400,410,420,label, or the 0,1,2 that pandas writes for columns with no names."""
    row, *below = rows
    words = {cell.lower() for cell in _filled(row) if not is_number(cell)}
    names = words & {label.lower() if isinstance(label, str) else ""}.union(*LABEL_NAMES[:2])
    # A word that comes again, such as "target" among decoys, is a class.
    if names and not any(cell.lower() in names for each in below for cell in _filled(each)):
        return True
    numbers = [cell for cell in _filled(row) if is_number(cell)]
    if len(numbers) < 3 or numbers != list(map(str, range(len(numbers)))):
        return False
    if not row.cells[0].strip():
        return True
    raise DataError(
        f"{origin}, row {row.number}: 0, 1, 2... may be a header or data. "
        "Give the table a header of words."
    )


def _is_header_of_years(row: Row, below: list[Row], width: int) -> bool:
    """Such as country,2019,2020, above other numbers than years."""
    years = {at: cell.strip() for at, cell in enumerate(row.cells) if is_number(cell)}
    if not below or not 2 <= len(years) < len(_filled(row)) or len(row.cells) < width:
        return False
    if not all(map(_YEAR.fullmatch, years.values())) or len(set(years.values())) < len(years):
        return False
    # A row of data may hold 1950 and 2010 by chance, but then its word is a class, and recurs.
    words = [(at, cell.strip()) for at, cell in enumerate(row.cells) if at not in years]
    under = [cell for at in years for cell in _cells_of(below, at)]
    is_like_data = sum(bool(_YEAR.fullmatch(cell)) for cell in under) > len(under) / 2
    return not is_like_data and not any(word in _cells_of(below, at) for at, word in words)


def _usual_width(rows: list[Row]) -> int:
    untitled = [row for row in rows if len(_filled(row)) > 1] or rows
    counts = Counter(len(row.cells) for row in untitled)
    return max(counts, key=lambda width: (counts[width], width))


def headerless_width(rows: list[Row]) -> int:
    """Most rows may end in a gap."""
    usual = _usual_width(rows)
    length = min(row.length for row in rows if len(row.cells) == usual)
    return max(len(row.cells) for row in rows if len(row.cells) <= length)


def _span(row: Row) -> int:
    """How many cells are filled, counting a header's empty one above an index."""
    return len(_filled(row)) + (not row.cells[0].strip())


def _filled(row: Row) -> list[str]:
    return [text for cell in row.cells if (text := cell.strip())]
