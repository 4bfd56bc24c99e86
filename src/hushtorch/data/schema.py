"""What a table's columns are: their types, categories and ranges. It needs no pandas."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec.structs import replace

from hushtorch import wording
from hushtorch.data import frictionless
from hushtorch.data.frictionless import FieldDescriptor, Labelled, Scalar
from hushtorch.errors import DataError, UsageError

Kind: TypeAlias = Literal["number", "integer", "boolean", "category", "date", "text"]
SchemaLike: TypeAlias = "Schema | Mapping[str, Any] | str | PathLike[str]"

SECONDS_A_DAY = 86_400
ROUNDED = (
    "is a number that may have lost digits, so it could match someone else. Export the column as "
    'text, and give it the type "string" in the schema.'
)
_OTHER_TYPES = ("any", "time", "duration", "object", "array", "list", "geopoint", "geojson")
_KINDS: dict[str, Kind] = {
    "number": "number",
    "integer": "integer",
    "year": "integer",
    "boolean": "boolean",
    "date": "date",
    "datetime": "date",
    "yearmonth": "date",
    "string": "text",
    **dict.fromkeys(_OTHER_TYPES, "text"),
}


class Notation(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a file writes a column's values. Owners who differ in this still agree on the data."""

    missing: tuple[str, ...] | None = None
    """What marks a gap, beside an empty cell. None means the usual marks, such as NA."""
    codes: tuple[str, ...] = ()
    """What stands for each of the levels, if not its name."""
    has_numeric_codes: bool = False
    date_format: str | None = None
    decimal: str | None = None
    group: str | None = None
    has_units: bool = False
    true: tuple[str, ...] | None = None
    false: tuple[str, ...] | None = None
    pattern: str | None = None
    min_length: int | None = None
    max_length: int | None = None
    is_key: bool = False
    """Whether a cell that may have been rounded is an error."""


class Field(msgspec.Struct, frozen=True, omit_defaults=True):
    """One column.

    Attributes:
        name: As in the table's header.
        kind: "text" is a string with no categories, such as an id.
        levels: A category's names, in order.
        is_required: Whether every row has a value.
        minimum: The least value allowed. A date's is in days since 1970-01-01.
        maximum: The greatest.
        notation: How the values are written.
        is_ordered: Whether the order of the levels has a meaning.
    """

    name: str
    kind: Kind = "number"
    levels: tuple[str, ...] = ()
    is_required: bool = False
    minimum: float | None = None
    maximum: float | None = None
    notation: Notation = Notation()
    is_ordered: bool = False

    def shown(self, value: float | None) -> str:
        """A value or a bound, as a message gives it."""
        if value is None:
            return "none"
        if self.kind == "date":
            moment = datetime.fromtimestamp(round(value * SECONDS_A_DAY), UTC)
            return moment.replace(tzinfo=None).isoformat().removesuffix("T00:00:00")
        return repr(float(value)).removesuffix(".0")


class Schema(msgspec.Struct, frozen=True, omit_defaults=True):
    """A table's columns. `Schema.of` reads a Frictionless Table Schema.

    Attributes:
        fields: One for each column.
        unique: Groups of columns in which no two rows may be alike.
        allows_other_columns: Whether a file's other columns are left out, and not refused.
    """

    fields: tuple[Field, ...]
    unique: tuple[tuple[str, ...], ...] = ()
    allows_other_columns: bool = False

    @staticmethod
    def of(source: SchemaLike) -> "Schema":
        """Reads a Frictionless Table Schema, of version 1 or 2.

        Args:
            source: A JSON file, its content as a dict, or a `Schema`.

        Returns:
            The schema.

        Raises:
            DataError: It is malformed, or says something that would be misread.
            UsageError: The source is of another type.

        Examples:
            >>> sy.data.Schema.of({"fields": [{"name": "age", "type": "integer"}]})["age"].kind
            'integer'
        """
        if isinstance(source, Schema):
            return source
        if isinstance(source, Mapping):
            return _schema(source, "the schema")
        if not isinstance(source, str | PathLike):
            raise UsageError(f"schema must be a JSON file's path or a dict, not {source!r:.60}")
        path = Path(source).expanduser()
        return _schema(frictionless.read_json(path), f"the schema {path}")

    @property
    def names(self) -> tuple[str, ...]:
        """The columns' names, in order."""
        return tuple(field.name for field in self.fields)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Field:
        for field in self.fields:
            if field.name == name:
                return field
        raise UsageError(
            f"there is no column {name!r}. The columns are {wording.listed(self.names)}."
        )

    def without(self, *names: str) -> "Schema":
        """Leaves columns out.

        Args:
            names: The columns. One that is not there is ignored.

        Returns:
            The schema of the others.
        """
        fields = tuple(field for field in self.fields if field.name not in names)
        unique = tuple(key for key in self.unique if set(key).isdisjoint(names))
        return replace(self, fields=fields, unique=unique)

    def difference(self, other: "Schema", own_name: str, other_name: str) -> str | None:
        """Compares types, categories, ranges and `required`, in any order.

        Args:
            other: Another owner's schema.
            own_name: What to call this one's owner, such as "north".
            other_name: What to call the other's.

        Returns:
            The differences in words, or None if there are none.
        """
        own, theirs = repr(own_name), repr(other_name)
        others = {field.name: field for field in other.fields}
        found = [wording.difference(own, self.names, theirs, other.names)]
        for field in self.fields:
            if field.name in others:
                found += _differences(field, own, others[field.name], theirs)
        found = [each for each in found if each]
        more = f"; and {len(found) - 5} more" * (len(found) > 5)
        return "; ".join(found[:5]) + more or None


