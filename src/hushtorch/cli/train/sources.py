"""The data that the flags name: the command's own files, or what owners host."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hushtorch import data
from hushtorch.cli.options import given
from hushtorch.cli.printing import note
from hushtorch.cli.train.settings import TrainFlags
from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Field
from hushtorch.data.table_files import is_table
from hushtorch.data.table_options import TableOptions
from hushtorch.deployment.connection import Cluster
from hushtorch.errors import DataError, UsageError
from hushtorch.tables.table import SharedTable
from hushtorch.training.hosted import (
    HostedDataset,
    common_label,
    is_for_analysis,
    is_typed,
    shared_tables,
)
from hushtorch.training.table_data import TableDataset
from hushtorch.training.targets import classes_of
from hushtorch.training.verified.claiming import allows_fit, note_budgets
from hushtorch.wording import listed
from hushtorch.zoo.weights import Weights

_READING = ("data_dir", "label", "image_size", "decimal", "drop", "schema", "encoding", "sheet")


def read_files(
    flags: TrainFlags, weights: Weights | None, classes: Sequence[str] | None
) -> data.Splits:
    encoding = weights.encoding if weights else None
    options: dict[str, Any] = given(flags, *_READING, "task") | {"test": flags.test_data}
    if encoding and flags.label in encoding.columns:
        raise UsageError(f"{flags.label!r} is an input of {flags.load}, so it cannot be the label")
    options |= {"classes": classes, "encoded_as": encoding}
    options["columns"] = _columns(flags, weights)
    if flags.task == "regression" and encoding and encoding.label and not flags.train:
        options.setdefault("label", encoding.label)  # Any spare column would pass for a number.
    try:
        return data.load(flags.source, labelled=not flags.unlabelled, **options)
    except DataError:
        is_told = flags.train or flags.test or flags.label or flags.unlabelled
        if is_told or not (weights and _has_no_labels(flags, weights)):
            raise
    note("The table has the columns that the weights take, and no labels.")
    return data.load(flags.source, labelled=False, **options | {"label": None})


def _has_no_labels(flags: TrainFlags, weights: Weights) -> bool:
    """Whether it is a table that lacks the weights' label, or has no column to spare."""
    encoding, path = weights.encoding, Path(flags.source).expanduser()
    if not (path.is_file() and is_table(path) and (encoding or weights.columns)):
        return False
    from hushtorch.data.raw_table import open_table

    options = TableOptions.of(**given(flags, "encoding", "sheet", "drop"))
    layout = open_table(path, options, is_lenient=True).layout
    if encoding and encoding.label:
        return not layout.named(encoding.label)
    return len(layout.used) == len(encoding.fields if encoding else weights.columns or ())


def goes_through_fit(flags: TrainFlags, cluster: Cluster | None) -> bool:
    """With --epsilon, or where owners would let the run leave unasked."""
    if flags.epsilon or not (cluster and flags.hosted and flags.suits_fit):
        return bool(flags.epsilon)
    listings = cluster.catalogue(flags.hosted).values()
    return allows_fit(listings) and is_for_analysis(listings, has_noise=False)


def open_hosted(
    flags: TrainFlags, cluster: Cluster, weights: Weights | None, classes: Sequence[str] | None
) -> HostedDataset | TableDataset:
    tags = [flags.hosted, *filter(None, [flags.join])]
    catalogues = [cluster.catalogue(tag) for tag in tags]
    listings = [each for found in catalogues for each in found.values()]
    encoding = weights.encoding if weights else None
    is_chosen = (
        flags.join or flags.label or flags.drop or flags.columns or flags.task == "regression"
    )
    uses_fit = goes_through_fit(flags, cluster)
    if flags.train and not uses_fit:
        note_budgets(catalogues[0])
    is_chosen = is_chosen or (uses_fit and is_for_analysis(listings, bool(flags.epsilon)))
    if not (is_chosen or any(map(is_typed, listings)) or (encoding and not encoding.is_plain)):
        columns, labelled = weights.columns if weights else None, not flags.unlabelled
        return HostedDataset(
            cluster, flags.hosted, columns=columns, classes=classes, labelled=labelled
        )
    if flags.join:
        tables = {"train": cluster.join(flags.hosted, flags.join, on=flags.on)}
    elif uses_fit:  # An analysis is of one split, so it holds out its own test rows.
        tables = {"train": cluster.table(flags.hosted)}
    else:
        tables = shared_tables(cluster, flags.hosted)
    first = tables["train"]
    known = encoding.label if encoding and encoding.label in first.columns else None
    label = flags.label or known or common_label(listings)
    tables = {split: _chosen(flags, weights, each, label) for split, each in tables.items()}
    if flags.unlabelled and label:
        tables, label = {split: each.drop(label) for split, each in tables.items()}, None
    found = TableDataset(tables, label, encoding, " joined with ".join(tags))
    found.checkpoint = flags.checkpoint if flags.resume else None
    if found.field:
        owners = [each for each in listings if each.label == label]
        _choose_classes(flags, found, classes or (owners[0].classes if owners else None))
    return found


def encoding_of(
    hosted: HostedDataset | TableDataset | None, examples: data.Examples, weights: Weights | None
) -> Encoding | None:
    """How raw rows become the model's inputs, if the data is a table."""
    if isinstance(hosted, TableDataset):
        return hosted.encoding
    if not (hosted and hosted.columns):
        return examples.encoding
    # The owners wrote no schema, so nothing binds the rows that the weights are used on later.
    fields = tuple(Field(name, is_required=True) for name in hosted.columns)
    numbers = Encoding(fields, (0.0,) * len(fields), is_inferred=True, label=examples.label)
    return (weights.encoding if weights else None) or numbers


def require_same_inputs(flags: TrainFlags, cluster: Cluster, columns: Sequence[str]) -> None:
    """Hosted weights keep their encoding private, so categories and flags could be misplaced."""
    assert flags.hosted_weights
    owner, tag = flags.hosted_weights
    listing = cluster.catalogue(tag).get(owner)
    if listing and listing.columns and [*listing.columns] != [*columns]:
        raise DataError(
            f"{flags.load} takes the inputs {listed(listing.columns)}, and the table gives "
            f"{listed(columns)}. Give it the schema that the model was trained with."
        )


def _columns(flags: TrainFlags, weights: Weights | None) -> Sequence[str] | None:
    """Weights that have an encoding name their columns in that."""
    return flags.columns or (weights.columns if weights and not weights.encoding else None)


def _chosen(
    flags: TrainFlags, weights: Weights | None, table: SharedTable, label: str | None
) -> SharedTable:
    table, columns = table.drop(*flags.drop or ()), _columns(flags, weights)
    return table[[*dict.fromkeys([*columns, *filter(None, [label])])]] if columns else table


def _choose_classes(flags: TrainFlags, table: TableDataset, named: Sequence[str] | None) -> None:
    """`named` is empty if the owners host the label for regression."""
    assert table.field
    name, kind = table.field.name, table.field.kind
    if flags.task == "regression" or (flags.task is None and named == ()):
        if kind == "category":
            raise UsageError(f"{name!r} is a category, so it cannot be the label of a regression")
        flags.task = "regression"
    elif classes := named or classes_of(table.field):
        table._use_classes(classes)
    else:
        raise UsageError(
            f"the label {name!r} is a {kind}, and which values occur is secret. Pass --task "
            "regression, or name them as in --classes 0,1."
        )
