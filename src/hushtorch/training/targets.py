"""What a schema says of a model: its inputs, and the classes of its label."""

import math
from collections.abc import Sequence

from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Field, Schema

_MOST_NUMBERED_CLASSES = 20


def encoding_of(schema: Schema, *left_out: str | None) -> Encoding:
    """Every other column is an input, except text."""
    text = [field.name for field in schema.fields if field.kind == "text"]
    return Encoding.of(schema.without(*filter(None, left_out), *text))


def classes_of(label: Field, values: Sequence[float] = ()) -> tuple[str, ...]:
    """Those that the schema implies, or else the label's distinct `values`, if they are known.

    Numbers count only if they are whole and few.
    """
    if label.kind == "boolean":
        return ("False", "True")
    if label.kind not in ("integer", "number"):
        return label.levels
    if label.kind == "integer" and label.minimum is not None and label.maximum is not None:
        values = range(math.ceil(label.minimum), math.floor(label.maximum) + 1)
    are_classes = not values[_MOST_NUMBERED_CLASSES:] and all(each == int(each) for each in values)
    return tuple(str(int(each)) for each in values) if are_classes else ()
