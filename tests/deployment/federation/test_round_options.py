"""Local layers, compression, metrics and FedBuff over real workers."""

import collections
import functools
import math
import signal
import time

import hospital_code
import pytest
import torch
from hospitals import OWNERS, SECURE, SIZES, TEST, TRAIN, connect, first_model, gap, simulate, train
from sklearn.metrics import roc_auc_score
from torch import nn

import hushtorch as sy
from hushtorch import federated as fl
from hushtorch import zoo
from hushtorch.federated.remote import replies, training, wire
from hushtorch.federated.remote.dispatcher import Dispatcher
from hushtorch.federated.remote.round import RemoteServer

BUSY = {"model": first_model(hospital_code.busy), "local": ["1"]}


def losses(result):
    return pytest.approx([each.loss for each in result.scores["test"].clients], abs=1e-6)


@pytest.mark.parametrize("secure", [None, SECURE], ids=["plain", "secure"])
def test_local_layers_stay_at_the_owner(session, secure):
    result = train(
        session, **BUSY, model_name="busy", secure=secure, data="pooled" if secure else "free"
    )
    expected = simulate(**BUSY, secure=secure)
    assert gap(result.model, expected.model) == 0
    assert result.scores["test"].loss == pytest.approx(expected.scores["test"].loss, abs=1e-6)
    with pytest.raises(sy.PrivacyError, match="hushtorch personal"):
        result.model_for("north")


@pytest.mark.slow
def test_local_layers_and_errors_outlast_a_restart(hospitals, tmp_path):
    options = BUSY | {"algorithm": fl.Ditto(), "compress": fl.Quantize(4)}
    saving = options | {"model_name": "busy", "checkpoint": tmp_path / "run"}
    with connect(hospitals) as session:
        train(session, **saving, rounds=2)
    with connect(hospitals) as session:
        result = train(session, **saving, rounds=4, resume=True)
    expected = simulate(**options, rounds=4)
    assert gap(result.model, expected.model) == 0
    assert losses(result) == losses(expected).expected


@pytest.mark.slow
def test_a_private_run_scores_the_layers_that_it_trained(session):
    run = functools.partial(train, session, local=["2"], privacy=sy.Privacy(8), rounds=1)
    result = run(lr=0.5, eval_sets=["test"])
    with torch.no_grad():
        untrained = [
            nn.functional.cross_entropy(result.model(x), y).item() for x, y in TEST.values()
        ]
    assert losses(result) != untrained


@pytest.mark.parametrize("compressor", [fl.TopK(0.1), fl.Quantize(2)], ids=repr)
def test_compressed_reports_are_smaller_on_the_wire(session, compressor):
    usual = {"model": zoo.mlp(3, 4), "eval_every": 0}

    def received(**options):
        traffic = session._network.own_node.traffic
        before, result = (
            traffic.coordinator_bytes,
            train(session, **usual | options, model_name="small"),
        )
        return result, traffic.coordinator_bytes - before

    (whole, whole_bytes), (result, fewer_bytes) = received(), received(compress=compressor)
    expected = simulate(**usual, compress=compressor)
    assert gap(result.model, expected.model) == 0
    assert [each.costs for each in result.history] == [each.costs for each in expected.history]
    saved = 9 * (whole.history[0].costs[0].bytes_written - result.history[0].costs[0].bytes_written)
    assert 0.7 * saved < whole_bytes - fewer_bytes <= saved  # The messages name the compressor.


def auc(outputs, labels):
    return roc_auc_score(labels == 0, outputs[:, 0])


def test_open_data_is_pooled_for_the_scripts_own_metrics(session):
    options = {"metrics": {"first": lambda *pair: auc(*pair)}, "evaluate": lambda at, _: {"at": at}}
    result, expected = train(session, **options), simulate(**options)
    for name, scores in result.scores.items():
        assert scores.metrics == pytest.approx(expected.scores[name].metrics) != {}
        assert [c.metrics for c in scores.clients] == [
            c.metrics for c in expected.scores[name].clients
        ]
    assert result.history[-1].metrics == {"at": 3}


