"""Lets a parameter also be passed under the name that PySyft gave it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])


def keyword_aliases(**names: str) -> Callable[[_Function], _Function]:
    """Each keyword is an alias, and its value is the parameter's own name."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            renamed = {names.get(name, name): value for name, value in kwargs.items()}
            if len(renamed) < len(kwargs):
                raise TypeError(f"{function.__name__}() got one argument under two names")
            return function(*args, **renamed)

        return cast(_Function, call)

    return decorate
