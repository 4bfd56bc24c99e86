"""The Cox model and the boosted trees of examples/, against their usual libraries."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor
from statsmodels.datasets import heart
from statsmodels.duration.hazard_regression import PHReg

pytestmark = pytest.mark.slow


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / f"examples/{name}.py"))


def transplants():
    patients = heart.load_pandas().data.to_numpy()
    days, died, age = patients.T
    return np.stack([age, age > 50], 1), days, died


def progression():
    """Rounded to tens, nearly every time is tied. The highest are censored."""
    x, y = load_diabetes(return_X_y=True, scaled=False)
    return x[:, [0, 2]], y.round(-1).clip(max=280), (y < 280).astype(float)


@pytest.mark.parametrize("table", [transplants, progression])
def test_the_cox_model_is_that_of_statsmodels(share, table):
    x, time, died = columns = table()
    assert len({*time}) < len(time)
    expected = PHReg(time, x, died, ties="breslow").fit()
    shared = (share(torch.tensor(each)) for each in columns)
    fitted = example("cox_model")["fit_cox"](*shared, steps=3)
    coefficients, errors = (each.decrypt().numpy() for each in fitted)
    assert (abs(coefficients - expected.params) < 0.01 * expected.bse).all()
    np.testing.assert_allclose(errors, expected.bse, rtol=0.01)


def test_the_boosted_trees_are_those_of_scikit_learn_on_the_same_bins(share):
    (x, y), trees = load_diabetes(return_X_y=True, scaled=False), example("boosted_trees")
    x = (x * 1024).round() / 1024  # So that fixed point has the same values, and so the same bins.
    edges = np.quantile(x[:342], np.arange(1, 16) / 16, axis=0)
    bins = (x[:, None] > edges).sum(1)
    model = GradientBoostingRegressor(n_estimators=3, learning_rate=0.3, max_depth=2)
    expected = model.fit(bins[:342], y[:342]).predict(bins)
    got = trees["boost"](share(torch.tensor(x)), share(torch.tensor(y[:342])), trees=3)
    np.testing.assert_allclose(got.decrypt().numpy(), expected, atol=1e-3)
