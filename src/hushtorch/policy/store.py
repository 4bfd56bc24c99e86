"""Plain tensors under a policy: whatever is made from private data is private.

Note [Hidden faults]
Whether an op fails can depend on the values, as an index out of range does. So an op that fails on
private data gives zeros, as if it had worked, and only the owner hears why. The fault stays on the
labels of all that is computed from it, and an approved release of any of that is an error.
"""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hushtorch.errors import PrivacyError, WorkerError
from hushtorch.policy import aliasing, plain_provenance, taint
from hushtorch.policy.datasets import GuardedDataset
from hushtorch.policy.digests import digest
from hushtorch.policy.enforcement import OutgoingValue, require_grants
from hushtorch.policy.lineage import DataSource, Lineage, TaintLabel, derive
from hushtorch.policy.pins import Pin, digest_of_storage, digest_of_values
from hushtorch.policy.provenance import record
from hushtorch.policy.provenance.record import HostedColumns, Provenance
from hushtorch.ring.words import Shape
from hushtorch.runtime.aten import execution, templates
from hushtorch.runtime.aten.execution import PreparedCall
from hushtorch.runtime.aten.specs import DTYPES, Spec
from hushtorch.runtime.devices import CPU
from hushtorch.runtime.party.store import TensorStore
from hushtorch.runtime.transport import messages
from hushtorch.runtime.transport.frames import Frame
from hushtorch.runtime.transport.messages import COORDINATOR, Call, ReleaseSpec, SyncCall, WorkerId
from hushtorch.torch_internals import sparse_values

log = logging.getLogger("hushtorch")
_MOST_CONSTANTS = 10_000


class SearchableData(Protocol):
    """Tensors that a worker offers to `search`."""

    source: DataSource

    def may_match(self, tags: Sequence[str]) -> bool: ...

    def tensors(self) -> list[tuple[Tensor, messages.Metadata]]:
        """Copies, which the session may write to."""

    def columns_of(self, metadata: messages.Metadata) -> HostedColumns | None:
        """What one of those is, if it has a row for each sample."""


