"""Which operands an op relabels, and whose label each result shares, whether or not it failed.

A failed op gives fresh zeros, where one that worked may give an operand's own memory. If their
labels followed the memory, a later refusal would tell the coordinator which had happened. See Note
[Hidden faults] in store.py.
"""

from collections.abc import Sequence

from torch import Tensor

from hushtorch.policy import taint
from hushtorch.runtime.aten.allowed import is_view, out_names
from hushtorch.runtime.aten.execution import PreparedCall
from hushtorch.runtime.aten.templates import CallTemplate, Operand
from hushtorch.torch_internals import schema_of, sparse_indices, sparse_values


def keeps_memory(prepared: PreparedCall) -> bool:
    """Whether its results are views of unchanged memory, and so keep their operand's lineage.

    A view with out= can copy rows over others, and `set_` gives new memory.
    """
    return is_view(prepared.op) and not out_names(prepared.op) and prepared.template.name != "set_"


def relabelled(prepared: PreparedCall, operands: Sequence[Tensor]) -> Sequence[Tensor]:
    """The operands that get the result's label, which are those that it writes to or gives back.

    A view may alias any operand, and an op that only checks them may leave a fault, so all count.
    """
    places = taint.written_operands(prepared.op, prepared.template)
    if is_view(prepared.op) or not (places or schema_of(prepared.op).returns):
        return operands
    places += [each for each in prepared.template.reshaped if each not in places]
    return [operands[each] for each in places]


def settled(
    prepared: PreparedCall, operands: Sequence[Tensor], results: Sequence[Tensor]
) -> list[Tensor]:
    """The results, each sharing a label with the operand that the template says, or with none."""
    found: list[Tensor] = []
    for result, original in zip(results, _originals(prepared, operands), strict=True):
        if original is None or not taint.share_a_label(result, original):
            if any(taint.share_a_label(result, each) for each in [*operands, *found]):
                memory = result.untyped_storage().clone()
                result = result.detach().set_(memory, *_placement(result))
            if original is not None:
                taint.alias_label(result, original)
        found.append(result)
    return found


def _placement(tensor: Tensor) -> tuple[int, Sequence[int], Sequence[int]]:
    return int(tensor.storage_offset()), tensor.shape, tensor.stride()


def _originals(prepared: PreparedCall, operands: Sequence[Tensor]) -> list[Tensor | None]:
    """For each result, the tensor whose memory it should have. Only the template decides."""
    template = prepared.template
    viewed = _argument(template, 0, "self") if is_view(prepared.op) else None
    indices = [*template.reshaped]
    if template.name == "set_" and (source := _argument(template, 1, "source")) is not None:
        indices = [source if each == viewed else each for each in indices]
    places = [place for place, spec in enumerate(template.results or ()) if spec]
    chosen = [indices[place] if place < len(indices) else viewed for place in places]
    part = sparse_indices if "indices" in template.name else sparse_values
    found = [None if each is None else operands[each] for each in chosen]
    return [part(each) if each is not None and each.is_sparse else each for each in found]


def _argument(template: CallTemplate, place: int, name: str) -> int | None:
    item = template.args[place] if place < len(template.args) else template.kwargs.get(name)
    return item.index if isinstance(item, Operand) else None
