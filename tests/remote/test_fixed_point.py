"""Fixed point and sharing on a pointer: the owner does the work."""

import pytest
import torch
from support import UNIT, reals
from torch import nn
from torch.testing import assert_close

import hushtorch as sy


@pytest.mark.parametrize("owner", ["a holder", "the dealer"])
def test_the_script_never_sees_what_an_owner_shares(ann, ben, dee, owner):
    x = reals(300, 200)
    pointer = x.send(ann if owner == "a holder" else dee)
    with sy.traffic() as sent:
        secret = pointer.t().fix_precision().share(ann, ben, crypto_provider=dee).get()
    assert sent.coordinator_bytes < 5000
    assert (type(secret), secret.holders) == (sy.SharedTensor, ("ann", "ben"))
    assert torch.equal(secret.decrypt(), x.t())
    assert torch.equal(pointer.get(), x)


def test_each_holder_gets_noise(trio):
    alice, bob, owner = trio
    pointer, seen = torch.zeros(5000).send(owner), []
    for _ in range(2):
        torch.manual_seed(0)
        secret = pointer.share(alice, bob).get()
        shares = [next(iter(holder._objects.values())) for holder in (alice, bob)]
        assert all(0.45 < (share < 0).float().mean() < 0.55 for share in shares)
        seen.append(shares[0].clone())
        assert not secret.get().float_precision().any()
    assert (seen[0] != seen[1]).all()


def test_integers_stay_exact_and_precision_is_kept(ann, ben, dee):
    big = torch.tensor([2**60 + 1, -3])
    assert torch.equal(big.send(dee).share(ann, ben).get().get(), big)
    fine = torch.ones(1).send(dee).fix_precision(precision_bits=24).share(ann, ben).get()
    assert fine.precision_bits == 24


def test_arithmetic_before_get(ann, ben, dee):
    def function(x):
        y = (x @ x.t() / 3 + torch.ones(4)).relu()
        y[[0, 2]] = x[:2, :1]
        return y.max(1).values * 0.01

    x = reals(4, 3)
    fixed = x.send(dee).fix_precision()
    assert_close(function(fixed).get().float_precision(), function(x), rtol=0, atol=UNIT)
    assert_close(function(fixed).float_precision().get(), function(x), rtol=0, atol=UNIT)
    shared = function(fixed.share(ann, ben, crypto_provider=dee))
    assert shared.location == dee
    assert_close(shared.get().decrypt(), function(x), rtol=0, atol=2 * UNIT)


@pytest.mark.parametrize(
    "overflow",
    [
        lambda x: x + x,
        lambda x: x * 4,
        lambda x: x * 1.7,
        lambda x: x * x,
        lambda x: x.sum(),
        lambda x: x.cumsum(0),
        lambda x: x @ x,
        lambda x: x @ torch.tensor([1.5, 2.0], dtype=torch.float64),
        lambda x: x.index_add(0, torch.tensor([0, 0]), x),
    ],
)
def test_an_overflow_at_the_owner_raises(ann, overflow):
    x = torch.tensor([3.0, 3.0], dtype=torch.float64)
    assert_close(overflow(x.send(ann).fix_precision()).get().float_precision(), overflow(x))
    with pytest.raises(sy.RangeError, match="overflow"):
        overflow((x * 2**40).send(ann).fix_precision()).get()


def test_an_argument_outside_a_domain_at_a_real_owner_warns(cluster):
    x = torch.tensor([4.0, -1.0]).send(cluster[0]).fix_precision()
    with pytest.warns(sy.RangeWarning, match="sqrt"):
        roots = torch.where(x > 0, x.sqrt(), 0)
    assert_close(roots.get().float_precision(), torch.tensor([2.0, 0]))


def test_encoded_tensors_can_be_sent_and_moved(ann, ben, dee):
    x = reals(3)
    assert torch.equal(x.fix_precision().send(ann).move(ben).get().float_precision(), x)
    assert ann.object_count() == 0
    assert torch.equal(x.share(ann, ben).send(dee).get().decrypt(), x)
    assert torch.equal(x.send(ann).send(ben).fix_precision().get().get().float_precision(), x)


def test_a_sent_model_is_shared_with_its_momentum(ann, ben, dee):
    def step(model, optimizer, x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    x, local = torch.randn(5, 3), nn.Linear(3, 2)
    model = local.copy().send(dee)
    ours, theirs = (torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, local))
    step(model, ours, x.send(dee))
    assert model.fix_precision().share(ann, ben).get() is model
    step(model, ours, x.share(ann, ben))
    for _ in range(2):
        step(local, theirs, x)
    assert_close(model.get().float_precision().state_dict(), local.state_dict(), rtol=0, atol=1e-5)


def test_bad_values_are_refused_without_being_shown(ann, ben):
    model = nn.Linear(2, 2)
    nn.init.constant_(model.bias, 7.7e15)
    with pytest.raises(sy.RangeError, match=r"'ann'.*limit") as refusal:
        model.send(ann).fix_precision()
    assert "7.7" not in str(refusal.value)
    assert model.get().bias[0] == 7.7e15
    with pytest.raises(sy.RangeError, match="NaN"):
        torch.tensor([torch.nan]).send(ann).share(ann, ben)
    with pytest.warns(sy.RangeWarning, match="a value on 'ann' is so near the limit"):
        shared = torch.tensor([4.39e12]).send(ann).share(ann, ben)
    with pytest.raises(sy.PlacementError, match="would reveal"):
        shared.float_precision()


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, a, b, c: model.fix_precision(),
        lambda model, a, b, c: model.share(a, b, crypto_provider=c),
        lambda model, a, b, c: model.share(a, b, crypto_provider=c).get(),
        lambda model, a, b, c: model.send(a),
        lambda model, a, b, c: model.get().send(a, b),
    ],
)
def test_an_owners_momentum_follows_without_reaching_the_script(ann, ben, dee, convert):
    model = nn.Linear(5000, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.send(dee).parameters(), lr=1, momentum=0.5)
    model(torch.ones(5000)).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    convert(model, ann, ben, dee)
    with sy.traffic() as sent:
        optimizer.step()
    assert sent.coordinator_bytes < 10_000
    total = model.weight.sum()
    while isinstance(total, sy.RemoteTensor | sy.SharedTensor | list):
        total = total[0] if isinstance(total, list) else total.get()
    assert total.item() == -1.5 * 5000


def test_a_secret_that_was_sent_stays_as_it_is(ann, ben, dee):
    secret = torch.ones(1).share(ann, ben)
    secret.send(dee).add_(1)
    assert secret.decrypt() == 1
