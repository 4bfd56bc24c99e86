"""Reads pickled containers, numbers, strings and arrays of bytes, and runs nothing.

A pickle acts only through the callables that it names. Here each allowed name gives an inert
stand-in that records its arguments, so not even NumPy's own unpickling code is reached.
"""

import io
import pickle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hushtorch.errors import DataError

_ALLOWED = {
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy.core.numeric", "_frombuffer"),
    ("_codecs", "encode"),  # How Python 3 spells bytes for Python 2.
}


class _Call:
    """A call that was not made."""

    def __init__(self, name: str, arguments: tuple[Any, ...]) -> None:
        self.name, self.arguments = name, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, origin: str) -> None:
        super().__init__(io.BytesIO(content), encoding="bytes")
        self._origin = origin

    def find_class(self, module: str, name: str) -> Any:
        if (module.replace("numpy._core", "numpy.core"), name) not in _ALLOWED:
            raise DataError(
                f"{self._origin} asks to run {f'{module}.{name}'!r}, and a data file may hold only "
                "plain arrays. Nothing was run. Replace it with an official copy."
            )
        # A new function each time, as a pickle can set attributes on whatever it is given.
        return lambda *arguments: _Call(name, arguments)


def load_dict(content: bytes, origin: str) -> dict[str, Any]:
    """Its arrays are still stand-ins: see `as_array`."""
    return {
        _bytes(key).decode(): value for key, value in _Unpickler(content, origin).load().items()
    }


def as_array(call: Any) -> NDArray[np.uint8]:
    if not isinstance(call, _Call):
        raise ValueError("its images are not an array")
    if call.name == "_frombuffer":
        content, dtype, shape, order = call.arguments
    else:
        _, shape, dtype, is_fortran, content = call.state
        order = "F" if is_fortran else "C"
    if _bytes(dtype.arguments[0]) != b"u1":
        raise ValueError("its pixels are not bytes")
    return np.frombuffer(_bytes(content), np.uint8).reshape(shape, order=order)


def _bytes(value: Any) -> bytes:
    if isinstance(value, _Call) and value.name == "encode":
        value = value.arguments[0]
    return value.encode("latin-1") if isinstance(value, str) else bytes(memoryview(value))
