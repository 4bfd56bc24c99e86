"""bfloat16 and float16 are only names on shares: nothing secret is rounded to their digits."""

import copy

import pytest
import torch
from support import plain, relative_error
from torch import nn

import hushtorch as sy

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16]),
]


@pytest.mark.parametrize("only", [None, "trainable"])
def test_float32_inputs_and_adapters_meet_a_narrow_base(trio, dtype, only):
    base = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6), nn.GELU()).to(dtype)
    model = nn.Sequential(nn.Linear(6, 6), base.requires_grad_(False), nn.Linear(6, 3))
    exact, x = copy.deepcopy(model).double(), torch.randn(7, 6)
    sy.share(model, *trio[:2], crypto_provider=trio[2], only=only)
    got, expected = model(sy.share(x, *trio[:2], crypto_provider=trio[2])), exact(x.double())
    for each in (got, expected):
        each.square().mean().backward()
    assert relative_error(plain(got), expected) < 1e-4
    assert relative_error(plain(model[0].weight.grad), exact[0].weight.grad) < 1e-4


@pytest.mark.parametrize("count", [3, 30_001])
def test_a_means_gradient_keeps_its_digits(hide, dtype, count):
    weight = hide(torch.ones(1, dtype=dtype)).requires_grad_()
    (weight * hide(torch.full([count], 5, dtype=dtype))).mean().backward()
    assert plain(weight.grad.double()).item() == pytest.approx(5, abs=2e-5)


def test_a_shared_narrow_model_trains_as_in_float64(share, dtype):
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)).to(dtype)
    x, y = torch.randn(30, 6), torch.arange(30) % 3
    options = {"epochs": 3, "lr": 0.3}
    expected = sy.fit(copy.deepcopy(model).double(), (x.double(), y), **options).history
    found = sy.fit(model, (share(x), share(y)), **options).history
    assert [r.loss for r in found] == pytest.approx([r.loss for r in expected], rel=2e-5)
