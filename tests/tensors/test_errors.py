"""Bad input gets an error that names its cause, and loses nothing."""

import io
import math

import pytest
import torch
from support import plain
from torch import nn
from torch.nn import functional

import hushtorch as sy


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (math.nan, r"NaN.*4\.4e\+12.*nan_to_num"),
        (-math.inf, r"infinity.*4\.4e\+12.*nan_to_num"),
        (2.0**42, r"limit is 4\.4e\+12.*Scale the data down.*precision_bits"),
        (-(2**62), r"limit is 4\.61e\+18"),
        (-(2**63), r"limit is 4\.61e\+18"),
    ],
)
def test_what_cannot_be_encoded_is_refused(hide, bad, cause):
    with pytest.raises(sy.RangeError, match=cause):
        hide(torch.tensor([1, bad]))


@pytest.mark.filterwarnings("error")
def test_a_large_value_that_fits_gets_no_warning(hide):
    assert plain(hide(torch.tensor([-(2.0**41)]))).item() == -(2.0**41)


@pytest.mark.parametrize(
    ("name", "overflow"),
    [
        ("mul", lambda x: x * x * x),
        ("mul_", lambda x: x.mul_(x * x)),
        ("pow", lambda x: x**3),
        ("mm", lambda x: x @ x),
        ("mm", lambda x: x @ torch.tensor([[99.5, 1], [1, 1]])),
        ("convolution", lambda x: functional.conv2d(x[None], x[None, None])),
        ("mse_loss", lambda x: functional.mse_loss(x * 100, -x)),
        ("mul", lambda x: x * 10**9),
        ("mul", lambda x: x * 1e30),
        ("add", lambda x: x * (8 * 10**7) + x * (8 * 10**7)),
        ("sum", lambda x: (x * (8 * 10**7)).sum()),
    ],
)
def test_an_overflow_names_the_op(hide, name, overflow):
    x = hide(torch.full((2, 2), 50_000.0))
    with pytest.raises(sy.RangeError, match=rf"^aten\.{name}: overflow.*limit"):
        overflow(x)
    assert plain(x + 1).unique().tolist() == [50_001]


def test_an_overflow_in_backward_names_the_op(hide):
    x = hide(torch.full((2,), 2000.0)).requires_grad_()
    with pytest.raises(sy.RangeError, match=r"aten\.mul: overflow"):
        ((x * x).sum() * 1000.5).backward(hide(torch.tensor(1e7)))


@pytest.mark.parametrize(
    ("cause", "holders", "options"),
    [
        ("at least two holders", ["alice"], {}),
        ("at least two holders", [], {}),
        ("'alice' is repeated", ["alice", "bob", "alice"], {}),
        (
            "'bob' cannot be both a holder and the dealer",
            ["alice", "bob"],
            {"crypto_provider": "bob"},
        ),
        ("'me' cannot be both a holder and the dealer", ["alice", "me"], {}),
        ("unknown worker 'nobody'", ["alice", "nobody"], {}),
        ("one by one", [["alice", "bob"]], {}),
        ("unknown protocol", ["alice", "bob"], {"protocol": "magic"}),
    ],
)
def test_bad_sets_of_workers(trio, cause, holders, options):
    x = torch.ones(2)
    with pytest.raises(sy.UsageError, match=cause):
        x.share(*holders, **options)
    assert plain(x.share(*trio, protocol="snn")).tolist() == [1, 1]


