"""The primitives, on values. Each is one command, and none chooses a scale."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from hushtorch import protocols
from hushtorch.errors import RangeError
from hushtorch.protocols.bitwise import Gate
from hushtorch.protocols.checksum import LARGEST_LIFTED
from hushtorch.protocols.compare import Relation
from hushtorch.ring.bilinear import Bilinear, Elementwise
from hushtorch.ring.words import Shape, broadcast_shape
from hushtorch.runtime.op import Op
from hushtorch.tensors.values import bounds
from hushtorch.tensors.values.backends import CLEAR, Backend
from hushtorch.tensors.values.call import is_unchecked, skips_checks
from hushtorch.tensors.values.launching import (
    in_range,
    launch,
    launch_all,
    op_of,
    product_format,
    require_fit,
)
from hushtorch.tensors.values.layout import Layout, contiguous
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Value


@dataclass
class PendingB2A:
    """An `fss` comparison's bits times 2^63, which is all that revealing them needs."""

    NOTE: ClassVar[str] = "pending b2a"
    value: Value
    is_flipped: bool = False


def store(
    backend: Backend[Any],
    ring: Tensor,
    format: Format,
    dtype: torch.dtype | None = None,
    *,
    is_public: bool = False,
) -> Value:
    """An approved plan pins a public value. Any other counts as a secret input."""
    handle = backend.store_public(ring) if is_public else backend.store(ring)
    value = Value.stored(backend, handle, ring.shape, format, dtype)
    if dtype is not None and not dtype.is_floating_point:  # The dtype is public.
        value.buffer.bound = min(RING_LIMIT, math.ldexp(_largest(dtype), format.scale))
    return value


def _largest(dtype: torch.dtype) -> int:
    return 1 if dtype is torch.bool else torch.iinfo(dtype).max + 1


def constant(backend: Backend[Any], ring_value: int, format: Format, shape: Shape = ()) -> Value:
    return combine(backend, [], ring_value, shape, format)


def combine(
    backend: Backend[Any],
    terms: Sequence[tuple[int, Value]],
    ring_constant: int,
    shape: Shape,
    format: Format,
) -> Value:
    """A constant plus whole multiples of ring values."""
    multiples, inputs = tuple(term[0] for term in terms), [term[1] for term in terms]
    require_fit(abs(ring_constant), format)
    if any(abs(multiple) > RING_LIMIT for multiple in multiples):
        raise RangeError(
            "overflow: this factor takes all but zero past the limit. Use a smaller one."
        )
    operation = protocols.Combine(shape, multiples, ring_constant)
    return launch(backend, op_of(operation, *inputs), shape, format)


def compact(value: Value) -> Value:
    """The value in a contiguous buffer of its own."""
    if value.is_whole_buffer:
        return value
    copy = combine(value.backend, [(1, value)], 0, value.shape, value.format)
    return copy.read_as(value.format, value.dtype)


def for_notes(value: Value) -> Value:
    """The value in a buffer that it fills, and that can take notes of its own."""
    return (value if value.layout.fills(value.buffer.size) else compact(value)).alias()


def reshape(value: Value, shape: Sequence[int]) -> Value:
    if not value.layout.is_contiguous():
        value = compact(value)
    return value.view(lambda meta: meta.view(tuple(shape)))


def lay_out(value: Value, layout: Layout) -> Value:
    """The value in a buffer of its own, in the order of a dense layout."""
    if not layout.is_contiguous():
        value = value.permute(layout.memory_order())
    return compact(value).with_layout(layout)


def refresh(value: Value) -> Value:
    return launch(
        value.backend, op_of(protocols.Refresh(), value), value.shape, value.format, value.dtype
    )


def total(value: Value, dims: Sequence[int], keepdim: bool = False) -> Value:
    """The sum over `dims`, which are not negative."""
    if not dims:
        return value
    lengths = enumerate(value.shape)
    shape = [1 if dim in dims else length for dim, length in lengths if keepdim or dim not in dims]
    return launch(value.backend, op_of(protocols.Sum(tuple(dims)), value), shape, value.format)


def concatenate(values: Sequence[Value], dim: int) -> Value:
    first = values[0]
    shape = list(first.shape)
    shape[dim] = sum(value.shape[dim] for value in values)
    dtype = first.dtype if all(value.dtype is first.dtype for value in values) else None
    return launch(
        first.backend, op_of(protocols.Concatenate(dim), *values), shape, first.format, dtype
    )


def place(base: Value, where: Layout, source: Value, adds: bool = False) -> Value:
    """`base` with `source` written or added at a view of its contiguous form."""
    op = op_of(protocols.Place(where.strides, where.offset, adds), base, source.expand(where.shape))
    return launch(base.backend, op, base.shape, base.format)


