"""Clients that are map-style data sets, and Hugging Face models with no wrapper."""

import collections
import copy
import functools
import sqlite3

import lora_models
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, TensorDataset

import hushtorch as sy
from hushtorch import federated as fl


def samples(size):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    return x, x[:, :3].argmax(1)


PAIRS = {size: samples(size) for size in (2, 7, 8, 11)}


class Items(Dataset):
    def __init__(self, pair, item=lambda x, y: (x, y)):
        self.pair, self.item, self.reads = pair, item, 0

    def __len__(self):
        return len(self.pair[1])

    def __getitem__(self, index):
        self.reads += 1
        return self.item(self.pair[0][index], self.pair[1][index])


class TwoInputs(nn.Linear):
    def forward(self, left, right):
        return super().forward(torch.cat([left, right], -1))


def simulate(clients, kind=nn.Linear, **options):
    torch.manual_seed(0)
    usual = {"rounds": 2, "epochs": 2, "batch_size": 3, "lr": 0.2}
    return fl.simulate(kind(4, 3), clients, **usual | options)


def assert_same_run(result, expected):
    assert_close(result.model.state_dict(), expected.model.state_dict())
    for name, scores in expected.scores.items():
        assert result.scores[name].loss == pytest.approx(scores.loss)
        assert (result.scores[name].samples, result.scores[name].accuracy) == (
            scores.samples,
            scores.accuracy,
        )


FORMS = {
    "dataset": (Items, nn.Linear),
    "tensors": (lambda pair: TensorDataset(*pair), nn.Linear),
    "list": (lambda pair: [*zip(*pair, strict=True)], nn.Linear),
    "numpy": (lambda pair: Items(pair, lambda x, y: (x.double().numpy(), int(y))), nn.Linear),
    "tuples": (lambda pair: Items(pair, lambda x, y: (x[:1], x[1:], y)), TwoInputs),
    "dicts": (
        lambda pair: [
            {"right": x[1:].tolist(), "left": x[:1], "labels": int(y)}
            for x, y in zip(*pair, strict=True)
        ],
        TwoInputs,
    ),
    "columns": (lambda p: {"left": p[0][:, :1], "right": p[0][:, 1:], "labels": p[1]}, TwoInputs),
}


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_trains_as_its_tensors_do(form, batched):
    convert, kind = FORMS[form]
    result = simulate({k: convert(pair) for k, pair in PAIRS.items()}, kind, batched=batched)
    assert result.is_batched == batched
    assert_same_run(result, simulate(PAIRS))


@pytest.mark.parametrize("algorithm", [fl.FedSVRG(), fl.Superquantile(), fl.FineTune()], ids=repr)
def test_splits_transforms_and_algorithms_take_data_sets(algorithm):
    def run(clients):
        clients = fl.Clients(clients).hold_out(0.25).split(0.3).transformed(lambda x: 2 * x)
        return simulate(clients, algorithm=algorithm)

    assert_same_run(run({k: Items(pair) for k, pair in PAIRS.items()}), run(PAIRS))


def test_a_data_set_of_dicts_is_partitioned():
    pair, options = samples(60), {"clients": 4, "by": "dirichlet"}
    clients = fl.partition(FORMS["dicts"][0](pair), **options, test=FORMS["columns"][0](PAIRS[11]))
    expected = simulate(fl.partition(pair, **options, test=PAIRS[11]))
    assert_same_run(simulate(clients, TwoInputs), expected)


def test_only_the_rows_of_a_batch_are_read():
    big = torch.zeros(1, 4).expand(10_000, 4), torch.zeros(10_000, dtype=torch.int64)
    clients = {number: Items(big) for number in range(5)}
    simulate(
        fl.Clients(clients), rounds=1, epochs=1, minibatch=0.001, clients_per_round=2, eval_every=0
    )
    assert sum(each.reads for each in clients.values()) == 3 + 2 * 10  # The trial, and two batches.


def test_random_transforms_are_drawn_anew_and_follow_the_seed():
    seen = []

    def noisy(x, y):
        seen.append(torch.randn(4))
        return x + seen[-1], y

    clients = {size: Items(pair, noisy) for size, pair in PAIRS.items()}
    result = simulate(clients, eval_every=0)
    assert len({each[0].item() for each in seen}) == len(seen)
    assert_same_run(simulate(clients, eval_every=0, batched=False), result)


