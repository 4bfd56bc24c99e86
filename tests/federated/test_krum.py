"""Krum against a plain float64 loop, on reports for which a matrix product loses precision."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from hushtorch import federated as fl
from hushtorch.federated.algorithms import robust

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def papers_choice(reports, f, m):
    """Blanchard et al.: the lowest sums of squared distances to the n - f - 2 closest others."""
    points, scores = reports.double().numpy(), []
    for i, point in enumerate(points):
        with np.errstate(all="ignore"):
            squares = [((point - other) ** 2).sum() for j, other in enumerate(points) if j != i]
        squares = sorted(math.inf if math.isnan(each) else each for each in squares)
        scores.append(math.fsum(squares[: len(points) - f - 2]))
    return sorted(range(len(points)), key=scores.__getitem__)[:m]


def check(reports, f, m=1):
    before = reports.clone()
    expected = reports[papers_choice(reports, f, m)].mean(0)
    assert_close(fl.Krum(f, m).aggregate(reports, None), expected, rtol=0, atol=0)
    assert_close(reports, before, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(
    params=[*itertools.product(["pairs", "products"], ["whole", "blocks"])], ids="-".join
)
def blocks(request, monkeypatch):
    torch.manual_seed(0)
    if "products" in request.param:
        monkeypatch.setattr(robust, "_FEW_CLIENTS", 0)
    if "blocks" in request.param:
        monkeypatch.setattr(robust, "_block_size", lambda reports: 7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("clients", "f", "m"), [(3, 0, 1), (9, 3, 1), (30, 2, 5), (30, 13, 30)])
def test_random_reports(blocks, dtype, clients, f, m):
    check(torch.randn(clients, 20).to(dtype), f, m)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("attack", [None, 0, 1e30, "largest", math.inf, -math.inf, math.nan])
def test_near_identical_reports_with_an_offset_and_attackers(blocks, dtype, attack):
    limits = torch.finfo(dtype)
    for m in 1, 4:
        reports = (1024 * (1 + limits.eps * torch.randint(8, (23, 20)).double())).to(dtype)
        if attack is not None:
            reports[:10] = torch.tensor(
                limits.max if attack == "largest" else attack, dtype=torch.float64
            )
            reports[:3] *= -1
        check(reports, 10, m)


@pytest.mark.parametrize("dtype", DTYPES)
def test_ties_and_duplicates_go_to_the_first(blocks, dtype):
    for m in [1, 2, 3, 4] * 5:
        check(torch.randint(3, (12, 2)).to(dtype), 2, m)
    check(torch.eye(16, dtype=dtype), 2, 4)
    check(torch.ones(9, 3, dtype=dtype), 2, 2)


def test_a_tie_between_two_nearest_neighbours_is_not_left_to_rounding(blocks):
    for _ in range(100):
        check(torch.randn(3, 20, dtype=torch.float64), 0)


def test_duplicates_are_scored_once(monkeypatch):
    calls, direct = [], robust._squared_distances
    monkeypatch.setattr(robust, "_squared_distances", lambda *a: calls.append(a) or direct(*a))
    check(torch.randn(5).repeat(50, 1), 2)
    assert len(calls) == 1


def test_it_ends_when_no_score_is_finite(blocks):
    assert fl.Krum(1).aggregate(torch.full((5, 2), math.nan), None).isnan().all()


@pytest.mark.parametrize("shape", [(1000, 400), (40, 10_000)])
@pytest.mark.parametrize("rule", [fl.Krum(), fl.Median(), fl.TrimmedMean(), fl.RFA(2)], ids=repr)
def test_no_tensor_is_made_that_is_as_large_as_the_reports(monkeypatch, rule, shape):
    monkeypatch.setattr(robust, "_BLOCK_NUMBERS", 2**14)
    reports, sizes = torch.randn(shape), []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            results = op(*args, **kwargs or {})
            for each in results if isinstance(results, list | tuple) else [results]:
                if isinstance(each, torch.Tensor) and not op.is_view:
                    sizes.append(each.nbytes)
            return results

    with Sizes():
        rule.aggregate(reports, torch.full(shape[:1], 1 / shape[0]))
    assert max(sizes) < reports.nbytes


def test_median_and_trimmed_mean_in_blocks(blocks):
    reports = torch.randn(10, 20, dtype=torch.float64)
    assert_close(fl.Median().aggregate(reports, None).numpy(), np.median(reports.numpy(), 0))
    assert_close(
        fl.TrimmedMean(0.2).aggregate(reports, None).numpy(), stats.trim_mean(reports.numpy(), 0.2)
    )
