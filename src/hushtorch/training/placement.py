"""Where a run's numbers live: in floating point, in fixed point, or as shares among holders."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from hushtorch import protocols
from hushtorch.errors import PlacementError, UsageError
from hushtorch.ring.encoding import DEFAULT_PRECISION
from hushtorch.runtime.coordinator.directory import known_workers
from hushtorch.runtime.coordinator.group import Group
from hushtorch.tensors import conversions, public_parts
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import precision_in_bits, record_digits
from hushtorch.tensors.modules import Target, tensors_of
from hushtorch.tensors.pointer import RemoteTensor
from hushtorch.tensors.remote.movement import get
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.workers import VirtualWorker, Worker
from hushtorch.workers.cluster import ProcessWorker


@dataclass(frozen=True)
class Placement:
    precision_bits: int | None = None
    """None for floating point."""
    holders: Sequence[Worker] = ()
    dealer: Worker | None = None
    protocol: str = "tree"
    backend: SharedBackend | None = None
    """Stands for the holders in an owner's replay, which has no workers."""

    @staticmethod
    def of(*targets: Tensor | nn.Module) -> "Placement":
        """That of the first shared tensor among these, or else of the first in fixed point."""
        tensors = [each for target in targets for each in tensors_of(target)]
        if any(isinstance(each, RemoteTensor) for each in tensors):
            raise PlacementError(
                "the model or the data is a pointer. Have its worker share it first, as in "
                "sy.get(sy.share(x, alice, bob, crypto_provider=dealer))."
            )
        encoded = [each for each in tensors if isinstance(each, EncodedTensor)]
        bits = next(filter(None, (each.precision_bits for each in encoded)), DEFAULT_PRECISION)
        backend = next((each._backend for each in encoded if isinstance(each, SharedTensor)), None)
        if not isinstance(backend, SharedBackend):
            return Placement(bits if encoded else None)
        network, roles = backend.group.network, backend.group.roles
        workers = {
            w.id: w for w in known_workers if isinstance(w, Worker) and w._network is network
        }
        if gone := [each for each in roles.holders if each not in workers]:
            raise PlacementError(f"the holder {gone[0]!r} is gone: its cluster has been closed")
        holders = [workers[each] for each in roles.holders]
        protocol = backend.comparison.name
        return Placement(bits, holders, workers.get(roles.dealer), protocol)

    @staticmethod
    def on(cluster: Any, source: object = "the cluster file") -> "Placement":
        """The holders and the dealer of what `connect` gave."""
        if len(cluster.holders) < 2 or cluster.dealer is None:
            raise UsageError(
                f"{source} must say who computes: give it two or more holders and a dealer, as in "
                'holders = ["north", "south"] and dealer = "notary"'
            )
        return Placement(DEFAULT_PRECISION, cluster.holders, cluster.dealer)

    @staticmethod
    def within(backend: object) -> "Placement":
        assert isinstance(backend, SharedBackend)
        return Placement(DEFAULT_PRECISION, backend=backend)

    @property
    def is_local(self) -> bool:
        """Whether the holders are this script's own, so that no owner has to approve a reveal."""
        return all(isinstance(each, VirtualWorker | ProcessWorker) for each in self.holders)

    def put(self, target: Target) -> Target:
        """Encodes and shares a tensor, or a module in place, unless it is here already.

        What `share(only=...)` left public in a module stays so.
        """
        public, backend = public_parts.recorded(target), self.backend
        if bits := self.precision_bits:
            digits = record_digits(None, precision_in_bits(None, bits, 2), 2)
            target = conversions.encode_all(target, bits, True, digits, public)
        if self.holders and not backend:
            comparison = protocols.comparison(self.protocol, len(self.holders))
            backend = SharedBackend(Group.of(self.holders, self.dealer), comparison)
        if backend is None:
            return target
        return conversions.share_all(target, backend, DEFAULT_PRECISION, False, public)

    def put_inputs(self, inputs: Tensor | Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        if isinstance(inputs, Tensor):
            return self.put(inputs)
        return {name: self.put(each) for name, each in inputs.items()}


def reveal(target: Target) -> Target:
    """Makes a tensor plain, or a module in place, wherever it lives."""
    if isinstance(target, RemoteTensor):
        target = get(target)
    is_shared = any(isinstance(tensor, SharedTensor) for tensor in tensors_of(target))
    return conversions.decrypt(target) if is_shared else conversions.float_precision(target)
