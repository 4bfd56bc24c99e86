"""Constants that keep a divisor from zero, as in `x / (norm + 1e-8)`, but that round to zero.

Dividing by zero gives zero on shares. With such a constant that is torch's answer too, wherever the
dividend is zero. So the value gets a note, which lets the check of the divisor pass.
"""

import inspect
import math

from hushtorch.tensors.values.arithmetic import add, as_number
from hushtorch.tensors.values.value import Buffer, Operand, Value, shape_of

_NOTE = "lost epsilon"


def note_if_lost(result: Value, constant: Operand) -> Value:
    """`result` is a sum with the constant, or a maximum with it."""
    constant = as_number(constant) if shape_of(constant) == () else constant
    if not isinstance(constant, float) or not 0 < math.ldexp(constant, result.scale) <= 0.5:
        return result
    if _is_clipping_gradients():
        return add(result, math.ldexp(1, -result.scale))
    return noted(result)


def noted(value: Value) -> Value:
    """In a buffer of its own, as adding zero gives back the operand's."""
    buffer = Buffer(value.backend, value.buffer.size, lambda: value.buffer.handle)
    buffer.notes[_NOTE] = True
    return Value(buffer, value.layout, value.format, value.dtype)


def was_lost(operand: Operand) -> bool:
    return isinstance(operand, Value) and _NOTE in operand.buffer.notes


def _is_clipping_gradients() -> bool:
    """There the dividend is the limit, and a quotient of zero would wipe out small gradients."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("hushtorch."):
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__") == "torch.nn.utils.clip_grad"
