"""Workers in this process, stepped in lockstep. For tests, notebooks and finding overflows."""

import collections
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError, WorkerError
from hushtorch.workers.messages import COORDINATOR, HEADER_LENGTH, Command, Frame, WorkerId
from hushtorch.workers.network import Network
from hushtorch.workers.node import Node
from hushtorch.workers.post import Post
from hushtorch.workers.worker import Worker, known_workers, require_id

_Mailboxes = collections.defaultdict[tuple[WorkerId, WorkerId], collections.deque[Frame]]


def _copy(frame: Frame) -> tuple[Frame, int]:
    """The frame as a wire would deliver it, and its size there."""
    copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in frame.tensors]
    size = HEADER_LENGTH.size + len(frame.header()) + frame.payload_bytes()
    return Frame(frame.message, copies), size


class MemoryPost(Post):
    def __init__(self, owner: WorkerId, mailboxes: _Mailboxes) -> None:
        self.owner = owner
        self._mailboxes = mailboxes

    def send(self, peer: WorkerId, frame: Frame) -> int:
        copy, size = _copy(frame)
        self._mailboxes[self.owner, peer].append(copy)
        return size

    def flush(self) -> None:
        pass

    def peek(self, peer: WorkerId) -> Frame:
        if not self._mailboxes[peer, self.owner]:
            raise WorkerError(f"worker {peer!r} sent nothing to {self.owner!r}")
        return self._mailboxes[peer, self.owner][0]

    def take(self, peer: WorkerId) -> Frame:
        self.peek(peer)
        return self._mailboxes[peer, self.owner].popleft()


class VirtualNetwork(Network):
    def __init__(self) -> None:
        self._mailboxes: _Mailboxes = collections.defaultdict(collections.deque)
        self.nodes: dict[WorkerId, Node] = {}
        super().__init__(self.node(COORDINATOR))

    def node(self, worker_id: WorkerId) -> Node:
        if worker_id not in self.nodes:
            self.nodes[worker_id] = Node(worker_id, MemoryPost(worker_id, self._mailboxes))
        return self.nodes[worker_id]

    @property
    def worker_ids(self) -> Sequence[WorkerId]:
        return [worker_id for worker_id in self.nodes if worker_id != COORDINATOR]

    def deliver(self, command: Command, recipients: Mapping[WorkerId, Sequence[Tensor]]) -> None:
        running = []
        for worker_id, tensors in recipients.items():
            frame, size = _copy(Frame(command, tensors))
            if worker_id != COORDINATOR:
                self.count_command(command, size)
            running.append(self.nodes[worker_id].execute(command, frame.tensors))
        while running:
            running = [party for party in running if next(party, "done") is None]

    def push(self) -> None:
        pass


virtual_network = VirtualNetwork()


class VirtualWorker(Worker):
    """A worker in this process. It hides nothing from the script, and it checks for overflow.

    Workers with the same id are the same worker, so a notebook cell can run twice. `hook` and
    `verbose` are accepted for programs written for PySyft, and have no effect.
    """

    def __init__(
        self,
        hook: object = None,
        id: WorkerId = 0,
        data: None = None,
        verbose: bool | None = None,
    ) -> None:
        require_id(id)
        if data:
            raise UnsupportedError("workers cannot host data yet: share the tensors instead")
        super().__init__(id, virtual_network)
        self._node = virtual_network.node(id)
        if self in known_workers:
            known_workers.remove(self)
        known_workers.append(self)

    @property
    def _objects(self) -> dict[int, Tensor]:
        """What this worker stores, by id."""
        virtual_network.collect_garbage()
        return self._node.shares


local_worker = VirtualWorker(id=COORDINATOR)
"""The script itself."""
