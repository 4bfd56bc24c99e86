import copy

import pytest
import torch
from support import assert_matches, gradient_errors, plain, reals, relative_error, sharer
from torch import nn
from torch.nn import functional

import hushtorch as sy
from hushtorch import zoo


@pytest.mark.parametrize("holders", [2, 3, 5])
@pytest.mark.parametrize("make", [zoo.network1, zoo.network2])
@pytest.mark.parametrize("loss", [functional.cross_entropy, functional.mse_loss])
def test_gradients_are_within_one_percent(make, loss, holders):
    labels = torch.randint(10, (32,))
    targets = functional.one_hot(labels, 10).float() if loss is functional.mse_loss else labels
    errors = gradient_errors(make(), loss, sharer(holders), torch.randn(32, 1, 28, 28), targets)
    assert max(errors) < 0.01


@pytest.mark.parametrize(("rows", "columns"), [(1_000_000, 1), (1000, 1000)])
def test_gradients_of_a_mean_over_a_million_elements(share, rows, columns):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, columns))
    inputs, targets = torch.randn(rows, 2), torch.randn(rows, columns) + 1
    assert max(gradient_errors(model, functional.mse_loss, share, inputs, targets)) < 1e-3


def small_model():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 3))
    return model.double()


def take_steps(model, optimizer, x, y, steps):
    for _ in range(steps):
        optimizer.zero_grad(set_to_none=False)
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()


def assert_same_weights(model, reference):
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert_matches(ours, theirs, units=30)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9, "weight_decay": 1e-2},
        {"momentum": 0.8, "nesterov": True, "maximize": True},
        {"momentum": 0.9, "dampening": 0.1, "weight_decay": 1e-4, "foreach": True},
    ],
    ids=str,
)
def test_sgd_follows_torch(hide, options):
    x, y, model = reals(40, 4), torch.randint(3, (40,)), small_model()
    reference = copy.deepcopy(model)
    for network, convert in (reference, lambda each: each), (model, hide):
        optimizer = torch.optim.SGD(network.parameters(), lr=0.1, **options).fix_precision()
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        convert(network)
        for _ in range(3):
            take_steps(network, optimizer, convert(x), convert(y), steps=2)
            scheduler.step()
    assert_same_weights(model, reference)


def test_momentum_follows_the_model_into_shares_and_is_never_revealed(share):
    x, y, model = reals(40, 4), torch.randint(3, (40,)), small_model()
    reference = copy.deepcopy(model)
    ours, theirs = (torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (model, reference))
    take_steps(reference, theirs, x, y, steps=6)
    take_steps(model, ours, x, y, steps=2)
    take_steps(share(model), ours, share(x), share(y), steps=2)
    with pytest.raises(sy.PrivacyError, match=r"momentum_buffer.*is still secret"):
        take_steps(model.get().float_precision(), ours, x, y, steps=1)
    take_steps(share(model), ours, share(x), share(y), steps=2)
    assert_same_weights(model, reference)


def test_the_loop_that_pysyfts_users_wrote(hide):
    x, y, model = reals(64, 4), reals(64, 3), small_model()
    reference = copy.deepcopy(model)
    for network, convert in (reference, lambda each: each), (hide(model), hide):
        loss = ((network(convert(x).to("cpu")) - convert(y)) ** 2).sum().refresh() / 64
        loss.backward()
        for parameter in network.parameters():
            parameter.data.sub_(parameter.grad * 0.1)
            parameter.grad *= 0
    assert_same_weights(model, reference)


def test_a_shared_model_on_public_input_and_the_reverse(share):
    x, model = reals(5, 4), small_model()
    expected = model(x).detach()
    assert relative_error(plain(model(share(x))), expected) < 1e-4
    assert relative_error(plain(share(model)(x)), expected) < 1e-4


def test_data_and_model_at_different_precisions(share):
    def hide(each):
        bits = 24 if isinstance(each, nn.Module) else 16
        return share(sy.fix_precision(each, precision_bits=bits))

    x, y = torch.randn(200, 4), torch.randint(3, (200,))
    assert max(gradient_errors(small_model().float(), functional.cross_entropy, hide, x, y)) < 0.01


def test_training_leaves_no_shares_behind(trio):
    alice, bob, dealer = trio
    model, x, y = (
        each.share(alice, bob, crypto_provider=dealer)
        for each in (zoo.digits_cnn(), torch.randn(4, 1, 8, 8), torch.randint(10, (4,)))
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    take_steps(model, optimizer, x, y, steps=3)
    # Each parameter has its value, its gradient and its momentum.
    assert [len(worker._objects) for worker in trio] == [2 + 3 * 6, 2 + 3 * 6, 0]
