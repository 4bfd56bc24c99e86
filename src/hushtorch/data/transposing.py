"""Turns rows of cells into Arrow columns, a few at a time, as Python's strings are large."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hushtorch.data.columns import Column, Mask, RowPlaces, as_mask, stored_among, trimmed
from hushtorch.data.layout import NoRowsError, TableLayout
from hushtorch.errors import DataError

_CHUNK_CELLS = 20_000


def columns_of(
    rows: Iterable[list[str]], layout: TableLayout, *, is_sheet: bool
) -> tuple[list[Column], NDArray[np.int32]]:
    """The rows of data as columns, and how many cells each row had."""
    rows, width = islice(rows, layout.first_row - 1, None), len(layout.names)
    chunks, number = [], layout.first_row
    while chunk := list(islice(rows, max(_CHUNK_CELLS // width, 200))):
        chunks.append(_Chunk.of(chunk, number, layout, is_sheet))
        number += len(chunk)
    numbers = np.concatenate([chunk.numbers for chunk in chunks])
    if not len(numbers):
        raise NoRowsError(f"{layout.origin} has no rows of data")
    place = RowPlaces(layout.origin, numbers)
    columns = [
        Column(
            pa.concat_arrays([chunk.cells[chunk.span(at)] for chunk in chunks]),
            layout.column(at),
            place,
            np.concatenate([chunk.stored[chunk.span(at)] for chunk in chunks])
            if is_sheet
            else None,
        )
        for at in range(width)
    ]
    lengths = np.concatenate([chunk.lengths for chunk in chunks])
    chunks.clear()
    pa.default_memory_pool().release_unused()
    return columns, lengths


@dataclass(frozen=True)
class _Chunk:
    """Some rows, without blank rows and repeats of the header."""

    numbers: NDArray[np.int64]
    lengths: NDArray[np.int32]
    cells: Any
    """Arrow strings, one column after another."""
    stored: Mask

    def span(self, at: int) -> slice:
        return slice(at * len(self.numbers), (at + 1) * len(self.numbers))

    @classmethod
    def of(cls, rows: list[list[str]], first: int, layout: TableLayout, is_sheet: bool) -> Self:
        width, lengths = len(layout.names), np.fromiter(map(len, rows), np.int32)
        flat = [*chain.from_iterable(rows), ""]  # The last is what a short row gets.
        cells, starts = trimmed(flat), np.cumsum(lengths) - lengths
        filled = np.flatnonzero(pc.binary_length(cells).to_numpy())
        owners = np.repeat(np.arange(len(rows)), lengths)[filled]
        if (is_extra := filled - starts[owners] >= width).any():
            row = owners[is_extra.argmax()]
            count = filled[owners == row][-1] - starts[row] + 1
            raise DataError(
                f"{layout.origin}, row {first + row} has {count} cells, and the table has {width} "
                "columns. Name every column, and put quotation marks around a cell that holds the "
                "separator."
            )
        positions = np.arange(width)[:, None]
        indices = np.where(positions < lengths, starts + positions, len(flat) - 1)
        is_kept = np.bincount(owners, minlength=len(rows)) > 0
        if layout.header is not None:  # Files that were joined end to end repeat it.
            names = trimmed(layout.header.cells)
            suspects = np.flatnonzero(as_mask(pc.equal(cells.take(indices[-1]), names[-1])))
            is_kept[[row for row in suspects if cells.take(indices[:, row]).equals(names)]] = False
        order = indices[:, is_kept].ravel()
        stored = stored_among(flat)[order] if is_sheet else np.zeros(0, bool)
        return cls(first + np.flatnonzero(is_kept), lengths[is_kept], cells.take(order), stored)
