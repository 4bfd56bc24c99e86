"""What a primitive adds to the digests of a plan."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hushtorch.errors import WorkerError
from hushtorch.policy.digests import digest
from hushtorch.policy.lineage import Lineage, TaintLabel, derive
from hushtorch.policy.pins import Pin, pin_of
from hushtorch.policy.provenance.id_maps import StridedView
from hushtorch.protocols import CheckedMap, Primitive, Put, Take
from hushtorch.protocols.primitive import Planned
from hushtorch.ring import words
from hushtorch.runtime.transport.messages import Run


def of_result(
    command: Run,
    planned: Sequence[Planned],
    payload: Sequence[Tensor],
    public: Sequence[Pin],
    parents: Sequence[TaintLabel],
    place: int,
    as_run: bytes,
) -> tuple[Lineage | None, Pin | None]:
    """One result's lineage, or if it has no owner, its pin.

    Checks for overflow are left out, so plans hold with them. `as_run` is `digest_of_op`.
    """
    layouts, lineages = (
        [(ref.shape, ref.strides, ref.offset) for ref in command.inputs],
        [each.lineage for each in parents],
    )
    pinned = [*(each.input_pin for each in parents if not each.lineage), *public]
    for primitive, shape in planned:
        if shape is not None:
            layouts, payload = [(shape, torch.empty(shape, device="meta").stride(), 0)], ()
        is_as_run = primitive is command.primitive
        detail = (as_run if is_as_run else digest_of_op(primitive, layouts, payload)) + bytes(
            [place]
        )
        if any(each and each.sources for each in lineages):
            lineages, pinned = [derive(primitive.tag(), detail, lineages, command.name, pinned)], []
        else:
            lineages, pinned = [None], [pin_of(detail, pinned)]
    return lineages[0], pinned[0] if pinned else None


def digest_of_op(
    primitive: Primitive, layouts: Sequence[StridedView], payload: Sequence[Tensor]
) -> bytes:
    """Of its primitive, its operands' layouts and any public indices. A `Pin` has the rest."""
    positions = []
    if isinstance(primitive.map if isinstance(primitive, CheckedMap) else primitive, Take | Put):
        if len(payload) != 1:  # With a share in their place, the errors would tell its values.
            raise WorkerError("positions must be public")
        positions = [words.as_bytes(words.buffer(payload[0]))]
    return digest(primitive, layouts, positions)
