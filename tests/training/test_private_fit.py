"""DP-SGD: against a plain one in float64, and its bound on a row whatever that row's values are."""

import copy
import functools
import math

import dp_accounting as dp
import msgspec
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from support import sharer
from torch import nn
from torch.nn import functional

import hushtorch as sy
from hushtorch.accounting import GaussianMechanism
from hushtorch.tensors.functions import noise
from hushtorch.tensors.values import checks, primitives
from hushtorch.tensors.values.value import EXACT
from hushtorch.training.private import gradients, sampling
from hushtorch.training.private.sums import NoisySums, OuterProduct, tensor_of
from hushtorch.training.verified.analysis import Fit
from hushtorch.training.verified.specs import SequentialSpec

GENERATOR = torch.Generator().manual_seed(1)
X = torch.randn(24, 6, generator=GENERATOR) * torch.logspace(-1, 1, 24)[:, None]
LABELS, AMOUNTS = torch.arange(24) % 3, torch.randn(24, 3, generator=GENERATOR)
PRIVACY = sy.Privacy(3, clip=0.7)


@pytest.fixture
def sigmas(monkeypatch):
    """No noise is added. This lists the deviations that were asked for."""
    asked = []

    def zeros(like, shape, sigma):
        asked.append(sigma)
        return primitives.constant(like.backend, 0, EXACT, tuple(shape))

    monkeypatch.setattr(noise, "gaussian", zeros)
    return asked


@pytest.fixture
def blind(monkeypatch):
    """Shares on holders at which, as on real ones, nobody sees an overflow."""
    monkeypatch.setattr("hushtorch.runtime.coordinator.group.Group.peek", lambda group, ref: None)
    return sharer(2)


def plain_dp_sgd(model, x, y, loss, optimizer, epochs=2, weights=None):
    """With all the rows in each step, and no noise."""
    model, x = copy.deepcopy(model).double(), x.double() if x.is_floating_point() else x
    trained = [each for each in model.parameters() if each.requires_grad]
    stepper = optimizer(trained, lr=0.5)
    for _ in range(epochs):
        stepper.zero_grad()
        for row in range(len(x)):
            target = y[row, None].double() if y.is_floating_point() else y[row, None]
            own = torch.autograd.grad(loss(model(x[row, None]), target), trained)
            factor = min(1, PRIVACY.clip / torch.cat([each.flatten() for each in own]).norm())
            factor *= weights[y[row]] if weights else 1
            for parameter, each in zip(trained, own, strict=True):
                before = 0 if parameter.grad is None else parameter.grad
                parameter.grad = before + each * factor / len(x)
        stepper.step()
    return model


def assert_matches(model, x, y, meaning, put=lambda t: t, optimizer=torch.optim.SGD, **options):
    weights = options.pop("weights", None)
    options |= {"epochs": 2, "batch_size": None, "lr": 0.5, "optimizer": optimizer}
    found = sy.fit(model, (put(x), put(y)), privacy=PRIVACY, **options)
    for each in found.model.parameters():  # An alarm would go around the noise.
        assert not isinstance(each, sy.SharedTensor) or not each._read().buffer.handle.causes
    (trained,) = found.reveal(found.model)
    expected = plain_dp_sgd(model, x, y, meaning, optimizer, weights=weights).state_dict()
    torch.testing.assert_close(trained.state_dict(), expected, rtol=0, atol=2e-4, check_dtype=False)
    assert max((expected[k] - v).abs().max() for k, v in model.state_dict().items()) > 0.01


