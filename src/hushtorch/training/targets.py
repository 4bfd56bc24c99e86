"""What a schema says of a model: its inputs, and the classes of its label."""

from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Field, Schema

_MOST_NUMBERED_CLASSES = 20


def encoding_of(schema: Schema, *left_out: str | None) -> Encoding:
    """Every other column is an input, except text."""
    text = [field.name for field in schema.fields if field.kind == "text"]
    return Encoding.of(schema.without(*filter(None, left_out), *text))


def classes_of(label: Field) -> tuple[str, ...]:
    """Those that the schema implies, in order. A short range of integers counts as classes."""
    if label.kind == "boolean":
        return ("False", "True")
    low, high = label.minimum, label.maximum
    if label.kind != "integer" or low is None or high is None:
        return label.levels
    numbers = range(int(low), int(high) + 1)
    return tuple(map(str, numbers)) if high - low < _MOST_NUMBERED_CLASSES else ()
