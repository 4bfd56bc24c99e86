"""Picks the reader for a source, and numbers the classes of its splits alike."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from hushtorch.data import arrays, cifar, folders, idx, images, named, table_files
from hushtorch.data.catalogue import NAMES, SETS
from hushtorch.data.encoding import Encoding
from hushtorch.data.examples import Examples, Splits
from hushtorch.data.labels import as_targets, found_classes, given_classes, numbered
from hushtorch.data.parts import LabelColumn, Part, Parts
from hushtorch.data.pixels import Pixels, Transform
from hushtorch.data.schema import SchemaLike
from hushtorch.data.table import is_frame, require_pandas
from hushtorch.data.table_options import Dropped, TableOptions
from hushtorch.data.trees import FileTree
from hushtorch.errors import DataError, UsageError

Source = str | PathLike[str]


@dataclass(frozen=True)
class _ReadOptions:
    data_dir: Source | None
    transform: Transform
    table: TableOptions
    label_column: LabelColumn | None = None


def load(
    source: Source | Any,
    *,
    data_dir: Source | None = None,
    test: Source | Any = None,
    label: str | int | None = None,
    classes: Sequence[str] | None = None,
    image_size: int | None = None,
    decimal: str | None = None,
    labelled: bool = True,
    columns: Sequence[str] | None = None,
    drop: Dropped = None,
    schema: "SchemaLike | None" = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    task: str | None = None,
    encoded_as: Encoding | None = None,
) -> Splits:
    """Reads and checks a data set. Options that do not apply to the source are ignored.

    Args:
        source: One of `NAMES`, a table (CSV, Excel, Parquet or a DataFrame), a NumPy file, or a
            folder or zip of images.
        data_dir: Where named data sets are kept. By default the user's cache.
        test: A second source, for the test split.
        label: A table's label column: a name, or a number from 1.
        classes: The classes in the order of their numbers. By default they are sorted.
        image_size: Crops images to a square, and resizes them to this side.
        decimal: A table's decimal mark, "." or ",". By default the numbers show it.
        labelled: False reads inputs alone.
        columns: The only columns to read from a table as features, in order.
        drop: A table's columns to leave out, by name or number.
        schema: A Frictionless Table Schema, as a JSON file or a dict. The columns' types and
            categories then come from it, and every value is checked against it.
        encoding: A text file's encoding, such as "cp1252". By default UTF-8.
        sheet: A workbook's sheet: a name, or a number from 1. By default the first with a table.
        task: "regression" keeps the labels as floats. By default "classification".
        encoded_as: The `encoding` of the training examples, to encode these rows alike.

    Returns:
        The training set and the test set. Either may be None.

    Raises:
        DataError: The source is missing, damaged or ambiguous. The message says where.
        UsageError: An option cannot work.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("patients.csv").write_text("age,outcome\\n61,ill\\n35,well\\n")
        >>> sy.data.load("patients.csv", label="outcome").train
        Examples(2 of shape (1,), 2 classes)
    """
    if image_size is not None and (not isinstance(image_size, int) or image_size < 1):
        raise UsageError(f"image_size must be a whole number of pixels, not {image_size!r}")
    names = None if classes is None else given_classes(classes)
    table = TableOptions.of(
        label=label,
        labelled=labelled,
        decimal=decimal,
        columns=columns,
        classes=names,
        drop=drop,
        schema=schema,
        encoding=encoding,
        sheet=sheet,
        task=task,
        encoded_as=encoded_as,
    )
    options = _ReadOptions(data_dir, Transform(image_size), table)
    parts = _read(source, options)
    if test is not None:
        parts["test"] = _read_test(test, options, next(iter(parts.values())))
    first, *others = parts.values()
    for other in others:
        if other.inputs.shape != first.inputs.shape:
            raise DataError(
                f"the inputs of {other.origin} have shape {other.inputs.shape}, and those of "
                f"{first.origin} have {first.inputs.shape}. Give both the same columns, or for "
                "images set an image size."
            )
    names = names or found_classes(first, *others)
    examples = {split: examples_of(part, names, table) for split, part in parts.items()}
    return Splits(examples.get("train"), examples.get("test"))


def holds_a_data_set(folder: Path) -> bool:
    """Whether it has what `load` reads from a folder: images, idx files or CIFAR-10 batches."""
    if idx.find_files(folder) or idx.find_files(folder / "raw") or cifar.find_cifar(folder):
        return True
    return any(name.lower().endswith(images.SUFFIXES) for name in FileTree(folder).names())


def _read_test(source: Source, options: _ReadOptions, like: Part) -> Part:
    classes = options.table.classes or found_classes(like)
    table = replace(options.table, encoded_as=like.encoding, classes=classes, trusted=True)
    options = replace(options, table=table, label_column=like.label_column)
    if isinstance(like.inputs, Pixels | images.ImageFiles):
        transform = replace(like.inputs.transform, channels=like.inputs.shape[0])
        options = replace(options, transform=transform)
    parts = _read(source, options)
    return parts.get("test") or parts["train"]


def examples_of(part: Part, classes: tuple[str, ...], options: TableOptions) -> Examples:
    """Numbers the labels, or for regression keeps them as floats."""
    labels, is_regression = part.targets, options.task == "regression"
    if options.labelled and part.labels:
        if is_regression:
            labels = as_targets(part.labels, part.place)
        else:
            labels = numbered(part.labels, classes, part.place)
    rows = torch.arange(len(part.inputs))
    return Examples(
        () if is_regression else classes,
        labels,
        part.columns,
        part.inputs,
        part.place,
        rows,
        classes_are_inferred=not (is_regression or options.classes or part.classes),
        encoding=part.encoding,
        label=part.label_column.title if part.label_column else None,
    )


def _read(source: Source, options: _ReadOptions) -> Parts:
    if is_frame(source):
        return _read_table(source, options)
    if not isinstance(source, str | PathLike):
        kind = type(source).__name__
        raise UsageError(f"the source must be a name, a path or a pandas DataFrame, not a {kind}")
    if isinstance(source, str) and source in NAMES:
        data_dir = Path(options.data_dir or named.default_data_dir()).expanduser()
        labelled = options.table.labelled
        return named.read_named(source, data_dir, options.transform.size, labelled=labelled)
    path = Path(source).expanduser()
    try:
        if path.is_dir() and table_files.table_suffix(path) not in table_files.PARQUET:
            return _read_folder(path, options)
        if path.exists():
            return _read_file(path, options)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    close = difflib.get_close_matches(str(source).lower(), NAMES, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The named sets are {', '.join(NAMES)}."
    raise DataError(f"there is no file, folder or data set called {source}. {hint}")


def _read_folder(path: Path, options: _ReadOptions) -> Parts:
    transform, labelled = options.transform, options.table.labelled
    for folder in (path, path / "raw"):
        if name := named.recognise_idx(folder):
            return named.read_as(SETS[name], folder, transform.size, labelled=labelled)
        if idx.find_files(folder):
            return idx.read_idx(folder, transform, None, labelled=labelled)
    if found := cifar.find_cifar(path):
        return named.read_as(SETS["cifar10"], found, transform.size, labelled=labelled)
    return folders.read_folder(path, transform, labelled=labelled)


def _read_table(source: Any, options: _ReadOptions) -> Parts:
    require_pandas()
    from hushtorch.data.tables import read_examples

    table = options.table
    if is_frame(source):  # Its columns may be named by numbers, which then come before positions.
        label, *drop = (
            str(each) if each in source.columns.tolist() else each
            for each in (table.label, *table.drop)
        )
        table = replace(table, label=label, drop=tuple(drop))  # type: ignore[arg-type]
    return {"train": read_examples(source, table, options.label_column)}


def _read_file(path: Path, options: _ReadOptions) -> Parts:
    name, transform, labelled = path.name.lower(), options.transform, options.table.labelled
    label, trusted = (
        options.table.label,
        options.table.trusted or options.table.task == "regression",
    )
    if table_files.is_table(path):
        return _read_table(path, options)
    if name.endswith(arrays.SUFFIXES):
        return arrays.read_arrays(path, transform, label=label, labelled=labelled, trusted=trusted)
    if name.endswith(cifar.ARCHIVE_SUFFIXES):
        return named.read_as(SETS["cifar10"], path, transform.size, labelled=labelled)
    if name.endswith(".zip"):
        return folders.read_folder(path, transform, labelled=labelled)
    if name.endswith(images.SUFFIXES):
        return {"train": folders.read_image(path, transform, labelled=labelled)}
    raise DataError(
        f"{path}: {path.suffix} files cannot be read. Save a table as CSV, .xlsx or Parquet, and "
        "arrays as .npz. For idx files or CIFAR-10 batches, name their folder."
    )
