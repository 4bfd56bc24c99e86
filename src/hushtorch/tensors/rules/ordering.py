"""Sorting, and what is read off a sorted tensor."""

import torch
from torch import Tensor

from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.operands import to_operand, to_tensor
from hushtorch.tensors.rules.table import aten, composite, on_values, rule, tensor_rule
from hushtorch.tensors.values import checks, lazy, primitives, sorting
from hushtorch.tensors.values.arithmetic import secret
from hushtorch.tensors.values.value import EXACT, Value
from hushtorch.torch_internals import OpOverload

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


@rule(aten.sort.default, aten.sort.stable)
def sort(
    x: Value, dim: int = -1, descending: bool = False, stable: object = None
) -> tuple[Value, Value]:
    return _ranked(x, dim, descending)


@rule(aten.topk.default)
def topk(
    x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    return _ranked(x, dim, largest, stop=k)


@rule(aten.kthvalue.default)
def kthvalue(x: Value, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    return _ranked(x, dim, False, k - 1, k, keepdim)


@tensor_rule(aten.median.default, aten.median.dim, aten.nanmedian.default, aten.nanmedian.dim)
def median(op: OpOverload, x: Tensor, dim: int | None = None, keepdim: bool = False) -> object:
    if dim is None:
        return torch.kthvalue(x.flatten(), (x.numel() + 1) // 2).values
    return tuple(torch.kthvalue(x, (x.shape[dim] + 1) // 2 if x.ndim else 1, dim, keepdim))


@composite(
    aten.quantile.default, aten.quantile.scalar, aten.nanquantile.default, aten.nanquantile.scalar
)
def quantile(
    x: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    interpolation: str = "linear",
) -> Tensor:
    """Fixed point has no NaN, so `nanquantile` is the same."""
    lanes: Tensor = torch.atleast_1d(x.flatten() if dim is None else x)
    ordered = lanes.movedim(dim or 0, 0).sort(0).values
    fractions = _as_fractions(q, x.dtype).reshape(-1)
    # Torch finds a rank in the tensor's dtype, which decides on which side of an element it falls.
    ranks = (fractions.double() if interpolation == "linear" else fractions) * (len(ordered) - 1)

    def at(whole: Tensor) -> Tensor:
        return ordered.index_select(0, whole.long())

    if interpolation in _ROUNDINGS:
        result = at(_ROUNDINGS[interpolation](ranks))
    else:
        below, above = at(floors := ranks.floor()), at(ranks.ceil())
        weights = (ranks - floors).view(-1, *[1] * (ordered.ndim - 1))
        result = below + (above - below) * (weights if interpolation == "linear" else 0.5)
    reduced = range(x.ndim) if dim is None else [dim % max(x.ndim, 1)]
    shape = [1 if d in reduced else n for d, n in enumerate(x.shape) if keepdim or d not in reduced]
    return result.to(x.dtype).reshape([*(q.shape if isinstance(q, Tensor) else ()), *shape])


def _as_fractions(q: Tensor | float, dtype: torch.dtype) -> Tensor:
    """A tensor, checked to be from 0 to 1."""
    if not isinstance(q, EncodedTensor):
        q = torch.as_tensor(q, dtype=dtype)
        torch.zeros(1, dtype=dtype).quantile(q)  # This raises torch's own error.
        return q
    is_outside, problem = (q < 0) | (q > 1), "a quantile is outside the range from 0 to 1"
    with on_values(aten.quantile.default, q):
        bits = secret(to_operand(is_outside))
        is_outside = to_tensor(checks.flag(bits, bits, problem, is_error=True), None)
    return q.masked_fill(is_outside, 0)


def _ranked(
    x: Value,
    dim: int,
    descending: bool,
    start: int = 0,
    stop: int | None = None,
    keepdim: bool = True,
) -> tuple[Value, Value]:
    """A slice of the sorted values, and their indices, which are computed only if they are read."""
    lanes = x.movedim(dim, 0) if x.ndim else x[None]
    stop = stop if x.ndim else 1
    count = lanes.shape[0]
    values, indices = sorting.first(lanes, count if stop is None else stop, descending)

    def arrange(ranked: Value) -> Value:
        return ranked[start:].movedim(0, dim) if keepdim and x.ndim else ranked[start]

    values = arrange(values)
    later = lazy.deferred(
        lambda: primitives.compact(arrange(indices())), x.backend, values.shape, EXACT
    )
    return values, checks.bounded(later, count)
