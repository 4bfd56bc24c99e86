"""The inverse that regressions call on values, against float64."""

import pytest
import torch
from support import plain
from torch.testing import assert_close

import hushtorch as sy
from hushtorch.tensors.functions.matrices import inverse_and_pivots
from hushtorch.tensors.rules.statistics import as_tensor_like, value_of
from hushtorch.tensors.rules.table import aten, on_values


def correlations(data):
    unit = data / data.norm(dim=0)
    return (unit.T @ unit * 2.0**40).round() / 2.0**40


def inverted(a, holders):
    hidden = sy.fix_precision(a, precision_bits=40)
    if holders:
        *workers, dealer = (sy.VirtualWorker(id=f"m{each}") for each in range(holders + 1))
        hidden = hidden.share(*workers, crypto_provider=dealer)
    with sy.traffic() as sent, on_values(aten.linalg_inv.default, hidden):
        results = [as_tensor_like(each, a) for each in inverse_and_pivots(value_of(hidden))]
    return *(plain(each).double() for each in results), sent.rounds


@pytest.mark.parametrize(("holders", "size"), [(0, 1), (0, 100), (2, 20), (3, 4)])
def test_an_inverse_at_a_condition_number_of_a_million(holders, size):
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
    a = correlations(torch.logspace(0, -3, size, dtype=torch.float64)[:, None] * basis)
    inverse, pivots, is_kept, rounds = inverted(a, holders)
    assert_close(inverse, a.inverse(), rtol=0, atol=1e-6 * a.inverse().max())
    assert_close(pivots, torch.linalg.cholesky(a).diagonal() ** 2, rtol=1e-6, atol=1e-11)
    assert is_kept.all() and rounds <= 14 * size + 5


@pytest.mark.parametrize("holders", [0, 2])
def test_collinear_columns_are_left_out(holders):
    data = torch.randn(50, 7, dtype=torch.float64)
    data[:, 2] = data[:, 0] - 2 * data[:, 1]
    data[:, 4] = data[:, 3] + 1e-3 * data[:, 5]  # So the next one's weights are a thousand.
    a, kept = correlations(data), [0, 1, 3, 4, 6]
    inverse, _, is_kept, _ = inverted(a, holders)
    expected = torch.zeros_like(a)
    expected[torch.tensor(kept)[:, None], kept] = a[kept][:, kept].inverse()
    assert is_kept.nonzero().flatten().tolist() == kept
    assert_close(inverse, expected, rtol=0, atol=1e-6 * expected.max())
    assert not inverted(torch.zeros(3, 3, dtype=torch.float64), holders)[0].any()
