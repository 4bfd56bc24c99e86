"""Reads a TOML file into typed tables, with errors that name the file, the key and the fix."""

import contextlib
import difflib
import re
import tomllib
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import msgspec
from msgspec import inspect

from hushtorch.errors import ConfigError

_Table = TypeVar("_Table", bound=msgspec.Struct)
_MOST_BYTES = 1 << 20
_BARE_KEY = re.compile(r"[A-Za-z0-9_-]+")


class TomlFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.absolute().parent

    def read(self, kind: type[_Table], version: int) -> _Table:
        content = self._parse()
        if isinstance(content.get("version"), int) and not 1 <= content["version"] <= version:
            self.refuse(
                "version",
                f"this hushtorch reads versions up to {version}, not {content['version']!r}. Write "
                f"version = {version}, or upgrade hushtorch if the file is from a later one.",
            )
        return self._table(content, kind, "")

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise ConfigError(f"{self.path}: {key}: {problem}")

    @contextlib.contextmanager
    def at(self, key: str) -> Iterator[None]:
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"{self.path}: {key}: {error}") from None

    def _parse(self) -> dict[str, Any]:
        try:
            with self.path.open("rb") as file:
                content = file.read(_MOST_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"cannot read {self.path}: {error.strerror}") from None
        if len(content) > _MOST_BYTES:
            raise ConfigError(f"{self.path} is past the limit of 1 MiB. Is it the right file?")
        try:
            return tomllib.loads(re.sub("\r\n?", "\n", content.decode("utf-8-sig")))
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise ConfigError(
                f"{self.path}, line {line} is not in UTF-8, as TOML must be. Save it as UTF-8."
            ) from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(
                f"{self.path} is not valid TOML: {error}. Text needs straight quotes, a path "
                "with backslashes needs 'single' ones, and pasted spaces may need retyping."
            ) from None

    def _table(self, content: Any, kind: type[_Table], prefix: str) -> _Table:
        self._require_table(content, prefix)
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        for key in [key for key in content if key not in fields]:
            close = difflib.get_close_matches(key, fields, 1)
            fix = f"Did you mean {close[0]}?" if close else f"Here, use {', '.join(fields)}."
            self.refuse(joined(prefix, key), f"there is no such key. {fix}")
        for key in [key for key, field in fields.items() if field.required and key not in content]:
            wanted = _describe(inspect.type_info(fields[key].type))
            self.refuse(joined(prefix, key), f"it is missing. Add it, as {wanted}.")
        return kind(
            **{k: self._value(content[k], fields[k].type, joined(prefix, k)) for k in content}
        )

    def _value(self, value: Any, kind: Any, key: str) -> Any:
        is_optional = type(None) in typing.get_args(kind)
        for each in typing.get_args(kind) if is_optional else [kind]:
            if isinstance(each, type) and issubclass(each, msgspec.Struct):
                return self._table(value, each, key)
        if typing.get_origin(kind) is dict:
            self._require_table(value, key)
            inner = typing.get_args(kind)[1]
            return {name: self._value(value[name], inner, joined(key, name)) for name in value}
        try:
            return msgspec.convert(value, kind, dec_hook=self._path)
        except msgspec.ValidationError:
            self.refuse(key, f"write {_describe(inspect.type_info(kind))}, not {value!r:.60}")

    def _require_table(self, content: Any, key: str) -> None:
        if not isinstance(content, dict):
            self.refuse(key, f"write a table, under the line [{key}], not {content!r:.60}")

    def _path(self, kind: type, text: Any) -> Path:
        if not isinstance(text, str) or not text or "\0" in text:
            raise TypeError
        with contextlib.suppress(RuntimeError):  # There is no such user.
            return self.folder / Path(text).expanduser()
        return self.folder / text


def joined(prefix: str, key: str) -> str:
    shown = key if _BARE_KEY.fullmatch(key) else repr(key)
    return f"{prefix}.{shown}" if prefix else shown


def _describe(kind: inspect.Type) -> str:
    match kind:
        case inspect.UnionType():
            others = (each for each in kind.types if not isinstance(each, inspect.NoneType))
            return " or ".join(map(_describe, others))
        case inspect.LiteralType():
            return "one of " + ", ".join(f'"{each}"' for each in kind.values)
        case inspect.IntType() | inspect.FloatType():
            number = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
            lowest = "" if kind.ge is None else f" from {kind.ge:g}"
            return number + lowest + ("" if kind.le is None else f" to {kind.le:,.0f}")
        case inspect.ListType():
            return 'a list, like ["a", "b"]'
        case inspect.BoolType():
            return "true or false"
        case inspect.StrType():
            return "text in quotes"
        case inspect.CustomType():
            return "a path in quotes"
    return "a table with an entry for each"