def padded(value: Value, widths: Sequence[tuple[int, int]], ring_fill: int = 0) -> Value:
    """With a border before and after each of the last dimensions."""
    if not any(before or after for before, after in widths):
        return value
    borders = [(0, 0)] * (value.ndim - len(widths)) + list(widths)
    shape = tuple(sum(border) + n for border, n in zip(borders, value.shape, strict=True))
    inside = tuple(slice(b[0], b[0] + n) for b, n in zip(borders, value.shape, strict=True))
    canvas = constant(value.backend, ring_fill, value.format).expand(shape)
    return place(canvas, Layout.of(contiguous(shape).meta()[inside]), value)


def take(value: Value, positions: Tensor) -> Value:
    op = op_of(protocols.Take(), value)
    return launch(value.backend, op, positions.shape, value.format, value.dtype, [positions])


def put(base: Value, positions: Tensor, source: Value, adds: bool) -> Value:
    op = op_of(protocols.Put(adds), base, source.expand(tuple(positions.shape)))
    return launch(base.backend, op, base.shape, base.format, public=[positions])


def ring_product(form: Bilinear, left: Value, right: Value) -> Value:
    """The product with no truncation: the scales add up. One operand may be in the clear."""
    shape, format = form.shape(left.shape, right.shape), product_format(left, right)
    if left.buffer.is_public == right.buffer.is_public:
        return launch(left.backend, op_of(protocols.Multiply(form), left, right), shape, format)
    operation, shared, ring = _with_public(form, left, right)
    return launch(shared.backend, op_of(operation, shared), shape, format, public=[ring])


def rounded_product(
    form: Bilinear, left: Value, right: Value, factor: float, format: Format
) -> Value:
    """The product and its truncation as one op, where that saves dealing a*b or an opening."""
    shape, is_fraction = form.shape(left.shape, right.shape), 0 < factor < 1
    if is_fraction and not (left.buffer.is_public or right.buffer.is_public):
        return launch(
            left.backend, op_of(protocols.Multiply(form, factor), left, right), shape, format
        )
    if is_fraction and left.buffer.is_public != right.buffer.is_public and not skips_checks():
        operation, shared, ring = _with_public(form, left, right)
        if math.prod(shape) and bounds.bound_of(op_of(operation, shared), [ring]) > RING_LIMIT:
            op = op_of(protocols.CheckedMap(operation, shape, factor), shared)
            return launch(shared.backend, op, shape, format, public=[ring])
    return truncate(ring_product(form, left, right), factor, format)


def wide_product(left: Value, right: Value, format: Format) -> Value:
    """Elementwise, in a coarser format than the exact product's. At most one operand is public."""
    shape, bits = broadcast_shape(left.shape, right.shape), left.scale + right.scale - format.scale
    left, right = in_range(left), in_range(right)
    checks = math.ldexp(left.ring_bound * right.ring_bound, -bits) + 1 > LARGEST_LIFTED
    checks = checks and not is_unchecked.get()
    if not (left.buffer.is_public or right.buffer.is_public):
        op = op_of(protocols.WideMultiply(bits, checks), left, right)
        return launch(left.backend, op, shape, format)
    product, shared, ring = _with_public(Elementwise(), left, right)
    operation = protocols.WideMultiply(bits, checks, tuple(ring.shape), product.public_on_left)
    return launch(shared.backend, op_of(operation, shared), shape, format, public=[ring])


def wide_dot(left: Value, right: Value, bits: int, format: Format) -> Value:
    """The dot product of two secret vectors' ring values, with so many bits dropped."""
    operation = protocols.WideMultiply(bits, not is_unchecked.get(), sums=True)
    return launch(left.backend, op_of(operation, left, right), (), format)


def _with_public(
    form: Bilinear, left: Value, right: Value
) -> tuple[protocols.PublicProduct, Value, Tensor]:
    """The product, its shared operand, and the ring values of its public one."""
    public, shared = (left, right) if left.buffer.is_public else (right, left)
    ring = CLEAR.peek(public.buffer.handle, public.layout)
    return protocols.PublicProduct(form, public_on_left=public is left), shared, ring


def truncate(value: Value, factor: float, format: Format) -> Value:
    """The ring values times a real factor, rounded."""
    may_overflow = min(value.ring_bound, bounds.IN_RANGE) * abs(factor) + 2 > LARGEST_LIFTED
    if may_overflow and not skips_checks():  # Only a sum has a checked form.
        terms = [(math.trunc(factor), value), (1, truncate(value, math.fmod(factor, 1), format))]
        return combine(value.backend, terms, 0, value.shape, format)
    return launch(value.backend, op_of(protocols.Truncate(factor), value), value.shape, format)


def comparison_of(
    relation: Relation, left: Value, right: Value, *, span: float = math.inf, slack: float = 0
) -> Op[Value]:
    """As narrow as the operands' bounds allow. See `Compare.for_span` for the ring values."""
    span = min(span, left.ring_bound + right.ring_bound)
    return op_of(left.backend.comparison.for_span(relation, span, slack), left, right)


