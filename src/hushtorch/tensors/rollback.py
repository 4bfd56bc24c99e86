"""An undo log for what a traced step does to tensors, modules, optimizers and schedulers.

Our own code saves a secret to the log before it uses it. But torch does not announce a change such
as `p.grad = None` or `scheduler.step()`, so the objects that the step refers to are saved before it
starts. Shares never change, so saving one only keeps it alive. Plain parameters are copied.
"""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hushtorch.runtime.coordinator.trace import traces
from hushtorch.runtime.transport.interrupts import deferred_interrupts
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.reachable import reachable_from
from hushtorch.tensors.storage import Storage, next_serial
from hushtorch.tensors.values.layout import Layout
from hushtorch.tensors.values.value import Buffer
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.torch_internals import BUFFERS, set_versions, version_of, view_base

_PLAIN = (Tensor, nn.Parameter)
_LAZY = UninitializedParameter, UninitializedBuffer
_STATEFUL = (WrapperTensor, nn.Parameter, nn.Module, Optimizer, LRScheduler)


class UndoLog:
    def __init__(self) -> None:
        self._saved: dict[int, object] = {}
        self._undo = contextlib.ExitStack()
        self._first_new_storage = next_serial()

    @contextlib.contextmanager
    def undoing(self, step: Callable[[], object]) -> Iterator[None]:
        """Undoes what `step` does in this block."""
        try:
            self._undo.callback(torch.set_rng_state, torch.get_rng_state())
            self._undo.enter_context(register_optimizer_step_pre_hook(self._save_optimizer))
            self._save_all(step)
            yield
        finally:
            with deferred_interrupts:
                self._undo.close()

    def save(self, item: Any) -> None:
        """Is called on each buffer before it changes, and on each operand before it is used."""
        if isinstance(item, Buffer):
            self._save(item)
        elif item._live_storage.serial < self._first_new_storage:
            # A view is most likely the step's own temporary, so only its values matter.
            self._save(item if view_base(item) is None else item._live_storage)

    def _save(self, item: Any) -> None:
        if id(item) in self._saved:
            return
        self._saved[id(item)] = item
        if isinstance(item, Storage):
            self._undo.callback(setattr, item, "content", item.content)
            self._undo.callback(setattr, item, "precision", item.precision)
            self._save_contents(item.content)
            return
        if isinstance(item, Tensor):
            self._save_autograd(item)
            self._save_contents([item, item.grad if item.is_leaf else None])
        if isinstance(item, EncodedTensor) and (storage := item._storage):
            self._save(storage)
            self._undo.callback(_restore_view, item, storage, Layout.of(item), item.dtype)
        if isinstance(item, Optimizer | LRScheduler | Buffer):
            self._save_contents(vars(item))
        else:
            self._undo.callback(_refill, vars(item), dict(vars(item)))
        if isinstance(item, nn.Module):
            self._save_contents(vars(item).get(BUFFERS))

    def _save_all(self, root: object) -> None:
        for item in reachable_from(root):
            kind = type(item)  # `isinstance` could run a proxy's own code.
            if issubclass(kind, _STATEFUL) and not issubclass(kind, _LAZY):
                self._save(item)

    def _save_optimizer(self, optimizer: Optimizer, *ignored: object) -> None:
        if id(optimizer) not in self._saved and threading.get_ident() in traces:
            self._save_all(optimizer)
            if "initial_lr" in optimizer.param_groups[0]:  # A scheduler puts it there.
                warnings.warn(
                    "preprocess() cannot find this optimizer's scheduler from the step, so it does "
                    "not undo its steps. Have the step refer to both by name.",
                    stacklevel=3,
                )

    def _save_contents(self, item: Any) -> None:
        """Dicts and lists at any depth, and the values of the plain tensors in them."""
        if isinstance(item, dict | list):
            self._undo.callback(_refill, item, item.copy())
            for each in item.values() if isinstance(item, dict) else item:
                self._save_contents(each)
        elif type(item) in _PLAIN and item.layout is torch.strided and not item.is_meta:
            self._undo.callback(_restore_values, item, item.detach().clone())

    def _save_autograd(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            self._undo.callback(set_versions, (tensor,), (version_of(tensor),))
        if tensor.is_leaf:
            self._undo.callback(_restore_leaf, tensor, tensor.requires_grad, tensor.grad)


def _restore_leaf(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf and view_base(tensor) is None:  # As after `total += loss`.
        tensor.detach_()
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad = requires_grad
    if tensor.is_leaf and tensor.grad is not grad:
        tensor.grad = grad


def _restore_view(
    tensor: EncodedTensor, storage: Storage, layout: Layout, dtype: torch.dtype
) -> None:
    if (Layout.of(tensor), tensor.dtype) != (layout, dtype):
        tensor._become_alias_of(tensor._over(storage, layout, dtype))


def _restore_values(tensor: Tensor, values: Tensor) -> None:
    if not torch.equal(tensor, values):
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict) else container.extend)(contents)
