"""A device that computes on the CPU, and refuses what CUDA refuses.

It is a real backend of torch's, so its tensors are plain `Tensor`s with storages, views and
autograd, and torch itself refuses their `numpy()`. Like CUDA it also refuses to mix with the CPU's
tensors, has no integer matmul or convolution, draws from its own generator, is lost to a process
that forks after using it, and is lost for good after an index that is out of range.

A backend cannot be unregistered, so torch loads this only in processes that are given the
environment of `plugged_in`.
"""

import contextlib
import functools
import os
import types
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "standin"
aten, Key = torch.ops.aten, torch._C.DispatchKey
_ONLY_METADATA = """as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to
    set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor""".split()  # noqa: SIM905
_NO_INTEGERS = {"mm", "bmm", "addmm", "baddbmm", "addbmm", "mv", "addmv", "dot", "convolution"}
_CPU_ONLY = {"_scaled_dot_product_flash_attention_for_cpu", "histogram"}
_COPIES = {"copy_", "_to_copy"}
_TAKE_CPU_INDICES = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WHOLE = """copy_ _to_copy convolution convolution_backward native_layer_norm native_group_norm
    _local_scalar_dense""".split()  # noqa: SIM905
"""Torch would otherwise take these apart, into ops that only a real backend has."""

_memory = weakref.WeakValueDictionary()
"""The CPU storage behind each of the device's, by address."""
_state = types.SimpleNamespace(user=None, is_lost=False, generator=torch.Generator())
_libraries = []


def plugged_in(folder):
    """An environment in which `import torch` finds the device, as it finds any vendor's."""
    info = folder / "stand_in_device-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: stand_in_device\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[torch.backends]\nstandin = stand_in_device:register\n")
    paths = [str(folder), str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


class _Module:
    """What `torch.cuda` is to CUDA."""

    is_available = is_initialized = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device, device_count = staticmethod(lambda: 0), staticmethod(lambda: 1)
    device = contextlib.nullcontext
    manual_seed = manual_seed_all = _state.generator.manual_seed
    get_rng_state = staticmethod(lambda device=None: _state.generator.get_state())
    set_rng_state = staticmethod(lambda state, device=None: _state.generator.set_state(state))


def register():
    _setup_privateuseone_for_python_backend(NAME, _Module())
    everything, some = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, some])
    everything.fallback(_run, "PrivateUse1")
    for name in _ONLY_METADATA:
        some.impl(name, functools.partial(_op(name)._op_dk, Key.CPU), "PrivateUse1")
    for name in _WHOLE:
        some.impl(name, functools.partial(_run, _op(name)), "PrivateUse1")
    clone = torch.UntypedStorage.clone  # For deepcopy. A Python backend has no allocator.
    torch.UntypedStorage.clone = lambda storage: (
        _storage_over(clone(storage.host)) if storage.device.type == NAME else clone(storage)
    )
    torch.autograd.set_multithreading_enabled(False)


def _op(name):
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _is_ours(item):
    device = item.device if isinstance(item, Tensor) else item
    return isinstance(device, torch.device) and device.type == NAME


def _storage_over(host):
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr(), torch.device(NAME, 0), host.nbytes()
    )
    storage.host = _memory[host.data_ptr()] = host
    return storage


def _like(target, storage, model):
    target.set_(storage, model.storage_offset(), model.shape, model.stride())
    torch._C._set_conj(target, model.is_conj())
    torch._C._set_neg(target, model.is_neg())
    return target


def _host_of(storage):
    if hasattr(storage, "host") or not storage.nbytes():
        return getattr(storage, "host", torch.UntypedStorage(0))
    start = max(address for address in _memory if address <= storage.data_ptr())  # It is a slice.
    return _memory[start][storage.data_ptr() - start :]


def _to_host(item):
    if not _is_ours(item):
        return item
    if isinstance(item, torch.device):
        return torch.device("cpu")
    return _like(torch.empty(0, dtype=item.dtype), _host_of(item.untyped_storage()), item)


def _to_device(host):
    empty = torch._C._acc.create_empty_tensor((0,), host.dtype)
    return _like(empty, _storage_over(host.untyped_storage()), host)


def _refuse_as_cuda_would(op, name, tensors):
    _state.user = _state.user or os.getpid()
    if _state.user != os.getpid():
        raise RuntimeError("Cannot re-initialize the device in a forked subprocess")
    if _state.is_lost:
        raise RuntimeError("device-side assert triggered")
    if name in _CPU_ONLY or (name in _NO_INTEGERS and not tensors[0].is_floating_point()):
        raise NotImplementedError(f"{name} is not implemented for {tensors[0].dtype} on {NAME}")
    strays = [each for each in tensors if not _is_ours(each)]
    if name in _TAKE_CPU_INDICES and _is_ours(tensors[0]):
        strays = [each for each in strays if each.is_floating_point()]
    is_written = op._schema.is_mutable and tensors and not _is_ours(tensors[0])
    if name not in _COPIES and (is_written or any(each.ndim for each in strays)):
        raise RuntimeError(f"{op}: expected all tensors to be on one device, not {NAME} and cpu")


@contextlib.contextmanager
def _own_generator():
    before = torch.get_rng_state()
    torch.set_rng_state(_state.generator.get_state())
    try:
        yield
    finally:
        _state.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)


def _rewrapped(op, args):
    """Torch unwraps a number that it has made a tensor of, and few ops take it back as that."""
    if torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return args
    wanted = (isinstance(argument.type, torch.TensorType) for argument in op._schema.arguments)
    pairs = zip(args, wanted, strict=False)
    return [torch.as_tensor(np.array(a)) if w and np.isscalar(a) else a for a, w in pairs]


def _mapped(function, item):
    if isinstance(item, list | tuple):
        return type(item)([_mapped(function, each) for each in item])
    return function(item)


def _run(op, *args, **kwargs):
    name, pairs = op.overloadpacket.__name__, []

    def to_host(item):
        host = _to_host(item)
        if isinstance(item, Tensor):
            pairs.append((item, host))
        return host

    host_args = _rewrapped(op, _mapped(to_host, args))
    host_kwargs = {key: _mapped(to_host, each) for key, each in kwargs.items()}
    _refuse_as_cuda_would(op, name, [ours for ours, _ in pairs])
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"expected a generator of {NAME}, but found one of the CPU")
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    try:
        with _own_generator() if is_random else contextlib.nullcontext():
            result = op(*host_args, **host_kwargs)
    except (IndexError, RuntimeError) as error:
        _state.is_lost = "out of bounds" in str(error) or "index out of range" in str(error)
        raise
    for ours, host in pairs if op._schema.is_mutable else ():
        if (ours.shape, ours.stride()) != (host.shape, host.stride()):
            with torch._C._AutoDispatchBelowADInplaceOrView():
                _like(ours, _storage_over(host.untyped_storage()), host)
    if name == "_to_copy" and not _is_ours(kwargs.get("device") or args[0]):
        return result
    operands = {id(host): ours for ours, host in pairs}

    def to_device(item):
        if id(item) in operands:
            return operands[id(item)]
        return _to_device(item) if isinstance(item, Tensor) else item

    return _mapped(to_device, result)
