"""What holders see of maxima and selections, by the checks of test_privacy.py."""

import pytest
import torch
from support import sharer
from test_privacy import are_distinguishable, has_reused_mask, looks_uniform, public_part, wiretap

from hushtorch.protocols import Bitwise, Maximum, MaximumAndWinner, NarrowCompare, Ranks, Select
from hushtorch.protocols.dealing import DealerSource

TIES = torch.zeros(1000, 10)
RISING = torch.arange(-4.0, 6).repeat(1000, 1)


def tapped(secret, holders):
    x, is_positive = map(sharer(holders), (secret, secret > 0))
    with wiretap() as tap, pytest.MonkeyPatch.context() as patch:
        patch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
        x.amax(1), torch.where(is_positive, x, 0), (x @ x[:10]).relu()
    return tap


@pytest.mark.parametrize("holders", [2, 3])
def test_a_holder_sees_the_same_whichever_candidate_wins(holders):
    ties, rising = tapped(TIES, holders), tapped(RISING, holders)
    used = {type(each.primitive) for each in ties.commands["holder0"]}
    assert {Maximum, NarrowCompare, Select} <= used
    for holder in (f"holder{i}" for i in range(holders)):
        assert public_part(ties.commands[holder]) == public_part(rising.commands[holder])
        assert not are_distinguishable(ties.view(holder), rising.view(holder))
        assert looks_uniform(ties.view(holder))
    assert not has_reused_mask(ties)


def tapped_choices(secret, holders):
    x, whole = map(sharer(holders), (secret.flatten()[:3000] + 5, secret[:300].long()))
    with wiretap() as tap, pytest.MonkeyPatch.context() as patch:
        patch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
        x.argmax(), x.topk(4), x.multinomial(2), whole | whole.flip(1), whole & (whole > 0)
    return tap


@pytest.mark.parametrize("holders", [2, 3])
def test_nor_does_it_see_ranks_draws_or_bits(holders):
    ties, rising = tapped_choices(TIES, holders), tapped_choices(RISING, holders)
    used = {type(each.primitive) for each in ties.commands["holder0"] if hasattr(each, "primitive")}
    assert {MaximumAndWinner, Ranks, Bitwise} <= used
    for holder in (f"holder{i}" for i in range(holders)):
        assert public_part(ties.commands[holder]) == public_part(rising.commands[holder])
        assert not are_distinguishable(ties.view(holder), rising.view(holder))
        # Public operands, such as positions, are the same in both runs.
        pairs = zip(ties.view(holder), rising.view(holder), strict=True)
        assert looks_uniform([ours for ours, theirs in pairs if not torch.equal(ours, theirs)])
    assert looks_uniform([value for value, _ in ties.opened]) and not has_reused_mask(ties)


def test_bits_without_a_mask_are_caught(monkeypatch):
    def mask(source, shape, mask=DealerSource.mask):
        return mask(source, shape) * (tuple(shape) != (-(-TIES.numel() // 64),))

    monkeypatch.setattr(DealerSource, "mask", mask)
    assert are_distinguishable(tapped(TIES, 2).view("holder0"), tapped(RISING, 2).view("holder0"))
