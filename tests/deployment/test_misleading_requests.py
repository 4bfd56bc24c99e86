"""Hand-made ops must not make a request false, nor make a refusal depend on the data's values."""

import msgspec
import pytest
import torch
from clinics import NORTH, clinics, hosted, parties, shared

import hushtorch as sy
from hushtorch.runtime.aten.specs import Spec
from hushtorch.runtime.aten.templates import CallTemplate, Operand
from hushtorch.runtime.coordinator.network import next_number
from hushtorch.runtime.transport import messages
from hushtorch.tables.analysis import run_verified
from hushtorch.tables.summary_analyses import Histogram

__all__ = ["clinics", "parties"]
A, B, C = map(Operand, range(3))


def call(op, args, inputs, kwargs=None, result=None, reshaped=()):
    """Runs a hand-made op at north. If it has a result, that is like `result`, and is returned."""
    north, (name, overload) = inputs[0].location, op.split(".")
    specs, made = ([], []) if result is None else ([Spec.of(result)], [result.clone().send(north)])
    template = CallTemplate(name, overload, args, kwargs or {}, "float32", [*reshaped], specs)
    ids, outputs = ([each._live_handle.id for each in some] for some in (inputs, made))
    north._network.send_queued()
    north._network.push()
    encoded = msgspec.msgpack.encode(template)
    command = messages.Call(next_number(), encoded, ids, [], outputs, [], None)
    north._network.deliver(command, {"north": ()})
    return made[0] if made else None


def release(parties, result):
    with parties.answering() as asked:
        sy.request(result)
    return dict(asked)["north"].release


def indices(x):
    """Two private indices for a length of 1. Only the first is in range."""
    return [(x[0, :1] > threshold).long() for threshold in (NORTH[0, 0] + 1, NORTH[0, 0] - 1)]


def test_a_failure_does_not_decide_whether_a_tensor_becomes_private(clinics):
    x, north = hosted(clinics), clinics["north"]
    for index in indices(x):
        bystander = torch.zeros(1).send(north)
        call(
            "index_select.default", [A, 0, B], [x[0, :1], index, bystander], {}, torch.zeros(1), [2]
        )
        assert north._network.is_private("north", bystander._live_handle.id)


def test_a_failure_does_not_decide_which_rows_a_result_or_its_operand_has(parties, clinics):
    x, seen = hosted(clinics), []
    for index in indices(x):
        operand = x[0, :1].clone()
        result = call(
            "index_fill_.int_Scalar", [A, 0, B, 0.0], [operand, index], {}, torch.zeros(1), [0]
        )
        result.copy_(x[1, :1])
        result.add_(hosted(clinics, name="unshared")[0, :1])
        for each in result, operand:
            with parties.answering(approves=False) as asked, pytest.raises(sy.PrivacyError):
                sy.request(each)
            seen.append(dict(asked)["north"].release.rows)
    assert seen[:2] == seen[2:]


def test_an_out_argument_that_is_resized_keeps_its_rows(parties, clinics):
    x, one = hosted(clinics).clone(), torch.ones(1).send(clinics["north"])
    call("add.out", [A, A], [one, x], {"out": B})
    assert release(parties, x[2]).rows["patients"][0] > 0
    buffer = torch.zeros(8).send(clinics["north"])
    call("add.out", [A, B], [hosted(clinics), one, buffer[:1]], {"out": C})
    assert release(parties, buffer[4:6]).rows["patients"][0] > 0


def test_keywords_in_another_order_do_not_hide_a_row(parties, clinics):
    x = hosted(clinics)
    target = torch.zeros_like(x[0])
    call("copy_.default", [], [x[2], target], {"src": A, "self": B})
    assert release(parties, target).rows["patients"] == (1, 4)


@pytest.mark.parametrize("is_product", [False, True])
def test_a_weight_of_zero_does_not_hide_a_row_that_a_nan_can_carry(parties, clinics, is_product):
    signal, zero = 1 / (hosted(clinics)[2:3] > 6).float(), torch.zeros(1, 1).send(clinics["north"])
    carried = (zero @ signal if is_product else (zero * signal).sum(0)).isnan()
    assert release(parties, carried).rows["patients"][0] > 0
    assert carried.get().flatten().tolist() == [True, False]


def test_only_the_encoders_own_check_is_left_out_of_a_listing(parties, clinics):
    x = hosted(clinics)
    factor = x[2, 1].clone()
    torch._assert_async(factor)
    assert "a = patients.inputs[2, 1]" in release(parties, (x * factor).mean(0)).listing
    byte = x[2, 1].to(torch.uint8).view(torch.bool).clone()
    torch._assert_async(byte)
    assert release(parties, byte).rows["patients"][0] > 0


def test_an_unused_operand_does_not_lend_its_listing(parties, clinics):
    x = hosted(clinics)
    copy = call("clone.default", [B], [x.mean(0), x[2] + x.mean(0)], {}, torch.zeros(2))
    assert "patients.inputs[2]" in " ".join(release(parties, copy).listing)


def test_weights_that_differ_in_their_last_digits_do_not_look_equal(parties, clinics):
    weights = torch.ones(8, dtype=torch.float64)
    weights[5] += 2**-20
    total = weights.send(clinics["north"]) @ hosted(clinics).double().flatten()
    assert "1.0 to 1.0000009" in " ".join(release(parties, total).listing)


def test_noise_that_the_coordinator_can_read_is_not_called_secret(parties, clinics):
    mean = shared(clinics, hosted(clinics)).mean(0)
    known, hidden = torch.randn_like(shared(clinics, torch.zeros(2))), torch.randn_like(mean)
    assert "the coordinator may know" in release(parties, mean + known).listing[-1]
    assert "<secret gaussian noise>" in release(parties, mean + hidden).listing[-1]


@pytest.mark.parametrize(
    "pool", [lambda a, b: torch.cat([a, b]).mean(0), lambda a, b: a.mean(0) + b.mean(0)]
)
def test_rescaling_that_cancels_one_owner_is_listed(parties, clinics, pool):
    north, south = (shared(clinics, hosted(clinics, owner)) for owner in ("north", "south"))
    assert "2^" not in " ".join(release(parties, pool(north, south)).listing)
    assert "* 2^-30)" in " ".join(release(parties, pool(north, south * 2**-30)).listing)


@pytest.mark.slow
@pytest.mark.parametrize("min_rows", [1, 10])
@pytest.mark.filterwarnings("ignore::hushtorch.DataWarning")
def test_a_verified_analysis_that_hides_no_small_cell_is_warned_of(parties, clinics, min_rows):
    histogram = Histogram(min_rows=min_rows, column="dose", edges=(1, 2, 3))
    with parties.answering() as asked:
        run_verified(histogram, clinics.table("patients")._rows)
    request = dict(asked)["north"].release
    assert request.analysis
    assert any("single rows" in each for each in request.warnings) == (min_rows == 1)
