"""The handle by which a script names a party."""

from typing import Self

from hushtorch.errors import UsageError
from hushtorch.workers.messages import WorkerId
from hushtorch.workers.network import Network

known_workers: list["Worker"] = []
"""Where ids are looked up. The latest worker with an id hides earlier ones."""


class Worker:
    """A party that can hold shares or deal. Make one with `VirtualWorker` or `local_cluster`."""

    def __init__(self, worker_id: WorkerId, network: Network) -> None:
        self.id = worker_id
        self._network = network

    def clear_objects(self) -> Self:
        """Deletes every share that this worker holds."""
        self._network.clear(self.id)
        return self

    def object_count(self) -> int:
        """How many shares this worker holds, once it has done all that it was told."""
        return self._network.count([self.id])[0].objects

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Worker) and (self.id, self._network) == (other.id, other._network)

    def __hash__(self) -> int:
        return hash(self.id)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"


def require_id(worker_id: object) -> None:
    if isinstance(worker_id, bool) or not isinstance(worker_id, str | int):
        raise UsageError(f"a worker's id is a string or an integer, not {type(worker_id).__name__}")
    if isinstance(worker_id, int) and not -(2**63) <= worker_id < 2**63:
        raise UsageError("an integer id must fit in 64 bits: use a string instead")


def find_worker(worker: Worker | WorkerId) -> Worker:
    if isinstance(worker, Worker):
        return worker
    if not isinstance(worker, str | int):
        raise UsageError(
            f"expected a worker or its id, not {type(worker).__name__}. "
            "Pass holders one by one, as in x.share(alice, bob)."
        )
    for known in reversed(known_workers):
        if known.id == worker:
            return known
    raise UsageError(
        f"unknown worker {worker!r}: make it first, with VirtualWorker(id=...) or local_cluster"
    )
