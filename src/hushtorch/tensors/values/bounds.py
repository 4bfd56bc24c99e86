"""Which form of an op is safe, from the public bounds of its operands.

Note [Bounds]
Every buffer has a bound on its values as integers, before any wraparound. It follows from the
program and never from a secret, so an input's is the ring's limit. An op whose bound shows that it
fits runs as it is. Any other runs in a form that sets the alarm if it does not fit.

A sum may go unchecked up to three times the limit, as up to there a value that is out of range
cannot wrap around into it. Only an op that needs its operand in range then has that checked. So
`x + y` and revealing it cost nothing.
"""

import math
from collections.abc import Sequence

from torch import Tensor

from hushtorch import protocols
from hushtorch.protocols.checksum import LARGEST_LIFTED
from hushtorch.protocols.linear import LinearMap
from hushtorch.ring.words import Shape
from hushtorch.runtime.coordinator import kept_operands
from hushtorch.runtime.op import Op
from hushtorch.tensors.values.call import is_proven, skips_checks
from hushtorch.tensors.values.value import RING_LIMIT, Value

IN_RANGE = RING_LIMIT * (1 + 2**-8)
"""The slack lets a bias or a thousand updates be added to an input before it needs a check.

Only an input that is as near to the limit can then overflow unchecked, and encoding warns of one.
"""


def bound_of(op: Op[Value], public: Sequence[Tensor] = ()) -> float:
    """A bound on the op's results, as ring values."""
    primitive, bounds = op.primitive, [value.ring_bound for value in op.inputs]
    if isinstance(primitive, protocols.Truncate):
        return bounds[0] * abs(primitive.factor) + 1.5
    bounds += map(kept_operands.magnitude, public)
    return primitive.bound(bounds, [*op.shapes, *(each.shape for each in public)])


def needs_operands_in_range(op: Op[Value], public: Sequence[Tensor]) -> bool:
    primitive = op.primitive
    if is_proven.get():
        return True
    if isinstance(primitive, protocols.Compare):  # It takes only their difference.
        return sum(value.ring_bound for value in op.inputs) > 2 * RING_LIMIT
    is_exact = isinstance(primitive, LinearMap | protocols.Refresh | protocols.Flag) or (
        isinstance(primitive, protocols.Multiply) and primitive.factor is None
    )
    return not is_exact or bound_of(op, public) > LARGEST_LIFTED


def safe_form(op: Op[Value], public: Sequence[Tensor], shape: Shape) -> Op[Value]:
    """The op itself, or its checked form."""
    primitive = op.primitive
    if skips_checks() or primitive.is_checked or not math.prod(shape):
        return op
    if isinstance(primitive, protocols.Multiply):
        exact = bound_of(Op(op.name, protocols.Multiply(primitive.form), op.inputs))
        if exact > (LARGEST_LIFTED if primitive.factor is None else RING_LIMIT):
            primitive = protocols.CheckedMultiply(primitive.form, primitive.factor)
    elif isinstance(primitive, LinearMap) and bound_of(op, public) > LARGEST_LIFTED:
        primitive = protocols.CheckedMap(primitive, shape)  # type: ignore[arg-type]
    return op if primitive is op.primitive else Op(op.name, primitive, op.inputs)
