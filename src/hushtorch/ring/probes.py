"""Freivalds' test of a product, for each bilinear form: the projections of its three tensors.

A probe takes residues of the two operands to two short vectors, and those of the result to one
number. If the result is the product, that number is the vectors' inner product. Each dimension of
the result has its own weights, so a wrong result passes with a chance of 2^-32 for each dimension.

The weights are public and pseudorandom, and always the same. They need only be independent of the
data, as those of any checksum are.
"""

import functools
import math
from collections.abc import Iterable

import numpy as np
import torch

from hushtorch.ring import field
from hushtorch.ring.bilinear import Bilinear, Convolution, Matmul
from hushtorch.ring.field import Residues
from hushtorch.ring.prg import PRG
from hushtorch.ring.words import PIECE, Shape

_SUBSETS = -2
_SHARED = -1
"""Names the weights of the dimensions that all three tensors have, such as a batch of matrices."""


def public_words(count: int, stream: int = _SUBSETS) -> field.Words:
    """Not to be written to."""
    return _first_words(stream)[:count] if count <= PIECE else _draw(stream, count)


def weights(stream: int, count: int) -> Residues:
    return public_words(field.packed_size(count), stream).view(np.int32)[:count]


@functools.cache
def _first_words(stream: int) -> field.Words:
    return _draw(stream, PIECE)


def _draw(stream: int, count: int) -> field.Words:
    return PRG(torch.tensor([stream, 0])).draw((count,)).numpy()


def checksum(values: Residues) -> int:
    return field.dot(values, weights(_SHARED, values.size))


@functools.lru_cache(maxsize=1024)
def probe_of(form: Bilinear, left: Shape, right: Shape) -> "Probe":
    if isinstance(form, Convolution):
        return _ConvolutionProbe(form, left, right)
    return (_MatmulProbe if isinstance(form, Matmul) else _ElementwiseProbe)(form, left, right)


class Probe:
    def __init__(self, form: Bilinear, left: Shape, right: Shape) -> None:
        self._left, self._right, self._result = left, right, form.shape(left, right)

    @functools.cached_property
    def length(self) -> int:
        """Of each vector."""
        raise NotImplementedError

    def operands(self, left: Residues, right: Residues) -> Residues:
        """[2, length], in new memory."""
        left, right = self._operands(left, right)
        if (count := len(left)) > 1:
            left = field.reduce(left.astype(np.int64) * weights(_SHARED, count)[:, None])
        return np.concatenate([left, right], axis=None).reshape(2, -1)

    def result(self, values: Residues) -> int:
        sums = self._sum_result(values.reshape(self._result))
        return checksum(sums) if sums.size > 1 else sums.item()

    def _operands(self, left: Residues, right: Residues) -> tuple[Residues, Residues]:
        """Each with a row for each element of `_sum_result`."""
        raise NotImplementedError

    def _sum_result(self, values: Residues) -> Residues:
        raise NotImplementedError


def _weigh(values: Residues, streams: Iterable[tuple[int, int]]) -> Residues:
    """Sums over each (dimension, stream) that is longer than 1."""
    for dim, stream in streams:
        if (length := values.shape[dim]) > 1:
            values = field.weigh(values, dim, weights(stream, length))
    return values


def summed_matrix(values: Residues, is_left: bool) -> Residues:
    """The weighted sum of a left operand's rows, or of a right one's columns."""
    return _weigh(values, [(values.ndim - 2, 0) if is_left else (values.ndim - 1, 1)])


class _ElementwiseProbe(Probe):
    """Sums each operand over the dimensions along which the other is broadcast."""

    @functools.cached_property
    def length(self) -> int:
        return math.prod(map(min, self._aligned(self._left), self._aligned(self._right)))

    def _operands(self, left: Residues, right: Residues) -> tuple[Residues, Residues]:
        left, right = (
            self._sum_result(each.reshape(self._aligned(each.shape))) for each in (left, right)
        )
        return left.reshape(-1, 1), right.reshape(-1, 1)

    def _sum_result(self, values: Residues) -> Residues:
        lengths = enumerate(zip(self._aligned(self._left), self._aligned(self._right), strict=True))
        return _weigh(values, [(dim, dim) for dim, (left, right) in lengths if left != right])

    def _aligned(self, shape: Shape) -> Shape:
        return (1,) * (len(self._result) - len(shape)) + tuple(shape)


