"""The provenance in plain tensors' taint labels: for hosted data, results and arrivals."""

import math
import os
from collections.abc import Sequence

from torch import Tensor

from hushtorch.policy import taint
from hushtorch.policy.lineage import DataSource
from hushtorch.policy.provenance import id_maps, on_pointers, record
from hushtorch.policy.provenance.dependence import SourceTable
from hushtorch.policy.provenance.on_pointers import CallResult
from hushtorch.policy.provenance.record import HostedColumns, Provenance, SeenOperand
from hushtorch.runtime.aten.allowed import out_names
from hushtorch.runtime.aten.execution import PreparedCall
from hushtorch.runtime.aten.templates import Scalar
from hushtorch.runtime.transport.messages import Metadata


def of_hosted(
    source: DataSource, columns: HostedColumns | None, tensor: Tensor, metadata: Metadata
) -> Provenance:
    shape = tuple(tensor.shape)
    if columns is None or not tensor.numel() or not shape:
        name = f"{source.data}[{metadata.description!r}]" if metadata.description else source.data
        return Provenance.of_data(source.owner, name, shape, tensor.dtype)
    width = math.prod(shape[1:])
    names = columns.names if len(columns.names) == width else (columns.part,)
    table = SourceTable(
        source.owner,
        source.data,
        columns.split,
        source.is_open,
        total=shape[0],
        length=shape[0],
        first_id=id_maps.first_id(source.owner, source.data, columns.split, shape[0]),
        columns=tuple(dict.fromkeys(names, width // len(names)).items()),
    )
    name = f"{source.data}.{'test_' * (columns.split == 'test')}{columns.part}"
    whole = Provenance.of_table(table, name, shape, names, tensor.dtype)
    if tensor.is_sparse:
        return whole.of_anything()
    return CallResult(whole.dependence, whole.history, "").in_new(
        taint.view_of(tensor), tensor.dtype
    )


def result_of(
    prepared: PreparedCall, operands: Sequence[Tensor], numbers: Sequence[Scalar]
) -> CallResult:
    seen = [
        taint.seen(each, label) if (label := taint.label_of(each)) else each for each in operands
    ]
    return on_pointers.of_call(prepared, seen, numbers, os.urandom(8))


def answer(
    prepared: PreparedCall, operands: Sequence[Tensor], numbers: Sequence[Scalar]
) -> SeenOperand:
    """For the numbers and shapes that an op tells the coordinator."""
    result, view = result_of(prepared, operands, numbers), id_maps.whole_view(())
    dependence = result.dependence.untracked()
    return SeenOperand(dependence, Provenance(dependence, result.history, view), view)


def overwritten(
    prepared: PreparedCall, result: CallResult, written: Sequence[Tensor]
) -> list[Provenance]:
    """For the operands that an op is about to write to."""
    if not written:
        return []
    # torch resizes an out= argument, so it may write less than that tensor, or past its end.
    is_plain = not (prepared.template.reshaped or out_names(prepared.op))
    is_plain &= not any(each.is_sparse for each in written)
    if not is_plain or len({id(vars(each.untyped_storage())) for each in written}) < len(written):
        return [result.anywhere] * len(written)
    return [
        result.written(taint.view_of(each), each.dtype, taint.provenance_of_memory(each))
        for each in written
    ]


def new(result: CallResult, made: Sequence[Tensor]) -> list[Provenance]:
    """For an op's results. One that has a label already is in an operand's memory."""
    return [
        result.anywhere
        if each.is_sparse or taint.label_of(each)
        else result.in_new(taint.view_of(each), each.dtype, is_first=not place)
        for place, each in enumerate(made)
    ]


def arrived(packed: bytes, tensor: Tensor) -> Provenance:
    """For a tensor that was moved or revealed to this worker."""
    sent = record.unpack(packed)
    result = CallResult(sent.dependence, sent.history, "")
    return (
        result.anywhere if tensor.is_sparse else result.in_new(taint.view_of(tensor), tensor.dtype)
    )
