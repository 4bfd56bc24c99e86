"""Writing files, tables and plots, and checking beforehand that they can be written."""

import contextlib
import csv
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hushtorch.errors import UsageError
from hushtorch.extras import require_extra

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def require_writable(path: Path) -> None:
    try:
        target = path.resolve()
        is_replaceable = not target.exists() or (not target.is_dir() and os.access(target, os.W_OK))
        is_writable = (
            is_replaceable and target.parent.is_dir() and os.access(target.parent, os.W_OK)
        )
    except (OSError, RuntimeError):  # Too long a name, or a loop of links.
        is_writable = False
    if not is_writable:
        raise UsageError(
            f"cannot write {str(path)!r}: name a file in a folder that you can write to"
        )


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write {str(path)!r}: {error.strerror}") from error


def open_private(path: str | Path, flags: int) -> int:
    """An opener for a file that only this user may read."""
    return os.open(path, flags, 0o600)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with writing(path), path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(map(_as_text, header))
        writer.writerows([_as_text(str(cell)) for cell in row] for row in rows)


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell such as =A1, but not one that starts with an apostrophe."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def require_plottable(path: Path, extra: str) -> None:
    """Checks this before the training, so that a long run does not fail at its end."""
    require_extra(extra, "matplotlib")
    from matplotlib.backend_bases import FigureCanvasBase

    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise UsageError(f"cannot plot to {str(path)!r}: end its name in .png, .svg or .pdf")
    require_writable(path)


def new_figure() -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(9, 3.6), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    with writing(path):
        figure.savefig(path, dpi=150)
