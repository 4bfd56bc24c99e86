"""Taint labels on plain tensors. A label sits on the storage, so every view and alias has it."""

import functools
import itertools
import os

from torch import Tensor

from hushtorch.policy.digests import digest
from hushtorch.policy.lineage import Lineage, TaintLabel, derive
from hushtorch.policy.provenance import rules
from hushtorch.policy.provenance.id_maps import StridedView, whole_view
from hushtorch.policy.provenance.record import Provenance, SeenOperand
from hushtorch.runtime.aten import templates
from hushtorch.runtime.aten.specs import Spec
from hushtorch.runtime.aten.templates import CallTemplate, Operand
from hushtorch.torch_internals import OpOverload, schema_of, sparse_indices, sparse_values

_KEY, _START = "_hushtorch_label", "_hushtorch_start"
_next_serial = itertools.count().__next__


def label_of(tensor: Tensor) -> TaintLabel | None:
    if not tensor.is_sparse:
        return vars(tensor.untyped_storage()).get(_KEY)
    found = [label for each in _storages(tensor) if (label := vars(each).get(_KEY))]
    if any(label is not found[0] for label in found):  # Its parts were written separately.
        lineage = derive("sparse", b"", [label.lineage for label in found])
        dependence = rules.untracked([label.provenance.dependence for label in found])
        provenance = found[0].provenance._replace(dependence=dependence).of_anything()
        faults = [fault for label in found for fault in label.faults][:1]
        return set_label(tensor, lineage, provenance, faults)
    return found[0] if found else None


def lineage_of(tensor: Tensor) -> Lineage | None:
    label = label_of(tensor)
    return label.lineage if label else None


def set_label(
    tensor: Tensor, lineage: Lineage, provenance: Provenance, faults: list[str] | None = None
) -> TaintLabel:
    """A new label has no grants, so a write ends those that the old values had."""
    label = TaintLabel(lineage, digest(_next_serial()), faults=[] if faults is None else faults)
    label.provenance = provenance
    for storage in _storages(tensor):
        vars(storage)[_KEY] = label
    return label


def alias_label(alias: Tensor, original: Tensor) -> None:
    """Gives two storages one label from now on."""
    alias.untyped_storage().__dict__ = vars(original.untyped_storage())


def share_a_label(first: Tensor, second: Tensor) -> bool:
    """Whether a label that is set on one is set on the other too."""
    return any(vars(a) is vars(b) for a in _storages(first) for b in _storages(second))


def alias_label_of_tail(tail: Tensor, original: Tensor) -> None:
    """The same for a storage that is the end of another. The original cannot be resized."""
    vars(original.untyped_storage()).setdefault(_START, original.untyped_storage().data_ptr())
    alias_label(tail, original)


def position_of(tensor: Tensor) -> object:
    """Which of its storage's elements it is, and in what layout."""
    if tensor.is_sparse:
        parts = sparse_indices(tensor), sparse_values(tensor)
        return Spec.of(tensor), *map(position_of, parts)
    return Spec.of(tensor), _bytes_before(tensor)


def view_of(tensor: Tensor) -> StridedView:
    """Its place in the memory that its label covers. It must not be sparse."""
    offset = int(tensor.storage_offset()) + _bytes_before(tensor) // tensor.itemsize
    return tuple(tensor.shape), tensor.stride(), offset


def seen(tensor: Tensor, label: TaintLabel) -> SeenOperand:
    if tensor.is_sparse or _bytes_before(tensor) % tensor.itemsize:
        whole, shape = label.provenance, tuple(tensor.shape)
        return SeenOperand(whole.dependence.everything(shape), whole, whole_view(shape))
    return label.provenance.seen(view_of(tensor), tensor.dtype)


def provenance_of_memory(tensor: Tensor) -> Provenance:
    """For all of a dense tensor's storage, which is public if it has no label."""
    if label := label_of(tensor):
        return label.provenance
    size = (_bytes_before(tensor) + tensor.untyped_storage().nbytes()) // tensor.itemsize
    shape = tuple(tensor.shape) if tensor.numel() == size else (size,)
    return Provenance.of_input(f"<public {list(shape)}>", shape)._replace(dtype=tensor.dtype)


def _bytes_before(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    start: int = vars(storage).get(_START, storage.data_ptr())
    return storage.data_ptr() - start


def position_in_plan(tensor: Tensor) -> object:
    """The position that goes into a plan's digest, which the holders see.

    A sparse tensor's sizes depend on its values, so it gets a random one and matches no plan.
    """
    return os.urandom(16) if tensor.is_sparse else position_of(tensor)


def written_operands(op: OpOverload, template: CallTemplate) -> list[int]:
    given = dict(enumerate(template.args)) | template.kwargs
    items = [given.get(place, given.get(name)) for place, name in _written_arguments(op)]
    leaves = templates.leaves([templates.decode(item) for item in items])
    return [leaf.index for leaf in leaves if isinstance(leaf, Operand)]


@functools.cache
def _written_arguments(op: OpOverload) -> list[tuple[int, str]]:
    """Batch norm's schemas do not declare that they write the running statistics."""
    return [
        (place, argument.name)
        for place, argument in enumerate(schema_of(op).arguments)
        if (argument.alias_info and argument.alias_info.is_write)
        or (argument.name.startswith("running_") and "backward" not in schema_of(op).name)
    ]


def _storages(tensor: Tensor) -> list[object]:
    if not tensor.is_sparse:
        return [tensor.untyped_storage()]
    return [sparse_indices(tensor).untyped_storage(), sparse_values(tensor).untyped_storage()]
