"""Finds mistakes in a config that is valid enough to start a worker.

A worker logs these and starts all the same, as the rest of its config may work. `--check` fails on
each mistake, and only prints each warning.
"""

import contextlib
import difflib
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from hushtorch.deployment import exposure, exposure_on_disk, keys
from hushtorch.deployment.config import DataConfig
from hushtorch.deployment.config_files import WorkerSetup
from hushtorch.deployment.toml_files import joined
from hushtorch.errors import ConfigError
from hushtorch.policy.datasets import DEFAULT_MIN_ROWS
from hushtorch.policy.federation import allowed_code

_CODE_TABLES = ("models", "algorithms", "plans")
_FOR_WEIGHTS = {"path", "kind", "tags", "description", "policy", "holders", "dealer"}
_FOR_WEIGHTS |= {"coordinators"}
_FOR_SUMS = {"owners", "at_least"}
_FOR_TOKENS = _FOR_WEIGHTS | _FOR_SUMS | {"test", "min_rows"}
_FOR_ROUNDS = {"models", "algorithms", "privacy", "pointers", "collate_fn", "example"}
_FOR_DATASETS = (_FOR_TOKENS | _FOR_ROUNDS | {"loader", "classes"}) - {"dealer"}


class Finding(NamedTuple):
    key: str
    problem: str
    is_mistake: bool = True
    """False for a warning: a key that has no effect, or a name that only looks mistyped."""

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}"


def findings(setup: WorkerSetup) -> list[Finding]:
    """Imports none of the owner's code, so a server may call it before it forks."""
    found = [*_parties(setup), *_folders(setup), *_on_request(setup)]
    for name, data in setup.config.data.items():
        key = joined("data", name)
        found += [*_roles(setup, key, data), *_unused_keys(setup, key, data)]
        for place, table, entry in _code_entries(key, data):
            if problem := _why_malformed(table, entry):
                found.append(Finding(place, problem))
    return found


def policy_warnings(setup: WorkerSetup) -> list[str]:
    """Where the config protects less than it seems to, each as "key: problem". It reads no data."""
    found = [*exposure.of_terms(setup.config), *exposure_on_disk.of_setup(setup)]
    return [f"{key}: {problem}" for key, problem in found]


def require_no_mistakes(setup: WorkerSetup, path: Path) -> None:
    """For `--check`. It also imports the code that the config names, as a session would."""
    found = [*findings(setup), *_failed_imports(setup)]
    for warning in [each for each in found if not each.is_mistake]:
        print(f"warning: {path}: {warning}", file=sys.stderr)
    if mistakes := [f"{path}: {each}" for each in found if each.is_mistake]:
        raise ConfigError("\n".join(mistakes))


@contextlib.contextmanager
def owners_modules(setup: WorkerSetup) -> Iterator[None]:
    """Inside the block, the modules beside the config can be imported, as in a session."""
    sys.path.insert(0, str(setup.folder))
    try:
        yield
    finally:
        sys.path.remove(str(setup.folder))


def _parties(setup: WorkerSetup) -> Iterator[Finding]:
    for name, endpoint in setup.coordinators.items():
        if endpoint.address:
            yield Finding(
                f"{joined('coordinators', name)}.address",
                "it has no effect. A worker never dials a coordinator, and lets it in from any "
                "address, by its certificate. Remove it, and use a firewall to limit who can call.",
                is_mistake=False,
            )
    # Only one of two peers dials, so a wrong address may never be used.
    users = {setup.listen: "where this worker listens"} if setup.listen else {}
    for name, (_, address) in setup.peers.items():
        key = f"{joined('peers', name)}.address"
        if address and not address.port:
            yield Finding(
                key, f"port 0 cannot be dialled. Write the port that {name!r} listens on."
            )
        elif address in users:
            problem = f"{address} is also {users[address]}. Write the address of {name!r}."
            yield Finding(key, problem, is_mistake=False)
        elif address:
            users[address] = f"the address of {name!r}"


def _folders(setup: WorkerSetup) -> Iterator[Finding]:
    for key, folder in [("state", setup.state), ("inbox", setup.config.inbox)]:
        if folder:
            nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
            if not os.access(nearest, os.W_OK):
                # Only a warning, as whoever checks a config may not be who runs the worker.
                yield Finding(key, f"this user cannot write to {str(nearest)!r}", is_mistake=False)
            elif not nearest.is_dir():
                yield Finding(key, f"{str(nearest)!r} is a file. Name a folder.")


def _on_request(setup: WorkerSetup) -> Iterator[Finding]:
    for program in setup.config.on_request[:1]:
        if not shutil.which(setup.folder / program if os.sep in program else program):
            yield Finding(
                "on_request",
                f"{program!r} is not a program that this user can run. List the program and each "
                'argument apart, as in ["./notify.sh", "--urgent"].',
            )


