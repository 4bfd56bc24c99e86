"""Each op's results and gradients against float64 torch. Tolerances are in units of 2^-20."""

import pytest
import torch
from support import assert_matches, check, plain, reals
from torch.nn import functional

PUBLIC = torch.tensor([[0.5, -2.0, 3.25, 0.0]], dtype=torch.float64)
ORDER = torch.tensor([2, 0, 2, 1])
MASK = torch.tensor([True, False, True, True])


def cases(table):
    return pytest.mark.parametrize("function", table.values(), ids=table.keys())


@cases(
    {
        "add": lambda x, y: x + y,
        "sub": lambda x, y: torch.sub(x, y, alpha=3),
        "numbers": lambda x, y: 2 - x * 3 + (-y) - 0.5,
        "public": lambda x, y: (PUBLIC - x) + y * MASK,
        "maximum": torch.maximum,
        "minimum": torch.minimum,
        "where": lambda x, y: torch.where(x > y, x, y),
        "where-number": lambda x, y: torch.where(MASK, x, 2.0) + y,
        "masked_fill": lambda x, y: x.masked_fill(x[0] < 0, -1.5) + y,
        "relu": lambda x, y: (x + y).relu(),
        "relu-in-place": lambda x, y: (x + y).relu_(),
        "relu-transposed": lambda x, y: (x + y).mT.relu(),
        "abs": lambda x, y: (x - y).abs(),
        "clamp": lambda x, y: x.clamp(-0.5, 0.25) + y.clamp(min=0) + y.clamp(max=0.5),
        "sum": lambda x, y: x.sum((0, -1)) + y.sum() + x.sum(2, keepdim=True),
        "max-dim": lambda x, y: x.max(1).values + y.min(0, keepdim=True).values,
        "cat": lambda x, y: torch.cat([x[0], y.expand(3, 4), PUBLIC], 0),
        "stack": lambda x, y: torch.stack([x[1], x[0] + y], -1),
        "slices": lambda x, y: x[1, ::2, 1:] + y[-1],
        "reshape": lambda x, y: x.permute(2, 0, 1).reshape(8, 3) + y.t(),
        "split": lambda x, y: x.split(3, 2)[1] + x.unbind(0)[1].chunk(4, 1)[2] + y,
        "diagonal": lambda x, y: (x + y).diagonal(1, 1, 2),
        "index": lambda x, y: x[:, ORDER, ORDER] + y[[0, 1, 1, 2], 0],
        "index_select": lambda x, y: (x + y).index_select(2, ORDER),
        "public-mask": lambda x, y: (x + y)[..., MASK],
        "gather": lambda x, y: (x + y)[0].gather(0, ORDER[None]),
        "flip-roll-repeat": lambda x, y: x.flip(0, 2).roll(1, 1) + y.repeat(2, 1, 4),
        "pad": lambda x, y: functional.pad(x + y, (1, -1, 0, 2), value=0.5),
        "new": lambda x, y: x + y.new_tensor([1, 2, 3, 4]) + y.new([2]) + y.new_ones(4) - y,
        "tril": lambda x, y: (x + y).tril(),
    }
)
def test_exact_ops(function, hide):
    check(function, hide, reals(2, 3, 4), reals(3, 1), units=0, grad_units=0)


@cases(
    {
        "mul": lambda x, y: x * y,
        "square": lambda x, y: x**2 + y.square(),
        "cube": lambda x, y: (x / 2) ** 3 + y**0 + y**1,
        "fraction": lambda x, y: x * 0.3 - y / 7,
        "public": lambda x, y: x * PUBLIC + y / (PUBLIC + 1.5),
        "mean": lambda x, y: x.mean(0) + y.mean() + x.mean((0, 2))[:, None],
        "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.5),
        "lerp": lambda x, y: torch.lerp(x, y, 0.25),
        "leaky_relu": lambda x, y: functional.leaky_relu(x + y, 0.1),
        "matmul": lambda x, y: x.mT @ y,
        "bmm": lambda x, y: x @ x.mT + y,
        "mv-dot": lambda x, y: x[0].t() @ y[:, 0] + y[:, 0] @ y[:, 0],
        "public-matmul": lambda x, y: x @ PUBLIC.t() + PUBLIC[:, :3] @ y,
        "einsum": lambda x, y: torch.einsum("abc,bd->dca", x, y),
        "addmm": lambda x, y: torch.addmm(y, x[0], x[1].t(), beta=0.5, alpha=-2),
    }
)
def test_rounded_ops(function, hide):
    # Up to 8 roundings are summed into one element of y's gradient, and then scaled a little.
    check(function, hide, reals(2, 3, 4).clamp(-2, 2), reals(3, 1), units=5, grad_units=12)


