"""Maxima and the few largest of long dimensions, which have their own algorithms."""

import pytest
import torch
from support import plain, quietly, reals, sharer, slow_but

import hushtorch as sy

VOCABULARY = 50_257
EDGE = 2**62 - 1
VALUES = {
    "reals": lambda *shape: reals(*shape, spread=1e9),
    "ties": lambda *shape: torch.randint(-2, 3, shape),
    "rare ties": lambda *shape: torch.randint(shape[0] // 8, shape),
    "the ends of the range": lambda *shape: (torch.randint(100, shape) // 99 * 2 - 1) * EDGE,
    "all at the lower end": lambda *shape: torch.full(shape, -EDGE),
    "rising": lambda *shape: torch.ones(shape).cumsum(0),
    "narrow": lambda *shape: torch.randint(-128, -120, shape, dtype=torch.int8),
}


@quietly
@pytest.mark.parametrize("name", VALUES)
def test_the_first_extreme_wins(hide, name):
    for shape in (1025,), (3001, 3):
        x = VALUES[name](*shape)
        hidden = hide(x)
        for ours, theirs in zip(
            [*hidden.max(0), *hidden.min(0)], [*x.max(0), *x.min(0)], strict=True
        ):
            assert torch.equal(plain(ours), theirs)
        assert torch.equal(plain(hidden.amax(0)), x.amax(0))
        assert torch.equal(plain(hidden.argmax()), x.argmax())


@quietly
@pytest.mark.parametrize("name", VALUES)
def test_topk_is_the_start_of_the_stable_order(hide, name):
    for shape, k, largest in ((1025,), 1, False), ((2999, 2), 2, True), ((6001,), 17, False):
        x = VALUES[name](*shape)
        expected = x.sort(dim=0, descending=largest, stable=True)
        for ours, theirs in zip(hide(x).topk(k, 0, largest), expected, strict=True):
            assert torch.equal(plain(ours), theirs[:k])


@pytest.mark.parametrize("k", slow_but([0, 3, 50, 200, 600, 1100], 0, 3, 50))
def test_any_count_of_a_batch(share, k):
    x = torch.randint(300, (2, 1100, 2))
    expected = x.sort(dim=1, descending=True, stable=True)
    for ours, theirs in zip(share(x).topk(k, 1), expected, strict=True):
        assert torch.equal(plain(ours), theirs[:, :k])


def test_gradients_go_to_the_winners(share):
    x = reals(2, 1500).requires_grad_()
    hidden = share(x.detach().clone()).requires_grad_()
    for each in x, hidden:
        (
            each.topk(4).values.sum() + 2 * each.max(1).values.sum() + each.kthvalue(3)[0][0]
        ).backward()
    assert torch.equal(plain(hidden.grad), x.grad)


def test_an_empty_batch(share):
    x = share(torch.zeros(0, 2000))
    assert plain(x.argmax(1)).shape == (0,) and plain(x.topk(3).indices).shape == (0, 3)


@pytest.mark.parametrize(
    ("work", "rounds", "megabytes"),
    [
        (lambda x: x.argmax(), 33, 2),
        (lambda x: x.topk(1).indices, 33, 2),
        (lambda x: x.max(), 32, 1.5),
        (lambda x: x.topk(50).indices, 55, 12),
    ],
)
def test_the_cost_for_a_vocabulary(work, rounds, megabytes):
    x = reals(VOCABULARY)
    hidden = sharer(2)(x)
    with sy.traffic() as sent:
        found = work(hidden) + 0
    assert torch.equal(plain(found), work(x))
    assert sent.rounds <= rounds and sent.bytes < megabytes * 1e6


def test_on_every_kind_of_worker_and_dealt_ahead(ann, ben, dee):
    x = reals(2, 3000)
    hidden = sy.share(x, ann, ben, crypto_provider=dee)

    def work(x):
        return torch.cat([x.argmax(1, keepdim=True), x.topk(9).indices], 1)

    sy.preprocess(lambda: work(hidden))
    with sy.traffic() as sent:
        found = work(hidden)
        sy.synchronize()
    assert torch.equal(plain(found), work(x)) and sent.dealer_bytes == 0
