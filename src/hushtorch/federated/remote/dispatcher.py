"""Sends a job to the owners, and collects their own reports or the secure sum of them.

At each worker, policy/federation/ serves these requests.
"""

import os
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from hushtorch.data.matching import require_same_schema
from hushtorch.errors import DataWarning, PrivacyError, UsageError, WorkerError
from hushtorch.federated.aggregation.secure import DEFAULT_QUORUM, SecureAggregation
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.replies import Compression, DispatchResult, is_sound, read_reports
from hushtorch.federated.remote.run_setup import digest_of
from hushtorch.ranges import require_between, require_count
from hushtorch.runtime.coordinator.directory import Party, WorkerPool, find_worker
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.coordinator.rpc import Replies, RpcClient
from hushtorch.runtime.coordinator.trace import refuse_while_tracing
from hushtorch.runtime.transport.base import unexpected
from hushtorch.runtime.transport.messages import WorkerId
from hushtorch.wording import all_of

DEFAULT_DEADLINE = 600.0
_PROPERTIES_SECONDS = 60  # An owner first reads its files and builds the model.
_GRACE_SECONDS = 10
"""How long a lost worker has to come back, when nothing can go on without it."""
_PAUSE_SECONDS, _REDIAL_SECONDS = 0.05, 1.0