def padded(items):
    texts, labels = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.stack(labels)


class Summing(nn.Linear):
    def forward(self, x):
        return super().forward(x.sum(1))


def ragged(x, y):
    return (x / (1 + y)).expand(1 + y, 4), y


@pytest.mark.parametrize("batched", [True, False])
def test_a_collate_function_pads_each_batch(batched):
    clients = {size: Items(pair, ragged) for size, pair in PAIRS.items()}
    assert_same_run(simulate(clients, Summing, collate_fn=padded, batched=batched), simulate(PAIRS))
    parts = fl.partition(Items(PAIRS[11], ragged), 2, collate_fn=padded)
    assert_same_run(simulate(parts, Summing), simulate(fl.partition(PAIRS[11], 2)))
    with pytest.raises(sy.DataError, match="pass a collate_fn"):
        simulate(clients, Summing)


@pytest.mark.parametrize(
    ("client", "text"),
    [
        ([{"input": [1.0] * 4, "label": 1}], 'no "labels"'),
        ([{"input": [1.0] * 4, "text": "hi", "labels": 1}], "text is a str"),
        ([{"input": [1.0] * 4, "labels": 1}, {"labels": 1}], "item 1 .* other keys"),
        ([{"pixels": [1.0] * 4, "labels": 1}], r"cannot take .*\{pixels: torch.float32 \[3, 4\]\}"),
        ([([1.0] * 4, 0)] * 5 + [([1.0] * 4, 3)], "the label 3"),
        (Items(PAIRS[7], lambda x, y: x), "must be a tuple"),
        (DataLoader(Items(PAIRS[7])), r"\.dataset"),
        ({"input": torch.ones(3, 4), "labels": torch.ones(2)}, "a row for each sample"),
    ],
)
def test_bad_items_are_named(client, text):
    with pytest.raises(sy.DataError, match=text):
        simulate({"north": client})


Output = collections.namedtuple("Output", ["logits", "hidden"])


class WithLogits(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x), x)


@pytest.mark.parametrize("form", [tuple, Items])
@pytest.mark.parametrize(
    "loss",
    [None, nn.CrossEntropyLoss(), lambda output, y: functional.cross_entropy(output.logits, y)],
)
def test_a_loss_gets_the_logits_or_else_the_whole_output(form, loss):
    result = simulate({k: form(pair) for k, pair in PAIRS.items()}, WithLogits, loss=loss)
    assert_close(result.model.state_dict(), simulate(PAIRS).model.state_dict())


def texts_of(data):
    rows = {"a": slice(0, 5), "b": slice(5, 8)}
    return {name: lora_models.rows_of(data, each) for name, each in rows.items()}


def fedavg_by_hand(model, data, lr):
    """One round of two steps on each client's whole data, with the model's own loss."""
    clients = texts_of(data).values()
    ends = [lora_models.plain_loop(model, each, 8, lr, epochs=2)[0] for each in clients]
    return 5 / 8 * lora_models.trained(ends[0]) + 3 / 8 * lora_models.trained(ends[1])


def tune(model, data, **options):
    usual = {"rounds": 1, "epochs": 2, "batch_size": None, "lr": 0.1}
    return fl.simulate(model, texts_of(data), **usual | options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "masked", "bert"])
