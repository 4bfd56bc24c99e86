"""Finding tensors by their tags."""

import warnings
from collections.abc import Sequence
from typing import TypeVar, cast

from torch import nn

from hushtorch.errors import DataError, DataWarning
from hushtorch.runtime.coordinator.directory import Party, find_worker
from hushtorch.runtime.coordinator.worker_proxy import BaseWorker, Handle
from hushtorch.runtime.transport.messages import WorkerId
from hushtorch.tensors.modules import convert_in_place, named_tensors, state_of
from hushtorch.tensors.pointer import RemoteTensor, point_to
from hushtorch.tensors.remote import identity, movement
from hushtorch.tensors.remote.compound import NestedPointer

_Module = TypeVar("_Module", bound=nn.Module)


def search(worker: Party, *tags: str) -> list[RemoteTensor]:
    """Pointers to the worker's tensors that have all these tags. Dropping them deletes nothing."""
    worker = find_worker(worker)
    known = {handle.id: handle for handle in worker._proxy.registered.values()}
    pointers = []
    for entry in worker._proxy.search(identity.require_tags(tags)):
        handle = known.get(entry.id)
        if handle is None:
            handle = Handle(worker, entry.spec, entry.id)
            handle.is_owned = False
        is_nested = handle.stands_for is not None
        pointer = NestedPointer._from_placeholder(handle) if is_nested else point_to(handle)
        vars(pointer).update(tags=set(entry.label.tags), description=entry.label.description)
        pointers.append(pointer)
        _warn_of_other_order(worker, tags, entry.label.names)
    return pointers


def _warn_of_other_order(worker: BaseWorker, tags: Sequence[str], names: Sequence[str]) -> None:
    """Pointers have no column names, so joining two owners' tables could add ages to incomes."""
    for name, place in {name: place for place, name in enumerate(names)}.items():
        key = frozenset(tags), name
        other, other_place = worker._network.found_names.setdefault(key, (worker.id, place))
        if other != worker.id and other_place != place:
            warnings.warn(
                f"the owners have their columns or classes in different orders: {name!r} is number "
                f"{other_place} at {other!r}, and {place} at {worker.id!r}. Reorder the tensors by "
                "`cluster.catalogue` before you combine them, or give every config the same "
                "`columns` and `classes`.",
                DataWarning,
                stacklevel=4,
            )
            return


def borrow(module: _Module, worker: Party, *tags: str) -> _Module:
    """Points a module's parameters and buffers, in place, to weights that the worker hosts.

    Args:
        module: A model with the same layers as the one whose weights are hosted.
        worker: The worker that hosts them, as a data set of `kind = "weights"`.
        *tags: That data set's name or tags.

    Returns:
        The module. Its tensors are pointers to copies, so training leaves the owner's unchanged.

    Raises:
        DataError: If a hosted tensor is missing, has another shape, or is quantized.
        UsageError: If the worker is unknown.
    """
    worker = find_worker(worker)
    found = {vars(each)["description"]: each for each in search(worker, *tags, "#weights")}
    state = state_of(module)
    # A file has a tied weight under any one of its names.
    named = named_tensors(module)
    hosted = {id(named[name]): each for name, each in found.items() if name in named}
    found = {name: hosted[id(each)] for name, each in state.items() if id(each) in hosted}
    # A buffer that is not persistent, such as a transformer's position ids, is in no weights file.
    for name in sorted(state.keys() - module.state_dict().keys() - found.keys()):
        if name in dict(module.named_buffers()):
            found[name] = cast(RemoteTensor, movement.send(state[name], worker))
    for name, own in state.items():
        if name not in found or found[name].shape != own.shape:
            raise DataError(
                f"the weights that {worker.id!r} hosts under {list(tags)} have no {name} of shape "
                f"{list(own.shape)}. Build the model that they were saved from."
            )
        if own.is_floating_point() and not found[name].is_floating_point():
            raise DataError(
                f"{worker.id!r} hosts {name} as {found[name].dtype}, so it is quantized, and would "
                "be wrong without its scale. Its owner must save it in floating point."
            )
    names = {id(tensor): name for name, tensor in state.items()}
    module.zero_grad()
    convert_in_place(module, lambda own: [found[names[id(t)]].to(t.dtype, copy=True) for t in own])
    return module


class PrivateGridNetwork:
    """Several workers, searched together.

    Args:
        *workers: The workers, or their ids.

    Raises:
        UsageError: A worker is unknown.
    """

    def __init__(self, *workers: Party) -> None:
        self.workers = [find_worker(worker) for worker in workers]

    def search(self, *tags: str) -> dict[WorkerId, list[RemoteTensor]]:
        """Finds tagged tensors on all the workers.

        Args:
            *tags: A tensor must have all of these.

        Returns:
            The pointers by worker id, leaving out the workers that have no match.

        Raises:
            UsageError: A tag is not a string.
        """
        found = {worker.id: search(worker, *tags) for worker in self.workers}
        return {worker_id: pointers for worker_id, pointers in found.items() if pointers}
