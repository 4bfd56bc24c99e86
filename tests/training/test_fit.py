"""`sy.fit` and `sy.predict`, against a plain loop in float64."""

import copy
import functools
import warnings

import pytest
import torch
from sklearn.metrics import roc_auc_score
from support import counting_reveals, plain, sharer, values_in
from torch import nn
from torch.nn import functional
from torch.optim import SGD, Adam

import hushtorch as sy

_generator = torch.Generator().manual_seed(1)
X = torch.randn(30, 4, generator=_generator)
AMOUNTS = X @ torch.tensor([1.0, -2, 0.5, 0]) + 0.3
LABELS = (AMOUNTS > -1).long() + (AMOUNTS > 2.5)


def mlp(outputs):
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, outputs))


def plain_loop(model, y, loss, optimizer=SGD, lr=0.1, epochs=2, batch_size=16, x=X, seed=0):
    """A trained copy of the model, and each epoch's mean loss."""
    model, losses = copy.deepcopy(model).double(), []
    stepper, order = optimizer(model.parameters(), lr=lr), torch.Generator().manual_seed(seed)
    y = y.double() if y.is_floating_point() else y
    for _ in range(epochs):
        losses.append(0)
        for rows in torch.randperm(len(y), generator=order).split(batch_size):
            stepper.zero_grad()
            (mean := loss(model(x[rows].double()), y[rows])).backward()
            stepper.step()
            losses[-1] += mean.item() * len(rows) / len(y)
    return model, losses


def fit(model, data, **options):
    return sy.fit(model, data, **{"epochs": 2, "batch_size": 16, "lr": 0.1} | options)


def weights(model):
    return {name: plain(each).double() for name, each in model.state_dict().items()}


def assert_same(result, expected, losses):
    torch.testing.assert_close(
        weights(result.model), expected.state_dict(), atol=2e-4, rtol=0, check_dtype=False
    )
    assert [each.loss for each in result.history] == pytest.approx(losses, abs=2e-4)


def test_classes_are_learned_as_in_the_clear_and_the_model_given_is_left_alone(hide):
    model, data = mlp(3), (hide(X), hide(LABELS))
    before = copy.deepcopy(model.state_dict())
    result = fit(model, data, test=(hide(X[:20]), LABELS[:20]), seed=3)
    expected, losses = plain_loop(model, LABELS, functional.cross_entropy, seed=3)
    assert_same(result, expected, losses)
    logits, last = expected(X[:20].double()), result.history[-1]
    assert (last.epoch, last.accuracy) == (2, logits.argmax(1).eq(LABELS[:20]).sum().item() / 20)
    assert last.test_loss == pytest.approx(
        functional.cross_entropy(logits, LABELS[:20]).item(), abs=2e-4
    )
    assert {type(each) for each in result.model.parameters()} == {type(data[0])}
    assert all(each.grad is None for each in result.model.parameters())
    assert model.training and not result.model.training
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("shared", ["nothing", "model", "targets"])
def test_whatever_is_plain_joins_what_is_shared(share, shared):
    model = mlp(3)
    expected = plain_loop(model, LABELS, functional.cross_entropy)
    model = share(model) if shared == "model" else model
    result = fit(model, (X.double(), share(LABELS) if shared == "targets" else LABELS.int()))
    assert_same(result, *expected)
    assert isinstance(result.model[0].weight, sy.SharedTensor) == (shared != "nothing")


def test_it_runs_on_processes_and_keeps_the_precision_and_protocol(workers):
    *holders, dealer = workers
    x = sy.fix_precision(X, precision_bits=22)
    x = sy.share(x, *holders, crypto_provider=dealer, protocol="fss")
    result = fit(model := mlp(1), (x, AMOUNTS))
    assert_same(result, *plain_loop(model, AMOUNTS[:, None], functional.mse_loss))
    assert result.model[0].weight.precision_bits == 22 and "fss" in repr(result.model[0].weight)


