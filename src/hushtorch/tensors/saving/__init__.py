"""Saving shared state where it is. The script handles its description, and never a share.

`packing.py` turns objects into a `manifest` and a list of shares, and `unpacking.py` turns them
back. `runtime/saves` has the holders write and read the files.
"""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from hushtorch import protocols
from hushtorch.errors import DataError, UsageError
from hushtorch.runtime.coordinator.alarms import NO_CAUSES
from hushtorch.runtime.coordinator.directory import Party
from hushtorch.runtime.coordinator.group import Group
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.coordinator.placement import placement_error
from hushtorch.runtime.saves.client import SaveClient
from hushtorch.runtime.transport.messages import COORDINATOR, Roles
from hushtorch.tensors.optimizers import install_step_hooks
from hushtorch.tensors.saving import manifest
from hushtorch.tensors.saving.packing import Packer, backends_in
from hushtorch.tensors.saving.unpacking import Unpacker, require_fit
from hushtorch.tensors.values.backends import SharedBackend, Shares
from hushtorch.wording import all_of

Folder: TypeAlias = str | os.PathLike[str] | None


def save(obj: object, name: str, *, folder: Folder = None) -> None:
    """Has each holder write its share of `obj`. This replaces an earlier save, whole or not at all.

    Args:
        obj: A shared tensor or module, an optimizer, or dicts, lists and tuples of them. Numbers,
            strings and small plain tensors may be among them, and the holders can read those.
            Of what `share(only=...)` left public, only a digest is saved.
        name: Up to 100 letters, digits and `_.-`. It is not a path.
        folder: For virtual workers and a `local_cluster`, where the holders' files are. By default
            $HUSHTORCH_SAVES, or else `hushtorch-saves`. Other workers have a folder of their own.

    Raises:
        UsageError: If the name is bad, nothing is shared, or `obj` has something else in it.
        PlacementError: If the tensors have different holders.
        WorkerError: If a holder is gone, or cannot write its file.

    Examples:
        >>> sy.save({"x": sy.share(torch.tensor([1, 2]), alice, bob), "epoch": 3}, "run")
        >>> state = sy.load("run", workers=[alice, bob])
        >>> state["x"].get(), state["epoch"]
        (tensor([1, 2]), 3)
    """
    packer = Packer()
    root = packer.pack(obj)
    backend = _only_backend(obj)
    if backend is None:
        raise UsageError(
            "nothing in this is shared, so no holder has anything to save. Share it first, or "
            "use torch.save. On a pointer to something shared, call get() first."
        )
    dealer, comparison = backend.group.roles.dealer, backend.comparison.name
    described = manifest.encode(
        root, dealer, comparison, packer.causes, packer.bounds, packer.has_public
    )
    _client(backend.group, name, folder).put(described, [*packer.refs])


