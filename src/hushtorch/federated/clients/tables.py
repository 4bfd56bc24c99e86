"""Clients from tables: a folder with a file for each, or one file with a column that names them."""

from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from hushtorch.data.labels import checked_labels, found_classes, given_classes
from hushtorch.data.loading import examples_of
from hushtorch.data.parts import Part
from hushtorch.data.schema import SchemaLike
from hushtorch.data.table import require_pandas
from hushtorch.data.table_files import SUFFIXES, stem
from hushtorch.data.table_options import Dropped, TableOptions
from hushtorch.data.unread import unread_notice, warn_of_unread
from hushtorch.errors import DataError
from hushtorch.federated.clients.clients import Clients
from hushtorch.federated.clients.files import SETS, others_in
from hushtorch.federated.clients.partitioning import partition
from hushtorch.federated.clients.sources import inferred_by
from hushtorch.federated.clients.table_folders import find_tables

_WHAT_IS_READ = (
    f"A client is a table ({', '.join(SUFFIXES)}), in the folder itself or else in its train, test "
    "and val folders. One that is not in UTF-8 needs encoding=."
)


def load_csv_folder(
    path: str | PathLike[str],
    *,
    label: str | int | None = None,
    classes: Sequence[str] | None = None,
    decimal: str | None = None,
    split: float | None = None,
    by: str = "sample",
    seed: int = 0,
    drop: Dropped = None,
    columns: Sequence[str] | None = None,
    schema: "SchemaLike | None" = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    task: str | None = None,
) -> Clients:
    """Makes a client of each table in a folder. A `DataWarning` names the files that it skips.

    Args:
        path: A folder of tables, or of train, test and val folders of them.
        label: As in `data.load`.
        classes: As in `data.load`.
        decimal: As in `data.load`.
        split: If there is no test folder, the fraction to set aside for testing.
        by: "sample" or "user", as in `Clients.split`.
        seed: Fixes the split.
        drop: As in `data.load`.
        columns: As in `data.load`.
        schema: As in `data.load`. Without one, the categories are found in all clients' rows.
        encoding: As in `data.load`.
        sheet: As in `data.load`.
        task: As in `data.load`.

    Returns:
        The clients, named after their files. All have the same features.

    Raises:
        DataError: If there are no tables, one is malformed, or their columns differ.
    """
    options = TableOptions.of(
        label=label,
        classes=None if classes is None else given_classes(classes),
        decimal=decimal,
        drop=drop,
        columns=columns,
        schema=schema,
        encoding=encoding,
        sheet=sheet,
        task=task,
    )
    path = Path(path).expanduser()
    files = find_tables(path, encoding=encoding)
    found = [file for paths in files.values() for file in paths]
    others = others_in(path, [path, *(path / name for name in SETS)], found)
    if not files:
        cause = "has no CSV files" if path.is_dir() else "is not a folder"
        if notice := unread_notice(others, _WHAT_IS_READ):
            raise DataError(f"{path} {cause}: {notice}")
        raise DataError(f"{path} {cause}. Name a folder with one CSV file for each client.")
    warn_of_unread(path, others, _WHAT_IS_READ)
    require_pandas()
    from hushtorch.federated.clients.table_parts import read_files

    parts = read_files(found, options)
    if not any(file in parts for file in files["train"]):
        raise DataError(f"{path}: no client has any samples to train on")
    names = options.classes or _classes([*parts.values()])
    examples = {file: examples_of(part, names, options) for file, part in parts.items()}
    pairs = {
        name: {
            stem(file): examples[file].batch(torch.arange(len(examples[file])))
            for file in paths
            if file in parts
        }
        for name, paths in files.items()
    }
    first = next(iter(examples.values()))
    clients = Clients(
        pairs["train"],
        pairs.get("test"),
        val=pairs.get("val"),
        class_names=names or None,
        columns=first.columns,
        inferred=inferred_by(first),
        encoding=first.encoding,
    )
    return clients if split is None else clients.split(split, by, seed)


def load_csv(
    path: str | PathLike[str] | Any,
    column: str | int,
    *,
    label: str | int | None = None,
    classes: Sequence[str] | None = None,
    decimal: str | None = None,
    drop: Dropped = None,
    columns: Sequence[str] | None = None,
    schema: "SchemaLike | None" = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    task: str | None = None,
) -> Clients:
    """Makes a client of each distinct value in one column of a table.

    Args:
        path: A table with a header: a CSV, Excel or Parquet file, or a DataFrame.
        column: The column's name, or its number from 1. It is not used as a feature.
        label: As in `data.load`.
        classes: As in `data.load`.
        decimal: As in `data.load`.
        drop: As in `data.load`.
        columns: As in `data.load`.
        schema: As in `data.load`. Without one, the categories are found in all clients' rows.
        encoding: As in `data.load`.
        sheet: As in `data.load`.
        task: As in `data.load`.

    Returns:
        The clients, whose ids are the column's texts.

    Raises:
        DataError: If the table is malformed, or the column is missing or has an empty cell.
    """
    options = TableOptions.of(
        label=label,
        classes=None if classes is None else given_classes(classes),
        decimal=decimal,
        drop=drop,
        columns=columns,
        schema=schema,
        encoding=encoding,
        sheet=sheet,
        task=task,
    )
    require_pandas()
    from hushtorch.federated.clients.table_parts import read_keyed

    part, keys = read_keyed(path, column, options)
    examples = examples_of(part, options.classes or found_classes(part), options)
    return partition(examples, by="column", column=keys)


def _classes(parts: list[Part]) -> tuple[str, ...]:
    """Checks the labels of all the files together, as two files may spell one class differently."""
    if parts[0].classes is not None:
        return parts[0].classes
    found = [(part, label) for part in parts for label in dict.fromkeys(part.labels or ())]

    def place(index: int) -> str:
        part, label = found[index]
        return part.place((part.labels or []).index(label))

    labels = checked_labels([label for _, label in found], place, trusted=False)
    return found_classes(replace(parts[0], labels=labels))
