"""Large plain parameters, which the holders get once; and long tables read at secret indices."""

import copy
import gc

import pytest
import torch
from support import check, plain, reals, sharer
from torch import nn
from torch.nn import functional

import hushtorch as sy
from hushtorch.runtime.party.kept_operands import KeptOperands
from hushtorch.runtime.transport.messages import Ref

WEIGHT_BYTES = 8 * 200 * 100


@pytest.fixture
def share_on(ann, ben, dee):
    return lambda x: sy.share(x, ann, ben, crypto_provider=dee)


def frozen():
    return nn.Linear(200, 100, bias=False).requires_grad_(False)


def assert_right(layer, share):
    x = torch.randn(2, 200)
    with sy.traffic() as sent:
        got = sy.decrypt(layer(share(x)))
    torch.testing.assert_close(got, layer(x), atol=1e-4, rtol=0)
    return sent.coordinator_bytes // (2 * WEIGHT_BYTES)


def test_a_weight_is_sent_once_for_both_passes(share_on):
    layer, x = frozen(), torch.randn(2, 200)
    assert [assert_right(layer, share_on) for _ in range(2)] == [1, 0]
    shared = share_on(x).requires_grad_()
    with sy.traffic() as sent:
        layer(shared).square().sum().backward()
    assert sent.coordinator_bytes < WEIGHT_BYTES
    expected = 2 * layer(x) @ layer.weight
    torch.testing.assert_close(sy.decrypt(shared.grad), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data[99, 199:].add_(1),
        lambda weight: weight.numpy().fill(0.25),
        lambda weight: setattr(weight, "data", torch.randn(200, 100).T),
    ],
)
def test_any_change_to_a_weight_is_noticed(share_on, change):
    layer = frozen()
    assert_right(layer, share_on)
    change(layer.weight)
    assert assert_right(layer, share_on) == 1


def test_the_holders_free_it_and_get_it_again_after_a_clear(share_on, ann):
    layer = frozen()
    assert_right(layer, share_on)
    assert ann.object_count() == 1
    ann.clear_objects()
    assert assert_right(layer, share_on) == 1
    del layer
    gc.collect()
    assert ann.object_count() == 0


def test_an_overflow_with_a_kept_weight_sets_the_alarm(cluster):
    layer, (ann, ben, _, dee) = frozen(), cluster
    share = lambda x: sy.share(x, ann, ben, crypto_provider=dee)  # noqa: E731
    assert_right(layer, share)
    with pytest.raises(sy.RangeError):
        sy.decrypt(layer(share(torch.full((1, 200), 1e9))))


def test_a_holder_refuses_a_view_that_it_does_not_have():
    kept = KeptOperands()
    kept.keep(1, [torch.arange(6)])
    assert kept.view(Ref(1, (2, 2), (1, 3), 1)).tolist() == [[1, 4], [2, 5]]
    for ref in Ref(2, (6,), (1,), 0), Ref(1, (7,), (0,), 0):
        with pytest.raises(sy.WorkerError):
            kept.view(ref)
    with pytest.raises(RuntimeError):
        kept.view(Ref(1, (2,), (1,), 5))


@pytest.mark.parametrize("length", [8192, 8209])
@pytest.mark.parametrize("is_shared", [False, True])
def test_every_block_of_a_long_table_is_read(hide, length, is_shared):
    table = reals(length, 6)
    ends = torch.tensor([0, 1, 63, 64, 90, 91, *range(length - 20, length)])
    if is_shared:
        check(functional.embedding, hide, ends, table, units=1)
    else:
        check(lambda index: functional.embedding(index, table), hide, ends, units=1)


@pytest.mark.parametrize("index", [-1, 8209, 8280, 1 << 40])
@pytest.mark.parametrize("is_shared", [False, True])
def test_an_index_outside_a_long_table_is_reported(cluster, index, is_shared):
    layer, (ann, ben, _, dee) = nn.Embedding(8209, 6).requires_grad_(False), cluster
    share = lambda x: sy.share(x, ann, ben, crypto_provider=dee)  # noqa: E731
    with pytest.raises(sy.RangeWarning, match="out of bounds"):
        sy.decrypt((share(layer) if is_shared else layer)(share(torch.tensor([3, index]))))


def test_a_long_table_is_opened_once_and_a_row_costs_less_than_its_length():
    share, layer = sharer(2), nn.Embedding(20_011, 8)
    shared = share(copy.deepcopy(layer))
    for table in layer.requires_grad_(False), shared:
        table(share(torch.tensor([5])))
        with sy.traffic() as sent:
            row = table(share(torch.tensor([20_010])))
        assert sent.bytes < 2 * 20_011
        torch.testing.assert_close(plain(row).float(), layer.weight[-1:], atol=2e-6, rtol=0)
