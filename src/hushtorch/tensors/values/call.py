"""The ATen call that is being carried out, for the code under its rule to refer to."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from hushtorch.tensors.values.backends import CLEAR, Backend
from hushtorch.torch_internals import current_graph_task_id


class OptimizerStep:
    """One step of one optimizer. Its gradients, its state and what comes of them refer to it.

    See Note [Optimizer steps].
    """

    is_open = True


class AtenCall(NamedTuple):
    op_name: str
    backend: Backend[Any]
    """Where its operands are, and so where a public operand goes when it must join them."""
    precision: int
    """The finest among its operands."""
    step: OptimizerStep | None = None
    """The open step that its operands belong to, if any."""
    is_checked: bool = False
    """Whether torch has accepted its arguments, so that the calls under it need no check."""
    needs_grad: bool = False
    """Whether autograd is recording it."""
    on_gradients: bool = False
    """Whether it works on finished gradients, as an optimizer or clipping does."""
    has_gradient: bool = False
    """Whether any operand is a gradient, finished or not."""


def is_in_backward() -> bool:
    return current_graph_task_id() != -1


_NO_CALL = AtenCall("", CLEAR, 0)
current_call: ContextVar[AtenCall] = ContextVar("current_call", default=_NO_CALL)
is_proven: ContextVar[bool] = ContextVar("is_proven", default=False)
"""Set inside `checks.proven`."""
is_unchecked: ContextVar[bool] = ContextVar("is_unchecked", default=False)
"""Set inside `checks.unchecked`."""


def skips_checks() -> bool:
    return is_proven.get() or is_unchecked.get()
