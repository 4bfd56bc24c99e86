"""What changes when a running worker reads its config again, and which sessions that ends."""

import dataclasses
import logging

import msgspec

from hushtorch.deployment.config import DataConfig, WorkerConfig
from hushtorch.deployment.config_files import WorkerSetup, read_setup
from hushtorch.errors import ConfigError

log = logging.getLogger("hushtorch")


def read_again(old: WorkerSetup) -> WorkerSetup:
    """Keys that need a restart keep their values, so that the other changes still take effect."""
    assert old.path
    new = read_setup(old.path)
    if new.config.name != old.config.name:
        raise ConfigError(f"{old.path}: name: a worker needs a restart to change its name")
    kept = {key: getattr(old, key) for key in ("listen", "relay", "state")}
    changed = [key for key, value in kept.items() if getattr(new, key) != value]
    for key in changed + ["device"] * (new.config.device != old.config.device):
        log.warning("`%s` has changed in the config, but keeps its value until a restart", key)
    config = msgspec.structs.replace(new.config, device=old.config.device)
    return dataclasses.replace(new, config=config, **kept)


def changed_terms(old: WorkerSetup, new: WorkerSetup, coordinator: str) -> str | None:
    """Why a session that began under `old` may not go on, if so. Its coordinator is told this.

    A session cannot use a party or a data set that was added after it began, so that ends none.
    """
    if coordinator not in new.coordinators:
        return f"{coordinator!r} is no longer among its coordinators"
    if new.coordinators[coordinator].certificate != old.coordinators[coordinator].certificate:
        return f"the certificate of {coordinator!r} was replaced"
    if new.identity.certificate != old.identity.certificate:
        return "its own certificate was replaced"
    for name, peer in old.peers.items():
        if name not in new.peers or new.peers[name].certificate != peer.certificate:
            return "one of its peers was removed, or has a new certificate"
    for name in old.config.data:
        terms = _terms(old.config, name, coordinator)
        if terms and terms != _terms(new.config, name, coordinator):
            return f"the terms of the data {name!r} have changed"
    return None


def _terms(config: WorkerConfig, name: str, coordinator: str) -> DataConfig | None:
    """All about a data set that binds this coordinator, or None if it may not use the set."""
    data = config.data.get(name)
    if data is None or coordinator not in config.coordinators_of(data):
        return None
    return msgspec.structs.replace(data, coordinators=None, description=None)
