"""Masks, however they are written, and the order of values of any size."""

import math

import pytest
import torch
from support import check, plain, quietly, reals
from torch.nn import functional

import hushtorch as sy

LOWEST = [torch.finfo(each).min for each in (torch.float16, torch.float32, torch.float64)]
FINITE = [-1e4, -1e9, -9e15, -1e30, *LOWEST]
KEEP = torch.tensor([[1, 0, 1, 1, 0, 1], [0, 0, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1]]).bool()


def written(x, keep, c):
    """The scores, masked in one way after another."""
    added = torch.zeros_like(x).masked_fill(~keep, c)
    yield x.masked_fill(~keep, c)
    yield torch.where(keep, x, torch.full_like(x, c)) / 0.05
    yield torch.where(keep, x, c) / math.sqrt(512)
    yield (x + added + added) / 0.7
    y = x.clone()
    y[~keep] = c
    yield y
    yield x + torch.full_like(x, c).triu(3)
    yield functional.pad(x[:, :4], (1, 1), value=c)
    if math.isfinite(c):
        ones = x.detach() * 0 + keep if c == -9e15 else keep.double()  # A whole number can hold it.
        yield x + (1 - ones) * c
        yield x * keep + c * (ones - 1).abs()
    if math.isfinite(c) and c != -9e15:
        yield x - (~keep).double() * -c
        yield x + (keep.long() - 1).double() * -c


@pytest.mark.parametrize("c", [-math.inf, *FINITE])
@pytest.mark.parametrize("is_secret", [False, True])
def test_every_way_to_write_a_mask(share, c, is_secret):
    def results(x, keep=KEEP):
        scores = torch.stack(list(written(x, keep, c)))
        logs = scores.log_softmax(-1)[..., 2:3]
        values, indices = scores.sort(-1, descending=True)
        smooth = torch.cat(
            [scores.softmax(-1), logs, scores.logsumexp(-1, True), values[..., :3]], -1
        )
        return smooth, *scores.max(-1), scores.argmax(-1), indices[..., :3], *scores.topk(2)

    # A temperature of 0.05 multiplies the gradient's errors by 20, and 11 masks add to it.
    check(results, share, reals(3, 6), *[KEEP] * is_secret, units=4, grad_units=200)


@pytest.mark.parametrize("c", [-math.inf, -1e9, -1e30, LOWEST[1]])
@pytest.mark.parametrize("is_secret", [False, True])
def test_attention(share, c, is_secret):
    def attend(query, key, keep=KEEP):
        mask = torch.where(keep, 0.0, c).double()
        both = [functional.scaled_dot_product_attention(query, key, key, m) for m in (mask, keep)]
        return torch.stack(both)

    check(attend, share, reals(3, 4), reals(6, 4), *[KEEP] * is_secret, units=16, grad_units=64)


@pytest.mark.parametrize("c", [-math.inf, -1e9, LOWEST[1]])
@pytest.mark.parametrize("is_secret", [False, True])
def test_attention_to_a_row_that_is_all_masked(share, c, is_secret):
    keep = torch.tensor([[0, 0, 0], [1, 0, 1]]).bool()

    def attend(query, key, keep=keep):
        mask = torch.where(keep, 0.0, c).double()
        both = [functional.scaled_dot_product_attention(query, key, key, m) for m in (mask, keep)]
        return torch.stack(both)

    check(attend, share, reals(2, 4), reals(3, 4), *[keep] * is_secret, units=16, grad_units=64)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"attn_mask": KEEP}])