def squeezing(outputs, y):
    return (outputs.squeeze(1) - y).abs().mean()


@pytest.mark.parametrize("y", [AMOUNTS, AMOUNTS[:, None]], ids=["flat", "column"])
@pytest.mark.parametrize(
    ("loss", "meaning"),
    [
        (None, functional.mse_loss),
        (nn.HuberLoss(), functional.huber_loss),
        (lambda outputs, y: ((outputs - y) ** 2).mean(), functional.mse_loss),
    ],
)
def test_targets_never_broadcast_against_one_output(y, loss, meaning):
    result = fit(model := mlp(1), (X, y), loss=loss, test=(X, y))
    assert_same(result, *plain_loop(model, AMOUNTS[:, None], meaning))
    assert result.history[-1].accuracy is None


@pytest.mark.parametrize("y", [AMOUNTS, AMOUNTS[:, None]], ids=["flat", "column"])
def test_a_loss_that_squeezes_the_outputs_gets_flat_targets(share, y):
    result = fit(model := mlp(1), (share(X), y), loss=squeezing)
    assert_same(result, *plain_loop(model, AMOUNTS, squeezing))


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
def test_one_output_and_two_classes_is_logistic_regression(share, loss):
    y = AMOUNTS > 0
    result = fit(model := nn.Linear(4, 1), (share(X), share(y)), test=(X, y), lr=1, loss=loss)
    logistic = functional.binary_cross_entropy_with_logits
    expected, losses = plain_loop(model, y[:, None].float(), logistic, lr=1)
    assert_same(result, expected, losses)
    assert result.history[-1].accuracy == (expected(X.double())[:, 0] > 0).eq(y).sum().item() / 30


def test_a_probability_is_scored_as_one(share):
    y, model = AMOUNTS > 0, nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
    result = fit(model, (share(X), share(y)), test=(X, y), lr=0.5, loss=nn.BCELoss(), auc=True)
    expected, losses = plain_loop(model, y[:, None].float(), nn.BCELoss(), lr=0.5)
    assert_same(result, expected, losses)
    chances = expected(X.double())[:, 0].detach()
    assert result.history[-1].accuracy == (chances > 0.5).eq(y).sum().item() / 30
    assert result.history[-1].auc == pytest.approx(roc_auc_score(y, chances), abs=1e-5)


class Chance(nn.Linear):
    def forward(self, x):
        return super().forward(x).sigmoid().squeeze(1)


@pytest.mark.parametrize("loss", [None, nn.BCEWithLogitsLoss()])
def test_a_probability_that_would_be_read_as_a_logit_is_warned_of(share, loss):
    data = share(X), share(AMOUNTS > 0)
    for model in nn.Sequential(nn.Linear(4, 1), nn.Sigmoid()), share(Chance(4, 1)):
        with pytest.warns(sy.DataWarning, match="ends in a sigmoid"):
            fit(model, data, loss=loss, epochs=1)
    with warnings.catch_warnings(action="error", category=sy.DataWarning):
        fit(nn.Sequential(nn.Linear(4, 1), nn.Sigmoid(), nn.Linear(1, 1)), data, loss=loss)


@pytest.mark.parametrize("asked", [[1, 0.5, 4], "balanced"])
def test_classes_are_weighted_as_torch_weighs_them(share, asked):
    weight = 10 / LABELS.bincount() if asked == "balanced" else torch.tensor(asked)
    result = fit(model := mlp(3), (share(X), share(LABELS[:, None])), class_weight=asked)
    assert_same(result, *plain_loop(model, LABELS, nn.CrossEntropyLoss(weight.double())))


