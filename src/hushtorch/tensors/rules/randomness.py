"""Random ops. Their draws are secret, but for dropout's mask."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import RangeError, UnsupportedError
from hushtorch.ring.words import broadcast_shape
from hushtorch.runtime.aten.templates import map_tensors
from hushtorch.tensors import early_kernels, operands
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.functions import categorical, elementary, noise
from hushtorch.tensors.operands import ResultSpec, to_operand, to_tensor
from hushtorch.tensors.rules import creation
from hushtorch.tensors.rules.table import aten, on_values, tensor_rule
from hushtorch.tensors.stand_ins import public_values
from hushtorch.tensors.values import arithmetic, checks, logic, primitives, rounding
from hushtorch.tensors.values.backends import CLEAR, SharedBackend
from hushtorch.tensors.values.call import current_call
from hushtorch.tensors.values.launching import observer
from hushtorch.tensors.values.layout import contiguous
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.tensors.values.value import EXACT, Format, Operand, Value, visible
from hushtorch.torch_internals import (
    DispatchKey,
    OpOverload,
    is_broadcasting_parameters,
    is_validating_simplex,
    kernel_for,
)

_SLACK = 2**-16
"""A sigmoid or a softmax may be outside [0, 1] by its own error."""
_is_in_dropout: ContextVar[bool] = ContextVar("is_in_dropout", default=False)
_hides_dropout: ContextVar[bool] = ContextVar("hides_dropout", default=False)
_Draw = Callable[..., Value]


def refuse(*args: Any, **kwargs: Any) -> Any:
    raise UnsupportedError(
        "there is no secret draw of this kind, and values from torch's generator would not be "
        "secret. Build it from rand_like or randn_like, or draw a plain tensor and share that."
    )


def fills(op: object) -> Callable[[_Draw], _Draw]:
    """Registers an in-place draw: a function of a value to draw like, and the op's arguments."""

    def register(draw: _Draw) -> _Draw:
        tensor_rule(op)(functools.partial(_fill, draw))
        return draw

    return register


