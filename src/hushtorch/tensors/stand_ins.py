"""Checks the arguments of an op on encoded tensors, and infers its results' shapes and dtypes.

Torch's own CPU kernel runs on dummy tensors, once for each op and kind of call. No secret is read.
Torch's meta kernels check less, and most of them import its compiler, which takes over a second.
So they are used only where the CPU's kernel cannot be.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.runtime.aten.guards import guarded
from hushtorch.runtime.aten.templates import leaves, map_leaves, map_tensors, tensors_in
from hushtorch.runtime.devices import CPU, keeping_generators
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.operands import ResultSpec
from hushtorch.tensors.values.layout import Layout, broadcast_count, contiguous
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.torch_internals import OpOverload, disable_torch_dispatch, schema_of

_CACHE_SIZE = 8192
_MOST_ELEMENTS = 1 << 26
"""Larger calls use meta tensors, as the script may have far less memory than the holders."""
_TAKE_ANY_FLOAT = frozenset(
    {"add", "sub", "rsub", "mul", "div", "addcmul", "addcdiv", "lerp", "pow", "fill"}
)
"""An optimizer gives these new floats at every step, which must not miss the cache."""


class _Outcome(NamedTuple):
    specs: list[ResultSpec | None] | None
    """None if the CPU's kernel did not run on these dtypes."""
    warning: str = ""


_outcomes: dict[tuple[Any, ...], _Outcome] = {}


