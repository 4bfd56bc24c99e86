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
from hushtorch.federated.local.scoring import scores_of, scores_of_secure_sum
from hushtorch.federated.processes import ProcessGroup
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.dispatcher import Dispatcher, DispatchResult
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
        self, settings: RunSettings, flat: FlatModel, dispatcher: Dispatcher, setup: wire.RunSetup
    ) -> None:
        population = ClientSampler([*dispatcher.owners], settings)
        super().__init__(settings, population, ProcessGroup(alone=True), flat)
        self.dispatcher, self.setup, dispatcher.frozen = dispatcher, setup, flat.frozen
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

    def run_with_model(
        self, owners: Sequence[ClientId], round: int, job: wire.Job, sent: Iterable[Tensor] = ()
    ) -> DispatchResult:
        versions = {each: self.version_of(n) for n, each in enumerate(self.population.ids)}
        tensors = [each.cpu() for each in [self.model.weights, *self.model.buffers, *sent]]
        return self.dispatcher.run_job(owners, round, job, tensors, versions)

    def evaluate(self, round: int) -> dict[str, Scores | None]:
        scores, lr, owners = {}, self.settings.lr_at(max(round, 1)), self.dispatcher.owners
        for name in self.eval_sets:
            asked = [o for o, each in owners.items() if name != "test" or not each or each.has_test]
            job = wire.EvaluateJob(self.setup, lr, "test" if name == "test" else "train")
            result = self.run_with_model(asked, round, job)
            lengths = result.spec and result.spec.lengths
            if result.sums and lengths == {"totals": 5}:
                scores[name] = scores_of_secure_sum(result.sums.parts["totals"])
            elif result.reports and lengths == {"totals": 4}:
                totals = torch.cat([each["totals"] for each in result.reports.values()])
                scores[name] = scores_of(accumulators.widened(totals), result.counted)
        return scores


class RemoteRound(ServerRound):
    _server: RemoteServer

    def __init__(self, server: RemoteServer, number: int) -> None:
        super().__init__(server, number)
        self._slots = {client.id: slot for slot, client in enumerate(self._sampled)}
        server.dispatcher.wait_for([*self._slots])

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
        job = wire.TrainJob(server.setup, self.lr, *method, [*sent])
        owners = [self._sampled[slot].id for slot in self._active]
        result = server.run_with_model(owners, self.number, job, sent.values())
        replies, spec = result.replies, result.spec
        self._stragglers.update(slots[owner] for owner in replies.late)
        self._dropouts.update(slots[owner] for owner in [*replies.gone, *replies.errors])
        if not (result.shortfall and server.settings.secure):
            unused = replies.given.keys() - {*replies.errors, *result.counted}
            self._rejected.update(slots[owner] for owner in unused)
        if result.shortfall or spec is None:
            if replies.gone:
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
            sizes = torch.tensor([reply.samples], dtype=torch.float64)
            parts = {name: accumulators.widened(each) for name, each in report.items()}
            if accumulator.fits(parts, sizes):  # An honest owner has checked this too.
                accumulator.add([slot], sizes, parts)
                written = accumulators.bytes_written(report)
                self._add_cost(slot, reply.samples, written, read, reply.flops)
            else:
                self._rejected.add(slot)
        self._deactivate(self._rejected)
        if len(self._active) < (quorum := self._server.dispatcher.quorum):
            raise RoundSkipped(f"{len(self._active)} reports are below the quorum of {quorum}")
        return accumulator.close()

    def _new_client_state(self) -> ClientState:
        numbers = (self._sampled[slot].number for slot in self._active)
        versions = {n: torch.tensor([self._server.version_of(n)[0], self.number]) for n in numbers}
        return {_VERSIONS: versions}
