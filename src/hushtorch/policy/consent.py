"""How a value's custodians, the workers that store it, get its owners' consent to release it.

1. Each custodian describes the release to each owner, from its own taint labels.
2. Each owner checks that the descriptions agree, decides, and answers the custodians directly.
3. If every owner agrees, each custodian adds a grant to the value's label.

The coordinator only says whom to ask, so it can neither describe a release nor forge an answer.
"""

import os
from collections.abc import Generator, Sequence
from typing import NamedTuple

import msgspec
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.policy import limits
from hushtorch.policy.analyses import AnalysisService, Verified
from hushtorch.policy.datasets import DataPolicy
from hushtorch.policy.digests import digest
from hushtorch.policy.enforcement import OutgoingValue
from hushtorch.policy.lineage import derive
from hushtorch.policy.messages import ApprovalRequest, OwnersQuery, OwnersReply
from hushtorch.policy.node import GuardedNode
from hushtorch.policy.provenance import steps
from hushtorch.policy.provenance.findings import RowFindings, findings_of
from hushtorch.policy.release import DataIssue, Release
from hushtorch.runtime.aten import execution
from hushtorch.runtime.party.services import Service
from hushtorch.runtime.transport.base import unexpected
from hushtorch.runtime.transport.frames import failure_of
from hushtorch.runtime.transport.messages import COORDINATOR, ReleaseSpec

_MOST_WARNINGS = 5


class _Description(NamedTuple):
    release: Release
    findings: RowFindings
    fingerprints: list[bytes]
    """With these, the owner sees that all the custodians mean the same values."""
    sharings: dict[bytes, bytes]
    claim: bytes | None
    programs: list[bytes | None]
    """With `claim`, what shows whether it is a built-in analysis."""
    nonce: bytes = b""
    """Each custodian's own. Together they make the request's id, the same at every owner."""


class _Consent(msgspec.Struct, frozen=True, tag=True):
    """An owner's yes. A coordinator can make other services send a reply under the same step."""

    nonce: bytes
    """That of the description which it answers."""