class Dispatcher:
    """The coordinator's connection to the owners of one data set, for one run."""

    def __init__(self, workers: Iterable[Party], data: str, deadline: float | None) -> None:
        refuse_while_tracing("a federated round")
        if deadline is not None:
            require_between("deadline", deadline, 0.001, 1e8)
        if isinstance(workers, Mapping | str) or not isinstance(workers, Iterable):
            raise UsageError(
                "pass what sy.connect gives, or a list of its workers. For data that this script "
                "has, use fl.simulate."
            )
        found = [*map(find_worker, workers)]
        self.workers = [each.id for each in found]
        if not found or len({*self.workers}) < len(found):
            raise UsageError(f"name some workers, and each only once, not {self.workers}")
        network = found[0]._network
        if network.is_in_process or any(each._network is not network for each in found):
            raise UsageError(
                "the workers must all be of one sy.connect. Virtual workers host no data sets: "
                "in one process, use fl.simulate."
            )
        if not isinstance(data, str):
            raise UsageError(f"data is the name or a tag of the owners' data set, not {data!r}")
        self.rpc, self.data, self.run = RpcClient(network), data, os.urandom(16)
        self.cluster = workers if isinstance(workers, WorkerPool) else None
        """None if the user passed a list of workers. Lost ones then do not rejoin."""
        self.owners: dict[WorkerId, wire.Properties | None] = {}
        """None stands for an owner that could not be reached at the start."""
        self.aggregators: tuple[WorkerId, ...] = ()
        self.quorum, self.names = 1, wire.Names()
        self.frozen: Sequence[Tensor] = ()
        self.compression: Compression | None = None
        self.has_redialled = False
        self._frame_bytes: dict[WorkerId, int] = {}
        self._lacking: dict[WorkerId, tuple[object, Sequence[int]]] = {}
        """By owner: a link, and the frozen parameters that its end lacks. A new link lacks all."""
        self._last_link: dict[WorkerId, object] = {}
        """The link that carried each owner's last job. It may be gone before the reply is used."""
        self.deadline, self._next_dial = deadline and float(deadline), 0.0

    def find_owners(
        self,
        setup: wire.RunSetup | None = None,
        is_resumed: bool = False,
        options: wire.RunOptions | None = None,
    ) -> dict[WorkerId, wire.Names]:
        """Fills `owners`, and returns their names. Given a `setup`, each prepares its model."""
        digests = tuple(digest_of(None, [each]) for each in self.frozen)
        request = wire.PropertiesRequest(self.data, setup, self.names, is_resumed, options, digests)
        cluster = self.cluster
        requests = dict.fromkeys(self.workers, (request, ()))
        seconds = self.deadline and max(self.deadline, _PROPERTIES_SECONDS)
        with self.rpc.network.lock:
            step = next_number()
            replies = self.rpc.gather(wire.PROPERTIES, step, requests, wire.Properties, seconds)
        for error in replies.errors.values():
            raise error
        non_owners = [w.id for w in [*cluster.holders, cluster.dealer] if w] if cluster else []
        limits = {worker: reply.body.frame_bytes for worker, reply in replies.given.items()}
        self.owners, self._frame_bytes = {}, {w: most for w, most in limits.items() if most}
        for worker in self.workers:
            if worker not in replies.given:
                self.owners |= {} if worker in non_owners else {worker: None}
            elif (properties := replies.given[worker].body).policy:
                self.owners[worker] = properties
                self._lacking[worker] = self.rpc.link(worker), properties.lacks_frozen
            elif not cluster:
                raise UsageError(f"worker {worker!r} has no data set named or tagged {self.data!r}")
        if not any(self.owners.values()):
            absent = f", and {[*self.owners]} cannot be reached" if self.owners else ""
            raise UsageError(f"no worker has a data set named or tagged {self.data!r}{absent}")
        present = {owner: each for owner, each in self.owners.items() if each}
        if any(each.has_own_schema for each in present.values()):
            require_same_schema({str(o): each.schema for o, each in present.items() if each.schema})
        return {owner: each.names for owner, each in present.items()}

    @property
    def budgets(self) -> dict[WorkerId, float]:
        """The whole epsilon of each owner that has a privacy budget."""
        return {owner: each.budget for owner, each in self.owners.items() if each and each.budget}

    def warn_of_no_noise(self, what: str) -> None:
        if self.budgets:
            warnings.warn(
                f"{what} has no noise, so the privacy budget of {all_of([*self.budgets])} does not "
                "cover it. It waits for `hushtorch approve`.",
                DataWarning,
                stacklevel=3,
            )

    def configure_sums(
        self, per_round: int, secure: SecureAggregation | None, quorum: int | None
    ) -> None:
        """Sets the aggregators and the quorum, and refuses early what an owner would refuse."""
        known = {owner: each for owner, each in self.owners.items() if each}
        if quorum is not None:
            require_count("quorum", quorum, least=2 if secure else 1)
        if secure:
            strictest = max(known, key=lambda owner: known[owner].at_least)
            if per_round < (at_least := known[strictest].at_least):
                raise PrivacyError(
                    f"{strictest!r} releases only a sum over at least {at_least} owners, and this "
                    f"would be over {per_round}"
                )
            given = max(quorum or 0, secure.quorum or 0)
            quorum = given or at_least or max(2, min(DEFAULT_QUORUM, per_round))
            self.aggregators = secure.aggregators
        self.quorum = quorum = int(quorum or 1)
        if per_round < quorum:
            raise UsageError(f"the quorum needs {quorum} clients, and a round has {per_round}")
        free = ["open", "aggregate"] if secure else ["open"]
        if asked := [owner for owner, each in known.items() if each.policy not in free]:
            hint = "" if secure else " Under the policy aggregate, a secure sum needs none."
            names = ", ".join(map(repr, asked))
            message = f"each report of {names} waits for `hushtorch approve`.{hint}"
            warnings.warn(message, DataWarning, stacklevel=3)

    def require_room(self, model_bytes: int, share_bytes: int) -> None:
        """A worker would close a link that sent more than its limit, and could not say why."""
        for worker, most in self._frame_bytes.items():
            needed = share_bytes if worker in self.aggregators[:1] else 0
            if worker in self.owners:
                frozen = sum(self.frozen[index].nbytes for index in self._frozen_for(worker))
                needed = max(needed, model_bytes + frozen)
            if needed >= most:
                raise UsageError(
                    f"this model needs messages of {needed >> 20:,} MiB, and {worker!r} takes "
                    f"{most >> 20:,}. Its owner can raise frame_mb under [limits] in its config."
                )

    def wait_for(self, clients: Sequence[WorkerId]) -> None:
        """Waits a while for a quorum of these and every aggregator. Raises if no round can work."""
        started, wanted, rpc = time.monotonic(), [*clients, *self.aggregators], self.rpc

        def is_enough() -> bool:
            ready = {w for w in wanted if rpc.link(w) and not rpc.is_busy(w)}
            return len(ready & {*clients}) >= self.quorum and ready.issuperset(self.aggregators)

        while True:
            is_any_busy = any(map(rpc.is_busy, [*self.workers, *self.aggregators]))
            if not (is_any_busy and is_enough()):  # Rejoining waits for every worker's reply.
                self._rejoin(wanted)
            patience = self.deadline or float("inf")
            if not is_any_busy:
                patience = min(patience, _GRACE_SECONDS if self.cluster else 0)
            if is_enough() or time.monotonic() - started >= patience:
                break
            time.sleep(_PAUSE_SECONDS)
        for error in rpc.why_gone(self.aggregators).values():
            raise WorkerError(f"{error}. A secure sum needs every aggregator.")
        if len(self.owners) - len(gone := rpc.why_gone(self.owners)) < self.quorum:
            reasons = "; ".join(map(str, gone.values()))
            raise WorkerError(f"{reasons}. Too few are left for the quorum of {self.quorum}.")

    def redial(self, workers: Iterable[WorkerId]) -> None:
        """Brings back lost workers while others are busy. They are not yet linked as peers."""
        self._rejoin(workers, links_peers=False)

    def _rejoin(self, workers: Iterable[WorkerId], links_peers: bool = True) -> None:
        if self.cluster and self.rpc.why_gone(workers) and time.monotonic() >= self._next_dial:
            started = time.monotonic()
            if links_peers:
                self.cluster.rejoin()
            elif self.cluster._redial():
                self.has_redialled = True
            # Dialling a frozen worker takes a whole timeout, so dial for only a tenth of the time.
            self._next_dial = started + max(_REDIAL_SECONDS, 10 * (time.monotonic() - started))

    def run_job(
        self,
        owners: Sequence[WorkerId],
        round: int,
        job: wire.Job,
        tensors: Sequence[Tensor] = (),
        state_versions: Mapping[WorkerId, tuple[int, int]] | None = None,
    ) -> DispatchResult:
        with self.rpc.network.lock:
            step, sum_config, versions = next_number(), None, state_versions or {}
            if self.aggregators:
                count = max(1, len(owners))
                sum_config = wire.SumConfig(self.aggregators, self.quorum, count, next_number())
            requests = {
                owner: self._request(owner, round, job, tensors, versions.get(owner), sum_config)
                for owner in owners
            }
            replies = self.rpc.gather(wire.JOB, step, requests, wire.JobReply, self.deadline)
            return self.result_of(replies, job, sum_config)

    def start_job(
        self,
        owner: WorkerId,
        round: int,
        job: wire.Job,
        tensors: Sequence[Tensor],
        version: tuple[int, int],
    ) -> int:
        """Sends one owner a job, and returns its step for `poll_job`."""
        with self.rpc.network.lock:
            request = self._request(owner, round, job, tensors, version, None)
            self.rpc.post(wire.JOB, step := next_number(), owner, *request)
            return step

    def poll_job(self, owner: WorkerId, step: int, into: Replies[wire.JobReply]) -> bool:
        with self.rpc.network.lock:
            return self.rpc.poll(owner, step, wire.JobReply, into)

    def _request(
        self,
        owner: WorkerId,
        round: int,
        job: wire.Job,
        tensors: Sequence[Tensor],
        version: tuple[int, int] | None,
        sum_config: wire.SumConfig | None,
    ) -> tuple[wire.JobRequest, list[Tensor]]:
        frozen = (
            self._frozen_for(owner) if isinstance(job, wire.TrainJob | wire.EvaluateJob) else ()
        )
        self._last_link[owner] = self.rpc.link(owner)
        request = wire.JobRequest(
            self.data, self.run, round, job, sum_config, version, frozen, self.names
        )
        return request, [*tensors, *(self.frozen[index] for index in frozen)]

    def _frozen_for(self, owner: WorkerId) -> tuple[int, ...]:
        every = range(len(self.frozen))
        link, lacking = self._lacking.get(owner, (None, every))
        return tuple(sorted({*every} & {*lacking}) if link is self.rpc.link(owner) else every)

    def result_of(
        self,
        replies: Replies[wire.JobReply],
        job: wire.Job,
        sum_config: wire.SumConfig | None = None,
    ) -> DispatchResult:
        """Raises an owner's error if too few reports are left without it."""
        if isinstance(job, wire.TrainJob | wire.EvaluateJob):
            self._lacking |= {owner: (self._last_link.get(owner), ()) for owner in replies.given}
            self._lacking |= dict.fromkeys(replies.errors, (None, ()))
        # Ask for the sum even with too few replies, so that the aggregators drop their shares.
        result = (
            self._sum(replies, sum_config)
            if sum_config
            else read_reports(replies, self.compression)
        )
        if (count := len(replies.given if sum_config else result.reports)) < self.quorum:
            absent = ", ".join(map(repr, [*replies.late, *replies.gone]))
            missing = absent and f", with no answer from {absent}"
            result.shortfall = f"{count} reports are below the quorum of {self.quorum}{missing}"
        for owner, error in replies.errors.items():
            if result.shortfall:
                raise error
            warnings.warn(f"{owner!r} is left out: {error}", DataWarning, stacklevel=2)
        return result

    def _sum(self, replies: Replies[wire.JobReply], config: wire.SumConfig) -> DispatchResult:
        """Asks each aggregator for its share of the sum, checks that they agree, and adds them."""
        request = wire.SumRequest([*replies.given], config, next_number(), self.deadline)
        requests = dict.fromkeys(config.aggregators, (request, ()))
        # An aggregator may wait one deadline for the shares, and another for its peers.
        seconds = self.deadline and 2 * self.deadline + 1
        shares = self.rpc.gather(wire.SUM, config.step, requests, wire.SumReply, seconds)
        for error in shares.gone.values():
            raise error
        if shares.errors:  # An owner's refusal comes first, as it may be the cause.
            raise [*replies.errors.values(), *shares.errors.values()][0]
        withheld = [f"the aggregator {each!r} missed the deadline" for each in shares.late]
        withheld += [reply.withheld for reply, _ in shares.given.values() if reply.withheld]
        if withheld:
            return DispatchResult(replies, shortfall=withheld[0])
        aggregator, (first, _) = next(iter(shares.given.items()))
        if not (first.spec and is_sound(first.spec)):
            raise unexpected(aggregator)
        format = first.spec.format
        expected = [((format.ring.length,), torch.int64)]
        for aggregator, (reply, tensors) in shares.given.items():
            is_whole = [(each.shape, each.dtype) for each in tensors] == expected
            if not (is_whole and reply == first and {*first.owners} <= {*replies.given}):
                raise unexpected(aggregator)
        total = format.ring.total(tensors[0] for _, tensors in shares.given.values())
        counted = [each for each in replies.given if each in first.owners]
        return DispatchResult(replies, counted, first.spec, sums=format.decode(total))
