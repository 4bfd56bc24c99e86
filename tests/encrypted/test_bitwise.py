"""AND, OR, XOR and NOT of integers, against torch's own."""

import operator

import pytest
import torch
from support import plain, quietly, sharer

import hushtorch as sy

GATES = pytest.mark.parametrize("gate", [operator.and_, operator.or_, operator.xor])
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]


def integers(dtype, count=30):
    """Of every size, with the ends of the range."""
    if dtype is torch.bool:
        return torch.arange(count) % 3 == 0
    low, high = max(torch.iinfo(dtype).min, 1 - 2**62), min(torch.iinfo(dtype).max, 2**62 - 1)
    drawn = torch.randint(low, high, (count - 4,)) >> torch.randint(high.bit_length(), (count - 4,))
    return torch.cat([torch.tensor([low, high, 0, max(low, -1)]), drawn]).to(dtype)


def require_equal(got, expected):
    assert got.dtype == expected.dtype and torch.equal(plain(got), expected)


@GATES
@quietly
def test_over_the_whole_range(hide, gate):
    x, y = integers(torch.int64)[:, None], integers(torch.int64)
    for left, right in (hide(x), hide(y)), (hide(x), y), (x, hide(y)):
        require_equal(gate(left, right), gate(x, y))


@GATES
@quietly
@pytest.mark.parametrize("first", DTYPES)
def test_every_pair_of_dtypes(share, gate, first):
    for second in DTYPES:
        x, y = integers(first, 9)[:, None], integers(second, 9)
        require_equal(gate(share(x), share(y)), gate(x, y))
        require_equal(gate(share(x), y), gate(x, y))


@GATES
@quietly
@pytest.mark.parametrize("dtype", DTYPES)
def test_with_a_number(share, gate, dtype):
    x = integers(dtype)
    for number in True, 0, 1, -1, 6, 255, -256, 2**40 + 5:
        require_equal(gate(share(x), number), gate(x, number))
    require_equal(gate(5, share(x)), gate(5, x))


@quietly
def test_a_mask_may_use_all_64_bits(share):
    x = integers(torch.int64)
    for mask in 2**63 - 1, -(2**63) + 5:
        require_equal(share(x.abs()) & mask, x.abs() & mask)
    for use in torch.abs, torch.clone, lambda beyond: beyond > 0:
        with pytest.raises(sy.RangeError, match="overflow"):
            plain(use(share(x) ^ 2**63 - 1))


@quietly
@pytest.mark.parametrize("dtype", DTYPES)
def test_not(hide, dtype):
    x = integers(dtype)
    require_equal(~hide(x), ~x)


@quietly
def test_a_chain_of_them_at_the_ends_of_the_range(hide):
    def work(x, y):
        return ((x | y) ^ (x > 0) ^ 3) & ~y | x >> 1 < x

    x, y = integers(torch.int64)[:, None], integers(torch.int64)
    require_equal(work(hide(x), hide(y)), work(x, y))


def test_in_place_and_of_no_elements(hide):
    def work(x, y):
        x &= y
        x[::2] |= 0x50
        x ^= y > 0
        return x.bitwise_not_().bitwise_xor_(y)

    x, y = integers(torch.int32), integers(torch.int16)
    require_equal(work(hide(x.clone()), hide(y)), work(x, y))
    require_equal(hide(x[:0]) & hide(y[:0]), x[:0])


def test_a_result_is_right_in_the_ops_that_trust_its_bound(hide):
    def work(x, y):
        signs = x.sign()
        return torch.stack([(signs ^ y.sign()) < 0, (x | y) < (x & y), ((x & 7) ^ signs) > 3])

    x, y = integers(torch.int32), integers(torch.int8).flip(0)
    require_equal(work(hide(x), hide(y)), work(x, y))


@pytest.mark.parametrize(
    ("work", "rounds", "size"),
    [
        (lambda x, done: x & ~done, 2, 1),
        (lambda x, done: x | done, 2, 1),
        (lambda x, done: x & 255, 6, 50),
        (lambda x, done: x & x.flip(0), 9, 360),
    ],
)
def test_the_cost_follows_the_narrower_operand(work, rounds, size):
    operands = torch.randint(-(2**50), 2**50, (6400,)), torch.rand(6400) < 0.5
    hidden = [*map(sharer(2), operands)]
    with sy.traffic() as sent:
        result = work(*hidden)
    require_equal(result, work(*operands))
    assert sent.rounds == rounds and sent.bytes <= size * 6400


def test_on_every_kind_of_worker_and_dealt_ahead(ann, ben, dee):
    x, y = integers(torch.int64) // 2, integers(torch.int16)
    a, b = (sy.share(each, ann, ben, crypto_provider=dee) for each in (x, y))
    sy.preprocess(lambda: a & b ^ ~b | 9)
    with sy.traffic() as sent:
        result = a & b ^ ~b | 9
        sy.synchronize()
    require_equal(result, x & y ^ ~y | 9)
    assert sent.dealer_bytes == 0


def test_floats_get_torchs_error(share):
    with pytest.raises((RuntimeError, TypeError), match="not implemented"):
        share(torch.ones(2)) & 1
