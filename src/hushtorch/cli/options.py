"""Declaring and checking flags, alike for every command."""

import argparse
import contextlib
import csv
import itertools
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from hushtorch.errors import UsageError

LABEL_HINT = "; to choose another, pass --label"


class FlagGroup:
    def __init__(self, parser: argparse.ArgumentParser, title: str) -> None:
        self._group = parser.add_argument_group(title)

    def option(self, name: str, type: Any, metavar: str | None, help: str, **more: Any) -> None:
        if more.get("default"):
            help += " (default: %(default)s)"
        self._add(name, help, type=type, metavar=metavar, **more)

    def switch(self, name: str, help: str) -> None:
        self._add(name, help, action="store_true")

    def _add(self, name: str, help: str, also: Sequence[str] = (), **more: Any) -> None:
        self._group.add_argument(f"--{name}", *also, help=help, **more)
        if "-" in name:
            self._group.add_argument(f"--{name.replace('-', '_')}", help=argparse.SUPPRESS, **more)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def require_at_least(least: int, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not least <= value < math.inf:
            raise UsageError(f"{flag(name)} must be at least {least}, not {value}")


def add_table_flags(add: FlagGroup) -> None:
    add.option("label", str, "COLUMN", "the column of a table that has the labels")
    add.option("drop", column_names, "A,B,...", "a table's columns to leave out", action="extend")
    add.option("columns", column_names, "A,B,...", "its only columns to use", action="extend")
    text = "regression predicts a number (default: classification)"
    add.option("task", str, "TASK", text, choices=["classification", "regression"])
    add.option("schema", Path, "FILE", "a table's types and categories, as from `hushtorch schema`")
    add.option("sheet", str, "NAME", "a workbook's sheet, by its name or its number from 1")
    add.option("encoding", str, "NAME", "a text file's encoding, such as cp1252 (default: UTF-8)")
    add.option("decimal", str, "MARK", "a table's decimal mark: . or ,", choices=[".", ","])


def column_names(text: str) -> list[str]:
    """Separated by commas, as in a CSV file: a name that has one goes in quotation marks."""
    cells = next(csv.reader([text.replace("\n", ",").replace("\r", "")], skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def class_names(text: str) -> tuple[str, ...]:
    names = tuple(column_names(text))
    if len(names) < 2 or len(set(names)) < len(names) or "" in names:
        raise UsageError(f"--classes needs two or more different names with commas, not {text!r}")
    return names


def class_weight(text: str) -> Literal["balanced"] | list[float]:
    if text == "balanced":
        return "balanced"
    with contextlib.suppress(ValueError):
        weights = [*map(float, text.split(","))]
        if all(0 < each < math.inf for each in weights):
            return weights
    raise UsageError(f"--class-weight is balanced, or numbers above 0 as in 1,5, not {text!r}")


def given(options: object, *names: str) -> dict[str, Any]:
    """The flags that were passed, so that the library's defaults stand for the others."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise UsageError(f"{flag(name)} must be a number above 0, not {value}")


def require_below(end: int, **values: float) -> None:
    for name, value in values.items():
        if not 0 <= value < end:
            raise UsageError(f"{flag(name)} must be at least 0 and below {end}, not {value}")


def require_no_overwrite(files: Mapping[str, str | Path], outputs: Collection[str]) -> None:
    """`files` has the outputs first. Only --save may replace an input, that of --load."""
    for first, second in itertools.combinations(files, 2):
        is_same = os.path.realpath(files[first]) == os.path.realpath(files[second])
        if is_same and first in outputs and (first, second) != ("save", "load"):
            raise UsageError(f"{flag(first)} would overwrite the file of {flag(second)}")
