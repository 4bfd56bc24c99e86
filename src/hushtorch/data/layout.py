"""A table's columns: their names, which of them hold data, and which one an option means."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from hushtorch.data.cells import Row
from hushtorch.data.decimals import is_number
from hushtorch.data.headers import LABEL_NAMES, header_and_body, headerless_width
from hushtorch.data.labels import class_name
from hushtorch.data.schema import tidy
from hushtorch.errors import DataError
from hushtorch.wording import listed


class NoRowsError(DataError):
    """The table has no more than a title and a header."""


@dataclass(frozen=True)
class TableLayout:
    origin: str
    header: Row | None
    first_row: int  # The number of the first row of data.
    names: list[str]  # One for each column, empty where it has none.
    used: list[int]  # All the columns but the empty ones and an index.
    empty: list[int]

    @classmethod
    def of(
        cls, origin: str, sample: list[Row], label: str | int | None, known: Sequence[str] = ()
    ) -> Self:
        """`known` are the names in a schema, which make a row that has them the header."""
        return cls.under(origin, *header_and_body(origin, sample, label, known))

    @classmethod
    def under(cls, origin: str, header: Row | None, body: list[Row]) -> Self:
        if not body:
            raise NoRowsError(f"{origin} has no rows of data")
        if header is None:
            names = [""] * headerless_width(body)
        else:
            names = [" ".join(cell.split()) for cell in header.cells]
            names[0] = names[0].removeprefix("# ")  # As numpy.savetxt writes it.
            names = ["" if re.fullmatch(r"Unnamed: \d+", name) else name for name in names]
        filled = {at for row in body for at, cell in enumerate(row.cells) if cell.strip()}
        used = [at for at, name in enumerate(names) if name or at in filled]
        empty = sorted(set(range(len(names))) - set(used))
        while header and used and not names[used[0]] and _is_index(body, used[0]):
            used.pop(0)
        if not used:
            raise DataError(f"{origin} has an index, and no columns of data")
        return cls(origin, header, body[0].number, names, used, empty)

    def column(self, at: int) -> str:
        name = self.names[at] if at < len(self.names) else ""
        return f"column {at + 1} ({name!r})" if name else f"column {at + 1}"

    def label_column(self, label: str | int | None) -> int | None:
        """The column asked for, or else the one with an obvious name."""
        if label is None:
            for obvious in LABEL_NAMES:
                found = [at for at in self.used if self.names[at].lower() in obvious]
                # Beside an x, and not at the end, a y is a coordinate.
                if found and not (obvious == {"y"} and self.named("x") and found != self.used[-1:]):
                    return self._only(found, "may be the label. Name the one that is.")
            return None
        return self.find(label, "The label")

    def find(self, column: str | int, role: str) -> int:
        """A column by its name, or by its number from 1. `role` is for the error."""
        if isinstance(column, str) and (found := self.named(column)):
            return self._only(found, "have one name. Give the column's number.")
        if column and column in self.names:
            raise self._left_out(str(column))
        if re.fullmatch(r"-?\d+", str(column)) and 0 < abs(number := int(column)) <= len(
            self.names
        ):
            return number - 1 if number > 0 else len(self.names) + number
        choices = f"one of {listed(self.names)}, or " if any(self.names) else ""
        raise DataError(
            f"{self.origin} has no column {column!r}. "
            f"{role} may be {choices}a number from 1 to {len(self.names)}."
        )

    def matched(
        self, columns: Sequence[str], features: list[int], other: str = "the training data"
    ) -> list[int]:
        """The features, in the order of another table's."""
        names = [self.names[at] for at in features]
        if not any(self.names) or names == list(columns):
            return features
        found = []
        for name in columns:
            if not (same := self.named(name)):
                if name and name in self.names:
                    raise self._left_out(name)
                raise DataError(
                    f"{self.origin} has no column {name!r}, which {other} has. "
                    f"The columns are {listed(self.names)}."
                )
            found.append(self._only(same, "have one name. Rename one."))
        return found

    def named(self, name: str) -> list[int]:
        """The columns in use that have this name, or else have it in another case."""
        name = tidy(name)
        alike = self._by_name.get(name.casefold(), [])
        return [at for at in alike if tidy(self.names[at]) == name] or alike

    @cached_property
    def _by_name(self) -> dict[str, list[int]]:
        columns: dict[str, list[int]] = {}
        for at in self.used:
            columns.setdefault(tidy(self.names[at]).casefold(), []).append(at)
        return columns

    def _left_out(self, name: str) -> DataError:
        return DataError(
            f"{self.origin}: the column {name!r} is needed, but is dropped or is not in the "
            "schema. Take it out of drop=, or add it to the schema."
        )

    def _only(self, found: list[int], complaint: str) -> int:
        if len(found) > 1:
            raise DataError(f"{self.origin}: {' and '.join(map(self.column, found))} {complaint}")
        return found[0]


def _is_index(body: list[Row], at: int) -> bool:
    cells = [row.cells[at].strip() for row in body if at < len(row.cells)]
    return all(class_name(cell).isdigit() or not is_number(cell) for cell in cells)
