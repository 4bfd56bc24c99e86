"""Division with a remainder, shifts and casts, against Python's integers and torch."""

import operator

import pytest
import torch
from support import plain, reals

import hushtorch as sy

TOP = 2**62 - 1
DIVISIONS = {
    "//": operator.floordiv,
    "%": operator.mod,
    "fmod": torch.fmod,
    "trunc": lambda x, d: torch.div(x, d, rounding_mode="trunc"),
}


def of_every_size(count):
    sizes = torch.randint(TOP, (count,)) >> torch.randint(62, (count,))
    return sizes * (torch.randint(2, (count,)) * 2 - 1)


def pairs(count):
    """Random ones, exact multiples and their neighbours, and the ends of the range."""
    x, d = of_every_size(count), of_every_size(count)
    d[d == 0] = 1
    x[::2] = (x - x.fmod(d) + torch.randint(-1, 2, x.shape))[::2]
    ends = torch.tensor([1, 2, 3, 2**30 - 1, 2**58 - 1, 2**58, 2**61, TOP - 1, TOP])
    edges = torch.cartesian_prod(*[torch.cat([ends, -ends])] * 2)
    return torch.cat([x, edges[:, 0]]), torch.cat([d, edges[:, 1]])


@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_division_by_a_number(share, divide):
    for d in 1, -1, 2, 7, -10, 2**20, 2**30 - 1, 10**9 + 7, -(3**30), 2**58 - 1, 2**61, -TOP:
        x = of_every_size(200)
        x = torch.cat([x, x - x.fmod(d), torch.tensor([0, -1, TOP, -TOP, 123456789, 10**8])])
        assert torch.equal(plain(divide(share(x), d)), divide(x, d)), d


@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_division_by_a_tensor(share, divide):
    x, d = pairs(1000)
    assert torch.equal(plain(divide(share(x), share(d))), divide(x, d))
    x, d = x[d.abs() < 2**58], d[d.abs() < 2**58]
    assert torch.equal(plain(divide(share(x), d)), divide(x, d))
    x, d = x[:3, None], d[:4]
    for left, right in (share(x), d), (x, share(d)), (share(x[0, 0]), d), (share(x), share(d[0])):
        expected = divide(
            *(each if type(each) is torch.Tensor else plain(each) for each in (left, right))
        )
        assert torch.equal(plain(divide(left, right)), expected)


@pytest.mark.parametrize("divide", DIVISIONS.values(), ids=DIVISIONS)
def test_division_of_floats(share, divide):
    x = torch.cat([reals(50, spread=spread) for spread in (1, 1e3, 1e6, 1e10)])
    x = torch.cat([x, torch.arange(-8.0, 9)])
    secret, public = reals(len(x), spread=100), torch.linspace(0.11, 3, len(x), dtype=x.dtype)
    for ours, d in [(d, d) for d in (0.1, -0.25, 7, 6.283, 1e9 + 0.1, public)] + [
        (share(secret), secret)
    ]:
        expected = divide(x, d)
        if divide is DIVISIONS["trunc"]:  # Torch rounds the quotient first: 1 / 0.1 gives 10.
            expected = ((x - x.fmod(d)) / d).round()
        torch.testing.assert_close(plain(divide(share(x), ours)), expected, rtol=0, atol=2**-19)


@pytest.mark.parametrize("shift", [operator.rshift, torch.bitwise_right_shift])
def test_shifts_to_the_right(share, shift):
    x, counts = of_every_size(140), torch.arange(-2, 68).repeat(2)
    for count in 0, 1, 31, 61, 62, 63, 64, counts, counts.clamp(0, 40):
        assert torch.equal(plain(shift(share(x), count)), shift(x, count))
    assert torch.equal(plain(shift(share(x), share(counts))), shift(x, counts))
    assert torch.equal(plain(shift(x, share(counts))), shift(x, counts))


@pytest.mark.parametrize("shift", [operator.lshift, torch.bitwise_left_shift])
def test_shifts_to_the_left(share, shift):
    counts = torch.arange(-2, 68)
    x = (of_every_size(70).abs() >> counts.clamp(0, 63)) * (counts % 2 * 2 - 1)
    for left, right in (share(x), counts), (share(x), share(counts)), (x, share(counts)):
        assert torch.equal(plain(shift(left, right)), shift(x, counts))
    with pytest.raises(sy.RangeError, match="overflow"):
        shift(share(torch.tensor(1)), 63)


def test_every_spelling(hide):
    def spellings(x, d):
        y = x.clone()
        y <<= 20
        y //= d
        y >>= 1
        y %= 1000
        y.fmod_(-77).div_(d, rounding_mode="trunc").bitwise_left_shift_(d)
        return y, 100 // d, 100 % d, 1 << d, 999 >> d, x.int() // 3, x.int() % d, (x > 0) % 2

    x, d = torch.tensor([-1000, 0, 1234]), torch.tensor([3, 5, 7])
    for ours, theirs in zip(spellings(hide(x), hide(d)), spellings(x, d), strict=True):
        torch.testing.assert_close(plain(ours), theirs, rtol=0, atol=0)


def test_a_secret_divisor_of_zero_is_reported(hide):
    with pytest.raises(sy.RangeError, match="division by zero"):
        hide(torch.tensor([5, 5])) // hide(torch.tensor([1, 0]))


def test_on_each_kind_of_worker(ann, ben, dee):
    x, d = pairs(200)
    shared_x, shared_d = (each.share(ann, ben, crypto_provider=dee) for each in (x, d))
    assert torch.equal((shared_x % 10).get(), x % 10)
    assert torch.equal((shared_x // 7).get(), x // 7)
    assert torch.equal((shared_x >> 40).get(), x >> 40)
    assert torch.equal((shared_x // shared_d).get(), x // d)
    assert torch.equal((shared_x % (d % 1000 + 1)).get(), x % (d % 1000 + 1))
