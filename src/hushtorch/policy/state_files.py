"""How the files of a state folder are written: privately, in turn, and so as to survive a crash."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from hushtorch.outputs import open_private


def open_for_worker(path: str | Path, flags: int) -> int:
    """An opener. What root makes, as in `sudo hushtorch approve`, goes to the folder's account."""
    try:
        descriptor = open_private(path, flags | os.O_EXCL)
    except FileExistsError:
        return open_private(path, flags)
    if os.geteuid() == 0:
        folder = Path(path).parent.stat()
        with contextlib.suppress(PermissionError):  # Some file systems have no owners.
            os.fchown(descriptor, folder.st_uid, folder.st_gid)
    return descriptor


def write_synced(file: BinaryIO, content: bytes) -> None:
    file.write(content)
    file.flush()
    os.fsync(file.fileno())


def replace_file(path: Path, content: bytes) -> None:
    """A crash leaves the old content or the new. The caller must hold a lock."""
    draft = path.with_name(f"{path.name}.draft")
    draft.unlink(missing_ok=True)
    with open(draft, "xb", opener=open_for_worker) as file:
        write_synced(file, content)
    draft.replace(path)


def sync_folder(folder: Path) -> None:
    """Returns once the names of its files are on disk."""
    with _opened(folder) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    with _opened(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def append_lines(file: BinaryIO, lines: bytes) -> None:
    """Starts a new line if a full disk has torn the last one. The caller must hold a lock."""
    size = os.fstat(file.fileno()).st_size
    is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
    write_synced(file, b"\n" * is_torn + lines)
