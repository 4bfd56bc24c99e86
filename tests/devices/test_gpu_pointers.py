import copy

import pytest
import torch
from support import reals
from torch import nn
from torch.nn import functional

import hushtorch as sy


@pytest.fixture
def worker(placed):
    return placed[0]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(7, 4), nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)

    def forward(self, x):
        return self.attention(self.lstm(self.words(x))[0])[:, -1]


def convolutional():
    layers = nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.LogSigmoid(), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4))


@pytest.mark.parametrize("build", [convolutional, Recurrent])
def test_a_model_trains_as_it_does_here(worker, device, build):
    here, y = build().double(), torch.arange(4)
    x = torch.randint(7, (4, 3)) if build is Recurrent else reals(4, 1, 6, 6)
    there, outputs = copy.deepcopy(here).send(worker), []
    for model, inputs, labels in (here, x, y), (there, x.send(worker), y.send(worker)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for _ in range(2):
            optimizer.zero_grad()
            functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        outputs.append(model.eval()(inputs))
    assert {each.device for each in worker._objects.values()} == {device}
    torch.testing.assert_close(outputs[1].get(), outputs[0])
    torch.testing.assert_close(there.get().state_dict(), here.state_dict())


def _ctc(x):
    targets = x.new_ones(1, 2, dtype=torch.int64).cumsum(1)
    return functional.ctc_loss(x[:, None].log_softmax(2), targets, [4], [2])


OPS = {
    "new tensors": lambda x: torch.ones_like(x) + x.new_full((3,), 2) + x.float().cpu(),
    "a shape from the values": lambda x: x[x > 0],
    "an integer product": lambda x: (x * 9).long() @ (x * 9).long().T,
    "indices, in place": lambda x: x.T.index_add_(1, x.argmax(0), x[:3] * 2),
    "indices, with out=": lambda x: torch.index_select(x, 0, x.argmax(0), out=x.new_empty(0)),
    "no kernel there": lambda x: torch.histogram(x, 3).hist,
    "a contract that makes tensors": _ctc,
    "strides": lambda x: x.T[::2],
}


@pytest.mark.parametrize("op", OPS.values(), ids=OPS.keys())
def test_an_op_gives_what_it_gives_here(worker, device, op):
    x = reals(4, 3)
    result = op(x.clone().send(worker))
    assert {each.device for each in worker._objects.values()} == {device}
    torch.testing.assert_close(result.get(), op(x))


def test_an_index_out_of_range_does_not_spoil_the_device(worker):
    x = torch.arange(3.0).send(worker)
    with pytest.raises(sy.WorkerError, match="out of"):
        x[torch.tensor([7]).send(worker)]
    assert (x + 1).get().tolist() == [1, 2, 3]


def test_a_tensor_moves_between_devices(placed, device):
    x = reals(3, 2).T
    pointer = x.send(placed[3]).move(placed[0])
    assert [each.device for each in placed[0]._objects.values()] == [device]
    assert torch.equal((pointer + 1).move(placed[3]).get(), x + 1)


def test_a_seed_repeats_the_draws(worker):
    x, drawn = torch.ones(64).send(worker), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        drawn.append(functional.dropout(x).get().tolist())
    assert drawn[0] == drawn[1] != drawn[2]


def test_a_plan_reads_a_slice_and_writes_only_to_a_whole_tensor(worker):
    values = reals(6, 2)
    x = values.clone().send(worker)
    reading = sy.func2plan([(2, 2)])(lambda rows: rows.float()[1] * 2).send(worker)
    writing = sy.func2plan([(2, 2)])(lambda rows: rows.zero_() + 1).send(worker)
    x = x.float()
    assert torch.equal(reading(x[2:4]).get(), values[3].float() * 2)
    with pytest.raises(sy.WorkerError, match=r"Give it a clone\(\)"):
        writing(x[2:4])
    writing(x[:2])
    assert x.get().sum(1).ne(0).tolist() == [False] * 2 + [True] * 4


def test_only_hosted_tensors_follow_a_worker_to_another_device(placed, device):
    host = sy.VirtualWorker(id="host", data=[torch.arange(3.0).tag("#x")])
    held = torch.ones(1).send(host)
    with pytest.raises(sy.UsageError, match="clear_objects"):
        sy.VirtualWorker(id="host", device=device)
    del held
    sy.VirtualWorker(id="host", device=device)
    assert [each.device for each in host._objects.values()] == [device]
    assert (host.search("#x")[0] * 2).get().tolist() == [0, 2, 4]
