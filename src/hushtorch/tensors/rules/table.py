"""The table of rules, which `FixedTensor` and `SharedTensor` both use."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hushtorch.errors import HushError
from hushtorch.tensors import early_kernels, operands, stand_ins
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.values.call import current_call
from hushtorch.torch_internals import SPARE_KEYS, OpOverload, exclude_dispatch_keys

aten = torch.ops.aten

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Entry = TypeVar("_Entry")


class Rule(NamedTuple):
    function: Callable[..., Any]
    infers_results: bool


VALUE_RULES: dict[object, Rule] = {}
TENSOR_RULES: dict[object, Callable[..., Any]] = {}


def rule(*ops: object, infers_results: bool = True) -> Callable[[_Function], _Function]:
    """Registers a function of the op's own arguments, for one overload or for all of an op's.

    Each tensor arrives as a `Value`, or as a plain tensor if it is public. The function returns a
    value or a tuple of them, which get the dtype, shape and strides that torch would give. The
    op's in-place and `out=` forms then work too.

    `infers_results=False` is for an op whose shape torch cannot tell without a public operand's
    values. The result then keeps the value's own shape and dtype.
    """

    def register(function: _Function) -> _Function:
        VALUE_RULES.update(dict.fromkeys(ops, Rule(function, infers_results)))
        return function

    return register


def tensor_rule(*ops: object) -> Callable[[_Function], _Function]:
    """Registers a function of the op and its arguments that works on the tensors themselves."""

    def register(function: _Function) -> _Function:
        TENSOR_RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def composite(*ops: OpOverload, checks_arguments: bool = True) -> Callable[[_Function], _Function]:
    """Registers a function of tensors that replaces the op above autograd, gradient and all.

    `checks_arguments=False` is for one that hands them to torch's own code, which checks them.
    """

    def kernel(op: OpOverload, function: _Function, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, EncodedTensor) for each in args):
            if checks_arguments and not current_call.get().is_checked:
                stand_ins.check_arguments(op, args, kwargs)
            return function(*args, **kwargs)
        with exclude_dispatch_keys(SPARE_KEYS):
            return op(*args, **kwargs)

    def register(function: _Function) -> _Function:
        early_kernels.KERNELS.update({op.name(): partial(kernel, op, function) for op in ops})
        return function

    return register


def composite_rule(*ops: OpOverload) -> Callable[[_Function], _Function]:
    """A `composite` that is a rule too, for calls that arrive below autograd.

    So they do from inside another op in inference mode.
    """

    def register(function: _Function) -> _Function:
        tensor_rule(*ops)(lambda op, *args, **kwargs: function(*args, **kwargs))
        return composite(*ops)(function)

    return register


@contextlib.contextmanager
def on_values(op: OpOverload, *tensors: Tensor) -> Iterator[None]:
    """Lets a composite work on values, as a rule does: it makes this op the current call."""
    token = current_call.set(
        operands.locate(str(op.overloadpacket), [*operands.encoded_among(tensors)])
    )
    try:
        yield
    except HushError as error:
        error.args = (f"{op.overloadpacket}: {error}",)
        raise
    finally:
        current_call.reset(token)


def find(table: dict[object, _Entry], op: OpOverload) -> _Entry | None:
    return table.get(op) or table.get(op.overloadpacket)
