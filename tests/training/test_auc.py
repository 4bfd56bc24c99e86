import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import counting_reveals, plain

from hushtorch.training.auc import UNDEFINED, auc


def expected(scores, labels):
    chances = scores.double().softmax(1)
    if scores.shape[1] == 2:
        return roc_auc_score(labels, chances[:, 1])
    return roc_auc_score(labels, chances, multi_class="ovr")


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("distinct", [5, 60])
def test_it_is_scikit_learns_with_ties_and_a_mask(share, classes, distinct):
    scores = 3 * torch.randn(distinct, classes)[torch.arange(60) % distinct]
    labels, mask = (scores + 3 * torch.randn(60, classes)).argmax(1), torch.rand(60) < 0.7
    assert auc(scores, labels) == pytest.approx(expected(scores, labels), abs=1e-9)
    rounded = share(scores / 3) * 3  # Equal rows now differ by a few steps.
    with counting_reveals() as reveals:
        found = auc(rounded, share(labels), share(mask))
    assert reveals == []
    assert plain(found) == pytest.approx(expected(scores[mask], labels[mask]), abs=1e-5)


def test_confident_scores_keep_their_order(share):
    scores = torch.tensor([[20.0, 0, 0], [25, 0, 0], [0, 20, 0], [0, 0, 25]])
    labels = torch.tensor([1, 0, 1, 2])
    assert plain(auc(share(scores), labels)) == pytest.approx(expected(scores, labels), abs=1e-5)


def test_a_class_with_no_rows_is_left_out(share):
    scores, labels = torch.randn(20, 3), torch.arange(20) % 2
    chances = scores.softmax(1)
    mean = sum(roc_auc_score(labels == each, chances[:, each]) for each in range(2)) / 2
    assert plain(auc(share(scores), share(labels))) == pytest.approx(mean, abs=1e-5)
    assert plain(auc(share(scores), share(labels * 0))) == UNDEFINED
