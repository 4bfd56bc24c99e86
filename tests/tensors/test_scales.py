"""Small factors keep their digits, and cost no range."""

import pytest
import torch
from support import UNIT, assert_matches, plain, reals, relative_error

import hushtorch as sy


@pytest.mark.parametrize("factor", [1e-7, -3e-5, 1 / 3, 1e-2, 123.456, 2.0**-9])
def test_a_constant_factor_keeps_its_digits(hide, factor):
    x = reals(1000)
    assert relative_error(plain(hide(x) * factor), x * factor) < 1e-5
    assert relative_error(plain(hide(x).mul_(factor)), x * factor) < 1e-5
    assert relative_error(plain(hide(x) * factor / factor), x) < 1e-5


def test_a_large_value_divides_to_the_last_unit(hide):
    salaries = reals(100, spread=1e9)
    assert_matches(hide(salaries) / 3, salaries / 3, units=2)


def test_each_element_of_a_public_divisor_keeps_its_digits(hide):
    spreads = torch.tensor([1e5, 0.1, 3.0], dtype=torch.float64)
    x = reals(200, 3) * spreads
    assert (plain(hide(x) / spreads) - x / spreads).abs().max() < 8 * UNIT


def test_scaled_down_values_keep_the_whole_range_of_a_product(hide):
    x = reals(50, spread=1e8).clamp(-1.9e8, 1.9e8)
    scaled = hide(x) / 1e5
    assert relative_error(plain(scaled * scaled), (x / 1e5) ** 2) < 1e-12
    weights = reals(50, 3, spread=10)
    assert relative_error(plain(scaled @ hide(weights)), x / 1e5 @ weights) < 1e-9


def test_a_mean_taken_by_hand_can_be_squared(hide):
    x = reals(100_000) + 1000
    mean = hide(x).sum() / len(x)
    assert_matches(mean * mean, x.mean() ** 2)


def test_a_product_with_a_tiny_value_keeps_its_digits(hide):
    x, y = reals(1000), reals(1000)
    assert relative_error(plain((hide(x) * 1e-7) * hide(y)), x * 1e-7 * y) < 1e-4


def test_averaging_again_and_again_does_not_overflow(hide):
    x = reals(40) + 100
    hidden = hide(x)
    for _ in range(30):
        hidden = hidden.sum().expand(40) / 40
    assert_matches(hidden, x.mean().expand(40))


def test_a_tiny_term_adds_to_a_huge_one(hide):
    tiny, huge = reals(10), reals(10, spread=1e8)
    assert_matches(hide(tiny) * 1e-7 + hide(huge), tiny * 1e-7 + huge, units=2)


def test_a_large_value_can_be_written_among_tiny_ones(hide):
    x = hide(reals(3)) * 1e-7
    x[0] = 1e9
    assert plain(x)[0] == 1e9


def test_a_tiny_value_keeps_its_sign(hide):
    x = reals(100)
    assert torch.equal(plain(hide(x) * 1e-4 > 0), x > 0)


@pytest.mark.parametrize("bits", [10, 16, 24])
def test_different_precisions_combine(share, bits):
    x, y = (reals(20) * 1024).round() / 1024, reals(20)
    ours, theirs = share(x.fix_precision(precision_bits=bits)), share(y)
    for function in torch.add, torch.mul, torch.lt, torch.maximum, lambda x, y: torch.cat([x, y]):
        assert_matches(function(ours, theirs), function(x, y))
    assert ours.add_(theirs).precision_bits == bits


def test_fewer_bits_give_more_range(share):
    x = share(torch.tensor([50_000.0], dtype=torch.float64).fix_precision(precision_bits=10))
    assert plain(x * x).item() == 2.5e9


@pytest.mark.parametrize("digits", [0, 1, 3, 5, 8])
def test_precision_fractional_gives_at_least_those_digits(digits):
    x = torch.rand(1000, dtype=torch.float64)
    assert (x.fix_precision(digits).float_precision() - x).abs().max() <= 0.5 * 10**-digits


@pytest.mark.parametrize(
    "dtype",
    [torch.float16, torch.bfloat16, torch.float32, torch.int64, torch.uint8, torch.bool],
)
def test_a_round_trip_keeps_the_dtype(share, dtype):
    x = torch.arange(6).view(2, 3).t().to(dtype)
    revealed = share(x).get()
    assert type(revealed) is (sy.FixedTensor if dtype.is_floating_point else torch.Tensor)
    torch.testing.assert_close(revealed.float_precision(), x, rtol=0, atol=0)


def test_a_local_fixed_tensor_mixes_with_a_shared_one(share):
    x, y = reals(4), reals(4)
    assert_matches(share(x) * y.fix_precision() + y.fix_precision(), x * y + y, units=2)
