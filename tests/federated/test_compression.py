"""Top-k and quantisation with error feedback, against plain float64 loops."""

import pytest
import regression
import torch
from regression import CLIENTS, ROUNDS, START, batches_of, mean, updates, weights_of
from torch import nn
from torch.testing import assert_close

import hushtorch as sy
from hushtorch import federated as fl


def top(count):
    return lambda v: v * (v.abs() >= v.abs().sort().values[-count])


def rounded(bits):
    def of_block(v):
        if bits == 1:
            return v.abs().mean() * torch.where(v > 0, 1, -1)
        step = v.abs().max() / (2 ** (bits - 1) - 1)
        return (v / step).round() * step if step else v

    return lambda v: torch.cat([*map(of_block, v.split(1024))])


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize(
    ("compressor", "rule"),
    [
        (fl.TopK(0.34), top(1)),
        (fl.TopK(0.6, error_feedback=False), top(2)),
        (fl.Quantize(1), rounded(1)),
        (fl.Quantize(3), rounded(3)),
    ],
    ids=["top", "no feedback", "sign", "three bits"],
)
def test_a_run_follows_error_feedback(batched, compressor, rule):
    w, errors = START, dict.fromkeys(CLIENTS, 0)
    for batches in batches_of():
        sent = {}
        for client, update in updates(w, batches).items():
            sent[client] = rule(corrected := update + errors[client])
            errors[client] = (corrected - sent[client]) * compressor.error_feedback
        w = w + mean(sent)
    assert_close(weights_of(regression.simulate(compress=compressor, batched=batched)), w)


@pytest.mark.parametrize("bits", [1, 2, 5, 8, 16])
@pytest.mark.parametrize("length", [1, 7, 1024, 2051])
def test_packed_bits_decode_to_the_rounded_numbers(bits, length):
    rows = torch.randn(
        3, length, generator=torch.Generator().manual_seed(bits), dtype=torch.float64
    )
    rows[1] *= torch.logspace(-30, 30, length)
    rows[2, :1024] = 0
    compressor = fl.Quantize(bits)
    encoded = compressor._encode(rows)
    assert compressor._is_valid([each[:1] for each in encoded], length)
    assert_close(
        compressor._decode(encoded, length),
        torch.stack([*map(rounded(bits), rows)]),
        atol=0,
        rtol=1e-12,
    )


@pytest.mark.parametrize(
    ("compressor", "size"),
    [(None, 4 * 610), (fl.TopK(0.1), 8 * 61), (fl.Quantize(8), 616 + 4), (fl.Quantize(1), 77 + 4)],
)
def test_costs_count_what_is_sent(compressor, size):
    clients = fl.synthetic(clients=3, samples=20)
    result = fl.simulate(nn.Linear(60, 10), clients, rounds=1, compress=compressor)
    assert {(each.bytes_written, each.bytes_read) for each in result.history[0].costs} == {
        (size, 4 * 610)
    }


@pytest.mark.parametrize("compressor", [fl.TopK(0.34), fl.Quantize(1), fl.Quantize(4)], ids=repr)
def test_nan_is_rejected_and_is_not_kept_as_an_error(compressor):
    calls = []

    def once(report, _):
        calls.append(None)
        return report * torch.tensor([1, torch.nan, 1]) if len(calls) == 1 else report

    result = regression.simulate(compress=compressor, corrupted=0.2, attack=once)
    assert [len(record.rejected) for record in result.history] == [1, 0, 0]


def test_a_resumed_run_keeps_the_errors(tmp_path):
    options = {"algorithm": fl.Scaffold(), "compress": fl.TopK(0.34), "clients_per_round": 3}
    regression.simulate(**options, checkpoint=tmp_path / "run")
    options["rounds"] = 2 * ROUNDS
    resumed = regression.simulate(**options, checkpoint=tmp_path / "run", resume=True)
    assert torch.equal(weights_of(resumed), weights_of(regression.simulate(**options)))


@pytest.mark.parametrize("indices", [[3], [-1], [0, 1], [0.5]])
def test_a_peers_indices_are_checked(indices):
    encoded = torch.ones(1, len(indices)), torch.tensor([indices])
    assert not fl.TopK(0.34)._is_valid(encoded, 3)


def test_wrong_options_are_refused():
    for make in lambda: fl.TopK(0), lambda: fl.TopK(10), lambda: fl.Quantize(32):
        with pytest.raises(sy.UsageError, match="must be a number"):
            make()
    with pytest.raises(sy.UsageError, match=r"fl\.TopK"):
        regression.simulate(compress=0.01)
    with pytest.raises(sy.UsageError, match="secure sum"):
        regression.simulate(compress=fl.TopK(), secure=fl.SecureAggregation("a", "b"))
