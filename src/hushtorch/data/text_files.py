"""Opens a user's text file, which may be compressed. Its encoding is stated, and never guessed."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from hushtorch.data.parts import reading
from hushtorch.errors import DataError, UsageError

ENCODING_FIX = (
    "Save it as UTF-8, or name its encoding with encoding= (--encoding on the command): "
    '"cp1252" for Windows in Western Europe and the Americas, "utf-16" for Excel\'s Unicode text, '
    'or another, such as "cp1250", "cp1251" or "gbk".'
)


def zipped_files(path: Path) -> list[str]:
    """The files in a zip, without those that macOS adds."""
    with reading(path, "a zip file"), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    return [name for name in names if name[-1:] != "/" and Path(name).name[:1] != "."]


def _unzipped(path: Path, mode: str) -> Any:
    if len(names := zipped_files(path)) != 1:
        raise DataError(f"{path} holds {len(names)} files. Unpack it, and name the table.")
    with zipfile.ZipFile(path) as archive:
        return archive.open(names[0])


COMPRESSIONS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zip": _unzipped,
}


@contextmanager
def open_text(path: Path, encoding: str | None, kind: str) -> Iterator[TextIO]:
    """Line endings are left as they are. `kind` says what the file should be, for errors."""
    with reading(path, kind), COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
        try:
            text = io.TextIOWrapper(file, encoding or "utf-8-sig", newline="")
        except (LookupError, TypeError):
            raise UsageError(
                f'encoding must be a name such as "utf-8" or "cp1252", not {encoding!r:.60}'
            ) from None
        try:
            yield text
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f", near {error.object[max(error.start - 12, 0) : error.end + 8]!r}"
            raise DataError(
                f"{path} is not in {encoding or 'UTF-8'}{near}. {ENCODING_FIX}"
            ) from None