class ConsentService(Service):
    def __init__(self, node: GuardedNode, analyses: AnalysisService) -> None:
        super().__init__(OwnersQuery | ApprovalRequest, self._handle)
        self._node, self._transport, self._approvals = node, node.transport, node.approvals
        self._analyses = analyses

    def _handle(
        self, request: OwnersQuery | ApprovalRequest, step: int, tensors: Sequence[Tensor]
    ) -> Generator[None, None, OwnersReply | None]:
        if isinstance(request, OwnersQuery):
            return self._owners_to_ask(request.spec)
        name = self._node.name
        is_custodian = name in request.custodians
        values, descriptions = self._describe_to_owners(step, request) if is_custodian else ([], {})
        yield
        if name in request.owners:
            faults = [DataIssue(fault, True) for value in values for fault in value.label.faults]
            self._answer_custodians(step, request, descriptions.get(name), faults)
        yield
        for owner in self._transport.arrivals(descriptions.keys() - {name}, step):
            consent = self._transport.reply(owner, step, _Consent)  # A refusal raises.
            if consent.nonce != descriptions[str(owner)].nonce:
                raise unexpected(owner)
        for value in values:
            value.label.grants.add(value.grant)
        return None

    def _owners_to_ask(self, spec: ReleaseSpec) -> OwnersReply:
        store = self._node.store
        try:
            if reason := store.take_unreported():
                raise WorkerError(reason)
            values = self._node.outgoing(spec)
            is_private = any(value.lineage.is_private for value in values)
            if is_private and spec.template is not None:
                store.require_runnable(spec)
        except Exception:
            store.resume()  # The script hears of the failure, so later commands may run.
            raise
        return OwnersReply(_owners([each for each in values if not each.is_granted]), is_private)

    def _describe_to_owners(
        self, step: int, request: ApprovalRequest
    ) -> tuple[list[OutgoingValue], dict[str, _Description]]:
        others = {*request.owners} - {self._node.name}
        try:
            values = [each for each in self._node.outgoing(request.spec) if not each.is_granted]
            if {*(owners := _owners(values))} != {*request.owners}:
                raise PrivacyError(f"this needs the consent of {owners}")
            nonce = os.urandom(16)
            descriptions = {each: self._describe(request, values, each, nonce) for each in owners}
        except Exception as error:
            for owner in others:
                self._transport.send(owner, failure_of(step, error))
            raise
        for owner in others:
            self._transport.send_reply(owner, step, descriptions[owner])
        self._transport.flush()
        return values, descriptions

    def _describe(
        self, request: ApprovalRequest, values: Sequence[OutgoingValue], owner: str, nonce: bytes
    ) -> _Description:
        """The texts `what` and `recipient` go into an approved plan's id, so they never change."""
        spec = request.spec
        own = [value for value in values if owner in value.lineage.plan_digests]
        whole = derive("", digest([each.view for each in own]), [each.lineage for each in own])
        if spec.template is not None:
            op = execution.name_of(spec.template)
            what = f"the answer of {op} (a number, or its results' shapes) on a tensor"
        else:
            what = "values, revealed from shares" if spec.shares else "values"
        pin = whole.pin
        coordinator = f"the coordinator {self._approvals.coordinator}"
        release = Release(
            what,
            coordinator if spec.recipient == COORDINATOR else f"the worker {spec.recipient}",
            data=sorted({source.data for source in whole.sources if source.owner == owner}),
            shapes=[value.shape for value in own],
            ops=[op for op in whole.ops if op],
            depth=whole.depth - 1,
            op_names=whole.op_names,
            other_owners=sorted(whole.plan_digests.keys() - {owner}),
            plan_digest=digest(what, whole.plan_digests[owner]).hex(),
            purpose=request.purpose and _printable(request.purpose),
            open_plan=pin and digest(what, pin.digest).hex(),
            has_secret_inputs=bool(pin and pin.has_secret_inputs),
        )
        fingerprints = [value.label.fingerprint for value in own]
        programs = [*map(self._node.program_of, spec.shares)] or [None]
        claim = self._analyses.ended if spec.recipient == COORDINATOR else None
        findings = findings_of([value.seen() for value in own], owner)
        return _Description(release, findings, fingerprints, whole.sharings, claim, programs, nonce)

    def _answer_custodians(
        self, step: int, request: ApprovalRequest, own: _Description | None, faults: list[DataIssue]
    ) -> None:
        others = {*request.custodians} - {self._node.name}
        try:
            if COORDINATOR in others:
                raise PrivacyError("only the workers that keep a value can describe it")
            heard = {each: self._transport.reply(each, step, _Description) for each in others}
            descriptions = [*heard.values(), *filter(None, [own])]
            if len({digest(each._replace(nonce=b"")) for each in descriptions}) != 1:
                raise PrivacyError("the holders do not agree on what is to be released")
            agreed = descriptions[0]
            verified = self._analyses.verify(agreed.claim, agreed.programs)
            request_id = digest(sorted(each.nonce for each in descriptions))[:4].hex()
            issues = faults + self._approvals.issues(agreed.sharings)
            if any(each.is_fault for each in issues):
                verified = None  # A view that fails gives zeros, which have the table's lineage.
            self._decide(
                step, request_id, self._completed(agreed), agreed.findings, issues, verified
            )
        except HushError as error:
            for custodian in others - {COORDINATOR}:
                self._transport.send(custodian, failure_of(step, error))
            raise
        for custodian, description in heard.items():
            self._transport.send_reply(custodian, step, _Consent(description.nonce))
        self._transport.flush()

    def _completed(self, description: _Description) -> Release:
        """With what only its owner knows."""
        release, findings, store = description.release, description.findings, self._node.store
        samples = self._samples(release)
        # The same plan on a changed file would give the change away, so it is another plan.
        versions = [*map(store.version_of, samples)]
        plan = release.open_plan and digest(release.open_plan, versions).hex()
        return msgspec.structs.replace(
            release,
            open_plan=plan,
            pinned_plan=None if release.has_secret_inputs else plan,
            is_of_samples=bool(samples),
            rows=findings.rows,
            rows_are_a_bound=bool(findings.rows) and findings.is_bound,
            columns=findings.columns,
            numbers_in=findings.numbers_in,
            listing=steps.listing(findings.history, self._node.name, store.constants),
        )

    def _samples(self, release: Release) -> dict[str, DataPolicy | None]:
        """This owner's data in it, less any weights. What it does not host now has no rules."""
        hosted = {name: self._node.store.datasets.get(name) for name in release.data}
        return {
            name: dataset.rules if dataset else None
            for name, dataset in hosted.items()
            if dataset is None or dataset.listing().shape is not None
        }

    def _require_limits(
        self, release: Release, findings: RowFindings, verified: Verified | None
    ) -> list[str]:
        """Refuses what a strict policy never lets out. Returns the warnings about the rest."""
        owner, open_data = self._node.name, self._approvals.open_data
        samples = {n: rules for n, rules in self._samples(release).items() if n not in open_data}
        verdict = limits.judge(release, findings, owner, samples, verified)
        if verdict.refusal:
            self._approvals.record(f"refused, as {verdict.refusal}", release)
            raise PrivacyError(
                f"{owner!r} refuses this, as {verdict.refusal}. Compute it over more of the data."
            )
        return verdict.warnings

    def _decide(
        self,
        step: int,
        request_id: str,
        release: Release,
        findings: RowFindings,
        issues: list[DataIssue],
        verified: Verified | None,
    ) -> None:
        """The owner's decision. Returns once the release is allowed and logged, and else raises."""
        node, approvals = self._node, self._approvals
        if release.data and approvals.open_data.issuperset(release.data):
            return approvals.record("released, as the data is open", release)
        if release.recipient == f"the worker {node.name}":
            return approvals.record("released to its owner", release)
        release = msgspec.structs.replace(release, analysis=verified and verified.summary)
        cautions = self._require_limits(release, findings, verified)
        if verified:
            if verified.why_asked is None:
                spent = self._analyses.spend(verified)
                release = msgspec.structs.replace(release, epsilon_spent=spent)
                return approvals.record("released, as an allowed analysis", release)
            issues = [DataIssue(f"it needs you because {verified.why_asked}"), *issues]
            release = _with_charged_plans(release) if verified.cost else release

        is_wrong = any(each.is_fault for each in issues)
        warnings = [*dict.fromkeys(each.text for each in issues)][:_MOST_WARNINGS]
        if is_wrong:
            warnings.append("so it has no value. If you approve, the coordinator hears only that.")
        elif node.store.first_fault:
            warnings.append(f"apart from this result, {node.store.first_fault}")
        approvals.ask(
            msgspec.structs.replace(release, warnings=[*warnings, *cautions]),
            lambda request_id: self._transport.send_reply(COORDINATOR, step, request_id),
            request_id=request_id,
            spend=lambda: self._analyses.spend(verified) if verified else None,
        )
        if is_wrong:  # See Note [Hidden faults] in store.py.
            raise WorkerError(
                f"an op failed on private data on worker {node.name!r}, so this has no value. Its "
                "owner was shown the reason, which is also in its log."
            )
        return None


def _with_charged_plans(release: Release) -> Release:
    """The same ops with no claim cost nothing, so a plan approved with a cost must not fit them."""
    plans = {name: getattr(release, name) for name in ("plan_digest", "open_plan", "pinned_plan")}
    charged = {name: plan and digest("charged", plan).hex() for name, plan in plans.items()}
    return msgspec.structs.replace(release, **charged)


def _printable(text: str) -> str:
    """Control characters could redraw the owner's terminal."""
    return "".join(each if each.isprintable() else " " for each in text)


def _owners(values: Sequence[OutgoingValue]) -> list[str]:
    return sorted({owner for value in values for owner in value.lineage.plan_digests})
