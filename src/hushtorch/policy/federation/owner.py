"""An owner in a federated round or a secure sum. `Owner.run_job` decides what leaves, by policy:

open       Anything leaves, and so does the text of an error.
aggregate  A share of a secure sum leaves, once a round, with the owner's quorum for the aggregators
           to enforce. All else is as under ask.
ask        Nothing leaves before the owner approves, not even the news that the work failed.
"""

import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence

import msgspec
import torch
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, UsageError, WorkerError
from hushtorch.federated.aggregation.accumulators import widened
from hushtorch.federated.local.scoring import for_secure_sum
from hushtorch.federated.remote import wire
from hushtorch.federated.remote.run_setup import digest_of
from hushtorch.policy.approval_queue import ApprovalQueue
from hushtorch.policy.datasets import GuardedDataset
from hushtorch.policy.federation import allowed_code
from hushtorch.policy.federation.aggregator import Aggregator
from hushtorch.policy.federation.descriptions import release_of, subject_of
from hushtorch.policy.federation.jobs import (
    LocalReport,
    LocalRun,
    MatchedSamples,
    ModelMismatch,
    samples_of,
)
from hushtorch.policy.federation.ledger import Ledger
from hushtorch.runtime.party.node import Node
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.transport.base import Payload
from hushtorch.runtime.transport.messages import COORDINATOR
from hushtorch.runtime.transport.tls_transport import TlsTransport

log = logging.getLogger(__name__)


