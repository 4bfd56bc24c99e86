"""Sends each ATen call on a fixed-point or shared tensor to its rule.

An op is looked up in the table of rules. Failing that, a view shares its base's storage, an
in-place op is its functional variant and a write, and anything else goes to torch's
decompositions. Torch checks the arguments first, so a rule need not.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from hushtorch.errors import HushError, UnsupportedError
from hushtorch.runtime.aten.templates import leaves, map_tensors, tensors_in
from hushtorch.tensors import moments, operands, samplers, stand_ins, subscripts
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.rules import aliasing, randomness
from hushtorch.tensors.rules.table import TENSOR_RULES, VALUE_RULES, Rule, find
from hushtorch.tensors.values import masks
from hushtorch.tensors.values.backends import CLEAR
from hushtorch.tensors.values.call import current_call, is_in_backward
from hushtorch.tensors.values.value import Value
from hushtorch.torch_internals import OpOverload, can_decompose, decomposition_table, schema_of

_NARROW = torch.bfloat16, torch.float16


class _Route(NamedTuple):
    """How calls of one op are carried out."""

    handler: Callable[..., Any]
    works_on_constants: bool = False
    """Whether plain torch can carry it out when no operand is secret."""
    needs_check: bool = False
    """False if torch checks the arguments on the way, or if the op is refused."""


def dispatch(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    if subscripts.origins and schema_of(op).is_mutable and not current_call.get().op_name:
        return subscripts.write_through(lambda: _dispatch(op, args, kwargs), op, args, kwargs)
    return _dispatch(op, args, kwargs)


def _dispatch(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    outer = current_call.get()
    name = outer.op_name or _name(op)
    try:
        tensors = list(operands.encoded_among([*args, *kwargs.values()]))
        handler, works_on_constants, needs_check = _route(op)
        token = current_call.set(operands.locate(name, tensors, outer.is_checked or needs_check))
        try:
            if not outer.op_name and _takes_plain_data(args):
                samplers.refuse_plain_noise()
            on_constants = works_on_constants and all(map(_is_constant, tensors))
            if on_constants and _would_round_gradient(op, tensors):
                for each in tensors:
                    each._live_storage.share_constant()
            elif on_constants:
                takes_data = _takes_plain_data([*args, *kwargs.values()])
                if not (takes_data and schema_of(op).is_mutable):
                    return _on_constants(op, args, kwargs, shares_results=takes_data)
            if needs_check and not outer.is_checked:
                stand_ins.check_arguments(op, args, kwargs)
            return handler(*args, **kwargs)
        finally:
            current_call.reset(token)
    except HushError as error:
        if not outer.op_name:
            error.args = (f"{name}: {error}",)
        raise


@functools.cache
def _name(op: OpOverload) -> str:
    return str(op.overloadpacket)


@functools.cache
def _route(op: OpOverload) -> _Route:
    # Two kinds of op need no check. Autograd itself makes a backward op's arguments, and the rule
    # of an op that creates a tensor calls torch's own kernel.
    takes_device = any(each.name == "device" for each in schema_of(op).arguments)
    is_trusted = "backward" in op.name() or takes_device
    if tensor_rule := find(TENSOR_RULES, op):
        return _Route(functools.partial(tensor_rule, op), needs_check=not is_trusted)
    if schema_of(op).is_mutable and torch.Tag.inplace_view in op.tags:
        return _Route(functools.partial(aliasing.reshape_in_place, op))
    rule = None if schema_of(op).is_mutable else find(VALUE_RULES, op)
    if not rule and can_decompose(op):
        return _Route(op.decompose)
    if op.is_view:
        return _Route(functools.partial(aliasing.view, op))
    if op.name().startswith(("aten::_foreach_", "aten::_fused_sgd", "aten::_fused_ada")):
        return _Route(functools.partial(aliasing.for_each, op))

    if torch.Tag.nondeterministic_seeded in op.tags and "dropout" not in op.name():
        # Noise from torch's generator would pass for a secret. Dropout's mask need not be one.
        return _Route(randomness.refuse)
    if rule:
        return _Route(functools.partial(_apply, rule, op), True, not is_trusted)
    if aliasing.has_functional_variant(op):
        return _Route(functools.partial(aliasing.compute_and_write, op), True, not is_trusted)
    needs_check = op in decomposition_table and not is_trusted
    return _Route(functools.partial(_decompose, op), True, needs_check)


def _apply(rule: Rule, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    specs = stand_ins.result_specs(op, args, kwargs) if rule.infers_results else [None]
    convert = functools.partial(map_tensors, operands.to_operand)
    given = convert(args)
    results = rule.function(*given, **convert(kwargs))
    if isinstance(results, Value):
        masks.note_if_masked(results, leaves(given))
    if isinstance(results, Value) and current_call.get().on_gradients:
        results = moments.note_if_lost(results, *leaves(given))
    if isinstance(results, tuple):
        pairs = zip(results, specs, strict=True)
        return tuple(
            None if each is None else operands.to_tensor(each, spec) for each, spec in pairs
        )
    (spec,) = specs
    if isinstance(results, Value) and results.scale and spec and not spec.dtype.is_floating_point:
        raise UnsupportedError("this would round to integers: convert the operands to float")
    return operands.to_tensor(results, spec)


def _decompose(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    decomposition = decomposition_table.get(op)
    result = decomposition(*args, **kwargs) if decomposition else NotImplemented
    if result is NotImplemented:
        _refuse(op)
    return result


def _is_constant(tensor: EncodedTensor) -> bool:
    return isinstance(tensor._live_storage.content, Tensor)


def _would_round_gradient(op: OpOverload, constants: list[EncodedTensor]) -> bool:
    """Plain torch would round the 1/N in a mean's gradient to 16 bits."""
    is_narrow = all(each.dtype in _NARROW for each in constants)
    return is_narrow and is_in_backward() and torch.Tag.pointwise in op.tags


