"""Keeps `torch.compile` out of our code, so that work on our tensors runs eagerly.

The compiler cannot trace commands to workers. `torch.compiler.disable` would import the compiler,
which takes seconds, and wrap each call. So this sets the two marks that the compiler looks for.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SKIP = eval_frame._FrameAction.SKIP
_SKIP_WITH_CALLEES = eval_frame._FrameExecStrategy(_SKIP, _SKIP)


def eager(function: _Function) -> _Function:
    """Neither the function nor anything that it calls is compiled. It is not wrapped."""
    eval_frame.set_code_exec_strategy(function.__code__, _SKIP_WITH_CALLEES)
    vars(function)["_torchdynamo_disable"] = True  # A compiled caller must not inline it.
    return function


def make_methods_eager(owner: type) -> None:
    """Applies `eager` to the methods and properties that the class itself defines."""
    for member in vars(owner).values():
        is_property = isinstance(member, property)
        parts = [member.fget, member.fset] if is_property else [getattr(member, "__func__", member)]
        for part in parts:
            if isinstance(part, FunctionType):
                eager(part)
