"""Numbers mod 2^128. The last dimension of such a tensor has the low word, then the high word."""

import torch
from torch import Tensor

from hushtorch.ring import native, words

_SIGN = -(2**63)
_HALF = 2**32 - 1


def of(low: Tensor, high: Tensor | None = None) -> Tensor:
    """With no high word, the low one counts as signed."""
    return torch.stack([low, low >> 63 if high is None else high], -1)


def multiply_add_(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Adds the broadcast product to `total`, which is contiguous."""
    if not native.can_run(total):
        return multiply_add_twin(total, left, right)
    factors = (words.buffer(each.expand(total.shape)) for each in (left, right))
    native.kernels.multiply_add(total.numpy(), *factors)
    return total


def multiply_add_twin(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    (a, a_high), (b, b_high) = left.unbind(-1), right.unbind(-1)
    low = total[..., 0] + a * b
    carry = (low ^ _SIGN) < (total[..., 0] ^ _SIGN)
    return total.copy_(of(low, total[..., 1] + _high_word(a, b) + a * b_high + a_high * b + carry))


def subtract_(total: Tensor, term: Tensor) -> None:
    """For flat words, as the dealer shares them."""
    multiply_add_(total.view(-1, 2), term.view(-1, 2), total.new_full((2,), -1))


def total(values: Tensor) -> Tensor:
    """The sum of fewer than 2^30 wide numbers."""
    low, high = values.reshape(-1, 2).unbind(-1)
    lower, upper = (low & _HALF).sum(), (low >> 32 & _HALF).sum()
    return of(low.sum(), high.sum() + (upper + (lower >> 32) >> 32))


def shift_down(values: Tensor, bits: int) -> Tensor:
    """The low word of the floor of `values` / 2^bits, for 1 to 63 bits."""
    low, high = values.unbind(-1)
    return (low >> bits & (1 << 64 - bits) - 1) | high << 64 - bits


def _high_word(a: Tensor, b: Tensor) -> Tensor:
    """Of the product of unsigned words, by long multiplication in halves."""
    a_low, a_high, b_low, b_high = a & _HALF, a >> 32 & _HALF, b & _HALF, b >> 32 & _HALF
    first = a_high * b_low + (a_low * b_low >> 32 & _HALF)
    second = a_low * b_high + (first & _HALF)
    return a_high * b_high + (first >> 32 & _HALF) + (second >> 32 & _HALF)
