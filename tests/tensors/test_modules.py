"""Modules are converted in place, whole or not at all."""

import copy

import pytest
import torch
from support import assert_matches, plain, reals
from torch import nn

import hushtorch as sy


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
        self.second.weight = self.first.weight
        self.second.bias.requires_grad_(False)
        self.register_buffer("shift", torch.ones(3))
        self.register_buffer("calls", torch.tensor(7))

    def forward(self, x):
        return self.second(self.first(x)) + self.shift


def test_a_round_trip_keeps_identity_ties_flags_and_gradients(share):
    model = Tied()
    model(torch.ones(3)).sum().backward()
    before, parameters = copy.deepcopy(model.state_dict()), list(model.parameters())
    gradient = model.first.weight.grad.clone()

    assert share(model.fix_precision()) is model
    assert all(type(each) is sy.SharedTensor for each in model.state_dict().values())
    assert all(isinstance(each, nn.Parameter) for each in parameters)
    assert type(model.first.weight.grad) is sy.SharedTensor

    assert model.get().float_precision() is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert [type(each) for each in parameters] == [nn.Parameter] * 3
    assert [vars(each) for each in parameters] == [{}] * 3
    assert [each.requires_grad for each in parameters] == [True, True, False]
    assert model.second.weight is model.first.weight
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=1e-6)
    torch.testing.assert_close(model.first.weight.grad, gradient, rtol=0, atol=1e-6)


def test_live_views_graphs_and_weak_references_are_no_obstacle(share):
    model = nn.LSTM(2, 2)
    view, (output, _) = model.weight_ih_l0.t(), model(torch.ones(1, 2))
    values = view.detach().clone()
    share(model)
    assert type(model.weight_ih_l0) is sy.SharedTensor
    assert torch.equal(view, values)
    assert model.decrypt()(torch.ones(1, 2))[0].allclose(output, atol=1e-5)


def test_a_model_trains_after_being_shared_under_a_live_graph(share):
    model = nn.Linear(2, 1)
    earlier = model(torch.ones(2))
    share(model)(share(torch.full((2,), 3.0))).backward()
    assert plain(model.weight.grad).tolist() == [[3, 3]]
    assert earlier.grad_fn is not None


def test_a_parameters_hooks_survive(share):
    model = nn.Linear(2, 1)
    model.bias.register_hook(lambda grad: grad * 5)
    share(model)(torch.ones(2)).backward()
    assert plain(model.bias.grad).item() == 5


def test_one_bad_weight_leaves_the_whole_module_as_it_was(trio):
    model = Tied()
    model.shift[0] = torch.nan
    with pytest.raises(sy.RangeError, match="NaN"):
        model.share(*trio)
    assert all(type(each) is nn.Parameter for each in model.parameters())


def test_deepcopy_double_and_load_state_dict(hide):
    model, other, x = nn.Linear(3, 2), nn.Linear(3, 2), reals(3)
    expected = copy.deepcopy(model).double()(x)
    duplicate = hide(model).copy().double()
    model.load_state_dict(other.state_dict())
    assert_matches(model.weight, other.weight)
    assert isinstance(duplicate.weight, nn.Parameter)
    assert_matches(duplicate(hide(x)), expected, units=5)


def test_encrypt_and_decrypt(trio):
    alice, bob, dealer = trio
    x = reals(3)
    hidden = x.encrypt(workers=[alice, bob], crypto_provider=dealer, requires_grad=True)
    assert hidden.requires_grad
    assert torch.equal(hidden.decrypt(), x)
    assert torch.equal(hidden.decrypt(), x)
    model = nn.Linear(2, 2).encrypt(protocol="mpc", workers=[alice, bob], precision_fractional=4)
    assert model.weight.precision_bits == 14
    assert type(model.decrypt().weight) is nn.Parameter


def test_get_frees_the_shares_and_a_copy_does_not(trio):
    alice, bob, dealer = trio
    x = torch.ones(2, 3).share("alice", bob, crypto_provider="carol")
    assert x.copy().get().float_precision().sum() == 6
    assert [each.shape for each in alice._objects.values()] == [(2, 3)]
    x.get()
    assert alice._objects == bob._objects == dealer._objects == {}

    model = nn.Linear(2, 2).share(alice, bob)
    assert alice.object_count() == 2
    model.get()
    assert alice.object_count() == 0


def test_printing_shows_the_shape_and_the_holders(trio):
    alice, bob, dealer = trio
    x = torch.full((2, 3), 0.625).share(bob, alice, crypto_provider=dealer)
    place = "held by 'alice' and 'bob' (dealer: 'carol')"
    expected = f"SharedTensor(shape=(2, 3), dtype=torch.float32, {place})"
    assert str(x) == f"{x}" == expected
    assert "0.625" in repr(x.get())
    assert "freed" in repr(x)


def test_a_large_running_variance_is_no_cause_for_a_warning(hide):
    norm, x = nn.BatchNorm1d(1).double().eval(), 100 * reals(5, 1)
    norm.running_var.fill_(1e4)
    expected = norm(x)
    assert_matches(hide(norm)(hide(x)), expected, units=8)