@pytest.mark.parametrize("key_heads", [4, 2])
def test_attention_and_its_gradient_for_each_sample_under_vmap(share, options, key_heads):
    def loss(query, key, value):
        result = functional.scaled_dot_product_attention(
            query, key, value, enable_gqa=key_heads < 4, **options
        )
        return (result * torch.linspace(-1, 2, 5)).sum()

    each_sample = torch.vmap(torch.func.grad_and_value(loss, (0, 1, 2)))
    inputs = [torch.randn(2, 1, h, n, 5).double() for h, n in [(4, 3), *[(key_heads, 6)] * 2]]
    (*got, got_loss), (*expected, expected_loss) = (
        [*gradients, value]
        for gradients, value in (each_sample(*map(share, inputs)), each_sample(*inputs))
    )
    torch.testing.assert_close(plain(got_loss), expected_loss, atol=1e-4, rtol=0)
    torch.testing.assert_close([*map(plain, got)], expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("c", [-math.inf, -1e30, LOWEST[1]])
def test_a_filled_element_equals_its_constant(hide, c):
    def tests(x):
        x = x.masked_fill(~KEEP, c)
        return x == c, x != c, x > c, x <= c

    check(tests, hide, reals(3, 6), units=0)


def test_infinity_masks_a_minimum(hide):
    check(lambda x: x.masked_fill(~KEEP, math.inf).min(1), hide, reals(3, 6, spread=1e8), units=0)
    with pytest.raises(sy.RangeError, match="stands in"):
        hide(torch.full((3, 6), 1e10)).masked_fill(~KEEP, math.inf)


def test_limits_beyond_the_range_change_nothing(hide):
    limits = torch.tensor([-math.inf, -1e20, 0.5, 1e30, math.inf], dtype=torch.float64)

    def limited(x):
        low, high = limits.clamp(max=0.5), limits.clamp(min=0.5)
        return x.clamp(-1e30, 1e20), x.maximum(low), x.minimum(high), x < limits, x > limits

    check(limited, hide, reals(8, 5, spread=1e11), units=0)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: x * -1e30,
        lambda x: x * -1e15,
        lambda x: x - 1e20,
        lambda x: x + torch.tensor([-1e20, -1.5e20]),
    ],
)
def test_a_huge_constant_that_is_no_mask_is_an_error(hide, misuse):
    with pytest.raises(sy.RangeError):
        misuse(hide(torch.tensor([1.0, 0.3])))


def test_a_huge_factor_gives_the_true_product_where_it_fits(hide):
    x = torch.tensor([2.0**-20, -(2.0**-10)], dtype=torch.float64)
    assert torch.equal(plain(hide(x) * -1e13), x * -1e13)


