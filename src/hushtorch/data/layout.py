"""Where a table's header, data, features and labels are, judged from its first rows."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from hushtorch.data.cells import Row
from hushtorch.data.decimals import is_number
from hushtorch.data.gaps import NUMBER_GAPS
from hushtorch.data.labels import class_name
from hushtorch.data.schema import tidy
from hushtorch.errors import DataError
from hushtorch.wording import listed

_LABEL_NAMES = (
    {"label", "labels", "target", "targets"},
    {"class"},
    {"y"},
)  # The surest first.
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = re.compile(
    r"(\d{4}[-/.年]\d\d?[-/.月]\d\d?日?|\d\d?(?P<mark>[-/.]) ?\d\d?(?P=mark) ?(\d\d){1,2}"
    rf"|\d\d?[- ]?{_MONTH}[- ]?(\d\d){{1,2}}|{_MONTH} (\d\d?,? )?\d{{4}}"
    r"|(19|20)\d\d-(0[1-9]|1[0-2])|(0?[1-9]|1[0-2])/(19|20)\d\d)([ T]\d\d?:\d\d.*)?",
    re.IGNORECASE,
)


class NoRowsError(DataError):
    """The table has no more than a title and a header."""


@dataclass(frozen=True)
class TableLayout:
    origin: str
    header: Row | None
    first_row: int  # The number of the first row of data.
    names: list[str]  # One for each column, empty where it has none.
    used: list[int]  # All the columns but the empty ones and an index.
    empty: list[int]

    @classmethod
    def of(
        cls, origin: str, sample: list[Row], label: str | int | None, known: Sequence[str] = ()
    ) -> Self:
        """`known` are the names in a schema, which make a row that has them the header."""
        return cls.under(origin, *_header_and_body(origin, sample, label, known))

    @classmethod
    def under(cls, origin: str, header: Row | None, body: list[Row]) -> Self:
        if not body:
            raise NoRowsError(f"{origin} has no rows of data")
        if header is None:
            names = [""] * _headerless_width(body)
        else:
            names = [" ".join(cell.split()) for cell in header.cells]
            names[0] = names[0].removeprefix("# ")  # As numpy.savetxt writes it.
            names = ["" if re.fullmatch(r"Unnamed: \d+", name) else name for name in names]
        filled = {at for row in body for at, cell in enumerate(row.cells) if cell.strip()}
        used = [at for at, name in enumerate(names) if name or at in filled]
        empty = sorted(set(range(len(names))) - set(used))
        while header and used and not names[used[0]] and _is_index(body, used[0]):
            used.pop(0)
        if not used:
            raise DataError(f"{origin} has an index, and no columns of data")
        return cls(origin, header, body[0].number, names, used, empty)

    def column(self, at: int) -> str:
        name = self.names[at] if at < len(self.names) else ""
        return f"column {at + 1} ({name!r})" if name else f"column {at + 1}"

    def label_column(self, label: str | int | None) -> int | None:
        """The column asked for, or else the one with an obvious name."""
        if label is None:
            for obvious in _LABEL_NAMES:
                found = [at for at in self.used if self.names[at].lower() in obvious]
                # Beside an x, and not at the end, a y is a coordinate.
                if found and not (obvious == {"y"} and self.named("x") and found != self.used[-1:]):
                    return self._only(found, "may be the label. Name the one that is.")
            return None
        return self.find(label, "The label")

    def find(self, column: str | int, role: str) -> int:
        """A column by its name, or by its number from 1. `role` is for the error."""
        if isinstance(column, str) and (found := self.named(column)):
            return self._only(found, "have one name. Give the column's number.")
        if re.fullmatch(r"-?\d+", str(column)) and 0 < abs(number := int(column)) <= len(
            self.names
        ):
            return number - 1 if number > 0 else len(self.names) + number
        choices = f"one of {listed(self.names)}, or " if any(self.names) else ""
        raise DataError(
            f"{self.origin} has no column {column!r}. "
            f"{role} may be {choices}a number from 1 to {len(self.names)}."
        )

    def matched(
        self, columns: Sequence[str], features: list[int], other: str = "the training data"
    ) -> list[int]:
        """The features, in the order of another table's."""
        names = [self.names[at] for at in features]
        if not any(self.names) or names == list(columns):
            return features
        found = []
        for name in columns:
            if not (same := self.named(name)):
                raise DataError(
                    f"{self.origin} has no column {name!r}, which {other} has. "
                    f"The columns are {listed(self.names)}."
                )
            found.append(self._only(same, "have one name. Rename one."))
        return found

    def named(self, name: str) -> list[int]:
        """The columns in use that have this name, or else have it in another case."""
        name = tidy(name)
        alike = self._by_name.get(name.casefold(), [])
        return [at for at in alike if tidy(self.names[at]) == name] or alike

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for at in self.used:
            columns.setdefault(tidy(self.names[at]).casefold(), []).append(at)
        return columns

    def _only(self, found: list[int], complaint: str) -> int:
        if len(found) > 1:
            raise DataError(f"{self.origin}: {' and '.join(map(self.column, found))} {complaint}")
        return found[0]


def looks_like_a_date(cell: str) -> bool:
    return _DATE.fullmatch(cell.strip()) is not None


def _header_and_body(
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
    if start < len(sample) and _is_header_of_numbers(origin, sample[start:], label):
        return sample[start], sample[start + 1 :]
    worded = [row for row in sample[:start] if not any(map(is_number, row.cells))]
    header = max(worded, key=lambda row: min(_span(row), width), default=None)
    if header is not None and len(_filled(header)) >= min(2, width - 1):
        below = sample[sample.index(header) + 1 :]
        if not _is_like_the_rows_below(header, below, label):
            return header, below
    elif start < len(sample) and _names_numeric_columns(sample[start], sample[start + 1 :]):
        return sample[start], sample[start + 1 :]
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
    columns = [_cells_of(below, at) for at in range(max(len(cells), _usual_width(below)))]
    cells += [""] * (len(columns) - len(cells))
    pairs = [(cell, column) for cell, column in zip(cells, columns, strict=True) if column]
    if any(looks_like_a_date(cell) and looks_like_a_date(column[0]) for cell, column in pairs):
        return True
    above_values = [cell for cell, column in pairs if _holds_values(column)]
    if not NUMBER_GAPS.issuperset(above_values):
        return False
    recur = [cell in column for cell, column in pairs if cell and not _holds_values(column)]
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
    names = words & {label.lower() if isinstance(label, str) else ""}.union(*_LABEL_NAMES[:2])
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


def _is_index(body: list[Row], at: int) -> bool:
    cells = [row.cells[at].strip() for row in body if at < len(row.cells)]
    return all(class_name(cell).isdigit() or not is_number(cell) for cell in cells)


def _usual_width(rows: list[Row]) -> int:
    untitled = [row for row in rows if len(_filled(row)) > 1] or rows
    counts = Counter(len(row.cells) for row in untitled)
    return max(counts, key=lambda width: (counts[width], width))


def _headerless_width(rows: list[Row]) -> int:
    """Most rows may end in a gap."""
    usual = _usual_width(rows)
    length = min(row.length for row in rows if len(row.cells) == usual)
    return max(len(row.cells) for row in rows if len(row.cells) <= length)


def _span(row: Row) -> int:
    """How many cells are filled, counting a header's empty one above an index."""
    return len(_filled(row)) + (not row.cells[0].strip())


def _filled(row: Row) -> list[str]:
    return [text for cell in row.cells if (text := cell.strip())]
