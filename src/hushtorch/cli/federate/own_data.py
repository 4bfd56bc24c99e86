"""Clients from the user's own function, or from a file of tokens."""

import contextlib
import os
import re
import zipfile
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from hushtorch import data
from hushtorch import federated as fl
from hushtorch.cli.federate import specs
from hushtorch.cli.options import flag, given
from hushtorch.cli.user_code import import_object, reporting
from hushtorch.data.token_labels import LABELS
from hushtorch.data.tokens import read_tokens
from hushtorch.errors import DataError, UsageError

PARTITIONING = ("partition", "clients", "alpha", "shards", "column")
_FUNCTION = re.compile(r"([\w.]+|.+\.py):[\w.]+")
_INPUT_IDS = "input_ids"
_TEST_NAMES = ("test", "validation", "val")


def is_function(source: str) -> bool:
    return bool(_FUNCTION.fullmatch(source)) and not os.path.lexists(source)


def has_tokens(path: Path) -> bool:
    """The usual reader reports a file that cannot be opened."""
    with (
        contextlib.suppress(OSError, ValueError, zipfile.BadZipFile),
        zipfile.ZipFile(path) as file,
    ):
        return f"{_INPUT_IDS}.npy" in file.namelist()
    return False


def partition_kind(options: Namespace) -> str:
    by: str = options.partition or ("column" if options.column else "iid")
    for name, owner in {"alpha": "dirichlet", "shards": "shards", "column": "column"}.items():
        if getattr(options, name) is not None and by != owner:
            raise UsageError(f"{flag(name)} goes with --partition {owner}")
    if by == "column":
        if options.column is None:
            raise UsageError(
                "--partition column needs --column, the one that names each row's client"
            )
        for name in given(options, "clients", "test_data"):
            raise UsageError(
                f"{flag(name)} does not go with --column, whose values are the clients"
            )
    return by


def from_tokens(options: Namespace) -> fl.Clients:
    by = partition_kind(options)
    train, test = (
        None if path is None else _labelled(read_tokens(Path(path).expanduser()), path)
        for path in (options.data, options.test_data)
    )
    return _partitioned(options, by, train, test)


def from_function(options: Namespace) -> fl.Clients:
    by = partition_kind(options)
    if not callable(function := import_object(options.data)):
        raise UsageError(
            f"{options.data} is a {type(function).__name__}: name a function that returns the data"
        )
    torch.manual_seed(options.seed)  # Under torchrun, each process must make the same data.
    with reporting(f"{options.data} failed"):
        made = function()
    with reporting(f"cannot read what {options.data} returned"):
        if (whole := _one_data_set(made, options.data)) is not None:
            return _partitioned(options, by, *whole)
        for name in given(options, *PARTITIONING):
            raise UsageError(f"{flag(name)} does not apply to {options.data}, which gives clients")
        return made if isinstance(made, fl.Clients) else _with_inferred_classes(fl.Clients(made))


def _one_data_set(made: Any, source: str) -> tuple[Any, Any] | None:
    """Its training part and any test part, or None if it is divided by client already."""
    if isinstance(made, data.Splits):
        return made.train, made.test
    if not isinstance(made, Mapping):
        if not (hasattr(made, "__len__") and hasattr(made, "__getitem__")):
            raise UsageError(
                f"{source} returned a {type(made).__name__}. It must return fl.Clients, a dict of "
                "each client's data set, or one data set that has a length and items by index."
            )
        return made, None
    if isinstance(made, fl.Clients):
        return None
    if LABELS in made or _INPUT_IDS in made:
        return _labelled(made, source), None
    if "train" not in made:
        return None
    if others := [str(name) for name in made if name not in ("train", *_TEST_NAMES)]:
        raise UsageError(
            f"{source} returned a dict with 'train' and {others[0]!r}, which may be splits or "
            'clients. Return only "train" and "test", or else fl.Clients(the dict).'
        )
    return made["train"], next((made[name] for name in _TEST_NAMES if name in made), None)


def _labelled(arrays: Mapping[str, Any], source: object) -> Mapping[str, Any]:
    if LABELS not in arrays:
        raise DataError(
            f'{source} has no "{LABELS}". Give the targets that name. For a causal language model '
            "they are a copy of input_ids, with -100 for the padding."
        )
    return arrays


def _partitioned(options: Namespace, by: str, train: Any, test: Any) -> fl.Clients:
    settings = given(options, "clients", "alpha", "shards", "seed")
    if options.collate_fn:
        settings["collate_fn"] = specs.function(options.collate_fn)
    if (column := options.column) is not None and isinstance(train, Mapping):
        if column not in train:
            raise UsageError(f"{options.data} has no {column!r}. It has {', '.join(train)}.")
        train = dict(train)
        settings["column"] = train.pop(column)  # The model must not get it as an argument.
        if isinstance(test, Mapping) and column in test:
            test = dict(test)
            settings["test_column"] = test.pop(column)
    elif column is not None:
        settings["column"] = int(column) - 1 if column.isdecimal() and int(column) else column
    return _with_inferred_classes(fl.partition(train, by=by, test=test, **settings))


def _with_inferred_classes(clients: fl.Clients) -> fl.Clients:
    """So that a private run warns that their number came from the labels."""
    if clients.classes and not clients.class_names:
        clients.inferred = (*clients.inferred, "classes")
    return clients