def test_other_data_gives_only_the_mean_of_the_owners_values(session):
    options = {"metrics": ["auc", "f1"], "secure": SECURE}
    scores, expected = train(session, data="pooled", **options).scores, simulate(**options).scores
    assert scores["test"].metrics == pytest.approx(expected["test"].metrics)
    assert [*scores["test"].metrics] == ["mean_auc", "mean_f1"]
    with pytest.raises(sy.PrivacyError, match="runs only the code that it names"):
        train(session, data="pooled", secure=SECURE, metrics={"auc": auc})


@pytest.mark.slow
def test_an_owner_who_is_asked_approves_its_own_value(hospitals, session):
    with hospitals.answering(*OWNERS), pytest.warns(sy.DataWarning, match="approve"):
        scores = train(session, data="asked", rounds=1, metrics="auc", eval_sets=["test"]).scores
    own = [each.metrics["auc"] for each in simulate(rounds=1, metrics="auc").scores["test"].clients]
    assert [each.metrics["auc"] for each in scores["test"].clients] == pytest.approx(own)
    assert scores["test"].metrics == {"mean_auc": pytest.approx(sum(own) / 3)}


def test_an_owner_refuses_to_send_the_outputs_of_data_that_is_not_open(session, monkeypatch):
    honest = training.options_of
    monkeypatch.setattr(training, "options_of", lambda *given, can_pool: honest(*given, True))
    with pytest.raises(sy.PrivacyError, match="each row's output cannot leave"):
        train(session, data="pooled", secure=SECURE, metrics="auc")


def replayed(history):
    """FedBuff in float64, for the order in which the reports came. Each is one full step."""
    models = [first_model().double()]
    for record in history:
        model = first_model().double()
        weights = nn.utils.parameters_to_vector(models[-1].parameters()).detach()
        used = [(o, age) for o, age in record.staleness if o not in record.dropouts]
        for owner, age in used:
            old, (x, y) = models[-1 - age], TRAIN[owner]
            loss = nn.functional.cross_entropy(old(x.double()), y)
            gradient = nn.utils.parameters_to_vector(torch.autograd.grad(loss, [*old.parameters()]))
            weights -= 0.1 * gradient / math.sqrt(1 + age) / len(used)
        nn.utils.vector_to_parameters(weights, model.parameters())
        models.append(model)
    return models[-1]


ONE_STEP = {"epochs": 1, "batch_size": None}


def test_a_slow_owner_holds_nobody_up_and_its_report_counts_later(hospitals, session):
    def on_round(record):
        if record.round in (0, 5):
            hospitals.signal("south", signal.SIGCONT if record.round else signal.SIGSTOP)
        if record.round >= 5 and not arrived:
            arrived.extend(age for owner, age in record.staleness if owner == "south")
            time.sleep(0.1)

    arrived = []
    try:
        result = train(session, fl.FedBuff(2), **ONE_STEP, rounds=30, on_round=on_round)
    finally:
        hospitals.signal("south", signal.SIGCONT)
    assert all(each.staleness == [("north", 0), ("east", 0)] for each in result.history[:5])
    assert arrived[0] >= 5 and {each.participants for each in result.history} == {2}
    assert gap(result.model.double(), replayed(result.history)) < 1e-6
    assert result.scores["train"].samples == sum(SIZES.values())


@pytest.mark.slow
def test_an_owner_that_is_killed_rejoins_while_the_others_train(hospitals):
    def on_round(record):
        if record.round == 2:
            hospitals.kill("south")
        if record.round == 6:
            hospitals.start("south")
        if record.round >= 6 and not back:
            back.extend(o for o, _ in record.staleness if o == "south" and record.round > 6)
            time.sleep(0.2)

    back = []
    with connect(hospitals) as session:
        result = train(session, fl.FedBuff(1), **ONE_STEP, rounds=100, on_round=on_round)
        assert back and gap(result.model.double(), replayed(result.history)) < 1e-5
        assert train(session, secure=SECURE, rounds=1).history[0].participants == 3


