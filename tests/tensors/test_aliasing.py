"""Views and in-place ops behave as they do in torch."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_matches, check, plain, reals, sharer

import hushtorch as sy

VIEWS = [
    lambda x: x,
    lambda x: x.transpose(0, -1),
    lambda x: x[1:],
    lambda x: x[..., ::2],
    lambda x: x[None],
    lambda x: x.data,
    lambda x: x.detach(),
]
WRITES = [
    lambda x: x.add_(1),
    lambda x: x.mul_(-2),
    lambda x: x.sub_(x.sum()),
    lambda x: x.relu_(),
    lambda x: x.zero_(),
    lambda x: x.fill_(0.25),
    lambda x: x.copy_(torch.arange(x.shape[-1])),
    lambda x: x.clamp_(-1, 1),
    lambda x: x.masked_fill_(x > 0, 3),
    lambda x: torch.neg(x.clone(), out=x),
]
STEPS = st.tuples(st.lists(st.sampled_from(VIEWS), max_size=3), st.sampled_from(WRITES))


@given(st.lists(STEPS, max_size=4), st.sampled_from([sy.fix_precision, sharer(2)]), st.booleans())
def test_writes_through_any_view_reach_every_alias(steps, hide, starts_constant):
    def program(x):
        x = torch.ones_like(x) if starts_constant else x.clone()
        alias, snapshot = x.t(), x.clone()
        for views, write in steps:
            target = x
            for view in views:
                target = view(target)
            assert write(target) is target
        return x, alias, snapshot

    check(program, hide, reals(5, 4), units=0)


def test_assignment_by_index(hide):
    def program(x, y):
        x = x.clone()
        x[0] = 1.5
        x[1, 1:] = y[:3]
        x[2] += y
        x[x < -1] = 0.5
        x[[3, 4], [0, 1]] = y[2:]
        x[torch.tensor([False, False, False, False, True])] *= 2
        return x

    check(program, hide, reals(5, 4), reals(4), units=0, grad_units=0)


def test_a_repeated_index_keeps_one_whole_value(share):
    x, values = share(torch.zeros(2)), torch.arange(100_000.0) / 1000
    x[torch.zeros(100_000, dtype=torch.int64)] = share(values)
    assert plain(x).tolist() == pytest.approx([values[-1].item(), 0])


def test_in_place_reshapes(hide):
    check(lambda x: x.clone().t_().unsqueeze_(0).squeeze_(2) + 1, hide, reals(1, 4), units=0)


def test_results_have_torchs_strides(hide):
    x = reals(2, 3, 4, 5)
    for function in [
        lambda x: x.permute(2, 0, 3, 1) * 2,
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x.mT.clone(),
        lambda x: x[:, 1].expand(3, 2, 4, 5) + 0,
    ]:
        assert function(hide(x)).stride() == function(x).stride()
        check(function, hide, x, units=0)


def test_setting_data_rebinds_the_values(hide):
    x, y = reals(3), reals(3)
    weight = hide(x).requires_grad_()
    weight.data.sub_(hide(y))
    assert_matches(weight, x - y, units=0)
    weight.data = weight.data - 2 * hide(y)
    assert_matches(weight, x - 3 * y, units=0)
    weight.data = y
    assert_matches(weight, y, units=0)
    assert weight.requires_grad


def test_inference_mode(hide):
    x, weight = reals(2, 3, 4), reals(5, 4)
    hidden = hide(x), hide(weight)
    with torch.inference_mode():
        result = torch.nn.functional.linear(*hidden).flatten(1)[0].softmax(0)
        result += hide(x)[0, 0, 0]
    expected = (x @ weight.t()).flatten(1)[0].softmax(0) + x[0, 0, 0]
    assert_matches(result, expected, units=3)


def test_autograd_still_notices_a_changed_input(hide):
    x = hide(reals(3)).requires_grad_()
    y = x + 1
    z = (y * y).sum()
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.backward()


def test_the_source_tensor_is_not_aliased(hide):
    x = torch.arange(3)
    hidden = hide(x)
    x += 1
    plain(hidden).add_(1)
    assert plain(hidden).tolist() == [0, 1, 2]
