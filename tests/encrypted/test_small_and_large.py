"""Quotients, powers and logarithms at both ends of the range, against float64."""

import math

import pytest
import torch
from support import UNIT, plain, relative_error
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hushtorch as sy

pytestmark = pytest.mark.filterwarnings("error::hushtorch.RangeWarning")


@pytest.fixture(params=["fixed", "processes"])
def conceal(request):
    if request.param == "fixed":
        return sy.fix_precision
    return request.getfixturevalue("on_processes")


@pytest.fixture
def on_processes(cluster):
    return lambda x: sy.share(x, *cluster[:2], crypto_provider=cluster[3])


def on_grid(*values):
    return (torch.tensor(values, dtype=torch.float64) / UNIT).round() * UNIT


def spread(low, high, count=200):
    """Of both signs, and even in the logarithm of their size."""
    sizes = torch.empty(count, dtype=torch.float64).uniform_(math.log(low), math.log(high)).exp()
    return (sizes * torch.randn(count).sign() / UNIT).round() * UNIT


def compare(conceal, function, *inputs, gradients=True, rtol=2e-6, atol=3e-6):
    outcomes = []
    for place in conceal, torch.clone:
        given = [place(each).requires_grad_(gradients) for each in inputs]
        result = function(*given)
        if gradients:
            result.backward(place(torch.full(result.shape, 0.75, dtype=result.dtype)))
        outcomes.append([plain(result), *(plain(each.grad) for each in given if gradients)])
    assert_close(*outcomes, rtol=rtol, atol=atol)


def test_every_quotient_that_fits(conceal):
    a, b = spread(UNIT, 4e12, 2000), spread(UNIT, 4e12, 2000)
    a, b = torch.cat([a, on_grid(1e12, 1e6, 4e12)]), torch.cat([b, on_grid(3e9, 1e-5, 1)])
    fits = (a / b).abs() < 4e12 + 1
    compare(conceal, torch.div, a[fits], b[fits], gradients=False)
    compare(conceal, lambda x: a[fits] / x, b[fits], gradients=False)
    compare(conceal, lambda x: x / b[fits], a[fits], gradients=False)
    compare(conceal, lambda x: x / on_grid(9, 5, 15), on_grid(1e5, 1e9, 1e12))
    # The divisor's gradient is the rounded quotient over the divisor, so it has that error.
    fits &= ((a / b / b).abs() < 4e12) & ((b.abs() > 1) | ((a / b).abs() > 1))
    compare(conceal, torch.div, a[fits], b[fits])


@pytest.mark.parametrize(
    ("function", "low", "high"),
    [
        (lambda x: 1e12 / x, 1, 4e12),
        (lambda x: -3 / x, 2 * UNIT, 4e12),
        (torch.reciprocal, UNIT, 4e12),
        (lambda x: x**3, UNIT, 1.6e4),
        (lambda x: x**7, UNIT, 60),
        (lambda x: x**-1, UNIT, 4e12),
        (lambda x: x**-2, 1e-4, 4e12),
        (lambda x: x**-3, 1e-3, 4e12),
        (lambda x: x.abs() ** 2.5, UNIT, 1e5),
        (lambda x: x.abs() ** 1.9, UNIT, 4e6),
        (lambda x: x.abs() ** -1.5, 2e-5, 4e12),
        (lambda x: x.abs() ** -0.9, UNIT, 4e12),
        (lambda x: x.abs().rsqrt(), UNIT, 4e12),
        (lambda x: x.abs().sqrt(), 1, 4e12),
        (lambda x: x.abs().log(), UNIT, 4e12),
    ],
)
def test_every_power_that_fits(conceal, function, low, high):
    # Torch's gradient of x**n is n times a rounded power, so it may be n steps off.
    compare(conceal, function, spread(low, high), rtol=3e-6, atol=8 * UNIT)


def test_a_high_power_keeps_its_digits(conceal):
    compare(conceal, lambda x: x**360, 1 + spread(UNIT, 0.06), gradients=False)


def test_a_quotient_that_does_not_fit_is_an_error(conceal):
    for dividend in conceal(on_grid(1e9)), 1e9, on_grid(1e9, 1):
        with pytest.raises(sy.RangeError, match="overflow"):
            plain(dividend / conceal(on_grid(1e-5)))


def test_secret_exponents(conceal):
    base, exponent = spread(1e-2, 1e6).abs(), spread(1e-3, 8)
    fits = (base**exponent < 1e10) & (base ** (exponent - 1) < 1e10)
    compare(conceal, torch.pow, base[fits], exponent[fits], gradients=False)
    compare(conceal, torch.pow, base[fits], exponent[fits], atol=3e-5)
    compare(conceal, lambda t: 0.999**t, on_grid(0, 1, 5000, -2e4, 1e9))