def load(
    name: str,
    into: object = None,
    *,
    workers: Sequence[Party] | None = None,
    crypto_provider: Party | None = None,
    folder: Folder = None,
) -> Any:
    """Has each holder read its share, and returns what was saved. After an error nothing changes.

    Args:
        name: The name that was given to `save`.
        into: A module, an optimizer, or a dict or list of them that mirrors what was saved. Those
            are filled in place, and a plain module becomes shared. What was public in it stays so,
            and must have the values that it had.
        workers: The holders. They may be left out if `into` is shared.
        crypto_provider: The dealer. By default that of `into`, or else the saved one, by its id.
        folder: As for `save`.

    Returns:
        The saved object. Modules and optimizers that are not in `into` come back as state dicts.

    Raises:
        DataError: If there is no such save, a file is damaged, it does not fit `into`, or its
            comparison protocol is not registered.
        UsageError: If the holders or the dealer are unknown.
        PlacementError: If `into` is on other workers.
        PrivacyError: If the shares come from private data, and these workers enforce no policy.

    Examples:
        >>> sy.save(sy.share(nn.Linear(2, 1), alice, bob), "model")
        >>> model = sy.load("model", nn.Linear(2, 1), workers=[alice, bob])
        >>> model.weight.holders
        ('alice', 'bob')
    """
    own = _only_backend(into)
    group = _group(own, workers, crypto_provider)
    client = _client(group, name, folder)
    if (save_id := client.newest()) is None:
        raise DataError(
            f"there is no finished save named {name!r} on {all_of(group.roles.holders)}. Check "
            "the name, the holders and, for workers on this machine, the folder."
        )
    summary = client.describe(save_id)
    saved = manifest.decode(summary.manifest, name)
    require_fit(saved.root, into, summary.shapes, repr(name))
    if own is None and crypto_provider is None:
        if saved.dealer != COORDINATOR and saved.dealer not in group.network.worker_ids:
            raise UsageError(
                f"{name!r} was saved with the dealer {saved.dealer!r}, which is not among these "
                "workers. Name a dealer, with crypto_provider=."
            )
        group = Group(group.network, Roles(group.roles.holders, saved.dealer))
    comparison = own.comparison if own else protocols.comparisons().get(saved.comparison)
    if comparison is None:
        raise DataError(
            f'{name!r} was saved with the "{saved.comparison}" protocol, which this hushtorch does '
            "not have. Upgrade it, or load into a model that is already shared."
        )
    backend = SharedBackend(group, comparison)
    # Made first, so that after an error they free whatever some holders did read.
    shares = [
        Shares(next_number(), group.network, group.roles, saved.causes.get(place, NO_CAUSES))
        for place in range(len(summary.shapes))
    ]
    client.restore(save_id, [each.id for each in shares])
    install_step_hooks()
    return Unpacker(backend, shares, summary.shapes, saved.bounds).unpack(saved.root, into)


def has_save(name: str, *, workers: Sequence[Party], folder: Folder = None) -> bool:
    """Checks for a save, as before resuming a run.

    Args:
        name: The name that was given to `save`.
        workers: The holders.
        folder: As for `save`.

    Returns:
        Whether these holders ever finished a save under this name.

    Raises:
        DataError: If a holder has lost its file, or their files are from different saves.
        UsageError: If the name or the folder is bad, or a holder is unknown.
    """
    return _client(Group.of(workers, None), name, folder).newest() is not None


def delete_save(name: str, *, workers: Sequence[Party], folder: Folder = None) -> None:
    """Has each holder delete what it has under this name, if anything.

    Args:
        name: The name that was given to `save`.
        workers: The holders.
        folder: As for `save`.

    Raises:
        UsageError: If the name or the folder is bad, or a holder is unknown.
        WorkerError: If a holder is gone, or cannot delete its files.
    """
    _client(Group.of(workers, None), name, folder).delete()


def _client(group: Group, name: str, folder: Folder) -> SaveClient:
    if not isinstance(folder, str | os.PathLike | None):
        raise UsageError(f"folder is a path, not {type(folder).__name__}")
    path = None if folder is None else str(Path(folder).absolute())
    return SaveClient(group.network, group.roles.holders, name, path)


def _only_backend(obj: object) -> SharedBackend | None:
    backends = [*dict.fromkeys(backends_in(obj))]
    if len(backends) > 1:
        one, other = backends[0].describe(), backends[1].describe()
        raise placement_error(
            f"one save has one set of holders, but here one tensor is {one} and another is "
            f"{other}. Give each set a name of its own.",
            one,
            other,
        )
    return backends[0] if backends else None


def _group(
    own: SharedBackend | None, workers: Sequence[Party] | None, dealer: Party | None
) -> Group:
    if own is None:
        if workers is None:
            raise UsageError(
                "load() must know who has the shares: pass workers=[alice, bob], or load into a "
                "model that is already shared"
            )
        return Group.of(workers, dealer)
    roles = own.group.roles
    if workers is not None or dealer is not None:
        asked = Group.of(workers or roles.holders, roles.dealer if dealer is None else dealer)
        if asked != own.group:
            raise placement_error(
                f"what this loads into is {own.describe()}, not by {asked}. Leave workers and "
                "crypto_provider out, or load into a plain model.",
                own.describe(),
                SharedBackend(asked, own.comparison).describe(),
            )
    return own.group
