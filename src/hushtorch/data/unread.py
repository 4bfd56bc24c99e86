"""Says which files in a folder a reader has left out, so that no data goes missing in silence."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from hushtorch.errors import DataWarning
from hushtorch.wording import listed

_NEVER_DATA = re.compile(
    r"(readme|licen[cs]e|copying)\b.*|thumbs\.db|desktop\.ini|__macosx|__pycache__", re.IGNORECASE
)
_SPREADSHEETS = (".xlsb", ".ods", ".numbers")


def unread_notice(names: Iterable[str], what_is_read: str) -> str | None:
    """`names` are paths within one folder. None if none of them could be data."""
    names = [name for name in names if not _NEVER_DATA.fullmatch(Path(name).name)]
    if not names:
        return None
    has_sheets = any(name.lower().endswith(_SPREADSHEETS) for name in names)
    return (
        f"did not read {listed(names)}. {what_is_read}{' Save a spreadsheet as CSV.' * has_sheets}"
    )


def warn_of_unread(folder: Path, names: Iterable[str], what_is_read: str) -> None:
    if notice := unread_notice(names, what_is_read):
        warnings.warn(f"{folder}: {notice}", DataWarning, stacklevel=3)
