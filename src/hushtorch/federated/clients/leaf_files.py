"""LEAF's JSON files: where they are, and the users in them."""

import json
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from hushtorch.data.labels import class_name
from hushtorch.data.parts import reading
from hushtorch.data.unread import warn_of_unread
from hushtorch.errors import DataError, DataWarning
from hushtorch.federated.clients.files import SETS, entries_of, files_in, others_in
from hushtorch.federated.clients.samples import quoted_clients
from hushtorch.wording import listed

_UNSPLIT = ("rem_user_data", "sampled_data", "all_data", ".")  # LEAF's stages, the latest first.
_USER_KEY = re.compile(r'"((?:[^"\\]|\\.){0,200})"\s*:\s*\{')


@dataclass(frozen=True)
class User:
    path: Path
    id: str
    x: list[Any]
    y: list[Any]
    hierarchy: str | None
    miscount: str | None
    """How its entry in "num_samples" is wrong, if it is."""

    def error(self, cause: str, sample: int | None = None) -> DataError:
        which = "" if sample is None else f", sample {sample + 1}"
        return DataError(f"{self.path}, user {self.id!r}{which}: {cause}")


def find_files(path: Path) -> tuple[Path, dict[str, list[Path]]]:
    """The data folder, and each set's files. Those that are in no set are under ""."""
    if path.is_file():
        return path.parent.parent, {"": [path]}
    for folder in (path / "data", path):
        if sets := {name: files for name in SETS if (files := files_in(folder / name, ".json"))}:
            return folder, sets
        for stage in _UNSPLIT:
            if files := files_in(folder / stage, ".json"):
                return files[0].parent.parent, {"": files}
    return path, {}


def warn_of_other_files(path: Path, folder: Path, files: dict[str, list[Path]]) -> None:
    """Warns of the files beside the JSON files, and of folders of JSON that LEAF does not make."""
    if path.is_file():
        return
    found = [file for paths in files.values() for file in paths]
    folders = [found[0].parent] if "" in files else [folder / name for name in SETS]
    others = others_in(path, folders, found)
    if "" not in files:
        strays = (each for each in entries_of(folder) if each.name not in (*SETS, *_UNSPLIT))
        others += [f"{each.relative_to(path)}/" for each in strays if files_in(each, ".json")]
    warn_of_unread(path, others, "LEAF's files end in .json, and are in train, test or val.")


def nothing_found(path: Path) -> DataError:
    if not path.is_dir():
        return DataError(f"there is no file or folder called {path}")
    with reading(path, "a folder"):
        inside = [each for each in sorted(path.iterdir()) if each.is_dir()]
    if sets := [each.name for each in inside if find_files(each)[1]]:
        return DataError(f"{path} is not a set itself. Name one of those in it: {listed(sets)}.")
    return DataError(f"{path} has no JSON files, as in data/train/*.json and data/test/*.json")


def read_users(files: list[Path]) -> Iterator[User]:
    """Yields the users, with only one file in memory at a time."""
    seen: dict[str, Path] = {}
    for path in files:
        for user in _users(path, _parsed(path)):
            if user.id in seen:
                raise user.error(f"this user is also listed in {seen[user.id]}. Keep one of them.")
            seen[user.id] = path
            yield user


def _parsed(path: Path) -> Any:
    with reading(path, "JSON in UTF-8"):
        content = path.read_bytes()
        try:
            return msgspec.json.decode(content)
        except ValueError:
            return _parsed_slowly(path, content)


def _parsed_slowly(path: Path, content: bytes) -> Any:
    """Python's own parser says where the fault is, and lets NaN through to be named later."""
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        keys = _USER_KEY.findall(error.doc, max(error.doc.find('"user_data"'), 0), error.pos)
        user = f", in or after user {keys[-1]!r}" if keys[1:] else ""
        raise DataError(
            f"{path}, line {error.lineno}, column {error.colno}{user}: the JSON is broken or cut "
            f"short ({error.msg}). Correct it, or replace it with a good copy."
        ) from None


def _users(path: Path, content: Any) -> Iterator[User]:
    if not isinstance(content, dict) or not isinstance(data := content.get("user_data"), dict):
        raise DataError(
            f'{path} is not in LEAF\'s format, which has "users", "num_samples" and "user_data"'
        )
    written = content.get("users", [*data])
    if not isinstance(written, list):
        raise DataError(f'{path}: "users" must be a list of ids')
    # The keys of user_data are text even where the listed ids are numbers.
    ids = [str(each) if str(each) in data else class_name(each) for each in written]
    counts, groups = (
        _parallel(path, content, key, ids, [*data]) for key in ("num_samples", "hierarchies")
    )
    for user_id, count, group in zip(ids, counts, groups, strict=True):
        entry = data.get(user_id)
        x, y = (entry.get(key) if isinstance(entry, dict) else None for key in "xy")
        group = ",".join(map(str, group)) if isinstance(group, list) else group
        if not isinstance(x, list) or not isinstance(y, list):
            raise DataError(f'{path}, user {user_id!r}: user_data has no lists "x" and "y" for it')
        is_counted = count is None or class_name(count) == str(len(x))
        miscount = None if is_counted else f"says {count!r:.20}, and there are {len(x)}"
        user = User(path, user_id, x, y, None if group is None else str(group), miscount)
        if len(x) != len(y):
            raise user.error(f"x has {len(x)} samples, and y has {len(y)}")
        yield user
    if unlisted := sorted(data.keys() - set(ids)):
        notice = f'{path}: skipped {quoted_clients(unlisted)}, in "user_data" but not in "users"'
        warnings.warn(notice, DataWarning, stacklevel=2)


def _parallel(
    path: Path, content: dict[str, Any], key: str, ids: list[str], stored: list[str]
) -> list[Any]:
    """A list's entry for each of the ids. `stored` are the keys of "user_data"."""
    values = content.get(key) or [None] * len(ids)
    if not isinstance(values, list):
        raise DataError(f'{path}: "{key}" must be a list, with one entry for each user')
    if len(ids) < len(values) == len(stored):
        # LEAF's earlier split drops users with one sample from "users", but not from this list.
        by_user = dict(zip(stored, values, strict=True))
        return [*map(by_user.get, ids)]
    if len(values) != len(ids):
        lacking = f", so user {ids[len(values)]!r} has none" if len(values) < len(ids) else ""
        raise DataError(f'{path}: "{key}" has {len(values)} entries for {len(ids)} users{lacking}')
    return values