def test_a_hugging_face_model_trains_on_its_own_loss(kind):
    model = lora_models.lora(kind).double()
    data = lora_models.CLASSES if kind == "bert" else lora_models.TEXTS
    result = tune(model, data)
    assert_close(
        lora_models.trained(result.model), fedavg_by_hand(model, data, 0.1), atol=1e-6, rtol=0
    )
    if kind != "bert":
        with torch.no_grad():
            own = [result.model.eval()(**lora_models.rows_of(data, [row])).loss for row in range(8)]
        assert result.scores["train"].loss == pytest.approx(sum(own).item() / 8, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", [1, 3])
def test_float_labels_are_a_regression_or_several_yes_or_no(outputs):
    model = lora_models.base("bert").double()
    model.classifier, model.num_labels = nn.Linear(8, outputs).double(), outputs
    labels = (lora_models.IDS[:, :outputs] % 2).double().squeeze(1)
    data = lora_models.INPUTS | {"labels": labels}
    assert_close(lora_models.trained(tune(model, data).model), fedavg_by_hand(model, data, 0.1))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_of_a_bfloat16_model_only_the_adapters_are_sent_stored_and_copied(kind, tmp_path):
    model = lora_models.lora(kind, torch.bfloat16)
    data = lora_models.CLASSES if kind == "bert" else lora_models.TEXTS
    result, before = tune(model, data, checkpoint=tmp_path / "run"), lora_models.trained(model)
    change = -before  # By plain torch in bfloat16, in which some ReLUs differ from float64's.
    for share, own in zip([5 / 8, 3 / 8], texts_of(data).values(), strict=True):
        optimizer = torch.optim.SGD((plain := copy.deepcopy(model)).parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            plain(**own).loss.backward()
            optimizer.step()
        change = change + share * lora_models.trained(plain)
    assert (lora_models.trained(result.model) - before - change).norm() < 0.1 * change.norm()
    assert [p.dtype for p in result.model.parameters()] == [p.dtype for p in model.parameters()]
    cost = result.history[0].costs[0]
    assert cost.bytes_written == cost.bytes_read == 4 * len(before)
    database = sqlite3.connect(tmp_path / "run")
    assert database.execute("SELECT sum(length(bytes)) FROM tensors").fetchone() == (
        cost.bytes_read,
    )
    database.close()
    pairs = zip(result.model_for("a").parameters(), result.model.parameters(), strict=True)
    assert all((own is shared) != own.requires_grad for own, shared in pairs)


class Checkpointed(nn.Linear):
    def forward(self, x):
        def dropped(x):
            return functional.dropout(nn.Linear.forward(self, x), 0.5)

        return checkpoint(dropped, x, use_reentrant=False)


def test_a_checkpointed_layer_has_the_same_dropout_when_it_runs_again():
    outputs = []

    def total(output, y):
        outputs.append(output.detach())
        return output.sum()

    options = {"rounds": 1, "epochs": 1, "batch_size": None, "loss": total, "eval_every": 0}
    result = simulate({"a": samples(50)}, Checkpointed, **options)
    before = simulate({"a": samples(50)}, rounds=0).model.bias
    assert_close(result.model.bias, before - 0.2 * 2 * (outputs[-1] != 0).sum(0))


@pytest.mark.slow
def test_dp_sgd_clips_each_text(monkeypatch):
    monkeypatch.setattr(
        "hushtorch.federated.local.dp_sgd.grid_noise", lambda n, _: torch.zeros(n).long()
    )
    model, data = lora_models.lora("llama").double(), lora_models.TEXTS
    result, before = (
        tune(model, data, epochs=1, privacy=sy.Privacy(1, clip=0.01)),
        lora_models.trained(model),
    )
    ends = (
        lora_models.plain_loop(model, lora_models.rows_of(data, [row]), 1, 1)[0] for row in range(8)
    )
    steps = [functional.normalize(lora_models.trained(each) - before, dim=0) for each in ends]
    assert_close(
        lora_models.trained(result.model) - before, 0.1 * 0.01 * sum(steps) / 8, atol=1e-8, rtol=0
    )


@pytest.mark.slow
def test_a_text_with_no_label_is_not_scored():
    model, data = lora_models.lora("masked").double().eval(), lora_models.TEXTS
    few = data | {"labels": data["labels"].masked_fill(torch.arange(8)[:, None] % 4 > 0, -100)}
    scores = tune(model, few, rounds=0).scores["train"]
    own = [model(**lora_models.rows_of(data, [row])).loss.item() for row in (0, 4)]
    assert (scores.samples, scores.loss) == (2, pytest.approx(sum(own) / 2))


class Weighted(nn.Linear):
    def forward(self, input, labels=None):
        logits = super().forward(input)
        weight = torch.tensor([1.0, 10, 50])
        loss = None if labels is None else functional.cross_entropy(logits, labels, weight)
        return collections.namedtuple("Output", ["logits", "loss"])(logits, loss)


def test_a_models_own_loss_is_never_replaced_in_silence():
    with pytest.raises(sy.UsageError, match=r"own loss .* Pass loss="):
        simulate(PAIRS, Weighted)
    assert_same_run(simulate(PAIRS, Weighted, loss=functional.cross_entropy), simulate(PAIRS))
    with pytest.raises(sy.UsageError, match="accuracy gets the logits"):
        simulate(PAIRS, WithLogits, accuracy=lambda output, y: output.logits.argmax(1) == y)
    with pytest.warns(sy.DataWarning, match=r"\[0\] is the first sample"):
        simulate({"a": Items(PAIRS[7])}, WithLogits, loss=lambda output, y: output[0].sum())


@pytest.mark.slow
def test_the_fix_for_prompt_tuning_is_pefts_own_loss():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, data = peft.get_peft_model(lora_models.base("llama"), config).double(), lora_models.TEXTS
    with pytest.raises(sy.UsageError, match=r"logits\[:, 2:-1\]"):
        tune(model, data)
    result = tune(model, data, loss=lambda logits, y: fl.token_cross_entropy(logits[:, 2:-1], y))
    assert_close(
        lora_models.trained(result.model), fedavg_by_hand(model, data, 0.1), atol=1e-6, rtol=0
    )
    assert result.scores["train"].accuracy is None


@pytest.mark.slow
def test_a_decoder_gets_its_inputs_from_the_config_if_need_be():
    import transformers

    sizes = {
        f"{p}coder_{k}": n
        for p in ("en", "de")
        for k, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 8), ("layerdrop", 0.0)]
    }
    config = transformers.M2M100Config(
        vocab_size=23, d_model=8, dropout=0.0, attention_dropout=0.0, **sizes
    )
    model, data = transformers.M2M100ForConditionalGeneration(config).double(), lora_models.TEXTS
    assert_close(lora_models.trained(tune(model, data).model), fedavg_by_hand(model, data, 0.1))


