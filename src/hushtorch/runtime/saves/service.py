"""A holder's side: a folder for each name, and in it a file for each generation."""

import contextlib
import fcntl
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from torch import Tensor

from hushtorch.errors import DataError, WorkerError
from hushtorch.protocols.alarm import Alarm, alarm_of, with_alarm
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.saves import file, messages
from hushtorch.runtime.saves.messages import SaveId, SaveListing, SaveSummary

FOLDER_VARIABLE, USUAL_FOLDER = "HUSHTORCH_SAVES", "hushtorch-saves"
MOST_BYTES = 1 << 36
_BLOCK = 4096
"""Each file or folder counts as at least this large, so the limit also bounds their number."""
_COMMITTED, _UNFINISHED = ".shares", ".partial"
_STEM = re.compile(r"(?!0{12})([0-9]{12})-([0-9a-f]{32})")


class Saves(Service):
    """The service for saves. Only without a fixed `folder` may the script name one."""

    def __init__(
        self, node: Node, folder: Path | None = None, most_bytes: int = MOST_BYTES
    ) -> None:
        super().__init__(messages.SaveRequest, self._handle)
        self._node, self._folder, self._most_bytes = node, folder, most_bytes

    def _handle(
        self, request: messages.SaveRequest, step: int, tensors: Sequence[Tensor]
    ) -> messages.SaveReply:
        messages.require_name(request.name)
        root = self._root(request.folder)
        try:
            with _locked(root, create=isinstance(request.action, messages.Write)):
                return self._do(request.action, root / request.name)
        except DataError as error:
            return messages.Damaged(f"the file of {request.name!r} on {self._node.id!r} {error}")
        except OSError as error:
            # An owner's paths are not shown to a coordinator.
            place = "its folder of saves" if self._folder else repr(str(root))
            raise WorkerError(
                f"worker {self._node.id!r} cannot use {place}: {error.strerror}"
            ) from error

    def _root(self, asked: str | None) -> Path:
        holder = self._node.id
        if self._folder is None:
            own = f"holder-{quote(holder, safe='')}" if isinstance(holder, str) else f"id-{holder}"
            return Path(asked or os.environ.get(FOLDER_VARIABLE) or USUAL_FOLDER, own)
        if asked is not None:
            raise WorkerError(
                f"worker {holder!r} keeps saves where its own config says: leave folder= out"
            )
        return self._folder

    def _do(self, action: messages.SaveAction, folder: Path) -> messages.SaveReply:
        match action:
            case messages.ListSaves():
                return SaveListing([*_files(folder, _COMMITTED)], bool(_files(folder, _UNFINISHED)))
            case messages.Write():
                self._write(action, folder)
            case messages.Commit():
                self._commit(action.save_id, folder)
            case messages.Discard():
                _discard(folder, action)
            case messages.Prune():
                _prune(folder, action.before)
            case messages.DescribeSave():
                with self._opened(folder, action.save_id) as (header, _):
                    return SaveSummary(header.holders, header.manifest, header.shapes)
            case messages.Restore():
                with self._opened(folder, action.save_id) as (header, opened):
                    saved = zip(action.ids, header.shapes, header.labels, strict=True)
                    for place, (new_id, shape, label) in enumerate(saved):
                        share = file.read_share(opened, shape).to(self._node.store.device)
                        if packed := header.alarms.get(place):
                            share = with_alarm(share, Alarm.from_bytes(packed))
                        self._node.restore(new_id, share, label)
        return None

    def _write(self, action: messages.Write, folder: Path) -> None:
        node, path = self._node, _path(folder, action.save_id, _UNFINISHED)
        shares = [node.view(ref) for ref in action.shares]
        shapes = [ref.shape for ref in action.shares]
        labels = [node.label_to_save(ref) for ref in action.shares]
        found = enumerate(alarm_of(node.shares[ref.id]) for ref in action.shares)
        alarms = {place: alarm.to_bytes() for place, alarm in found if alarm}
        header = file.SaveHeader(
            action.save_id, node.id, action.holders, action.manifest, shapes, labels, alarms
        )
        for leftover in _files(folder, _UNFINISHED).values():
            leftover.unlink()
        self._require_room(folder.parent, header.file_bytes())
        folder.mkdir(0o700, exist_ok=True)
        try:
            file.write(path, header, shares)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        _sync(folder, folder.parent, folder.parent.parent)

    def _require_room(self, root: Path, size: int) -> None:
        used = sum(max(each.lstat().st_size, _BLOCK) for each in root.rglob("*"))
        if used + max(size, _BLOCK) > self._most_bytes:
            raise WorkerError(
                f"worker {self._node.id!r} has no room for a save of {size:,} bytes: yours already "
                f"take {used:,} of the {self._most_bytes:,} that it allows. Remove one with "
                "sy.delete_save" + ", or ask its owner for more disk_mb" * bool(self._folder)
            )

    def _commit(self, save_id: SaveId, folder: Path) -> None:
        if save_id not in _files(folder, _UNFINISHED):
            raise WorkerError(
                f"another script is also saving {folder.name!r} on {self._node.id!r}: give each "
                "run a name of its own"
            )
        _path(folder, save_id, _UNFINISHED).rename(_path(folder, save_id, _COMMITTED))
        _sync(folder)

    @contextlib.contextmanager
    def _opened(self, folder: Path, save_id: SaveId) -> Iterator[tuple[file.SaveHeader, BinaryIO]]:
        if save_id not in _files(folder, _COMMITTED):
            raise DataError("was replaced while it was being loaded. Load it again.")
        with _path(folder, save_id, _COMMITTED).open("rb") as opened:
            header = file.read_header(opened)
            if header.holder != self._node.id:
                raise DataError(f"has the shares of {header.holder!r}. Give each holder its own.")
            if header.save_id != save_id:
                raise DataError(
                    "is from a different save than its name says. Put back the one that was "
                    "written with the other holders' files."
                )
            yield header, opened


def _path(folder: Path, save_id: SaveId, suffix: str) -> Path:
    return folder / f"{save_id.generation:012}-{save_id.token}{suffix}"


def _files(folder: Path, suffix: str) -> dict[SaveId, Path]:
    paths = sorted(folder.iterdir()) if folder.exists() else []
    return {
        SaveId(int(match[1]), match[2]): path
        for path in paths
        if path.suffix == suffix and (match := _STEM.fullmatch(path.stem))
    }


def _prune(folder: Path, before: SaveId | None) -> None:
    for suffix in (_COMMITTED, _UNFINISHED):
        for save_id, path in _files(folder, suffix).items():
            if before is None or save_id < before:
                path.unlink()
    _remove_if_empty(folder)


def _discard(folder: Path, action: messages.Discard) -> None:
    path = _path(folder, action.save_id, _UNFINISHED)
    if action.keeps_empty_file and path.exists():
        os.truncate(path, 0)
    else:
        path.unlink(missing_ok=True)
    _remove_if_empty(folder)


def _remove_if_empty(folder: Path) -> None:
    if folder.exists() and not any(folder.iterdir()):
        folder.rmdir()


@contextlib.contextmanager
def _locked(root: Path, create: bool) -> Iterator[None]:
    """Locks the folder, which several sessions or scripts may be using."""
    if create:
        root.mkdir(0o700, parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if root.exists():
            fcntl.flock(stack.enter_context(_descriptor(root)), fcntl.LOCK_EX)
        yield


def _sync(*folders: Path) -> None:
    """A file's name is on the disk only once its folder is."""
    for folder in folders:
        with _descriptor(folder) as descriptor:
            os.fsync(descriptor)


@contextlib.contextmanager
def _descriptor(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
