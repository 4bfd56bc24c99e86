import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Dataset, TensorDataset

import hushtorch as sy


def numbered(rows):
    return TensorDataset(torch.arange(rows).view(-1, 1) * 10.0, torch.arange(rows))


def labels_of(batch):
    data, labels = (each.get() for each in batch)
    assert torch.equal(data[:, 0], labels * 10.0)
    return labels.tolist()


def test_any_data_set_is_cut_into_contiguous_chunks(workers):
    class Squares(Dataset):
        def __len__(self):
            return 7

        def __getitem__(self, index):
            return torch.full((2,), index**2).numpy(), index

    federated = Squares().federate(workers)
    assert (federated.workers, len(federated)) == (["ann", "ben", "dee"], 7)
    assert federated["ben"].location == workers[1]
    assert [federated[each].get().targets.tolist() for each in workers] == [
        [0, 1, 2],
        [3, 4],
        [5, 6],
    ]
    assert federated["dee"][1][0].tolist() == [36, 36]


@pytest.mark.parametrize(
    ("drop_last", "expected"),
    [(False, [[0, 1], [2, 3], [4], [5, 6], [7, 8]]), (True, [[0, 1], [2, 3], [5, 6], [7, 8]])],
)
def test_batches_come_from_one_worker_after_another(ann, ben, drop_last, expected):
    federated = numbered(9).federate([ann, ben])
    loader = sy.FederatedDataLoader(
        federated, 2, drop_last=drop_last, num_workers=1, pin_memory=True
    )
    for _epoch in range(2):
        for data, _ in loader:
            data.zero_()  # A batch is a copy.
        assert [labels_of(batch) for batch in loader] == expected
    assert len(loader) == len(expected)


def test_shuffling_keeps_rows_with_their_targets_and_their_worker(ann, ben):
    loader = sy.FederatedDataLoader(numbered(40).federate([ann, ben]), 20, shuffle=True)
    first, second = ([labels_of(batch) for batch in loader] for _ in range(2))
    assert first != second
    assert [sorted(each) for each in first] == [[*range(20)], [*range(20, 40)]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"num_iterators": 2}, [["ann", "ben"], ["ann", "dee"]]),
        ({"iter_per_worker": True}, [["ann", "ben", "dee"], ["ann"]]),
    ],
)
def test_several_iterators_drop_no_batch(workers, options, expected):
    loader = sy.FederatedDataLoader(numbered(7).federate(workers), 2, **options)
    steps = list(loader)
    assert [[worker.id for worker in step] for step in steps] == expected
    assert sorted(n for step in steps for each in step.values() for n in labels_of(each)) == [
        *range(7)
    ]
    iter(loader)
    assert len(next(loader)) == len(expected[0])


@pytest.mark.parametrize("transform", [None, lambda row: (row - row.mean()) / 2])
def test_the_messages_for_a_batch_do_not_grow_with_it(ann, transform):
    rows = torch.randn(2048, 3)
    dataset = sy.BaseDataset(rows.send(ann), torch.zeros(2048).send(ann), transform)

    def cost(batch_size):
        batches = iter(sy.FederatedDataLoader(sy.FederatedDataset([dataset]), batch_size, True))
        next(batches)
        with sy.traffic() as sent:
            next(batches)
        return sent.coordinator_bytes

    assert cost(1024) < 1.1 * cost(4)
    expected = torch.stack([(transform or torch.clone)(row) for row in rows[:5]])
    assert_close(dataset.batch(slice(5))[0].get(), expected)


def test_a_local_transform_is_applied_before_sending(ann):
    data = torch.ones(2, 2)
    dataset = sy.BaseDataset(data, [0, 1], transform=lambda array: torch.from_numpy(array) * 3)
    assert dataset.send(ann)[1][0].get().tolist() == [3, 3]
    assert data.location is None


def test_nothing_is_left_after_training(ann, ben, no_collector):
    loader = sy.FederatedDataLoader(numbered(12).federate([ann, ben]), 4, shuffle=True)
    before = ann.object_count(), ben.object_count()

    def train():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for data, _ in [*loader, *loader]:
            model.send(data.location)(data).sum().backward()
            optimizer.step()
            model.get()

    train()
    assert (ann.object_count(), ben.object_count()) == before


@pytest.mark.parametrize(
    ("cause", "attempt"),
    [
        ("3 rows of data and 2 targets", lambda w: sy.BaseDataset(torch.ones(3), torch.ones(2))),
        ("one worker", lambda w: sy.BaseDataset(torch.ones(1).send(w), torch.ones(1))),
        ("rows of one shape", lambda w: sy.BaseDataset([[1], [2, 3]], [0, 1])),
        ("call send", lambda w: sy.FederatedDataset([sy.BaseDataset([1], [1])])),
        ("torch.cat", lambda w: sy.FederatedDataset([sy.BaseDataset([1], [1]).send(w)] * 2)),
        ("a row for each", lambda w: numbered(0).federate([w])),
        ("a pair", lambda w: TensorDataset(torch.ones(2)).federate([w])),
        ("'zed' has none", lambda w: numbered(2).federate([w])["zed"]),
        ("federate", lambda w: sy.FederatedDataLoader(numbered(2))),
        ("batch_size", lambda w: sy.FederatedDataLoader(numbered(2).federate([w]), 0)),
        ("not an option", lambda w: sy.FederatedDataLoader(numbered(2).federate([w]), shufle=1)),
        ("sampler", lambda w: sy.FederatedDataLoader(numbered(2).federate([w]), sampler=[0])),
        ("differ", lambda w: sy.federated_avg({1: nn.Linear(1, 1), 2: nn.Linear(1, 2)})),
        ("no optimizer", lambda w: sy.Optims([], torch.optim.SGD([torch.ones(1)])).get_optim(w)),
    ],
)
def test_bad_input(trio, cause, attempt):
    with pytest.raises(sy.HushError, match=cause):
        attempt(trio[0])


@pytest.mark.parametrize("place", ["local", "sent", "shared"])
def test_the_average_covers_buffers_and_spares_its_inputs(ann, ben, place):
    models = {size: nn.BatchNorm1d(2) for size in (1.0, 2.0, 6.0)}
    for size, model in models.items():
        nn.init.constant_(model.weight, size), nn.init.constant_(model.running_var, 2 * size)
        {"local": id, "sent": lambda m: m.send(ann), "shared": lambda m: m.share(ann, ben)}[place](
            model
        )
    results = [sy.federated_avg(models), models[1.0]]
    average, first = (m if place == "local" else m.get().float_precision() for m in results)
    assert_close(
        (average.weight[0].item(), average.running_var[0].item()), (3, 6), check_dtype=False
    )
    assert first.weight[0] == 1


def test_optims_keep_each_workers_state_apart(ann, ben):
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optims = sy.Optims(["ann", ben], torch.optim.SGD(model.parameters(), lr=1, momentum=0.5))
    for worker, slope in (ann, 1.0), (ben, 10.0), (ann, 1.0):
        optimizer = optims.get_optim(worker.id)
        optimizer.zero_grad()
        model.send(worker)(torch.tensor([slope])).backward()
        optimizer.step()
        model.get()
    assert (model.weight.item(), optims.count()) == (-(1 + 10 + 1.5), 2)
