"""Sums of products over strided axes: the common form of matmul and the convolutions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.ring import _native, words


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

    def matrices(tensor: Tensor, role: str, *groups: Sequence[Axis]) -> Tensor:
        axes = [axis for group in groups for axis in group]
        view = tensor.as_strided([a.length for a in axes], [getattr(a, role) for a in axes])
        return view.reshape([math.prod(axis.length for axis in group) for group in groups])

    batch, rows, columns, summed = loops
    products = torch.bmm(
        matrices(left, "left", batch, rows, summed),
        matrices(right, "right", batch, summed, columns),
    )
    positions = matrices(torch.arange(out.numel(), device=out.device), "out", batch, rows, columns)
    out.view(-1).index_add_(0, positions.flatten(), products.flatten())