class Owner:
    def __init__(
        self,
        node: Node,
        transport: TlsTransport,
        datasets: Mapping[str, GuardedDataset],
        approvals: ApprovalQueue,
    ) -> None:
        self._id, self._node, self._transport = node.id, node, transport
        self._datasets, self._approvals = datasets, approvals
        self._ledger = Ledger(approvals.state.ledger_file)
        self._aggregator = Aggregator(node.id, transport, approvals, self._ledger)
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
            return wire.Properties(None)
        if request.setup:
            self._run = None  # A new run starts from the owner's code as it is.
            self._set_up(data, request.setup, request.names)
        rules, has_test = data.rules, bool(request.setup and data.samples("test"))
        at_least = (rules.at_least or 0) if rules.policy == "aggregate" else 0
        listing = data.listing()
        table = listing.schema and listing.schema.without(*listing.key), listing.has_own_schema
        holders = (*rules.holders,)
        return wire.Properties(rules.policy, holders, at_least, has_test, listing.names, *table)

    def run_job(
        self, request: wire.JobRequest, step: int, tensors: Sequence[Tensor]
    ) -> wire.JobReply | Payload[wire.JobReply]:
        """Computes a report, and releases it to the coordinator or in shares to the aggregators."""
        if not (data := self._find(request.data)):
            raise UsageError(
                f"worker {self._id!r} has no data set named or tagged {request.data!r}"
            )
        policy, sum_config = data.rules.policy, request.sum_config
        if sum_config:
            self._require_aggregators(data, sum_config, step)
        tensors = [each.clone() for each in tensors]  # They may have been read in inference mode.
        compute = self._prepare(request, data, tensors)
        if sum_config and policy == "aggregate":
            self._require_first_report(request, data)

        # From here on, a failure may depend on the samples, so it is as private as a result.
        result, failure = None, None
        try:
            with self._hiding_errors(data), torch.no_grad():
                result = compute()
            if reason := _why_unusable(result, request, data):
                log.warning("%s on %r is withheld: %s", subject_of(request.job), data.name, reason)
                result = None
        except HushError as error:
            if policy == "open":
                raise
            failure = error

        release = release_of(request, data, result)
        if policy == "ask" or (policy == "aggregate" and not sum_config):
            self._approvals.ask(release)
        elif result:
            self._approvals.record("released", release)
        if not result:
            self._approvals.record("withheld", release)
        elif result.remembered and (version := request.state_version):
            self._ledger.remember(data.name, version[0], request.round, result.remembered)

        if sum_config:  # The coordinator hears the same from an owner who has nothing to share.
            self._share(request, sum_config, data, tensors[: len(tensors) - request.frozen], result)
        elif failure:
            raise failure
        elif result:
            reply = wire.JobReply(result.spec, result.samples, result.flops)
            return Payload(reply, [*result.parts.values()])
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

    def _set_up(self, data: GuardedDataset, setup: wire.RunSetup, names: wire.Names) -> LocalRun:
        run = self._run
        if not (run and (run.data, run.setup, run.names) == (data, setup, names)):
            run = LocalRun(data, setup, names, self._node.store.device)
            with self._hiding_errors(data), torch.no_grad():
                run.trainer.flops  # noqa: B018  # This builds the model, and tries it once.
            self._run = run
        return run

    def _prepare(
        self, request: wire.JobRequest, data: GuardedDataset, tensors: Sequence[Tensor]
    ) -> Callable[[], LocalReport]:
        """Returns the job as a function, after every check that does not run it on the samples."""
        job = request.job
        if isinstance(job, wire.CountJob):
            return lambda: LocalReport.of({}, wire.SampleOrder(), len(samples_of(data, "train")[0]))
        if isinstance(job, wire.PlanJob):
            return _prepare_plan(data, job.plan, request.names)
        run = self._set_up(data, job.setup, request.names)
        count = len(job.sent) if isinstance(job, wire.TrainJob) else 0
        model, state = run.accept(tensors, count, request.frozen), {}
        if request.state_version:
            training = request.round if isinstance(job, wire.TrainJob) else None
            state = self._ledger.recall(data.name, request.state_version, training)
        if isinstance(job, wire.TrainJob):
            report = allowed_code.report(run.algorithm, job.component, job.method)
            sent = tensors[1 + len(model.buffers) :][:count]
            return functools.partial(run.train, job, report, request.round, model, sent, state)

        def scored() -> LocalReport:
            totals = run.score(job, model, state)
            if request.sum_config:
                totals = for_secure_sum(totals, _most_owners(request.sum_config, data))
            return LocalReport.of({"totals": totals[0]}, run.order)

        return scored

    def _require_aggregators(self, data: GuardedDataset, config: wire.SumConfig, step: int) -> None:
        named, holders, count = config.aggregators, data.rules.holders, config.owner_count
        if len({*named}) < len(named) or COORDINATOR in named or config.step <= step:
            raise PrivacyError("a secure sum needs different workers as its aggregators")
        if {*named} != {*holders} and (holders or data.rules.policy != "open"):
            raise PrivacyError(
                f"{self._id!r} shares {data.name!r} only among the holders {[*holders]} of its "
                f"config, so {[*named]} cannot be the aggregators"
            )
        # The reports of `_most_owners` sum to under 2^62, so twice as many still fit in an int64.
        if count > 2 * _most_owners(config, data):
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
        data: GuardedDataset,
        tensors: Sequence[Tensor],
        result: LocalReport | None,
    ) -> None:
        """Sends each aggregator its share, or word that there is none so that it need not wait."""
        share, rules = None, data.rules
        parts: list[list[Tensor]] = [[] for _ in sum_config.aggregators]
        if result:
            quorum = wire.OwnerQuorum((*rules.owners,), rules.at_least or 0)
            # A plan has no rounds, so another round number must not make it another job.
            round = None if isinstance(request.job, wire.PlanJob) else request.round
            share = wire.ReportShare(
                nonce=os.urandom(16),
                data=data.name,
                job_digest=digest_of((request.job, round), tensors if round is not None else ()),
                round_digest=digest_of((request.run, request.round, request.data, request.names)),
                sum_config=sum_config,
                spec=result.spec,
                owner_quorum=quorum if rules.policy == "aggregate" else None,
                order=result.order,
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


def _prepare_plan(data: GuardedDataset, name: str, names: wire.Names) -> Callable[[], LocalReport]:
    entry = allowed_code.config_entry(data, "plans", name)
    plan = allowed_code.load(entry)
    arity = 2 if allowed_code.takes_labels(plan) else 1
    samples = MatchedSamples(data, names, uses_labels=arity == 2)
    if data.rules.columns and samples.order.is_reordered:
        raise PrivacyError(
            f"the config of {data.owner!r} lists its `columns`, so its plans run only on its own "
            "order of columns and classes. Give every config the same `columns` and `classes`."
        )
    order = msgspec.structs.replace(samples.order, plan=digest_of(allowed_code.source_of(entry)))
    # The plan gets copies, as it may write to them.
    return lambda: LocalReport.of(plan(*map(torch.clone, samples["train"][:arity])), order)


def _most_owners(sum_config: wire.SumConfig, data: GuardedDataset) -> int:
    """How many reports the sum must have room for, which sets what is too large to share.

    Under `aggregate` the owner's config says, or a coordinator could search for a report's value.
    """
    return len(data.rules.owners) if data.rules.policy == "aggregate" else sum_config.owner_count


def _why_unusable(
    result: LocalReport, request: wire.JobRequest, data: GuardedDataset
) -> str | None:
    """The text depends on the samples, so it is for the owner's log alone."""
    format, size = result.spec.format, torch.tensor([result.samples])
    count = _most_owners(request.sum_config, data) if request.sum_config else None
    for name, sent in result.parts.items():
        part = widened(sent)
        if not (isinstance(request.job, wire.EvaluateJob) or part.isfinite().all()):
            return f"its {name!r} has NaN or infinity. Scale the columns, or lower the rate."
        if count is not None and not format.fits({name: part}, size, count):
            return (
                f"its {name!r} reaches {float(part.abs().max()):.3g}, and a secure sum takes up to "
                f"{format.limit(name, count) / result.samples:.3g}. Scale the columns, or lower "
                "the rate."
            )
    return None
