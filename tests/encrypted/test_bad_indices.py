"""A secret index, label, divisor or cast that is out of range is reported, and no other is."""

import contextlib

import pytest
import torch
from support import plain
from torch.nn import functional
from torch.testing import assert_close

import hushtorch as sy

TABLE = torch.arange(12.0).view(3, 4)
USES = {
    # The use, its largest good index, and bad ones.
    "index": (lambda x, i: x[i], 2, [3, -4, 2**61]),
    "two indices": (lambda x, i: x[torch.tensor([0, 1]), i], 3, [4, -5]),
    "index_select": (lambda x, i: x.index_select(1, i), 3, [4, -1]),
    "gather": (lambda x, i: x.gather(1, i[None]), 3, [4]),
    "scatter": (lambda x, i: x.scatter(1, i[None], 7.0), 3, [4]),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), 2, [3]),
    "embedding": (lambda x, i: functional.embedding(i, x), 2, [3, -1]),
    "one_hot": (lambda x, i: functional.one_hot(i, 5), 4, [5, -1]),
    "cross_entropy": (lambda x, i: functional.cross_entropy(x[:2], i), 3, [4, -1]),
    "ignored label": (lambda x, i: functional.nll_loss(x[:2], i, ignore_index=9), 9, [-100]),
    "multilabel": (lambda x, i: functional.multilabel_margin_loss(x[0, :2], i), 1, [2, -2]),
    "multi_margin": (lambda x, i: functional.multi_margin_loss(x[:2], i), 3, [4]),
}


@pytest.fixture
def share(ann, ben, dee):
    return lambda x: x.share(ann, ben, crypto_provider=dee)


@contextlib.contextmanager
def reported(worker, match):
    """Virtual workers raise at once, and real ones warn at the reveal."""
    if type(worker) is sy.VirtualWorker:
        expectation = pytest.raises(sy.RangeError, match=match)
    else:
        expectation = pytest.warns(sy.RangeWarning, match=match)
    with expectation:
        yield


@pytest.mark.filterwarnings("error::hushtorch.errors.RangeWarning")
@pytest.mark.parametrize("name", USES)
def test_an_index_out_of_bounds(share, ann, name):
    use, good, bad = USES[name]
    index = torch.tensor([0, good])
    assert_close(plain(use(share(TABLE), share(index))), use(TABLE, index), rtol=0, atol=1e-5)
    for each in bad:
        index = share(torch.tensor([0, each]))
        with reported(ann, "out of bounds"):
            plain(use(share(TABLE), index))


def test_a_bad_label_reaches_the_gradient(share, ann):
    x = share(TABLE).requires_grad_()
    with reported(ann, "target is out of bounds"):
        functional.cross_entropy(x, share(torch.tensor([0, 1, 4]))).backward()
        plain(x.grad)


def test_a_mean_over_no_labels(share, ann):
    with reported(ann, "every target is ignored"):
        plain(functional.cross_entropy(share(TABLE), share(torch.full((3,), -100))))


def test_a_divisor_of_zero(share, ann):
    with reported(ann, "division by zero"):
        plain(7 // share(torch.tensor([2, 0])))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32])
def test_a_cast_that_does_not_fit(share, dtype):
    limits = torch.iinfo(dtype)
    ends = torch.tensor([limits.min, limits.max])
    assert torch.equal(plain(share(ends).to(dtype)), ends.to(dtype))
    narrow, places = share(ends.to(dtype)), torch.tensor([1])
    for overflow in (
        lambda: share(ends + 1).to(dtype),
        lambda: share(ends - 1).to(dtype),
        lambda: narrow + 1,
        lambda: narrow.index_put([places], narrow[1:], accumulate=True),
    ):
        with pytest.raises(sy.RangeError, match="does not fit"):
            plain(overflow())


def test_other_integer_overflows(share):
    for overflow in lambda x: x << 62, lambda x: x << x * 21, lambda x: x * -1e30:
        with pytest.raises(sy.RangeError, match="overflow"):
            plain(overflow(share(torch.tensor([3]))))
