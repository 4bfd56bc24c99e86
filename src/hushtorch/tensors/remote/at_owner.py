"""Fixed point on a worker's own data, and sharing from there. The script never sees the values.

Both give a `NestedPointer`. Inside it is an encoded tensor, whose ring values are either still
with their owner or shared among holders.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from hushtorch.errors import PlacementError, RangeError, warn_of_range
from hushtorch.protocols import Flag
from hushtorch.ring import encoding
from hushtorch.runtime.coordinator.alarms import Cause, report
from hushtorch.runtime.coordinator.worker_proxy import BaseWorker
from hushtorch.runtime.op import Op
from hushtorch.runtime.virtual import VirtualNetwork
from hushtorch.tensors import fixed
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.pointer import RemoteTensor, point_to
from hushtorch.tensors.remote.compound import CompoundPointer, NestedPointer
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values.arithmetic import rescale
from hushtorch.tensors.values.backends import SharedBackend, WorkerBackend
from hushtorch.tensors.values.call import is_proven
from hushtorch.tensors.values.layout import Layout, contiguous
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Value


@dataclass(frozen=True)
class OwnerBackend(WorkerBackend[RemoteTensor]):
    """What `FixedTensor` does locally, done through pointers. The owner checks for overflow."""

    owner: BaseWorker

    def store(self, ring: Tensor) -> RemoteTensor:
        return point_to(*self.owner._proxy.store(self.owner, [ring.contiguous()]))

    def run(
        self,
        op: Op[Any],
        inputs: Sequence[tuple[RemoteTensor, Layout]],
        public: Sequence[Tensor],
        cause: Cause | None = None,
    ) -> list[RemoteTensor]:
        views = [layout.on(ring) for ring, layout in inputs]
        operands = [*views, *map(self.store, public)]
        rings = [
            each if isinstance(each, RemoteTensor) else self.store(each)
            for each in op.primitive.clear(operands)
        ]
        if cause and isinstance(op.primitive, Flag):
            return _flagged(rings, views[1], cause)
        if not views or is_proven.get() or (exact := op.primitive.unwrapped(operands)) is None:
            return rings
        problem = (
            f"overflow: a result of {op.name} on {self.owner.id!r} does not fit in fixed point. "
            "Scale the data down, or compute in floating point and call fix_precision afterwards."
        )
        checked = _required((exact.abs() <= RING_LIMIT).all(), problem, *rings)
        return cast(list[RemoteTensor], checked)

    def peek(self, handle: RemoteTensor, layout: Layout) -> Tensor | None:
        if not isinstance(network := self.owner._network, VirtualNetwork):
            return None
        store = network.nodes[self.owner.id].store
        return layout.on(*store.look_up([handle._live_handle.id])).cpu()

    def reveal(self, handle: RemoteTensor, layout: Layout) -> Tensor:
        return _fetch(layout.on(handle).contiguous())

    def confirm(self, handle: RemoteTensor) -> None:
        self.owner._proxy.confirm([handle._live_handle])

    def describe(self) -> str:
        return "in fixed point"


def encode(pointer: RemoteTensor, precision: int) -> RemoteTensor:
    """Encodes on the worker. The script learns whether the values fit, unless private."""
    if isinstance(pointer, CompoundPointer):
        inner = pointer._inner_pointers
        return pointer._over([encode(each, precision) for each in inner]) if inner else pointer
    fixed.require_encodable(pointer)
    format = Format(precision, precision) if pointer.is_floating_point() else EXACT
    plain = pointer.detach()
    wide = plain.double()
    limit = encoding.limit(format.scale)
    message = (
        f"cannot encode a tensor on {pointer._place}: it has NaN, infinity or a value beyond "
        f"the limit of {limit:.3g}. Replace or scale such values first, as with nan_to_num."
    )
    sizes = wide.abs()
    all_fit = (sizes < limit).all()
    if _is_private(all_fit):
        plain, wide = _failing_unless(all_fit, message, plain, wide)
    else:
        is_far = (sizes <= limit * encoding.NEAR_THE_LIMIT).all()
        fits, has_room = _fetch(torch.stack([all_fit, is_far])).tolist()
        if not fits:
            raise RangeError(message)
        if format.scale and not has_room:
            encoding.warn_near_the_limit(f"a value on {pointer._place}", format.scale)
    scaled = wide.mul(2.0**format.scale).round_() if format.scale else plain
    ring = scaled.to(torch.int64, copy=True, memory_format=torch.contiguous_format)
    return _nested_pointer(OwnerBackend(pointer.location), ring, pointer, format, pointer.location)


def decode(pointer: RemoteTensor) -> RemoteTensor:
    if isinstance(pointer, CompoundPointer) and (inner := pointer._inner_pointers):
        return pointer._over([decode(each) for each in inner])
    if not isinstance(pointer, NestedPointer):
        return pointer
    if not is_with_owner(pointer):
        raise PlacementError(
            "float_precision() would reveal a secret. If you mean to, call get() twice: once for "
            "the shared tensor, and once for its value."
        )
    value = _value(pointer)
    return cast(RemoteTensor, encoding.decode(_ring(value), value.scale, pointer.dtype))


def share(pointer: RemoteTensor, backend: SharedBackend, precision: int) -> RemoteTensor:
    """The owner splits its values, and sends the parts straight to the holders."""
    if isinstance(pointer, CompoundPointer) and (inner := pointer._inner_pointers):
        return pointer._over([share(each, backend, precision) for each in inner])
    backend.group.require_reach(pointer.location)
    encoded = encode(pointer, precision)
    assert isinstance(encoded, NestedPointer)
    if not is_with_owner(encoded):
        assert isinstance(encoded._inner, SharedTensor)
        encoded._inner._require_backend(backend)
        return encoded
    value = _value(encoded)
    # Extra bits are dropped: they would tell the holders what the owner had scaled it by.
    value = rescale(value, Format(value.format.precision, value.format.precision))
    shares = backend.distribute_from(_ring(value)._live_handle)
    return _nested_pointer(backend, shares, pointer, value.format, pointer.location)


def send_fixed(tensor: FixedTensor, worker: BaseWorker) -> RemoteTensor:
    value, backend = tensor._read_encoded(), OwnerBackend(worker)
    ring = backend.store(tensor._ring(value))
    return _nested_pointer(backend, ring, tensor, value.format, worker)


def move_nested(pointer: NestedPointer, worker: BaseWorker) -> RemoteTensor:
    if not is_with_owner(pointer):
        return NestedPointer._at(worker, pointer._inner)
    value = _value(pointer)
    ring = cast(RemoteTensor, _ring(value).contiguous())
    (copy,) = ring.location._proxy.transfer([ring._live_handle], worker)
    return _nested_pointer(OwnerBackend(worker), point_to(copy), pointer, value.format, worker)


def unwrap(pointer: NestedPointer) -> Tensor:
    """The tensor that it points to. Fixed-point values are fetched from their owner."""
    inner = pointer._inner
    if isinstance(inner, SharedTensor) and is_with_owner(pointer):
        inner._live_storage.share_constant()
        revealed = inner._reveal()
        return revealed if isinstance(revealed, FixedTensor) else revealed.clone()
    return inner.detach()


def is_with_owner(pointer: NestedPointer) -> bool:
    """Whether it is in fixed point on its own worker, and not yet shared."""
    inner = pointer._inner
    return isinstance(inner, SharedTensor) and isinstance(inner._backend, OwnerBackend)


def _flagged(rings: list[RemoteTensor], violations: Tensor, cause: Cause) -> list[RemoteTensor]:
    """An owner keeps no alarm, so it reports at once."""
    is_clean = (violations == 0).all()
    if cause.is_error:
        return cast(list[RemoteTensor], _required(is_clean, cause.problem, *rings))
    if _is_private(is_clean):  # The outcome is a private bit, so this must not depend on it.
        warn_of_range(
            f"{cause.op_name} on a fixed-point pointer to private data cannot tell you of an "
            "argument that is out of bounds. Compute it before fix_precision(), or after share()."
        )
    else:
        report(frozenset([cause]), is_error=False, is_warning=not _fetch(is_clean))
    return rings


def _required(condition: Tensor, problem: str, *results: Tensor) -> Sequence[Tensor]:
    """The results, if the condition holds. On private data, only the owner hears if it does not."""
    if _is_private(condition):
        return _failing_unless(condition, problem, *results)
    if not _fetch(condition):
        raise RangeError(problem)
    return results


def _failing_unless(condition: Tensor, problem: str, *results: Tensor) -> Sequence[Tensor]:
    """If the check fails, the results must fail with it. See Note [Hidden faults]."""
    torch.ops.aten._assert_async.msg(condition, problem)
    return [each * condition for each in results]


def _is_private(pointer: Tensor) -> bool:
    assert isinstance(pointer, RemoteTensor)
    return pointer.location._network.is_private(pointer.location.id, pointer._live_handle.id)


def _value(pointer: NestedPointer) -> Value:
    return cast(EncodedTensor, pointer._inner)._read_encoded()


def _ring(value: Value) -> RemoteTensor:
    """A pointer to the value's integers, which are with their owner."""
    return cast(RemoteTensor, value.layout.on(value.buffer.handle))


def _nested_pointer(
    backend: WorkerBackend[Any], handle: object, like: Tensor, format: Format, worker: BaseWorker
) -> NestedPointer:
    value = Value.stored(backend, handle, like.shape, format)
    inner = SharedTensor._over(Storage.of(value), contiguous(tuple(like.shape)), like.dtype)
    return NestedPointer._at(worker, inner)


def _fetch(pointer: Tensor) -> Tensor:
    assert isinstance(pointer, RemoteTensor)
    return pointer.location._proxy.fetch([pointer._live_handle])[0]
