"""Sums of broadcast products, as matrix products.

In `(query * table).sum(-1)`, rounding and checking each product would cost far more than the sums
do. So a large product with a broadcast operand waits for its first use. If that is a sum, it
becomes one matrix product, and any other use computes it as it stands.

A matrix product has less range than an elementwise one, as it is rounded last. So the smaller
operand is cut into limbs of a few bits, and each limb's sums are rounded apart.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.protocols.checksum import LARGEST_LIFTED
from hushtorch.protocols.wide_multiply import MOST_BITS
from hushtorch.ring import encoding
from hushtorch.ring.bilinear import Elementwise, Matmul
from hushtorch.ring.words import Shape, broadcast_shape
from hushtorch.runtime.coordinator.traffic import unfinished
from hushtorch.tensors.values import checks, lazy, primitives, products
from hushtorch.tensors.values.arithmetic import add, as_number, rescale, weighted_sum
from hushtorch.tensors.values.call import current_call, is_in_backward, skips_checks
from hushtorch.tensors.values.launching import in_range, require_fit
from hushtorch.tensors.values.layout import broadcast_count
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, RING_LIMIT, Format, Operand, Value, shape_of

_NOTE = "broadcast product"
_LARGE = 1 << 16
_MANY = 16
"""The least repeats of an operand, and the least terms of a sum, that are worth it."""
_NARROWEST_LIMB = 4
"""For a secret with no bound. Its sizes can then add up to a sixteenth of the limit."""


class _Waiting(NamedTuple):
    small: Value
    large: Value
    shape: Shape
    format: Format


def is_broadcast(left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether operands of these shapes give a large result, for which one is repeated a lot."""
    sizes = math.prod(left), math.prod(right)
    if min(sizes) <= 1 or math.prod(sizes) < _LARGE:  # Fast path.
        return False
    if not all(a == b or 1 in (a, b) for a, b in zip(left[::-1], right[::-1], strict=False)):
        return False
    return broadcast_count([left, right]) >= max(_LARGE, _MANY * min(sizes))


def postponed_product(left: Operand, right: Operand) -> Value | None:
    """The elementwise product, or None if a sum of it would gain nothing."""
    call = current_call.get()
    if not is_broadcast(shape_of(left), shape_of(right)):
        return None
    if is_in_backward() or call.on_gradients or call.step or skips_checks():
        return None
    left, right = as_number(left), as_number(right)
    if not (isinstance(left, Value | Tensor) and isinstance(right, Value | Tensor)):
        return None
    if torch.bool in (left.dtype, right.dtype):
        return None
    form, shape = Elementwise(), broadcast_shape(shape_of(left), shape_of(right))
    a, a_extra = products.as_factor(left, right, form)
    b, b_extra = products.as_factor(right, left, form)
    format, _ = products.format_of_product(a, b, a_extra + b_extra)
    bits, exact = a.scale + b.scale - format.scale, a.ring_bound * b.ring_bound
    if bits > MOST_BITS or a.buffer.has_mask or b.buffer.has_mask:
        return None
    _require_fit(a, b, format)

    def compute() -> Value:
        notes.pop(_NOTE, None)  # This lets go of the operands.
        if bits and exact > RING_LIMIT:
            return primitives.wide_product(a, b, format)
        return products.rounded(form, a, b, format)

    bound = min(math.ldexp(exact, -bits) + 2 * bool(bits), LARGEST_LIFTED)
    backend = (b if a.buffer.is_public else a).backend
    result = lazy.postponed(compute, backend, shape, format, bound)
    small, large = sorted((a, b), key=lambda each: math.prod(each.shape))
    notes = result.buffer.notes
    notes[_NOTE] = _Waiting(small, large, shape, format)
    return result


