"""Linear algebra on owners' workers, whose coordinator is not trusted."""

import pytest
import torch
from clinics import NORTH, clinics, hosted, parties, shared, withheld

__all__ = ["clinics", "parties"]
pytestmark = pytest.mark.slow


def test_a_factorisation_and_its_outcome_stay_their_owners(parties, clinics):
    x = shared(clinics, hosted(clinics))
    r, (_, info) = torch.linalg.qr(x).R, torch.linalg.cholesky_ex(x.T @ x)
    for secret in r, info:
        with withheld(parties):
            secret.decrypt()
    with parties.answering():
        torch.testing.assert_close(r.decrypt(), torch.linalg.qr(NORTH).R)
