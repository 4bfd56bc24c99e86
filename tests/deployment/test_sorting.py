"""Long sorts and secret indices on owners' workers, whose coordinator is not trusted."""

import pytest
import torch
from clinics import NORTH, clinics, hosted, parties, shared, withheld

import hushtorch as sy

__all__ = ["clinics", "parties"]
pytestmark = pytest.mark.slow


def test_rows_stay_their_owners_through_a_sort_and_a_shuffle(parties, clinics):
    x, expected = shared(clinics, hosted(clinics)).repeat(100, 1), NORTH.repeat(100, 1)
    order = x[:, 0].argsort(descending=True)
    for secret in order, shared(clinics, torch.ones(400))[order], *sy.shuffle(x):
        with withheld(parties):
            secret.decrypt()
    with parties.answering():
        assert torch.equal(x[order].decrypt(), expected[expected[:, 0].argsort(descending=True)])
