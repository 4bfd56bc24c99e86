"""What some allowed ops lack: a check on their indices, or memory that starts clean."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from hushtorch.workers.aten.forms import tensors_in

Kernel = Callable[..., Any]
_Arguments = dict[str, Any]


def guarded(op: OpOverload) -> Kernel:
    name = op.overloadpacket.__name__
    kernel: Kernel = op._op
    if name in _CHECKS:
        names = [argument.name for argument in op._schema.arguments]
        kernel = functools.partial(_check_first, _CHECKS[name], names, kernel)
    if name in _CLEANERS:
        kernel = functools.partial(_CLEANERS[name], kernel)
    if outs := [argument.name for argument in op._schema.arguments if argument.is_out]:
        kernel = functools.partial(_zero_slack, outs, kernel)
    return kernel


def require_valid_sparse(tensor: Tensor) -> None:
    torch._validate_sparse_coo_tensor_args(tensor._indices(), tensor._values(), tensor.shape)


def bytes_of(tensor: Tensor) -> Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _check_first(
    check: Callable[[_Arguments], None], names: list[str], kernel: Kernel, *args: Any, **kwargs: Any
) -> Any:
    check(dict(zip(names, args, strict=False)) | kwargs)
    return kernel(*args, **kwargs)


def _require_within(indices: Tensor | None, lowest: int, end: int) -> None:
    if indices is not None and ((indices < lowest) | (indices >= end)).any():
        raise IndexError(f"an index is outside the range from {lowest} to {end - 1}")


def _pool_indices(dims: int, call: _Arguments) -> None:
    _require_within(call["indices"], 0, math.prod(call["self"].shape[-dims:]))


def _class_indices(call: _Arguments) -> None:
    scores, target = call["self"], call["target"]
    classes = scores.shape[min(1, scores.ndim - 1)]
    _require_within(target.masked_fill(target == call["ignore_index"], 0), 0, classes)


def _ctc_targets(call: _Arguments) -> None:
    targets = call["targets"]
    if targets.ndim == 2:  # What pads a row is never read.
        lengths = torch.as_tensor(call["target_lengths"]).view(-1, 1)
        targets = targets[torch.arange(targets.shape[1]) < lengths]
    _require_within(targets, 0, call["log_probs"].shape[-1])


def _ldl_pivots(call: _Arguments) -> None:
    _require_within(call["pivots"].abs(), 1, call["LD"].shape[-1] + 1)


def _bag_indices(call: _Arguments) -> None:
    _require_within(call["indices"], 0, call["num_weights"])
    _require_within(call["offsets"], 0, call["indices"].numel() + 1)


def _segments(call: _Arguments) -> None:
    length = call["data"].shape[call.get("axis", 0)]
    _require_within(call.get("offsets"), 0, length + 1)
    if (lengths := call.get("lengths")) is not None:
        _require_within(torch.cat([lengths, lengths.cumsum(-1)]), 0, length + 1)


def _zero_result(kernel: Kernel, *args: Any, **kwargs: Any) -> Tensor:
    result: Tensor = kernel(*args, **kwargs)
    if not result.is_sparse:
        bytes_of(result).zero_()
    return result


def _zero_growth(kernel: Kernel, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    before = tensor.untyped_storage().nbytes()
    kernel(tensor, *args, **kwargs)
    bytes_of(tensor)[before:].zero_()
    return tensor


def _zero_slack(names: list[str], kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """An `out=` tensor grows as needed, and the kernel may not write all that it has grown by."""
    outs = [each for each in tensors_in([kwargs.get(name) for name in names]) if not each.is_sparse]
    sizes, has_written = [out.untyped_storage().nbytes() for out in outs], False
    try:
        result = kernel(*args, **kwargs)
        has_written = True
        return result
    finally:
        for out, before in zip(outs, sizes, strict=True):
            start = int(out.storage_offset()) * out.itemsize
            memory, end = bytes_of(out), start + out.nbytes * has_written
            memory[before:start].zero_()
            memory[max(before, end) :].zero_()


def _fill_allocations(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """For kernels that leave part of a result unwritten. Deterministic mode fills it."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        return kernel(*args, **kwargs)
    finally:
        torch._C._set_deterministic_algorithms(was_on, warn_only=only_warned)


_CHECKS: dict[str, Callable[[_Arguments], None]] = {
    **{
        pool.format(dims): functools.partial(_pool_indices, dims)
        for dims in (2, 3)
        for pool in (
            "max_pool{}d_with_indices_backward",
            "adaptive_max_pool{}d_backward",
            "fractional_max_pool{}d_backward",
        )
    },
    **dict.fromkeys(["nll_loss_backward", "nll_loss2d_backward"], _class_indices),
    **dict.fromkeys(["_ctc_loss", "_ctc_loss_backward"], _ctc_targets),
    **dict.fromkeys(["segment_reduce", "_segment_reduce_backward"], _segments),
    "linalg_ldl_solve": _ldl_pivots,
    "_embedding_bag_backward": _bag_indices,
}
_CLEANERS: dict[str, Kernel] = {
    **dict.fromkeys(["empty_like", "new_empty", "new_empty_strided"], _zero_result),
    **dict.fromkeys(["resize_", "resize_as_"], _zero_growth),
    **dict.fromkeys(["resize", "resize_as", "_ctc_loss"], _fill_allocations),
}