@pytest.mark.parametrize("fault", ["nan", "short"])
def test_a_faulty_report_takes_no_place_in_the_buffer(session, fault):
    algorithm = fl.FedBuff(1) + hospital_code.Faulty(SIZES["south"], 0.1, fault)
    with pytest.warns(sy.DataWarning, match="'south'"):
        history = train(session, algorithm, **ONE_STEP, rounds=12, eval_every=0).history
    assert [each.participants for each in history] == [1] * 12


def test_a_metric_of_one_owner_does_not_leave_in_a_sum(session):
    options = {"metrics": [hospital_code.of_north, fl.auc], "eval_sets": ["train"], "rounds": 1}
    metrics = train(session, data="pooled", secure=SECURE, **options).scores["train"].metrics
    assert math.isnan(metrics["mean_of_north"]) and 0 < metrics["mean_auc"] < 1


def test_an_owner_refuses_to_compress_for_a_secure_sum(session, monkeypatch):
    options = wire.RunOptions(compress=wire.Code("TopK", True))
    monkeypatch.setattr(training, "options_of", lambda *_, can_pool: options)
    with pytest.raises(sy.PrivacyError, match="is not compressed"):
        train(session, data="pooled", secure=SECURE)


def test_no_reply_tells_whether_the_rows_wrote_to_a_frozen_layer(session, monkeypatch):
    model, calls = first_model(hospital_code.bucketed), collections.Counter()
    nn.init.constant_(model[0].requires_grad_(False).weight, 5)
    model[1].bias.requires_grad_(False)

    def both_and_then_the_bias(dispatcher, owner):
        calls[owner] += 1
        return (0, 1) if calls[owner] <= 2 else (1,)

    monkeypatch.setattr(Dispatcher, "_frozen_for", both_and_then_the_bias)
    result = train(session, model=model, model_name="bucketed", data="pooled", secure=SECURE)
    assert [each.participants for each in result.history] == [3, 3, 3]


@pytest.mark.parametrize(
    "cut", [lambda t: [t[0], t[1][:2], t[2][:2]], lambda t: [t[0] * math.nan, *t[1:]]]
)
def test_scores_that_do_not_add_up_are_left_out(session, monkeypatch, cut):
    read = replies._read_report

    def faulty(compression, owner, spec, reply, tensors, into):
        is_cut = owner == "south" and reply.has_outputs
        return read(compression, owner, spec, reply, cut(tensors) if is_cut else tensors, into)

    monkeypatch.setattr(replies, "_read_report", faulty)
    with pytest.warns(sy.DataWarning, match="'south' is left out"):
        scores = train(session, metrics="auc", rounds=1).scores["test"]
    assert [each.client for each in scores.clients] == ["north", "east"]


def test_a_model_that_is_too_large_for_a_workers_messages_is_refused_first(session, monkeypatch):
    monkeypatch.setattr(RemoteServer, "bytes_sent", 5 << 30)
    with pytest.raises(sy.UsageError, match=r"5,120 MiB, and 'north' takes 4,096.*frame_mb"):
        train(session)


def test_what_workers_cannot_do_is_refused_with_the_reason(session):
    with pytest.raises(sy.PrivacyError, match="only reports on the same weights"):
        train(session, fl.FedBuff(2), secure=SECURE)
    with pytest.raises(sy.UsageError, match="real time"):
        train(session, clock=fl.Clock())
    with pytest.raises(sy.UsageError, match="in its config"):
        train(session, collate_fn=list)
    with pytest.warns(sy.DataWarning, match="waits for all 3 owners"):
        result = train(session, fl.FedBuff(), rounds=2)
    assert gap(result.model, simulate(fl.FedBuff(), rounds=2).model) < 1e-7
