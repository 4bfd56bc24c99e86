"""Reading and writing at secret indices: a one-hot matrix by equality, and then a product.

Tables are [batch, length, width], and indices [batch, count]. The cost grows with length * count.
"""

import torch
from torch import Tensor

from hushtorch.errors import RangeError
from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.values import logic, primitives
from hushtorch.tensors.values.arithmetic import add, align
from hushtorch.tensors.values.products import multiply, product
from hushtorch.tensors.values.value import EXACT, Value


def require_within(index: Value, length: int, lowest: int = 0) -> None:
    if (seen := index.peek()) is not None and ((seen < lowest) | (seen >= length)).any():
        raise RangeError(f"an index is out of bounds: they run from {lowest} to {length - 1}")


def one_hot(index: Value, length: int) -> Value:
    """[..., length]. All zero for an index that is out of bounds, which real workers cannot see."""
    require_within(index, length)
    places = primitives.store(index.backend, torch.arange(length), EXACT)
    return primitives.compare("equal", index[..., None], places)


def read(table: Value | Tensor, index: Value) -> Value:
    """[batch, count, width]"""
    return _pick(one_hot(index, table.shape[1]), table)


def write(table: Value | Tensor, index: Value, rows: Value, adds: bool) -> Value:
    """Where an index repeats, its rows are added up, or else the last one is kept."""
    table, rows = align(table, rows)
    hits = one_hot(index, table.shape[1])
    if adds:
        return add(table, _pick(hits.movedim(1, 2), rows))
    if index.shape[1] > 1:
        hits = multiply(hits, _is_last(hits))
    untouched = logic.invert(primitives.total(hits, [1]))[..., None]
    return add(multiply(table, untouched), _pick(hits.movedim(1, 2), rows))


def _pick(selection: Value, rows: Value | Tensor) -> Value:
    if isinstance(rows, Tensor):
        return product(Matmul(), selection, rows)
    return primitives.ring_product(Matmul(), selection, rows)  # Exact: no scale is added.


def _is_last(hits: Value) -> Value:
    """[batch, count, 1]: whether no later index is the same."""
    count = hits.shape[1]
    after = torch.ones(count, count, dtype=torch.int64).triu(1).expand(hits.shape[0], -1, -1)
    repeats = multiply(hits, product(Matmul(), after, hits))
    return logic.equal(primitives.total(repeats, [2], keepdim=True), 0)
