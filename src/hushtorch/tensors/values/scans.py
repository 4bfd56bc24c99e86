"""Running sums, products and the like."""

from collections.abc import Callable

from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.arithmetic import align
from hushtorch.tensors.values.value import Value


def scan(combine: Callable[[Value, Value], Value], x: Value, dim: int) -> Value:
    """Each pass brings in the results from twice as far back."""
    if not x.ndim:
        return x
    results, reach = x.movedim(dim, 0), 1
    while reach < results.shape[0]:
        later = combine(results[reach:], results[:-reach])
        results, reach = primitives.concatenate(align(results[:reach], later), 0), 2 * reach
    return results.movedim(0, dim)