class _MatmulProbe(Probe):
    @functools.cached_property
    def length(self) -> int:
        return math.prod(self._right[:-1])

    def _operands(self, left: Residues, right: Residues) -> tuple[Residues, Residues]:
        left, right = left.reshape(self._left), right.reshape(self._right)
        left, right = summed_matrix(left, True), summed_matrix(right, False)
        return left.reshape(-1, self._left[-1]), right.reshape(-1, self._left[-1])

    def _sum_result(self, values: Residues) -> Residues:
        return _weigh(values, [(values.ndim - 2, 0), (values.ndim - 1, 1)])


class _ConvolutionProbe(Probe):
    """It sees each tensor as [groups, first, second, *space], in the order of its own dimensions.

    Those are (outputs, inputs) for the weight, (batch, inputs) for the image, and (batch, outputs).
    """

    def __init__(self, form: Convolution, left: Shape, right: Shape) -> None:
        super().__init__(form, left, right)
        self._form = form

    @functools.cached_property
    def length(self) -> int:
        free = self._result[0] if self._form.computes == "weight" else self._result[1]
        return math.prod(self._left) * self._form.groups // free

    def _operands(self, left: Residues, right: Residues) -> tuple[Residues, Residues]:
        computes, groups = self._form.computes, self._form.groups
        left, right = self._grouped(left, computes != "weight"), self._grouped(right, False)
        if computes == "output":
            left, right = _weigh(left, [(1, 2)]), _weigh(right, [(1, 1)])
        elif computes == "image":
            left, right = _weigh(left, [(2, 2)]), _weigh(right, [(1, 1)])
        else:
            left, right = _weigh(left, [(2, 1)]), _weigh(right, [(2, 2)])
        along = self._output_by_kernel if computes == "image" else self._image_by_windows
        for dim in range(3, left.ndim):
            right = along(right, dim)
        return left.reshape(groups, -1), right.reshape(groups, -1)

    def _sum_result(self, values: Residues) -> Residues:
        grouped = self._grouped(values, self._form.computes == "weight")
        return _weigh(grouped, [(dim, dim) for dim in range(1, grouped.ndim)])

    def _grouped(self, values: Residues, is_weight: bool) -> Residues:
        dim, shape = 0 if is_weight else 1, values.shape
        grouped = values.reshape(*shape[:dim], self._form.groups, -1, *shape[dim + 1 :])
        return grouped.swapaxes(0, dim)

    def _image_by_windows(self, image: Residues, dim: int) -> Residues:
        """Along one dimension of space, sums over the result's places and keeps the left's."""
        form, axis = self._form, dim - 3
        steps = (form.stride[axis], form.dilation[axis])[:: 1 if form.computes == "output" else -1]
        padded = _padded(image, dim, form.padding[axis])
        shape, strides = [*padded.shape], [*padded.strides]
        shape[dim : dim + 1] = self._result[dim - 1], self._left[dim - 1]
        strides[dim : dim + 1] = [step * strides[dim] for step in steps]
        return _weigh(np.ndarray(shape, np.int32, padded, 0, strides), [(dim, dim)]).squeeze(dim)

    def _output_by_kernel(self, output: Residues, dim: int) -> Residues:
        """For each place in the kernel, sums with the weights of the image's places under it."""
        form, axis, length = self._form, dim - 3, self._result[dim - 1]
        own = _padded(weights(dim, length) if length > 1 else field.of([1]), 0, form.padding[axis])
        starts = range(0, self._left[dim - 1] * form.dilation[axis], form.dilation[axis])
        windows = (own[start :: form.stride[axis]][: output.shape[dim]] for start in starts)
        return np.concatenate([field.weigh(output, dim, each) for each in windows], dim)


def _padded(values: Residues, dim: int, width: int) -> Residues:
    """Contiguous, with zeros at both ends of a dimension."""
    border = np.zeros((*values.shape[:dim], width, *values.shape[dim + 1 :]), np.int32)
    return np.ascontiguousarray(np.concatenate([border, values, border], dim) if width else values)
