"""The residuals of probabilities and exponentials, which round to zero from about -14.

See Note [Residuals]. If a logarithm or a quotient has read one, the gradient reads it too.
"""

import math
from collections.abc import Callable

from hushtorch.ring.encoding import RANGE_BITS
from hushtorch.tensors.functions import elementary
from hushtorch.tensors.values import logic, residuals
from hushtorch.tensors.values.arithmetic import add, rescale, subtract
from hushtorch.tensors.values.call import current_call, is_in_backward
from hushtorch.tensors.values.products import multiply
from hushtorch.tensors.values.residuals import Residual
from hushtorch.tensors.values.value import EXACT, Format, Operand, Value

FINE = Format(RANGE_BITS - 4, RANGE_BITS - 4)
"""For probabilities."""
_ERROR = 2e-6


def noted(
    result: Value, compute: Callable[[], tuple[Value, Value]], logit: Value | None = None
) -> Value:
    """`compute` gives the true values in the fine format, and the stored ones that they replace."""

    def difference() -> Value:
        exact, stored = compute()
        return subtract(exact.read_as(EXACT), rescale(stored, FINE).read_as(EXACT))

    size, bits = 2 + math.ldexp(_ERROR, result.scale), FINE.scale - result.scale
    residual = Residual(size, secret_bits=bits, has_floor=True, logit=logit, depth=1)
    return residuals.noted(result, residual, difference)


def fine_exp(x: Value) -> Value:
    """For an x that is at most about zero."""
    return elementary.saturating_exp(x, FINE)[0]


def exp(x: Value) -> Value:
    result = elementary.exp(x)
    if is_in_backward() or current_call.get().on_gradients:
        return result

    def compute() -> tuple[Value, Value]:
        is_small = logic.less(x, 0)
        return multiply(fine_exp(x), is_small), multiply(result, is_small)

    return noted(result, compute)


def times_gradient(grad: Operand, factor: Operand) -> Value | None:
    """The product with all of the factor's digits, if the forward pass has read those."""
    residual = residuals.of(factor)
    if not (residual and residual.is_computed and is_in_backward()):
        return None
    if not (isinstance(grad, Value) and isinstance(factor, Value)):
        return None
    product, rest = multiply(grad, factor), residuals.as_value(factor, residual)
    return add(product, elementary.product_in(product.format, grad, rest))
