"""The RPC client, with which the script calls a named service on its workers.

Saves, approvals, peering and federated rounds are such services; `party/services.py` is the other
end. A request and its replies carry the same step number, and reading one step's replies discards
those of earlier steps. So hold the network's lock from sending a request until its replies are in.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import msgspec
from torch import Tensor

from hushtorch.errors import HushError, WorkerError
from hushtorch.runtime.coordinator.network import Network, next_number
from hushtorch.runtime.transport.base import Payload, decode_reply
from hushtorch.runtime.transport.frames import Frame
from hushtorch.runtime.transport.messages import RpcRequest, WorkerId

_Body = TypeVar("_Body")
_POLL_SECONDS = 0.001


@dataclass
class Replies(Generic[_Body]):
    """What came of a `gather`. Each worker that was asked is in exactly one field."""

    given: dict[WorkerId, Payload[_Body]] = field(default_factory=dict)
    errors: dict[WorkerId, HushError] = field(default_factory=dict)
    """The workers that replied with an error."""
    gone: dict[WorkerId, HushError] = field(default_factory=dict)
    """The workers whose connection is lost."""
    late: list[WorkerId] = field(default_factory=list)
    """The workers that missed the deadline, or are still busy with an earlier request."""


class RpcClient:
    """Use `call` when every worker must reply, and `gather` when some may be slow or gone."""

    def __init__(self, network: Network) -> None:
        self.network, self._transport = network, network.transport
        self._pending: dict[WorkerId, tuple[object, int]] = {}
        """The link and the step of each request from `gather` or `post` that has no reply yet."""

    def call(
        self, service: str, body: object, workers: Sequence[WorkerId], kind: type[_Body]
    ) -> list[_Body]:
        """Returns each worker's reply, decoded as `kind`, or raises the first one's error."""
        with self.network.lock:
            step = self.start(service, body, workers)
            return [self.receive(worker, step, kind).body for worker in workers]

    def start(self, service: str, body: object, workers: Sequence[WorkerId]) -> int:
        """Sends one request to all the workers, or to none if one is gone. Returns its step."""
        self.network.collect_garbage()
        request = RpcRequest(next_number(), service, msgspec.msgpack.encode(body))
        self.network.deliver(request, dict.fromkeys(workers, ()))
        return request.step

    def receive(self, worker: WorkerId, step: int, kind: type[_Body]) -> Payload[_Body]:
        """Waits for the worker's next reply in this step, and raises if it is an error."""
        frame = self._transport.answer(worker, step)
        size = len(frame.header()) + frame.payload_bytes()
        self.network.own_node.traffic.coordinator_bytes += size
        return decode_reply(worker, frame, kind)

    def gather(
        self,
        service: str,
        step: int,
        requests: Mapping[WorkerId, tuple[object, Sequence[Tensor]]],
        kind: type[_Body],
        seconds: float | None,
    ) -> Replies[_Body]:
        """Sends each worker its own body and tensors, and waits up to `seconds` for the replies.

        No worker can make the others wait longer: unlike `start`, this does not block while a
        request is being written. The caller takes `step` from `next_number`, so that a body can
        refer to later steps.
        """
        replies: Replies[_Body] = Replies(gone=self.why_gone(requests))
        asked = [w for w in requests if w not in replies.gone and not self.is_busy(w)]
        for worker in asked:
            self.post(service, step, worker, *requests[worker])
        for worker in self._transport.arrivals(asked, step, seconds):
            self._read(worker, step, kind, replies)
        heard = {*replies.given, *replies.errors, *replies.gone}
        replies.late = [worker for worker in requests if worker not in heard]
        replies.given = {w: replies.given[w] for w in requests if w in replies.given}
        return replies

    def post(
        self, service: str, step: int, worker: WorkerId, body: object, tensors: Sequence[Tensor]
    ) -> None:
        """Queues one worker's request. Ask it nothing else until `poll` has read the reply."""
        request = RpcRequest(step, service, msgspec.msgpack.encode(body))
        self.network.count_command(request, self._transport.send(worker, Frame(request, tensors)))
        self._pending[worker] = self.link(worker), step

    def poll(self, worker: WorkerId, step: int, kind: type[_Body], into: Replies[_Body]) -> bool:
        """Whether a posted request has ended. If so, the worker is added to `into`."""
        if self._is_abandoned(worker):
            del self._pending[worker]
            lost = WorkerError(f"the request to {worker!r} was cut short by another command")
            into.gone[worker] = self.why_gone([worker]).get(worker, lost)
        elif [*self._transport.arrivals([worker], step, _POLL_SECONDS)]:
            self._read(worker, step, kind, into)
        return worker not in self._pending

    def _read(self, worker: WorkerId, step: int, kind: type[_Body], into: Replies[_Body]) -> None:
        del self._pending[worker]
        try:
            into.given[worker] = self.receive(worker, step, kind)
        except HushError as error:
            (into.errors if self.link(worker) else into.gone)[worker] = error

    def _is_abandoned(self, worker: WorkerId) -> bool:
        link, step = self._pending[worker]
        return link is not self.link(worker) or step <= self._transport.finished_step

    def link(self, worker: WorkerId) -> object | None:
        """None while the worker is gone, and a different object once it has rejoined."""
        return self._transport.live_link(worker)

    def why_gone(self, workers: Iterable[WorkerId]) -> dict[WorkerId, HushError]:
        """The error of each of these workers that cannot be reached."""
        reasons: dict[WorkerId, HushError] = {}
        for worker in workers:
            try:
                self.network.require_alive(worker)
            except WorkerError as error:
                reasons[worker] = error
        return reasons

    def is_busy(self, worker: WorkerId) -> bool:
        """Whether the worker is still on a request whose deadline it missed."""
        if worker in self._pending:
            step = self._pending[worker][1]
            if self._is_abandoned(worker) or [
                *self._transport.arrivals([worker], step, _POLL_SECONDS)
            ]:
                del self._pending[worker]
        return worker in self._pending
