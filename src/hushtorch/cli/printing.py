"""Results go to standard output, in two columns, and notes to standard error."""

import sys
from pathlib import Path


def print_written(what: str, path: Path) -> None:
    print_line(what, f"written to {path}")


def print_line(title: str, text: str) -> None:
    print(f"{title:<12}{text}", flush=True)


def note(text: str) -> None:
    """Tells of a choice that was made for the user."""
    print(text, file=sys.stderr, flush=True)
