"""Reads a worker's config or a cluster file, and checks it with the keys that it names."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from hushtorch.deployment import keys
from hushtorch.deployment.address import Address as Address
from hushtorch.deployment.config import (
    FORMAT_VERSION,
    ClusterConfig,
    DataConfig,
    PartyConfig,
    WorkerConfig,
)
from hushtorch.deployment.toml_files import TomlFile, joined
from hushtorch.errors import ConfigError, UsageError
from hushtorch.extras import require_extra
from hushtorch.runtime.devices import parse_device
from hushtorch.runtime.transport.tls import Identity


class Endpoint(NamedTuple):
    """Another party's pinned certificate, and its address if it is to be dialled directly."""

    certificate: bytes
    address: Address | None = None


@dataclass
class WorkerSetup:
    """A worker's config, with its keys and certificates loaded."""

    config: WorkerConfig
    folder: Path
    state: Path
    listen: Address | None
    """None for a worker that only dials out, to its relay."""
    identity: Identity
    coordinators: Mapping[str, Endpoint]
    peers: Mapping[str, Endpoint]
    relay: Address | None = None
    path: Path | None = None
    """The file that it was read from, and that SIGHUP reads again."""

    @property
    def certificates(self) -> list[tuple[str, bytes]]:
        """Each party's name and certificate, this worker's first."""
        others = [*self.coordinators.items(), *self.peers.items()]
        own = self.config.name, self.identity.certificate
        return [own, *((name, each.certificate) for name, each in others)]


@dataclass
class ClusterSetup:
    """A cluster file, with its keys and certificates loaded."""

    config: ClusterConfig
    identity: Identity
    workers: Mapping[str, Endpoint]
    relay: Address | None = None

    @property
    def certificates(self) -> list[tuple[str, bytes]]:
        """Each party's name and certificate, this coordinator's first."""
        own = self.config.name, self.identity.certificate
        return [own, *((name, each.certificate) for name, each in self.workers.items())]


def read_state_folder(path: str | PathLike[str]) -> Path:
    """Reads no key, so that whoever approves requests needs no access to the worker's key."""
    file = TomlFile(Path(path))
    return _state(file, file.read(WorkerConfig, FORMAT_VERSION))


def read_setup(path: str | PathLike[str]) -> WorkerSetup:
    file = TomlFile(Path(path))
    config = file.read(WorkerConfig, FORMAT_VERSION)
    identity = _identity(file, config)
    relay = _relay(file, config)
    with file.at("listen"):
        listen = None if relay and config.listen is None else Address.of(config.listen or "8777")
    try:
        parse_device(config.device)
    except UsageError as error:
        file.refuse("device", str(error))
    if not config.coordinators:
        file.refuse("coordinators", "name who may use this worker, as in [coordinators.analyst]")
    if config.name in config.peers:
        file.refuse(joined("peers", config.name), "this is the worker itself. Remove it.")
    coordinators = _endpoints(file, "coordinators", config.coordinators)
    peers = _endpoints(file, "peers", config.peers)
    for name, data in config.data.items():
        _check_data(file, joined("data", name), data, config)
    state, path = _state(file, config), file.path.absolute()
    return WorkerSetup(
        config, file.folder, state, listen, identity, coordinators, peers, relay, path
    )


def read_cluster_setup(path: str | PathLike[str]) -> ClusterSetup:
    file = TomlFile(Path(path))
    config = file.read(ClusterConfig, FORMAT_VERSION)
    identity = _identity(file, config)
    if not config.workers:
        file.refuse("workers", "name at least one, as in [workers.north]")
    workers = _endpoints(file, "workers", config.workers)
    relay = _relay(file, config)
    for name in [name for name in workers if workers[name].address is None and not relay]:
        file.refuse(
            f"{joined('workers', name)}.address",
            'add it, like "10.0.0.5:8777", or name a `relay` at the top of this file',
        )
    _check_roles(file, "", config.holders, config.dealer, {*workers}, "workers")
    return ClusterSetup(config, identity, workers, relay)


def _relay(file: TomlFile, config: WorkerConfig | ClusterConfig) -> Address | None:
    if config.relay is None:
        return None
    with file.at("relay"):
        address = Address.of(config.relay)
    if not address.port:
        file.refuse("relay", "port 0 cannot be dialled. Write the port that the relay listens on.")
    return address


def _state(file: TomlFile, config: WorkerConfig) -> Path:
    with file.at("name"):
        keys.require_name(config.name)
    return config.state or file.folder / f"{config.name}-state"


def _identity(file: TomlFile, config: WorkerConfig | ClusterConfig) -> Identity:
    name = config.name
    with file.at("name"):
        keys.require_name(name)
    with file.at("certificate"):
        path = config.certificate or file.folder / f"{name}.crt"
        if not os.path.lexists(path):
            raise ConfigError(f"there is no {str(path)!r}. Make it with `hushtorch certs {name}`.")
        certificate = keys.read_certificate(path, name)
        if reason := keys.why_invalid(certificate):
            raise ConfigError(
                f"{str(path)!r} {reason}. Make a new one with `hushtorch certs`, and hand it out."
            )
    with file.at("key"):
        return keys.read_key(config.key or file.folder / f"{name}.key", certificate, name)


