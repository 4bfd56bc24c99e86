"""Slices and constants as short text, for a listing."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtorch.policy.provenance.id_maps import StridedView, whole_view
from hushtorch.ring.encoding import DEFAULT_PRECISION

_MOST_SHOWN = 6


def of_number(number: complex) -> str:
    return str(number) if isinstance(number, int) else f"{number:.6g}"


def of_ring_number(number: int) -> str:
    """A holder does not know a share's scale, so a large number shows the usual one."""
    bits = _scale_of(abs(number))
    return f"{math.ldexp(number, -bits):.6g} * 2^{bits}" if bits else str(number)


def of_ring_array(values: NDArray[Any]) -> str:
    bits = _scale_of(max(int(values.max(initial=0)), -int(values.min(initial=0))))
    return f"{of_array(values * 2.0**-bits)} * 2^{bits}" if bits else of_array(values)


def of_array(values: NDArray[Any]) -> str:
    flat, shape = values.reshape(-1), ", ".join(map(str, values.shape))
    if flat.size <= _MOST_SHOWN:
        shown = ", ".join(map(of_number, flat.tolist()))
        return f"[{shown}]" if values.ndim else shown
    if (low := flat.min()) == (high := flat.max()):
        return f"<{shape}: all {of_number(low.item())}>"
    if np.count_nonzero(flat) <= _MOST_SHOWN // 2:
        places = np.flatnonzero(flat).tolist()
        shown = ", ".join(f"{of_number(flat[each].item())} at {each}" for each in places)
        return f"<{shape}: {shown}, else 0>"
    least, most = of_number(low.item()), of_number(high.item())
    if least == most:  # A weight's last digits are enough to carry one row.
        least, most = repr(low.item()), repr(high.item())
    return f"<{shape}: {least} to {most}>"


def of_indices(indices: NDArray[Any]) -> str:
    if indices.size <= _MOST_SHOWN or indices.dtype == bool:
        return of_array(indices)
    first = ", ".join(map(str, indices.reshape(-1)[: _MOST_SHOWN - 2].tolist()))
    return f"[{first}, ... {indices.size:,} in all]"


def of_view(stored: StridedView, view: StridedView) -> str:
    """What follows a name to make this view of it. Repeats and axes of length 1 are not shown."""
    shape, strides, offset = view
    moving = [(n, stride) for n, stride in zip(shape, strides, strict=True) if n != 1 and stride]
    if 0 in shape or 0 in stored[0]:
        return "[:0]"
    if (sliced := _as_slices(stored, moving, offset - stored[2], len(shape))) is not None:
        return sliced
    size, lengths = math.prod(n for n, _ in moving), tuple(n for n, _ in moving)
    if stored != whole_view(stored[0]) or whole_view(lengths)[1] != tuple(s for _, s in moving):
        return f".as_strided({list(shape)}, {list(strides)}, {offset})"
    reshaping, row = f".view({', '.join(map(str, lengths))})", math.prod(stored[0][1:])
    if size == math.prod(stored[0]) and not offset:
        return reshaping
    if size % row or offset % row:
        return f".flatten()[{offset}:{offset + size}]{reshaping}"
    return f"[{offset // row}:{(offset + size) // row}]{reshaping}"


def _as_slices(
    stored: StridedView, moving: list[tuple[int, int]], offset: int, ndim: int
) -> str | None:
    lengths, strides, _ = stored
    axes = sorted((a for a, n in enumerate(lengths) if n > 1), key=lambda a: -strides[a])
    starts, items, order = {}, [":"] * len(lengths), []
    for axis in axes:
        starts[axis], offset = divmod(offset, strides[axis] or 1)
        if not 0 <= starts[axis] < lengths[axis]:
            return None
        start = starts[axis]
        items[axis] = f"{start}:{start + 1}" if ndim == len(lengths) else str(start)
    for length, stride in moving:
        fitting = [a for a in axes if strides[a] and not stride % strides[a] and a not in order]
        if not fitting:
            return None
        axis = fitting[0]
        start, step = starts[axis], stride // strides[axis]
        if (end := start + (length - 1) * step + 1) > lengths[axis]:
            return None
        items[axis] = f"{start or ''}:{'' if end == lengths[axis] else end}" + f":{step}" * (
            step > 1
        )
        order.append(axis)
    if offset:
        return None
    while items and items[-1] == ":":
        items.pop()
    ranks = ", ".join(str(sorted(order).index(axis)) for axis in order)
    turning = "" if order == sorted(order) else ".T" if len(order) == 2 else f".permute({ranks})"
    return f"[{', '.join(items)}]" * bool(items) + turning


def _scale_of(size: int) -> int:
    return (size.bit_length() + 8) // DEFAULT_PRECISION * DEFAULT_PRECISION
