import contextlib
import copy
import functools
import warnings
from unittest import mock

import pytest
import torch

import hushtorch as sy
from hushtorch.runtime.virtual import MemoryTransport

UNIT = 2.0**-20


def sharer(holders, protocol="tree"):
    workers = [sy.VirtualWorker(id=f"holder{i}") for i in range(holders)]
    dealer = sy.VirtualWorker(id="provider")
    return lambda target: sy.share(target, *workers, crypto_provider=dealer, protocol=protocol)


@contextlib.contextmanager
def counting_reveals():
    """Lists every frame with values in it that a virtual worker sends to the script."""
    reveals, send = [], MemoryTransport.send

    def tapped(transport, peer, frame):
        if peer == "me" and frame.tensors:
            reveals.append(frame)
        return send(transport, peer, frame)

    with mock.patch.object(MemoryTransport, "send", tapped):
        yield reveals


def values_in(reveals):
    """How many shares of values these frames have. A frame's second tensor is its alarm."""
    assert all(len(frame.tensors) <= 2 for frame in reveals)
    return sum(frame.tensors[0].numel() for frame in reveals)


def slow_but(cases, *quick):
    """A test's parameters, of which `make test` runs only the quick ones."""
    return [
        pytest.param(
            *(each if isinstance(each, tuple) else [each]),
            marks=[] if each in quick else [pytest.mark.slow],
        )
        for each in cases
    ]


def quietly(function):
    """For values that are at the limit on purpose."""

    @functools.wraps(function)
    def call(*args, **kwargs):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sy.RangeWarning)
            return function(*args, **kwargs)

    return call


def plain(tensor):
    shown = tensor.decrypt() if isinstance(tensor, sy.SharedTensor) else sy.float_precision(tensor)
    return shown.detach()


def reals(*shape, spread=1.0):
    """Float64 values that 20 bits hold exactly, so that the oracle has the same inputs."""
    return (torch.randn(shape, dtype=torch.float64) * spread / UNIT).round() * UNIT


def ring_values(*shape):
    return torch.randint(-(2**63), 2**63 - 1, shape)


def relative_error(got, expected):
    return ((got.double() - expected).norm() / expected.norm()).item()


def assert_matches(got, expected, units=1):
    torch.testing.assert_close(plain(got), expected.detach(), rtol=0, atol=units * UNIT)


def check(function, hide, *inputs, units=1, grad_units=None):
    """Compares results, and gradients if `grad_units` is given, with torch's on plain inputs."""
    wants_grad = grad_units is not None
    inputs = [x.clone().requires_grad_(wants_grad and x.is_floating_point()) for x in inputs]
    hidden = [hide(x) for x in inputs]
    got, expected = function(*hidden), function(*inputs)
    if isinstance(expected, torch.Tensor):
        got, expected = [got], [expected]
    for ours, theirs in zip(got, expected, strict=True):
        assert type(ours) is type(hidden[0])
        assert_matches(ours, theirs, units)
    if wants_grad:
        upstream = reals(*expected[0].shape).clamp(-1, 1)
        got[0].backward(hide(upstream))
        expected[0].backward(upstream)
        for ours, theirs in zip(hidden, inputs, strict=True):
            if theirs.requires_grad:
                assert_matches(ours.grad, theirs.grad, grad_units)


def gradient_errors(model, loss, hide, inputs, targets):
    """Each parameter's relative L2 error against float64 torch."""
    reference = copy.deepcopy(model).double()
    exact_targets = targets.double() if targets.is_floating_point() else targets
    loss(reference(inputs.double()), exact_targets).backward()
    loss(hide(model)(hide(inputs)), hide(targets)).backward()
    pairs = zip(model.parameters(), reference.parameters(), strict=True)
    return [relative_error(plain(ours.grad), theirs.grad) for ours, theirs in pairs]