def test_division_by_a_secret(hide):
    divisors = torch.logspace(-3, 3, 200, dtype=torch.float64).mul(2**20).round() / 2**20
    divisors[::2] *= -1
    x = reals(200)
    for got, expected in [
        (hide(x) / hide(divisors), x / divisors),
        (2 / hide(divisors), 2 / divisors),
    ]:
        torch.testing.assert_close(plain(got), expected, rtol=3e-6, atol=2**-19)
    check(torch.div, hide, x, reals(200).abs() + 1, units=8, grad_units=16)


@cases(
    {
        "order": lambda x, y: (x < y, x <= y, x > y, x >= y, x == y, x != y),
        "numbers": lambda x, y: (x < 1, x <= 0.5, x > 0, x == 1, x == 0.5, x != -1, x >= -1.5),
        "beyond-range": lambda x, y: (x < 1e30, x > float("-inf"), x == 1e30, x < 1e-9, x > -1e-9),
        "public": lambda x, y: (x < PUBLIC, x >= PUBLIC, x == PUBLIC),
        "logic": lambda x, y: ((x > 0) & (y > 0), (x > 0) | MASK, (x > 0) ^ (y > 0), ~(x > 0)),
        "truth": lambda x, y: (x.bool(), x.logical_not(), x.logical_and(y), (x > 0) + (y > 0)),
        "any-all": lambda x, y: ((x > 1).any(1), (x > -2).all(0), x.any(), x.all()),
        "counts": lambda x, y: ((x == y).sum(), (x > y).sum(1), x.sign(), x.isnan()),
        "first-wins": lambda x, y: (x.argmax(), x.argmax(0), x.argmin(1, True), *x.max(0)),
        "mixed": lambda x, y: (x * 2 + y.long(), x.long() * y, (x / 2).double(), x.int() - 1),
    }
)
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_ops_with_ties(function, dtype, hide):
    check(function, hide, *torch.randint(-2, 3, (2, 7, 4)).to(dtype), units=0)


def test_a_cast_to_an_integer_rounds_toward_zero(hide):
    x = torch.cat([reals(200, spread=5), torch.tensor([0, 1, -1, 2**-20, 1 - 2**-20, 2**-20 - 3])])
    check(torch.Tensor.long, hide, x, units=0)


def test_a_float_equals_the_number_that_it_was_made_from(hide):
    x = torch.tensor([0.1, 1000.1, 0.3])
    check(lambda x: (x == 0.1, x == 1000.1, x > 0.3, x >= 0.3), hide, x, units=0)


@pytest.mark.parametrize("shape", [(), (1,), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors(shape, hide):
    check(lambda x: ((x * x + 1).relu(), x.sum(), x > 0), hide, reals(*shape), grad_units=3)


def test_scalars_reduce_to_themselves(hide):
    check(lambda x: (x.mean(), x.max(), x.argmax(), x.sum(0), x.softmax(0)), hide, reals())


def test_extremes_are_exact_and_ties_divide_their_gradient(hide):
    def extremes(x):
        return x.amax((0, 2)) + x.amin((0, -1)) + x.max() + x.min()

    check(extremes, hide, reals(2, 3, 4), units=0, grad_units=4)
    check(extremes, hide, reals(2, 3, 4).sign(), units=0, grad_units=4)


def test_second_derivatives(hide):
    x = reals(5)
    hidden = hide(x).requires_grad_()
    (slope,) = torch.autograd.grad((hidden**3).sum(), hidden, create_graph=True)
    slope.sum().backward()
    assert_matches(hidden.grad, 6 * x, units=4)


def test_counting_correct_predictions(hide):
    scores, target = reals(50, 10), torch.randint(10, (50,))
    predicted = hide(scores).argmax(1, keepdim=True)
    correct = 0
    for _ in range(2):
        correct += predicted.eq(hide(target.float()).view_as(predicted)).sum()
    assert plain(correct).item() == 2 * (scores.argmax(1) == target).sum().item()
