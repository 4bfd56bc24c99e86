"""Finding tensors by their tags."""

from hushtorch.tensors.remote import identity
from hushtorch.tensors.remote.bundles import NestedPointer
from hushtorch.tensors.remote.pointer import RemoteTensor, point_to
from hushtorch.workers.messages import WorkerId
from hushtorch.workers.site import Handle
from hushtorch.workers.worker import Party, Worker, find_worker


def search(worker: Party, *tags: str) -> list[RemoteTensor]:
    """Pointers to the worker's tensors that have all these tags. Dropping them deletes nothing."""
    worker = find_worker(worker)
    known = {handle.id: handle for handle in worker._site.noted.values()}
    pointers = []
    for entry in worker._site.search(identity.require_tags(tags)):
        handle = known.get(entry.id)
        if handle is None:
            handle = Handle(worker, entry.spec, entry.id)
            handle.is_owned = False
        pointer = (
            point_to(handle) if handle.stands_for is None else NestedPointer._from_note(handle)
        )
        vars(pointer).update(tags=set(entry.label.tags), description=entry.label.description)
        pointers.append(pointer)
    return pointers


class PrivateGridNetwork:
    """Several workers, searched together."""

    def __init__(self, *workers: Party) -> None:
        self.workers = [find_worker(worker) for worker in workers]

    def search(self, *tags: str) -> dict[WorkerId, list[RemoteTensor]]:
        """By worker id, leaving out the workers that have no match."""
        found = {worker.id: search(worker, *tags) for worker in self.workers}
        return {worker_id: pointers for worker_id, pointers in found.items() if pointers}


Worker._search = search
