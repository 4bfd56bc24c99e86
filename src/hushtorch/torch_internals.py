"""Every private name of torch that hushtorch uses. No other module may use one.

The exception is the name of an ATen op, such as `aten._softmax`, in the rule or table for that op.

Torch may change these in any release, so tests/test_torch_internals.py tests the behaviour that we
rely on for each. Most are plain aliases or attribute getters, which add no Python call. Importing
this module loads nothing that `import torch` has not loaded.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter, methodcaller
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch._C._dynamo import eval_frame as _eval_frame
from torch._decomp import decomposition_table as decomposition_table
from torch._library import simple_registry as _simple_registry
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

_Function = TypeVar("_Function", bound=Callable[..., Any])

# ATen ops

schema_of: Callable[[OpOverload], torch._C.FunctionSchema] = attrgetter("_schema")
overload_name: Callable[[OpOverload], str] = attrgetter("_overloadname")
raw_kernel: Callable[[OpOverload], Callable[..., Any]] = attrgetter("_op")
"""The built-in callable behind an op, without the Python call around it."""
can_decompose = OpOverload._can_decompose
foreach_copy_ = torch._foreach_copy_


def kernel_for(op: OpOverload, key: torch._C.DispatchKey) -> Callable[..., Any]:
    """The op's kernel for one dispatch key, to call without the dispatcher."""
    return functools.partial(op._op_dk, key)


# The dispatcher

DispatchKey = torch._C.DispatchKey
exclude_dispatch_keys = torch._C._ExcludeDispatchKeyGuard
disable_torch_dispatch = torch._C._DisableTorchDispatch
disable_subclass_torch_function = torch._C.DisableTorchFunctionSubclass
disabled_torch_function: Any = torch._C._disabled_torch_function_impl
push_dispatch_mode = _python_dispatch._push_mode
pop_dispatch_mode = _python_dispatch._pop_mode
SPARE_KEY_NAME = "TESTING_ONLY_GenericWrapper"
"""The one dispatch key above autograd that torch leaves unused."""
SPARE_KEYS = torch._C.DispatchKeySet(torch._C._parse_dispatch_key(SPARE_KEY_NAME))  # type: ignore[arg-type]


def register_dispatch_for_aten(cls: type, handler: Callable[..., Any]) -> None:
    """`torch.library.register_torch_dispatch` for every ATen op, four times as fast."""
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            _simple_registry.singleton.find(name).torch_dispatch_rules.register(cls, handler)


# Tensors

make_wrapper_subclass: Callable[..., Any] = Tensor._make_wrapper_subclass
"""Takes the class, shape, strides, offset, memory format, dtype, layout, and `WRAPPER_OPTIONS`."""
WRAPPER_OPTIONS = torch.device("cpu"), False, False, None, False, False, SPARE_KEYS
"""The defaults, and the spare key. Torch takes longer over keywords than over making the tensor."""
swap_tensor_impl = torch._C._swap_tensor_impl
view_base: Callable[[Tensor], Tensor | None] = attrgetter("_base")
version_of: Callable[[Tensor], int] = attrgetter("_version")
"""How many times the tensor or a view of it has been written to."""
set_versions = torch._C._autograd._unsafe_set_version_counter
set_conj_bit = torch._C._set_conj
set_neg_bit = torch._C._set_neg
is_zero_tensor = Tensor._is_zerotensor
sparse_indices = Tensor._indices
sparse_values = Tensor._values
"""Unlike `indices()` and `values()`, these two accept a tensor that is not coalesced."""
validate_sparse_coo = torch._validate_sparse_coo_tensor_args
IS_PARAMETER = "_is_param"
"""The attribute that makes an instance of a tensor subclass count as an `nn.Parameter`."""
BACKWARD_HOOKS = "_backward_hooks"
POST_ACCUMULATE_HOOKS = "_post_accumulate_grad_hooks"
"""These two attributes hold the hooks on a leaf's gradient."""
TYPED_STORAGE = "_typed_storage"
"""The method that a DataLoader's worker calls before it puts a batch in shared memory."""

# Autograd

current_graph_task_id = torch._C._current_graph_task_id
"""-1 outside a backward pass."""
current_autograd_node = torch._C._current_autograd_node
next_sequence_number = torch._C._autograd._get_sequence_nr
sequence_number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
"""Autograd numbers its nodes in the order in which it makes them."""

# Modules and optimizers

BatchNormBase = nn.modules.batchnorm._BatchNorm
PARAMETERS, BUFFERS, SUBMODULES = "_parameters", "_buffers", "_modules"
"""The keys in `vars(module)` of the dicts that hold a module's own members by name."""
NON_PERSISTENT_BUFFERS = "_non_persistent_buffers_set"
STATE_DICT_METADATA = "_metadata"
"""The attribute of a state dict that `torch.save` keeps and `load_state_dict` does not check."""
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_pre_hooks")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_forward_hooks")
backward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_backward_pre_hooks")
backward_hooks: Callable[[nn.Module], dict[int, Any]] = attrgetter("_backward_hooks")
step_hooks: Callable[[torch.optim.Optimizer], tuple[dict[int, Any], ...]] = attrgetter(
    "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"
)
GLOBAL_STEP_HOOKS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
GLOBAL_MODULE_HOOKS = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_backward_pre_hooks,
    nn.modules.module._global_backward_hooks,
)

