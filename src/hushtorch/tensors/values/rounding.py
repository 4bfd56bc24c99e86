"""Exact rounding to whole numbers. Each result is an integer, with no fractional bits."""

from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.arithmetic import add, rescale, subtract
from hushtorch.tensors.values.value import EXACT, Format, Value


@checks.proven()
def floor(x: Value) -> Value:
    """Truncation gives the floor or one more, and a comparison tells which. 5 rounds."""
    if not x.scale:
        return x
    nearby = rescale(x, EXACT)
    is_over = primitives.compare("less", x, rescale(nearby, x.format))
    return checks.bounded(subtract(nearby, is_over), x.bound + 1)


def shift_down(integers: Value, bits: int) -> Value:
    return floor(integers.read_as(Format(bits, bits)))


@checks.proven()
def nearest(x: Value) -> Value:
    """A half goes to the even neighbour."""
    if not x.scale:
        return x
    down = floor(x)
    fraction = add(x.read_as(EXACT), down, times=-(1 << x.scale))
    is_odd = add(down, shift_down(down, 1), times=-2)
    half = primitives.constant(x.backend, 1 << (x.scale - 1), EXACT)
    goes_up = primitives.compare("less", half, add(fraction, is_odd))
    return checks.bounded(add(down, goes_up), x.bound + 1)
