"""Sends a plain tensor's lineage ahead of it, when the tensor is secret-shared or moved."""

import itertools
import os
from collections.abc import Generator, Iterator, Sequence

import torch
from torch import Tensor

from hushtorch.errors import HushError, PrivacyError, WorkerError
from hushtorch.policy import plain_provenance, taint
from hushtorch.policy.approval_queue import ApprovalQueue
from hushtorch.policy.digests import digest
from hushtorch.policy.enforcement import require_roles
from hushtorch.policy.lineage import Lineage, PackedLabel
from hushtorch.policy.release import DataIssue, Release
from hushtorch.policy.store import GuardedStore
from hushtorch.ring import encoding
from hushtorch.runtime.transport.base import Transport
from hushtorch.runtime.transport.frames import failure_of
from hushtorch.runtime.transport.messages import COORDINATOR, Roles, Run, Split, Transfer, WorkerId

_NEAR_THE_LIMIT = (
    "some of the values that were shared are within 1% of the most that fixed point holds, so "
    "adding to them could overflow unnoticed."
)
_OTHER_COMMAND = "the workers were not all given the same command, so none takes the value"


def send_labels(
    transport: Transport,
    peer: WorkerId,
    command: Split | Transfer | Run,
    labels: Sequence[PackedLabel],
) -> None:
    """They name their command, as a coordinator can give each worker another for one step."""
    transport.send_reply(peer, command.step, (digest(command), labels))


def receive_labels(
    transport: Transport,
    peer: WorkerId,
    command: Split | Transfer | Run,
    refusal: str = _OTHER_COMMAND,
) -> list[PackedLabel]:
    """Raises PrivacyError unless they are from a worker that was given the same command."""
    if peer == COORDINATOR:
        raise PrivacyError("only a worker can say whose data a value is")
    sent_for, labels = transport.reply(peer, command.step, tuple[bytes, list[PackedLabel]])
    if sent_for != digest(command):
        raise PrivacyError(refusal)
    return labels


class LabelTransfer:
    def __init__(self, store: GuardedStore, transport: Transport, approvals: ApprovalQueue) -> None:
        self._id, self._store, self._transport = store.worker_id, store, transport
        self._approvals = approvals
        self._session, self._sharings = os.urandom(16), itertools.count()
        self._logged: set[object] = set()

    def label_for_split(self, command: Split) -> Generator[None, None, PackedLabel]:
        """The label of the new shares. Raises, on every party, if the owner does not allow them."""
        packed = self._check_and_announce(command) if self._id == command.owner else None
        yield
        return packed or receive_labels(self._transport, command.owner, command)[0]

    def transfer(self, command: Transfer, moving: Iterator[None]) -> Iterator[None]:
        """Runs `moving`, and labels the tensors that arrive. The store checks their grants."""
        tensors, name = self._store.tensors, str(self._id)
        if self._id == command.source:
            sent = [self._to_move(tensors.get(each)) for each in command.ids]
            send_labels(self._transport, command.destination, command, sent)
        yield
        labels: list[PackedLabel] = []
        if self._id == command.destination:
            self._store.free(command.new_ids)
            try:
                labels = receive_labels(self._transport, command.source, command)
                if not len(labels) == len(command.new_ids) == len({*command.new_ids}):
                    raise WorkerError("the tensors and their ids differ in number")
            except HushError as error:
                self._store.fail(str(error), command.new_ids)
                return
        yield from moving
        for new_id, (lineage, _, packed) in zip(command.new_ids, labels, strict=False):
            if lineage and new_id in tensors:
                own = lineage.received_by(name) if lineage.is_private else lineage
                taint.set_label(
                    tensors[new_id], own, plain_provenance.arrived(packed, tensors[new_id])
                )

    def _to_move(self, tensor: Tensor | None) -> PackedLabel:
        if tensor is None:
            return PackedLabel(None, b"")
        return PackedLabel(_leaving(tensor), b"", self._store.provenance_to_send(tensor))

    def _check_and_announce(self, command: Split) -> PackedLabel:
        """Checks the roles at the tensor's worker, and tells the holders and the coordinator."""
        others = {*command.roles.holders} - {self._id, COORDINATOR}
        try:
            (encoded,) = self._store.look_up([command.source])
            lineage = _leaving(encoded)
            sources = lineage.sources if lineage else frozenset()
            require_roles(sources, command.roles, self._approvals.coordinator)
            if lineage:
                number = next(self._sharings)
                self._approvals.store_issues(self._session, number, _issues(encoded))
                self._log_once(lineage, command.roles)
                lineage = lineage.shared_as(self._session, number)
        except HushError as error:
            for peer in [*others, COORDINATOR]:
                self._transport.send(peer, failure_of(command.step, error))
            raise
        packed = PackedLabel(lineage, os.urandom(16), self._store.provenance_to_send(encoded))
        for peer in others:
            send_labels(self._transport, peer, command, [packed])
        self._transport.send_reply(COORDINATOR, command.step, None)
        return packed

    def _log_once(self, lineage: Lineage, roles: Roles) -> None:
        """Sharing needs no approval. It is logged once a session for the same data and roles."""
        data = sorted(each.data for each in lineage.sources if each.owner == self._id)
        if data and (key := (*data, roles)) not in self._logged:
            holders = ", ".join(map(str, roles.holders))
            release = Release("secret shares", f"the holders {holders}", data, (), lineage.ops)
            self._approvals.record("shared", release)
            self._logged.add(key)


def _leaving(tensor: Tensor) -> Lineage | None:
    lineage = taint.lineage_of(tensor)
    return lineage and lineage.narrowed(taint.position_in_plan(tensor))


def _issues(encoded: Tensor) -> list[DataIssue]:
    if (label := taint.label_of(encoded)) and label.faults:
        return [DataIssue(label.faults[0], is_fault=True)]
    is_ring = encoded.dtype is torch.int64 and not encoded.is_sparse
    is_near = is_ring and encoding.magnitude(encoded) > encoding.limit(0) * encoding.NEAR_THE_LIMIT
    return [DataIssue(_NEAR_THE_LIMIT)] if is_near else []
