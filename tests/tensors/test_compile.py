"""`torch.compile` leaves our tensors to eager execution."""

import copy
import subprocess
import sys

import pytest
import torch
from support import plain
from torch import nn

import hushtorch as sy


@pytest.fixture(params=["fixed", "shared", "pointer"])
def away(request, cluster):
    """Takes a tensor or a module to each kind of tensor in turn, on real processes."""
    ann, ben, _, dee = cluster
    torch.compiler.reset()
    yield {
        "fixed": sy.fix_precision,
        "shared": lambda target: target.share(ann, ben, crypto_provider=dee),
        "pointer": lambda target: target.send(ann),
    }[request.param]
    torch.compiler.reset()


def back(tensor):
    return tensor.copy().get() if tensor.is_pointer else plain(tensor)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(3, 3)

    def forward(self, x):
        out = self.inner(x)
        out += x
        return out.relu()


def test_a_compiled_module_and_step_train_as_plain_torch_does(away):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    model, x = Residual(), torch.randn(5, 3)
    reference = copy.deepcopy(model)
    compiled = torch.compile(model, backend="eager")
    torch.testing.assert_close(compiled(x), reference(x))  # This graph must not be used again.
    away(compiled)
    ours, theirs = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, reference))
    step(compiled, ours, away(x))
    torch.compile(step, backend="eager")(model, ours, away(x))
    for _ in range(2):
        step(reference, theirs, x)
    torch.testing.assert_close(back(model.inner.weight), reference.inner.weight, atol=1e-4, rtol=0)


def test_only_the_plain_part_of_a_function_is_compiled(away):
    ops = []

    def record(graph, inputs):
        ops.extend(node.target for node in graph.graph.nodes if node.op.startswith("call"))
        return graph

    x = torch.randn(4)
    result = torch.compile(lambda x: away(x.sin()) * 2, backend=record)(x)
    torch.testing.assert_close(back(result), x.sin() * 2, atol=1e-5, rtol=0)
    assert ops == ["sin"]


def test_the_compiler_is_not_imported_and_the_hook_keeps_overrides_working():
    program = (
        "import sys, torch, hushtorch as sy; sy.TorchHook(torch); torch.ones(1).fix_precision();"
        "assert 'torch._dynamo' not in sys.modules;"
        "assert torch.overrides.resolve_name(torch.add) == 'torch.add'"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
