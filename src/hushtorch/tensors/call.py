"""The ATen call that is being carried out, for the code under its rule to refer to."""

from contextvars import ContextVar
from typing import Any, NamedTuple

from hushtorch.tensors.backends import CLEAR, Backend


class Call(NamedTuple):
    op_name: str
    backend: Backend[Any]
    """Where its operands are, and so where a public operand goes when it must join them."""
    precision: int
    """The finest among its operands."""


_NO_CALL = Call("", CLEAR, 0)
current_call: ContextVar[Call] = ContextVar("current_call", default=_NO_CALL)
