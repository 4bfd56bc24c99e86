"""An owner in a federated round or a secure sum. `Owner.run_job` decides what leaves, by policy:

open       Anything leaves, and so does the text of an error.
aggregate  A share of a secure sum leaves, once a round, with the owner's quorum for the aggregators
           to enforce. All else is as under ask.
ask        Nothing leaves before the owner approves, not even the news that the work failed.

With a privacy budget, only a report of DP-SGD leaves unasked. Its cost is on disk before it leaves,
and also if it is withheld, as that may depend on its noisy values. limits.py has the other limits.
"""

import contextlib
import functools
import logging
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from hushtorch.accounting import GaussianMechanism
from hushtorch.errors import HushError, PrivacyError, UsageError, WorkerError
from hushtorch.federated.aggregation.accumulators import widened
from hushtorch.federated.aggregation.rows import largest_of
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.run_setup import digest_of
from hushtorch.policy.approval_queue import ApprovalQueue
from hushtorch.policy.budget import BudgetLedger
from hushtorch.policy.datasets import GuardedDataset
from hushtorch.policy.federation import allowed_code
from hushtorch.policy.federation.aggregator import Aggregator
from hushtorch.policy.federation.descriptions import release_of, subject_of
from hushtorch.policy.federation.differences import DifferenceLedger
from hushtorch.policy.federation.jobs import LocalRun, ModelMismatch, count_rows, prepare_plan
from hushtorch.policy.federation.ledger import HISTORY, PRIVATE_STATE, Ledger
from hushtorch.policy.federation.limits import ReportLimits
from hushtorch.policy.federation.local_report import LocalReport
from hushtorch.runtime.aten.execution import seeded
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.party.resources import return_freed_memory
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.transport.base import Payload
from hushtorch.runtime.transport.messages import COORDINATOR
from hushtorch.runtime.transport.tls_transport import TlsTransport

log = logging.getLogger(__name__)
_LARGE = 1 << 25
"""From this many numbers, memory matters more than the time to get it anew."""