def test_one_logit_has_no_default_accuracy():
    def binary(output, y):
        return functional.binary_cross_entropy_with_logits(output[:, 0], y.clamp(max=1).float())

    assert (
        fl.simulate(nn.Linear(4, 1), PAIRS, rounds=1, loss=binary).scores["train"].accuracy is None
    )


@pytest.mark.parametrize("form", [list, collections.deque, lambda pair: [t.tolist() for t in pair]])
def test_a_pair_need_not_be_a_tuple(form):
    assert_same_run(simulate({k: form(pair) for k, pair in PAIRS.items()}), simulate(PAIRS))


def test_a_list_of_two_is_told_from_a_pair_by_the_other_clients():
    torch.manual_seed(0)
    pairs = {size: (torch.randn(size, 4), torch.randn(size, 4)) for size in (2, 5)}
    items = {size: [*zip(*pair, strict=True)] for size, pair in pairs.items()}
    run = functools.partial(fl.simulate, nn.Linear(4, 4), rounds=1, loss=functional.mse_loss)
    assert_same_run(run(items), run(pairs))
    assert_same_run(run(fl.Clients(items)), run(pairs))
    with pytest.warns(sy.DataWarning, match="could be a list of two items"):
        fl.Clients({2: items[2]})


def test_items_may_be_anything_that_the_collate_function_takes():
    def collate(texts):
        rows = torch.tensor([[*map(float, text.split())] for text in texts])
        return rows, rows[:, :3].argmax(1)

    texts = {k: [" ".join(map(str, row)) for row in x.tolist()] for k, (x, _) in PAIRS.items()}
    assert_same_run(simulate(texts, collate_fn=collate), simulate(PAIRS))


def test_a_later_client_of_another_shape_is_named():
    with pytest.raises(sy.DataError, match="client 'south'"):
        simulate({"north": Items(PAIRS[7]), "south": Items(PAIRS[8], lambda x, y: (x[1:], y))})


class Tagger(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids)


def test_a_model_with_no_loss_of_its_own_must_say_whether_labels_shift():
    model = Tagger(lora_models.VOCABULARY, lora_models.VOCABULARY)
    with pytest.raises(sy.UsageError, match="next_token_cross_entropy"):
        tune(model, lora_models.TEXTS)
    result = tune(model, lora_models.TEXTS, loss=fl.token_cross_entropy, lr=30, rounds=3)
    assert result.scores["train"].accuracy == 1