@pytest.mark.parametrize(
    ("options", "optimizer", "lr"),
    [
        ({"optimizer": Adam, "lr": 0.02}, Adam, 0.02),
        ({"optimizer": Adam, "lr": None}, Adam, 1e-3),
        ({"optimizer": lambda p: Adam(p, 0.02), "lr": None}, Adam, 0.02),
        ({"optimizer": lambda p, lr: SGD(p, lr, 0.9)}, functools.partial(SGD, momentum=0.9), 0.1),
        ({"lr": None}, SGD, 0.01),
    ],
)
def test_each_way_to_name_an_optimizer(share, options, optimizer, lr):
    result = fit(model := nn.Linear(4, 3), (share(X), LABELS), **options)
    assert_same(result, *plain_loop(model, LABELS, functional.cross_entropy, optimizer, lr))


def test_an_optimizer_that_needs_a_closure_gets_one():
    result = fit(nn.Linear(4, 1), (X, AMOUNTS), optimizer=torch.optim.LBFGS, lr=1, batch_size=None)
    assert result.model.weight[0].tolist() == pytest.approx([1, -2, 0.5, 0], abs=1e-3)


def test_a_schedule_keeps_the_groups_rates_apart_and_rows_can_stay_in_order():
    def optimizer(parameters, lr):
        return SGD([{"params": parameters[0]}, {"params": parameters[1], "lr": lr / 2}], lr)

    model, seen = nn.Linear(4, 1), []
    options = {"optimizer": optimizer, "lr": lambda epoch: 0.1 / epoch, "on_epoch": seen.append}
    result = fit(model, (X, AMOUNTS), shuffle=False, **options)
    for lr in (0.1, 0.05):
        for x, y in zip(X.split(16), AMOUNTS.split(16), strict=True):
            model.zero_grad()
            functional.mse_loss(model(x)[:, 0], y).backward()
            optimizer([*model.parameters()], lr).step()
    torch.testing.assert_close(result.model.state_dict(), model.state_dict())
    assert seen == result.history


def test_raw_units_are_standardised_and_the_model_still_takes_and_gives_them(share):
    raw = X.double() * torch.tensor([15, 3e4, 0.1, 2e8]) + torch.tensor([55, 9e4, 0.4, -3e9])
    prices = 2e7 * AMOUNTS.double() + 9e7
    x, y = share(raw), share(prices)
    result = fit(model := mlp(1), (x, y), test=(raw, prices), standardise=True)
    scores, (deviation, mean) = (
        (raw - raw.mean(0)) / raw.std(0, False),
        torch.std_mean(prices, False),
    )
    standard = (prices[:, None] - mean) / deviation
    expected, losses = plain_loop(model, standard, functional.mse_loss, x=scores)
    assert [each.loss for each in result.history] == pytest.approx(losses, abs=2e-4)
    for outputs in plain(sy.predict(result.model, raw)), sy.decrypt(result.model)(raw.float()):
        torch.testing.assert_close(
            (outputs.double() - mean) / deviation, expected(scores), atol=1e-3, rtol=0
        )


def pinball(outputs, y):
    return torch.maximum(0.9 * (y - outputs), 0.1 * (outputs - y)).mean()


@pytest.mark.parametrize(
    ("loss", "is_scaled"),
    [(pinball, True), (nn.HuberLoss(), True), (nn.PoissonNLLLoss(), False)],
    ids=["pinball", "huber", "poisson"],
)
def test_whole_number_targets_are_standardised_only_for_a_loss_of_the_errors(loss, is_scaled):
    counts = (AMOUNTS + 9).long()
    result = fit(model := mlp(1), (X, counts), loss=loss, standardise=True, lr=0.02)
    y = counts[:, None].double()
    deviation, mean = torch.std_mean(y, False) if is_scaled else (1, 0)
    x = (X - X.mean(0)) / X.std(0, False)
    expected, losses = plain_loop(model, (y - mean) / deviation, loss, x=x, lr=0.02)
    assert [each.loss for each in result.history] == pytest.approx(losses, abs=1e-4)
    outputs = expected(x.double()) * deviation + mean
    torch.testing.assert_close(result.model(X).double(), outputs, atol=1e-4, rtol=0)