def total(x: Value, dims: Sequence[int]) -> Value | None:
    """The sum of a product that is still waiting, keeping the dimensions, or else None."""
    waiting = x.note(_NOTE)
    if not (waiting and (x.shape, x.format) == waiting[2:]):
        return None
    small, large = (each[(None,) * (x.ndim - each.ndim)] for each in waiting[:2])
    shared = [dim for dim in dims if small.shape[dim] == large.shape[dim]]
    if (terms := math.prod(x.shape[dim] for dim in shared)) < _MANY:
        return None
    if large.buffer.is_public and (excess := _NARROWEST_LIMB - _limb_bits(large, terms)) > 0:
        if excess > large.format.extra_bits:
            return None
        large = rescale(large, large.format._replace(scale=large.scale - excess))
    if (bits := small.scale + large.scale - x.scale) < 0:
        return None
    unfinished.discard(x.buffer)
    sums = _rounded_sums(small.read_as(EXACT), large.read_as(EXACT), shared, bits)
    others = [dim for dim in dims if dim not in shared]
    return primitives.total(sums.read_as(x.format), others, keepdim=True)


def contract(left: Value, right: Value, dims: Sequence[int]) -> Value:
    """`(left * right).sum(dims, keepdim=True)` with no rounding. Both have `dims` in full."""
    kept = [dim for dim in range(left.ndim) if dim not in dims]
    batch = [dim for dim in kept if left.shape[dim] == right.shape[dim]]
    rows = [dim for dim in kept if dim not in batch and right.shape[dim] == 1]
    columns = [dim for dim in kept if dim not in batch + rows]
    shape = [1 if d in dims else n for d, n in enumerate(broadcast_shape(left.shape, right.shape))]

    def as_matrices(x: Value, own: list[int], others: list[int]) -> Value:
        groups = batch, own + others, dims
        sizes = [math.prod(x.shape[dim] for dim in each) for each in groups]
        return primitives.reshape(x.permute([*batch, *own, *others, *dims]), sizes)

    pair = as_matrices(left, rows, columns), as_matrices(right, columns, rows).movedim(1, 2)
    order = [*batch, *rows, *columns, *dims]
    sums = primitives.reshape(primitives.ring_product(Matmul(), *pair), [shape[d] for d in order])
    return sums.permute([order.index(dim) for dim in range(left.ndim)])


def _rounded_sums(small: Value, large: Value, dims: Sequence[int], bits: int) -> Value:
    """`contract`, with so many low bits dropped."""
    terms = math.prod(large.shape[dim] for dim in dims)
    if not bits or small.ring_bound * large.ring_bound * terms <= RING_LIMIT:
        return rescale(contract(small, large, dims), EXACT, 2.0**-bits)
    small, width = in_range(small), max(_limb_bits(large, terms), _NARROWEST_LIMB)
    places = [*range(0, bits, width), bits]
    with checks.proven(), shared_rounds():
        highs = [rescale(small, EXACT, 2.0**-place) for place in places]
        limbs = [
            add(highs[at], highs[at + 1], -(1 << places[at + 1] - place))
            for at, place in enumerate(places[:-1])
        ]
    stacked = primitives.concatenate([each[None] for each in [*limbs, highs[-1]]], 0)
    sums = contract(stacked, large[None], [dim + 1 for dim in dims])
    lows = checks.bounded(primitives.compact(sums[:-1]), ((1 << width) + 1) * large.bound * terms)
    with shared_rounds():
        parts = [
            rescale(lows[at], EXACT, 2.0 ** (place - bits)) for at, place in enumerate(places[:-1])
        ]
    return weighted_sum(*((1, each) for each in [sums[-1], *parts]))


def _limb_bits(other: Value, terms: int) -> int:
    """The widest limb whose sums of products with this operand are sure to fit."""
    return encoding.RANGE_BITS - 1 - int(other.ring_bound * terms).bit_length()


def _require_fit(a: Value, b: Value, format: Format) -> None:
    """Where the values can be seen, the op that overflows is the one to raise."""
    a, b = sorted((a, b), key=lambda each: each.buffer.is_public)
    if (left := a.peek()) is None or (right := b.peek()) is None:
        return
    if encoding.magnitude(left) * encoding.magnitude(right) > encoding.limit(format.scale):
        require_fit(math.ldexp(encoding.magnitude(left * right), format.scale), format)
