"""Results go to standard output, in two columns, and notes to standard error."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from hushtorch.errors import DataWarning


def print_written(what: str, path: Path) -> None:
    print_line(what, f"written to {path}")


def print_line(title: str, text: str) -> None:
    print(f"{title:<12}{text}", flush=True)


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Prints each warning once, as one line."""
    from tqdm import tqdm

    shown = set()

    def show(message: Warning | str, *_: object) -> None:
        if (line := " ".join(str(message).split())) not in shown:
            shown.add(line)
            tqdm.write(f"Warning: {line}", file=sys.stderr)

    with warnings.catch_warnings(action="always", category=DataWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def note(text: str) -> None:
    """Tells of a choice that was made for the user."""
    print(text, file=sys.stderr, flush=True)