@pytest.mark.parametrize("dtype", [torch.int64, torch.float64])
def test_whole_powers_are_exact(conceal, dtype):
    bases = torch.tensor([-3, -1, 0, 1, 2, 10], dtype=dtype)[:, None]
    exponents = torch.tensor([0, 1, 2, 3, 7, 12], dtype=dtype)
    hidden_bases, hidden_exponents = conceal(bases), conceal(exponents)
    for pair in (
        (bases, hidden_exponents),
        (hidden_bases, exponents),
        (hidden_bases, hidden_exponents),
    ):
        assert torch.equal(plain(torch.pow(*pair)), bases**exponents)
    assert plain((-3.0) ** conceal(torch.arange(3))).tolist() == [1, -3, 9]


def test_long_and_negative_exponents(conceal):
    bases, exponents = (
        torch.tensor([-1, -1, 0, 1, 3, 5, -1]),
        torch.tensor([64, 999, 128, -4, 39, -1, -3]),
    )
    assert torch.equal(plain(conceal(bases) ** conceal(exponents)), bases**exponents)
    compare(
        conceal, torch.pow, on_grid(-1.5, -2, -1, 0, 0), on_grid(3, -3, 5, 0.01, 0), gradients=False
    )
    with pytest.raises(sy.RangeError, match="overflow"):
        plain(2 ** conceal(torch.tensor([64])))


EPSILONS = {
    "log": lambda p: (p + 1e-8).log(),
    "on the left": lambda p: (1e-8 + p).log(),
    "of a complement": lambda p: (1 - p + 1e-8).log() + (1 + 1e-8 - p).log(),
    "log2": lambda p: (p + 1e-6).log2(),
    "a tensor": lambda p: (p + torch.tensor(1e-12, dtype=torch.float64)).log(),
    "in place": lambda p: p.clone().add_(1e-8).log(),
    "views": lambda p: (p + 1e-8).view(2, -1).t().reshape(-1)[::3].expand(2, -1).log(),
    "clamp": lambda p: p.clamp(min=1e-12).log(),
    "clamp to the tiniest": lambda p: p.clamp(1e-38, 1).log(),
    "two sides": lambda p: (q := p.clamp(1e-7, 1 - 1e-7)).log() - 2 * (1 - q).log(),
    "maximum": lambda p: torch.maximum(p, torch.tensor(1e-5, dtype=torch.float64)).log(),
    "rsqrt": lambda p: (p + 1e-6).rsqrt(),
    "sqrt": lambda p: (p + 1e-10).sqrt(),
    "a divisor": lambda p: (p - 2) / (p + 1e-6),
    "a divisor of either sign": lambda p: 1 / (1e-5 - p),
    "a multiple": lambda p: (0.3 * (p + 1e-6)).log(),
    "a total": lambda p: (p[:, None].expand(-1, 3) + 1e-8).sum(1).log(),
    "a mean of squares": lambda p: (
        (p[:, None] * torch.tensor([1, -2, 3])).pow(2).mean(1) + 1e-6
    ).rsqrt(),
}
NEAR_THE_ENDS = on_grid(0, UNIT, 3 * UNIT, 1e-4, 1e-2, 0.5, 1 - UNIT, 1)


@pytest.mark.parametrize("name", EPSILONS)
def test_a_small_constant_keeps_its_purpose(conceal, name):
    compare(conceal, EPSILONS[name], NEAR_THE_ENDS, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: (p + 1e-12).rsqrt(),
        lambda p: 1 / (p + 1e-8),
        lambda p: (p + 1e-300).log(),
        lambda p: (p + 1e-8) ** -1.5,
        lambda p: p / (p * p + 1e-30).sqrt(),
        lambda p: p / ((p * p).sqrt() + 1e-8),
        lambda p: 1 / p.long().clamp(min=1e-9).double(),
    ],
)
def test_constants_whose_gradients_would_not_fit(conceal, function):
    compare(conceal, function, NEAR_THE_ENDS, gradients=False, rtol=1e-5)


@pytest.mark.parametrize("size", [1e-4, 1, 1e5])
def test_a_root_mean_square_of_any_size(conceal, size):
    x = spread(size / 2, size, 8)
    compare(conceal, lambda x: (x * x).mean().sqrt(), x, rtol=1e-3)


