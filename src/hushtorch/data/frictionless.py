"""The JSON form of a Frictionless Table Schema, versions 1 and 2, as far as it affects reading.

Source: https://datapackage.org/standard/table-schema/
"""

import difflib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from hushtorch.errors import DataError

_MOST_BYTES = 1 << 24
_Struct = TypeVar("_Struct", bound=msgspec.Struct)
Scalar = str | int | float | bool


class Labelled(msgspec.Struct):
    value: Scalar
    label: str | None = None


class Constraints(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    required: bool = False
    unique: bool = False
    enum: list[Scalar] | None = None
    minimum: float | str | None = None
    maximum: float | str | None = None
    exclusive_minimum: float | str | None = None
    exclusive_maximum: float | str | None = None
    pattern: str | None = None
    min_length: int | None = None
    max_length: int | None = None
    json_schema: Any = None  # Only for objects and arrays, which stay text.


class FieldDescriptor(msgspec.Struct, rename="camel"):
    name: str
    type: str = "any"
    format: str = "default"
    constraints: Constraints = msgspec.field(default_factory=Constraints)
    categories: list[Scalar | Labelled] | None = None
    categories_ordered: bool = False
    missing_values: list[Scalar | Labelled] | None = None
    decimal_char: Literal[".", ","] | None = None
    group_char: str | None = None
    bare_number: bool = True
    true_values: list[Scalar] | None = None
    false_values: list[Scalar] | None = None


class Descriptor(msgspec.Struct, rename="camel"):
    fields: list[Any]
    missing_values: list[Scalar | Labelled] | None = None
    primary_key: str | list[str] = []
    unique_keys: list[list[str]] = []
    fields_match: Literal["exact", "equal", "subset", "superset", "partial"] = "exact"


def read_json(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise DataError(f"the schema {path} cannot be read: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise DataError(f"the schema {path} is past the limit of 16 MiB. Is it the right file?")
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(
            f"the schema {path} is not JSON in UTF-8: {error}. Correct it, or start from what "
            "`hushtorch schema FILE` prints."
        ) from None


def table_descriptor(content: Any, origin: str) -> Descriptor:
    """Also finds the schema in a Data Resource, or in a Data Package that has only one."""
    if isinstance(content, Mapping) and "fields" not in content:
        match content:
            case {"schema": {**inner}} | {"resources": [{"schema": {**inner}}]}:
                content = inner
    return checked(content, Descriptor, origin)


def checked(content: Any, kind: type[_Struct], origin: str) -> _Struct:
    """The standard allows any other property, but a misspelt one must not be ignored."""
    try:
        converted = msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise DataError(
            f"{origin} is not as Table Schema defines it: {error}. Correct it, or start from what "
            "`hushtorch schema FILE` prints."
        ) from None
    known = kind.__struct_encode_fields__
    for key in sorted(set(content) - {*known, "foreignKeys", "rdfType"}):
        if key in Constraints.__struct_encode_fields__:
            raise DataError(f'{origin}: "{key}" belongs in a field\'s "constraints". Move it.')
        if close := difflib.get_close_matches(key, known, 1, cutoff=0.8):
            raise DataError(f'{origin}: there is no property "{key}". Did you mean "{close[0]}"?')
    return converted
