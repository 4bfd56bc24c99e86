"""A column as a file or a DataFrame has it, before it has a type."""

import datetime
import math
import numbers
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NoReturn, Self, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hushtorch.data.parts import Place
from hushtorch.errors import DataError

Mask: TypeAlias = NDArray[np.bool_]
EXACT_FLOATS = 2**53  # From here up, float64 skips whole numbers.
_PADDING = "".join(c for c in map(chr, range(0x3001)) if c.isspace()) + "\ufeff\u200b\x1a"


class StoredNumber(str):
    """The text of a cell that holds a number as such, so that it has a decimal point."""


@dataclass(frozen=True, eq=False)
class RowPlaces:
    """Says where a row of data is, as a spreadsheet numbers it."""

    origin: str
    numbers: NDArray[np.int64]

    def __call__(self, index: int) -> str:
        return f"{self.origin}, row {self.numbers[index]}"


@dataclass(frozen=True, eq=False)
class Column:
    values: Any
    """An Arrow array: of strings with no spaces around them, or of numbers with nulls."""
    title: str
    """As in: column 2 ('mass')."""
    row_place: Place
    stored: Mask | None = None
    """Among strings, those that were stored as numbers."""
    levels: tuple[str, ...] | None = None
    """The categories that a DataFrame declares."""
    is_string: bool = False
    """Whether a DataFrame holds it as strings, and so has its own way to mark a gap."""
    exact_below: float = math.inf
    """From this size, its numbers were stored as floats that skip whole numbers."""
    _masks: dict[frozenset[str], Mask] = field(default_factory=dict, init=False)

    @classmethod
    def of_series(cls, series: Any, title: str, row_place: Place) -> Self:
        if isinstance(series.dtype, pd.CategoricalDtype):
            names = trimmed([cell_text(level) for level in series.cat.categories] + [""])
            levels = tuple(dict.fromkeys(filter(None, names.to_pylist())))
            codes = series.cat.codes.to_numpy(np.int64) % len(names)
            return cls(names.take(codes), title, row_place, levels=levels)
        if series.dtype.kind == "m":
            series = series / pd.Timedelta(days=1)
        if isinstance(series.dtype, pd.SparseDtype):
            series = series.sparse.to_dense()
        if series.dtype.kind == "f":
            reach = EXACT_FLOATS if series.dtype.itemsize == 8 else 2**24
            return cls(_numbers(series), title, row_place, exact_below=reach)
        if series.dtype.kind in "iu":
            return cls(_numbers(series), title, row_place)
        is_string = pd.api.types.infer_dtype(series) == "string"
        if series.dtype.kind in "bM" or is_string:
            text = trimmed(series.astype("string").fillna(""))
            return cls(text, title, row_place, is_string=is_string)
        cells = [cell_text(value) for value in series]
        return cls(trimmed(cells), title, row_place, stored_among(cells))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return bool(pa.types.is_string(self.values.type))

    @cached_property
    def text(self) -> Any:
        """The cells as Arrow strings. A gap among stored numbers is empty, and 4.0 is "4"."""
        if self.is_text:
            return self.values
        text = self.values.cast(pa.string())
        if pa.types.is_floating(self.values.type):
            floats = self.values.to_numpy(zero_copy_only=False)
            is_whole = (np.floor(floats) == floats) & (abs(floats) < EXACT_FLOATS)
            wholes = pa.array(np.where(is_whole, floats, 0).astype(np.int64))
            text = pc.if_else(is_whole, wholes.cast(pa.string()), text)
        return text.fill_null("")

    @cached_property
    def distinct(self) -> tuple[list[str], NDArray[np.int32]]:
        """The different texts in order of appearance, and each row's index among them."""
        encoded = self.text.dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def among(self, texts: Collection[str]) -> Mask:
        """The rows that are empty, or hold one of these."""
        if not self.is_text and not any(text[-1:].isdigit() for text in texts):
            return as_mask(self.values.is_null())
        if (key := frozenset(texts)) not in self._masks:
            self._masks[key] = as_mask(pc.is_in(self.text, pa.array(["", *texts])))
        return self._masks[key]

    def matching(self, pattern: str) -> Mask:
        """The rows in which RE2 finds the pattern."""
        return as_mask(pc.match_substring_regex(self.text, pattern))

    def may_be_rounded(self) -> Mask:
        """The rows whose numbers may have lost digits. A spreadsheet keeps 15."""
        if not self.is_text:
            sizes = abs(self.values.to_numpy(zero_copy_only=False).astype(np.float64))
            return np.asarray(sizes >= self.exact_below)
        is_long = False if self.stored is None else self.stored & self.matching(r"^-?\d{16}")
        return is_long | self.matching(r"^-?\d([.,]\d+)?[eE]\+\d+$")

    def rows(self, kept: slice) -> Self:
        stored = None if self.stored is None else self.stored[kept]
        return replace(self, values=self.values[kept], stored=stored)

    def cell(self, row: int) -> str:
        return cell_text(self.values[row].as_py())

    def place(self, row: int) -> str:
        return f"{self.row_place(row)}, {self.title}"

    def require_none(self, wrong: Mask, cause: str) -> None:
        """Refuses the first of the wrong rows. In `cause`, CELL stands for its text."""
        if wrong.any():
            self.refuse(int(wrong.argmax()), cause)

    def refuse(self, row: int, cause: str) -> NoReturn:
        cell = self.cell(row)
        shown = repr(cell if len(cell) <= 60 else f"{cell[:57]}...")
        raise DataError(f"{self.place(row)}: {cause.replace('CELL', shown, 1)}")


def as_mask(array: Any) -> Mask:
    mask: Mask = array.to_numpy(zero_copy_only=False)
    return mask


def trimmed(cells: Any) -> Any:
    return pc.utf8_trim(_one_piece(pa.array(cells, pa.string())), _PADDING)


def stored_among(cells: Iterable[str]) -> Mask:
    return np.array([type(cell) is StoredNumber for cell in cells], bool)


def cell_text(value: Any) -> str:
    """A cell of a spreadsheet or of a DataFrame, as a CSV file would have it."""
    match value:
        case str() | bool() | np.bool_():
            return str(value)
        case _ if value is None or pd.isna(value) is True:
            return ""
        case float() | np.floating() if value.is_integer() and abs(float(value)) < EXACT_FLOATS:
            return StoredNumber(int(value))
        case numbers.Real() | Decimal():
            return StoredNumber(value)
        case datetime.datetime():
            return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value)


def _numbers(series: Any) -> Any:
    values = _one_piece(pa.array(series, from_pandas=True))
    if not pa.types.is_floating(values.type):
        return values
    if values.type.bit_width < 64:  # By way of text, 7.9 stays 7.9, and within a range up to that.
        values = values.cast(pa.float32()).cast(pa.string()).cast(pa.float64())
    return pc.if_else(pc.is_nan(values), None, values)


def _one_piece(array: Any) -> Any:
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array