@pytest.mark.parametrize("function", [lambda p: p.logit(1e-8), torch.special.entr, torch.sinc])
def test_functions_that_torch_masks_stay_in_their_domain(conceal, function):
    compare(conceal, function, on_grid(0, 0.25, 0.5, 1), gradients=False)


@pytest.mark.parametrize("function", [torch.logaddexp, torch.logaddexp2])
def test_logaddexp_of_distant_values(conceal, function):
    compare(conceal, function, on_grid(-1000, 0.5, 80), on_grid(3, 1, -2), atol=1e-5)


LOSSES = {
    "BCELoss": nn.BCELoss(reduction="none"),
    "weighted": lambda p, y: functional.binary_cross_entropy(
        p[:, None], y[:, None], torch.full((1,), 3.0).double()
    ),
    "written out": lambda p, y: -(y * (p + 1e-8).log() + (1 - y) * (1 - p + 1e-8).log()).mean(),
    "clamped": lambda p, y: -(y * (q := p.clamp(1e-7, 1 - 1e-7)).log() + (1 - y) * (1 - q).log()),
}


@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_of_a_sigmoid(conceal, name):
    logits = on_grid(-30, -20, -15, -12, -1, 0, 3, 12, 15, 20, 30).repeat(2)
    labels = (torch.arange(22) < 11).double()

    def loss(x):
        return LOSSES[name](x.sigmoid(), labels if type(x) is torch.Tensor else conceal(labels))

    compare(conceal, loss, logits, rtol=2e-3, atol=1e-5)


def test_cross_entropy_of_probabilities(conceal):
    labels = on_grid(1, 1, 0, 0.25, 1, 0, 0, 0)
    compare(conceal, lambda p: functional.binary_cross_entropy(p, labels), NEAR_THE_ENDS, rtol=1e-5)


@pytest.mark.parametrize(
    ("function", "outside", "saturated"),
    [
        (torch.log, 0, -100),
        (torch.log, -1, -100),
        (torch.sqrt, -4, 0),
        (torch.rsqrt, 0, 1024),
        (torch.reciprocal, 0, 2**20),
        (lambda x: x**-2, 0, 2**20),
        (lambda x: (x + 3) / x, 0, 0),
        (torch.exp, 1e9, 2**42 * math.exp(-1e-3)),
    ],
)
def test_a_value_outside_the_domain_warns_on_processes(on_processes, function, outside, saturated):
    x = on_processes(on_grid(outside, 2))
    result, inside = function(x), function(on_grid(2)).item()
    with pytest.warns(sy.RangeWarning, match="outside the domain"):
        assert_close(plain(result), on_grid(saturated, inside), rtol=3e-6, atol=3e-6)
    with pytest.warns(sy.RangeWarning, match="outside the domain"):
        assert_close(
            plain(torch.where(x == 2, result, -1)), on_grid(-1, inside), rtol=3e-6, atol=3e-6
        )


@pytest.mark.parametrize("inverse", [torch.reciprocal, torch.rsqrt, lambda x: (1 / x) ** 2])
def test_a_masked_product_with_an_inverse_of_zero_does_not_overflow(on_processes, inverse):
    x = on_processes(on_grid(0, 1))
    with pytest.warns(sy.RangeWarning, match="outside the domain"):
        result = plain(torch.where(x > 0, (x * 1e9 + 3) * inverse(x), 0))
    assert_close(result, on_grid(0, 1e9), rtol=3e-6, atol=0)


def test_the_gradient_of_a_zero_row_times_its_inverse_root(conceal):
    rows = on_grid(0, 0, 3, -4).view(2, 2)
    compare(conceal, lambda x: x * (x.pow(2).sum(1, True) + 1e-12).rsqrt(), rows, atol=1e-5)


def test_a_probability_out_of_bounds_warns_on_processes(on_processes):
    for p, y in (1.5, 1), (0.5, -1):
        loss = functional.binary_cross_entropy(on_processes(on_grid(p)), on_processes(on_grid(y)))
        with pytest.warns(sy.RangeWarning, match="run from 0 to 1"):
            plain(loss)


def test_llamas_gradients(on_processes):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=2, **sizes)
    exact, tokens = LlamaForCausalLM(config).double(), torch.randint(50, (2, 6))
    model, hidden = on_processes(exact.copy()), on_processes(tokens)
    exact(tokens, labels=tokens).loss.backward()
    model(hidden, labels=hidden).loss.backward()
    pairs = zip(model.parameters(), exact.parameters(), strict=True)
    assert max(relative_error(plain(ours.grad), theirs.grad) for ours, theirs in pairs) < 0.002


