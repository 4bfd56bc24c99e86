"""`x[x.argmax()]` and its kind, against torch, with the index never read."""

import pytest
import torch
from support import counting_reveals, plain, reals

import hushtorch as sy

ROWS, MASK = torch.tensor([1, 0, 1]), torch.tensor([[True, False, True]] * 2)
KEYS = {
    "alone": lambda i, j: i,
    "negative": lambda i, j: i - 2,
    "narrow": lambda i, j: i.int(),
    "two": lambda i, j: (i, j),
    "after a slice": lambda i, j: (slice(None), j),
    "after an ellipsis": lambda i, j: (..., j),
    "among others": lambda i, j: (0, None, j, slice(1, 3)),
    "apart from a list": lambda i, j: (i, slice(None), [0, 2]),
    "between tensors": lambda i, j: (ROWS, j, ROWS),
    "after a mask": lambda i, j: (MASK, j),
}


@pytest.fixture(params=["shares", "copies", "pointer"])
def conceal(request, ann, ben, dee):
    """The script reads an index on one worker with no policy, but not one on several."""
    if request.param == "shares":
        return lambda x: sy.share(x, ann, ben, crypto_provider=dee)
    return lambda x: sy.send(x, *([ann, ben] if request.param == "copies" else [ann]))


def read(x):
    if not isinstance(x, sy.RemoteTensor):
        return plain(x)
    fetched = x.copy().get()
    return fetched[0] if isinstance(fetched, list) else fetched


def indices(conceal):
    votes = conceal(torch.tensor([0.0, 5, -1]))
    return votes.argmax(), votes.argmin()


@pytest.mark.parametrize("name", KEYS)
def test_reading_and_writing_with_gradients(conceal, name):
    start, weights, outcomes = reals(2, 3, 4), torch.randint(9, (2, 3, 4)), []
    for place in torch.clone, conceal:
        key, leaf = KEYS[name](*indices(place)), place(start).requires_grad_()
        x = leaf.clone()
        x[key] = x[key] * 2 + 1
        (x * weights).sum().backward()
        outcomes.append([read(each) for each in (leaf[key], x, leaf.grad)])
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_write_to_what_was_picked_reaches_the_tensor(conceal):
    outcomes = []
    for place in torch.clone, conceal:
        x, (i, j) = place(torch.arange(9.0).view(3, 3)), indices(place)
        x[i] += 1
        x[i][j] = 70
        x[:, i].mul_(2).add_(1)
        x[j, j] = torch.tensor(3)
        x[j].clone().zero_()
        outcomes.append(read(x))
    torch.testing.assert_close(*outcomes)


def test_a_write_that_cannot_reach_it_is_refused(share):
    x, (i, _) = share(torch.ones(3)), indices(share)
    picked = x[i]
    x.add_(1)
    for target in picked, (x * share(torch.ones(3)).requires_grad_())[i]:
        with pytest.raises(sy.UnsupportedError, match=r"x\[i\] = x\[i\] \+ 1"):
            target.mul_(5)
    assert plain(x).tolist() == [2, 2, 2]


def test_nothing_is_revealed(share):
    x, table = share(torch.tensor([1.0, 7, 3])), torch.tensor([10, 20, 30])
    with counting_reveals() as reveals:
        best = x.argmax()
        picks = [x[best], table.fix_precision()[best], table[best[None]][0]]
    assert not reveals
    assert [plain(each).item() for each in picks] == [7, 20, 20]
    with pytest.raises(sy.PrivacyError, match=r"table\[i\[None\]\]\[0\]"):
        table[best]


def test_a_dropped_copy_keeps_no_shares_alive(trio, no_collector):
    x = torch.ones(3).share(*trio[:2], crypto_provider=trio[2])
    picked = x[x.argmax()]
    assert trio[0].object_count()
    del x, picked
    assert trio[0].object_count() == 0


def test_in_a_plan(ann):
    plan = sy.func2plan([(3,)])(lambda x: x[x.argmax()] * 2).send(ann)
    assert plan(torch.tensor([1.0, 7, 3]).send(ann)).get() == 14


@pytest.mark.parametrize(
    "write",
    [
        *(getattr(torch.Tensor, f"{name}_") for name in ("gt", "ge", "lt", "le", "eq", "ne")),
        lambda view, other: view.fill_(other[0]),
        lambda view, other: view.masked_fill_(torch.tensor([True, False]), other[0]),
        lambda view, other: view.index_fill_(0, torch.tensor([1]), other[0]),
    ],
)
def test_an_integer_view_is_written_from_what_needs_a_gradient(conceal, write):
    outcomes = []
    for place in torch.clone, conceal:
        x = place(torch.tensor([[1, 2], [3, 4]]))
        write(x[1], place(torch.tensor([-3.5, 4])).requires_grad_())
        outcomes.append(read(x).tolist())
    assert outcomes[1] == outcomes[0]
