"""`metrics` and `evaluate`, against scikit-learn on the trained model's own outputs."""

import csv
import math

import pytest
import torch
from PIL import Image
from sklearn import metrics as sk
from torch import nn

import hushtorch as sy
from hushtorch import federated as fl


def samples(size):
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
    return x[:, :2], (x[:, 0] + x[:, 2] > 0).long()


TRAIN = {size: samples(size) for size in (20, 21, 22)}
TEST = {20: samples(300), 21: samples(31), 22: (samples(9)[0], torch.ones(9, dtype=torch.int64))}


def simulate(**options):
    torch.manual_seed(0)
    usual = {"rounds": 2, "lr": 0.3, "eval_sets": ["test"]}
    return fl.simulate(nn.Linear(2, 2), fl.Clients(TRAIN, TEST), **usual | options)


def roc(outputs, labels):
    if len(labels.unique()) < 2:
        raise ValueError("only one class")
    return sk.roc_auc_score(labels, outputs[:, 1] - outputs[:, 0])


def counts(outputs, labels):
    return {"rows": len(labels), "=positives": labels.sum()}


@torch.no_grad()
def expected(result, *clients):
    outputs = torch.cat([result.model_for(each)(TEST[each][0]) for each in clients])
    return pytest.approx(roc(outputs, torch.cat([TEST[each][1] for each in clients])))


@pytest.mark.parametrize("classes", [2, 4])
def test_the_built_in_metrics_are_scikit_learns(classes):
    generator = torch.Generator().manual_seed(classes)
    outputs = torch.randn(40, classes, generator=generator, dtype=torch.float64).repeat(5, 1)
    labels, chosen = torch.randint(classes, (200,), generator=generator), outputs.argmax(1)
    chances = outputs.softmax(1)[:, 1] if classes == 2 else outputs.softmax(1)
    assert fl.auc(outputs, labels) == pytest.approx(
        sk.roc_auc_score(labels, chances, multi_class="ovr")
    )
    average = "binary" if classes == 2 else "macro"
    assert fl.f1(outputs, labels) == pytest.approx(sk.f1_score(labels, chosen, average=average))
    assert fl.balanced_accuracy(outputs, labels) == pytest.approx(
        sk.balanced_accuracy_score(labels, chosen)
    )
    one = outputs[:, :1], (labels == 1).float()[:, None]
    assert fl.auc(*one) == pytest.approx(sk.roc_auc_score(labels == 1, outputs[:, 0]))
    assert math.isnan(fl.auc(outputs, labels * 0)) and math.isnan(fl.auc(outputs, labels * 0 + 1))


@pytest.mark.parametrize("local", [None, ["bias"]])
def test_a_metric_is_over_the_pooled_set_and_for_each_client(local):
    result = simulate(metrics={"auc": roc, "both": counts}, local=local)
    scores = result.scores["test"]
    positives = sum(int(y.sum()) for _, y in TEST.values())
    assert scores.metrics == {"auc": expected(result, *TEST), "rows": 340, "=positives": positives}
    first, second, third = (each.metrics for each in scores.clients)
    assert (first["auc"], second["auc"]) == (expected(result, 20), expected(result, 21))
    assert math.isnan(third["auc"]) and third["rows"] == 9


@pytest.mark.parametrize("given", ["auc", ["auc"], fl.auc, {"auc": "auc"}])
def test_a_built_in_metric_goes_by_its_name(given):
    result = simulate(metrics=given)
    assert result.scores["test"].metrics == {"auc": expected(result, *TEST)}


def test_a_secure_sum_gives_the_mean_of_the_clients_values_under_another_name():
    result = simulate(metrics={"auc": roc}, secure=fl.SecureAggregation("a", "b", quorum=2))
    mean = (300 * expected(result, 20).expected + 31 * expected(result, 21).expected) / 331
    assert result.scores["test"].metrics == {"mean_auc": pytest.approx(mean)}
    assert result.scores["test"].clients is None
    too_few = simulate(metrics={"auc": roc}, secure=fl.SecureAggregation("a", "b", quorum=3))
    assert math.isnan(too_few.scores["test"].metrics["mean_auc"])


