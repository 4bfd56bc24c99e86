"""From a table's columns to a model's inputs. It needs no pandas."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushtorch.data.schema import Field, Schema
from hushtorch.errors import DataError


class TypedColumn(NamedTuple):
    values: NDArray[Any]
    """float64, int64 or bool. A category is its level's index, or -1 for none of them."""
    gaps: NDArray[np.bool_]
    """The rows that have no value. What `values` holds there means nothing."""


class Feature(NamedTuple):
    """One input of a model."""

    name: str
    """Such as "age", "job=nurse" or "age=missing"."""
    column: int
    """The index of the field that it comes from."""
    level: int | None = None
    """The index of the level, if it is one of a category's one-hot inputs."""
    is_flag: bool = False
    """Whether it is 1 where the column has a gap."""


class Encoding(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a table's columns become a model's inputs, so that other rows can be encoded alike.

    A number, a boolean or a date is one input, and a category is one for each level. A column
    that is not required has one more, the flag of its gaps. In a gap, a category's inputs are 0.

    Attributes:
        fields: The columns that are read. Their names are empty if the table had no header.
        fills: For each field, the value that fills its gaps.
        is_inferred: Whether it was found in the values, and so reveals something of them. If it
            was, a new category or gap in other rows is a warning. If not, it is an error.
        label: The name of the column that was the label, if it is known.
    """

    fields: tuple[Field, ...]
    fills: tuple[float, ...]
    is_inferred: bool = False
    label: str | None = None

    def __post_init__(self) -> None:
        if len(self.fills) != len(self.fields):
            raise ValueError("an encoding needs one fill for each field")

    @staticmethod
    def of(schema: Schema) -> "Encoding":
        """Derives the encoding from a schema alone, so that all who have that schema agree.

        Args:
            schema: The features' columns, as in `schema.without(label)`.

        Returns:
            An encoding that fills a gap with the middle of the column's range, or failing that
            with the allowed value nearest to 0.

        Raises:
            DataError: A column is text.
        """
        for field in schema.fields:
            if field.kind == "text":
                raise DataError(
                    f"the schema's column {field.name!r} is text with no categories, which a model "
                    f'cannot take. Leave it out with drop=["{field.name}"] (--drop on the '
                    'command), or list its "categories".'
                )
        return Encoding(schema.fields, tuple(map(_public_fill, schema.fields)))

    @staticmethod
    def from_json(text: str | bytes) -> "Encoding":
        """Reads what `to_json` wrote.

        Args:
            text: The JSON.

        Returns:
            The encoding.

        Raises:
            DataError: It is not an encoding.
        """
        try:
            return msgspec.json.decode(text, type=Encoding)
        except msgspec.DecodeError as error:
            raise DataError(f"the encoding of the columns is damaged: {error}") from None

    def to_json(self) -> str:
        """Writes it as text, as for a weights file.

        Returns:
            The JSON.
        """
        return msgspec.json.encode(self).decode()

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the raw columns."""
        return tuple(field.name for field in self.fields)

    @property
    def features(self) -> tuple[Feature, ...]:
        """The inputs, in order: each column's own, and then its flag."""
        return tuple(each for at, field in enumerate(self.fields) for each in _features(field, at))

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the inputs."""
        return tuple(feature.name for feature in self.features)

    @property
    def flags(self) -> dict[int, int]:
        """From the index of each input whose gaps are filled to the index of its flag."""
        return {
            index - 1: index
            for index, feature in enumerate(self.features)
            if feature.is_flag and self.fields[feature.column].kind != "category"
        }

    @property
    def is_plain(self) -> bool:
        """Whether each column is one input, with no categories or flags."""
        return all(field.is_required and field.kind != "category" for field in self.fields)

    def inputs(self, columns: Sequence[TypedColumn]) -> Tensor:
        """Encodes rows.

        Args:
            columns: One for each field, such as `table.typed(name)`.

        Returns:
            A float64 matrix, with a column for each feature.
        """
        raw = np.stack([np.where(gaps, np.nan, values) for values, gaps in columns], axis=1)
        return EncodedRows(self, torch.from_numpy(raw)).exact(slice(None))


class EncodedRows:
    """Rows that are encoded as they are taken, so that one-hot inputs need no memory until then.

    `raw` has a column of floats for each field, with NaN in a gap, and a category as its index.
    """

    def __init__(self, encoding: Encoding, raw: Tensor) -> None:
        features, self._raw = encoding.features, raw
        self.shape = (len(features),)
        self._columns = torch.tensor([feature.column for feature in features])
        self._fills = torch.tensor(encoding.fills, dtype=torch.float64)[self._columns]
        self._flags = torch.tensor([feature.is_flag for feature in features])
        self._levels = torch.tensor([-1 if f.level is None else f.level for f in features])
        self._is_plain = encoding.is_plain and not raw.isnan().any()

    def __len__(self) -> int:
        return len(self._raw)

    def take(self, indices: Tensor) -> Tensor:
        return (self._raw[indices] if self._is_plain else self.exact(indices)).to(torch.float32)

    def exact(self, indices: Tensor | slice) -> Tensor:
        """As float64."""
        rows = self._raw[indices].to(torch.float64)
        if self._is_plain:
            return rows
        rows = rows[..., self._columns]
        gaps = rows.isnan()
        inputs = torch.where(self._levels < 0, self._fills.where(gaps, rows), rows == self._levels)
        return torch.where(self._flags, gaps, inputs)


def _features(field: Field, at: int) -> list[Feature]:
    own = [Feature(f"{field.name}={name}", at, level) for level, name in enumerate(field.levels)]
    gap = "missing"
    while gap in field.levels:
        gap = f"({gap})"
    flag = [] if field.is_required else [Feature(f"{field.name}={gap}", at, is_flag=True)]
    return [*(own if field.kind == "category" else [Feature(field.name, at)]), *flag]


def _public_fill(field: Field) -> float:
    low, high = field.minimum, field.maximum
    if low is not None and high is not None:
        return low / 2 + high / 2
    return min(max(0.0, low or 0.0), np.inf if high is None else high)
