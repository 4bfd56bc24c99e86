"""Runs an op on its back end, in a safe form. Where the values can be seen, it raises at once."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch import Tensor

from hushtorch import protocols
from hushtorch.errors import RangeError
from hushtorch.ring import encoding
from hushtorch.runtime.coordinator.alarms import Cause
from hushtorch.runtime.op import Op
from hushtorch.tensors.values import bounds
from hushtorch.tensors.values.backends import Backend
from hushtorch.tensors.values.call import current_call, is_unchecked, skips_checks
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Value

_IN_RANGE = "in range"
_BROADCAST = 256
"""An operand that is so many times smaller than the result is checked in its place."""


class Observer(Protocol):
    """A dry run is one. It hears of each op on secrets."""

    def note_range(self, ring_magnitude: float, format: Format) -> None: ...

    def note_op(self, op: Op[Value], public: Sequence[Tensor], results: list[Any]) -> None: ...

    def scheduling(self) -> AbstractContextManager[None]:
        """For a block whose independent ops share their rounds."""


observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def op_of(primitive: protocols.Primitive, *inputs: Value) -> Op[Value]:
    return Op(current_call.get().op_name, primitive, inputs)


def launch(
    backend: Backend[Any],
    op: Op[Value],
    shape: Sequence[int],
    format: Format,
    dtype: torch.dtype | None = None,
    public: Sequence[Tensor] = (),
    cause: Cause | None = None,
) -> Value:
    """The op's last result, which for most ops is the only one."""
    return launch_all(backend, op, shape, format, dtype, public, cause)[-1]


def launch_all(
    backend: Backend[Any],
    op: Op[Value],
    shape: Sequence[int],
    format: Format,
    dtype: torch.dtype | None = None,
    public: Sequence[Tensor] = (),
    cause: Cause | None = None,
) -> list[Value]:
    if not (is_public := _is_public(op)):
        op = bounds.safe_form(_with_checked_operands(op, public, shape), public, tuple(shape))
    views = [(value.buffer.handle, value.layout) for value in op.inputs]
    check_range(backend, op, format, public)
    bound = min(bounds.bound_of(op, public), RING_LIMIT if skips_checks() else math.inf)
    cause = cause or (Cause(op.name) if op.primitive.is_checked else None)
    handles = backend.run(op, views, public, cause)
    if (listening := observer.get()) and not is_public:
        listening.note_op(op, public, handles)
    has_mask, mask_size = False, 0.0
    for value in op.inputs:
        has_mask |= value.buffer.has_mask
        mask_size = max(mask_size, value.buffer.mask_size)
    results = [Value.stored(backend, each, shape, format, dtype) for each in handles]
    for result in results:
        buffer = result.buffer
        buffer.is_public, buffer.bound, buffer.op_name = is_public, bound, op.name
        buffer.has_mask, buffer.mask_size = has_mask, mask_size
    return results


def in_range(value: Value) -> Value:
    """The same value, with an alarm that is set if it is out of range. A buffer is checked once."""
    if value.ring_bound <= bounds.IN_RANGE or is_unchecked.get():
        return value
    whole = value.whole_buffer.read_as(EXACT)
    op = Op(value.buffer.op_name, protocols.InRange(), [whole])
    checked = whole.remember(_IN_RANGE, (), lambda: launch(value.backend, op, whole.shape, EXACT))
    return Value(checked.buffer, value.layout, value.format, value.dtype)


def _with_checked_operands(
    op: Op[Value], public: Sequence[Tensor], shape: Sequence[int]
) -> Op[Value]:
    """Uses the checks that were made already, and makes those that the op cannot do without.

    It also checks a bias or the like, which costs far less than checking the result would.
    """
    is_in_range = all(each.ring_bound <= bounds.IN_RANGE for each in op.inputs)
    if is_in_range or isinstance(op.primitive, protocols.InRange | protocols.Blind | protocols.B2A):
        return op
    small = math.prod(shape) / _BROADCAST
    known = [
        in_range(each) if _IN_RANGE in each.buffer.notes or each.buffer.size < small else each
        for each in op.inputs
    ]
    op = Op(op.name, op.primitive, known)
    if bounds.needs_operands_in_range(op, public):
        return Op(op.name, op.primitive, [*map(in_range, known)])
    return op


def check_range(
    backend: Backend[Any], op: Op[Value], format: Format, public: Sequence[Tensor] = ()
) -> None:
    """Raises if the op would overflow. On real workers nothing can be seen, and the alarm tells."""
    rings = []
    for value in op.inputs:
        if (ring := backend.peek(value.buffer.handle, value.layout)) is None:
            return
        rings.append(ring)
    if not rings or (exact := op.primitive.unwrapped([*rings, *public])) is None:
        return
    match op.primitive:  # A product must fit before it is truncated.
        case protocols.Multiply():
            format = product_format(*op.inputs)
        case protocols.CheckedMap(factor=float(factor)):
            format = format._replace(scale=format.scale - round(math.log2(factor)))
    largest = encoding.magnitude(exact)
    if (listening := observer.get()) and not _is_public(op):
        listening.note_range(largest, format)
    require_fit(largest, format)


def product_format(left: Value, right: Value) -> Format:
    return Format(max(left.format.precision, right.format.precision), left.scale + right.scale)


def require_fit(ring_magnitude: float, format: Format) -> None:
    if ring_magnitude > RING_LIMIT:
        remedy = ", or pass fewer precision_bits to fix_precision" if format.precision else ""
        raise RangeError(
            f"overflow: a result reaches {math.ldexp(ring_magnitude, -format.scale):.3g}, beyond "
            f"the limit of {encoding.limit(format.scale):.3g} at this step. "
            f"Scale the data down{remedy}."
        )


def _is_public(op: Op[Value]) -> bool:
    return bool(op.inputs) and all(value.buffer.is_public for value in op.inputs)
