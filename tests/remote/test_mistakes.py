"""A call that torch refuses for a public reason gives no number, on any kind of worker."""

import error_sweep
import pytest
import torch
from support import plain
from torch.nn import functional

import hushtorch as sy
from hushtorch.tensors import stand_ins

LABELS = torch.tensor([0, 2])
MISTAKES = {
    "a label past the classes": lambda x: functional.cross_entropy(x, LABELS + 1),
    "a label of -1": lambda x: functional.cross_entropy(x, LABELS - 1),
    "a label of a pixel": lambda x: functional.nll_loss(x[..., None], LABELS[:, None] + 1),
    "a label of a margin": lambda x: functional.multi_margin_loss(x, LABELS + 1),
    "one of several labels": lambda x: functional.multilabel_margin_loss(
        x, LABELS.repeat(3, 1).T + 1
    ),
    "too few labels": lambda x: functional.cross_entropy(x, LABELS[:1]),
    "too few class weights": lambda x: functional.cross_entropy(x, LABELS, x[0, :1].detach()),
    "a target above 1": lambda x: functional.binary_cross_entropy(x / 9, torch.full((2, 3), 2.0)),
    "a normalised shape": lambda x: functional.layer_norm(x, [2]),
    "a layer's weight": lambda x: functional.layer_norm(x, [3], x[0, :1]),
    "an RMS shape": lambda x: functional.rms_norm(x, [2]),
    "a float index": lambda x: x[x[0] * 0],
    "a float index to gather": lambda x: x.gather(1, x * 0),
    "a float index to write at": lambda x: x.index_add(0, x[:, 0] * 0, x),
    "a float word": lambda x: functional.embedding(x * 0, x),
    "a bool word": lambda x: functional.embedding(x > 0, x),
    "a float label": lambda x: functional.nll_loss(x, x[:, 0] * 0),
    "an index past the end": lambda x: x[LABELS],
    "a negative index to select": lambda x: x.index_select(1, LABELS - 1),
    "a word past the end": lambda x: functional.embedding(LABELS, x),
    "an index too wide to gather": lambda x: x[:1].gather(1, x.long() * 0),
    "a dimension that is not there": lambda x: x.softmax(2),
    "a dimension twice": lambda x: x.norm(dim=(1, 1)),
    "too many to pick": lambda x: x.topk(4),
    "integers // 0": lambda x: x.long() // 0,
    "integers % 0": lambda x: x.long() % 0,
    "integers // a zero among others": lambda x: x.long() // torch.arange(3),
    "integers to a negative power": lambda x: x.long() ** -1,
    "a softmax of integers": lambda x: x.long().softmax(1),
    "the negative of booleans": lambda x: -(x > 0),
    "a probability above 1": lambda x: torch.native_dropout(x, 1.5, True),
    "a negative threshold": lambda x: functional.softshrink(x, -1.0),
    "a delta of zero": lambda x: functional.huber_loss(x, x + 1, delta=0.0),
    "slopes in the wrong order": lambda x: functional.rrelu(x, 0.3, 0.1),
}


@pytest.fixture(params=["shares", "pointers"])
def conceal(request, ann, ben, dee):
    if request.param == "pointers":
        return lambda target: sy.send(target, ann)
    return lambda target: sy.share(target, ann, ben, crypto_provider=dee)


def scores():
    return torch.arange(6.0).view(2, 3)


@pytest.mark.slow
def test_the_errors_in_torchs_databases(conceal):
    assert len(error_sweep.errors()) > 500
    assert error_sweep.missed_errors(conceal) == []


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_raises_each_time_and_loses_nothing(conceal, name):
    refusal = (RuntimeError, IndexError, ValueError)
    with pytest.raises(refusal):
        MISTAKES[name](scores())
    x = conceal(scores())
    for _ in range(2):
        with pytest.raises(refusal):
            [error_sweep.read(each) for each in error_sweep.tensors_in(MISTAKES[name](x))]
    assert torch.equal(error_sweep.read(x + 1), scores() + 1)


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod, torch.div])
@pytest.mark.parametrize("zero", [0, 0.0, torch.tensor([1.0, 0, 2])], ids=["int", "float", "among"])
def test_floats_over_a_public_zero(workers, divide, zero):
    x = sy.share(scores(), *workers[:2], crypto_provider=workers[2])
    with pytest.raises(sy.RangeError, match="division by zero"):
        divide(x, zero)


def test_a_cached_check_does_not_cover_a_call_with_other_values(share):
    x = share(scores())
    functional.cross_entropy(x, LABELS), functional.softshrink(x, 1.0), x.long() // 2
    for name in "a label of -1", "a negative threshold", "integers // 0":
        with pytest.raises((RuntimeError, ValueError)):
            MISTAKES[name](x)


def test_mixed_dtypes_give_the_right_answer_and_a_warning(share):
    x = share(scores())
    with pytest.warns(UserWarning, match="aten.mm works .* would fail on plain tensors"):
        product = x @ scores().double().T
    assert torch.equal(plain(product).float(), scores() @ scores().T)
    with pytest.warns(UserWarning, match="would fail on plain tensors"):
        loss = functional.cross_entropy(x, LABELS.int())
    torch.testing.assert_close(plain(loss), functional.cross_entropy(scores(), LABELS))


def test_checking_draws_no_random_numbers(conceal):
    x, generator = conceal(torch.ones(7, 11)), torch.Generator()
    own = generator if isinstance(x, sy.SharedTensor) else None
    states = []
    for _ in range(2):  # The first calls are checked, and the second are known.
        torch.manual_seed(0), generator.manual_seed(0)
        functional.dropout(x), torch.rrelu(x, training=True, generator=own)
        states.append([torch.get_rng_state(), generator.get_state()])
    torch.testing.assert_close(*states)


def test_large_operands_are_checked_without_their_memory(share, monkeypatch):
    monkeypatch.setattr(stand_ins, "_MOST_ELEMENTS", 0)
    monkeypatch.setattr(stand_ins, "_outcomes", {})
    x, mask = share(scores()), scores() > 2
    x[mask] = x[mask] * 2
    assert torch.equal(plain(x), scores() * (1 + mask))
    for name in "a normalised shape", "a float index", "a float word", "integers // 0":
        with pytest.raises((RuntimeError, IndexError, ValueError)):
            MISTAKES[name](x)
