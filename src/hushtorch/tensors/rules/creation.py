"""New tensors, copies and casts, and the ops that would hand a value to Python."""

import weakref
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError
from hushtorch.tensors import operands, samplers, stand_ins
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.rules.table import aten, rule, tensor_rule
from hushtorch.tensors.shared import refuse_to_reveal
from hushtorch.tensors.values import checks, logic, mask_comparisons, masks
from hushtorch.tensors.values.value import Operand, Value
from hushtorch.torch_internals import OpOverload, value_check_in_progress

_UNINITIALISED = (aten.empty_like, aten.new_empty, aten.new_empty_strided)


@tensor_rule(aten.zeros_like, aten.ones_like, aten.full_like, *_UNINITIALISED)
@tensor_rule(aten.new_zeros, aten.new_ones, aten.new_full)
def constant(op: OpOverload, like: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    device = torch.device(kwargs.pop("device", None) or "cpu")
    _require_real_on_cpu(kwargs.get("dtype"), None if device.type == "meta" else device)
    # Never written, so it takes no memory. On a meta tensor, these ops import torch's compiler.
    shape, strides = (like.shape, like.stride()) if "_like" in op.name() else ((), ())
    template = torch.empty_strided(shape, strides, dtype=like.dtype, device=device)
    plain: Tensor = op(template, *args, device=device, **kwargs)
    if plain.is_meta:
        return plain
    return constant_from(like, plain.zero_() if op.overloadpacket in _UNINITIALISED else plain)


def constant_from(like: Tensor, plain: Tensor) -> Tensor:
    """A public constant that remembers what it was made like, for a draw into it."""
    made = operands.public_constant(plain)
    if isinstance(like, EncodedTensor) and (origin := like._live_storage.secret_origin()):
        made._live_storage.origin = weakref.ref(origin)
    return made


@rule(aten.clone.default)
def clone(x: Value, memory_format: object = None) -> Value:
    if value_check_in_progress() == "negative variance":  # `item` has said that there is none.
        return checks.flag(x, logic.less(x, 0), "a variance is below zero")
    return x


@rule(aten.nan_to_num.default)
def nan_to_num(
    x: Value, nan: object = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    """With no number given, the stand-in for infinity serves as the largest float."""
    given = [(sign, each) for sign, each in ((1, posinf), (-1, neginf)) if each is not None]
    if given and (signs := mask_comparisons.infinities(x)):
        for sign, number in given:
            x = masks.where(logic.equal(signs, sign), number, x)
    return x


@tensor_rule(aten._to_copy.default)
def to_copy(
    op: OpOverload,
    tensor: EncodedTensor,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
    memory_format: torch.memory_format | None = None,
    **ignored: Any,
) -> Tensor:
    _require_real_on_cpu(dtype, device)
    options = {"dtype": dtype, "memory_format": memory_format}
    content = tensor._read()
    if isinstance(content, Tensor):
        return operands.public_constant(op(content, **options))
    return operands.to_tensor(content, *stand_ins.result_specs(op, [tensor], options))


@rule(aten.isnan.default)
def never(x: Value) -> Tensor:
    return torch.zeros(x.shape, dtype=torch.bool)


@rule(aten.isinf.default)
def is_infinite(x: Value) -> Operand:
    """Its result is cast to a boolean."""
    return mask_comparisons.infinities(x) or never(x)


@tensor_rule(aten._local_scalar_dense.default)
def item(op: OpOverload, tensor: EncodedTensor) -> Any:
    if isinstance(tensor, FixedTensor):
        return tensor._decode(tensor.dtype).item()
    if not isinstance(content := tensor._read(), Tensor):
        # A few library functions branch on values where they need not, and are told False.
        if check := value_check_in_progress():
            seen = content.peek() if check == "negative variance" else None
            return seen is not None and bool(seen)
        samplers.refuse_branch()
        if not tensor.is_floating_point() and tensor.dtype is not torch.bool:
            refuse_to_reveal(
                "item(), int(), an `if`, a slice or a plain tensor's index (for which "
                "table[i[None]][0] works)"
            )
        refuse_to_reveal("item(), bool(), float() or an `if` on a shared tensor")
    return content.item()


@tensor_rule(aten.equal.default)
def equal(op: OpOverload, left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and bool((left == right).all())


def _require_real_on_cpu(dtype: torch.dtype | None, device: torch.device | None) -> None:
    if dtype is not None and dtype.is_complex:
        raise UnsupportedError("fixed point has no complex numbers: keep the two parts apart")
    if device is not None and device.type != "cpu":
        raise UnsupportedError(f"encoded tensors live on the CPU, and cannot move to {device}")
