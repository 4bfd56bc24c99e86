"""`fit` and `predict` on shared tables, against float64 torch on what pandas makes of them."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import counting_reveals, plain, values_in
from torch import nn
from torch.nn import functional

import hushtorch as sy

ROWS, JOBS = 40, ["clerk", "cook", "nurse"]
OPTIONS = {"epochs": 2, "batch_size": None, "lr": 0.5}


def people(seed=0, gaps=True):
    draw = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "income": draw.normal(6e4, 2e4, ROWS).round(),
            "job": np.resize(JOBS, ROWS),
            "seen": pd.Timestamp("2024-01-01") + pd.to_timedelta(draw.integers(0, 90, ROWS), "D"),
        }
    )
    frame["cost"] = 3e5 + 2 * frame["income"] + draw.normal(0, 1e4, ROWS)
    frame["outcome"] = np.where(frame["cost"] + draw.normal(0, 3e4, ROWS) > 4.4e5, "ill", "well")
    if gaps:
        frame.loc[[1, 7, 20], "income"] = np.nan
        frame.loc[[0, 9], ["outcome", "cost"]] = np.nan
    return frame


def inputs(frame, like):
    """Standard scores by the rows of `like`, with 0 in a gap."""

    def numbers(rows):
        return pd.DataFrame(
            {"income": rows["income"], "seen": (rows["seen"] - pd.Timestamp(0)).dt.days}
        )

    scores = ((numbers(frame) - numbers(like).mean()) / numbers(like).std(ddof=0)).fillna(0)
    jobs = [frame["job"] == each for each in JOBS]
    columns = [scores["income"], frame["income"].isna(), *jobs, scores["seen"]]
    return torch.tensor(np.column_stack(columns).astype(float))


def labels(frame):
    return torch.tensor((frame["outcome"] == "well").to_numpy()).long()


def trained(model, x, y, loss):
    model, losses = copy.deepcopy(model).double(), []
    optimizer = torch.optim.SGD(model.parameters(), OPTIONS["lr"])
    for _ in range(OPTIONS["epochs"]):
        optimizer.zero_grad()
        (value := loss(model(x), y)).backward()
        optimizer.step()
        losses.append(value.item())
    return model.requires_grad_(False), losses


@pytest.fixture
def shared(trio):
    return lambda frame: sy.share_table(frame, *trio[:2], crypto_provider=trio[2])


@pytest.mark.parametrize("weight", [pytest.param(None, marks=pytest.mark.slow), "balanced"])
def test_rows_that_are_left_out_or_have_no_label_carry_no_weight(shared, weight):
    frame, other = people().drop(columns="cost"), people(1).drop(columns="cost")
    frame.loc[5, "income"] = 1e12  # It would overflow a layer, if `where` did not leave it out.
    table, model = shared(frame), nn.Linear(6, 2)
    table = table.where(~(table["income"] > 9e4))
    with counting_reveals() as frames:
        result = sy.fit(
            model, table, label="outcome", test=shared(other), class_weight=weight, **OPTIONS
        )
    assert values_in(frames) == 2 * (2 * 4 + 1)  # Four scores an epoch, and that some rows count.

    kept, test = (
        frame[~(frame["income"] > 9e4)].dropna(subset="outcome"),
        other.dropna(subset="outcome"),
    )
    weights = weight and 1 / labels(kept).bincount().double()
    loss = nn.CrossEntropyLoss(weights)
    expected, losses = trained(model, inputs(kept, kept), labels(kept), loss)
    logits, last = expected(inputs(test, kept)), result.history[-1]
    assert [each.loss for each in result.history] == pytest.approx(losses, abs=2e-4)
    assert last.test_loss == pytest.approx(loss(logits, labels(test)).item(), abs=2e-4)
    assert last.accuracy == pytest.approx(
        (logits.argmax(1) == labels(test)).double().mean().item(), abs=1e-4
    )
    assert last.auc == pytest.approx(roc_auc_score(labels(test), logits.softmax(1)[:, 1]), abs=1e-4)
    assert result.model.classes == ("ill", "well")


@pytest.mark.slow
@pytest.mark.parametrize("loss", [None, nn.HuberLoss(), lambda o, y: (o - y).abs().mean()])
def test_a_regression_predicts_raw_units_for_a_table_in_another_order(shared, loss):
    frame, model = people().drop(columns="outcome"), nn.Linear(6, 1)
    result = sy.fit(model, shared(frame), label="cost", loss=loss, **OPTIONS)
    kept = frame.dropna(subset="cost")
    mean, deviation = kept["cost"].mean(), kept["cost"].std(ddof=0)
    y = torch.tensor(((kept["cost"] - mean) / deviation).to_numpy())[:, None]
    expected, losses = trained(model, inputs(kept, kept), y, loss or functional.mse_loss)
    assert [each.loss for each in result.history] == pytest.approx(losses, abs=2e-4)

    new = people(2, gaps=False).query("job != 'clerk'").iloc[:, ::-1].copy()
    new.loc[1, "seen"] = pd.NaT  # Training had no such gap.
    wanted = expected(inputs(new, kept))
    found = plain(sy.predict(result.model, shared(new))).double()
    torch.testing.assert_close((found - mean) / deviation, wanted, atol=3e-4, rtol=0)
    in_the_clear = sy.predict(sy.decrypt(result.model), new)
    torch.testing.assert_close(
        (in_the_clear.double() - mean) / deviation, wanted, atol=3e-4, rtol=0
    )


@pytest.mark.slow
def test_a_lazy_layer_finds_the_width_and_zeros_and_ones_are_classes(shared):
    frame = people(gaps=False).drop(columns="cost")
    frame["outcome"] = labels(frame).numpy()
    table = shared(frame)
    result = sy.fit(nn.LazyLinear(1), table, label="outcome", test=table, epochs=8, lr=1)
    assert result.model.model.in_features == len(table.drop("outcome").features()) == 5
    assert result.model.classes == ("0", "1") and result.history[-1].auc > 0.8


@pytest.mark.slow
def test_a_run_on_a_table_resumes(shared, trio, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table, model = shared(people().drop(columns="cost")), nn.Linear(6, 2)
    options = {"label": "outcome", "test": 0.25, "batch_size": 16, "lr": 0.5}
    whole = sy.fit(model, table, epochs=2, **options)
    sy.fit(model, table, epochs=1, checkpoint="study", **options)
    resumed = sy.fit(model, table, epochs=2, checkpoint="study", resume=True, **options)
    for found, expected in zip(resumed.history, whole.history, strict=True):
        assert found == pytest.approx(expected, abs=2e-4)


def test_a_batch_with_no_kept_row_changes_nothing(shared):
    frame, model = people(gaps=False).drop(columns="cost"), nn.Linear(5, 2)
    table = shared(frame).where(torch.arange(ROWS) >= 20)
    options = {"label": "outcome", "batch_size": 20, "shuffle": False, "class_weight": [1, 3]}
    found = sy.fit(model, table, **options)
    expected = sy.fit(model, shared(frame[20:]), **options)
    assert found.history[0].loss == pytest.approx(expected.history[0].loss, abs=1e-4)
    weights = (plain(each.model.model.weight) for each in (found, expected))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (nn.Linear(8, 2), {"label": None}, "name the column to predict"),
        (nn.Linear(8, 2), {"label": "result"}, "no column 'result'"),
        (nn.Linear(4, 2), {}, "The table gives 8 inputs"),
        (nn.Linear(8, 3), {}, "scores for 3 classes, and the data has 2"),
        (nn.Linear(8, 1), {"task": "regression"}, "is a category"),
        (nn.Linear(9, 2), {"label": "cost"}, "none of the classes"),
        (nn.Linear(9, 1), {"label": "cost", "auc": True, "test": 0.2}, "auc needs"),
        (nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 2)), {}, "batch norm would count"),
        (nn.Linear(8, 2), {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 5]))}, "plain mean"),
        (nn.Linear(8, 2), {"test": (torch.ones(2, 8), torch.ones(2))}, "another table"),
    ],
)
def test_what_cannot_work_is_refused(shared, model, options, cause):
    with pytest.raises((sy.UsageError, sy.DataError), match=cause):
        sy.fit(model, shared(people()[:12]), **{"label": "outcome"} | options)


def test_no_kept_row_and_a_missing_column_are_errors(shared):
    table = shared(people(gaps=False).drop(columns="cost"))
    with pytest.raises(sy.DataError, match="no row that is kept"):
        sy.fit(nn.Linear(5, 2), table.where(table["income"] < 0), label="outcome")
    model = sy.fit(nn.Linear(5, 2), table, label="outcome").model
    with pytest.raises(sy.DataError, match="the columns 'job', which this table lacks"):
        sy.predict(model, table.drop("job"))


def test_class_weights_may_go_by_name(shared):
    table, model = shared(people(gaps=False).drop(columns="cost")), nn.Linear(5, 2)
    first, second = table.schema["outcome"].levels
    losses = [
        sy.fit(model, table, label="outcome", class_weight=weight).history[0].loss
        for weight in ({second: 3}, [1, 3], {first: 3})
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4) != losses[2]
    with pytest.raises(sy.UsageError, match="class_weight has 'other'"):
        sy.fit(model, table, label="outcome", class_weight={"other": 2})
