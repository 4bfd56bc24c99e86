"""FedBuff over workers: each owner trains at its own pace, and a round takes the first reports."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from hushtorch.federated import rng
from hushtorch.federated.aggregation.accumulators import BUFFERS, LOSS
from hushtorch.federated.history import ClientId, Scores
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.replies import DispatchResult
from hushtorch.federated.remote.round import RemoteRound, RemoteServer
from hushtorch.federated.remote.run_setup import locate_method
from hushtorch.federated.sampling import SampledClient
from hushtorch.runtime.coordinator.rpc import Replies
from hushtorch.runtime.transport.base import unexpected


class _Job(NamedTuple):
    round: int
    step: int
    sent_at: float


class AsyncServer(RemoteServer):
    """An owner is idle, training, or has a reply that waits for a step. It has one job at most."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._training: dict[ClientId, _Job] = {}
        self._waiting: dict[ClientId, int] = {}
        """In the order of arrival, with the round in which each started."""
        self._replies: Replies[wire.JobReply] = Replies()
        self.buffered: Replies[wire.JobReply] = Replies()
        """The current round's reports, and the jobs that have failed since the last round."""

    @property
    def rounds_in_progress(self) -> set[int]:
        return {job.round for job in self._training.values()} | {*self._waiting.values()}

    @property
    def _reports(self) -> list[ClientId]:
        """Of the replies that wait, those that were not withheld."""
        return [owner for owner, (reply, _) in self._replies.given.items() if reply.spec]

    def sample(self, round: int) -> list[SampledClient]:
        """Waits for a full buffer, or until no more can come. Failed jobs take no place in it."""
        buffer, ids = self.population.per_round, self.population.ids
        if not (self._training or self._waiting):
            self.dispatcher.wait_for(ids)
        order = rng.generator_for(self.settings.seed, "async", round).permutation(len(ids))
        while len(self._reports) < buffer:
            self.dispatcher.redial(ids)
            self._start([ids[number] for number in order], round)
            if not self._training:
                break
            self._collect()
        surplus = self._reports[buffer:]
        self.buffered = self._replies
        self._replies = Replies({owner: self.buffered.given.pop(owner) for owner in surplus})
        started, self._waiting = self._waiting, {o: self._waiting.pop(o) for o in surplus}
        return self.population.as_sampled({ids.index(owner): at for owner, at in started.items()})

    def evaluate(self, round: int, is_last: bool) -> dict[str, Scores | None]:
        """Only the last scores wait for the owners that are still training."""
        self._collect()
        while is_last and self._training:
            self._collect()
        return super().evaluate(round, is_last)

    def _free(self, owners: Iterable[ClientId]) -> list[ClientId]:
        return [owner for owner in owners if owner not in self._training]

    def _start(self, owners: Iterable[ClientId], round: int) -> None:
        algorithm, rpc = self.settings.algorithm, self.dispatcher.rpc
        for owner in self._free(owners):
            is_idle = owner not in self._waiting and rpc.link(owner) and not rpc.is_busy(owner)
            if is_idle and len(self._training) < self.settings.concurrency:
                method = locate_method(algorithm, algorithm.local_update)
                job = wire.TrainJob(
                    self.setup, self.settings.lr_at(round), *method, [], self.options
                )
                version = self.version_of(self.population.ids.index(owner))
                step = self.dispatcher.start_job(owner, round, job, self.model_tensors(), version)
                self._training[owner] = _Job(round, step, time.monotonic())

    def _collect(self) -> None:
        """Takes the replies that have come, and gives up on those past the deadline."""
        deadline = self.dispatcher.deadline
        for owner, job in [*self._training.items()]:
            if not self.dispatcher.poll_job(owner, job.step, self._replies):
                if deadline is None or time.monotonic() - job.sent_at < deadline:
                    continue
                self._replies.late.append(owner)
            self._waiting[owner] = self._training.pop(owner).round
            reply = self._replies.given.get(owner)
            if reply and reply.body.spec and not self._fits_model(reply.body.spec):
                del self._replies.given[owner]
                self._replies.errors[owner] = unexpected(owner)

    def _fits_model(self, spec: wire.ReportSpec) -> bool:
        """A small buffer has too few reports to tell a faulty one by the others."""
        buffers = sum(self.model.buffers[index].numel() for index in self.reported_buffers)
        others = {BUFFERS: buffers, LOSS: 1}
        return all(n == others.get(name, self.layers.size) for name, n in spec.lengths.items())


class AsyncRound(RemoteRound):
    _server: AsyncServer

    def _wait_for_clients(self) -> None:
        """The sample is of those that have answered."""

    def _dispatch(
        self, owners: Sequence[ClientId], job: wire.TrainJob, sent: Mapping[str, Tensor]
    ) -> DispatchResult:
        return self._server.dispatcher.result_of(self._server.buffered, job)

    def _rounds_in_progress(self) -> Iterable[int]:
        return self._server.rounds_in_progress
