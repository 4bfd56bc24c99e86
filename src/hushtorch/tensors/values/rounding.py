"""Exact rounding to whole numbers. Each result is an integer, with no fractional bits."""

from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.arithmetic import add, rescale, subtract
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.value import EXACT, Format, Value


def floor(x: Value) -> Value:
    """Truncation gives the floor or one more, and a comparison tells which. 5 rounds."""
    if not x.scale:
        return x
    nearby = rescale(x, EXACT)
    return subtract(nearby, primitives.compare("less", x, rescale(nearby, x.format)))


def shift_down(integers: Value, bits: int) -> Value:
    return floor(integers.read_as(Format(bits, bits)))


def nearest(x: Value) -> Value:
    """A half goes to the even neighbour."""
    if not x.scale:
        return x
    half = primitives.constant(x.backend, 1 << (x.scale - 1), x.format)
    raised = primitives.combine(x.backend, [(1, x), (1, half)], 0, x.shape, x.format)
    up = floor(raised)
    is_tie = primitives.compare("equal", raised, rescale(up, x.format))
    return subtract(up, multiply(is_tie, add(up, shift_down(up, 1), times=-2)))