def _fill(draw: _Draw, op: OpOverload, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if op.overloadpacket is aten.bernoulli_ and (_is_at_owner() or _is_in_dropout.get()):
        plain = [*map_tensors(to_operand, [target, *args])]
        if not any(isinstance(each, Value) for each in plain):
            op(*plain, **kwargs)
            return target
    _require_secret_draw(generator := kwargs.pop("generator", None))
    value = draw(_like(target), *map_tensors(to_operand, args), **kwargs)
    if observer.get():  # A dry run pays for the draw, but must have the noise of its exact run.
        wide = functools.partial(map_tensors, _in_float64)
        same = op(torch.empty_like(wide(target)), *wide(args), generator=generator, **kwargs)
        value = checks.bounded(arithmetic.encode(same, value.format, CLEAR), value.bound)
    return target.copy_(to_tensor(value, ResultSpec(contiguous(value.shape), target.dtype)))


def _is_at_owner() -> bool:
    backend = current_call.get().backend
    return backend is not CLEAR and not isinstance(backend, SharedBackend)


def _require_secret_draw(generator: object) -> None:
    if _is_at_owner():
        raise UnsupportedError(
            "one worker cannot make a secret draw: share this tensor first, or draw on a pointer "
            "that is not in fixed point"
        )
    if generator is not None:
        warnings.warn("a secret draw ignores its generator: no seed affects it", stacklevel=3)


def _in_float64(tensor: Tensor) -> Tensor:
    plain = public_values(tensor)
    assert plain is not None
    return plain.double() if plain.is_floating_point() else plain


def _like(target: Tensor) -> Value:
    """The target's shape and dtype, on the shares whose owners the draw gets. It is never read."""
    source = target._live_storage.secret_origin() if isinstance(target, EncodedTensor) else None
    if source is None or not isinstance(source.content, Value):
        buffer = primitives.constant(current_call.get().backend, 0, EXACT).buffer
    else:
        buffer = source.content.buffer
    bits = arithmetic.default_precision() if target.is_floating_point() else 0
    return Value(buffer, contiguous(tuple(target.shape)), Format(bits, bits), target.dtype)


@fills(aten.uniform_.default)
def uniform(like: Value, low: float = 0, high: float = 1) -> Value:
    """Each fixed-point number from `low` up to but without `high` is as likely as any other."""
    first, end = (math.ceil(math.ldexp(each, like.scale)) for each in (low, high))
    return noise.integers(like, like.shape, first, max(end, first + 1)).read_as(like.format)


@fills(aten.random_)
def random(like: Value, *ends: int | None) -> Value:
    low, high = (0, *ends)[-2:] if ends else (0, None)
    if high is None and like.dtype.is_floating_point:
        high = round(2 / torch.finfo(like.dtype).eps) + 1
    elif high is None:
        high = 2 if like.dtype is torch.bool else torch.iinfo(like.dtype).max + 1
    return noise.integers(like, like.shape, low or 0, high)


@fills(aten.normal_.default)
def normal(like: Value, mean: float = 0, std: float = 1) -> Value:
    return arithmetic.add(noise.normal(like, like.shape, std, like.format), mean)


@fills(aten.log_normal_.default)
def log_normal(like: Value, mean: float = 1, std: float = 2) -> Value:
    return elementary.exp(normal(like, mean, std))


@fills(aten.exponential_.default)
def exponential(like: Value, lambd: float = 1) -> Value:
    """It is never zero, as callers take its logarithm."""
    standard = noise.exponential(like, like.shape, like.format)
    scaled = arithmetic.rescale(standard, like.format, 1 / lambd)
    return logic.maximum(scaled, 2.0**-like.scale)


@fills(aten.geometric_.default)
def geometric(like: Value, p: float) -> Value:
    standard = noise.exponential(like, like.shape, format := arithmetic.real_format(like))
    failures = rounding.floor(arithmetic.rescale(standard, format, -1 / math.log1p(-p)))
    return arithmetic.add(logic.maximum(failures, 0), 1)


@fills(aten.bernoulli_)
def bernoulli(like: Value, p: Operand = 0.5) -> Value:
    if not isinstance(p, Value | Tensor):
        return noise.bernoulli(like, like.shape, p)
    problem = "a probability is outside [0, 1]"
    if isinstance(p, Tensor):
        if not ((p >= 0) & (p <= 1)).all():
            raise RangeError(problem)
        whole = noise.integers(like, like.shape, 0, 2**52)
        return logic.less(whole, (p.double() * 2**52).long())
    drawn = noise.integers(like, like.shape, 0, 1 << p.scale).read_as(p.format)
    with shared_rounds():
        bits, below, above = logic.less(drawn, p), logic.less(p, -_SLACK), logic.less(1 + _SLACK, p)
    return checks.flag(bits, arithmetic.add(below, above), problem)


_IN_PLACE = {
    aten.rand_like: aten.uniform_,
    aten.randn_like: aten.normal_,
    aten.randint_like: aten.random_,
}


@tensor_rule(*_IN_PLACE)
def draw_like(
    op: OpOverload, like: Tensor, *args: Any, generator: Any = None, **options: Any
) -> Tensor:
    if (blank := options.pop("out", None)) is None:
        blank = creation.constant(aten.empty_like.default, like, **options)
    if not (args or blank.is_floating_point()):
        raise UnsupportedError("this draws fractions: pass a dtype such as torch.float32")
    ends = [int(each) for each in args]
    drawn: Tensor = _IN_PLACE[op.overloadpacket](blank, *ends, generator=generator)
    return drawn


@tensor_rule(aten.bernoulli)
def new_bernoulli(op: OpOverload, x: Tensor, *p: Any, out: Any = None, **options: Any) -> Tensor:
    blank = _blank(x.shape, x.dtype, x, *p) if out is None else out
    drawn: Tensor = blank.bernoulli_(*(p or [x]), **options)
    return drawn


@tensor_rule(aten.normal)
def new_normal(
    op: OpOverload, mean: Any, std: Any = 1, *size: Any, out: Any = None, **options: Any
) -> Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)] or [out]
    shape = broadcast_shape(*(tuple(each.shape) for each in tensors))
    blank = _blank(shape, tensors[0].dtype, mean, std, out)
    if isinstance(std, Tensor):
        spread = _with_deviation(blank.normal_(**options), std)
    else:
        spread = blank.normal_(0, std, **options)
    drawn: Tensor = (spread + mean).to(blank.dtype)
    return drawn if out is None else out.copy_(drawn)


