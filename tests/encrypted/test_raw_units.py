"""Covariances, norms and regression losses of data that nobody standardised."""

import pytest
import torch
from support import check, plain, reals
from torch.nn import functional
from torch.testing import assert_close

import hushtorch as sy


def people(count):
    """Ages, incomes and a small rate."""
    ages = 45 + reals(count, spread=12)
    return torch.stack([ages, 1000 * ages + reals(count, spread=33_000), reals(count, spread=0.01)])


def compare(function, hide, x, rtol=1e-5, atol=1e-5):
    hidden, x = hide(x).requires_grad_(), x.clone().requires_grad_()
    got, expected = function(hidden), function(x)
    assert_close(plain(got), expected.detach(), rtol=rtol, atol=atol)
    upstream = reals(*expected.shape)
    got.backward(hide(upstream))
    expected.backward(upstream)
    assert_close(plain(hidden.grad), x.grad, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    "function",
    [
        torch.cov,
        torch.corrcoef,
        lambda x: x.cov(correction=0),
        lambda x: x[1].cov(),
        lambda x: (x[1] * 20).cov(),
    ],
)
def test_covariances(share, function):
    compare(function, share, people(500))


@pytest.mark.parametrize("are_secret", [False, True])
def test_weighted_covariances(share, are_secret):
    x, counts, weights = people(200)[:2], torch.randint(5, (200,)), reals(200).abs()
    for options in (
        {"fweights": counts},
        {"aweights": weights},
        {"fweights": counts, "aweights": weights},
    ):
        ours = {name: share(each) if are_secret else each for name, each in options.items()}
        assert_close(plain(share(x).cov(**ours)), x.cov(**options), rtol=1e-5, atol=0)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_one_observation_has_no_covariance(hide):
    with pytest.raises(sy.RangeError, match="so few"):
        hide(torch.ones(2, 1)).cov()


@pytest.mark.parametrize("order", [0.5, 1.5, 3, 6, 20, -1, -2.5])
@pytest.mark.parametrize("size", [0.067, 1e6])
def test_norms_of_other_orders(share, order, size):
    x = (reals(3, 8, spread=size / 10) + size * reals(3, 8).sign()).mul(2**20).round() / 2**20
    if order > 1:
        x[0], x[1, 0] = 0, 0
    compare(lambda x: torch.linalg.vector_norm(x, order, 1), share, x, rtol=1e-4, atol=3e-4)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.norm(6),
        lambda x: torch.dist(x[0], x[1], 6),
        lambda x: functional.pairwise_distance(x[:2], x[2:], 6, eps=0),
        lambda x: torch.cdist(x[:2], x[2:], 6),
    ],
)
def test_distances_of_other_orders(share, function):
    compare(function, share, reals(4, 5, spread=1e4), atol=1e-4)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("loss", "options", "outlier"),
    [
        (functional.mse_loss, {}, 1e6),
        (functional.l1_loss, {}, 1e9),
        (functional.huber_loss, {"delta": 2.5}, 1e9),
        (functional.smooth_l1_loss, {"beta": 0.3}, 1e9),
    ],
)
def test_regression_losses(share, loss, options, outlier, reduction):
    errors = torch.cat([reals(50), reals(50, spread=3e4), torch.tensor([outlier])])
    target = reals(101, spread=1e5)
    compare(lambda x: loss(x, target, reduction=reduction, **options), share, target + errors)


def test_a_mean_squared_error_fits_although_its_squares_do_not(ann, ben, dee):
    x = torch.cat([reals(5000, spread=1e5), torch.tensor([5e7])])
    zeros, data = torch.zeros_like(x), people(5000)
    shared = x.share(ann, ben, crypto_provider=dee)
    assert_close(plain(functional.mse_loss(shared, zeros)), functional.mse_loss(x, zeros))
    shared = data.share(ann, ben, crypto_provider=dee)
    assert_close(plain(shared.cov()), data.cov(), rtol=1e-8, atol=1e-5)
    assert_close(plain(shared.corrcoef()), data.corrcoef(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("bits", [8, 16, 30])
def test_other_precisions(bits):
    x = (reals(2, 50, spread=300) * 256).round() / 256
    fixed = sy.fix_precision(x, precision_bits=bits)
    for function in torch.cov, lambda x: functional.mse_loss(x[0], x[1]):
        assert_close(plain(function(fixed)), function(x), rtol=1e-12, atol=4 * 2.0**-bits)


def test_a_loss_that_does_not_fit_is_an_error(ann, ben, dee):
    for size in 3e6, 2.0**32, 1e12:
        x = torch.full((4,), size).share(ann, ben, crypto_provider=dee)
        with pytest.raises(sy.RangeError, match="overflow"):
            plain(functional.mse_loss(x, torch.zeros(4)))


def test_rms_norm_has_gradients_for_its_input_and_its_weight(share):
    def normalised(x, weight):
        return torch.nn.functional.rms_norm(x, [5], weight, 1e-3)

    check(normalised, share, reals(4, 5), reals(5), units=16, grad_units=64)


@pytest.mark.parametrize("size", [1e-3, 1, 15, 16, 17, 1e3, 1e5, 1e7])
def test_the_norm_of_many_values(share, size):
    x = reals(3, 2000, spread=size)
    for function in lambda x: x.norm(dim=1), lambda x: x.std(1), functional.normalize:
        assert_close(plain(function(share(x))), function(x), rtol=3e-6, atol=3e-6)


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_a_variance_at_a_low_precision(share, bits):
    x = torch.tensor([[1.5, -2, 3], [0.25, 0.5, 0], [1e5, -1e5, 0]], dtype=torch.float64)
    got = plain(share(x.fix_precision(precision_bits=bits)).var(1))
    assert_close(got, x.var(1), rtol=0, atol=4 * 2.0**-bits)


def test_standard_scores_that_a_high_precision_cannot_hold_are_an_error(cluster):
    x = torch.eye(100).fix_precision(precision_bits=30)
    with pytest.raises(sy.RangeError):
        plain(functional.layer_norm(x.share(*cluster[:2], crypto_provider=cluster[3]), (100,)))
