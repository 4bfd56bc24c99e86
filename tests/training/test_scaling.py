import copy

import pytest
import torch
from support import counting_reveals, plain
from torch import nn

from hushtorch import zoo
from hushtorch.training.folding import fold, is_foldable, unfold
from hushtorch.training.scaling import Scaler, standard_scores

# A trace element, an age, an income, a turnover, a time in milliseconds, and a constant.
MEANS = torch.tensor([0.01, 55, 4e4, -3e7, 1e12, 7], dtype=torch.float64)
SPREADS = torch.tensor([0.003, 15, 3e4, 2e8, 2e11, 0], dtype=torch.float64)


def test_raw_columns_of_any_size_are_standardised_with_no_reveal_or_overflow(share):
    raw = MEANS + SPREADS * torch.randn(60, 6, dtype=torch.float64)
    raw[5, 2] = 9e8  # One very rich patient.
    with counting_reveals() as reveals:
        scores, scale = standard_scores(share(raw), 47)
    assert reveals == []
    deviation, mean = torch.std_mean(raw[:47], 0, correction=0)
    deviation[-1] = 1
    exact = (raw - mean) / deviation
    # The value, the mean and the deviation may each be a step off, which counts in a narrow column.
    allowed = 1e-4 + (3 + 1.5 * exact.abs()) * 2**-20 / deviation
    assert ((plain(scores) - exact).abs() <= allowed + 1e-5 * exact.abs()).all()
    shown = (raw - plain(scale.mean)) / plain(scale.deviation)
    torch.testing.assert_close(plain(scores), shown, atol=1e-3, rtol=0)
    torch.testing.assert_close(plain(scale(share(raw))), shown, atol=1e-3, rtol=0)
    usual = shown.clamp(-6, 6)
    back = plain(scale.inverse(share(usual)))
    assert (((back - mean) / deviation - usual).abs() <= allowed).all()


def test_a_folded_model_takes_raw_columns():
    model, scores = zoo.mlp(3, 5).double(), torch.randn(9, 5, dtype=torch.float64)
    assert is_foldable(model, 5)
    fold(folded := copy.deepcopy(model), {"inputs": Scaler(MEANS[:5], SPREADS[:5])})
    torch.testing.assert_close(folded(scores * SPREADS[:5] + MEANS[:5]), model(scores))


@pytest.mark.parametrize("model", [nn.Linear(2, 1), zoo.mlp(1, 2)])
def test_unfolding_restores_what_float32_cannot_hold(model):
    ids, cents = torch.tensor([[1e12, 55], [40, 15]]).double(), torch.tensor([[1e9], [3]]).double()
    scalers = {"inputs": Scaler(*ids), "targets": Scaler(*cents)}
    notes = fold(folded := copy.deepcopy(model), scalers)
    assert unfold(folded, notes).keys() == scalers.keys()
    torch.testing.assert_close(folded.state_dict(), model.state_dict())


class Skipping(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.parametrize(
    "model",
    [
        Skipping(4, 4),
        nn.Linear(4, 2, bias=False),
        nn.Sequential(nn.Tanh(), nn.Linear(4, 2)),
        nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2)),
        nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 2))),
    ],
)
def test_a_model_that_the_scale_cannot_be_folded_into_is_refused(model):
    assert not is_foldable(model, 4)
