"""On workers under a policy, a secret draw belongs to the owners of what it was drawn like."""

import pytest
import torch
from clinics import clinics, hosted, parties, shared, withheld

__all__ = ["clinics", "parties"]

DRAWS = {
    "randn_like": torch.randn_like,
    "into a constant": lambda x: torch.empty_like(x).uniform_(),
    "a public chance": lambda x: torch.bernoulli(x, 0.5),
    "a constant of a constant": lambda x: x.new_ones(3).new_empty(2).exponential_(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_noise_alone_does_not_leave_unasked(parties, clinics, name):
    x = shared(clinics, hosted(clinics))
    noise = DRAWS[name](x)
    with withheld(parties):
        noise.decrypt()
    with parties.answering("north"):
        assert noise.decrypt().isfinite().all()


def test_noise_like_the_scripts_own_data_is_the_scripts(clinics):
    assert torch.rand_like(shared(clinics, torch.ones(3))).decrypt().max() < 1