def test_operands_on_different_holders(trio):
    alice, bob, carol = trio
    x = torch.ones(2).share(alice, bob)
    with pytest.raises(sy.PlacementError, match=r"different holders.*'bob'.*'carol'"):
        x + torch.ones(2).share(alice, carol)
    with pytest.raises(sy.PlacementError, match=r"this script.*dealer: 'carol'"):
        x + torch.ones(2).share(alice, bob, crypto_provider=carol)
    assert plain(x + torch.ones(2).share(bob, alice)).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("error", "cause", "attempt"),
    [
        (
            sy.UnsupportedError,
            "linalg_eig: there is no rule",
            lambda x: torch.linalg.eig(x[:2, :2]),
        ),
        (sy.UnsupportedError, r"aten.lgamma: there is no rule", lambda x: x.lgamma()),
        (sy.UnsupportedError, "shape of its result would reveal", lambda x: x.nonzero()),
        (sy.UnsupportedError, "secret index or mask", lambda x: x[x > 0]),
        (sy.UnsupportedError, "would not be secret", torch.poisson),
        (sy.UnsupportedError, "would not be secret", lambda x: torch.zeros_like(x).cauchy_()),
        (sy.UnsupportedError, "torch.save", lambda x: torch.save(x, io.BytesIO())),
        (sy.UnsupportedError, "another dtype", lambda x: x.view(torch.int32)),
        (sy.PrivacyError, "would reveal a secret", lambda x: x.sum().item()),
        (sy.PrivacyError, "would reveal a secret", lambda x: bool(x.sum() > 0)),
        (sy.PrivacyError, "would reveal a secret", lambda x: float(x[0, 0])),
        (sy.PrivacyError, "would reveal a secret", lambda x: f"{x.sum():.2f}"),
        (sy.PrivacyError, "would reveal a secret", lambda x: torch.equal(x, x)),
        (sy.PrivacyError, "would reveal a secret", lambda x: x.tolist()),
        (sy.PrivacyError, "would reveal a secret", lambda x: x.numpy()),
        (sy.PlacementError, r"call get\(\) first", lambda x: x.float_precision()),
        (sy.PlacementError, "Share that tensor first", lambda x: torch.ones(2, 2).add_(x)),
        (sy.PlacementError, "Share that tensor first", lambda x: torch.ones(2, 2).copy_(x)),
        (sy.PlacementError, "share that tensor", lambda x: torch.ones(2, 2).fix_prec().add_(x)),
        (sy.PlacementError, "Share that tensor first", lambda x: setattr(torch.ones(2), "data", x)),
        (sy.UnsupportedError, "another process", lambda x: x.share_memory_()),
        (sy.UnsupportedError, "to float", lambda x: functional.avg_pool2d(x.long()[None], 2)),
        (sy.UnsupportedError, "would not be secret", torch.poisson),
        (sy.UnsupportedError, "complex", lambda x: x * 1j),
        (sy.RangeError, "does not fit torch.uint8", lambda x: x.byte() * 200 + x.byte() * 200),
        (sy.RangeError, "division by zero", lambda x: x / 0),
        (sy.RangeError, "secret divisor", lambda x: x / (x - x)),
        (sy.RangeError, "infinity", lambda x: x + math.inf),
        (sy.RangeError, "NaN", lambda x: x * torch.tensor([1, math.nan])),
        (sy.RangeError, "out of bounds", lambda x: functional.cross_entropy(x, 2 * x[0].long())),
        (RuntimeError, "cannot be multiplied", lambda x: x @ torch.ones(3, 3)),
        (RuntimeError, "match the broadcast shape", lambda x: x[0].add_(x)),
    ],
)
def test_a_refused_op_leaves_its_operand_usable(share, error, cause, attempt):
    x = share(torch.ones(2, 2))
    with pytest.raises(error, match=cause):
        attempt(x)
    assert plain(x @ x).tolist() == [[2, 2], [2, 2]]


def test_training_a_plain_model_on_secret_data_says_to_share_it(share):
    model = nn.Linear(2, 1)
    model(share(torch.ones(2))).backward()
    with pytest.raises(sy.PlacementError, match="share the model"):
        torch.optim.SGD(model.parameters(), lr=0.1).step()


def test_a_tensor_that_is_gone(trio):
    fetched, cleared = (torch.ones(2).share(*trio) for _ in range(2))
    fetched.get()
    with pytest.raises(sy.PlacementError, match=r"freed by get\(\)"):
        fetched + 1
    trio[1].clear_objects()
    with pytest.raises(sy.WorkerError, match=r"'bob'.*clear_objects"):
        cleared.get()
    with pytest.raises(sy.PlacementError, match="not shared"):
        torch.ones(2).get()


@pytest.mark.parametrize(
    "options",
    [
        {"precision_bits": 0},
        {"precision_bits": 41},
        {"precision_bits": 1.5},
        {"precision_fractional": 13},
        {"precision_fractional": 3, "precision_bits": 10},
        {"dtype": "int"},
    ],
    ids=str,
)
def test_bad_precisions(options):
    with pytest.raises(sy.UsageError, match=r"precision|dtype"):
        torch.ones(1).fix_precision(**options)
