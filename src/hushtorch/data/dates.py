"""Reads a column of dates, as days since 1970-01-01. Which of day and month is first is never
guessed."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hushtorch.data.columns import Column, Mask
from hushtorch.data.schema import SECONDS_A_DAY
from hushtorch.errors import DataError

_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y", "%d. %m. %Y", "%m/%Y"),
    *("%Y/%m/%d", "%Y.%m.%d", "%Y年%m月%d日", "%d-%b-%Y", "%d%b%Y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%b-%d-%Y", "%b %Y", "%B %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_ISO = re.compile(r"\d{4}-\d\d?(-|$)")
_ZONE = re.compile(r":.*[-+Z]")
_IN_A_SCHEMA = "in a schema, which `hushtorch schema FILE` drafts"


def date_format(column: Column, gaps: Mask, preferred: str | None = None) -> str | None:
    """The format that reads the most cells, or None for ISO 8601, which is always read."""
    cells, _ = _cells(column, gaps)
    others = [cell for cell in cells if not _ISO.match(cell)]
    if not others or (preferred and not np.isnan(_days(others, preferred)).any()):
        return preferred
    fitting = [each for each in _FORMATS if not np.isnan(_days(others[:20], each)).all()]
    readings = {each: _days(others, each) for each in fitting}
    unread = {each: int(np.isnan(days).sum()) for each, days in readings.items()}
    best = [each for each in fitting if unread[each] == min(unread.values())]
    for rival in best[1:]:
        if (differs := abs(readings[best[0]] - readings[rival]) > 0).any():
            row = column.text.index(others[differs.argmax()]).as_py()
            raise DataError(
                f"{column.place(row)}: {column.cell(row)!r} may have the day or the month first, "
                "and no other date settles it. Write the dates as 2024-01-31, or give the column "
                f'"format": "{best[0]}" or "{rival}" {_IN_A_SCHEMA}.'
            )
    return best[0] if best else None


def read_dates(column: Column, gaps: Mask, written: str | None) -> NDArray[np.float64]:
    """With NaN in the gaps. A time with no zone counts as UTC."""
    written = written or date_format(column, gaps)
    cells, indices = _cells(column, gaps)
    values = np.full(len(column), np.nan)
    values[~gaps] = _days(cells, written)[indices]
    cause = f"is not a date in the format {written}" if written else "is not a date like 2024-01-31"
    column.require_none(
        np.isnan(values) & ~gaps,
        f'CELL {cause}. Correct it, or give the column a "format" {_IN_A_SCHEMA}. A year of two '
        'digits needs one, such as "%d/%m/%y".',
    )
    return values


def _cells(column: Column, gaps: Mask) -> tuple[list[str], NDArray[np.int32]]:
    encoded = column.text.filter(~gaps).dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _days(cells: Sequence[str], written: str | None) -> NDArray[np.float64]:
    """NaN for a cell that is neither in this format, with or without a time, nor in ISO's."""
    texts, days = np.array(cells, object), np.full(len(cells), np.nan)
    has_time = written is not None and re.search("%[HI]", written)
    formats = [written + time for time in _TIMES[: 1 if has_time else None]] if written else []
    for each in [*formats, "ISO8601"]:
        # pandas would also read "today", and a bare year.
        shape = _ISO.match if each == "ISO8601" else re.compile(r"\d").search
        rows = [row for row in np.flatnonzero(np.isnan(days)) if shape(texts[row])]
        # pandas 2 would give a time with no zone that of the one before it.
        zoned = [row for row in rows if _ZONE.search(texts[row])]
        for alike in filter(None, [zoned, sorted(set(rows) - set(zoned))]):
            moments = pd.to_datetime(texts[alike], format=each, errors="coerce", utc=True)
            since = moments.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")
            days[alike] = since / np.timedelta64(SECONDS_A_DAY, "s")
    return days
