"""Reads a sheet of an Excel workbook as rows of cells, so that it is laid out as a CSV file is."""

import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from hushtorch.data.cells import SAMPLE_ROWS
from hushtorch.data.columns import cell_text
from hushtorch.data.parts import reading
from hushtorch.errors import DataError, DataWarning
from hushtorch.extras import require_extra
from hushtorch.wording import listed


def read_sheet(path: Path, sheet: str | int | None) -> tuple[str, Iterator[list[str]]]:
    """What errors call the sheet, and its rows. By default it is the first that holds a table."""
    require_extra("tables", "xlrd" if path.suffix.lower() == ".xls" else "openpyxl")
    with reading(path, "an Excel workbook"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles.
        # openpyxl lists the merged cells only if it may write. An old .xls is no zip file.
        options = {"read_only": False} if zipfile.is_zipfile(path) else {}
        with pd.ExcelFile(path, engine_kwargs=options) as book:
            names = book.sheet_names
            name = _default_sheet(path, book) if sheet is None else _chosen(path, names, sheet)
            cells = _cells(book, name)
            if book.engine == "openpyxl":
                _fill_merged(cells, book.book[name])
    origin = f"{path}, sheet {name!r}" if len(names) > 1 else str(path)
    return origin, ([cell_text(value) for value in row] for row in cells)


def _cells(book: Any, name: str, rows: int | None = None) -> Any:
    frame = pd.read_excel(book, name, header=None, dtype=object, na_filter=False, nrows=rows)
    return frame.to_numpy(copy=True)


def _fill_merged(cells: Any, sheet: Any) -> None:
    """A cell that is merged down several rows is the value of each, and is saved in the first."""
    for merge in sheet.merged_cells.ranges:
        first, column = merge.min_row, slice(merge.min_col - 1, merge.min_col)
        cells[first : merge.max_row, column] = cells[first - 1 : first, column]


def _chosen(path: Path, names: list[str], sheet: str | int) -> str:
    for name in names:  # Excel ignores case in these.
        if isinstance(sheet, str) and name.strip().casefold() == sheet.strip().casefold():
            return name
    if str(sheet).isdecimal() and 1 <= int(sheet) <= len(names):
        return names[int(sheet) - 1]
    raise DataError(
        f"{path} has no sheet {sheet!r}. It may be one of {listed(names)}, or a number from 1 to "
        f"{len(names)}."
    )


def _default_sheet(path: Path, book: Any) -> str:
    def holds_a_table(name: str) -> bool:
        return bool(((_cells(book, name, SAMPLE_ROWS) != "").sum(axis=1) > 1).sum() > 1)

    names: list[str] = book.sheet_names
    first, *others = (names[1:] and [*filter(holds_a_table, names)]) or names[:1]
    if others:
        warnings.warn(
            f"{path}: read the sheet {first!r}, and not {listed(others)}. Choose one with sheet= "
            "(--sheet on the command).",
            DataWarning,
            stacklevel=2,
        )
    return first
