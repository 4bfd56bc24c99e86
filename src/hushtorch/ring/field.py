"""Arithmetic modulo the prime 2^32 - 5, in which a wraparound of the ring shows.

A residue is an int32 within half the modulus of zero, so a product of two fits an int64.
"""

import math

import numpy as np
import torch
from torch import Tensor

from hushtorch.ring import native, words
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.prg import PRG
from hushtorch.ring.words import Shape

MODULUS = 2**32 - 5
_HALF = MODULUS // 2
_RING = 2**64 % MODULUS


def centred(number: int) -> int:
    return (number + _HALF) % MODULUS - _HALF


def draw(prg: PRG, shape: Shape) -> Tensor:
    """Uniform residues. An int32 has five values too many, and those are drawn again."""
    count = math.prod(shape)
    drawn = unpack(prg.draw((packed_size(count),)), shape)
    while count and max(map(abs, map(int, torch.aminmax(drawn)))) > _HALF:
        again = unpack(prg.draw((packed_size(count),)), shape)
        drawn = torch.where((drawn > _HALF) | (drawn < -_HALF), again, drawn)
    return drawn


def packed_size(count: int) -> int:
    return -(-count // 2)


def pack(residues: Tensor) -> Tensor:
    """Two to a word, for a frame. It may share their memory."""
    flat = residues.reshape(-1)
    if len(flat) % 2 or not len(flat):
        return torch.cat([flat, flat.new_zeros(2)])[: 2 * packed_size(len(flat))].view(torch.int64)
    return flat.view(torch.int64)


def unpack(packed: Tensor, shape: Shape) -> Tensor:
    return packed.view(torch.int32)[: math.prod(shape)].view(shape)


def reduce(values: Tensor) -> Tensor:
    """The residues of signed words."""
    if not native.can_run(values):
        return reduce_twin(values)
    out = np.empty(values.shape, np.int32)
    native.kernels.reduce(words.buffer(values), out)
    return torch.from_numpy(out)


def reduce_twin(values: Tensor) -> Tensor:
    return ((values % MODULUS + _HALF) % MODULUS - _HALF).int().contiguous()


def add_(total: Tensor, term: Tensor, subtracts: bool = False) -> Tensor:
    """In place. The two have as many elements, and `total` is contiguous."""
    if not _can_run(total):
        return add_twin(total, term, subtracts)
    native.kernels.add_residues(total.numpy(), term.contiguous().numpy(), subtracts)
    return total


def add_twin(total: Tensor, term: Tensor, subtracts: bool = False) -> Tensor:
    exact = total.long().add_(term.reshape(total.shape), alpha=-1 if subtracts else 1)
    return total.copy_(reduce_twin(exact))


def lift(opened: Tensor, tops: Tensor, is_first: bool) -> Tensor:
    """From c = x + r and shares of r's top bit, shares of x + r as integers. It overwrites `tops`.

    Here r counts as signed, and x is within +-2^62. See `protocols/checksum.py`.
    """
    if not _can_run(tops):
        return lift_twin(opened, tops, is_first)
    native.kernels.lift(words.buffer(opened), tops.numpy(), is_first)
    return tops


def lift_twin(opened: Tensor, tops: Tensor, is_first: bool) -> Tensor:
    opened, offset = opened.reshape(tops.shape), 1 << RANGE_BITS
    total = tops.long() * (opened + offset < 0) * -_RING
    if is_first:
        total += opened % MODULUS + (opened < -offset) * _RING
    return tops.copy_(reduce_twin(total))


def weigh(values: Tensor, dim: int, weights: Tensor) -> Tensor:
    """The weighted sum along a dimension, which is kept with length 1."""
    if not _can_run(values) or not values.numel():
        return weigh_twin(values, dim, weights)
    if values.ndim > 1 and not values.is_contiguous() and values.mT.is_contiguous():
        last = values.ndim - 1
        return weigh(values.mT, {last: last - 1, last - 1: last}.get(dim, dim), weights).mT
    shape = values.shape
    out = np.empty((*shape[:dim], 1, *shape[dim + 1 :]), np.int32)
    inner = math.prod(shape[dim + 1 :])
    native.kernels.weigh(values.contiguous().numpy(), weights.contiguous().numpy(), out, inner)
    return torch.from_numpy(out)


def weigh_twin(values: Tensor, dim: int, weights: Tensor) -> Tensor:
    along = weights.to(values.device).view(-1, *[1] * (values.ndim - dim - 1))
    return reduce_twin((values.long() * along % MODULUS).sum(dim, keepdim=True))


def dot(left: Tensor, right: Tensor) -> int:
    return int(weigh(left.reshape(-1), 0, right.reshape(-1)))


def _can_run(residues: Tensor) -> bool:
    return native.IS_BUILT and type(residues) is Tensor and residues.is_cpu