def test_a_column_far_from_zero_keeps_its_digits_in_a_float32_model():
    seconds = 1.7e9 + 10 * X.double()
    near, far = (fit(dropping(), (x, LABELS), standardise=True) for x in (X, seconds))
    torch.testing.assert_close(sy.predict(far.model, seconds), near.model(X), atol=1e-4, rtol=0)


@pytest.mark.parametrize("standardise", [None, True])
def test_a_standardised_model_keeps_its_scaling_when_it_is_trained_again(standardise):
    x, y = 100 * X + 500, 50 * AMOUNTS + 1000
    first = fit(mlp(1), (x, y), standardise=True).model
    again = fit(first, (x[:9], y[:9]), standardise=standardise)
    scores = [((t - t.mean(0)) / t.std(0, False))[:9] for t in (x, y[:, None])]
    expected, losses = plain_loop(first.model, scores[1], functional.mse_loss, x=scores[0])
    assert [each.loss for each in again.history] == pytest.approx(losses, abs=1e-4)
    torch.testing.assert_close(weights(again.model.model), expected.state_dict(), atol=1e-4, rtol=0)
    with pytest.raises(sy.UsageError, match="regression loss"):
        fit(first, (x, AMOUNTS > 0))


def test_a_layer_in_eval_mode_stays_so():
    model = nn.Sequential(nn.BatchNorm1d(4).eval(), nn.Linear(4, 3))
    assert_same(fit(model, (X, LABELS)), *plain_loop(model, LABELS, functional.cross_entropy))
    assert fit(model.eval(), (X, LABELS)).model[0].num_batches_tracked == 4


def test_a_loaded_table_is_trained_on_with_a_fraction_held_out(share, tmp_path):
    rows = [",".join(map(str, [*x, "abc"[y]])) for x, y in zip(X.tolist(), LABELS, strict=True)]
    (tmp_path / "t.csv").write_text("\n".join(["p,q,r,s,kind", *rows]))
    table, model = sy.data.load(tmp_path / "t.csv").train, nn.Linear(4, 3)
    order = torch.randperm(30, generator=torch.Generator().manual_seed(0))
    test, train = order[:6], order[6:].sort().values
    expected, losses = plain_loop(model, LABELS[train], functional.cross_entropy, x=X[train])
    result = fit(share(model), table, test=0.2)
    assert_same(result, expected, losses)
    logits = expected(X.double())
    assert result.history[-1].accuracy == logits.argmax(1).eq(LABELS)[test].sum().item() / 6
    outputs = plain(sy.predict(result.model, table)).double()
    torch.testing.assert_close(outputs, logits, atol=2e-4, rtol=0)
    with pytest.raises(sy.UsageError, match="classes or columns"):
        fit(model, table, test=sy.data.load(tmp_path / "t.csv", classes=["c", "b", "a"]).train)


@pytest.fixture
def on_processes(cluster):
    ann, ben, _, dee = cluster
    return lambda tensor: sy.share(tensor, ann, ben, crypto_provider=dee)


def test_a_large_loss_that_fits_is_right_and_brings_no_warning(on_processes):
    model, y = nn.Linear(4, 1), 30 * AMOUNTS[:, None]
    result = fit(model, (on_processes(X), y), lr=0.01)
    _, losses = plain_loop(model, y, functional.mse_loss, lr=0.01)
    assert [each.loss for each in result.history] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize("reveal", [True, False])
def test_sgd_that_diverges_on_processes_stops_with_advice(on_processes, reveal):
    seen, data = [], (on_processes(X), AMOUNTS)
    with pytest.raises(sy.RangeError, match=r"(?s)in epoch 1: overflow.*Lower lr.*standardise"):
        fit(nn.Linear(4, 1), data, lr=50, batch_size=4, reveal=reveal, on_epoch=seen.append)
    assert not seen


