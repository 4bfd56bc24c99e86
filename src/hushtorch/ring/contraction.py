"""Sums of products over strided axes: the common form of matmul and the convolutions."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.ring import _native, limbs, words

TILE = 1 << 24
"""The most elements in any matrix that the twin writes out. That bounds its memory."""


class Axis(NamedTuple):
    """One loop of a contraction: its length, and its stride in each tensor."""

    length: int
    left: int = 0
    right: int = 0
    out: int = 0


class Loops(NamedTuple):
    """out[batch, rows, columns] += left[batch, rows, summed] * right[batch, summed, columns]"""

    batch: Sequence[Axis]
    rows: Sequence[Axis]
    columns: Sequence[Axis]
    summed: Sequence[Axis]


def contract(left: Tensor, right: Tensor, out: Tensor, loops: Loops) -> None:
    """Accumulates into `out`, where loops may overlap. All three tensors are contiguous."""
    if words.is_native(out):
        _native.contract(left.numpy(), right.numpy(), out.numpy(), *loops)
    else:
        contract_twin(left, right, out, loops)


def contract_twin(left: Tensor, right: Tensor, out: Tensor, loops: Loops) -> None:
    if any(axis.length == 0 for group in loops for axis in group):
        return
    bmm = torch.bmm if out.is_cpu or out.is_floating_point() else limbs.bmm
    flat = out.view(-1)
    for start, (batch, rows, columns, summed) in _tiles(loops, Axis(0)):
        products = bmm(
            _matrices(left, "left", start, batch, rows, summed),
            _matrices(right, "right", start, batch, summed, columns),
        )
        positions = torch.tensor(start.out, device=out.device)
        for axis in [*batch, *rows, *columns]:
            positions = (
                positions[..., None] + torch.arange(axis.length, device=out.device) * axis.out
            )
        flat.index_add_(0, positions.flatten(), products.flatten())


def _matrices(tensor: Tensor, role: str, start: Axis, *groups: Sequence[Axis]) -> Tensor:
    axes = [axis for group in groups for axis in group]
    rest = tensor.view(-1)[getattr(start, role) :]
    view = rest.as_strided([a.length for a in axes], [getattr(a, role) for a in axes])
    return view.reshape([*map(_count, groups)])


def _count(group: Sequence[Axis]) -> int:
    return math.prod(axis.length for axis in group)


def _tiles(loops: Loops, start: Axis) -> Iterator[tuple[Axis, Loops]]:
    """Halves the largest matrix until all fit. `start` is a tile's offset in each tensor."""
    counts = [*map(_count, loops)]
    largest = max([0, 1, 3], [0, 3, 2], [0, 1, 2], key=lambda of: math.prod(counts[g] for g in of))
    if math.prod(counts[group] for group in largest) <= TILE:
        yield start, loops
        return
    group = max(largest, key=counts.__getitem__)
    axes = loops[group]
    place = next(place for place, axis in enumerate(axes) if axis.length > 1)
    axis, half = axes[place], axes[place].length // 2
    for first, length in (0, half), (half, axis.length - half):
        part = [*axes[:place], axis._replace(length=length), *axes[place + 1 :]]
        offsets = (offset + first * step for offset, step in zip(start[1:], axis[1:], strict=True))
        yield from _tiles(loops._replace(**{Loops._fields[group]: part}), Axis(0, *offsets))
