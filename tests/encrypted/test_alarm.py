"""On real processes, an overflow raises at the reveal, and nothing else does."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import hushtorch as sy

WRAP = 2.0**12
"""Its square is 2^64 at 40 fractional bits, which the ring cannot tell from zero."""


@pytest.fixture(params=[2, 3], ids="{}-holders".format)
def holders(request, cluster):
    return cluster[: request.param]


@pytest.fixture
def share(cluster):
    return sharing(cluster[:2], cluster)


def sharing(holders, cluster):
    def share(values):
        if not isinstance(values, nn.Module | torch.Tensor):
            is_real = torch.tensor(values).is_floating_point()
            values = torch.tensor(values, dtype=torch.float64 if is_real else None)
        return sy.share(values, *holders, crypto_provider=cluster[3])

    return share


def overflows(match="overflow"):
    return pytest.raises(sy.RangeError, match=match)


def with_entries(entries):
    matrix = torch.zeros(6, 6, dtype=torch.float64)
    for place, value in entries.items():
        matrix[place] = value
    return matrix


PATTERNS = {
    "single": {(2, 3): 5000.0},
    "equal in a row": {(2, 3): 5000.0, (2, 4): 5000.0},
    "equal in a column": {(1, 3): 5000.0, (2, 3): 5000.0},
    "opposite": {(2, 3): 5000.0, (2, 4): -5000.0},
    "opposite in a square": {(0, 0): WRAP, (0, 1): -WRAP, (1, 0): -WRAP, (1, 1): WRAP},
    "exactly wrapping": {(2, 3): WRAP},
    "wrapping by a power of two": {(2, 3): 2.0**41},
}
PRODUCTS = {
    "mm": lambda x, eye, share: x @ share(eye),
    "mm, public": lambda x, eye, share: x @ (eye + 2.0**-20),
    "bmm": lambda x, eye, share: x[:, None] @ share(eye).expand(6, 6, 6),
    "convolution": lambda x, eye, share: functional.conv1d(x[..., None], share(eye[..., None])),
    "mul": lambda x, eye, share: x * share(eye.diag() * 2**20),
    "mul, public": lambda x, eye, share: x * (eye.diag() * 2**20 + torch.arange(6) / 2),
    "mul, a number": lambda x, eye, share: x * 2**32,
    "sum": lambda x, eye, share: (x.clamp(-WRAP, WRAP) * 2**29).expand(8, 6, 6).sum(0),
}


@pytest.mark.parametrize("product", PRODUCTS)
def test_every_pattern_of_overflow_is_caught_and_named(product, holders, cluster):
    share = sharing(holders, cluster)
    for entries in PATTERNS.values():
        eye = torch.eye(6, dtype=torch.float64) * WRAP
        with overflows(rf"aten\.{product.split(',')[0]}\b"):
            PRODUCTS[product](share(with_entries(entries)), eye, share).decrypt()


@pytest.mark.parametrize(
    "overflow",
    [
        lambda share: share([2**32, 1]) * share([2**32, 1]),
        lambda share: share([[2**61]]) @ share([[2**61]]),
        lambda share: share([2**50]) + 0.5,
        lambda share: share([2.2e6]) * share([2.2e6]),
        lambda share: sum(share([4e12]) for _ in range(5)),
        lambda share: (share([4e12]) + share([1e12])) / 3,
        lambda share: (share([4e12]) + share([4e12]) + share([4e12])) > 0,
        lambda share: share([1e12] * 20).cumsum(0),
        lambda share: share([1e12] * 20).mean(),
        lambda share: share([1e10]) * 1000.5,
        lambda share: share([1e7, -1e7]).var(),
        lambda share: share([1e12, 0.0]).index_add(0, torch.zeros(20).long(), share([1e12] * 20)),
        lambda share: functional.batch_norm(share([[4e12]]), share([-4e12]), share([1.0])),
        lambda share: functional.layer_norm(share([1e9, -1e9]), [2]),
    ],
)
def test_other_overflows_are_caught(share, overflow):
    with overflows():
        overflow(share).decrypt()


@pytest.mark.parametrize(
    ("work", "inputs"),
    [
        (torch.matmul, ([[4e12, -4e12, 3.0]], [[1e12], [1e12], [2.0]])),
        (torch.matmul, ([[4e12, 1.0]] * 50, [[2.0**-20], [-1.0]])),
        (torch.matmul, ([[2**61, 2**61, 1]], [[2**61], [-(2**61)], [7]])),
        (torch.mul, ([4e12, -2e6, 2.0**-20, 0.0], [1.0, 2e6, 4e12, 4e12])),
        (lambda x: x.sum(), ([4e12, -4e12] * 100 + [5.0],)),
        (lambda x, y: (x + y - x - y + x - x + y) / 4, ([2e12], [-2e12])),
        (lambda x: x * 1000.5, ([3e9, -1.0],)),
        (lambda x, y: torch.maximum(x, y), ([4e12, -4e12], [-4e12, 4e12])),
    ],
)
def test_a_result_in_range_raises_nothing_however_large_its_terms(share, work, inputs):
    secrets = [*map(share, inputs)]
    expected = work(*(each.decrypt() for each in secrets))
    for _ in range(5):
        assert_close(work(*secrets).decrypt(), expected, rtol=1e-15, atol=2e-6)


def test_products_and_their_gradients_have_a_tensors_range(share):
    plain = torch.tensor([[1.5e6, -2e3, 0.25], [-2e6, 1e9, 4e12]], dtype=torch.float64)
    x = share(plain).requires_grad_()
    (product := x[0] * x[1]).backward(upstream := plain.new_tensor([1e6, -1e3, 0.5]))
    assert_close(product.decrypt(), plain.prod(0), rtol=1e-15, atol=2e-6)
    assert_close(x.grad.decrypt(), plain.flip(0) * upstream, rtol=1e-15, atol=2e-6)


@pytest.fixture
def wrong(share):
    ages = share(torch.full((5000,), 58.0))
    return ages[None] @ ages[:, None].expand(5000, 2)


@pytest.mark.parametrize(
    "later",
    [
        torch.relu,
        torch.argmax,
        torch.sigmoid,
        lambda x: x > 0,
        lambda x: x - x,
        lambda x: x.clone().refresh(),
        lambda x: torch.zeros_like(x).copy_(x)[0, 1],
        lambda x: x.sort().indices,
    ],
)
def test_the_alarm_follows_the_data(wrong, later):
    with overflows("aten.mm"):
        later(wrong).decrypt()


def test_other_values_and_the_cluster_are_unaffected(share):
    x = share([[3000.0, 3000.0]])
    bad, good = x @ x.t(), x @ share([[1.0], [2.0]])
    for _ in range(2):
        with overflows("Standardise"):
            bad.get()
        assert good.decrypt().item() == 9000 and x.decrypt().tolist() == [[3000, 3000]]
    assert bad.copy_(good).get().float_precision().item() == 9000


def test_a_layer_leaves_its_input_to_be_checked(share):
    x = share([[4e12]])
    functional.batch_norm(total := x + x + x, torch.zeros(1).double(), torch.ones(1).double())
    with overflows():
        total.decrypt()


def test_an_input_too_near_the_limit_to_be_checked_gets_a_warning(share):
    with pytest.warns(sy.RangeWarning, match="near the limit"):
        x = share([4.39e12])
    with overflows():
        (x + x + 3e10).decrypt()


def test_the_alarm_outlasts_a_save(share, wrong, cluster, tmp_path):
    x = share([[2.0, 4e12]])
    saved = {"wrong": wrong, "right": x[:, :1] @ x[:, :1], "unchecked": x + x + x}
    sy.save(saved, "run", folder=tmp_path)
    loaded = sy.load("run", workers=cluster[:2], folder=tmp_path)
    with overflows("aten.mm"):
        loaded["wrong"].relu().decrypt()
    with overflows():
        loaded["unchecked"].decrypt()
    assert loaded["right"].decrypt().item() == 4


@pytest.mark.parametrize("recipient", [0, 2, 3], ids=["a holder", "another", "the dealer"])
def test_a_reveal_to_a_worker_raises_too(share, wrong, cluster, recipient):
    with overflows("aten.mm"):
        wrong.reveal_to(cluster[recipient])
    x = share([[3.0]])
    assert (x @ x).reveal_to(cluster[recipient]).get().item() == 9


def test_training_that_diverges_raises_and_check_tells_it_early(share):
    x = torch.randn(32, 3) * 100
    model, inputs, targets = share(nn.Linear(3, 1)), share(x), share(x.sum(1, keepdim=True))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sy.check(model, inputs)
    for _ in range(6):
        optimizer.zero_grad()
        functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
    with sy.traffic() as sent, overflows("learning rate"):
        sy.check(inputs, model)
    assert sent.bytes < 2000
    with overflows():
        model.weight.decrypt()


def test_an_optimizer_may_multiply_by_public_tensors(share):
    rates = torch.tensor([0.3, 1.7], dtype=torch.float64)

    class PerWeight(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= weight.grad * rates

    weights = [share([1.0, 2.0]).requires_grad_() for _ in range(3)]
    for weight in weights:
        weight.grad = share([1.0, -1.0])
    PerWeight(weights).step()
    assert_close(torch.stack(weights).decrypt(), rates.new([[0.7, 3.7]] * 3), rtol=0, atol=2e-6)


def test_the_alarm_works_with_preprocessing_and_no_dealer(share):
    x = share([[3000.0, 3000.0]])
    sy.preprocess(lambda: x @ x.t())
    with sy.traffic() as sent, overflows():
        (x @ x.t()).decrypt()
    assert sent.dealer_bytes == 0


def test_bounds_spare_the_checks_that_cannot_fail(share):
    x, y = share(torch.randn(1000)), share(torch.randn(1000))
    small, bits = x.sigmoid(), x > 0

    def cost(work):
        with sy.traffic() as sent:
            work()
        return sent.bytes + sent.dealer_bytes

    assert cost(lambda: (x + y - 1, small.sum(), bits.sum(), small * 1000)) == 0
    assert cost(lambda: small * small) < 50_000 < 150_000 < cost(lambda: x * y)