def _endpoints(
    file: TomlFile, table: str, parties: Mapping[str, PartyConfig]
) -> dict[str, Endpoint]:
    endpoints = {}
    for name, party in parties.items():
        key = joined(table, name)
        with file.at(key):
            keys.require_name(name)
        with file.at(f"{key}.certificate"):
            path = party.certificate or file.folder / f"{name}.crt"
            certificate = keys.read_certificate(path, name)
        with file.at(f"{key}.address"):
            address = None if party.address is None else Address.of(party.address)
        endpoints[name] = Endpoint(certificate, address)
    return endpoints


def _check_roles(
    file: TomlFile, prefix: str, holders: list[str], dealer: str | None, known: set[str], table: str
) -> None:
    if holders and len({*holders}) < max(2, len(holders)):
        file.refuse(f"{prefix}holders", "name two or more, each once: one would see everything")
    if dealer in holders:
        file.refuse(f"{prefix}dealer", f"{dealer!r} is a holder too. Name a party that is none.")
    for name in [name for name in holders if name not in known]:
        file.refuse(
            f"{prefix}holders", f"{name!r} is unknown. Add [{table}.{name}], or correct it."
        )
    if table == "workers" and dealer is not None and dealer not in known:
        file.refuse("dealer", f"{dealer!r} is unknown. Add [workers.{dealer}], or correct it.")


def _check_label(file: TomlFile, key: str, data: DataConfig) -> None:
    if data.key is not None and not (all(data.key_names) and data.key_names):
        file.refuse(f"{key}.key", 'name the column of ids, as in key = "id", or remove it')
    if len({*data.key_names}) < len(data.key_names):
        file.refuse(f"{key}.key", "name each column once")
    if not data.labelled:
        return
    if data.task == "regression" and data.classes:
        file.refuse(f"{key}.classes", 'task = "regression" has no classes. Remove one of them.')
    if data.is_typed and data.label is None and (data.task or data.classes):
        file.refuse(f"{key}.label", 'name the column to predict, as in label = "outcome"')
    if data.is_typed:
        has_classes = data.label is None or data.schema or data.task == "regression"
    else:
        has_classes = data.policy == "open"
    if not (has_classes or data.classes):
        file.refuse(
            f"{key}.classes",
            'list every label that may occur, like ["ill", "well"]: which ones do occur is '
            'private. For a number to predict, write task = "regression", and for data with no '
            "labels, labelled = false.",
        )


def _check_item_code(file: TomlFile, key: str, data: DataConfig) -> None:
    if data.kind == "dataset" and not data.loader:
        file.refuse(
            f"{key}.loader",
            'name a function that takes the path and gives a data set, as in loader = "notes:load"',
        )
    if data.loader and data.kind != "dataset":
        file.refuse(f"{key}.loader", 'it needs kind = "dataset". Write that, or remove it.')
    for name in ("collate_fn", "example"):
        if getattr(data, name) and not data.has_items:
            file.refuse(f"{key}.{name}", 'it needs kind = "dataset" or "tokens". Remove it.')


def _check_data(file: TomlFile, key: str, data: DataConfig, config: WorkerConfig) -> None:
    for name, path in [("path", data.path), ("test", data.test), ("schema", data.schema)]:
        try:
            if path:
                path.stat()
        except OSError as error:
            problem = f"cannot read {str(path)!r}: {error.strerror}. Paths start at this file."
            file.refuse(f"{key}.{name}", problem)
    _check_roles(file, f"{key}.", data.holders, data.dealer, {config.name, *config.peers}, "peers")
    if data.dealer and not data.holders:
        file.refuse(f"{key}.holders", "a dealer is named, so name the holders too")
    if data.kind == "samples":
        _check_label(file, key, data)
    elif not (data.pointers or data.is_federated):
        problem = f"{data.kind} are used only through pointers. Remove this key"
        problem += ", or list `models` for fl.train." if data.kind == "tokens" else "."
        file.refuse(f"{key}.pointers", problem)
    _check_item_code(file, key, data)
    for name in [name for name in data.coordinators or () if name not in config.coordinators]:
        file.refuse(
            f"{key}.coordinators", f"{name!r} is unknown. Add [coordinators.{name}], or correct it."
        )
    if data.privacy:
        try:
            require_extra("privacy", "dp_accounting")
        except UsageError as error:
            file.refuse(f"{key}.privacy", str(error))
    if data.policy == "aggregate" and not data.holders:
        file.refuse(f"{key}.holders", "name the workers that add up the owners' shares")
    limits_sums = data.policy == "ask" and data.is_strict and (data.owners or data.at_least)
    if data.policy == "aggregate" or limits_sums:
        _check_owners(file, key, data, config)


def _check_owners(file: TomlFile, key: str, data: DataConfig, config: WorkerConfig) -> None:
    if config.name not in data.owners or len({*data.owners}) < max(2, len(data.owners)):
        file.refuse(
            f"{key}.owners",
            f"name two or more owners whose data a sum may cover, each once, with {config.name!r}",
        )
    if data.at_least is None or data.at_least > len(data.owners):
        file.refuse(
            f"{key}.at_least", f"say how many owners a sum must cover: from 2 to {len(data.owners)}"
        )