# vmap

is_batched = _functorch.is_batchedtensor
unwrap_batched = _functorch.get_unwrapped
batch_dim_of = _functorch.maybe_get_bdim
add_batch_dim = _functorch._add_batch_dim
current_vmap_level = _functorch.current_level
transforms_are_active = torch._C._are_functorch_transforms_active
disable_functorch = torch._C._DisableFuncTorch


def is_checkpointing() -> bool:
    """Whether this runs under `torch.utils.checkpoint`, which will run it again for backward."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return bool(hooks) and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


# Global settings. The public setters change other settings too, import the compiler, or refuse
# to work after `torch.backends.disable_global_flags()`.

get_fp32_precision = torch._C._get_fp32_precision_getter
set_fp32_precision = torch._C._set_fp32_precision_setter
set_deterministic_algorithms = torch._C._set_deterministic_algorithms
BACKEND_SWITCHES = {
    "cudnn": (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
    "mkldnn": (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
}
"""The getter and the setter of whether each backend is enabled."""

# Calls from torch's own Python. Only the caller's frame tells them from a user's calls. The answer
# decides whether a call is refused, and never changes a number.

_REGISTER_MEMBER = {
    method.__code__
    for method in (nn.Module.add_module, nn.Module.register_buffer, nn.Module.register_parameter)
}
_VALUE_CHECKS = {
    ("torch.nn.functional", "gaussian_nll_loss"): "negative variance",
    ("torch.nn.modules.transformer", "_detect_is_causal_mask"): "causal mask",
    # Transformers drops a padding mask that is all ones. Keeping it gives the same result.
    ("transformers.masking_utils", "_ignore_causal_mask_sdpa"): "padding mask",
    ("transformers.masking_utils", "_ignore_bidirectional_mask_sdpa"): "padding mask",
    ("transformers.modeling_utils", "warn_if_padding_and_no_attention_mask"): "padding mask",
}


def is_called_by_torch() -> bool:
    """Whether the function that asks was called straight from torch's Python."""
    return bool(sys._getframe(2).f_globals.get("__name__", "").startswith("torch."))


def is_called_to_register_member() -> bool:
    """Whether a descriptor that asks was reached by `nn.Module`'s check that a name is free."""
    return sys._getframe(2).f_code in _REGISTER_MEMBER


def value_check_in_progress() -> str | None:
    """Which of these needless branches on a value called into hushtorch, if any did."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals.get("__name__", "").startswith("hushtorch.")
        or frame.f_code is Tensor.__contains__.__code__
    ):
        frame = frame.f_back
    return _VALUE_CHECKS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))


def is_in_stock_generate() -> bool:
    return any(
        (frame.f_globals.get("__name__"), frame.f_code.co_name)
        == ("transformers.generation.utils", "generate")
        for frame in _callers()
    )


# Calls from `torch.distributions`. The answer decides whether its noise is secret: see Note
# [Samplers].

_SAMPLERS = ("sample", "rsample", "_rejection_sample")
_REJECTION_SAMPLERS = ("_rejection_sample", "_no_grad_trunc_normal_")


def is_called_by_sampler() -> bool:
    """Whether the function that asks was called straight from a `sample` or an `rsample`."""
    return _is_sampler(sys._getframe(2))


def sampler_with_plain_noise() -> str | None:
    """The name of a sampler in progress that has a plain tensor among its variables."""
    for frame in _callers():
        if _is_sampler(frame) and torch.Tensor in map(type, frame.f_locals.values()):
            return frame.f_code.co_qualname
    return None


def is_broadcasting_parameters() -> bool:
    """Whether a distribution's constructor is calling `broadcast_all`."""
    return any(
        _is_in_distributions(inner)
        and (inner.f_code.co_name, outer.f_code.co_name) == ("broadcast_all", "__init__")
        for inner, outer in itertools.pairwise(_callers())
    )


def is_rejection_sampling() -> bool:
    """Whether torch is drawing again and again until the draws pass a test."""
    return any(frame.f_code.co_name in _REJECTION_SAMPLERS for frame in _callers())


def is_validating_distribution() -> bool:
    return any(
        _is_in_distributions(frame) and frame.f_code.co_name in ("__init__", "_validate_sample")
        for frame in _callers()
    )


def is_validating_simplex() -> bool:
    """Whether a distribution's constructor is checking that its chances add up to 1."""
    return any(
        _is_in_distributions(frame)
        and frame.f_locals.get("constraint") is torch.distributions.constraints.simplex
        for frame in _callers()
    )


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _is_sampler(frame: FrameType) -> bool:
    return frame.f_code.co_name in _SAMPLERS and _is_in_distributions(frame)


def _is_in_distributions(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("torch.distributions."))


# torch.compile


def never_compile(function: _Function) -> _Function:
    """`torch.compiler.disable` in place, without importing the compiler or wrapping each call."""
    skip = _eval_frame._FrameAction.SKIP
    with_callees = _eval_frame._FrameExecStrategy(skip, skip)
    _eval_frame.set_code_exec_strategy(function.__code__, with_callees)
    vars(function)["_torchdynamo_disable"] = True  # A compiled caller must not inline it.
    return function