def test_evaluate_gets_each_scored_rounds_model_and_cannot_change_the_run():
    def norm(round, model):
        assert not model.training
        value = model.weight.norm()
        model.weight.zero_()
        return {"norm": value, "round": round}

    result = simulate(evaluate=norm, eval_every=2, rounds=3)
    assert [record.metrics.get("round") for record in [result.initial, *result.history]] == [
        0,
        None,
        2,
        3,
    ]
    assert result.history[1].metrics["norm"] == simulate().model.weight.norm().item()


def test_a_failure_is_an_error_only_while_nothing_would_be_lost():
    broken = {"metrics": {"bad": lambda outputs, labels: outputs}, "evaluate": lambda *_: 0.5}
    with pytest.raises(sy.UsageError, match="the metric 'bad' failed"):
        simulate(**broken, eval_every=1)
    with pytest.raises(sy.UsageError, match="evaluate must give numbers by name"):
        simulate(evaluate=broken["evaluate"], eval_every=1)
    with pytest.warns(sy.DataWarning, match="'bad' failed"), pytest.warns(match="evaluate failed"):
        assert math.isnan(simulate(**broken).scores["test"].metrics["bad"])
    with pytest.raises(sy.UsageError, match="'balanced_accuracy'"):
        simulate(metrics=["roc"])


@pytest.mark.parametrize("loss", [nn.BCELoss(), nn.functional.binary_cross_entropy])
def test_probabilities_are_not_read_as_logits(loss):
    x, y = samples(40)
    model, clients = nn.Sequential(nn.Linear(2, 1), nn.Sigmoid()), {0: (x, y[:, None].float())}
    options = {"rounds": 1, "loss": loss, "eval_sets": ["train"]}
    for name in "f1", "balanced_accuracy":
        with pytest.raises(sy.UsageError, match="Leave the sigmoid out"):
            fl.simulate(model, clients, metrics=name, **options)
    result = fl.simulate(model, clients, metrics="auc", **options)
    area = sk.roc_auc_score(y, result.model(x).detach())
    assert result.scores["train"].metrics["auc"] == pytest.approx(area)


def test_a_finished_run_is_scored_anew_with_new_metrics(tmp_path):
    simulate(checkpoint=tmp_path / "run")
    result = simulate(checkpoint=tmp_path / "run", resume=True, metrics="auc")
    assert result.scores["test"].metrics == {"auc": expected(result, *TEST)}
    with pytest.raises(sy.UsageError, match="one clock"):
        fl.plot(
            {"real": result, "simulated": simulate(clock=fl.Clock())}, tmp_path / "a.png", "time"
        )


def test_they_reach_checkpoints_reports_and_plots(tmp_path):
    options = {"metrics": [fl.auc, counts], "evaluate": lambda round, _: {"$own": round / 2}}
    options |= {"eval_every": 1, "clock": fl.Clock(2), "checkpoint": tmp_path / "run"}
    first, result = simulate(**options), simulate(**options, rounds=3, resume=True)
    assert result.history[0].scores["test"].metrics == first.history[0].scores["test"].metrics
    stat, _ = fl.write_metrics(result, {}, tmp_path, "run")
    header, row, *_ = csv.reader(stat.read_text().splitlines())
    assert header[-4:] == ["loss", "auc", "rows", "'=positives"] and row[-2] == "300.0"
    pooled = [*csv.reader((tmp_path / "run_pooled.csv").read_text().splitlines())]
    auc = str(result.scores["test"].metrics["auc"])
    assert pooled[-5:-2] == [
        ["3", "", "clock", "6.0"],
        ["3", "", "$own", "1.5"],
        ["3", "test", "auc", auc],
    ]
    fl.plot({"first": first, "all": result}, tmp_path / "named.png", by="time")
    fl.plot(simulate(), tmp_path / "usual.png")
    with Image.open(tmp_path / "named.png") as named, Image.open(tmp_path / "usual.png") as usual:
        assert named.height == 2 * usual.height
