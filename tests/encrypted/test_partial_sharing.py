"""`share(only=...)`, and saving a model that is shared in part."""

import copy

import pytest
import torch
from support import plain
from torch import nn

import hushtorch as sy


class Adapted(nn.Module):
    """A frozen base with tied weights, and a low-rank adapter."""

    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.head.weight = self.base.weight
        self.offset = nn.Buffer(torch.arange(4.0))
        self.requires_grad_(False)
        self.base.lora_a, self.base.lora_b = nn.Linear(4, 2), nn.Linear(2, 4)

    def forward(self, x):
        return self.head(
            (self.base(x) + self.base.lora_b(self.base.lora_a(x))).relu() + self.offset
        )


ADAPTERS = {f"base.lora_{side}.{kind}" for side in "ab" for kind in ("weight", "bias")}


def shared_names(model):
    tensors = model.state_dict(keep_vars=True).items()
    return {name for name, each in tensors if isinstance(each, sy.SharedTensor)}


@pytest.fixture
def partly(trio, tmp_path, monkeypatch):
    monkeypatch.setenv("HUSHTORCH_SAVES", str(tmp_path))
    return lambda target, only=None: sy.share(target, *trio[:2], crypto_provider=trio[2], only=only)


@pytest.mark.parametrize("only", ["trainable", "*.lora_*", ["*.lora_a.*", "*.lora_b.*"]])
def test_the_chosen_parameters_are_shared_and_get_the_right_gradients(partly, only):
    model, x = Adapted(), torch.randn(5, 4)
    exact, base = copy.deepcopy(model).double(), model.base.weight.clone()
    assert shared_names(partly(model, only)) == ADAPTERS
    model(partly(x)).square().sum().backward()
    exact(x.double()).square().sum().backward()
    sy.decrypt(model)
    assert not shared_names(model) and torch.equal(model.base.weight, base)
    for ours, theirs in zip(model.parameters(), exact.parameters(), strict=True):
        if theirs.requires_grad:
            assert torch.allclose(ours.grad.double(), theirs.grad, atol=1e-3)


def test_the_methods_and_encrypt_take_only_and_get_undoes_it(trio):
    alice, bob, dealer = trio
    for model in (
        Adapted().share(alice, bob, crypto_provider=dealer, only="trainable"),
        Adapted().fix_precision().share(alice, bob, only="trainable"),
        Adapted().encrypt(workers=[alice, bob], only=["*.lora_*"], precision_bits=18),
        sy.encrypt(Adapted(), workers=[alice, bob], only="trainable"),
    ):
        assert shared_names(model) == ADAPTERS
        model.get().float_precision()
        assert {type(each) for each in model.parameters()} == {nn.Parameter}


def test_a_tied_weight_is_chosen_by_either_name_and_stays_tied(partly):
    model = partly(Adapted(), ["trainable", "head.weight", "offset"])
    assert shared_names(model) == ADAPTERS | {"base.weight", "head.weight", "offset"}
    assert model.head.weight is model.base.weight


def test_a_frozen_batch_norm_keeps_secret_statistics(partly):
    model = nn.Sequential(nn.BatchNorm1d(3).requires_grad_(False), nn.Linear(3, 1))
    exact, x = copy.deepcopy(model).double(), torch.randn(8, 3) * 2 + 1
    got, expected = partly(model, "trainable")(partly(x)), exact(x.double())
    assert {"0.running_mean", "0.running_var"} <= shared_names(model)
    assert "0.weight" not in shared_names(model)
    assert torch.allclose(plain(got).double(), expected, atol=1e-4)
    assert torch.allclose(plain(model[0].running_var).double(), exact[0].running_var, atol=1e-4)


@pytest.mark.parametrize(
    ("only", "message"),
    [
        (["lora_a"], r"'lora_a' in only matches no.*try '\*lora_a\*'"),
        (["trainable", "*.adapter.*"], "matches no.*'base.weight'"),
        (["*.lora_a.*"], "leaves 'base.lora_b.weight'.*gradient would be a secret.*\"trainable\""),
        ([], "only must be"),
        (True, "only must be"),
        ([3], "only must be"),
    ],
)
def test_a_bad_choice_is_refused_and_changes_nothing(partly, only, message):
    model = Adapted()
    with pytest.raises(sy.UsageError, match=message):
        partly(model, only)
    assert not shared_names(model)


def test_only_needs_a_module_with_something_to_choose(partly):
    with pytest.raises(sy.UsageError, match="for a tensor, leave it out"):
        partly(torch.ones(2), "trainable")
    with pytest.raises(sy.UsageError, match="every parameter is frozen"):
        partly(Adapted().requires_grad_(False), "trainable")


def test_a_save_has_the_adapters_and_not_the_base(partly, trio, tmp_path):
    def build():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 4096).requires_grad_(False), nn.Linear(4096, 4))
        model[1].requires_grad_(False).bias.requires_grad_()
        return model, torch.optim.Adam(model.parameters(), lr=0.1)

    model, optimizer = build()
    partly(model, "trainable")(partly(torch.ones(4))).sum().backward()
    optimizer.step()
    sy.save([model, optimizer], "run")
    assert sum(each.stat().st_size for each in tmp_path.rglob("*.shares")) < 8000
    assert [*sy.load("run", workers=trio[:2])[0]] == ["1.bias"]
    fresh, _ = sy.load("run", build(), workers=trio[:2])
    assert shared_names(fresh) == {"1.bias"}
    assert torch.equal(plain(fresh[1].bias), plain(model[1].bias))
    sy.save(fresh, "again")


def test_a_load_notices_another_base(partly, trio):
    model = Adapted()
    other, whole, unfrozen = (copy.deepcopy(model) for _ in range(3))
    other.offset[3] += 1e-3
    sy.save(partly(model, "trainable"), "run")
    for into, message in [
        (other, "offset public.*has other values"),
        (partly(whole), "base.weight public.*is shared"),
        (unfrozen.requires_grad_(), "is not frozen"),
    ]:
        with pytest.raises(sy.DataError, match=message):
            sy.load("run", into, workers=trio[:2])
    assert not shared_names(other)


@pytest.mark.parametrize("undo", [sy.decrypt, lambda model: sy.float_precision(sy.get(model))])
def test_a_part_that_is_only_plain_is_still_not_saved(partly, undo):
    model = undo(partly(Adapted(), "trainable"))
    partly(model.base.lora_a), partly(model.base.lora_b)
    with pytest.raises(sy.UsageError, match="weight is not shared"):
        sy.save(model, "run")