def _roles(setup: WorkerSetup, key: str, data: DataConfig) -> Iterator[Finding]:
    """A holder needs a link to the dealer and to each owner. Other workers need neither."""
    own = setup.config.name
    linked = {own, *setup.peers}
    named = [("owners", name) for name in data.owners if data.policy == "aggregate"]
    named += [] if data.dealer is None else [("dealer", data.dealer)]
    for role, name in named:
        if name in linked:
            continue
        taken = data.holders if role == "dealer" else data.owners
        guess = _guess(name, linked - {*taken})
        try:
            keys.require_name(name)
        except ConfigError as error:
            yield Finding(f"{key}.{role}", f"{error}{guess}")
            continue
        if own in data.holders:
            yield Finding(
                f"{key}.{role}",
                f"{name!r} is unknown, and this worker holds shares, so it needs a link to it. "
                f"Add [peers.{name}], or correct it.{guess}",
            )
        elif guess:
            problem = f"{name!r} is not among the peers, so it cannot be checked here.{guess}"
            yield Finding(f"{key}.{role}", problem, is_mistake=False)
    if data.dealer != own and [data.dealer] == setup.config.coordinators_of(data):
        yield Finding(
            f"{key}.dealer",
            f"{data.dealer!r} is the only coordinator, and a coordinator may not deal for another "
            "owner's data. Name a third party.",
        )
    if not data.is_federated and data.holders and data.dealer is None:
        yield Finding(f"{key}.dealer", f"{data.kind} cannot be shared without a dealer. Name one.")


def _unused_keys(setup: WorkerSetup, key: str, data: DataConfig) -> Iterator[Finding]:
    min_rows = DEFAULT_MIN_ROWS if setup.config.version > 1 else None
    defaults = msgspec.structs.asdict(DataConfig(path=data.path, min_rows=min_rows))
    for name in [name for name, default in defaults.items() if getattr(data, name) != default]:
        if data.kind == "weights" and name not in _FOR_WEIGHTS:
            reason = 'kind = "weights". Remove it.'
        elif data.kind == "tokens" and name not in _FOR_TOKENS | _FOR_ROUNDS:
            reason = 'kind = "tokens". Remove it.'
        elif data.kind == "tokens" and name in _FOR_ROUNDS and not data.models:
            reason = 'kind = "tokens" and no `models`. Remove it, or list a model for fl.train.'
        elif data.kind == "dataset" and name not in _FOR_DATASETS:
            reason = 'kind = "dataset". Remove it.'
        elif data.policy == "open" and name in _FOR_SUMS:
            reason = 'policy = "open". Remove it, or write policy = "aggregate".'
        elif name == "join_with" and not data.key:
            reason = 'no key. Remove it, or allow a join with key = "id".'
        else:
            continue
        yield Finding(f"{key}.{name}", f"it has no effect with {reason}", is_mistake=False)


def _code_entries(key: str, data: DataConfig) -> Iterator[tuple[str, str, str]]:
    """The key, the table and the value of each entry that names code."""
    for table in _CODE_TABLES if data.is_federated else ():
        for name, entry in getattr(data, table).items():
            yield joined(f"{key}.{table}", name), table, entry
    for name in ("loader", "collate_fn", "example"):
        if entry := getattr(data, name):
            yield f"{key}.{name}", name, entry


def _why_malformed(table: str, entry: str) -> str | None:
    built_in = [*allowed_code.BUILT_IN_MODELS] if table == "models" else []
    module, _, attribute = entry.partition(":")
    if entry in built_in or (module and attribute and not module.endswith(".py")):
        return None
    others = f", or one of {', '.join(built_in)}" if built_in else ""
    return (
        f'write "module:name", as in "nets:risk" for a file nets.py{others}, not {entry!r}.'
        + _guess(entry, built_in)
    )


def _failed_imports(setup: WorkerSetup) -> list[Finding]:
    found = []
    with owners_modules(setup):
        for name, data in setup.config.data.items():
            for place, table, entry in _code_entries(joined("data", name), data):
                is_import = ":" in entry and not _why_malformed(table, entry)
                if is_import and (problem := _why_unusable(entry)):
                    found.append(Finding(place, problem))
    return found


def _why_unusable(entry: str) -> str | None:
    try:
        loaded = allowed_code.load(entry)
    except (Exception, SystemExit) as error:
        return (
            f"cannot load {entry!r}: {type(error).__name__}: {error}. Modules are looked for "
            "beside this file first."
        )
    if not callable(loaded):
        return f"{entry!r} is a {type(loaded).__name__}. Name a function or a class."
    return None


def _guess(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, sorted(known), 1, cutoff=0.75)
    return f" Did you mean {close[0]!r}?" if close else ""
