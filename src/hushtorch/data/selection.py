"""Which of a table's columns are the features, and which is the label."""

from collections.abc import Sequence
from dataclasses import dataclass

from hushtorch.data.columns import Column
from hushtorch.data.layout import TableLayout
from hushtorch.data.parts import LabelColumn
from hushtorch.data.raw_table import RawTable
from hushtorch.data.table_options import TableOptions
from hushtorch.errors import DataError


@dataclass(frozen=True)
class Selection:
    table: RawTable
    features: list[int]
    label: int | None

    @property
    def origin(self) -> str:
        return self.table.layout.origin

    @property
    def names(self) -> tuple[str, ...] | None:
        """The features' names, if the table has any."""
        names = self.table.layout.names
        return tuple(names[at] for at in self.features) if any(names) else None

    @property
    def label_column(self) -> LabelColumn | None:
        layout, at = self.table.layout, self.label
        if at is None:
            return None
        return LabelColumn(
            layout.names[at], layout.used.index(at), layout.names[at] or layout.column(at)
        )

    def column(self, position: int) -> Column:
        return self.table.columns[self.features[position]]


def select(table: RawTable, options: TableOptions, like: LabelColumn | None = None) -> Selection:
    """Given another table's label column, it takes the same one."""
    layout, label, columns = table.layout, options.label, options.columns
    if like is not None:
        label = _same_label(layout, like)
    if (encoding := options.encoded_as) is not None:
        columns = encoding.columns if any(encoding.columns) else None
        if label is None and encoding.label and layout.named(encoding.label):
            label = encoding.label
    elif options.schema is not None and columns is None:
        names = table.kept_of(options.schema, options.drop).names
        is_absent = not options.labelled and isinstance(label, str) and not layout.named(label)
        layout.matched(
            [each for each in names if not (is_absent and each == label)], [], "the schema"
        )
        label = None if is_absent else label
    features, label_at = _choose_columns(layout, label, options.labelled, columns)
    if encoding is not None:
        _require_count(layout, features, len(encoding.fields), options.labelled)
    elif options.schema is not None and columns is None:
        order = list(table.fields_of(options.schema))
        features.sort(key=order.index)
    return Selection(table, features, label_at)


def _same_label(layout: TableLayout, other: LabelColumn) -> str | int:
    if any(layout.names) and other.name:
        return other.name
    return layout.used[min(other.position, len(layout.used) - 1)] + 1


def _choose_columns(
    layout: TableLayout, label: str | int | None, labelled: bool, columns: Sequence[str] | None
) -> tuple[list[int], int | None]:
    label_at = layout.label_column(label)
    if label is None and label_at is not None and layout.names[label_at] in (columns or ()):
        label_at = None  # A feature, in spite of its name.
    if label_at is not None and label_at not in layout.used:
        raise DataError(
            f"{layout.origin}, {layout.column(label_at)} is empty, dropped or an index, not labels"
        )
    features = [at for at in layout.used if at != label_at]
    if columns is not None:
        features = layout.matched(columns, features)
    if labelled and label_at is None:
        spare = sorted(set(layout.used) - set(features))
        label_at = (spare or layout.used)[-1]
        features = [at for at in features if at != label_at]
    if columns is not None:
        _require_count(layout, features, len(columns), labelled)
    if not features:
        raise DataError(
            f"{layout.origin} has only one column, and needs features as well as labels. "
            "Separate them with commas, semicolons or tabs."
        )
    return features, label_at if labelled else None


def _require_count(layout: TableLayout, features: list[int], count: int, labelled: bool) -> None:
    if len(features) != count:
        raise DataError(
            f"{layout.origin} has {len(features)} features{' and a label' * labelled}, and the "
            f"training data has {count}. Give both the same columns."
        )