@pytest.mark.parametrize("every", [None, 1])
def test_an_overflow_leaves_the_last_good_checkpoint(on_processes, every):
    """The step that overflows comes after its batch's loss, so no loss shows it."""
    model, y, name = nn.Linear(4, 1), 100 * AMOUNTS[:, None], f"diverging-{every}"
    data, size = (on_processes(X), y), 16 if every else 30
    options = {"batch_size": size, "checkpoint": name, "checkpoint_every": every, "resume": True}
    try:
        with pytest.raises(sy.RangeError, match="in epoch 2: overflow"):
            fit(model, data, lr=lambda epoch: 0.1 if epoch == 1 else 1e12, **options)
        resumed = fit(model, data, lr=lambda epoch: 0.1, **options)
    finally:
        sy.delete_save(name, workers=data[0].holders)
    expected, _ = plain_loop(model, y, functional.mse_loss, batch_size=size)
    torch.testing.assert_close(weights(resumed.model), expected.state_dict(), atol=1e-3, rtol=0)


def test_only_each_epochs_sums_are_revealed_and_with_reveal_false_only_the_alarm(share):
    model, data = nn.Linear(4, 3), (share(X), share(LABELS))
    with counting_reveals() as frames:
        shown = fit(model, data, test=data)
    # Two holders' shares of three sums an epoch, and of whether the labels fit.
    assert values_in(frames) == 2 * (2 * 3 + 1)
    with counting_reveals() as frames:
        secret = fit(model, data, test=data, reveal=False)
    assert values_in(frames) == 0 and secret.history[-1] == (2, None, None, None, None)
    (weight,) = secret.reveal(secret.model.weight)
    assert secret.history[-1] == pytest.approx(shown.history[-1], abs=1e-4)
    torch.testing.assert_close(weight, plain(shown.model.weight).float(), atol=1e-4, rtol=0)


def test_a_checkpoint_within_an_epoch_reveals_no_loss(share, tmp_path, monkeypatch):
    monkeypatch.setenv("HUSHTORCH_SAVES", str(tmp_path))
    model, data = nn.Linear(4, 3), (share(X), share(LABELS))
    with counting_reveals() as frames:
        result = fit(model, data, epochs=1, batch_size=8, checkpoint="run", checkpoint_every=1)
    assert values_in(frames) == 2 * (1 + 1)
    assert_same(result, *plain_loop(model, LABELS, functional.cross_entropy, SGD, 0.1, 1, 8))


def test_layers_that_the_optimizer_leaves_out_keep_no_gradients_to_reveal(share):
    result = fit(mlp(3), (share(X), share(LABELS)), optimizer=lambda p, lr: SGD(p[-2:], lr))
    assert [each.grad for each in result.model.parameters()] == [None] * 4


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
def test_labels_that_are_no_class_fail_on_processes(workers, loss):
    labels = sy.share(LABELS + 1, *workers[:-1], crypto_provider=workers[-1])
    with pytest.raises(sy.DataError, match="from 0 to 2"):
        fit(nn.Linear(4, 3), (X, labels), loss=loss)


def test_a_label_that_the_loss_ignores_is_allowed():
    labels, loss = LABELS.where(LABELS > 0, -1), nn.CrossEntropyLoss(ignore_index=-1)
    assert_same(fit(model := mlp(3), (X, labels), loss=loss), *plain_loop(model, labels, loss))


def test_labels_that_are_no_class_fail_at_the_first_reveal(share):
    data = share(X), share(LABELS + 1)
    with pytest.raises(sy.DataError, match="from 0 to 2"):
        fit(mlp(3), data)
    result = fit(nn.Linear(4, 3), data, reveal=False, epochs=1)
    with pytest.raises(sy.DataError, match="from 0 to 2"):
        result.reveal()


def dropping():
    torch.manual_seed(5)
    return nn.Sequential(
        nn.Linear(4, 5, False), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Linear(5, 3)
    )


