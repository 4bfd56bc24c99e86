"""A row of zeros, where torch adds a constant to a norm that is too small for fixed point."""

import pytest
import torch
from support import plain
from torch.nn import functional

import hushtorch as sy

LEFT = torch.tensor([[0.0, 0, 0], [1, 2, -2], [300, -40, 7], [0, 0, 0]], dtype=torch.float64)
RIGHT = torch.tensor([[1.0, 2, 3], [0, 0, 0], [100, 250, -9], [0, 0, 0]], dtype=torch.float64)
CALLS = {
    "normalize": lambda x, y: functional.normalize(x),
    "normalize by the sum": lambda x, y: functional.normalize(x, p=1),
    "cosine_similarity": functional.cosine_similarity,
    "cosine_embedding_loss": lambda x, y: functional.cosine_embedding_loss(
        x, y, torch.tensor([1, -1, -1, 1]), margin=-0.5, reduction="none"
    ),
    "pairwise_distance": functional.pairwise_distance,
    "renorm": lambda x, y: x.renorm(2, 0, 5),
    "renorm_": lambda x, y: x.clone().renorm_(2, 0, 5),
    "a norm plus epsilon": lambda x, y: x / (x.norm(dim=1, keepdim=True) + 1e-8),
    "a root of a sum with epsilon": lambda x, y: x / (x.square().sum(1, True) + 1e-12).sqrt(),
}


@pytest.fixture(params=["fixed", "shares"])
def conceal(request, ann, ben, dee):
    if request.param == "fixed":
        return sy.fix_precision
    return lambda x: sy.share(x, ann, ben, crypto_provider=dee)


@pytest.mark.parametrize("name", CALLS)
def test_it_gives_torchs_answer(conceal, name):
    outcomes = []
    for place in torch.clone, conceal:
        x = place(LEFT).requires_grad_()
        result = CALLS[name](x.relu(), place(RIGHT))  # A dead ReLU is where zero rows come from.
        result.sum().backward()
        outcomes.append([plain(result), plain(x.grad)])
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bits", [10, 16, 20])
@pytest.mark.parametrize("size", [0, 1e-4])
def test_clipping_leaves_a_gradient_of_about_zero(conceal, bits, size):
    weight = conceal(torch.ones(3).fix_precision(precision_bits=bits)).requires_grad_()
    (weight * size).sum().backward()
    torch.nn.utils.clip_grad_norm_([weight], 1.0)
    torch.testing.assert_close(plain(weight.grad), torch.full((3,), size * 1.0), rtol=0, atol=3e-6)


def test_the_cosine_loss_takes_integers(hide):
    operands = LEFT.long(), RIGHT.long(), torch.tensor([1, -1, 1, 1])
    loss = functional.cosine_embedding_loss(*map(hide, operands))
    torch.testing.assert_close(plain(loss), functional.cosine_embedding_loss(*operands))


def test_other_divisions_by_zero_are_still_refused(hide):
    zeros = hide(torch.zeros(2))
    for dividend in zeros + 1, zeros, 1:
        with pytest.raises(sy.RangeError, match=r"secret divisor is zero.*such as 1e-8"):
            dividend / zeros