def tidy(text: object) -> str:
    """One spelling of a name or a category, whatever its spaces and its form of accents."""
    return " ".join(unicodedata.normalize("NFC", str(text)).split())


def _differences(one: Field, own: str, other: Field, theirs: str) -> list[str]:
    def unlike(what: str, first: object, second: object) -> str:
        text = f"{one.name!r} has {what} {first} at {own} and {second} at {theirs}"
        return text * (first != second)

    if one.kind != other.kind:
        return [unlike("the type", one.kind, other.kind)]
    levels = wording.difference(own, one.levels, theirs, other.levels)
    return [
        levels and f"among the categories of {one.name!r}, {levels}",
        unlike("the minimum", one.shown(one.minimum), other.shown(other.minimum)),
        unlike("the maximum", one.shown(one.maximum), other.shown(other.maximum)),
        f"{one.name!r} is required only at {own if one.is_required else theirs}"
        * (one.is_required != other.is_required),
    ]


def _schema(content: Any, origin: str) -> Schema:
    table = frictionless.table_descriptor(content, origin)
    primary = [table.primary_key] if isinstance(table.primary_key, str) else table.primary_key
    unique = [tuple(map(tidy, key)) for key in [primary, *table.unique_keys] if key]
    fields: dict[str, Field] = {}
    for number, each in enumerate(table.fields, 1):
        name = each.get("name", number) if isinstance(each, Mapping) else number
        place = f"{origin}, field {name!r}"
        descriptor = frictionless.checked(each, FieldDescriptor, place)
        if descriptor.missing_values is None:
            descriptor.missing_values = table.missing_values
        descriptor.constraints.required |= descriptor.name in primary
        field = _field(descriptor, place)
        if not field.name or field.name in fields:
            raise DataError(f"{place}: every field needs a name of its own. Rename it.")
        fields[field.name] = field
        if descriptor.constraints.unique:
            unique.append((field.name,))
    if not fields:
        raise DataError(f"{origin} has no fields. Start from what `hushtorch schema FILE` prints.")
    if strangers := sorted({name for key in unique for name in key} - set(fields)):
        raise DataError(f"{origin}: the key {strangers[0]!r} is not one of its fields. Correct it.")
    allows_others = table.fields_match in ("subset", "partial")
    return Schema(tuple(fields.values()), tuple(dict.fromkeys(unique)), allows_others)


def _field(descriptor: FieldDescriptor, place: str) -> Field:
    if (kind := _KINDS.get(descriptor.type)) is None:
        raise DataError(
            f"{place}: there is no type {descriptor.type!r}. Write number, integer, boolean, date, "
            'datetime or string. A category is a string with "categories": ["a", "b"].'
        )
    name, is_required = tidy(descriptor.name), descriptor.constraints.required
    notation = _notation(descriptor, kind, place)
    minimum, maximum = _range(descriptor, kind, notation.date_format, place)
    if not (levels := _levels(descriptor, kind, place)):
        return Field(name, kind, (), is_required, minimum, maximum, notation)
    codes, names = tuple(levels), tuple(levels.values())
    notation = replace(notation, codes=codes * (codes != names), has_numeric_codes=kind != "text")
    is_ordered = descriptor.categories_ordered
    return Field(name, "category", names, is_required, notation=notation, is_ordered=is_ordered)


