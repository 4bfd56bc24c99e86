"""Rounding a matrix product only once its use is known.

Note [Late rounding]
Rounding costs a round and 32 bytes an element, and often something better comes next. Max-pooling
picks among the unrounded values and rounds only the winners. An optimizer rounds a gradient and its
product with the learning rate in one go. Any other use rounds the product then, and so does
`synchronize()`, which leaves no work hidden from a clock.
"""

import contextvars
from typing import Any

from hushtorch.tensors import primitives
from hushtorch.tensors.backends import CLEAR
from hushtorch.tensors.call import watcher
from hushtorch.tensors.value import Format, Value
from hushtorch.workers.traffic import unfinished


def rounded(exact: Value, format: Format) -> Value:
    """`exact` fills its buffer, and has a finer scale than the format."""
    bits, context = exact.scale - format.scale, contextvars.copy_context()

    def compute() -> Any:
        return context.run(primitives.truncate, exact, 2.0**-bits, format).buffer.handle

    result = Value.deferred(exact.backend, compute, exact.shape, format)
    result.buffer.unrounded = exact.buffer, bits
    if exact.backend is not CLEAR or watcher.get():
        unfinished.add(result.buffer)
    return result


def unrounded(value: Value) -> Value:
    """The finest form that there is of a value, without computing anything."""
    if value.buffer.unrounded is None:
        return value
    buffer, bits = value.buffer.unrounded
    return Value(buffer, value.layout, value.format._replace(scale=value.scale + bits), value.dtype)


def take_unrounded(value: Value) -> Value:
    """The same, for a rule that stands in for the rounding."""
    if value.layout.fills(value.buffer.size):
        unfinished.discard(value.buffer)
    return unrounded(value)
