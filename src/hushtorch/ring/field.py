"""Arithmetic modulo the prime 2^32 - 5, in which a wraparound of the ring shows.

A residue is an int32 within half the modulus of zero, so a product of two fits an int64. Residues
are NumPy arrays on every device, as most are short, and a call of torch would cost more than they.
"""

import math
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from hushtorch.ring import native
from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.ring.prg import PRG
from hushtorch.ring.words import Shape

Residues: TypeAlias = NDArray[np.int32]
Words: TypeAlias = NDArray[np.int64]
MODULUS = 2**32 - 5
_HALF = MODULUS // 2
_RING = 2**64 % MODULUS


def centred(number: int) -> int:
    return (number + _HALF) % MODULUS - _HALF


def of(numbers: ArrayLike) -> Residues:
    """For numbers that are centred already."""
    return np.array(numbers, np.int32)


def words_of(values: Tensor) -> Words:
    return values.numpy(force=True)


def draw(prg: PRG, shape: Shape) -> Residues:
    """Uniform residues. An int32 has five values too many, and those are drawn again."""
    size = (packed_size(math.prod(shape)),)
    drawn = unpack(prg.draw(size), shape)
    while not is_centred(drawn):
        drawn = np.where(_is_outside(drawn), unpack(prg.draw(size), shape), drawn)
    return drawn


def is_centred(values: Residues) -> bool:
    return native.kernels.is_centred(values) if native.IS_BUILT else not _is_outside(values).any()


def _is_outside(values: Residues) -> NDArray[np.bool_]:
    return (values > _HALF) | (values < -_HALF)


def packed_size(count: int) -> int:
    return -(-count // 2)


def pack(residues: Residues) -> Tensor:
    """Two to a word, for a frame. It may share their memory."""
    flat = np.append(residues, np.int32(0)) if residues.size % 2 else residues.reshape(-1)
    return torch.from_numpy(flat.view(np.int64))


def unpack(packed: Tensor, shape: Shape) -> Residues:
    return np.ndarray(shape, np.int32, words_of(packed))


def reduce(values: Tensor | Words) -> Residues:
    """The residues of signed words."""
    words = words_of(values) if isinstance(values, Tensor) else values
    if not native.IS_BUILT:
        return reduce_twin(words)
    out = np.empty(words.shape, np.int32)
    native.kernels.reduce(np.ascontiguousarray(words), out)
    return out


def reduce_twin(values: Words) -> Residues:
    return np.array((values % MODULUS + _HALF) % MODULUS - _HALF, np.int32, order="C")


def reduce_with_signs(values: Tensor, signs: Residues) -> Residues:
    """The flat residues. In the same pass, it writes the sign bits to `signs`."""
    words = words_of(values).reshape(-1)
    if not native.IS_BUILT:
        signs[:] = words < 0
        return reduce_twin(words)
    out = np.empty_like(signs)
    native.kernels.reduce_with_signs(words, out, signs)
    return out


def add_(total: Residues, term: Residues, subtracts: bool = False) -> Residues:
    """In place. The two have one shape, and are contiguous."""
    if not native.IS_BUILT:
        return add_twin(total, term, subtracts)
    native.kernels.add_residues(total, term, subtracts)
    return total


def add_twin(total: Residues, term: Residues, subtracts: bool = False) -> Residues:
    total[...] = reduce_twin(total + term.astype(np.int64) * (-1 if subtracts else 1))
    return total


def lift(opened: Tensor, signs: Residues, is_first: bool) -> Residues:
    """From c = x + r and shares of r's sign bit, shares of x + r as integers, in place of those.

    See Note [Checksums].
    """
    if not native.IS_BUILT:
        return lift_twin(opened, signs, is_first)
    native.kernels.lift(words_of(opened), signs, is_first)
    return signs


def lift_twin(opened: Tensor, signs: Residues, is_first: bool) -> Residues:
    c, offset = words_of(opened).reshape(-1), 1 << RANGE_BITS
    total = signs.reshape(-1).astype(np.int64) * (c + offset < 0) * -_RING
    if is_first:
        total += c % MODULUS + (c < -offset) * _RING
    signs[...] = reduce_twin(total).reshape(signs.shape)
    return signs


def weigh(values: Residues, dim: int, weights: Residues) -> Residues:
    """The weighted sum along a dimension, which is kept with length 1."""
    if not native.IS_BUILT or not values.size:
        return weigh_twin(values, dim, weights)
    if not values.flags.c_contiguous and values.flags.f_contiguous:  # A transpose needs no copy.
        return weigh(values.T, values.ndim - 1 - dim, weights).T
    after = values.shape[dim + 1 :]
    out = np.empty((*values.shape[:dim], 1, *after), np.int32)
    values, weights = np.ascontiguousarray(values), np.ascontiguousarray(weights)
    native.kernels.weigh(values, weights, out, math.prod(after))
    return out


def weigh_twin(values: Residues, dim: int, weights: Residues) -> Residues:
    along = weights.reshape(-1, *[1] * (values.ndim - dim - 1))
    products = np.multiply(values, along, dtype=np.int64)
    return reduce_twin(np.sum(products % MODULUS, dim, np.int64, keepdims=True))


def dot(left: Residues, right: Residues) -> int:
    return weigh(left.reshape(-1), 0, right.reshape(-1)).item()
