"""Similarities and distances, which do not expand an operand that is broadcast against a table."""

from typing import Any

import torch
from torch import Tensor

from hushtorch.ring import encoding
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.functions.elementary import plain
from hushtorch.tensors.functions.squares import MeanSquare
from hushtorch.tensors.operands import to_operand
from hushtorch.tensors.rules.statistics import as_tensor_like
from hushtorch.tensors.rules.table import aten, composite, on_values
from hushtorch.tensors.values import dots
from hushtorch.tensors.values.arithmetic import align
from hushtorch.tensors.values.value import Value
from hushtorch.torch_internals import DispatchKey, OpOverload, kernel_for

_GAIN = 64
"""A unit vector is scaled up by so much, for the digits of its products with short rows."""
_FINEST_PRODUCT = 24
"""With more fractional bits, a matrix product of unit vectors may not fit."""
_LENGTHS = range(16, 1 << 18)
"""Shorter rows gain nothing from a matrix product, and the sums of longer ones may not fit."""


# Torch checks the arguments where they are handed to it. Its kernel would expand the dummies.
@composite(aten.cosine_similarity.default, checks_arguments=False)
def cosine_similarity(left: Tensor, right: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    if not (eps >= 0 and (pair := _query_and_table(left, right, dim))):
        return _as_in_torch(aten.cosine_similarity.default, left, right, dim, eps)
    dtype = torch.result_type(left, right)
    query, table = (each.to(dtype).movedim(dim, -1) for each in pair)
    query = query / _length(query, eps)
    if isinstance(table, EncodedTensor) and table.numel() > 2 * query.numel():
        # Dividing the sums costs far less than dividing each of the table's elements.
        return (query * _GAIN * table).sum(-1) / _length(table, eps)[..., 0] / _GAIN
    table = table / _length(table, eps)
    bits = max(each.precision_bits for each in (query, table) if isinstance(each, EncodedTensor))
    if bits > _FINEST_PRODUCT:
        return (query * table).sum(-1)
    return torch.einsum("...k,...k->...", query, table)


@composite(aten.pairwise_distance.default, checks_arguments=False)
def pairwise_distance(
    left: Tensor, right: Tensor, p: float = 2, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    op = aten.pairwise_distance.default
    if p == 2 and (distances := _euclidean(op, left, right, eps)) is not None:
        return distances if keepdim else distances[..., 0]
    return _as_in_torch(op, left, right, p, eps, keepdim)


@composite(aten.cdist.default)
def cdist(left: Tensor, right: Tensor, p: float = 2, compute_mode: object = None) -> Tensor:
    left, right = left[..., :, None, :], right[..., None, :, :]
    if p == 2 and (found := _euclidean(aten.cdist.default, left, right)) is not None:
        return found[..., 0]
    distances: Tensor = torch.linalg.vector_norm(left - right, p, dim=-1)
    return distances


def _euclidean(op: OpOverload, left: Tensor, right: Tensor, eps: float = 0) -> Tensor | None:
    """The norm of `left - right + eps` along the last dimension, which it keeps.

    None where the differences had better be formed. A gradient needs them anyway.
    """
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        return None
    if not (pair := _query_and_table(left, right, -1)) or pair[0].shape[-1] not in _LENGTHS:
        return None
    eps = eps if left.numel() <= right.numel() else -eps
    query, table = (each if isinstance(each, EncodedTensor) else each.double() for each in pair)
    # From one of the points, the others are no further away than twice the largest distance.
    source = query if isinstance(table, EncodedTensor) else table
    origin = source[(0,) * (source.ndim - 1)]
    if not isinstance(origin, EncodedTensor):  # Whole numbers move no point off the grid.
        origin = origin.round()
    query, table = query - origin + eps, table - origin
    with on_values(op, query, table):
        secret, other = sorted(map(to_operand, (query, table)), key=lambda x: isinstance(x, Tensor))
        if not isinstance(secret, Value):
            return None
        if isinstance(other, Value):
            secret, other = align(plain(secret), plain(other))
        else:
            secret = plain(secret)
            if not other.double().norm(dim=-1).max() < 2.0 ** (50 - secret.scale):
                return None
            other = encoding.encode(other, secret.scale)
        root = MeanSquare.of_differences(secret, other).root()
        return as_tensor_like(root, torch.empty(0, dtype=torch.result_type(left, right)))


def _length(x: Tensor, eps: float) -> Tensor:
    """Along the last dimension. As in torch, the gradient passes through the clamp."""
    length: Tensor = torch.linalg.vector_norm(x, 2, -1, keepdim=True).clone()
    with torch.no_grad():
        length.clamp_min_(eps)
    return length


def _query_and_table(left: Tensor, right: Tensor, dim: int) -> list[Tensor] | None:
    """With one rank and the smaller first, if that is repeated a lot, and not along `dim`."""
    rank = max(left.ndim, right.ndim)
    if not (-rank <= dim < rank and left.is_floating_point() and right.is_floating_point()):
        return None
    if not dots.is_broadcast(left.shape, right.shape):
        return None
    pair = [x if x.ndim == rank else x[(None,) * (rank - x.ndim)] for x in (left, right)]
    return sorted(pair, key=Tensor.numel) if pair[0].shape[dim] == pair[1].shape[dim] else None


def _as_in_torch(op: OpOverload, *args: Any) -> Tensor:
    result: Tensor = kernel_for(op, DispatchKey.CompositeImplicitAutograd)(*args)
    return result
