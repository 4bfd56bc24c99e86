"""Products with a key-value cache, which grows by a token at each step.

A longer cache is a new share, so a product would open all of it again. Instead, `cat` notes the
segments that it is made of. Each keeps its opening (see Note [Cached openings]), and only the last
one, which is short, is new at each step. The product is then taken with each segment.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

from torch import Tensor

from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.arithmetic import align, weighted_sum
from hushtorch.tensors.values.value import Value

_NOTE = "segments"
_LENGTH = 6
"""A longer last segment is opened more often, and a shorter one makes more products."""
_is_on: ContextVar[bool] = ContextVar("notes_segments", default=False)


@contextlib.contextmanager
def noting() -> Iterator[None]:
    """Only where caches grow, as the segments double the memory of what is concatenated."""
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


def note(whole: Value, parts: Sequence[Value], dim: int) -> Value:
    """Is given each concatenation. A cache is [batch, heads, tokens, width]."""
    if not (_is_on.get() and (whole.ndim, dim, len(parts)) == (4, 2, 2)):
        return whole
    old, new = parts
    if old.is_whole_buffer and all(old.shape + new.shape):
        known = old.note(_NOTE)
        *closed, last = known if known and _kind(known[0]) == _kind(old) else [old]
        is_short = last.shape[2] < _LENGTH
        added = [primitives.concatenate([last, new], 2)] if is_short else [last, new]
        whole.buffer.notes[_NOTE] = [*closed, *map(primitives.compact, added)]
    return whole


def product(
    left: Value | Tensor, right: Value | Tensor, multiply: Callable[[Value, Value], Value]
) -> Value | None:
    """The batched matrix product, if `right` is a cache or its transpose, and otherwise None."""
    if not (isinstance(left, Value) and isinstance(right, Value) and _NOTE in right.buffer.notes):
        return None
    segments: list[Value] = right.buffer.notes[_NOTE]
    if right.ndim != 3 or right.format != segments[0].format:
        return None
    batch, heads, _, width = segments[0].shape
    matrices = [primitives.reshape(each, (batch * heads, -1, width)) for each in segments]
    ends = [*itertools.accumulate(each.shape[1] for each in matrices)]
    shape = batch * heads, ends[-1], width
    if _is_laid_out_as(right.movedim(1, 2), shape):
        # Each gets a copy of the queries, as products that use one opening wait for each other.
        scores = [multiply(_copy(left), each.movedim(1, 2)) for each in matrices]
        return primitives.concatenate(align(*scores), 2)
    if _is_laid_out_as(right, shape):
        columns = (left[..., start:end] for start, end in itertools.pairwise([0, *ends]))
        return weighted_sum(*((1, multiply(*pair)) for pair in zip(columns, matrices, strict=True)))
    return None


def _copy(value: Value) -> Value:
    return primitives.combine(value.backend, [(1, value)], 0, value.shape, value.format)


def _kind(cache: Value) -> object:
    return cache.shape[:2], cache.shape[3], cache.format


def _is_laid_out_as(view: Value, shape: tuple[int, ...]) -> bool:
    return view.shape == shape and view.is_whole_buffer
