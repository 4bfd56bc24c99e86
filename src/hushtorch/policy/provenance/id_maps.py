"""Sets of rows or columns, and compact maps from a tensor's elements to them.

An id is a table's key times 2^32, plus a number in that table. A map is an array of ids with as
many dimensions as its tensor, and length 1 in those along which it does not change. It has -1 for
an element with no id.
"""

import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from hushtorch.ring.words import Shape

Ids: TypeAlias = NDArray[np.int64]
IdSet: TypeAlias = dict[int, int]
"""For each key, a bit for each number. It is never changed in place."""
StridedView: TypeAlias = tuple[Shape, Shape, int]
"""A shape, strides and an offset."""

EMPTY: IdSet = {}
NO_ID = -1
UNKNOWN_ORDER = 0
"""The key of rows that were sorted or shuffled. No table has it."""
LARGEST_MAP = 1 << 22
_FEW = 128


class MapTooLargeError(ValueError):
    pass


def first_id(*name: object) -> int:
    """That of the table with this name."""
    hashed = hashlib.blake2b(repr(name).encode(), digest_size=4).digest()
    return (int.from_bytes(hashed) >> 1 or 1) << 32


def union(first: IdSet, second: IdSet) -> IdSet:
    if first is second or not second:
        return first
    if not first or first == second:
        return first or second
    return first | {key: first.get(key, 0) | bits for key, bits in second.items()}


def without(first: IdSet, second: IdSet) -> IdSet:
    return {key: rest for key, bits in first.items() if (rest := bits & ~second.get(key, 0))}


def overlap(first: IdSet, second: IdSet) -> bool:
    return any(bits & second.get(key, 0) for key, bits in first.items())


def size_of(ids: IdSet) -> int:
    return sum(map(int.bit_count, ids.values()))


def lowest(ids: IdSet) -> int:
    key = min(ids)
    return key << 32 | (ids[key] & -ids[key]).bit_length() - 1


def set_of(ids: Ids | None) -> IdSet:
    if ids is None:
        return EMPTY
    return _set_of_few(ids.tobytes()) if ids.size <= _FEW * 32 else _set_of_many(ids.ravel())


@functools.lru_cache(maxsize=64)
def _set_of_few(packed: bytes) -> IdSet:
    """A batch's rows are summed once for each parameter."""
    return _set_of_many(np.frombuffer(packed, np.int64))


def _set_of_many(ids: Ids) -> IdSet:
    ids, found = ids[ids >= 0], {}
    keys, numbers = ids >> 32, ids & 0xFFFFFFFF
    if not numbers.any():  # As columns are, which have a key each.
        return dict.fromkeys(np.unique(keys).tolist(), 1)
    for key in np.unique(keys).tolist():
        own = numbers[keys == key]
        start = int(own.min())
        is_in = np.zeros(own.max() - start + 1, bool)
        is_in[own - start] = True
        found[key] = int.from_bytes(np.packbits(is_in, bitorder="little").data, "little") << start
    return found


def along(ids: Ids, axis: int, ndim: int) -> Ids:
    return ids.reshape([-1 if each == axis else 1 for each in range(ndim)])


def with_ndim(ids: Ids, ndim: int) -> Ids:
    return ids if ids.ndim == ndim else ids.reshape((1,) * (ndim - ids.ndim) + ids.shape)


def varies(ids: Ids | None, axes: Iterable[int]) -> bool:
    return ids is not None and any(ids.shape[axis] > 1 for axis in axes)


def compact(ids: Ids, fills_gaps: bool = False) -> Ids | None:
    """With `fills_gaps`, an element with no id may get its neighbours', as in a padded image."""
    if not ids.size:
        return None
    for axis in reversed(range(ids.ndim)):
        if ids.shape[axis] > 1:
            most = ids.max(axis, keepdims=True)
            is_same = ids == most
            if (is_same | (ids < 0) if fills_gaps else is_same).all():
                ids = most
    _require_small(ids.shape)
    return None if ids.size == 1 and ids.item() < 0 else ids


def expanded(ids: Ids | None, shape: Shape) -> Ids:
    _require_small(shape)
    return np.broadcast_to(np.int64(NO_ID) if ids is None else ids, shape)


