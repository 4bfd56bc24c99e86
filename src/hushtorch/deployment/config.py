"""What a worker's config and a cluster file may say. `config_files` reads and checks them."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, field

from hushtorch.data.labels import class_name
from hushtorch.policy.datasets import DEFAULT_MIN_ROWS, DataPolicy
from hushtorch.runtime.transport.tls_transport import SHORTEST_TIMEOUT

FORMAT_VERSION = 2
"""Version 2 only gives `min_rows` and `at_least` defaults. With no `version`, a file is of 1."""
_Count = Annotated[int, Meta(ge=1, le=10**9)]
_Seconds = Annotated[float, Meta(ge=SHORTEST_TIMEOUT, le=1e9)]


class _Table(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    """A TOML table. Once it is read, each path in it is absolute."""


class PartyConfig(_Table, kw_only=True):
    certificate: Path | None = None
    """By default NAME.crt."""
    address: str | None = None


class DataConfig(DataPolicy, kw_only=True):
    path: Path
    kind: Literal["samples", "tokens", "dataset", "weights"] = "samples"
    test: Path | None = None
    loader: str | None = None
    """With `collate_fn` and `example`, the owner's code that makes items, as "module:function"."""
    collate_fn: str | None = None
    example: str | None = None
    label: str | int | None = None
    classes: list[str | int] | None = None
    schema: Path | None = None
    task: Literal["classification", "regression"] | None = None
    drop: list[str] = field(default_factory=list)
    encoding: str | None = None
    sheet: str | int | None = None
    decimal: Literal[".", ","] | None = None
    image_size: _Count | None = None
    labelled: bool = True
    tags: list[str] = field(default_factory=list)
    description: str | None = None

    @property
    def is_typed(self) -> bool:
        """Whether it is a table that has more than numbers and a column of classes."""
        return not self.has_items and bool(self.schema or self.key or self.task == "regression")

    @property
    def has_items(self) -> bool:
        return self.kind in ("tokens", "dataset")

    @property
    def is_federated(self) -> bool:
        """Whether the keys for federated work have an effect."""
        return self.kind in ("samples", "dataset") or (self.kind == "tokens" and bool(self.models))

    @property
    def has_pointers(self) -> bool:
        return self.pointers and self.kind != "dataset"

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(map(class_name, self.classes or ()))

    @property
    def reading(self) -> dict[str, Any]:
        """The options that it gives for reading a table."""
        options = {name: getattr(self, name) for name in ("drop", "encoding", "sheet", "decimal")}
        return {name: value for name, value in options.items() if value not in (None, [])}


class Limits(_Table, kw_only=True):
    sessions: _Count = 16
    connections: _Count = 128
    """The most connections that have not yet shown a certificate."""
    handshake_seconds: _Seconds = 10
    timeout_seconds: _Seconds = 30
    approval_seconds: _Seconds = 86_400
    frame_mb: _Count = 4096
    objects: _Count = 1_000_000
    memory_mb: _Count = 16_384
    disk_mb: _Count = 16_384
    threads: _Count | None = None
    """Threads for each session. By default one for each core."""

    @property
    def disk_bytes(self) -> int:
        return self.disk_mb << 20


class _OwnFile(_Table, kw_only=True):
    version: int = 1
    name: str
    key: Path | None = None
    certificate: Path | None = None
    relay: str | None = None
    """The address of a relay, for a party that only dials out."""


class WorkerConfig(_OwnFile, kw_only=True):
    listen: str | None = None
    """By default 127.0.0.1:8777, or nowhere if there is a relay."""
    state: Path | None = None
    """For the log of releases, the approvals and saved shares. By default NAME-state."""
    inbox: Path | None = None
    device: str = "cpu"
    on_request: list[str] = []
    """A program and its arguments, to run when a request waits for a person."""
    coordinators: dict[str, PartyConfig]
    peers: dict[str, PartyConfig] = {}
    data: dict[str, DataConfig] = {}
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        for data in self.data.values():
            if self.version > 1 and data.min_rows is None:
                data.min_rows = DEFAULT_MIN_ROWS
            if self.version > 1 and data.at_least is None and data.policy != "open":
                data.at_least = len(data.owners) or None

    def coordinators_of(self, data: DataConfig) -> list[str]:
        """Those who may use a data set."""
        named = self.coordinators if data.coordinators is None else data.coordinators
        return [name for name in self.coordinators if name in named]


class ClusterConfig(_OwnFile, kw_only=True):
    holders: list[str] = []
    dealer: str | None = None
    timeout_seconds: _Seconds = 30
    workers: dict[str, PartyConfig]
