"""From a text file to rows of cells, whatever its separator.

The csv module splits the rows, as `pandas.read_csv` would hide damage: it pads a row that is cut
short, ends a cell at a NUL, and lets a stray quotation mark join rows.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from hushtorch.data.decimals import is_number
from hushtorch.data.text_files import ENCODING_FIX, open_text
from hushtorch.errors import DataError

SAMPLE_ROWS = 100  # The separator and the header are judged from this many.
_SEPARATORS = "\t;|,"  # Commas last, as they are also found inside numbers.


class Row(NamedTuple):
    number: int
    """As a spreadsheet shows it."""
    cells: list[str]
    """Without the empty cells at the end."""
    length: int
    """The number of cells, counting those."""


class TextRows:
    """Iterates once over a file's rows, blank ones included. A space separates as any run does."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self.ends_a_line = path, True
        lines = self._read_lines(encoding)
        head = list(islice(lines, SAMPLE_ROWS))
        head[:1] = [line.removeprefix("\ufeff") for line in head[:1]]
        if head and (declared := re.match(r'"?sep=([^\r\n"])', head[0], re.IGNORECASE)):
            self.separator, head = declared[1], head[1:]
        else:
            self.separator = _separator([line for line in head if line.strip()])
        self._lines: Iterable[str] = chain(head, lines)

    def __iter__(self) -> Iterator[list[str]]:
        lines = self._lines
        if self.separator == " ":
            lines = (line.strip().replace("\t", " ") for line in lines)
        # Strict, or a quote that is never closed would swallow the rows under it.
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        number = 1
        try:
            for cells in reader:
                yield cells
                number += 1
        except csv.Error as error:
            raise DataError(
                f"{self._path}, row {number}: a quotation mark is out of place or never closed "
                f"({error}). Correct it, or save the file again as CSV."
            ) from None

    def _read_lines(self, encoding: str | None) -> Iterator[str]:
        line = "\n"
        with open_text(self._path, encoding, "a text table") as file:
            for line in file:
                if "\0" in line:
                    raise DataError(f"{self._path} is not a text table. {ENCODING_FIX}")
                yield line
        self.ends_a_line = line.endswith(("\r", "\n"))


def sample_of(rows: Iterable[list[str]]) -> list[Row]:
    """The first rows that are not blank."""
    trimmed = (_trimmed(number, cells) for number, cells in enumerate(rows, 1))
    return list(islice((row for row in trimmed if row.cells), SAMPLE_ROWS))


def _trimmed(number: int, cells: list[str]) -> Row:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return Row(number, cells[:end], len(cells))


def _separator(lines: list[str]) -> str:
    widths = {
        separator: [len(next(csv.reader([line[:10_000]], delimiter=separator))) for line in lines]
        for separator in _SEPARATORS
    }
    splits = {separator: sum(width > 1 for width in each) for separator, each in widths.items()}
    splits[" "] = sum(
        len(words := line.split()) > 1 and any(map(is_number, words[:2])) for line in lines
    )
    most = max(splits.values())
    found = next((separator for separator, count in splits.items() if 2 * count > most), ",")
    # A category may hold a semicolon or a bar, but not so that all rows have as many.
    are_commas_regular = len(set(widths[","])) == 1 and splits[","] > 0
    return "," if are_commas_regular and splits[found] < len(lines) else found
