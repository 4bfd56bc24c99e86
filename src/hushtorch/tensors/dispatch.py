"""Sends each ATen call on a fixed-point or shared tensor to its rule.

An op is looked up in the table of rules. Failing that, a view shares its base's storage, an
in-place op is its pure twin and a write, and anything else goes to torch's decompositions.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from hushtorch.errors import HushError, UnsupportedError
from hushtorch.tensors import operands
from hushtorch.tensors.call import current_call
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.operands import map_tensors
from hushtorch.tensors.rules import aliasing
from hushtorch.tensors.rules.table import TENSOR_RULES, VALUE_RULES, Rule, find

_Handler = Callable[..., Any]


def dispatch(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    outer_name = current_call.get().op_name
    name = outer_name or _name(op)
    try:
        tensors = list(operands.encoded_among([*args, *kwargs.values()]))
        token = current_call.set(operands.locate(name, tensors))
        try:
            handler, works_on_constants = _plan(op)
            if works_on_constants and all(map(_is_constant, tensors)):
                return _on_constants(op, args, kwargs)
            return handler(*args, **kwargs)
        finally:
            current_call.reset(token)
    except HushError as error:
        if not outer_name:
            error.args = (f"{name}: {error}",)
        raise


@functools.cache
def _name(op: OpOverload) -> str:
    return str(op.overloadpacket)


@functools.cache
def _plan(op: OpOverload) -> tuple[_Handler, bool]:
    """What carries out the op, and whether plain torch can when no operand is secret."""
    if tensor_rule := find(TENSOR_RULES, op):
        return functools.partial(tensor_rule, op), False
    if op._schema.is_mutable and torch.Tag.inplace_view in op.tags:
        return functools.partial(aliasing.reshape_in_place, op), False
    rule = None if op._schema.is_mutable else find(VALUE_RULES, op)
    if not rule and op._can_decompose():
        return op.decompose, False
    if op.is_view:
        return functools.partial(aliasing.view, op), False
    if op.name().startswith("aten::_foreach_"):
        return functools.partial(aliasing.for_each, op), False

    # Noise from torch's generator would pass for a secret. Dropout's mask need not be one.
    is_noise = torch.Tag.nondeterministic_seeded in op.tags and "bernoulli" not in op.name()
    if rule:
        return functools.partial(_apply, rule, op), True
    if aliasing.has_pure_twin(op) and not is_noise:
        return functools.partial(aliasing.compute_and_write, op), True
    if op in decomposition_table and (not is_noise or "dropout" in op.name()):
        return decomposition_table[op], not is_noise
    return functools.partial(_refuse, op, is_noise), not is_noise


def _apply(rule: Rule, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    specs = operands.result_specs(op, args, kwargs) if rule.infers_results else [None]
    convert = functools.partial(map_tensors, operands.to_operand)
    results = rule.function(*convert(args), **convert(kwargs))
    if not isinstance(results, tuple):
        return operands.to_tensor(results, specs[0])
    return tuple(
        None if value is None else operands.to_tensor(value, spec)
        for value, spec in zip(results, specs, strict=True)
    )


def _is_constant(tensor: EncodedTensor) -> bool:
    return isinstance(tensor._live_storage.content, Tensor)


def _on_constants(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    originals = {}

    def unwrap(tensor: Tensor) -> Any:
        plain = tensor._read() if isinstance(tensor, EncodedTensor) else tensor
        originals[id(plain)] = tensor
        return plain

    def wrap(plain: Tensor) -> Tensor:
        return originals[id(plain)] if id(plain) in originals else operands.public_constant(plain)

    plain_args, plain_kwargs = map_tensors(unwrap, args), map_tensors(unwrap, kwargs)
    results = op(*plain_args, **plain_kwargs)
    wrapped = map_tensors(wrap, results)
    return tuple(wrapped) if isinstance(results, tuple) else wrapped


def _refuse(op: OpOverload, is_noise: bool, *args: Any, **kwargs: Any) -> Any:
    if is_noise:
        raise UnsupportedError(
            "random values from torch's generator would not be secret. Draw them as a plain "
            "tensor, and share that."
        )
    if torch.Tag.dynamic_output_shape in op.tags:
        raise UnsupportedError(
            f"there is no rule for {op}, as the shape of its result would reveal the values. "
            "Keep the shape: use torch.where, or multiply by a mask."
        )
    raise UnsupportedError(
        f"there is no rule for {op} on fixed-point or shared tensors. Write it with ops that "
        "have one, or apply it before sharing or after get()."
    )