class GuardedStore(TensorStore):
    def __init__(
        self, name: str, hosted: Iterable[SearchableData] = (), device: torch.device = CPU
    ) -> None:
        super().__init__(name, device=device)
        self.first_fault: str | None = None
        self.constants: dict[bytes, tuple[str, ...]] = {}
        """Those of the latest steps whose results left here as shares, by id. See `ListedStep`."""
        self._unread = list(hosted)
        self.datasets: dict[str, GuardedDataset] = {
            each.name: each for each in self._unread if isinstance(each, GuardedDataset)
        }
        self._hosted, self._versions = [*self._unread], dict[str, bytes]()
        self._tables: list[tuple[dict[str, bytes], object, SearchableData]] = []
        """The plan digests and position of each table's words that a search has read."""

    def version_of(self, data: str) -> bytes:
        """A digest of this owner's samples. It depends on their values, so it never leaves."""
        if data not in self._versions:
            hosted = next((each for each in self._hosted if each.source.data == data), None)
            tensors = hosted.tensors() if hosted else []
            self._versions[data] = digest([digest_of_values(each) for each, _ in tensors])
        return self._versions[data]

    def search(self, tags: Sequence[str]) -> list[messages.SearchHit]:
        for hosted in [each for each in self._unread if each.may_match(tags)]:
            for read, metadata in hosted.tensors():
                tensor = read.to(self.device)  # This comes first, as a copy has no label.
                lineage = Lineage.of(hosted.source, metadata.tags, _name_of(read, metadata))
                columns = hosted.columns_of(metadata)
                provenance = plain_provenance.of_hosted(hosted.source, columns, tensor, metadata)
                taint.set_label(tensor, lineage, provenance)
                if columns and columns.part == "table":
                    self._tables.append((lineage.plan_digests, taint.position_of(tensor), hosted))
                self._host_one(tensor, metadata)
            self._unread.remove(hosted)
        return super().search(tags)

    @contextlib.contextmanager
    def as_hosted(self, tensor_id: int | None) -> Iterator[None]:
        """Inside the block, a tensor that passes for a whole table is a fresh copy of that table.

        A verified analysis trusts such a lineage, so no op that writes unnoticed may reach it.
        """
        tensor = None if tensor_id is None else self.tensors.get(tensor_id)
        if tensor_id is None or tensor is None or not (lineage := taint.lineage_of(tensor)):
            yield
            return
        for plan_digests, position, hosted in self._tables:
            if (plan_digests, position) == (lineage.plan_digests, taint.position_in_plan(tensor)):
                ((self.tensors[tensor_id], _),) = hosted.tensors()
        try:
            yield
        finally:
            self.tensors[tensor_id] = tensor

    def outgoing(self, spec: ReleaseSpec) -> list[OutgoingValue]:
        """The labelled values among what would leave."""
        tensors = self.look_up(spec.tensors)
        found = [(each, label) for each in tensors if (label := taint.label_of(each))]
        if spec.template is None:
            return [
                OutgoingValue.of(
                    label,
                    _size(each),
                    taint.position_of(each),
                    spec.recipient,
                    functools.partial(taint.seen, each, label),
                )
                for each, label in found
            ]
        if not found:
            return []
        # Only an op's answer would leave. Its grant is kept on the first labelled operand.
        tensor, first = found[0]
        prepared = execution.prepare(spec.template)  # Its seed comes later, so no plan pins that.
        lineage = _derive(prepared, spec.template, tensors, spec.numbers, _own_seed(prepared, None))
        operands = [(taint.position_of(each), label.fingerprint) for each, label in found]
        grant = digest(spec.recipient, spec.template, spec.numbers, operands)
        with_faults = TaintLabel(None, first.fingerprint, first.grants, _faults_of(tensors))
        return [
            OutgoingValue(
                with_faults,
                lineage,
                _size(tensor),
                grant,
                b"",
                functools.partial(plain_provenance.answer, prepared, tensors, spec.numbers),
            )
        ]

    def export(self, step: int, ids: Sequence[int], recipient: WorkerId) -> Frame:
        require_grants(self.outgoing(ReleaseSpec(recipient, tensors=ids)), recipient)
        return super().export(step, ids, recipient)

    def call_sync(self, call: SyncCall) -> messages.Results:
        values = self.outgoing(
            ReleaseSpec(COORDINATOR, (), call.inputs, call.template, call.numbers)
        )
        require_grants(values, COORDINATOR)
        for value in values:  # A grant serves once, as another seed could give another answer.
            value.label.grants.remove(value.grant)
        return super().call_sync(call)

    def require_runnable(self, spec: ReleaseSpec) -> None:
        """Raises the error of an op that fails whatever the values, so that no owner is asked."""
        assert spec.template is not None
        operands, errors = self.look_up(spec.tensors), []
        self._require_pointers(operands)
        if any(each.is_sparse for each in operands):
            return
        for filling in (0, 1):
            dummies = [_dummy(each, filling) for each in operands]
            try:
                with execution.seeded(0):
                    execution.prepare(spec.template).run(dummies, spec.numbers)
                return
            except Exception as error:
                errors.append(error)
        raise WorkerError(self.explain(execution.name_of(spec.template), errors[0]))

    def _run(self, call: Call, operands: list[Tensor], destination: dict[int, Tensor]) -> None:
        if not any(map(taint.label_of, operands)):
            return super()._run(call, operands, destination)
        self._require_pointers(operands)
        prepared = execution.prepare(call.template, self.device)
        expected = _checked_results(prepared, call)
        seed = _own_seed(prepared, call.seed)
        lineage = _derive(prepared, call.template, operands, call.numbers, seed)
        only_views = (
            len(operands) == 1 and aliasing.keeps_memory(prepared) and not operands[0].is_sparse
        )
        written, faults = (
            [] if only_views else aliasing.relabelled(prepared, operands),
            _faults_of(operands),
        )
        result = (
            None if only_views else plain_provenance.result_of(prepared, operands, call.numbers)
        )
        overwritten = plain_provenance.overwritten(prepared, result, written) if result else []
        made: dict[int, Tensor] = {}  # Nothing gets an id before it has its label.
        try:
            with execution.seeded(seed, self.device):
                prepared.run_into(made, call.outputs, _aliases(operands), call.numbers)
            if lineage.is_private and [*map(Spec.of, made.values())] != expected:
                raise RuntimeError("its results are not as torch had predicted")
        except Exception as error:
            if not lineage.is_private:
                raise
            faults = [self._note_fault(call.template, error)]
            blames_operand = only_views or prepared.template.name == "_linalg_check_errors"
            if blames_operand and (label := taint.label_of(operands[0])):
                label.faults[:] = faults
            zeros = [_zeros(spec, self.device) for spec in expected]
            made = dict(zip(call.outputs, zeros, strict=True))
        finally:
            _label_all(written, lineage, overwritten, faults)
        if result is None:
            for view in made.values():
                taint.alias_label(view, operands[0])
        else:
            if lineage.is_private:
                made = dict(
                    zip(made, aliasing.settled(prepared, operands, [*made.values()]), strict=True)
                )
            tensors, fail_together = [*written, *made.values()], "linalg" in prepared.template.name
            provenances = [*overwritten, *plain_provenance.new(result, [*made.values()])]
            _label_all(tensors, lineage, provenances, faults, fail_together)
        destination.update(made)
        return None

    def _run_sync(self, call: SyncCall, operands: list[Tensor]) -> list[Any]:
        if not any(map(taint.label_of, operands)):
            return super()._run_sync(call, operands)
        self._require_pointers(operands)
        prepared = execution.prepare(call.template, self.device)
        seed = _own_seed(prepared, call.seed)
        lineage = _derive(prepared, call.template, operands, call.numbers, seed)
        written, made, faults = aliasing.relabelled(prepared, operands), [], _faults_of(operands)
        result = plain_provenance.result_of(prepared, operands, call.numbers)
        try:
            with execution.seeded(seed, self.device):
                made = prepared.run(_aliases(operands), call.numbers)
        except Exception as error:
            if not lineage.is_private:
                raise
            faults = [self._note_fault(call.template, error, is_hidden=False)]
            raise RuntimeError("it ran on private data, so the reason is in its log") from None
        finally:
            new = [*templates.tensors_in(made)]
            provenances = [*[result.anywhere] * len(written), *plain_provenance.new(result, new)]
            _label_all([*written, *new], lineage, provenances, faults)
        return made

    def _require_pointers(self, operands: Sequence[Tensor]) -> None:
        """It also holds for what was revealed to this worker, which needed no approval."""
        for lineage in filter(None, map(taint.lineage_of, operands)):
            for source in lineage.sources:
                dataset = self.datasets.get(source.data) if source.owner == self.worker_id else None
                if dataset and not dataset.rules.pointers:
                    raise PrivacyError(
                        f"the config of {source} has pointers = false, so no op runs on its plain "
                        f"values. Use cluster.table({source.data!r}), a join or a federated run."
                    )

    def _at_offset_zero(self, tensor: Tensor) -> Tensor:
        alias = super()._at_offset_zero(tensor)
        if alias is not tensor:
            taint.alias_label_of_tail(alias, tensor)
        return alias

    def _copy_at_zero(self, tensor: Tensor) -> Tensor:
        copy = super()._copy_at_zero(tensor)
        if copy is not tensor and (label := taint.label_of(tensor)) and label.lineage:
            lineage = label.lineage.narrowed(taint.position_of(tensor))
            taint.set_label(copy, lineage, label.provenance.of_anything(), _faults_of([tensor]))
        return copy

    def provenance_to_send(self, tensor: Tensor) -> bytes:
        """That of a contiguous copy, packed."""
        if (label := taint.label_of(tensor)) is None:
            return b""
        provenance = taint.seen(tensor, label).copied(os.urandom(8))
        for step_id, step in provenance.history.steps.items():
            if step.constants:
                self.constants[step_id] = step.constants
        for step_id in [
            *itertools.islice(self.constants, max(0, len(self.constants) - _MOST_CONSTANTS))
        ]:
            del self.constants[step_id]
        return record.pack(provenance)

    def _note_fault(self, template: bytes, error: Exception, is_hidden: bool = True) -> str:
        fault = f"{execution.name_of(template)} failed on private data: {error}"
        if self.first_fault is None or not is_hidden:  # A loop must not flood the log.
            log.warning("%s", fault)
        self.first_fault = self.first_fault or (fault if is_hidden else None)
        return fault


