"""Public operands that the holders keep, so that each is sent once.

Note [Kept operands]
A public operand normally travels with its command. For a model's public weights, that would be
the whole model for each token. So the first op that needs one sends `KeepOperand`, and from then on
a `Run` names a view of it. A holder reads that view in place of the frame's tensors, and the rest
of its work, a policy's included, is the same.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hushtorch.ring import encoding
from hushtorch.runtime.coordinator.network import Network, OwnedId, next_number
from hushtorch.runtime.transport.messages import KeepOperand, Ref, Roles
from hushtorch.runtime.weak import WeakValues

_by_memory: WeakValues[int, "KeptOperand"] = WeakValues()


class _Sent(NamedTuple):
    handle: OwnedId
    generation: int


class KeptOperand:
    """Flat ring values that never change. The holders free them when this is dropped."""

    def __init__(self, ring: Tensor) -> None:
        self.ring = ring
        self._sent: dict[tuple[Network, Roles], _Sent] = {}
        _by_memory[ring.data_ptr()] = self

    @functools.cached_property
    def magnitude(self) -> float:
        return encoding.magnitude(self.ring)

    def id_on(self, network: Network, roles: Roles) -> int:
        """Sends it first, unless these holders are known to have it."""
        sent, generation = self._sent.get((network, roles)), network.openings.generation
        if sent is None or sent.generation != generation:
            command = KeepOperand(next_number(), next_number())
            handle = OwnedId(command.id, network, roles)
            network.deliver(command, dict.fromkeys(roles.holders, (self.ring,)))
            sent = self._sent[network, roles] = _Sent(handle, generation)
        return sent.handle.id


def find(operand: Tensor) -> KeptOperand | None:
    """The kept operand that this is a view of, if any."""
    is_plain = type(operand) is Tensor
    return _by_memory.get(operand.untyped_storage().data_ptr()) if is_plain else None


def magnitude(operand: Tensor) -> float:
    kept = find(operand)
    return kept.magnitude if kept else encoding.magnitude(operand)


def refs_for(operands: Sequence[Tensor], network: Network, roles: Roles) -> tuple[Ref, ...]:
    """For an op's public operands, or none if they must travel with it."""
    if len(operands) != 1 or not (kept := find(view := operands[0])):
        return ()
    layout = tuple(view.shape), view.stride(), int(view.storage_offset())
    return (Ref(kept.id_on(network, roles), *layout),)
