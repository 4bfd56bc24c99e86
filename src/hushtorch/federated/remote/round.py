"""A round whose clients are the owners' workers. It goes on without those that are late or gone."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import torch
from torch import Tensor

from hushtorch.federated.aggregation import accumulators
from hushtorch.federated.aggregation.accumulators import Accumulator, Aggregate, RoundSkipped
from hushtorch.federated.history import ClientId, Scores
from hushtorch.federated.local.flat import FlatModel
from hushtorch.federated.named_metrics import Metric
from hushtorch.federated.processes import ProcessGroup
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.dispatcher import Dispatcher
from hushtorch.federated.remote.evaluation import scores_from
from hushtorch.federated.remote.replies import DispatchResult
from hushtorch.federated.remote.run_setup import locate_method
from hushtorch.federated.sampling import ClientSampler
from hushtorch.federated.server import AnyReport, ClientState, ServerRound, ServerState
from hushtorch.federated.settings import RunSettings
from hushtorch.runtime.aten.specs import DTYPES

_VERSIONS = "receipt"
"""The name of the state versions in `client_state`, and so in checkpoints."""


class RemoteServer(ServerState):
    """Each owner stores its own client state. `client_state` has only the version of it to use."""

    def __init__(
        self,
        settings: RunSettings,
        flat: FlatModel,
        dispatcher: Dispatcher,
        setup: wire.RunSetup,
        options: wire.RunOptions | None,
        metrics: Mapping[str, Metric],
    ) -> None:
        population = ClientSampler([*dispatcher.owners], settings)
        super().__init__(settings, population, ProcessGroup(alone=True), flat)
        self.dispatcher, self.setup = dispatcher, setup
        self.options, self._metrics, self.has_metrics = options, metrics, bool(metrics)
        dispatcher.compression = (
            (settings.compress, self.layers.size) if settings.compress else None
        )
        self.state_id = secrets.randbits(63)
        """Tells this run's client state from other runs' at an owner."""
        self.samples: float | None = None
        """The whole population's number of samples, once it is known."""

    def described(self) -> dict[str, str]:
        data, names = self.dispatcher.data, self.dispatcher.names
        population = f"{self.population.described()}, on workers that host {data!r}"
        order = {"columns": repr([*names.columns]), "classes": repr([*names.classes])}
        return super().described() | {"population": population} | order

    def version_of(self, client: int) -> tuple[int, int]:
        """The id of the client's state, and the last round that used its report."""
        kept = self.client_state.get(_VERSIONS, {}).get(client)
        return (self.state_id, 0) if kept is None else (int(kept[0]), int(kept[1]))

    @property
    def bytes_sent(self) -> int:
        """The `local` layers' first values are sent too, so that all owners get the same job."""
        return sum(each.nbytes for each in [self.model.weights, *self.model.buffers])

    def personal(self) -> None:
        """Only the owners know whether an algorithm has made personal models."""
        return

    def model_tensors(self, sent: Iterable[Tensor] = ()) -> list[Tensor]:
        return [each.cpu() for each in [self.model.weights, *self.model.buffers, *sent]]

    def run_with_model(
        self, owners: Sequence[ClientId], round: int, job: wire.Job, sent: Iterable[Tensor] = ()
    ) -> DispatchResult:
        versions = {each: self.version_of(n) for n, each in enumerate(self.population.ids)}
        return self.dispatcher.run_job(owners, round, job, self.model_tensors(sent), versions)

    def evaluate(self, round: int, is_last: bool) -> dict[str, Scores | None]:
        scores, lr, owners = {}, self.settings.lr_at(max(round, 1)), self.dispatcher.owners
        for name in self.eval_sets:
            asked = [o for o, each in owners.items() if name != "test" or not each or each.has_test]
            job = wire.EvaluateJob(
                self.setup, lr, "test" if name == "test" else "train", self.options
            )
            result = self.run_with_model(self._free(asked), round, job)
            scores[name] = scores_from(result, self._metrics, round)
        return scores

    def _free(self, owners: Iterable[ClientId]) -> list[ClientId]:
        """Those that may be given a job now."""
        return [*owners]