def _takes_plain_data(items: Any) -> bool:
    """Whether a plain tensor meets shared constants.

    It may hold data, so the result must not reach the holders in the clear.
    """
    return current_call.get().backend is not CLEAR and any(
        not isinstance(each, EncodedTensor) for each in tensors_in(items)
    )


def _on_constants(op: OpOverload, args: Any, kwargs: dict[str, Any], shares_results: bool) -> Any:
    """Runs the op in plain torch, as all its encoded operands are public constants."""
    originals = {}

    def unwrap(tensor: Tensor) -> Any:
        plain = tensor._read() if isinstance(tensor, EncodedTensor) else tensor
        originals[id(plain)] = tensor
        return plain

    def wrap(plain: Tensor) -> Tensor:
        if id(plain) in originals:
            return originals[id(plain)]
        result = operands.public_constant(plain)
        if shares_results:
            result._live_storage.share_constant()
        return result

    plain_args, plain_kwargs = map_tensors(unwrap, args), map_tensors(unwrap, kwargs)
    results = op(*plain_args, **plain_kwargs)
    wrapped = map_tensors(wrap, results)
    return tuple(wrapped) if isinstance(results, tuple) else wrapped


def _refuse(op: OpOverload) -> NoReturn:
    if torch.Tag.dynamic_output_shape in op.tags:
        raise UnsupportedError(
            "there is no rule for this op, as the shape of its result would reveal the values. "
            "Keep the shape: use torch.where, or multiply by a mask."
        )
    is_a_step = op.namespace == "aten" and _name(op) != current_call.get().op_name.rstrip("_")
    missing = f"{_name(op)}, which it needs," if is_a_step else "this op"
    raise UnsupportedError(
        f"there is no rule for {missing} on fixed-point or shared tensors. Write it with ops that "
        "have one, or apply it before sharing or after get()."
    )
