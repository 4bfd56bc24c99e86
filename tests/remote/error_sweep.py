"""Makes the calls that torch's op_db and module_db expect to fail, with hidden operands."""

import copy
import functools
import warnings

import torch
from sweep import MODULES, fresh, map_tensors, op_db, tensors_in
from torch.testing._internal.common_modules import ModuleErrorEnum

import hushtorch as sy


def op_errors():
    for op in op_db:
        if op.error_inputs_func:
            for error in op.error_inputs_func(op, "cpu"):
                sample = error.sample_input
                yield op.full_name, op.op, ((sample.input, *sample.args), sample.kwargs)


def module_errors():
    for name, info in MODULES.items():
        if info.module_error_inputs_func:
            for error in info.module_error_inputs_func(
                info, device="cpu", dtype=torch.float32, requires_grad=False, training=True
            ):
                if error.error_on is ModuleErrorEnum.FORWARD_ERROR:
                    built = error.module_error_input.constructor_input
                    given = error.module_error_input.forward_input
                    module = info.module_cls(*built.args, **built.kwargs)
                    yield name, module, (given.args, given.kwargs)


@functools.cache
def errors():
    """Those with a tensor to hide. Left out is overlapping memory, where the answer is right."""
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return [
            (name, function, arguments)
            for name, function, arguments in [*op_errors(), *module_errors()]
            if tensors_in(arguments)
            and not any(each is arguments[1].get("out") for each in tensors_in(arguments[0]))
            and not gives_a_result(function, arguments, copied)
        ]


def copied(target):
    return fresh(target) if isinstance(target, torch.Tensor) else target


def read(tensor):
    if isinstance(tensor, sy.SharedTensor):
        return tensor.decrypt()
    return tensor.detach().get() if isinstance(tensor, sy.RemoteTensor) else tensor


def gives_a_result(function, arguments, hide, only_first=False):
    """A worker may report an error only when its result is asked for, so each is read."""
    first = tensors_in(arguments)[0]

    def convert(tensor):
        return hide(tensor.detach()) if tensor is first or not only_first else fresh(tensor)

    try:
        args, kwargs = map_tensors(convert, arguments)
        if isinstance(function, torch.nn.Module):
            function = hide(copy.deepcopy(function))
        for result in tensors_in(function(*args, **kwargs)):
            read(result)
    except Exception:
        return False
    return True


def missed_errors(hide):
    """The names of those that give a result, with all operands hidden or with the first alone."""
    with warnings.catch_warnings(action="ignore"):
        # Mixed dtypes give the right answer on shares, with a warning. That counts as noticed.
        warnings.filterwarnings("error", ".*would fail on plain tensors")
        warnings.filterwarnings("error", ".*an argument that was out of bounds")
        return [
            name
            for name, function, arguments in errors()
            if gives_a_result(function, arguments, hide)
            or (len(tensors_in(arguments)) > 1 and gives_a_result(function, arguments, hide, True))
        ]
