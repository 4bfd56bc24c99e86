"""The examples of PCA and k-means, against scikit-learn on the same data in the clear."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples"


def test_pca():
    from sklearn.decomposition import PCA

    ours = runpy.run_path(str(EXAMPLES / "pca.py"))
    theirs = PCA(svd_solver="full").fit(ours["customers"].numpy())
    components = ours["components"].numpy()
    signs = np.sign((components * theirs.components_).sum(1, keepdims=True))
    assert_allclose(ours["variances"].numpy(), theirs.explained_variance_, rtol=1e-5)
    assert_allclose(components * signs, theirs.components_, atol=1e-6)


def test_kmeans():
    from sklearn.cluster import KMeans
    from sklearn.preprocessing import StandardScaler

    ours, scaler = runpy.run_path(str(EXAMPLES / "kmeans.py")), StandardScaler()
    points = scaler.fit_transform(ours["customers"].numpy())
    theirs = KMeans(3, init=points[:3], n_init=1, tol=0).fit(points)
    centres = scaler.inverse_transform(theirs.cluster_centers_)
    assert_allclose(ours["centres"].numpy(), centres, rtol=1e-5)
    assert ours["sizes"].tolist() == np.bincount(theirs.labels_).tolist()
