"""Matrix products and convolutions."""

import functools
import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Convolution, Matmul
from hushtorch.ring.words import Shape
from hushtorch.tensors.functions import inverses
from hushtorch.tensors.rules.table import aten, composite, rule
from hushtorch.tensors.stand_ins import result_shape
from hushtorch.tensors.values import primitives, segments
from hushtorch.tensors.values.arithmetic import add, secret, weighted_sum
from hushtorch.tensors.values.products import product
from hushtorch.tensors.values.tournament import ChannelSpan
from hushtorch.tensors.values.value import Number, Value

Factor = Value | Tensor


@rule(aten.mm.default, aten.bmm.default)
def matmul(left: Factor, right: Factor) -> Value:
    return (
        inverses.with_clamped(Matmul(), left, right)
        or segments.product(left, right, functools.partial(product, Matmul()))
        or product(Matmul(), left, right)
    )


@rule(aten.mv.default)
def matrix_times_vector(matrix: Factor, vector: Factor) -> Value:
    return matmul(matrix, vector[:, None])


@rule(aten.dot.default, aten.vdot.default)
def dot(left: Factor, right: Factor) -> Value:
    return matmul(left[None], right[:, None])


@rule(aten.addmm.default, aten.baddbmm.default)
def addmm(bias: Factor, left: Factor, right: Factor, beta: Number = 1, alpha: Number = 1) -> Value:
    return weighted_sum((alpha, matmul(left, right)), (beta, bias))


@composite(aten.bilinear.default)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = (left[..., :, None] * right[..., None, :]).flatten(-2)
    return torch.nn.functional.linear(pairs, weight.flatten(1), bias)


@rule(aten.convolution.default)
def convolution(
    x: Factor,
    weight: Factor,
    bias: Factor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    options = (stride, padding, dilation, transposed, output_padding, groups)
    metas = (torch.empty(each.shape, device="meta") for each in (x, weight))
    shape = result_shape(aten.convolution.default, *metas, None, *options)
    form = _form("image" if transposed else "output", shape, stride, padding, dilation, groups)
    result = product(form, weight, x)
    if bias is None:
        return result
    biased = add(result, bias[(..., *[None] * (x.ndim - 2))])
    if biased.is_whole_buffer:
        span = 2 * math.ldexp(result.bound, biased.scale) + 2  # The sum may have been rounded.
        biased.buffer.notes[ChannelSpan.NOTE] = ChannelSpan(math.prod(shape[2:]), span)
    return biased


@rule(aten.convolution_backward.default)
def convolution_backward(
    grad: Factor,
    x: Factor,
    weight: Factor,
    bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Value | None, Value | None, Value | None]:
    geometry = (stride, padding, dilation, groups)
    for_x = _form("output" if transposed else "image", x.shape, *geometry)
    for_weight = _form("weight", weight.shape, *geometry)
    output, image = (x, grad) if transposed else (grad, x)
    return (
        product(for_x, weight, grad) if wanted[0] else None,
        product(for_weight, output, image) if wanted[1] else None,
        primitives.total(secret(grad), [0, *range(2, grad.ndim)]) if wanted[2] else None,
    )


def _form(
    computes: Literal["output", "image", "weight"],
    result: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Convolution:
    def per_dim(sizes: Sequence[int]) -> Shape:
        return tuple(sizes) * ((len(result) - 2) // len(sizes))

    return Convolution(
        computes, tuple(result), per_dim(stride), per_dim(padding), per_dim(dilation), groups
    )