def _checked_results(prepared: PreparedCall, call: Call) -> list[Spec]:
    """The predicted results. They must be ones that zeros can replace if the op fails."""
    specs = [spec for spec in prepared.template.results or () if spec]
    if not len(specs) == len(call.outputs) == len({*call.outputs}):
        raise ValueError("the results and their ids differ in number")
    for spec in specs:
        if spec.strides is None or len(spec.strides) != len(spec.shape) or spec.dtype not in DTYPES:
            raise ValueError("a result of this kind cannot be predicted")
        if min(spec.offset, *spec.shape, *spec.strides, 0) < 0:
            raise ValueError("a result's sizes are negative")
    return specs


def _zeros(spec: Spec, device: torch.device) -> Tensor:
    length = 0 if 0 in spec.shape else spec.offset + spec.span()
    memory = torch.zeros(length, dtype=DTYPES[spec.dtype], device=device)
    return spec.set_lazy_bits(memory.as_strided(spec.shape, spec.strides or (), spec.offset))


def _size(tensor: Tensor) -> Shape:
    """A sparse tensor may hold more values than it has places."""
    return tuple((sparse_values(tensor) if tensor.is_sparse else tensor).shape)


def _faults_of(tensors: Sequence[Tensor]) -> list[str]:
    return [fault for label in map(taint.label_of, tensors) if label for fault in label.faults][:1]


