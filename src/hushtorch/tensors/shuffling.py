"""Putting the rows of shared tensors in an order that nobody knows."""

import math

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.operands import to_operand, to_tensor
from hushtorch.tensors.rules.table import aten, on_values
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import secret, share_plain
from hushtorch.tensors.values.value import EXACT


def shuffle(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Puts the rows of all these tensors in one new random order, which no party knows.

    `torch.manual_seed` does not repeat it. The cost is linear in their size, but a tensor that
    needs a gradient is read at a secret index, which costs more.

    Args:
        *tensors: Shared or fixed-point tensors with the same number of rows.

    Returns:
        A tuple of the shuffled tensors.

    Raises:
        UsageError: One is not shared or in fixed point, or their numbers of rows differ.

    Examples:
        >>> x = sy.share(torch.arange(5), alice, bob)
        >>> x, doubled = sy.shuffle(x, 2 * x)
        >>> (doubled - 2 * x).get()
        tensor([0, 0, 0, 0, 0])
    """
    if not tensors or not all(isinstance(each, EncodedTensor) for each in tensors):
        raise UsageError("shuffle takes one or more shared tensors: share them first")
    if not all(each.ndim and len(each) == len(tensors[0]) for each in tensors):
        shapes = ", ".join(str([*each.shape]) for each in tensors)
        raise UsageError(f"shuffle needs the same number of rows in each tensor, not {shapes}")
    if not (torch.is_grad_enabled() and any(each.requires_grad for each in tensors)):
        return _shuffled(*tensors)
    (order,) = _shuffled(
        tensors[0].new_zeros((), dtype=torch.int64) + torch.arange(len(tensors[0]))
    )
    return tuple(each.index_select(0, order) for each in tensors)


def _shuffled(*tensors: Tensor) -> tuple[Tensor, ...]:
    with on_values(aten.randperm.default, *tensors):
        values = [secret(share_plain(to_operand(each))) for each in tensors]
        widths = [math.prod(each.shape[1:]) for each in values]
        columns = [
            primitives.reshape(each, (each.shape[0], width)).read_as(EXACT)
            for each, width in zip(values, widths, strict=True)
        ]
        rows, results = primitives.shuffle(primitives.concatenate(columns, 1)), []
        for tensor, value, width in zip(tensors, values, widths, strict=True):
            own, rows = primitives.compact(rows[:, :width]), rows[:, width:]
            own = checks.bounded(own.read_as(value.format, tensor.dtype), value.bound)
            results.append(to_tensor(primitives.reshape(own, value.shape), None))
        return tuple(results)