def check_arguments(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> None:
    """Raises what torch would raise whatever the secrets are."""
    key = _cache_key(op, args, kwargs)
    outcome = _outcomes.get(key) or _remember(key, _infer(op, args, kwargs))
    if outcome.warning:
        warnings.warn(outcome.warning, stacklevel=2)


def result_specs(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> list[ResultSpec | None]:
    """The layout and dtype of each result that torch would return."""
    key = _cache_key(op, args, kwargs)
    outcome = _outcomes.get(key) or _remember(key, _infer(op, args, kwargs))
    if outcome.specs is None:
        results = _call(op, _meta, args, kwargs)
        outcome = _remember(key, outcome._replace(specs=_specs(results)))
    assert outcome.specs is not None
    return outcome.specs


def result_shape(op: OpOverload, *args: Any) -> tuple[int, ...]:
    """The shape of the first result."""
    spec = result_specs(op, args, {})[0]
    assert spec is not None
    return spec.layout.shape


def _cache_key(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    keys_on_floats = _keys_on_floats(op)
    options = (*kwargs, _describe(kwargs.values(), keys_on_floats)) if kwargs else ()
    return op, torch.get_default_dtype(), _describe(args, keys_on_floats), options


@functools.cache
def _keys_on_floats(op: OpOverload) -> bool:
    return op.overloadpacket.__name__.removesuffix("_") not in _TAKE_ANY_FLOAT


def _describe(items: Any, keys_on_floats: bool) -> tuple[Any, ...]:
    described: list[Any] = []
    for item in items:
        kind = type(item)
        if isinstance(item, Tensor):
            described.append((item.shape, item.stride(), item.dtype))
        elif kind is list or kind is tuple:
            described.append(_describe(item, keys_on_floats))
        elif kind is torch.Generator or (kind is float and not keys_on_floats):
            described.append(kind)
        else:
            described.append((kind, item))  # The type keeps 1, 1.0 and True apart.
    return tuple(described)


def _remember(key: tuple[Any, ...], outcome: _Outcome) -> _Outcome:
    if len(_outcomes) >= _CACHE_SIZE:
        _outcomes.pop(next(iter(_outcomes)), None)
    _outcomes[key] = outcome
    return outcome


def _infer(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> _Outcome:
    tensors = list(tensors_in([*args, *kwargs.values()]))
    if _element_count(op, tensors) > _MOST_ELEMENTS:
        with contextlib.suppress(NotImplementedError):  # As where a shape depends on the values.
            return _Outcome(_specs(_call(op, _meta, args, kwargs)))
        return _Outcome(None)
    try:
        return _Outcome(_specs(_run(op, args, kwargs, lambda dtype: dtype)))
    except UnsupportedError:
        raise
    except Exception as error:
        if _needs_secret_values(op, args):
            return _Outcome(None)
        # No secret is rounded to 16 bits, so such weights may meet wider floats.
        sizes = {each.element_size() for each in tensors if each.is_floating_point()}
        if sizes == {2, 4}:
            with contextlib.suppress(Exception):
                return _Outcome(_specs(_run(op, args, kwargs, _at_least_float32)))
        # All dtypes are 64 bits on shares, so a call that only mixes them has a right answer.
        for widen in (_widest, _as_float)[: 1 + tensors[0].is_floating_point()]:
            with contextlib.suppress(Exception):
                _run(op, args, kwargs, widen)
                return _Outcome(
                    None,
                    f"{op.overloadpacket} works with these dtypes in fixed point, but would fail "
                    f"on plain tensors: {error}. Convert the operands, as with float() or long().",
                )
        raise


def _element_count(op: OpOverload, tensors: list[Tensor]) -> int:
    count = sum(each.numel() for each in tensors)
    if torch.Tag.pointwise in op.tags:  # The result may be far larger, by broadcasting.
        count = max(count, broadcast_count([each.shape for each in tensors]))
    return count


def _run(
    op: OpOverload, args: Any, kwargs: dict[str, Any], widen: Callable[[torch.dtype], torch.dtype]
) -> Any:
    """Tries zeros for an index, ones for a divisor, identity matrices, and then public values."""

    def attempt(fill: Callable[[Tensor], Tensor], uses_public_values: bool = False) -> Any:
        def dummy(tensor: Tensor) -> Tensor:
            dtype = widen(tensor.dtype)
            if uses_public_values and (public := public_values(tensor)) is not None:
                return public.to(CPU, dtype, copy=True)
            made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=CPU)
            return fill(made)

        return _call(guarded(op), dummy, args, kwargs)

    with keeping_generators(CPU), warnings.catch_warnings(action="ignore"):
        for fill in Tensor.zero_, lambda made: made.fill_(1), _fill_with_identity:
            with contextlib.suppress(Exception):
                return attempt(fill)
        return attempt(Tensor.zero_, uses_public_values=True)


def _fill_with_identity(dummy: Tensor) -> Tensor:
    torch.atleast_2d(dummy.zero_()).diagonal(0, -2, -1).fill_(1)
    return dummy


def public_values(tensor: Tensor) -> Tensor | None:
    """The values as a plain tensor, if the script has them."""
    if isinstance(tensor, FixedTensor):
        return tensor._decode(tensor.dtype)
    if isinstance(tensor, EncodedTensor):
        content = tensor._read()
        return content if isinstance(content, Tensor) else None
    return None if isinstance(tensor, WrapperTensor) else tensor.detach()


def _needs_secret_values(op: OpOverload, args: Any) -> bool:
    """Whether it takes a secret mask or secret lengths. A dummy for those may not fit."""
    for argument, given in zip(schema_of(op).arguments, args, strict=False):
        for tensor in tensors_in([given]):
            is_mask = argument.name == "indices" and isinstance(given, list)
            is_mask &= tensor.dtype in (torch.bool, torch.uint8)
            if (is_mask or argument.name.endswith("_lengths")) and public_values(tensor) is None:
                return True
    return False


def _call(
    kernel: Callable[..., Any], make: Callable[[Tensor], Tensor], args: Any, kwargs: dict[str, Any]
) -> Any:
    args, kwargs = map_tensors(make, [args, kwargs])
    # The caller's own generator must not advance.
    args, kwargs = map_leaves(
        lambda item: None if isinstance(item, torch.Generator) else item, [args, kwargs]
    )
    with disable_torch_dispatch(), torch.autocast("cpu", enabled=False):
        return kernel(*args, **kwargs)


def _meta(tensor: Tensor) -> Tensor:
    return Layout(tuple(tensor.shape), tensor.stride()).meta(tensor.dtype)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _widest(dtype: torch.dtype) -> torch.dtype:
    if dtype is torch.bool or dtype.is_complex:
        return dtype
    return torch.float64 if dtype.is_floating_point else torch.int64


def _as_float(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if _widest(dtype) is torch.int64 else _widest(dtype)


def _specs(results: Any) -> list[ResultSpec | None]:
    return [_dense(each) if isinstance(each, Tensor) else None for each in leaves(results)]


def _dense(result: Tensor) -> ResultSpec:
    if result.is_complex():
        raise UnsupportedError("fixed point has no complex numbers: keep the two parts apart")
    layout = Layout.of(result)
    return ResultSpec(
        layout if layout.fills(result.numel()) else contiguous(layout.shape), result.dtype
    )
