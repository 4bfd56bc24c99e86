"""Reading and writing at secret indices: a one-hot matrix by equality, and then a product.

Tables are [batch, length, width], and indices [batch, count]. The cost grows with length * count.
"""

import math

import torch
from torch import Tensor

from hushtorch.ring.bilinear import Matmul
from hushtorch.tensors.values import checks, logic, primitives
from hushtorch.tensors.values.arithmetic import add, align, public_magnitude, subtract
from hushtorch.tensors.values.products import multiply, product
from hushtorch.tensors.values.value import EXACT, Value


def out_of_bounds(length: int) -> str:
    return f"an index is out of bounds for a dimension of size {length}. Clamp it first."


def matches(index: Value, candidates: Tensor) -> Value:
    """[..., candidates]: whether the index is each of them."""
    stored = primitives.store(index.backend, candidates, EXACT)
    return primitives.compare("equal", index[..., None], stored)


def one_hot(index: Value, length: int) -> Value:
    """[..., length]. An index that is out of bounds has no hit, which sets the alarm."""
    hits = matches(index, torch.arange(length))
    with checks.proven():
        misses = subtract(math.prod(index.shape), primitives.total(hits, range(hits.ndim)))
    return checks.flag(hits, misses, out_of_bounds(length))


def read(table: Value | Tensor, index: Value) -> Value:
    """[batch, count, width]"""
    hits = one_hot(index, table.shape[1])
    with checks.proven():
        rows = _pick(hits, table)
    return checks.bounded(
        rows, table.bound if isinstance(table, Value) else public_magnitude(table) + 1
    )


def write(table: Value | Tensor, index: Value, rows: Value, adds: bool) -> Value:
    """Where an index repeats, its rows are added up, or else the last one is kept."""
    table, rows = align(table, rows)
    hits = one_hot(index, table.shape[1])
    if adds:
        return add(table, _pick(hits.movedim(1, 2), rows))
    with checks.proven():
        if index.shape[1] > 1:
            hits = multiply(hits, _is_last(hits))
        untouched = logic.invert(primitives.total(hits, [1]))[..., None]
        written = add(multiply(table, untouched), _pick(hits.movedim(1, 2), rows))
    return checks.bounded(written, max(table.bound, rows.bound))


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
