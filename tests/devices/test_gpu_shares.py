from unittest import mock

import pytest
import torch
from support import assert_matches, check, gradient_errors, plain, reals, ring_values
from torch import nn
from torch.nn import functional

import hushtorch as sy
from hushtorch.ring import limbs
from hushtorch.ring.bilinear import Convolution, Matmul
from hushtorch.ring.prg import PRG, new_key
from hushtorch.runtime.virtual import MemoryTransport


@pytest.fixture
def share(placed):
    return lambda target: sy.share(target, *placed[:2], crypto_provider=placed[2])


def devices_of(worker):
    return {each.device for each in worker._objects.values() if type(each) is torch.Tensor}


def test_ring_products_equal_the_cpus(device):
    image, weight, output = (3, 4, 9, 8), (6, 2, 3, 2), (3, 6, 5, 6)
    options = (2, 1), (1, 0), (1, 2), 2
    for form, *shapes in [
        (Matmul(), (2, 37, 4500), (2, 4500, 29)),
        (Convolution("output", output, *options), weight, image),
        (Convolution("image", image, *options), weight, output),
        (Convolution("weight", weight, *options), output, image),
    ]:
        left, right = (ring_values(*shape) for shape in shapes)
        product = form(left.to(device), right.to(device))
        assert product.device == device
        assert torch.equal(product.cpu(), form(left, right))


def test_a_prg_gives_the_same_masks_there_and_none_twice(device):
    key = new_key()
    prg = PRG(key)
    drawn = [prg.on(device).draw([5]), prg.draw([5]), prg.on(device).draw([5])]
    assert [each.is_cpu for each in drawn] == [False, True, False]
    assert torch.equal(torch.cat([each.cpu() for each in drawn]), PRG(key).draw([15]))


@pytest.mark.parametrize(
    ("protocol", "holders"), [("tree", ["gpu1", "gpu2", "host"]), ("fss", ["gpu1", "host"])]
)
def test_each_primitive_among_holders_on_different_devices(placed, device, protocol, holders):
    def hide(values):
        return sy.share(values, *holders, crypto_provider="gpu3", protocol=protocol)

    index, public = torch.tensor([2, 0, 2]), reals(6, 3)

    def work(x, y):
        written = x.clone()
        written[index[:2]], written[:, 1] = y[:2], y[:, 0]
        return [
            *(x @ y.T, x * y, x / 3, x @ public, x + 1, x.sum(1), torch.cat([x, y])),
            *(x[index], x.index_add(0, index, y[:3]), written, functional.pad(x, (1, 2))),
            *(x.relu(), x * (x < y), x == x.flip(0)),
        ]

    x, y = reals(5, 6), reals(5, 6)
    results = work(hide(x), hide(y))
    for got, expected in zip(results, work(x, y), strict=True):
        assert_matches(got, expected)
    assert devices_of(placed[0]) == {device}
    assert devices_of(placed[3]) == {torch.device("cpu")}


def test_overlapping_windows_have_torchs_gradient(share):
    def summed(x):
        return functional.avg_pool2d(x, 2, 1, divisor_override=1)

    check(summed, share, reals(1, 2, 5, 5), units=0, grad_units=0)


def test_a_network_has_torchs_gradients(share):
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(18, 3))
    x, y = reals(4, 1, 5, 5).float(), reals(4, 3).float()
    assert max(gradient_errors(model, functional.mse_loss, share, x, y)) < 1e-3


def test_the_dealer_and_the_holders_multiply_there_and_send_from_the_cpu(share, device):
    x, sent, send = share(reals(3, 3)), [], MemoryTransport.send

    def tapped(transport, peer, frame):
        sent.extend(frame.tensors)
        return send(transport, peer, frame)

    with (
        mock.patch.object(limbs, "bmm", wraps=limbs.bmm) as bmm,
        mock.patch.object(MemoryTransport, "send", tapped),
    ):
        plain(x @ x)
    assert [call.args[0].device for call in bmm.call_args_list] == [device] * (1 + 2 + 2)
    assert {each.device.type for each in sent} == {"cpu"}


def test_preprocessing_serves_there(share):
    values = reals(70)
    x = share(values)
    sy.preprocess(lambda: x * x - 1)
    with sy.traffic() as sent:
        assert_matches(x * x - 1, values * values - 1)
    assert sent.dealer_bytes == 0


def test_an_overflow_is_reported(share):
    x = share(torch.full((2, 2), 3000.0))
    with pytest.raises(sy.RangeError, match="overflow"):
        x @ x


@pytest.mark.parametrize("owner", [0, 2], ids=["a-holder", "another"])
def test_a_worker_shares_its_tensor_and_is_shown_a_result(placed, device, owner):
    values, worker = reals(3, 3), placed[owner]
    encoded = values.send(worker).fix_precision()
    x = (encoded @ torch.eye(3)).share(*placed[:2], crypto_provider=placed[3]).get()
    revealed = (x + x).reveal_to(worker)
    assert [devices_of(each) for each in placed[:2]] == [{device}] * 2
    assert devices_of(worker) == {device}
    assert torch.equal(revealed.get(), values * 2)


def test_a_save_loads_on_either_device(share, placed, device, tmp_path):
    values = reals(4, 3)
    sy.save({"x": share(values).T}, "run", folder=tmp_path)
    for place in (torch.device("cpu"), device):
        holders = [sy.VirtualWorker(id=w.clear_objects().id, device=place) for w in placed[:2]]
        x = sy.load("run", workers=holders, crypto_provider=placed[2], folder=tmp_path)["x"]
        assert devices_of(holders[0]) == {place}
        assert_matches(x * x, values.T**2)