@pytest.mark.parametrize("count", [1, 2, 13])
@pytest.mark.parametrize("descending", [False, True])
@quietly
def test_sorting_is_stable_for_any_values(share, count, descending):
    choices = torch.tensor([1 - 2**62, -(2**61), -1, 0, 2**40, 2**62 - 2, 2**62 - 1])
    whole = choices[torch.randint(len(choices), (count, 4))]
    for x in whole, (whole // 2**10).clamp(min=1 - 2**52).double() / 2**10, (whole > 0).long():
        expected = x.sort(dim=0, descending=descending, stable=True)
        for hidden in [share(x)] + [share(x).sign().relu()] * bool(x.max() == 1 and x.min() == 0):
            for ours, theirs in zip(hidden.sort(0, descending), expected, strict=True):
                assert torch.equal(plain(ours), theirs)
        for k in {1, min(3, count), count}:
            for ours, theirs in zip(share(x).topk(k, 0, descending), expected, strict=True):
                assert torch.equal(plain(ours), theirs[:k])


def test_the_top_of_masked_logits(ann, ben, dee):
    x, is_masked = reals(4096, spread=10), torch.rand(4096) < 0.5
    logits, mask = (each.share(ann, ben, crypto_provider=dee) for each in (x, is_masked))
    expected = x.masked_fill(is_masked, -math.inf)
    for scores in logits.masked_fill(mask, -math.inf), logits + mask.double() * LOWEST[1]:
        for ours, theirs in zip(scores.topk(2), expected.topk(2), strict=True):
            assert torch.equal(plain(ours), theirs)
        order = plain(scores[:64].argsort(descending=True))
        assert torch.equal(expected[order], expected[:64].sort(descending=True).values)
        torch.testing.assert_close(
            plain((scores / 0.1).softmax(0)), (expected / 0.1).softmax(0), rtol=0, atol=3e-6
        )


@pytest.mark.parametrize("is_secret", [False, True])
def test_scores_that_are_too_large_for_a_mask_give_a_warning(share, is_secret):
    keep = torch.tensor([True, False])
    keep = share(keep) if is_secret else keep
    high, low = (share(torch.tensor([7.7e10, 1e12], dtype=torch.float64) * s) for s in (1, -1))
    for masked in (
        high + torch.where(keep, 0.0, -math.inf),
        high + (1 - keep.double()) * -1e30,
        low.masked_fill(~keep, -math.inf),
    ):
        with pytest.warns(sy.RangeWarning, match="too large for its mask"):
            plain(masked.argmax())
    assert plain(high.masked_fill(~keep, -math.inf).argmax()) == 0


def test_scores_that_were_masked_before_give_none(share):
    x, keep = share(reals(3, 6)), share(KEEP)
    x[:, 0] = -math.inf
    again = (torch.cat([x, x]) / 0.5)[:3].masked_fill(~keep, -1e30)
    assert plain((again + torch.where(keep, 0.0, -math.inf)).argmax(1)).min() > 0


@pytest.mark.parametrize("c", [-1e13, -1e15, -1e18])
def test_a_whole_mask_times_a_constant_that_a_whole_number_holds(hide, c):
    def weights(x, keep):
        drop = (~keep).double()
        return (x + drop * c).softmax(1), (x - (drop.t() * -c).t()).softmax(1)

    check(weights, hide, reals(3, 6), KEEP, units=4)
    assert torch.equal(plain(hide(KEEP).double() * c), KEEP.double() * c)


@pytest.mark.parametrize("c", [-math.inf, math.inf, -1e30])
def test_finding_and_replacing_infinity(share, c):
    def tests(x):
        filled = x.masked_fill(~KEEP, c)
        added = x + torch.where(KEEP, 0.0, min(c, -c)).double()
        kinds = torch.isinf, torch.isfinite, torch.isneginf, torch.isposinf
        found = [each(y) for each in kinds for y in (filled, added)]
        replaced = [filled.nan_to_num(0, 7, -2), added.nan_to_num(neginf=0)] * math.isinf(c)
        return *found, *replaced, filled == math.inf, filled < math.inf, added > -math.inf

    check(tests, share, reals(3, 6), units=0)


def test_large_data_is_not_infinite(hide):
    tests = lambda x: (x == -math.inf, x.isinf(), x > -math.inf, x.nan_to_num(0, 0, 0))  # noqa: E731
    check(tests, hide, reals(20, spread=2e9), units=0)


def test_a_stand_in_that_cannot_be_told_from_data_gives_a_warning(share):
    x, times = share(reals(3, 6)), torch.tensor(1.7e9, dtype=torch.float64)
    high, low = x.masked_fill(~KEEP, math.inf), x.masked_fill(~KEEP, -math.inf)
    with pytest.warns(sy.RangeWarning, match="may or may not"):
        plain((low / 3).isinf())
    for result in high.minimum(share(times)), high < 1.7e9, low.maximum(-times):
        with pytest.warns(sy.RangeWarning, match="too large for its mask"):
            plain(result)


@pytest.mark.parametrize("c", [-math.inf, -1e30, LOWEST[1]])
def test_a_masked_element_against_other_huge_numbers(hide, c):
    def tests(x):
        both = x.masked_fill(~KEEP, c), x + torch.where(KEEP, 0.0, c).double()
        return [each for y in both for t in (-1e20, -1e50) for each in (y < t, y > t)]

    check(lambda x: tuple(tests(x)), hide, reals(3, 6), units=0)