@pytest.fixture
def saving(share, tmp_path, monkeypatch):
    monkeypatch.setenv("HUSHTORCH_SAVES", str(tmp_path))

    def run(x=X, **options):
        usual = {"checkpoint": "study", "optimizer": Adam, "lr": lambda epoch: 0.02 / epoch}
        return fit(dropping(), (share(x), LABELS[: len(x)]), test=(X, LABELS), **usual | options)

    return run


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(saving):
    options = {"optimizer": Adam, "lr": lambda epoch: 0.02 / epoch, "test": (X, LABELS)}
    whole = fit(dropping().double(), (X, LABELS), **options)
    assert len(saving(epochs=1, resume=True).history) == 1
    generator = torch.get_rng_state()
    resumed = saving(resume=True, on_epoch=(seen := []).append)
    assert [each.epoch for each in seen] == [2] and torch.get_rng_state().equal(generator)
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), atol=2e-4, rtol=0)
    for record, expected in zip(resumed.history, whole.history, strict=True):
        assert record == pytest.approx(expected, abs=2e-4)


def test_a_run_stopped_within_an_epoch_goes_on_from_its_last_batches(saving):
    calls = []

    def loss(outputs, y):
        calls.append(len(y))
        if len(calls) == 3:
            raise sy.WorkerError("a holder is gone")
        return functional.cross_entropy(outputs, y)

    usual = {"epochs": 1, "batch_size": 8, "optimizer": functools.partial(SGD, momentum=0.9)}
    options = usual | {"loss": loss, "checkpoint_every": 2}
    with pytest.raises(sy.WorkerError):
        saving(**options)
    resumed = saving(resume=True, **options)
    assert calls[3:] == [8, 6, 8, 8, 8, 6]  # The last two batches, and then the test set.
    whole = fit(dropping().double(), (X, LABELS), lr=0.02, **usual)
    torch.testing.assert_close(weights(resumed.model), weights(whole.model), atol=2e-4, rtol=0)


def test_a_checkpoint_of_another_run_is_refused(saving):
    saving(batch_size=None)
    for options, cause in [
        ({"resume": False}, "Pass resume=True"),
        ({"batch_size": 8}, "batch_size was 30, and is now 8"),
        ({"lr": 0.5}, "lr was 0.02"),
        ({"optimizer": functools.partial(Adam, betas=(0.5, 0.9))}, "betas was"),
        ({"optimizer": SGD}, "the state of Adam"),
        ({"class_weight": "balanced"}, "class_weight was None"),
        ({"x": X[:20], "batch_size": 30}, "the data"),
        ({"epochs": 1}, "pass epochs=2 or more"),
    ]:
        with pytest.raises(sy.HushError, match=cause):
            saving(**{"resume": True, "batch_size": None} | options)


