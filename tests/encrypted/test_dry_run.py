import functools
import types

import pytest
import torch
from lora_models import TEXTS, lora
from support import sharer
from torch import nn
from torch.nn import functional

import hushtorch as sy


class NoRule(nn.Module):
    def forward(self, x):
        return x.lgamma()


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GELU(), nn.Dropout()),
        *(nn.Flatten(), nn.Linear(36, 10)),
    )


@pytest.mark.parametrize(("holders", "protocol"), [(2, "tree"), (3, "tree"), (2, "fss")])
def test_it_foretells_the_real_traffic(holders, protocol):
    model, x, y = cnn(), torch.randn(64, 1, 8, 8), torch.randint(10, (64,))
    before = [tensor.clone() for tensor in model.state_dict().values()]
    setting = {"holders": holders, "protocol": protocol}
    report = sy.dry_run(model, x, loss=functional.cross_entropy, target=y, **setting)
    torch.testing.assert_close([*model.state_dict().values()], before)
    assert report.works
    assert max(layer.error for layer in report.layers) < 1e-4
    assert report.gradient_error < 1e-3

    model, x, y = map(sharer(**setting), (model, x, y))
    with sy.traffic() as sent:
        functional.cross_entropy(model(x), y).backward()
    assert report.rounds == sent.rounds
    assert (report.bytes, report.dealer_bytes) == pytest.approx(
        (sent.bytes, sent.dealer_bytes), rel=0.01
    )


@torch.no_grad()
def test_it_foretells_the_savings_of_inference(share):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.MaxPool2d(3, 2), nn.Conv2d(4, 2, 1))
    report = sy.dry_run(model.append(nn.ReLU()), x := torch.randn(64, 1, 12, 12))
    assert max(layer.error for layer in report.layers) < 1e-4
    model, x = share(model), share(x)
    with sy.traffic() as sent:
        output = model(x)
    assert (report.rounds, output.shape) == (sent.rounds, (64, 2, 4, 4))
    assert report.bytes == pytest.approx(sent.bytes, rel=0.01)


def test_each_layer_gets_its_own_costs_and_sizes():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.ReLU())
    nn.init.constant_(model[0].weight, 1000)
    _, linear, relu = sy.dry_run(model, torch.full((64, 1), 1000.0)).layers
    assert (linear.largest, linear.limit, linear.rounds, relu.rounds) == (1e6, 2**22, 2, 4)


def test_one_run_finds_every_problem():
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), NoRule(), nn.Linear(1, 1))
    nn.init.constant_(model[0].weight, 2000)
    report = sy.dry_run(model, torch.full((2, 1), 5000.0))
    assert not report.works
    assert [layer.name for layer in report.layers if layer.problem] == ["0", "2"]
    assert "0: aten.addmm: overflow" in str(report)
    assert "2: aten.lgamma: there is no rule" in str(report)


def test_a_problem_in_the_backward_pass_names_its_layer():
    model = nn.Sequential(nn.Linear(1, 1), nn.Identity(), nn.Linear(1, 1))
    nn.init.zeros_(model[0].weight), nn.init.constant_(model[2].weight, 1000)
    report = sy.dry_run(model, torch.full((64, 1), 1000.0), loss=lambda y, _: y.sum())
    assert [layer.name for layer in report.layers if layer.problem] == ["0"]


def test_bad_input(share):
    with pytest.raises(sy.UsageError, match="before sharing"):
        sy.dry_run(share(nn.Linear(1, 1)), torch.ones(1))
    assert "NaN" in str(sy.dry_run(nn.ReLU(), torch.tensor([torch.nan])))


class Keyworded(nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)

    def forward(self, rows, scale=1.0):
        return types.SimpleNamespace(logits=self.head(self.base(rows * scale).relu()))


def test_it_takes_keywords_a_dict_and_logits():
    model, rows, labels = Keyworded(), torch.randn(6, 4), torch.arange(6) % 3
    loss = functional.cross_entropy
    reports = [
        sy.dry_run(model, {"rows": rows, "labels": labels}, loss=loss),
        sy.dry_run(model, rows=rows, labels=labels, loss=loss),
        sy.dry_run(model, rows, scale=1.0, loss=loss, target=labels),
        sy.dry_run(model, rows, loss=loss, target=labels),
        sy.dry_run(model, rows, loss=lambda output, y: loss(output.logits, y), target=labels),
    ]
    assert all(each.works and each.gradient_error < 1e-3 for each in reports)
    assert len({(each.rounds, each.bytes) for each in reports}) == 1
    assert sy.dry_run(model, {"rows": rows, "labels": labels}).gradient_error is None
    assert not sy.dry_run(model, rows=rows, scale=torch.tensor(1e12)).works


def test_a_model_that_takes_a_dict_still_gets_it_whole():
    class Whole(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["rows"]) + batch["labels"]

    assert sy.dry_run(Whole(4, 1), {"rows": torch.ones(2, 4), "labels": torch.ones(2, 1)}).works


@pytest.mark.slow
def test_it_foretells_a_step_of_lora_on_a_public_base(trio):
    model = lora("gpt2", torch.bfloat16)
    report = sy.dry_run(model, TEXTS, only="trainable")
    assert report.works and report.gradient_error < 1e-3
    share = functools.partial(sy.share, crypto_provider=trio[2])
    share(model, *trio[:2], only="trainable")
    batch = {name: share(each, *trio[:2]) for name, each in TEXTS.items()}
    with sy.traffic() as sent:
        model(**batch).loss.backward()
    assert report.rounds == sent.rounds
    assert report.bytes == pytest.approx(sent.bytes, rel=0.03)
