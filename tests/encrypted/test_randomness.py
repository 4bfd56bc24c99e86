"""Torch's random ops and distributions on shares: each is secret, or is refused."""

import contextlib

import pytest
import torch
from scipy import stats
from support import plain, sharer
from torch import distributions as d
from torch import nn
from torch.nn import functional

import hushtorch as sy

FALSE_ALARM = 1e-9
COUNT = 3000
PAIR, FACTOR = torch.tensor([0.5, 1.0]), torch.tensor([[1.0, 0], [0.5, 1]])

OPS = {
    "rand_like": torch.rand_like,
    "rand_like of integers": lambda x: torch.rand_like(x.long(), dtype=torch.float64),
    "randn_like": lambda x: torch.randn_like(x.view(3, -1).t()),
    "randint_like": lambda x: torch.randint_like(x, -3, 7),
    "randint_like of integers": lambda x: torch.randint_like(x.long(), 7),
    "random_": lambda x: x.byte().random_(),
    "uniform_": lambda x: x.uniform_(-3, 1000),
    "normal_": lambda x: x.normal_(3, 1e7),
    "normal_ of a constant": lambda x: torch.empty_like(x).normal_(0, 1e-3),
    "normal_ of a view": lambda x: x[::2].normal_(),
    "exponential_": lambda x: x.exponential_(3),
    "log_normal_": lambda x: x.log_normal_(),
    "geometric_": lambda x: x.geometric_(0.2),
    "bernoulli": lambda x: torch.bernoulli(x * 0.3),
    "bernoulli with out": lambda x: torch.bernoulli(x * 0.3, out=x),
    "bernoulli_ of a constant": lambda x: torch.empty_like(x).bernoulli_(0.2),
    "bernoulli_ of a plain p": lambda x: x.bool().bernoulli_(torch.full(x.shape, 0.2)),
    "normal of a mean": lambda x: torch.normal(x, 2.0),
    "normal of a std": lambda x: torch.normal(1.0, x * 3),
    "normal of a plain std": lambda x: torch.normal(x, torch.full(x.shape, 2.0), out=x * 0),
    "gumbel_softmax": lambda x: functional.gumbel_softmax(x.view(-1, 2) * PAIR * 3)[:, 0],
    "rrelu": lambda x: functional.rrelu(-x, training=True),
    "xavier_uniform_": lambda x: nn.init.xavier_uniform_(nn.Parameter(x.view(30, -1))),
    "kaiming_normal_": lambda x: nn.init.kaiming_normal_(nn.Parameter(x.view(30, -1))),
}
DISTRIBUTIONS = {
    "Normal": lambda x: d.Normal(x, 2),
    "Normal of a scale": lambda x: d.Normal(0, x),
    "Uniform": lambda x: d.Uniform(0, x * 3),
    "Laplace": lambda x: d.Laplace(x, 2),
    "Laplace of a scale": lambda x: d.Laplace(0, x),
    "Bernoulli": lambda x: d.Bernoulli(logits=x),
    "Exponential": lambda x: d.Exponential(x * 2),
    "LogNormal": lambda x: d.LogNormal(x, 1),
    "HalfNormal": lambda x: d.HalfNormal(x),
    "Gumbel": lambda x: d.Gumbel(x, 2),
    "Weibull": lambda x: d.Weibull(x, 2),
    "Geometric": lambda x: d.Geometric(x * 0.3, validate_args=False),
    "MultivariateNormal": lambda x: d.MultivariateNormal(x * PAIR, scale_tril=FACTOR),
    "a shared covariance": lambda x: d.MultivariateNormal(
        x * PAIR, x * (FACTOR @ FACTOR.T), validate_args=False
    ),
    "Categorical": lambda x: d.Categorical(logits=x * PAIR),
    "Categorical of weights": lambda x: d.Categorical(x * torch.tensor([3.0, 0, 900, 700])),
    "OneHotCategorical": lambda x: d.OneHotCategorical(logits=x * PAIR),
    "Multinomial": lambda x: d.Multinomial(4, x * PAIR),
    "a mixture": lambda x: d.MixtureSameFamily(d.Categorical(x * PAIR), d.Normal(x * PAIR * 9, 1)),
    "RelaxedBernoulli": lambda x: d.RelaxedBernoulli(1.0, x * 0.3),
    "RelaxedOneHotCategorical": lambda x: d.RelaxedOneHotCategorical(
        torch.tensor(1.0), logits=x * PAIR, validate_args=False
    ),
}
NO_DRAW, PLAIN_NOISE = "no secret draw of this kind", "drew its noise from torch's generator"
REFUSED = [
    (NO_DRAW, lambda x: d.Cauchy(x, 1)),
    (NO_DRAW, lambda x: d.Gamma(2, x)),
    (NO_DRAW, lambda x: d.StudentT(3, x)),
    (NO_DRAW, lambda x: d.Beta(x, 2)),
    (NO_DRAW, lambda x: d.Poisson(x)),
    (NO_DRAW, lambda x: d.Binomial(5, x / 2)),
    (PLAIN_NOISE, lambda x: d.MultivariateNormal(PAIR, scale_tril=x * FACTOR)),
    (PLAIN_NOISE, lambda x: d.RelaxedBernoulli(x, 0.3)),
    (PLAIN_NOISE, lambda x: d.Pareto(x, 3)),
    (PLAIN_NOISE, lambda x: d.Normal(nn.Parameter(torch.zeros(())), x).expand((2,))),
    (PLAIN_NOISE, lambda x: d.TransformedDistribution(d.Normal(0, 1), d.AffineTransform(x, 1))),
    (PLAIN_NOISE, lambda x: d.MixtureSameFamily(d.Categorical(PAIR), d.Normal(x * PAIR, 1))),
    ("until a test passes", lambda x: d.VonMises(x, 1)),
    ("validate_args=False", lambda x: d.Geometric(x / 2)),
]