class Owner:
    def __init__(
        self,
        node: Node,
        transport: TlsTransport,
        datasets: Mapping[str, GuardedDataset],
        approvals: ApprovalQueue,
        frame_bytes: int,
    ) -> None:
        self._id, self._node, self._transport = node.id, node, transport
        self._datasets, self._approvals = datasets, approvals
        self._ledger = Ledger(approvals.state.ledger_file)
        self._aggregator = Aggregator(node.id, transport, approvals, self._ledger)
        self._budgets = BudgetLedger(approvals.state.folder, str(node.id))
        differences = DifferenceLedger(approvals.state.folder)
        self._limits = {name: ReportLimits(each, differences) for name, each in datasets.items()}
        self._frame_bytes = frame_bytes
        self._run: LocalRun | None = None
        self.services = {
            wire.PROPERTIES: Service(wire.PropertiesRequest, self.properties),
            wire.JOB: Service(wire.JobRequest, self.run_job),
            wire.SUM: Service(wire.SumRequest, self._aggregator.sum),
        }

    def properties(
        self, request: wire.PropertiesRequest, step: int, tensors: Sequence[Tensor]
    ) -> wire.Properties:
        """Tells a data set's policy and names, and checks a new run against the owner's code."""
        if not (data := self._find(request.data)):
            return wire.Properties(None, frame_bytes=self._frame_bytes)
        limits, rules, lacking = self._limits[data.name], data.rules, tuple[int, ...]()
        if setup := request.setup:
            self._run = None  # A new run starts from the owner's code as it is.
            limits.require_allowed(wire.TrainJob(setup, 0.0, None, "", [], request.options))
            run = self._set_up(limits, setup, request.options, request.names)
            cost, lacking = run.round_cost, run.lacks_frozen(request.frozen_digests)
            if cost and setup.privacy and limits.budget and not request.is_resumed:
                self._require_room(limits, replace(cost, steps=cost.steps * setup.privacy.rounds))
        has_test = bool(setup) and limits.rows("test") >= limits.min_rows
        at_least = limits.quorum.at_least if limits.quorum else 0
        listing = data.listing()
        table = listing.schema and listing.schema.without(*listing.key), listing.has_own_schema
        terms = rules.policy, (*rules.holders,), at_least, has_test
        budget = limits.budget.epsilon if limits.budget else None
        return wire.Properties(*terms, listing.names, *table, budget, lacking, self._frame_bytes)

    def run_job(
        self, request: wire.JobRequest, step: int, tensors: Sequence[Tensor]
    ) -> wire.JobReply | Payload[wire.JobReply]:
        """Computes a report, and releases it to the coordinator or in shares to the aggregators."""
        if not (data := self._find(request.data)):
            raise UsageError(
                f"worker {self._id!r} has no data set named or tagged {request.data!r}"
            )
        limits, job, sum_config = self._limits[data.name], request.job, request.sum_config
        policy = data.rules.policy
        if sum_config:
            self._require_aggregators(limits, sum_config, step)
            if isinstance(job, wire.TrainJob) and job.options and job.options.compress:
                # Its error would be most of an update that was to leave only in a sum.
                raise PrivacyError("a report for a secure sum is not compressed")
        limits.require_allowed(job, is_summed=bool(sum_config))
        tensors = [*map(_out_of_inference_mode, tensors)]
        sent = tensors[: len(tensors) - len(request.frozen)]
        compute, cost = self._prepare(request, limits, tensors)
        if cost and limits.budget:
            self._require_room(limits, cost)
        is_covered = not limits.budget or wire.is_private(job)
        is_asked = policy != "open" and not (policy == "aggregate" and sum_config and is_covered)
        why_changed = limits.why_changed(job, records=not is_asked)
        # Scores are only withheld, as an error would end a run whose training is done.
        if why_changed and not is_asked and not isinstance(job, wire.EvaluateJob):
            raise PrivacyError(
                f"{why_changed}. It is held back until more rows have changed, or its owner "
                'approves one report under policy = "ask".'
            )
        if sum_config and policy == "aggregate":
            self._require_first_report(request, data)

        # From here on, a failure may depend on the samples, so it is as private as a result.
        result, failure = None, None
        try:
            # A coordinator can draw from the session's generator, so the job has one of its own.
            own_generator = seeded(secrets.randbits(63), self._node.store.device)
            with self._hiding_errors(data), torch.no_grad(), own_generator:
                limits.require_samples(job)
                result = compute()
            if reason := (not is_asked and why_changed) or _why_unusable(result, request, limits):
                log.warning("%s on %r is withheld: %s", subject_of(job), data.name, reason)
                result = None
        except HushError as error:
            if policy == "open":
                raise
            failure = error

        spend = functools.partial(self._spend, limits, job, cost)
        release = release_of(request, limits, result, cost, why_changed)
        if is_asked:
            self._approvals.ask(release, request_id=_request_id(request, step, sent), spend=spend)
            limits.record_rows(job)
        else:
            release = replace(release, epsilon_spent=spend())
            if result:
                self._approvals.record("released", release)
        if not result:
            self._approvals.record("withheld", release)
        elif result.remembered and (version := request.state_version):
            history = bytearray(digest_of((result.history, job, request.round), sent))
            state = {**result.remembered, HISTORY: torch.frombuffer(history, dtype=torch.uint8)}
            self._ledger.remember(_state_name(data, job), version[0], request.round, state)

        if sum_config:  # The coordinator hears the same from an owner who has nothing to share.
            self._share(request, sum_config, limits, sent, result)
        elif failure:
            raise failure
        elif result:
            return result.payload
        return wire.JobReply()

    def _find(self, name_or_tag: str) -> GuardedDataset | None:
        tagged = [name for name, each in self._datasets.items() if name_or_tag in each.tags]
        if name_or_tag in self._datasets or not tagged:
            return self._datasets.get(name_or_tag)
        if len(tagged) > 1:
            raise UsageError(
                f"on {self._id!r}, {tagged} all have the tag {name_or_tag!r}: name one"
            )
        return self._datasets[tagged[0]]

    def _spend(
        self, limits: ReportLimits, job: wire.Job, cost: GaussianMechanism | None
    ) -> float | None:
        """The epsilon so far, if the budget covers the job. The public count of rows is free."""
        if not (limits.budget and wire.is_private(job)):
            return None
        return self._budgets.spend(limits.data.name, limits.budget, [cost] if cost else [])

    def _require_room(self, limits: ReportLimits, cost: GaussianMechanism) -> None:
        assert limits.budget
        try:
            self._budgets.require_room(limits.data.name, limits.budget, [cost])
        except PrivacyError as error:
            raise PrivacyError(f"at {self._id!r}, {error}") from None

    def _set_up(
        self,
        limits: ReportLimits,
        setup: wire.RunSetup,
        given: wire.RunOptions | None,
        names: wire.Names,
    ) -> LocalRun:
        run, data, options = self._run, limits.data, given or wire.RunOptions()
        if not (
            run and (run.data, run.setup, run.options, run.names) == (data, setup, options, names)
        ):
            trained = (each for each in setup.layers if each.name not in setup.frozen)
            if sum(math.prod(each.shape) for each in trained) > _LARGE:
                return_freed_memory()
            run = LocalRun(limits, setup, options, names, self._node.store.device)
            with self._hiding_errors(data), torch.no_grad():
                run.trainer.flops  # noqa: B018  # This builds the model, and tries it once.
            run.layers  # noqa: B018  # It checks the patterns, which needs no sample.
            run.trainer.model.release()
            self._run = run
        return run

    def _prepare(
        self, request: wire.JobRequest, limits: ReportLimits, tensors: Sequence[Tensor]
    ) -> tuple[Callable[[], LocalReport], GaussianMechanism | None]:
        """The job as a function, and its cost if it has noise. It runs nothing on the samples."""
        job, data = request.job, limits.data
        if isinstance(job, wire.CountJob):
            return functools.partial(count_rows, limits, job), None
        if isinstance(job, wire.PlanJob):
            return prepare_plan(data, job.plan, request.names), None
        run = self._set_up(limits, job.setup, job.options, request.names)
        count = len(job.sent) if isinstance(job, wire.TrainJob) else 0
        model, state = run.accept(tensors, count, request.frozen), {}
        if request.state_version:
            training = request.round if isinstance(job, wire.TrainJob) else None
            state = self._ledger.recall(_state_name(data, job), request.state_version, training)
        history = bytes(state.pop(HISTORY).tolist()) if HISTORY in state else b""
        if isinstance(job, wire.TrainJob):
            report = allowed_code.report(run.algorithm, job.component, job.method)
            sent = tensors[1 + len(model.buffers) :][:count]
            work = functools.partial(run.train, job, report, request.round, model, sent, state)
        else:
            owners = _most_owners(request.sum_config, limits) if request.sum_config else None
            work = functools.partial(run.score, job, model, state, owners)
        cost = run.round_cost if isinstance(job, wire.TrainJob) else None
        return lambda: work()._replace(history=history, recalled=[*state]), cost

    def _require_aggregators(self, limits: ReportLimits, config: wire.SumConfig, step: int) -> None:
        data = limits.data
        named, holders, count = config.aggregators, data.rules.holders, config.owner_count
        if len({*named}) < len(named) or COORDINATOR in named or config.step <= step:
            raise PrivacyError("a secure sum needs different workers as its aggregators")
        if {*named} != {*holders} and (holders or data.rules.policy != "open"):
            raise PrivacyError(
                f"{self._id!r} shares {data.name!r} only among the holders {[*holders]} of its "
                f"config, so {[*named]} cannot be the aggregators"
            )
        # The reports of `_most_owners` sum to under 2^62, so twice as many still fit in an int64.
        if count > 2 * _most_owners(config, limits):
            raise UsageError(f"{self._id!r} names too few `owners` for a sum over {count}")
        for peer in named:
            if peer != self._id:
                self._transport.require_alive(peer)

    def _require_first_report(self, request: wire.JobRequest, data: GuardedDataset) -> None:
        what = subject_of(request.job)
        if not self._ledger.record_report(digest_of((data.name, request.run, request.round, what))):
            raise PrivacyError(
                f"{self._id!r} has already shared {what} in round {request.round} of this run. The "
                "policy aggregate allows that once a round."
            )

    def _share(
        self,
        request: wire.JobRequest,
        sum_config: wire.SumConfig,
        limits: ReportLimits,
        tensors: Sequence[Tensor],
        result: LocalReport | None,
    ) -> None:
        """Sends each aggregator its share, or word that there is none so that it need not wait."""
        share = None
        parts: list[list[Tensor]] = [[] for _ in sum_config.aggregators]
        if result:
            # A plan has no rounds, so another round number must not make it another job.
            round = None if isinstance(request.job, wire.PlanJob) else request.round
            share = wire.ReportShare(
                nonce=os.urandom(16),
                data=limits.data.name,
                job_digest=digest_of((request.job, round), tensors if round is not None else ()),
                round_digest=digest_of((request.run, request.round, request.data, request.names)),
                sum_config=sum_config,
                spec=result.spec,
                owner_quorum=limits.quorum,
                order=result.order,
                basis=result.basis,
                history=result.history,
                undefined=tuple(
                    name
                    for name, part in result.parts.items()
                    if isinstance(request.job, wire.EvaluateJob)
                    and name.startswith(wire.METRIC)
                    and not part.any()
                ),
            )
            format = result.spec.format
            (row,) = format.encode(result.parts, torch.tensor([result.samples]))
            parts = [[part] for part in format.ring.split(row, len(parts))]
        for peer, part in zip(sum_config.aggregators, parts, strict=True):
            if peer == self._id:
                self._aggregator.own_share = Payload(share, part) if share else None
            else:
                size = self._transport.send_reply(peer, sum_config.step, share, part)
                self._node.traffic.bytes += size

    @contextlib.contextmanager
    def _hiding_errors(self, data: GuardedDataset) -> Iterator[None]:
        """An error's text may quote a sample, so it leaves only if the data is open."""
        try:
            yield
        except ModelMismatch:
            raise
        except Exception as error:
            log.warning("federated work on %r failed", data.name, exc_info=True)
            why = "its log says why"
            if data.rules.policy == "open":
                why = str(error) if isinstance(error, HushError) else repr(error)
            raise WorkerError(f"the work on {data.name!r} failed on {self._id!r}: {why}") from None


