"""Between an ATen call's tensors and a rule's values: where a call runs, and what it returns."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import PlacementError
from hushtorch.runtime.aten.templates import tensors_in
from hushtorch.runtime.coordinator.placement import placement_error
from hushtorch.runtime.coordinator.trace import save_if_tracing, traces
from hushtorch.tensors import moments
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.fixed import FixedTensor
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.storage import Storage
from hushtorch.tensors.values import logic, primitives, public_weights, residuals
from hushtorch.tensors.values.backends import CLEAR, Backend, SharedBackend, has_public_constants
from hushtorch.tensors.values.call import AtenCall, current_call, is_in_backward
from hushtorch.tensors.values.layout import Layout, contiguous
from hushtorch.tensors.values.value import Operand, Value
from hushtorch.tensors.wrapper import WrapperTensor


class ResultSpec(NamedTuple):
    """A tensor without its values."""

    layout: Layout
    dtype: torch.dtype


def encoded_among(items: Any) -> Iterator[EncodedTensor]:
    for item in tensors_in(items):
        if isinstance(item, EncodedTensor):
            yield item
        elif isinstance(item, WrapperTensor):
            raise PlacementError(
                f"one operand is shared or in fixed point, and another is a pointer: {item!r}. "
                "Share that one too, with share(...).get(), or fetch it with get()."
            )


def locate(op_name: str, tensors: list[EncodedTensor], is_checked: bool = False) -> AtenCall:
    backend: Backend[Any] = CLEAR
    precision, step, needs_grad, on_gradients = 0, None, current_call.get().needs_grad, False
    for tensor in tensors:
        if traces:
            save_if_tracing(tensor)
        storage = tensor._live_storage
        precision = max(precision, storage.precision)
        if tensor.requires_grad:
            needs_grad = True
        elif storage.is_gradient:
            on_gradients = True
        if storage.step and storage.step.is_open:
            step = storage.step
        if storage.backend is not CLEAR and storage.backend is not backend:
            if backend is not CLEAR and backend != storage.backend:
                raise placement_error(
                    f"the operands are on different holders: one {backend.describe()}, another "
                    f"{storage.backend.describe()}. Share both with the same holders, the same "
                    "crypto_provider and the same protocol.",
                    backend.describe(),
                    storage.backend.describe(),
                )
            backend = storage.backend
    has_gradient = on_gradients
    if torch.is_grad_enabled():
        step, on_gradients = None, on_gradients and not needs_grad
    else:
        needs_grad = False
    on_gradients = (on_gradients or step is not None) and not is_in_backward()
    return AtenCall(
        op_name, backend, precision, step, is_checked, needs_grad, on_gradients, has_gradient
    )


def to_operand(tensor: Tensor) -> Value | Tensor:
    if not isinstance(tensor, EncodedTensor):
        is_sent = isinstance(current_call.get().backend, SharedBackend)
        is_kept = is_sent and not has_public_constants.get()  # An owner replays those as sent.
        return public_weights.snapshot(tensor) if is_kept else tensor.detach().cpu()
    if isinstance(tensor, FixedTensor) and current_call.get().backend is not CLEAR:
        # Beside a shared tensor, a local one is public.
        return tensor._decode(torch.float64 if tensor.is_floating_point() else tensor.dtype)
    return tensor._read()


def to_tensor(value: Operand, spec: ResultSpec | None) -> EncodedTensor:
    """A tensor with its own storage. With no spec, the value's own shape and dtype serve."""
    if spec is None:
        assert isinstance(value, Value)
        spec = ResultSpec(contiguous(value.shape), value.dtype)
    value = logic.cast(value, spec.dtype)
    if value.shape != spec.layout.shape:
        value = primitives.reshape(value, spec.layout.shape)
    dense = primitives.lay_out(value, spec.layout)
    if dense.buffer is not value.buffer:
        moments.carry_over(value, dense)
        residuals.carry_over(value, dense)
    return _wrap(Storage.of(dense), spec)


def public_constant(plain: Tensor) -> EncodedTensor:
    """Takes over a new plain tensor, which stays public until a secret is written into it."""
    call = current_call.get()
    return _wrap(
        Storage(plain, call.backend, call.precision), ResultSpec(Layout.of(plain), plain.dtype)
    )


def _wrap(storage: Storage, spec: ResultSpec) -> EncodedTensor:
    storage.follow(current_call.get())
    kind = FixedTensor if storage.backend is CLEAR else SharedTensor
    return kind._over(storage, *spec)
