"""Finds a worker by its id, for the functions that accept either."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TypeAlias

from hushtorch.errors import UsageError
from hushtorch.runtime.coordinator.worker_proxy import BaseWorker
from hushtorch.runtime.transport.messages import WorkerId

Party: TypeAlias = BaseWorker | WorkerId
known_workers: list[BaseWorker] = []
"""Where ids are looked up. The latest worker with an id hides earlier ones."""


class WorkerPool(ABC):
    """The interface of `deployment`'s `Cluster`, for the layers below it."""

    holders: tuple[BaseWorker, ...] = ()
    dealer: BaseWorker | None = None

    @abstractmethod
    def __iter__(self) -> Iterator[BaseWorker]: ...

    @abstractmethod
    def rejoin(self) -> list[str]:
        """Dials the workers that are gone, and returns the names of those that are back."""

    @abstractmethod
    def _redial(self) -> list[str]:
        """As `rejoin`, but it waits for no other worker. The next `rejoin` links them as peers."""


def id_of(worker: Party) -> WorkerId:
    return worker.id if isinstance(worker, BaseWorker) else worker


def require_id(worker_id: object) -> None:
    if isinstance(worker_id, bool) or not isinstance(worker_id, str | int):
        raise UsageError(f"a worker's id is a string or an integer, not {type(worker_id).__name__}")
    if isinstance(worker_id, int) and not -(2**63) <= worker_id < 2**63:
        raise UsageError("an integer id must fit in 64 bits: use a string instead")


def find_worker(worker: Party) -> BaseWorker:
    if isinstance(worker, BaseWorker):
        return worker
    if not isinstance(worker, str | int):
        raise UsageError(
            f"expected a worker or its id, not {type(worker).__name__}. "
            "Pass workers one by one, as in x.share(alice, bob)."
        )
    for known in reversed(known_workers):
        if known.id == worker:
            return known
    raise UsageError(
        f"unknown worker {worker!r}: make it first, with VirtualWorker(id=...) or local_cluster"
    )