@tensor_rule(aten.multinomial)
def multinomial(
    op: OpOverload,
    x: Tensor,
    count: int,
    replacement: bool = False,
    generator: Any = None,
    out: Any = None,
) -> Tensor:
    if not isinstance(x, EncodedTensor):
        raise UnsupportedError("a secret draw needs shared weights: share them first")
    _require_secret_draw(generator)
    weights, shape = arithmetic.secret(to_operand(x)), (*x.shape[:-1], count)
    rows = weights if x.ndim == 2 else weights[None]
    value = categorical.draw(_like(x), rows, count, replacement)
    if observer.get():  # As in `_fill`.
        same = torch.multinomial(_in_float64(x), count, replacement, generator=generator)
        value = checks.bounded(arithmetic.encode(same, EXACT, CLEAR), value.bound)
    drawn = to_tensor(value, ResultSpec(contiguous(shape), torch.int64))
    if out is not None and out.shape != shape:
        raise UnsupportedError(f"out= cannot be resized: give it the shape {list(shape)}")
    return drawn if out is None else out.copy_(drawn)


def _with_deviation(standard: Tensor, std: Tensor) -> Tensor:
    scaled, deviation, problem = standard * std, to_operand(std), "a deviation is below zero"
    if (seen := visible(deviation)) is not None and (seen < 0).any():
        raise RangeError(problem)
    if isinstance(deviation, Tensor):
        return scaled
    flagged = checks.flag(arithmetic.secret(to_operand(scaled)), logic.less(deviation, 0), problem)
    return to_tensor(flagged, ResultSpec(contiguous(flagged.shape), scaled.dtype))


def _blank(shape: Any, dtype: torch.dtype, *arguments: Any) -> Tensor:
    """A tensor to draw into, which comes from a secret among the arguments if there is one."""
    encoded = [*operands.encoded_among(arguments)]
    like = max(encoded, key=lambda each: (each._is_secret, isinstance(each._read(), Value)))
    return creation.constant_from(like, torch.zeros(shape, dtype=dtype))


@tensor_rule(aten._is_all_true.default)
def is_valid(op: OpOverload, passed: EncodedTensor) -> Tensor:
    """How a distribution checks its parameters. Real workers cannot tell without a reveal."""
    seen = visible(passed._read())
    # Rounded chances miss a sum of 1 by more than torch allows. A draw checks their signs itself.
    return torch.tensor(seen is None or bool(seen.all()) or is_validating_simplex())


def _broadcast(tensors: list[Tensor]) -> Any:
    """See Note [Samplers]."""
    first = tensors[0]
    like = next((each for each in tensors if isinstance(each, EncodedTensor)), None)
    is_plain = type(first) is Tensor and not first.requires_grad
    if like is not None and is_plain and is_broadcasting_parameters():
        with on_values(aten.broadcast_tensors.default, like):
            tensors = [creation.constant_from(like, first.clone()), *tensors[1:]]
    return _as_in_torch(aten.broadcast_tensors.default, tensors)


def _dropout(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Torch makes the mask with `bernoulli_`. It need be no secret, and a public one is free."""
    token = _is_in_dropout.set(not _hides_dropout.get())
    try:
        return _as_in_torch(op, *args, **kwargs)
    finally:
        _is_in_dropout.reset(token)


@contextlib.contextmanager
def secret_dropout() -> Iterator[None]:
    """In this block, dropout's masks are secret draws too."""
    token = _hides_dropout.set(True)
    try:
        yield
    finally:
        _hides_dropout.reset(token)


def _as_in_torch(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return kernel_for(op, DispatchKey.CompositeImplicitAutograd)(*args, **kwargs)


early_kernels.KERNELS["aten::broadcast_tensors"] = _broadcast
for _name in "dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout":
    for _op in getattr(aten, _name).default, getattr(aten, f"{_name}_").default:
        tensor_rule(_op)(_dropout)
        early_kernels.KERNELS[_op.name()] = functools.partial(_dropout, _op)