def viewed(ids: Ids, stored: Shape, view: StridedView, fills_gaps: bool) -> Ids | None:
    """The map of a view of a contiguous tensor. It takes time only for the axes that matter."""
    shape, strides, offset = view
    if ids.size == 1:
        return ids.reshape((1,) * len(shape))
    flat, inner = _flat(ids, stored)
    period = inner * flat.size
    moving = [axis for axis, n in enumerate(shape) if n > 1 and strides[axis] % period]
    within = [axis for axis in moving if strides[axis] % inner]
    is_aligned = offset % inner + sum((shape[a] - 1) * strides[a] for a in within) < inner
    moving = [axis for axis in moving if not (is_aligned and axis in within)]
    kept = tuple(n if axis in moving else 1 for axis, n in enumerate(shape))
    if is_aligned and len(moving) == 1:  # Fast path: a slice of the rows, or a transpose.
        start, step = offset % period // inner, strides[moving[0]] // inner
        if (last := start + (shape[moving[0]] - 1) * step) < flat.size:
            return flat[start : last + 1 : step].reshape(kept)
    _require_small(kept)
    return compact(flat[positions_of((kept, strides, offset)) // inner % flat.size], fills_gaps)


def taken(ids: Ids, shape: Shape, positions: Ids) -> Ids | None:
    """The map of the elements at these flat positions."""
    if ids.size == 1:
        return ids.reshape((1,) * positions.ndim)
    flat, inner = _flat(ids, shape)
    if positions.size <= LARGEST_MAP // 4:
        return compact(np.asarray(flat[positions // inner % flat.size]))
    parts = np.array_split(positions, min(len(positions), 8 * positions.size // LARGEST_MAP))
    maps = [compact(flat[each // inner % flat.size]) for each in parts]
    return joined(maps, [each.shape for each in parts], 0)


def joined(maps: Sequence[Ids | None], shapes: Sequence[Shape], axis: int) -> Ids | None:
    """The map of a concatenation."""
    known = [each for each in maps if each is not None]
    if not known:
        return None
    fills_gaps = len(known) == len(maps) or known[0].size > 1  # As beside a column of ones.
    if fills_gaps and all(each.shape[axis] == 1 and are_equal(each, known[0]) for each in known):
        return known[0]
    common = np.broadcast_shapes(*(_resized(each.shape, axis, 1) for each in known))
    _require_small(_resized(common, axis, sum(shape[axis] for shape in shapes)))
    parts = zip(maps, shapes, strict=True)
    whole = [expanded(each, _resized(common, axis, shape[axis])) for each, shape in parts]
    return compact(np.concatenate(whole, axis))


def positions_of(view: StridedView) -> Ids:
    shape, strides, offset = view
    _require_small(shape)
    positions = np.full((1,) * len(shape), offset, np.int64)
    for axis, (length, stride) in enumerate(zip(shape, strides, strict=True)):
        if length != 1:
            positions = positions + along(np.arange(length) * stride, axis, len(shape))
    return positions


def are_equal(first: Ids, second: Ids) -> bool:
    return first is second or (first.shape == second.shape and bool((first == second).all()))


@functools.lru_cache(maxsize=4096)
def whole_view(shape: Shape) -> StridedView:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))), 0


def is_all_of(view: StridedView, stored: StridedView) -> bool:
    """Whether it has all the elements of a contiguous tensor, in their order."""
    shape, strides, offset = view
    if offset or math.prod(shape) != math.prod(stored[0]) or stored != whole_view(stored[0]):
        return False
    steps = zip(shape, strides, whole_view(shape)[1], strict=True)
    return all(stride == usual or length == 1 for length, stride, usual in steps)


def _flat(ids: Ids, shape: Shape) -> tuple[Ids, int]:
    """Ids and a run length: element i has the id at i // length, modulo their number."""
    changing = [axis for axis, length in enumerate(ids.shape) if length > 1]
    first, last = changing[0], changing[-1] + 1
    if ids.shape[first:last] != shape[first:last]:
        ids = expanded(ids.reshape(ids.shape[first:last]), shape[first:last])
    return ids.reshape(-1), math.prod(shape[last:])


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _require_small(shape: Shape) -> None:
    if math.prod(shape) > LARGEST_MAP:
        raise MapTooLargeError