def _notation(descriptor: FieldDescriptor, kind: Kind, place: str) -> Notation:
    rules, written = descriptor.constraints, descriptor.format.removeprefix("fmt:")
    date_format = written if kind == "date" and written not in ("default", "any") else None
    if date_format is not None and not re.search("%[YyG]", date_format):
        raise DataError(
            f"{place}: the format {written!r} has no year. Write it as for strptime, such as "
            '"%d/%m/%Y".'
        )
    try:
        datetime.strptime(datetime.now(UTC).strftime(date_format or ""), date_format or "")
    except (ValueError, re.error) as error:
        raise DataError(f"{place}: the format is not strptime's ({error}). Correct it.") from None
    group = descriptor.group_char or None
    decimal = descriptor.decimal_char or ("," if group == "." else "." if group else None)
    if group and group == decimal:
        raise DataError(f'{place}: {group!r} is also the decimal mark. Set "decimalChar".')
    try:
        re.compile(rules.pattern or "")
    except re.error as error:
        raise DataError(f"{place}: the pattern is malformed ({error}). Correct it.") from None
    true, false = _texts(descriptor.true_values), _texts(descriptor.false_values)
    if both := set(true or ()) & set(false or ()):
        raise DataError(f"{place}: {min(both)!r} is both true and false. List it once.")
    return Notation(
        missing=_texts(descriptor.missing_values),
        date_format=date_format,
        decimal=decimal,
        group=group,
        has_units=not descriptor.bare_number,
        true=true,
        false=false,
        pattern=rules.pattern,
        min_length=rules.min_length,
        max_length=rules.max_length,
    )


def _levels(descriptor: FieldDescriptor, kind: Kind, place: str) -> dict[str, str]:
    """Each category's name, by what a file writes for it."""
    allowed = _texts(descriptor.constraints.enum)
    entries = descriptor.categories or descriptor.constraints.enum
    if entries is None and descriptor.categories is None:
        return {}
    if kind == "boolean" and set(allowed or ()) == {"True", "False"}:
        return {}
    if kind in ("boolean", "date"):
        raise DataError(f"{place}: a {descriptor.type} cannot have categories. Make it a string.")
    codes = _texts(entries) or ()
    names = [
        tidy(entry.label) if isinstance(entry, Labelled) and entry.label else code
        for entry, code in zip(entries or (), codes, strict=True)
    ]
    if not codes or "" in codes or min(len(set(codes)), len(set(names))) < len(codes):
        raise DataError(f"{place}: list one category or more, each once, and none of them empty")
    if strangers := [code for code in allowed or () if code not in codes]:
        raise DataError(f"{place}: {strangers[0]!r} is in the enum, and not a category. Add it.")
    levels = dict(zip(codes, names, strict=True))
    return {code: name for code, name in levels.items() if not allowed or code in allowed}


def _texts(entries: Iterable[Scalar | Labelled] | None) -> tuple[str, ...] | None:
    if entries is None:
        return None
    values = (entry.value if isinstance(entry, Labelled) else entry for entry in entries)
    return tuple(tidy(int(v) if isinstance(v, float) and v.is_integer() else v) for v in values)


def _range(
    descriptor: FieldDescriptor, kind: Kind, date_format: str | None, place: str
) -> tuple[float | None, float | None]:
    def read(bound: float | str) -> float:
        try:
            if kind == "date" and isinstance(bound, str):
                return _days(bound, date_format)
            if kind in ("number", "integer") and math.isfinite(number := float(bound)):
                return number
        except ValueError:
            pass
        raise DataError(
            f"{place}: {bound!r} cannot bound the type {descriptor.type}. A number's bound is "
            'written like 12.5, a date\'s like "2024-01-31", and other types have none.'
        )

    def tightest(inclusive: float | str | None, exclusive: float | str | None, sign: int) -> Any:
        bounds = [] if inclusive is None else [sign * read(inclusive)]
        if exclusive is not None:
            bound = sign * read(exclusive)
            is_whole = kind == "integer" or descriptor.type == "date"
            bounds.append(math.floor(bound) + 1 if is_whole else math.nextafter(bound, math.inf))
        return float(sign * max(bounds)) + 0.0 if bounds else None  # Adding 0.0 turns -0.0 to 0.0.

    rules = descriptor.constraints
    minimum = tightest(rules.minimum, rules.exclusive_minimum, 1)
    maximum = tightest(rules.maximum, rules.exclusive_maximum, -1)
    if minimum is not None and maximum is not None and minimum > maximum:
        raise DataError(f"{place}: the minimum is above the maximum. Correct one of them.")
    return minimum, maximum


def _days(text: str, date_format: str | None) -> float:
    try:
        moment = datetime.strptime(text, date_format or "%Y-%m")
    except ValueError:
        moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / SECONDS_A_DAY