class RemoteRound(ServerRound):
    _server: RemoteServer

    def __init__(self, server: RemoteServer, number: int) -> None:
        super().__init__(server, number)
        self._slots = {client.id: slot for slot, client in enumerate(self._sampled)}
        self._wait_for_clients()

    def _wait_for_clients(self) -> None:
        self._server.dispatcher.wait_for([*self._slots])

    def _dispatch(
        self, owners: Sequence[ClientId], job: wire.TrainJob, sent: Mapping[str, Tensor]
    ) -> DispatchResult:
        return self._server.run_with_model(owners, self.number, job, sent.values())

    @property
    def share_of_population(self) -> float:
        server, ids, samples = self._server, self._server.population.ids, self._last.samples or 0
        if self._last.clients == len(ids):
            server.samples = samples
        if server.samples is None:
            job = wire.CountJob(is_private=bool(server.setup.privacy))
            result = server.dispatcher.run_job(ids, self.number, job)
            counts = (result.replies.given[owner].body.samples for owner in result.reports)
            total = result.sums.samples if result.sums else sum(counts)
            if len(result.counted) < len(ids):  # Assume that absent owners are of average size.
                mean = total / len(result.counted) if result.counted else 0
                return samples / max(samples, mean * len(ids))
            server.samples = total
        return samples / server.samples

    def _run_clients(
        self, report: Callable[..., AnyReport], sent: Mapping[str, Tensor], into: Accumulator | None
    ) -> tuple[AnyReport, Aggregate]:
        server, slots = self._server, self._slots
        method = locate_method(server.settings.algorithm, report)
        job = wire.TrainJob(server.setup, self.lr, *method, [*sent], server.options)
        owners = [self._sampled[slot].id for slot in self._active]
        result = self._dispatch(owners, job, sent)
        replies, spec = result.replies, result.spec
        self._stragglers.update(slots[owner] for owner in replies.late)
        self._dropouts.update(slots[owner] for owner in [*replies.gone, *replies.errors])
        if not (result.shortfall and server.settings.secure):
            unused = replies.given.keys() - {*replies.errors, *result.counted}
            self._rejected.update(slots[owner] for owner in unused)
        if result.shortfall or spec is None:
            if replies.gone and not self._rounds_in_progress():
                server.dispatcher.wait_for(server.population.ids)
            raise RoundSkipped(result.shortfall)
        self._active = [slots[owner] for owner in result.counted]
        if result.sums:
            aggregate = result.sums.mean(len(result.counted))
        else:
            aggregate = self._aggregate(result, into or self._plain_accumulator(), sent)
        own = spec.parts[: spec.reported]
        like = {part.name: torch.empty(0, *part.shape, dtype=DTYPES[part.dtype]) for part in own}
        return cast(AnyReport, like if spec.kind == "dict" else like.popitem()[1]), aggregate

    def _aggregate(
        self, result: DispatchResult, accumulator: Accumulator, sent: Mapping[str, Tensor]
    ) -> Aggregate:
        read = sum(each.nbytes for each in sent.values())
        for owner, report in result.reports.items():
            slot, reply = self._slots[owner], result.replies.given[owner].body
            parts, sizes = self._as_buffered(
                {name: accumulators.widened(each) for name, each in report.items()},
                torch.tensor([reply.samples], dtype=torch.float64),
                self._sampled[slot].started,
            )
            if accumulator.fits(parts, sizes):  # An honest owner has checked this too.
                accumulator.add([slot], sizes, parts)
                self._add_cost(slot, reply.samples, result.bytes_written[owner], read, reply.flops)
            else:
                self._rejected.add(slot)
        self._deactivate(self._rejected)
        if len(self._active) < (quorum := self._server.dispatcher.quorum):
            raise RoundSkipped(f"{len(self._active)} reports are below the quorum of {quorum}")
        return accumulator.close()

    def _new_client_state(self) -> ClientState:
        clients, version_of = (
            (self._sampled[slot] for slot in self._active),
            self._server.version_of,
        )
        versions = {c.number: torch.tensor([version_of(c.number)[0], c.started]) for c in clients}
        return {_VERSIONS: versions}
