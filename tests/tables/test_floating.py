"""Secret floating point, against float64."""

import pytest
import torch
from support import sharer

import hushtorch as sy
from hushtorch.tables import floating
from hushtorch.tables.floating import MANTISSA, Floating
from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.value import EXACT, Format


@pytest.fixture
def share():
    return lambda tensor: sharer(2)(tensor)._read_encoded()


@pytest.fixture
def secret(share):
    def secret(numbers):
        fraction, bits = torch.frexp(numbers)
        exponent = bits.long().div(4, rounding_mode="floor") - 14
        mantissa = torch.ldexp(fraction, bits - 4 * exponent).long()
        return floating.normalise(share(mantissa), share(exponent))

    return secret


def plain(x):
    if not isinstance(x, Floating):
        return x.peek()
    x = x.canonical()
    parts = [
        each.backend.peek(each.buffer.handle, each.layout) for each in (x.mantissa, x.exponent)
    ]
    return floating.decode(*parts)


def numbers(*shape, seed=0, spread=12):
    generator = torch.Generator().manual_seed(seed)
    x, size = torch.randn(2, *shape, dtype=torch.float64, generator=generator)
    return x * 10 ** (spread * size)


def close(got, expected, rtol):
    torch.testing.assert_close(plain(got), expected, rtol=rtol, atol=0)


def test_arithmetic_keeps_its_digits_at_any_size(secret):
    a, b = numbers(60), numbers(60, seed=1)
    a[:3], b[2:5] = torch.tensor([0, 1, 0]), torch.tensor([0, -16, 2.0**-40])
    x, y = secret(a), secret(b)
    close(x, a, 0)
    close(x + y, a + b, 1e-14)
    close(x - y, a - b, 1e-14)
    close(x * y, a * b, 1e-14)
    close(x * 0.3 + 1e-9, a * 0.3 + 1e-9, 1e-14)
    close(x / y, (a / b).nan_to_num(0, 0, 0), 1e-12)
    close(x.power(0.5), a.abs().sqrt(), 3e-7)
    close(x[3:].power(-1.5), a[3:].abs() ** -1.5, 5e-7)
    torch.testing.assert_close(plain(abs(x)[3:].log()), a[3:].abs().log(), rtol=0, atol=2e-7)


def test_exp(share):
    x = torch.linspace(-300, 300, 101, dtype=torch.float64)
    close(Floating.exp(share(x)), x.exp(), 1e-8)


def test_sums_and_products_of_matrices(secret, share):
    a, b = numbers(5, 4, spread=1).abs() * 1e9, numbers(4, 3, seed=1, spread=1).abs() * 1e-14
    groups = torch.rand(5, 2, generator=torch.Generator().manual_seed(0)) < 0.6
    close(secret(a).sum(0), a.sum(0, keepdim=True), 1e-14)
    close(secret(a).sums_over(share(groups)), groups.T.double() @ a, 1e-12)
    close(secret(a) @ secret(b), a @ b, 1e-11)
    both = Floating.concatenate([secret(a).blocked(0)[:4], secret(b)], 1)
    close(both, torch.cat([a[:4], b], 1), 1e-11)


def test_a_column_comes_from_its_two_words(share):
    x = torch.rand(9, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 1
    x *= torch.tensor([0, -1e-6, 50, 2e18])
    fraction = share(((x - x.round()) * 2.0**56).long()).read_as(MANTISSA)
    close(Floating.of_parts(share(x.round().long()), fraction), x, 1e-10)


def test_fixed_point_is_right_or_refused(secret):
    x = torch.tensor([0, -3.25, 1e-9, 1e12], dtype=torch.float64)
    torch.testing.assert_close(plain(secret(x).fixed(Format(20, 20))), x, rtol=0, atol=1e-6)
    with pytest.raises(sy.RangeError, match="Scale it down"):
        secret(x * 2).fixed(Format(20, 20))


def test_what_is_revealed_of_a_number_does_not_tell_how_it_came_about(share):
    mantissas, exponents = torch.tensor([3, 3 << 40, 0, 0]), torch.tensor([0, -10, 5, -7])
    x = Floating(primitives.compact(share(mantissas)).read_as(EXACT), share(exponents)).canonical()
    assert plain(x.mantissa).tolist() == [3 << 52, 3 << 52, 0, 0]
    assert plain(x.exponent).tolist() == [-13, -13, 0, 0]