@pytest.mark.parametrize("size", [0.01, 1e4, 2e5, 1e8])
def test_clipping_large_gradients(conceal, size):
    def clipped(x):
        weights = torch.zeros_like(x).requires_grad_()
        (weights * x).sum().backward()
        nn.utils.clip_grad_norm_([weights], 0.1)
        norms = x.norm(dim=1)
        factors = (
            (0.5 / (norms + 1e-6)).clamp(0, 1),
            torch.minimum(torch.ones_like(norms), 3 / norms),
            torch.where(norms > 2, 2 / norms, 1.0),
        )
        summed = torch.einsum("i,i...", factors[0], x.clamp(-1e6, 1e6)).expand(2, 2)
        return torch.stack([weights.grad, summed, *(x * each[:, None] for each in factors)])

    x = on_grid(0.6 * size, -0.8 * size, size, size).view(2, 2)
    # A factor has 40 bits, and is within two units.
    compare(conceal, clipped, x, gradients=False, atol=3e-6 + size * 3 * 2.0**-39)


@pytest.mark.parametrize("epsilon", [1e-5, 1e-7, 1e-12])
def test_a_small_constant_in_both_sides_of_a_quotient(conceal, epsilon):
    def dice(p, t):
        return (2 * (p * t).sum(1) + epsilon) / (p.sum(1) + t.sum(1) + epsilon)

    p, t = on_grid(0, 0, 0.5, 0.25, 0, 3e-6).view(3, 2), on_grid(0, 0, 1, 0, 0, 0).view(3, 2)
    compare(conceal, dice, p, t, gradients=False)
    compare(conceal, lambda p: p.clamp(min=epsilon) / (p + 2 * epsilon), p, gradients=False)


def test_shares_of_a_total_that_is_below_a_step(conceal):
    logits = on_grid(-20, -21, -19, 0, 1, -3).view(2, 3)
    share_of = lambda x: x / x.sum(1, True)  # noqa: E731
    compare(conceal, lambda x: share_of(x.sigmoid()), logits, gradients=False, atol=1e-5)


def test_a_small_constant_lasts_through_a_choice(conceal):
    def logs(p, y):
        chosen = torch.where(p == 0, 1e-8, p), p.masked_fill(p == 0, 1e-12)
        return torch.stack([torch.xlogy(y, p + 1e-8), *map(torch.log, chosen)])

    compare(conceal, logs, on_grid(0, 0, 0.5, 1e-5), on_grid(1, 0, 1, 0.5), gradients=False)


@pytest.mark.parametrize("function", [torch.log2, torch.log10])
def test_logarithms_to_other_bases(conceal, function):
    compare(conceal, function, spread(UNIT, 1e9).abs(), rtol=3e-6)


def test_adamax_with_large_gradients(conceal):
    results, slopes = [], on_grid(1e6, -4e5, 30, 1e-3, 0)
    for place in conceal, torch.clone:
        weights = nn.Parameter(place(torch.ones_like(slopes)))
        optimizer = torch.optim.Adamax([weights], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (weights * place(slopes)).sum().backward()
            optimizer.step()
        results.append(plain(weights))
    assert_close(*results, rtol=0, atol=1e-4)


def test_a_variance_below_zero_in_a_loss_gives_a_warning(on_processes):
    x = on_processes(on_grid(0.5, 1))
    plain(functional.gaussian_nll_loss(x, x, x))
    with pytest.warns(sy.RangeWarning, match="variance is below zero"):
        plain(functional.gaussian_nll_loss(x, x, x - 0.75))


@pytest.mark.parametrize(
    "loss",
    [
        lambda z: (z.softmax(1) + 1e-8).log(),
        lambda z: z.softmax(1).clamp(min=1e-12).log(),
        lambda z: (1 - z.softmax(1) + 1e-10).log(),
        lambda z: (z.t().softmax(0).t()[:, 0] + 1e-9).log(),
        lambda z: ((z - 20).exp().sum(1) + 1e-10).log(),
        lambda z: ((z - 18).exp() + 1e-8).log(),
        lambda z: (z - 20).exp()[:, 0] / ((z - 20).exp().sum(1) + 1e-8),
    ],
)
def test_the_tails_of_softmax_and_exp(conceal, loss):
    logits = on_grid(0, 16, 1, 0, 0.5, -0.5, -3, 2, 21, 4, 4, -30).view(4, 3)
    compare(conceal, loss, logits, rtol=1e-5, atol=2e-5)