def require_secret_and_as_in_torch(draw, share, ones):
    expected, x = draw(ones.clone()).detach(), share(ones)
    before = torch.get_rng_state()
    drawn = draw(x)
    assert torch.equal(torch.get_rng_state(), before)
    assert isinstance(drawn, sy.SharedTensor)
    assert (drawn.dtype, drawn.shape) == (expected.dtype, expected.shape)
    samples = (each.double().flatten() for each in (plain(drawn), expected))
    assert stats.ks_2samp(*samples, method="asymp").pvalue > FALSE_ALARM


@pytest.mark.parametrize("name", OPS)
def test_an_op_draws_in_secret(share, name):
    require_secret_and_as_in_torch(OPS[name], share, torch.ones(COUNT))


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_a_distribution_draws_in_secret(share, name):
    make = DISTRIBUTIONS[name]
    for method in ["sample", "rsample"][: 1 + make(torch.ones(())).has_rsample]:
        require_secret_and_as_in_torch(
            lambda x, method=method: getattr(make(x), method)((COUNT // 2,)), share, torch.ones(())
        )


@pytest.mark.parametrize(("problem", "make"), REFUSED)
def test_any_other_is_refused(share, problem, make):
    with pytest.raises(sy.HushError, match=problem):
        made = make(share(torch.ones(())))
        made.rsample() if made.has_rsample else made.sample()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("encode", [sharer(3), sharer(2, "fss"), sy.fix_precision])
def test_a_seed_repeats_dropout_and_nothing_else(encode, mode):
    def draws():
        torch.manual_seed(1)
        x = encode(torch.ones(4, 8, 3, 3))
        secret = torch.rand_like(x), torch.bernoulli(x / 2), d.Normal(0, x).rsample()
        dropped = functional.dropout(x), functional.dropout2d(x.clone(), inplace=True)
        return [*map(plain, secret)], [*map(plain, dropped)]

    with mode():
        (first, dropped), (second, _) = draws(), draws()
    assert not any(map(torch.equal, first, second))
    torch.manual_seed(1)
    x = torch.ones(4, 8, 3, 3)
    torch.testing.assert_close(dropped, [functional.dropout(x), functional.dropout2d(x)])


def test_rsample_has_the_gradient_of_its_own_noise(share):
    mean, std = (share(torch.full((50,), each)).requires_grad_() for each in (1.0, 2.0))
    z = d.Normal(mean, std).rsample()
    z.sum().backward()
    assert torch.equal(plain(mean.grad), torch.ones(50))
    torch.testing.assert_close(plain(std.grad), (plain(z) - 1) / 2, atol=1e-5, rtol=0)


def test_outside_a_sampler_a_shared_tensor_has_a_plain_device(share):
    x = share(torch.ones(2))
    assert type(x.device) is torch.device and type(x.new([1.0])) is torch.Tensor
    assert type(torch.broadcast_tensors(torch.ones(2), x)[0]) is torch.Tensor


def test_an_end_that_would_break_a_logarithm_is_never_drawn():
    x = sy.fix_precision(torch.ones(5000), precision_bits=6)
    assert [*plain(d.Uniform(x * 0, x).sample()).aminmax()] == [2**-6, 1 - 2**-5]
    assert plain(x.clone().exponential_()).min() == 2**-6
    assert plain(x.clone().uniform_(1e-7 - 1, 1)).abs().max() == 1 - 2**-6


def test_a_generator_is_warned_of(share):
    with pytest.warns(UserWarning, match="ignores its generator"):
        torch.randn_like(share(torch.ones(2)), generator=torch.Generator())


@pytest.mark.parametrize(
    ("error", "problem", "draw"),
    [
        (sy.RangeError, "outside", lambda x: torch.bernoulli(x * 2)),
        (sy.RangeError, "outside", lambda x: x.bernoulli_(torch.tensor(2.0))),
        (sy.RangeError, "below zero", lambda x: torch.normal(0, -x)),
        (sy.RangeError, "narrower range", lambda x: x.long().random_()),
        (sy.RangeError, "narrower range", lambda x: x.uniform_(0, 1e30)),
        (sy.RangeError, "overflow", lambda x: x.normal_(0, 1e15)),
        (sy.RangeError, "no deviation", lambda x: x.normal_(0, float("inf"))),
        (sy.UnsupportedError, "pass a dtype", lambda x: torch.rand_like(x.long())),
        (sy.PrivacyError, "until a test passes", nn.init.trunc_normal_),
        (sy.PlacementError, "plain tensor", lambda x: torch.ones(9).bernoulli_(x)),
        (RuntimeError, "from", lambda x: x.uniform_(1, 0)),
        (RuntimeError, "from", lambda x: torch.randint_like(x, 3, 3)),
        (RuntimeError, "std", lambda x: x.normal_(0, -1)),
        (ValueError, "constraint", lambda x: d.Normal(0, -x)),
    ],
)
def test_bad_arguments(share, error, problem, draw):
    with pytest.raises(error, match=problem):
        draw(share(torch.ones(9)))


def test_on_real_workers_a_bad_argument_is_told_at_the_reveal(cluster):
    ann, ben, _, dee = cluster
    x = torch.ones(COUNT).share(ann, ben, crypto_provider=dee)
    assert stats.kstest(plain(d.Normal(x, 2).rsample()), "norm", (1, 2)).pvalue > FALSE_ALARM
    assert plain(torch.bernoulli(x)).all() and not plain(torch.bernoulli(x - 1)).any()
    with pytest.warns(sy.RangeWarning, match="outside"):
        plain(torch.bernoulli(x * 2))
    with pytest.warns(sy.RangeWarning, match="below zero"):
        plain(d.Normal(0, -x).sample())


def test_preprocessing_covers_draws(share):
    x = share(torch.full((99,), 0.5))

    def step():
        return torch.randn_like(x), torch.bernoulli(x), d.Laplace(x, 1).sample()

    sy.preprocess(step, times=2)
    with sy.traffic() as sent:
        first, second = step(), step()
    assert sent.dealer_bytes == 0
    assert not any(map(torch.equal, map(plain, first), map(plain, second)))


class Noisy(nn.Module):
    def forward(self, x):
        return d.Normal(x, 1).rsample() + torch.rand_like(x) * torch.bernoulli(x.sigmoid())


def test_a_dry_run_has_the_cost_of_the_draws_and_the_error_of_the_arithmetic(share):
    x = torch.randn(64, 4)
    (layer,) = sy.dry_run(Noisy(), x).layers
    shared = share(x)
    with sy.traffic() as sent:
        Noisy()(shared)
    assert layer.error < 1e-5
    assert layer.rounds == sent.rounds


def test_a_pointer_to_shares_never_has_plain_noise(trio):
    alice, bob, carol = trio
    at_owner = torch.ones(9).send(alice).fix_precision()
    with pytest.raises(sy.UnsupportedError, match="one worker cannot"):
        torch.rand_like(at_owner)
    assert set(functional.dropout(at_owner).get().float_precision().tolist()) <= {0, 2}
    pointer = at_owner.share(alice, bob, crypto_provider=carol)
    assert plain(torch.randn_like(pointer).get()).std() > 0
    with pytest.raises(sy.UnsupportedError, match=PLAIN_NOISE):
        d.Normal(pointer, 1, validate_args=False).rsample()