def _derive(
    prepared: PreparedCall,
    template: bytes,
    operands: Sequence[Tensor],
    numbers: Sequence[templates.Scalar],
    seed: int | None,
) -> Lineage:
    detail = digest(template, numbers, [*map(taint.position_in_plan, operands)])
    name, lineages = prepared.template.name, [*map(taint.lineage_of, operands)]
    pinned = [] if seed is None else [Pin(digest(seed))]
    if public := [each for each, known in zip(operands, lineages, strict=True) if not known]:
        # All of a storage that gets a label is pinned now, as later ops will not look at it.
        whole = operands if "as_strided" in name else aliasing.relabelled(prepared, operands)
        for each in public:
            is_whole = any(each is other for other in whole)
            pinned.append(Pin(digest_of_storage(each) if is_whole else digest_of_values(each)))
    return derive(f"aten.{name}", detail, lineages, pinned=pinned)


def _name_of(hosted: Tensor, metadata: messages.Metadata) -> object:
    """What tells it from others with its tags, such as a model's other weights."""
    return tuple(hosted.shape), metadata.description, metadata.names


def _aliases(operands: list[Tensor]) -> list[Tensor]:
    """Ops get aliases, or out= could give a stored tensor a shape that depends on the values."""
    return [each if each.is_sparse else each.detach() for each in operands]


def _label_all(
    tensors: Sequence[Tensor],
    lineage: Lineage,
    provenances: Sequence[Provenance],
    faults: list[str],
    fail_together: bool = False,
) -> None:
    """A factorisation's results fail together, when a later op checks one of them."""
    for place, (tensor, provenance) in enumerate(zip(tensors, provenances, strict=True)):
        taint.set_label(
            tensor, lineage.narrowed(place), provenance, faults if fail_together else [*faults]
        )


def _own_seed(prepared: PreparedCall, seed: int | None) -> int | None:
    """A random op gets its own seed, or later draws would tell how many numbers this one used."""
    if seed is None and torch.Tag.nondeterministic_seeded in prepared.op.tags:
        return int(torch.randint(2**62, ()))
    return seed


def _dummy(tensor: Tensor, filling: int) -> Tensor:
    if taint.label_of(tensor) is None:
        return tensor.to(CPU, copy=True)
    return torch.full(tensor.shape, filling, dtype=tensor.dtype)