def compare(relation: Literal["less", "equal"], left: Value, right: Value) -> Value:
    shape = broadcast_shape(left.shape, right.shape)
    backend = left.backend
    op = comparison_of(relation, left, right)
    result = launch(backend, op, shape, EXACT, torch.bool)
    if not backend.comparison.needs_b2a:
        return result
    return _before_b2a(
        PendingB2A(result), lambda: launch(backend, op_of(protocols.B2A(), result), shape, EXACT)
    )


def flip(bit: Value) -> Value:
    """1 - bit. The bit of a comparison that still needs its B2A stays so."""

    def subtract() -> Value:
        return combine(bit.backend, [(-1, bit)], 1, bit.shape, EXACT)

    if pending := bit.note(PendingB2A.NOTE):
        return _before_b2a(
            PendingB2A(pending.value.with_layout(bit.layout), not pending.is_flipped), subtract
        )
    return subtract().read_as(EXACT, torch.bool)


def larger(
    left: Value, right: Value, *, span: float = math.inf, slack: float = 0
) -> tuple[Value, Value]:
    """The maximum, and the bit that says that it is `right`. A tie goes to `left`."""
    backend, shape = left.backend, broadcast_shape(left.shape, right.shape)
    op = comparison_of("max", left, right, span=span, slack=slack)
    bit, maximum = launch_all(backend, op, shape, left.format)
    bit.buffer.bound = 1.0
    return maximum, bit.read_as(EXACT, torch.bool)


def largest(candidates: Value) -> Value:
    """The maximum along the first dimension, which is short."""
    op = op_of(protocols.Maximum(), candidates)
    return launch(candidates.backend, op, candidates.shape[1:], candidates.format)


def largest_and_winner(candidates: Value) -> tuple[Value, Value]:
    """`largest`, and for each candidate whether it is the first that has that value."""
    op, (count, *rest) = op_of(protocols.MaximumAndWinner(), candidates), candidates.shape
    both = launch(candidates.backend, op, (1 + count, *rest), candidates.format)
    return both[0], both[1:].read_as(EXACT, torch.bool)


def ranks(candidates: Value) -> Value:
    """See `protocols.Ranks`."""
    op = op_of(protocols.Ranks(), candidates)
    return launch(candidates.backend, op, candidates.shape, EXACT)


def bitwise(gate: Gate, left: Value, right: Value, width: int, is_signed: bool) -> Value:
    """See `protocols.Bitwise`."""
    op = op_of(protocols.Bitwise(gate, width, is_signed), left, right)
    return launch(left.backend, op, broadcast_shape(left.shape, right.shape), EXACT)


def select(bit: Value, value: Value) -> Value:
    """The product with a secret that is 0 or 1."""
    op, shape = op_of(protocols.Select(), bit, value), broadcast_shape(bit.shape, value.shape)
    return launch(value.backend, op, shape, value.format)


def shuffle(rows: Value) -> Value:
    op = op_of(protocols.Shuffle(rows.backend.holders), rows)
    return launch(rows.backend, op, rows.shape, rows.format)


def sort(keys: Value, rows: Value, bits: int) -> Value:
    """See `protocols.Sort`. The keys are ring values of so many bits, with the sign."""
    op = op_of(protocols.Sort(keys.backend.holders, bits), keys, rows)
    return launch(keys.backend, op, (*keys.shape, 2 + rows.shape[2]), EXACT)


def prefix_sums(keys: Value, rows: Value, queries: Value, bits: int) -> Value:
    """See `protocols.PrefixSum`. The caller makes sure that the sums fit."""
    op = op_of(protocols.PrefixSum(keys.backend.holders, bits), keys, rows, queries)
    return launch(keys.backend, op, (*queries.shape, rows.shape[2]), rows.format)


def find_rows(keys: Value, rows: Value, queries: Value, bits: int) -> Value:
    """See `protocols.FindRows`."""
    op = op_of(protocols.FindRows(keys.backend.holders, bits), keys, rows, queries)
    return launch(keys.backend, op, (*queries.shape, rows.shape[2]), rows.format)


def rectify(x: Value) -> tuple[Value, Value]:
    """ReLU, and the bit that says that x is positive."""
    return larger(constant(x.backend, 0, x.format), x)


def _before_b2a(pending: PendingB2A, b2a: Callable[[], Value]) -> Value:
    """A bit that costs the round of `b2a` only once something computes with it."""
    backend, shape = pending.value.backend, pending.value.shape
    bit = Value.deferred(backend, lambda: b2a().buffer.handle, shape, EXACT, torch.bool)
    bit.buffer.notes[PendingB2A.NOTE], bit.buffer.bound = pending, 1.0
    return bit