def test_a_checkpoint_notices_another_option_of_the_loss(saving):
    options = {"epochs": 1, "batch_size": None, "resume": True}
    saving(loss=nn.CrossEntropyLoss(label_smoothing=0.1), **options)
    saving(loss=nn.CrossEntropyLoss(label_smoothing=0.1), **options)
    with pytest.raises(sy.UsageError, match="loss was"):
        saving(loss=nn.CrossEntropyLoss(label_smoothing=0.2), **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"loss": nn.CrossEntropyLoss}, "must be a function"),
        ({"data": (X.where(X > 0, torch.nan), LABELS)}, "data has NaN"),
        ({"data": (X[:, :3], LABELS)}, r"cannot take a batch of \[2, 3\]"),
        ({"data": (X.long(), LABELS)}, "cannot take a batch of .* and torch.int64"),
        ({"test": 20}, "a fraction between 0 and 1"),
        ({"test": 0.999}, "none to train on"),
        ({"data": X}, "a pair of tensors"),
        ({"data": (X.numpy(), LABELS.numpy())}, "torch.as_tensor"),
        ({"data": (X, LABELS[:9])}, "one target for each input"),
        ({"data": (X[:0], LABELS[:0])}, "at least one"),
        ({"data": (X, LABELS.float())}, "y.long()"),
        ({"data": (X, LABELS - 1)}, "from 0 to 2"),
        ({"test": (X, LABELS + 1)}, "from 0 to 2"),
        ({"test": (X[:, :3], LABELS)}, "Give them the same"),
        ({"model": mlp(3).requires_grad_(False)}, "parameters to train"),
        ({"model": nn.LSTM(4, 3)}, "one tensor"),
        ({"epochs": 0}, "epochs must be"),
        ({"batch_size": 0.5}, "batch_size must be"),
        ({"lr": float("nan")}, "lr must be"),
        ({"optimizer": SGD(mlp(3).parameters())}, "Pass a class"),
        ({"optimizer": lambda _, lr: SGD(mlp(3).parameters())}, "parameters that it is given"),
        ({"optimizer": lambda parameters: SGD(parameters)}, "takes no lr"),
        ({"loss": "mse"}, "must be a function"),
        ({"loss": nn.CrossEntropyLoss(reduction="none")}, "one number"),
        ({"loss": nn.CrossEntropyLoss(reduction="sum")}, "mean"),
        ({"class_weight": [1, 2]}, "a list of 3 numbers"),
        ({"class_weight": {0: 1, 1: 2}}, "a list of 3 numbers"),
        ({"class_weight": "balanced", "loss": functional.nll_loss}, "the default loss"),
        ({"resume": True}, "need a name"),
        ({"checkpoint": "study"}, "made of shares"),
        ({"model": nn.Linear(4, 1), "data": (1e3 * X, AMOUNTS)}, "epoch 2.*\n.*standardise=True"),
        ({"model": nn.Linear(4, 3), "data": (1e4 * X, LABELS)}, "epoch 1: the loss is"),
    ],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(sy.HushError, match=cause):
        fit(**{"model": mlp(3), "data": (X, LABELS)} | options)


def test_a_penalty_on_the_model_that_is_not_trained_is_refused(share):
    model = share(nn.Linear(4, 1))
    with pytest.raises(sy.UsageError, match="weight_decay"):
        fit(model, (X, X[:, :1]), loss=lambda o, y: (o - y).square().mean() + model.weight.sum())
    assert model.weight.grad is None
    model.weight.sum().backward()


class Momentum(torch.optim.Optimizer):
    """A user's own, which assigns to `.data`, takes no closure and has a number in its state."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for each in self.param_groups[0]["params"]:
            state = self.state[each]
            state["t"], state["m"] = state.get("t", 0) + 1, 0.9 * state.get("m", 0) + each.grad
            each.data = each.data - self.defaults["lr"] / state["t"] * state["m"]


def test_an_optimizer_of_ones_own_is_resumed(share, tmp_path, monkeypatch):
    options = {"optimizer": Momentum, "checkpoint": "own", "resume": True}
    monkeypatch.setenv("HUSHTORCH_SAVES", str(tmp_path))
    fit(model := nn.Linear(4, 1), (share(X), AMOUNTS), epochs=1, **options)
    result = fit(nn.Linear(4, 1), (share(X), AMOUNTS), **options)
    assert_same(result, *plain_loop(model, AMOUNTS[:, None], functional.mse_loss, Momentum))


def test_pointers_and_other_holders_are_refused(share, trio):
    with pytest.raises(sy.PlacementError, match="is a pointer"):
        fit(mlp(3), (sy.send(X, trio[0]), LABELS))
    with pytest.raises(sy.PlacementError):
        fit(share(mlp(3)), (sharer(3)(X), LABELS))


def test_predict_works_in_batches_in_eval_mode_and_reveals_nothing(share):
    model, sizes = dropping(), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with counting_reveals() as frames:
        outputs = sy.predict(model, share(X), batch_size=16)
    assert (frames, sizes) == ([], [16, 14]) and not outputs.requires_grad
    assert model.training and type(model[0].weight) is nn.Parameter
    expected = model.eval().double()(X.double())
    torch.testing.assert_close(sy.decrypt(outputs).double(), expected, atol=1e-4, rtol=0)
