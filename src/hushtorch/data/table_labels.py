"""Reads a table's label column as classes, and refuses what would become one by accident."""

import warnings

from hushtorch.data.columns import Column
from hushtorch.data.footers import SUMMARY
from hushtorch.data.gaps import GAPS
from hushtorch.data.labels import REGRESSION_FIX, checked_labels, class_name, whole_classes
from hushtorch.data.raw_table import RawTable
from hushtorch.data.schema import Field
from hushtorch.errors import DataError, DataWarning

MISSING_LABEL = "the label is missing (CELL). Fill it in, or delete the row."
_MOST_USUAL_CLASSES = 30
_MOST_STATED_CLASSES = 1000


def read_classes(
    table: RawTable, at: int, field: Field | None, trusted: bool
) -> tuple[list[str], tuple[str, ...] | None]:
    """Each row's class, and all the classes if the schema's field states them."""
    column, stated = table.columns[at], None
    if field is not None:
        ((values, gaps),) = table.typed([(at, field)])
        column.require_none(gaps, MISSING_LABEL)
        stated = _stated_classes(field)
        if stated and field.kind != "integer":
            return [stated[index] for index in values.tolist()], stated
        if field.kind == "integer":
            return checked_labels(values.tolist(), column.place, trusted=True), stated
    cells, indices = column.distinct
    labels = checked_labels([cells[i] for i in indices.tolist()], column.place, trusted=trusted)
    if not trusted:
        _check_ends(labels, table)
        _warn_of_a_quantity(labels, column)
    return labels, stated


def _stated_classes(field: Field) -> tuple[str, ...] | None:
    low, high = field.minimum, field.maximum
    if field.kind == "category":
        names = tuple(map(class_name, field.levels))
        return names if len(set(names)) == len(names) else field.levels
    if field.kind == "boolean":
        return "False", "True"
    if field.kind != "integer" or low is None or high is None or high - low > _MOST_STATED_CLASSES:
        return None
    return whole_classes(range(int(low), int(high) + 1))


def _check_ends(labels: list[str], table: RawTable) -> None:
    """A class with one example, at either end, may not be a class at all."""
    first, last = labels[0], labels[-1]
    if not any(table.layout.names) and not first.lstrip("-").isdigit():
        others_repeat = len(labels) > 3 * len(set(labels))
        has_gaps = any(column.rows(slice(1)).among(GAPS)[0] for column in table.columns)
        if labels.count(first) == 1 and others_repeat and not has_gaps:
            raise DataError(
                f"{table.place(0)} may be a header or data, as no other row has the label "
                f"{first!r}. Give the table a header of words, or list the classes."
            )
    if labels.count(last) > 1:
        return
    place = table.place(len(labels) - 1)
    fix = "Correct or delete the row, or list the classes if it is one of them."
    if SUMMARY.fullmatch(last):
        raise DataError(f"{place}: {last!r} looks like a sum of the rows above. {fix}")
    longer = [name for name in labels if name.startswith(last) and name != last]
    if longer and not longer[0][-1].isdigit() and not table.ends_a_line:
        raise DataError(f"{place}: {last!r} looks like {longer[0]!r} cut short. {fix}")


def _warn_of_a_quantity(labels: list[str], column: Column) -> None:
    """Whole numbers may be classes, however many there are, so this is not an error."""
    names = set(labels)
    if len(names) <= _MOST_USUAL_CLASSES or not labels[0].lstrip("-").isdigit():
        return
    numbers = [int(name) for name in names]
    if max(numbers) - min(numbers) >= len(numbers) or len(labels) < 2 * len(names):
        warnings.warn(
            f"the label, {column.title}, has {len(names):,} different numbers from {min(numbers)} "
            f"to {max(numbers)}, and each is read as a class. {REGRESSION_FIX}",
            DataWarning,
            stacklevel=2,
        )
