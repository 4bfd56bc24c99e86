import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import Dataset, TensorDataset, default_collate

import hushtorch as sy
from hushtorch.federated.pointers import pieces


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


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ROWS", 2)


def assert_holds(chunk, data, targets):
    chunk.get()
    assert_close([chunk.data, chunk.targets], [data, targets], rtol=0, atol=0)


@pytest.mark.parametrize(
    "values",
    [
        [1, 2, 3, 4, 5],
        [1, 2, 3, 0.1, 5],
        [0.1, 0.2, 3, 0.4, 2**40 + 1],
        [True, False, 3, 4, True],
        [np.float32(0.1), np.float32(2), 0.1, 4.0, 5.0],
        [np.full((2, 3), n, np.uint8) for n in range(5)],
        [torch.tensor([n]) for n in (1, 2, 0.5, 4, 5)],
        [*torch.ones(4, 2), torch.full((2,), 0.1, dtype=torch.float64)],
        [*torch.ones(5, 2, requires_grad=True)],
        [*torch.ones(5, 0)],
    ],
)
def test_pieces_give_what_collating_a_whole_chunk_does(ann, small_pieces, values):
    before = ann.object_count()
    chunk = sy.federate([(each, each) for each in values], [ann])[ann]
    assert ann.object_count() == before + 2
    assert not chunk.data.requires_grad
    assert_holds(chunk, *[default_collate(values)] * 2)


def test_each_row_is_read_once_and_only_a_piece_is_held(ann, ben, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 3 * 400)
    read, held = [], []

    class Rows(Dataset):
        def __len__(self):
            return 41

        def __getitem__(self, index):
            row = torch.full((100,), float(index))
            read.append(weakref.ref(row))
            held.append(sum(each() is not None for each in read))
            return row, index

    federated = Rows().federate([ann, ben])
    assert (len(read), max(held)) == (41, 3 + 1)  # A chunk's first item is kept.
    assert_holds(federated[ben], torch.arange(21.0, 41).repeat(100, 1).T, torch.arange(21, 41))


def test_a_shape_that_changes_between_pieces_is_not_broadcast(ann, small_pieces):
    with pytest.raises(RuntimeError, match=r"(?s)equal size.*rows 2 to 3"):
        sy.federate([(torch.ones(size), 0) for size in (3, 3, 1, 1)], [ann])


@pytest.mark.parametrize("rows", [2, 5])
def test_a_list_is_one_row(ann, small_pieces, rows):
    data = torch.arange(rows * 4).view(rows, 2, 2)
    federated = sy.federate([(row, 0) for row in data.tolist()], [ann])
    assert_holds(federated[ann], data, torch.zeros(rows, dtype=torch.int64))


@pytest.mark.parametrize("kind", ["fixed", "sent"])
def test_rows_that_are_not_plain_tensors(ann, ben, small_pieces, kind):
    rows = sy.BaseDataset(torch.arange(5.0), torch.arange(5.0))
    rows = rows.fix_precision() if kind == "fixed" else rows.send(ben)
    chunk = rows.federate([ann])[ann].get()
    chunk = chunk.float_precision() if kind == "fixed" else chunk.get()
    assert chunk.data.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    "collate_fn",
    [None, default_collate, lambda items: ([e["x"] for e in items], [e["labels"] for e in items])],
)
def test_dict_items_and_collate_fn(ann, small_pieces, collate_fn):
    data = torch.randn(5, 3)
    items = [{"labels": number, "x": row} for number, row in enumerate(data)]
    assert_holds(sy.federate(items, [ann], collate_fn=collate_fn)[ann], data, torch.arange(5))


@pytest.mark.parametrize(
    ("cause", "items", "collate_fn"),
    [
        (r"\['x', 'mask', 'labels'\].*fl.simulate", [{"x": 1, "mask": 1, "labels": 1}], None),
        (r"\['x', 'y'\].*collate_fn", [{"x": 1, "y": 1}], None),
        ("different keys", [{key: 1, "labels": 1} for key in "xxz"], None),
        ("each item to be a pair", [(1, 1), (1, 1), (1, 1, 1)], None),
        ("must be numbers", [("text", 1)] * 3, None),
        (
            "convert them to one",
            [(torch.tensor(each), 0) for each in (0.5, 2**24 + 1, np.float64(1))],
            None,
        ),
        ("convert them to one", [1, 2, 0.5], lambda items: (items, items)),
        ("one fixed shape", [3, 3, 1], lambda items: (torch.ones(len(items), max(items)), items)),
        ("2 items gave 1 rows", [1, 2], lambda items: (items[:1], items[:1])),
        ("collate_fn returns to be a pair", [1, 2], torch.tensor),
        ("must be a function", [(1, 1)], "pad"),
    ],
)
def test_items_that_cannot_be_federated(ann, small_pieces, cause, items, collate_fn):
    with pytest.raises(sy.UsageError, match=cause):
        sy.federate(items, [ann], collate_fn=collate_fn)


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
    # The first optimizer imports torch's compiler, which leaves its callers' frames in a cycle.
    torch.optim.Adam([torch.ones(1)])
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
