"""Runs torch's module_db on shares, forward and backward, against float64."""

import copy
import math
import warnings

import pytest
import torch
from support import UNIT, counting_reveals, plain
from sweep import MODULES, map_tensors, module_samples, tensors_in, thinned

import hushtorch as sy

TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}


def unchanged(tensor):
    return tensor


def on_the_grid(tensor):
    """So that the oracle has the very inputs that are encoded."""
    if not tensor.is_floating_point():
        return tensor
    return ((tensor.detach() / UNIT).round() * UNIT).requires_grad_(tensor.requires_grad)


def outcome(module, arguments, hide):
    torch.manual_seed(1)
    results = tensors_in(module(*arguments[0], **arguments[1]))
    outputs = [each for each in results if each.requires_grad]
    leaves = [each for each in [*tensors_in(arguments), *module.parameters()] if each.requires_grad]
    torch.manual_seed(2)
    upstream = [hide(on_the_grid(torch.randn(each.shape, dtype=each.dtype))) for each in outputs]
    grads = torch.autograd.grad(outputs, leaves, upstream, allow_unused=True) if outputs else ()
    return [*results, *(each for each in grads if each is not None), *module.buffers()]


def take_a_step(module):
    """On the smallest parameter only, as the others would take the same ops and far longer."""
    for parameter in sorted(module.parameters(), key=torch.numel)[:1]:
        parameter.grad = parameter.detach() / 8
        torch.optim.Adam([parameter]).step()


def check_sample(name, sample, training, hide):
    def hide_unless_a_mask(tensor):
        return tensor if (tensor == -math.inf).any() else hide(tensor)

    built, given = sample.constructor_input, sample.forward_input
    module = MODULES[name].module_cls(*built.args, **built.kwargs).double().train(training)
    arguments = map_tensors(on_the_grid, (given.args, given.kwargs))
    if any(map(torch.nn.parameter.is_lazy, module.parameters())):
        module(*arguments[0], **arguments[1])
    for tensor in module.state_dict().values():
        tensor.copy_(on_the_grid(tensor))

    def is_finite():
        return all(
            each.isfinite().all() for each in outcome(copy.deepcopy(module), arguments, unchanged)
        )

    if not is_finite():
        # Some samples give NaN in float too. They must raise, and are then tried in the domain.
        with pytest.raises(sy.RangeError):
            outcome(hide(copy.deepcopy(module)), map_tensors(hide, arguments), hide)
        arguments = map_tensors(lambda each: on_the_grid(each.nan_to_num(1).abs()), arguments)
        if not is_finite():
            return
    hidden = hide(copy.deepcopy(module))
    with counting_reveals() as reveals:
        got = outcome(hidden, map_tensors(hide_unless_a_mask, arguments), hide)
        take_a_step(copy.deepcopy(hidden))
    assert not reveals
    expected = outcome(module, arguments, unchanged)
    torch.testing.assert_close(
        [plain(each) for each in got], [each.detach() for each in expected], **TOLERANCE
    )


def check_module(name, hide, limit=None):
    with warnings.catch_warnings(action="ignore"):
        for training in (True, False) if MODULES[name].train_and_eval_differ else (True,):
            for sample in thinned(module_samples(name, torch.float64, training), limit):
                check_sample(name, sample, training, hide)
