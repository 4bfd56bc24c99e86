"""The key of a join: the columns that say who a row is about, in the form that owners compare.

Two spellings count as one key only if they cannot be two people. So spaces at the ends and
Unicode's composition are ignored, and 123, "123" and "123.0" are alike. Case, inner spaces and
leading zeros all count.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from hushtorch.data.schema import ROUNDED, Field
from hushtorch.data.table import Table
from hushtorch.errors import DataError
from hushtorch.wording import all_of, listed

_EXACT_DIGITS = 15
"""A spreadsheet rounds a number with more."""
_WHOLE_FLOAT = re.compile(r"(0|-?[1-9][0-9]*)[.,]0")


def as_key(field: Field) -> Field:
    """How a key's column is read. `keys_of` finds its gaps, and has the right advice for them."""
    return replace(field, is_required=False, notation=replace(field.notation, is_key=True))


def keys_of(table: Table, names: Sequence[str]) -> list[bytes]:
    """Each row's key, normalised. Its parts are stored with their lengths, so none run together.

    Raises:
        DataError: If a column is missing, or a key is empty, rounded, repeated or public. The
            message names rows, and never quotes a key.
    """
    if missing := [name for name in names if name not in table.schema]:
        raise DataError(
            f"the key {missing[0]!r} is not one of the columns, {listed(table.schema.names)}"
        )
    if all(table.schema[name].kind == "category" for name in names):
        raise DataError(
            f"the schema lists every value of the key {all_of(names)}, and a schema is public. "
            'Remove its "categories".'
        )
    columns = [_normalised(table, name) for name in names]
    keys = [*map(msgspec.msgpack.Encoder().encode, zip(*columns, strict=True))]
    if repeats := len(keys) - len({*keys}):
        first_row: dict[bytes, int] = {}
        row = next(row for row, key in enumerate(keys) if first_row.setdefault(key, row) != row)
        raise DataError(
            f"{table.place(row)} has the same {all_of(names)} as "
            f"{table.place(first_row[keys[row]])}"
            + f", and {repeats - 1:,} more repeat a key"
            * (repeats > 1)
            + ". A join takes one row for each key: merge or remove the others, or add a column "
            "to the key."
        )
    return keys


def _normalised(table: Table, name: str) -> list[str]:
    column, field = table.frame[name], table.schema[name]
    spell = field.shown if field.kind == "date" else _SPELLINGS.get(field.kind, _text)
    parts: list[str] = []
    try:
        for value, is_gap in zip(column.tolist(), column.isna().tolist(), strict=True):
            if is_gap or not (part := spell(value)):
                raise DataError("it is empty. Fill it in, or remove the row.")
            parts.append(part)
    except DataError as error:
        raise DataError(
            f"{table.place(len(parts))}: {name!r} cannot be a key, as {error}"
        ) from None
    return parts


def _text(value: object) -> str:
    text = unicodedata.normalize("NFC", str(value)).strip()
    if whole := _WHOLE_FLOAT.fullmatch(text):
        return _number(float(whole[1]))
    return text


def _number(value: float) -> str:
    if abs(value) >= 10**_EXACT_DIGITS or not value.is_integer():
        raise DataError(f"it {ROUNDED}")
    return str(int(value))


_SPELLINGS: dict[str, Callable[[Any], str]] = {
    "integer": str,
    "number": _number,
    "boolean": lambda value: str(value).lower(),
}
