"""What every reader returns: inputs, and labels that have no numbers yet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushtorch.data.encoding import Encoding
from hushtorch.errors import DataError, HushError

Place = Callable[[int], str]  # From an example's index to where a user would look for it.
Split = Literal["train", "test"]


class Inputs(Protocol):
    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one input."""

    def __len__(self) -> int: ...

    def take(self, indices: Tensor) -> Tensor:
        """A batch in new memory, as float32."""


class LabelColumn(NamedTuple):
    name: str  # Empty if the table has no header.
    position: int  # Among the columns that are read.
    title: str = ""  # The name, or else as in "column 3".


@dataclass(frozen=True)
class Part:
    """One split of one source."""

    origin: str
    inputs: Inputs
    labels: list[str] | None
    place: Place
    columns: tuple[str, ...] | None = None
    label_column: LabelColumn | None = None
    classes: tuple[str, ...] | None = None  # Set if the format fixes their order.
    encoding: Encoding | None = None
    targets: Tensor | None = None  # A table's labels as float64, for regression.


Parts = dict[Split, Part]


@dataclass(frozen=True)
class Values:
    """Numbers that go to the model as they are."""

    values: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape[1:])

    def __len__(self) -> int:
        return len(self.values)

    def take(self, indices: Tensor) -> Tensor:
        return self.values[indices].to(torch.float32)


@dataclass(frozen=True)
class RowNumbers:
    """Says where an example is, in a file that has no row numbers of its own."""

    origin: str

    def __call__(self, index: int) -> str:
        return f"{self.origin}, row {index + 1} (index {index})"


def require_finite(values: NDArray[np.float32], place: Callable[[int, int], str]) -> None:
    """`place` takes a row, and a position in the flattened row."""
    finite = np.isfinite(values).reshape(len(values), -1)
    if not finite.all():
        row, position = divmod(int(finite.argmin()), finite.shape[1])
        is_nan = np.isnan(values[row].flat[position])
        cause = "NaN" if is_nan else "infinite, or too large for float32"
        raise DataError(
            f"{place(row, position)}: the value is {cause}. Put a number there, or delete the row."
        )


@contextmanager
def reading(origin: object, kind: str) -> Iterator[None]:
    """Decoders raise nearly any type of exception on damaged bytes, so all become a DataError."""
    try:
        yield
    except HushError:
        raise
    except (PermissionError, FileNotFoundError, IsADirectoryError) as error:
        raise DataError(f"{origin} cannot be read: {error.strerror}") from None
    except Exception as error:
        raise DataError(
            f"{origin} is cut short, damaged or not {kind} ({str(error) or type(error).__name__}). "
            "Replace it with a good copy."
        ) from None