def mlp():
    return nn.Sequential(nn.Linear(6, 5), nn.ReLU(inplace=True), nn.Linear(5, 3))


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, on sequences."""

    def __init__(self):
        super().__init__()
        self.base, self.norm = nn.Linear(2, 3).requires_grad_(False), nn.RMSNorm(3, eps=1e-2)
        self.down, self.up = nn.Linear(2, 1, bias=False), nn.Linear(1, 3, bias=False)

    def forward(self, x):
        x = x.view(-1, 3, 2)
        return self.norm(self.base(x) + self.up(self.down(x))).mean(1)


MODELS = {
    "no bias": lambda: nn.Linear(6, 3, bias=False),
    "used twice": lambda: nn.Sequential(
        nn.Linear(6, 3), twice := nn.Linear(3, 3), nn.Tanh(), twice
    ),
    "layer norm": lambda: nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), nn.Linear(5, 3)),
    "conv1d": lambda: nn.Sequential(
        *(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 4, 3, padding="same", groups=2)),
        *(nn.GroupNorm(2, 4), nn.Flatten(), nn.Linear(12, 3)),
    ),
    "conv2d": lambda: nn.Sequential(
        nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 3, (4, 3), 3, padding=1), nn.Flatten()
    ),
    "adapter": Adapted,
    "frozen transformer": lambda: nn.Sequential(
        *(nn.Unflatten(1, (3, 2)), nn.Linear(2, 4)),
        nn.TransformerEncoderLayer(4, 2, 4, dropout=0, batch_first=True).requires_grad_(False),
        *(nn.Flatten(), nn.Linear(12, 3)),
    ),
}


def test_it_matches_plain_dp_sgd_on_every_back_end(sigmas, hide):
    momentum = functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.01)
    assert_matches(mlp(), X, LABELS, functional.cross_entropy, hide, momentum)


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_for_each_kind_of_layer(sigmas, share, name):
    assert_matches(MODELS[name](), X, LABELS, functional.cross_entropy, share)


def test_it_matches_for_an_embedding(sigmas, share):
    model = nn.Sequential(nn.Embedding(5, 2, padding_idx=1), nn.Flatten(), nn.Linear(12, 3))
    assert_matches(model, X.abs().long() % 5, LABELS, functional.cross_entropy, share)


def test_it_matches_for_other_losses_and_optimizers(sigmas, share):
    def logistic(outputs, y):
        return functional.binary_cross_entropy_with_logits(outputs[:, 0], y.double())

    adam = functools.partial(torch.optim.Adam, eps=1e-1)
    assert_matches(mlp(), X, AMOUNTS, functional.mse_loss, share, adam)
    assert_matches(nn.Linear(6, 1), X, LABELS % 2, logistic)
    for y, loss in [(AMOUNTS, nn.HuberLoss()), (LABELS, nn.CrossEntropyLoss(label_smoothing=0.1))]:
        assert_matches(mlp(), X, y, loss, share, loss=loss)


def test_class_weights_apply_after_the_clipping(sigmas):
    options = {"class_weight": [1, 4, 2], "weights": [0.25, 1, 0.5]}
    assert_matches(mlp(), X, LABELS, functional.cross_entropy, **options)


@pytest.mark.parametrize("size", [1e-3, 1, 3e3, 1e6, 4e12])
def test_no_row_counts_for_more_than_the_clip_whatever_its_values(sigmas, blind, size):
    sums, kept = NoisySums(GaussianMechanism(1.0, 1.0, 99)), blind(torch.ones(1, dtype=torch.bool))
    for trial in range(0, 16, 3):
        sizes = [size if trial >> bit & 1 else 1 for bit in range(4)]
        made = [blind((2 * torch.rand(1, 3) - 1).double() * each) for each in sizes]
        with checks.unchecked():
            made[trial % 4] = made[trial % 4] * made[3]  # The largest wrap around.
            parts = [OuterProduct(made[0], made[1], trial % 3 > 0), OuterProduct(made[2])]
            totals, count = sums.of_gradients(parts, 0.5, kept, blind(torch.zeros(1)))
        words = [
            sy.decrypt(tensor_of(each.read_as(EXACT), torch.int64)) for each in [*totals, count]
        ]
        square = sum(word**2 for each in words for word in each.flatten().tolist())
        assert 0 < square <= 4**count.scale
    assert set(sigmas) == {2.0**count.scale}


def test_a_row_that_overflows_changes_no_other_rows_part(sigmas, blind):
    kinds = [nn.ReLU, nn.Tanh, nn.Sigmoid, nn.SiLU, nn.GELU, nn.LeakyReLU, nn.ELU]
    model = nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5), *(each() for each in kinds))
    model, found = blind(model.append(nn.Linear(5, 3))), []
    for first, is_kept in [(0.0, False), (3e12, False), (3e12, True)]:
        x, kept = X[:8].double(), torch.arange(8) > -is_kept
        x[0] = first
        with checks.unchecked():
            outputs, calls = gradients.forward(model, blind(x).float())
            parts = gradients.backward(calls, outputs, outputs.detach().softmax(1)).parts
            sums = NoisySums(GaussianMechanism(1.0))
            totals, count = sums.of_gradients(parts, 1.0, blind(kept), blind(torch.zeros(8)))
        each = [sy.decrypt(tensor_of(t, torch.float64)).flatten() for t in [*totals, count]]
        found.append(torch.cat(each))
    torch.testing.assert_close(found[1], found[0], rtol=0, atol=2e-3)
    assert 0.99 < (found[2] - found[0]).norm() < 1.002


def test_a_cell_counts_for_at_most_one_whatever_its_value(sigmas, blind):
    words = torch.tensor([[0, 5, 2**20 + 1, 2**61, -(2**61)]])
    with checks.unchecked():
        wrapped = torch.cat([blind(words) * 4 + each for each in (0, -1, 2**19)], 1)
        value = wrapped._read_encoded()
        cells = tensor_of(
            value.read_as(value.format._replace(precision=20, scale=20)), torch.float64
        )
        total = sy.decrypt(NoisySums(GaussianMechanism(2.0)).of_columns(cells))
    assert total.abs().max() == 1
    assert total[:3].tolist() == [0, 20 * 2.0**-20, 1]
    assert sigmas == [2 * math.sqrt(15) * 2**20]


def test_the_noise_has_the_size_that_is_accounted_for_and_no_seed_repeats_it(share):
    model, zeros = nn.Linear(199, 100, bias=False), share(torch.zeros(4, 199))
    nn.init.zeros_(model.weight)
    options = {"batch_size": None, "lr": 1.0, "privacy": PRIVACY}
    runs = [sy.fit(model, (zeros, share(torch.zeros(4, 100))), **options) for _ in range(2)]
    first, second = (sy.decrypt(each.model).weight.detach().flatten() for each in runs)
    sigma = dp.get_sigma_gaussian(PRIVACY.epsilon, PRIVACY.delta)
    assert sigma <= runs[0].noise_multiplier < 1.003 * sigma
    assert 0.975 < first.std() / (sigma * PRIVACY.clip / 4) < 1.045
    assert torch.corrcoef(torch.stack([first, second]))[0, 1].abs() < 0.04


@pytest.mark.slow
def test_epsilon_covers_every_noisy_sum_that_a_run_takes(monkeypatch):
    taken, spend = [], NoisySums._spend
    monkeypatch.setattr(NoisySums, "_spend", lambda s: (taken.append(s.multiplier), spend(s)))
    x = torch.randn(1000, 2) * 100
    options = {"standardise": True, "class_weight": "balanced", "test": 0.2, "batch_size": 200}
    result = sy.fit(nn.Linear(2, 2), (x, x[:, 0] > 0), epochs=2, privacy=PRIVACY, **options)
    accountant = dp.pld.PLDAccountant(value_discretization_interval=1e-3)
    for multiplier in set(taken):
        event = dp.GaussianDpEvent(multiplier)
        if multiplier == result.noise_multiplier:
            event = dp.PoissonSampledDpEvent(1 / 4, event)
        accountant.compose(event, taken.count(multiplier))
    assert (len(taken), taken.count(result.noise_multiplier)) == (8 + 15 + 1 + 1, 8)
    assert result.epsilon == pytest.approx(accountant.get_epsilon(1e-5), rel=1e-3)
    assert 2.98 < result.epsilon <= 3


@pytest.mark.parametrize("sort_cost", [0, 1000], ids=["fetched", "shuffled"])
def test_each_row_is_in_a_sample_independently_at_the_rate(monkeypatch, sort_cost):
    monkeypatch.setattr(sampling, "_SORT_COST", sort_cost)
    rows, steps, mechanism = 300, 600, GaussianMechanism(1.0, 0.02, 600)
    tails = np.array([each / 2**120 for each in sampling.size_tails(rows, mechanism)])
    np.testing.assert_allclose(tails, stats.binom.sf(range(len(tails)), rows, 0.02), rtol=1e-9)
    assert steps * stats.binom.sf(len(tails), rows, 0.02) < 2.0**-60 < steps * tails[-1]
    tensors = [*map(sy.fix_precision, (torch.arange(rows) > 0, torch.eye(rows)))]
    batches = sampling.PoissonSampler(tensors, mechanism).batches(steps)
    samples = torch.stack(
        [sy.float_precision(k).float() @ sy.float_precision(r) for k, r in batches]
    )
    assert samples.max() == 1
    assert not samples[:, 0].any()
    assert samples.sum(0).max() < 42
    assert samples.any(0).sum() > 295
    assert abs(samples.sum(1).mean() - 5.98) < 0.55
    assert (
        0.68 < samples.sum(1).var() / (299 * 0.02 * 0.98) < 1.4
    )  # Batches of one size would give 0.


def test_columns_in_any_unit_are_scaled_from_noisy_sums(trio, sigmas):
    random = np.random.default_rng(0)
    moments = {"tiny": (0.003, 0.001), "pay": (5e4, 2e4), "debt": (-3e9, 1e9), "year": (2000, 30)}
    frame = pd.DataFrame({name: random.normal(*each, 1500) for name, each in moments.items()})
    frame["rich"], frame["none"], frame.loc[::5, "pay"] = frame["pay"] > 5e4, 0.0, None
    table = sy.share_table(frame, *trio[:2], crypto_provider=trio[2])
    options = {"label": "rich", "batch_size": None, "privacy": sy.Privacy(100)}
    with pytest.warns(sy.DataWarning, match="learned nothing of 'none'"):
        trained = sy.decrypt(sy.fit(nn.LazyLinear(2), table, **options).model)
    for name, (mean, deviation) in moments.items():
        at = trained.encoding.names.index(name)
        assert abs(trained.inputs.mean[at] - mean) < 0.1 * deviation
        assert 0.9 < trained.inputs.deviation[at] / deviation < 1.2
        assert trained.means[at] == trained.inputs.mean[at]


def test_few_rows_are_scaled_by_the_schemas_ranges_or_else_refused(trio):
    frame = pd.DataFrame({"age": range(20, 60), "ill": [True, False] * 20})
    fields = [{"name": "age", "type": "integer"}, {"name": "ill", "type": "boolean"}]

    def fit():
        table = sy.share_table(frame, *trio[:2], schema={"fields": fields})
        return sy.fit(nn.LazyLinear(2), table, label="ill", privacy=sy.Privacy(1))

    with pytest.raises(sy.UsageError, match=r"takes \d+ rows, and there are 40.*a minimum and a"):
        fit()
    fields[0]["constraints"] = {"minimum": 0, "maximum": 120}
    scaler = sy.decrypt(fit().model).inputs
    assert (scaler.mean[0], scaler.deviation[0]) == (60, 30)


def test_the_test_score_is_that_of_the_model(sigmas, share):
    options = {"privacy": PRIVACY, "batch_size": None, "lr": 2.0, "epochs": 2}
    result = sy.fit(mlp(), (share(X), share(LABELS)), test=(X[:20], LABELS[:20]), **options)
    right = (sy.decrypt(result.model)(X[:20]).argmax(1) == LABELS[:20]).float().mean()
    assert [each.accuracy for each in result.history] == [
        None,
        pytest.approx(right.item(), abs=1e-5),
    ]
    assert {each.loss for each in result.history} == {None}


@pytest.mark.parametrize(
    ("x", "y", "lr"), [(X * 1e4, LABELS, 0.1), (X, LABELS + 2, 0.1), (X, LABELS, 1e6)]
)
def test_a_run_that_went_wrong_raises_wherever_it_is_revealed(sigmas, blind, x, y, lr):
    options = {"privacy": sy.Privacy(50), "batch_size": None, "lr": lr, "reveal": False}
    result = sy.fit(nn.Linear(6, 3), (blind(x), blind(y)), **options)
    for reveal in (result.reveal, lambda: sy.decrypt(result.model)):
        with pytest.raises(sy.RangeError, match=r"training failed.*Lower lr"):
            reveal()


def test_rows_that_where_left_out_have_no_effect_and_a_model_can_be_trained_again(sigmas, trio):
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "y": LABELS > 0, "keep": [True, False] * 12})
    frame.loc[2, "a"], models, first = None, [], nn.Linear(4, 2)
    options = {"label": "y", "privacy": PRIVACY, "batch_size": None, "lr": 1.0}
    for factor in (1, -1000):
        frame.loc[~frame["keep"], ["a", "b"]] *= factor
        table = sy.share_table(frame, *trio[:2])
        rows = table.where(table["keep"])
        once = sy.fit(first, rows, standardise=False, **options).model
        models.append(sy.decrypt(sy.fit(once, rows, **options).model).state_dict())
    torch.testing.assert_close(*models, rtol=0, atol=1e-4)
    assert (models[0]["model.weight"] - sy.decrypt(once).model.weight).abs().max() > 0.01


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("noise.clip", float("nan")),
        ("noise.test.sampling_rate", 0.01),
        ("noise.gradients.noise_multiplier", 0.0),
        ("noise.gradients.sampling_rate", 1e-300),
        ("noise.gradients.steps", 10**6),
        ("noise", None),
        ("model.weights", b"1234"),
        ("model.frozen", [0, 1]),
        ("model.layers", [{"kind": "Softmax"}, {"kind": "Linear", "inputs": 1, "outputs": 1}]),
        ("optimizer.kind", "LBFGS"),
        ("optimizer.numbers", {"foreach": 1.0}),
    ],
)
def test_an_owner_cannot_decode_a_claim_that_is_out_of_bounds(path, value):
    mechanisms = {name: {"noise_multiplier": 1.0} for name in ("gradients", "test")}
    claim = {"min_rows": 10, "label": "y", "classes": [], "batch_size": 1, "class_weight": []}
    claim |= dict.fromkeys(["is_balanced", "standardises", "measures_auc"], False)
    claim |= {"test": None, "seed": 0, "noise": {"clip": 1.0, **mechanisms}}
    claim["model"] = msgspec.to_builtins(SequentialSpec.of(nn.Linear(1, 1), has_weights=True))
    claim["optimizer"] = {"kind": "SGD", "rates": [1.0], "numbers": {}, "switches": [], "betas": []}
    assert msgspec.convert(claim, Fit).summary() == "fit of 2 weights to 'y' by DP-SGD, for 1 epoch"
    *parents, key = path.split(".")
    functools.reduce(dict.get, parents, claim)[key] = value
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(claim, Fit)


class Centred(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.mean(0))


class Penalised(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + self[0].weight.sum()


class Positions(nn.Sequential):
    def forward(self, x):
        return self[0](x) + self[1](torch.arange(3)).sum(1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (mlp().insert(1, nn.BatchNorm1d(5)), {}, "BatchNorm1d '1' mixes them. Use nn.LayerNorm"),
        (Centred(6, 3), {}, "depends on the others in its batch"),
        (mlp().append(nn.Softmax(0)), {}, "depends on the others in its batch"),
        (mlp().append(nn.PReLU()), {}, "PReLU '3' cannot be trained.*Freeze it"),
        (Penalised(nn.Linear(6, 3)), {}, "'0.weight' cannot be trained"),
        (Positions(nn.Linear(6, 3), nn.Embedding(3, 2)), {}, "expand its input"),
        (mlp(), {"loss": nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}, "pass class_weight"),
        (nn.LazyLinear(3), {"optimizer": torch.optim.LBFGS}, "use SGD or Adam"),
        (mlp(), {"checkpoint": "a"}, "no checkpoints"),
        (mlp(), {"shuffle": False}, "secret sample"),
        (mlp(), {"auc": True, "test": 0.5}, "no AUC"),
        (mlp(), {"privacy": 3}, r"as in sy.Privacy\(epsilon=3\)"),
        (mlp(), {"epochs": 10**6}, "at most 200,000 steps"),
        (mlp(), {"privacy": sy.Privacy(0.001), "epochs": 50}, "would drown"),
        (mlp(), {"privacy": sy.Privacy(3, clip=900), "optimizer": torch.optim.Adam}, "Lower clip"),
    ],
)
def test_what_cannot_be_private_is_refused(model, options, message):
    with pytest.raises(sy.UsageError, match=message):
        sy.fit(model, (X, LABELS), **{"privacy": PRIVACY} | options)


def test_no_seed_fixes_dropouts_masks(sigmas):
    """Known masks would give each place in a batch a gradient of its own."""
    model, trained = nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 3)), []
    options = {"epochs": 1, "batch_size": None, "lr": 1.0, "standardise": False, "seed": 0}
    for _ in range(2):
        torch.manual_seed(0)
        result = sy.fit(copy.deepcopy(model), (X, LABELS), privacy=PRIVACY, **options)
        trained.append(result.model[1].weight)
    assert (trained[0] - trained[1]).abs().max() > 1e-3
