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

import torch
from torch import Tensor

from hushtorch.ring import field
from hushtorch.ring.bilinear import Bilinear, Convolution, Matmul
from hushtorch.ring.prg import PRG
from hushtorch.ring.words import PIECE, Shape

_SHARED = -1
"""Names the weights of the dimensions that all three tensors have, such as a batch of matrices."""


def public_generator(stream: int) -> PRG:
    return PRG(torch.tensor([stream, 0]))


def weights(stream: int, count: int) -> Tensor:
    """Not to be written to."""
    if count <= PIECE:
        return _first_weights(stream)[:count]
    return field.draw(public_generator(stream), (count,))


@functools.cache
def _first_weights(stream: int) -> Tensor:
    return field.draw(public_generator(stream), (PIECE,))


def checksum(values: Tensor) -> int:
    return field.dot(values, weights(_SHARED, values.numel()))


def probe_of(form: Bilinear, left: Shape, right: Shape) -> "Probe":
    if isinstance(form, Convolution):
        return _ConvolutionProbe(form, left, right)
    return (_MatmulProbe if isinstance(form, Matmul) else _ElementwiseProbe)(form, left, right)


class Probe:
    def __init__(self, form: Bilinear, left: Shape, right: Shape) -> None:
        self._left, self._right, self._result = left, right, form.shape(left, right)

    @property
    def length(self) -> int:
        """Of each vector."""
        raise NotImplementedError

    def operands(self, left: Tensor, right: Tensor) -> Tensor:
        """[2, length], in new memory."""
        left, right = self._operands(left, right)
        if (count := len(left)) > 1:
            left = field.reduce(left.long() * weights(_SHARED, count).to(left.device)[:, None])
        return torch.stack([left.reshape(-1), right.reshape(-1)])

    def result(self, values: Tensor) -> int:
        sums = self._sum_result(values.reshape(self._result))
        return checksum(sums) if sums.numel() > 1 else int(sums)

    def _operands(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        """Each with a row for each element of `_sum_result`."""
        raise NotImplementedError

    def _sum_result(self, values: Tensor) -> Tensor:
        raise NotImplementedError


def _weigh(values: Tensor, streams: Iterable[tuple[int, int]]) -> Tensor:
    """Sums over each (dimension, stream) that is longer than 1."""
    for dim, stream in streams:
        if (length := values.shape[dim]) > 1:
            values = field.weigh(values, dim, weights(stream, length))
    return values


class _ElementwiseProbe(Probe):
    """Sums each operand over the dimensions along which the other is broadcast."""

    @property
    def length(self) -> int:
        return math.prod(map(min, self._aligned(self._left), self._aligned(self._right)))

    def _operands(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        left, right = (
            self._sum_result(each.reshape(self._aligned(each.shape))) for each in (left, right)
        )
        return left.reshape(-1, 1), right.reshape(-1, 1)

    def _sum_result(self, values: Tensor) -> Tensor:
        lengths = enumerate(zip(self._aligned(self._left), self._aligned(self._right), strict=True))
        return _weigh(values, [(dim, dim) for dim, (left, right) in lengths if left != right])

    def _aligned(self, shape: Shape) -> Shape:
        return (1,) * (len(self._result) - len(shape)) + tuple(shape)


class _MatmulProbe(Probe):
    @property
    def length(self) -> int:
        return math.prod(self._right[:-1])

    def _operands(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
        rows, summed = left.ndim - 2, left.shape[-1]
        left, right = _weigh(left, [(rows, 0)]), _weigh(right, [(rows + 1, 1)])
        return left.reshape(-1, summed), right.reshape(-1, summed)

    def _sum_result(self, values: Tensor) -> Tensor:
        return _weigh(values, [(values.ndim - 2, 0), (values.ndim - 1, 1)])


class _ConvolutionProbe(Probe):
    """It sees each tensor as [groups, first, second, *space], in the order of its own dimensions.

    Those are (outputs, inputs) for the weight, (batch, inputs) for the image, and (batch, outputs).
    """

    def __init__(self, form: Convolution, left: Shape, right: Shape) -> None:
        super().__init__(form, left, right)
        self._form = form

    @property
    def length(self) -> int:
        free = self._result[0] if self._form.computes == "weight" else self._result[1]
        return math.prod(self._left) * self._form.groups // free

    def _operands(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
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

    def _sum_result(self, values: Tensor) -> Tensor:
        grouped = self._grouped(values, self._form.computes == "weight")
        return _weigh(grouped, [(dim, dim) for dim in range(1, grouped.ndim)])

    def _grouped(self, values: Tensor, is_weight: bool) -> Tensor:
        dim = 0 if is_weight else 1
        return torch.unflatten(values, dim, (self._form.groups, -1)).movedim(dim, 0)

    def _image_by_windows(self, image: Tensor, dim: int) -> Tensor:
        """Along one dimension of space, sums over the result's places and keeps the left's."""
        form, axis = self._form, dim - 3
        steps = (form.stride[axis], form.dilation[axis])[:: 1 if form.computes == "output" else -1]
        widths = [0, 0] * (image.ndim - dim - 1) + [form.padding[axis]] * 2
        padded = torch.constant_pad_nd(image, widths) if form.padding[axis] else image
        shape, strides = [*padded.shape], [*padded.stride()]
        shape[dim : dim + 1] = self._result[dim - 1], self._left[dim - 1]
        strides[dim : dim + 1] = [step * strides[dim] for step in steps]
        return _weigh(padded.as_strided(shape, strides), [(dim, dim)]).squeeze(dim)

    def _output_by_kernel(self, output: Tensor, dim: int) -> Tensor:
        """For each place in the kernel, sums with the weights of the image's places under it."""
        form, axis, length = self._form, dim - 3, self._result[dim - 1]
        own = weights(dim, length) if length > 1 else torch.ones(1, dtype=torch.int32)
        padded = torch.constant_pad_nd(own, [form.padding[axis]] * 2)
        shape = self._left[dim - 1], output.shape[dim]
        windows = padded.as_strided(shape, (form.dilation[axis], form.stride[axis]))
        return torch.cat([field.weigh(output, dim, each) for each in windows], dim)