def _out_of_inference_mode(tensor: Tensor) -> Tensor:
    """A clone is aligned, so its sums round as usual. A large tensor is too costly to copy."""
    if tensor.numel() <= _LARGE:
        return tensor.clone()
    raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
    return torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape)


def _request_id(request: wire.JobRequest, step: int, tensors: Sequence[Tensor]) -> str:
    """The same at every owner. It covers the weights, so no other job can be sent under it."""
    common = replace(request, state_version=None, frozen=())
    return digest_of((common, step), tensors)[:8].hex()


def _state_name(data: GuardedDataset, job: wire.Job) -> str:
    """State that was computed with no noise must not reach a private report."""
    is_private = isinstance(job, wire.TrainJob | wire.EvaluateJob) and job.setup.privacy
    return f"{data.name}{PRIVATE_STATE}" if is_private else data.name


def _most_owners(sum_config: wire.SumConfig, limits: ReportLimits) -> int:
    """How many reports the sum must have room for, which sets what is too large to share.

    Under `aggregate` the owner's config says, or a coordinator could search for a report's value.
    """
    return len(limits.quorum.owners if limits.quorum else ()) or sum_config.owner_count


def _why_unusable(
    result: LocalReport, request: wire.JobRequest, limits: ReportLimits
) -> str | None:
    """The text depends on the samples, so it is for the owner's log alone."""
    format, size = result.spec.format, torch.tensor([result.samples])
    count = _most_owners(request.sum_config, limits) if request.sum_config else None
    for name, sent in result.parts.items():
        part = widened(sent)
        largest = float(largest_of(part)) if part.numel() else 0
        if not (isinstance(request.job, wire.EvaluateJob) or math.isfinite(largest)):
            return f"its {name!r} has NaN or infinity. Scale the columns, or lower the rate."
        if count is not None and not format.fits({name: part}, size, count):
            return (
                f"its {name!r} reaches {largest:.3g}, and a secure sum takes up to "
                f"{format.limit(name, count) / result.samples:.3g}. Scale the columns, or lower "
                "the rate."
            )
    return None
