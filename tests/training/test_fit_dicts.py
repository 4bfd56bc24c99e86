"""`fit` and `predict` on dicts, against a float64 loop on Hugging Face's own losses."""

import copy
import functools
import types

import pytest
import torch
from lora_models import (
    CLASSES,
    IDS,
    INPUTS,
    TEXTS,
    VOCABULARY,
    assert_same_update,
    base,
    lora,
    plain_loop,
    rows_of,
    trained,
)
from support import counting_reveals, plain, values_in
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hushtorch as sy
from hushtorch.tensors.functions import noise
from hushtorch.tensors.values import primitives
from hushtorch.tensors.values.backends import SharedBackend
from hushtorch.tensors.values.value import EXACT

IN_ORDER = {"only": "trainable", "shuffle": False, "batch_size": 4, "lr": 0.5}


class Bigram(nn.Module):
    """It has logits, and no loss of its own."""

    def __init__(self, pools=False):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 4).requires_grad_(False)
        self.head, self.pools = nn.Linear(4, 3 if pools else VOCABULARY), pools

    def forward(self, input_ids, attention_mask):
        states = self.embed(input_ids) * attention_mask[..., None]
        return types.SimpleNamespace(logits=self.head(states.mean(1) if self.pools else states))


def shared(share, data):
    return {name: share(each) for name, each in data.items()}


def is_shared(model):
    return {isinstance(p, sy.SharedTensor) for p in model.parameters() if not p.requires_grad}


def next_token_loss(logits, labels):
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "data"), [("bert", CLASSES), ("gpt2", TEXTS), ("masked", TEXTS), ("t5", TEXTS)]
)
def test_it_follows_the_models_own_loss(share, kind, data):
    model = lora(kind)
    expected, losses = plain_loop(model, data, 4, 0.5)
    result = sy.fit(model, shared(share, data), test=shared(share, data), **IN_ORDER)
    assert is_shared(result.model) == is_shared(model) == {False}
    assert_same_update(sy.decrypt(result.model), expected, model)

    outputs, labels = expected(**data), data["labels"]
    logits = outputs.logits
    if kind == "gpt2":
        logits, labels = logits[:, :-1], labels[:, 1:]
    counts = [int((each != -100).sum()) for each in labels.split(4)]
    (record,) = result.history
    mean = sum(n * loss for n, loss in zip(counts, losses, strict=True)) / sum(counts)
    assert record.loss == pytest.approx(mean, rel=1e-4)
    assert record.test_loss == pytest.approx(outputs.loss.item(), rel=1e-4)
    right = int((logits.argmax(-1) == labels).sum())
    assert record.accuracy == pytest.approx(right / sum(counts), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_base_rounds_no_secret(share, dtype, recwarn):
    model, adam = lora("gpt2", dtype), functools.partial(torch.optim.AdamW, eps=1e-3)
    expected, losses = plain_loop(model, TEXTS, 8, 0.05, optimizer=adam)
    recwarn.clear()
    result = sy.fit(model, shared(share, TEXTS), only="trainable", optimizer=adam, lr=0.05)
    assert result.history[0].loss == pytest.approx(losses[0], rel=2e-5)
    logits = sy.predict(result.model, shared(share, INPUTS))
    assert not recwarn.list and logits.dtype == dtype
    assert (plain(logits.double()) - expected(**INPUTS).logits).abs().max() < 5e-4
    assert_same_update(sy.decrypt(result.model), expected, model)


@pytest.mark.slow
def test_peft_loads_the_revealed_adapters_with_a_head_of_their_own(share, tmp_path):
    import peft

    model = lora("gpt2", modules_to_save=["lm_head"])
    expected, _ = plain_loop(model, TEXTS, 8, 0.5)
    result = sy.fit(model, shared(share, TEXTS), only=["*.lora_*", "*.modules_to_save.*"], lr=0.5)
    sy.decrypt(result.model).save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base("gpt2"), tmp_path)
    assert torch.equal(loaded(**INPUTS).logits, result.model(**INPUTS).logits)
    assert (loaded(**INPUTS).logits - expected(**INPUTS).logits).abs().max() < 1e-3


@pytest.mark.slow
def test_several_floats_a_row_are_yes_or_no_labels_as_in_the_model():
    data = INPUTS | {"labels": (torch.rand(8, 3) > 0.5).float()}
    expected, _ = plain_loop(model := lora("bert"), data, 4, 0.5)
    assert_same_update(sy.fit(model, data, **IN_ORDER).model, expected, model)


def by_hand(model, data, loss, size=4, epochs=1):
    model = copy.deepcopy(model).double()
    stepper = torch.optim.SGD(model.parameters(), 0.5)
    for rows in torch.arange(8).split(size) * epochs:
        if (data["labels"][rows] != -100).any():
            stepper.zero_grad()
            loss(model(**rows_of(INPUTS, rows)).logits, data["labels"][rows]).backward()
            stepper.step()
    return model


def test_the_task_or_a_loss_says_how_to_score_tokens(hide):
    def own_token_loss(logits, labels):
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    model = Bigram()
    for options, loss in [
        ({"task": "causal_lm"}, next_token_loss),
        ({"task": "classification"}, own_token_loss),
        ({"loss": next_token_loss}, next_token_loss),
    ]:
        result = sy.fit(model, shared(hide, TEXTS), **IN_ORDER, **options)
        assert_same_update(*result.reveal(result.model), by_hand(model, TEXTS, loss), model)


def test_a_batch_with_no_label_changes_nothing_and_the_traffic_shows_no_label(share):
    model, found = Bigram(), []
    few = TEXTS | {"labels": TEXTS["labels"].masked_fill(torch.arange(8)[:, None] < 4, -100)}
    for data in (TEXTS, few):
        hidden = shared(share, data)
        with counting_reveals() as reveals, sy.traffic() as sent:
            result = sy.fit(model, hidden, task="causal_lm", reveal=False, **IN_ORDER)
        assert values_in(reveals) == 0
        found.append((sent.rounds, round(sent.bytes, -3)))
    assert found[0] == found[1]
    assert_same_update(sy.decrypt(result.model), by_hand(model, few, next_token_loss), model)


@pytest.mark.slow
def test_class_weights_and_the_auc_skip_rows_with_no_label(share):
    from sklearn.metrics import roc_auc_score

    model, weight = Bigram(pools=True), torch.tensor([1.0, 4.0, 2.0]).double()
    expected = by_hand(model, CLASSES, functools.partial(functional.cross_entropy, weight=weight))
    data = shared(share, CLASSES)
    result = sy.fit(model, data, test=data, class_weight=[1, 4, 2], auc=True, **IN_ORDER)
    assert_same_update(sy.decrypt(result.model), expected, model)
    kept = CLASSES["labels"] != -100
    chances = expected(**INPUTS).logits.softmax(1)[kept].detach()
    area = roc_auc_score(CLASSES["labels"][kept], chances, multi_class="ovr")
    assert result.history[0].auc == pytest.approx(area, abs=1e-4)


@pytest.mark.parametrize("is_dict", [True, False])
def test_the_auc_shows_the_holders_no_plain_label(share, monkeypatch, is_dict):
    seen, run = [], SharedBackend.run

    def tapped(backend, op, views, public, *rest):
        seen[-1] += [each.tolist() for each in public]
        return run(backend, op, views, public, *rest)

    monkeypatch.setattr(SharedBackend, "run", tapped)
    for labels in (torch.arange(8) % 3, torch.arange(8) // 3):
        seen.append([])
        data = INPUTS | {"labels": labels} if is_dict else (IDS / 9, labels)
        model = share(Bigram(pools=True) if is_dict else nn.Linear(5, 3))
        sy.fit(model, data, test=data, auc=True)
    assert seen[0] and seen[0] == seen[1]


def test_held_out_rows_and_shuffled_batches_are_those_of_the_plain_run(share):
    model, options = Bigram(), {"task": "causal_lm", "test": 0.25, "batch_size": 4, "lr": 0.5}
    expected = sy.fit(model, TEXTS, **options)
    result = sy.fit(share(copy.deepcopy(model)), TEXTS, **options)
    assert_same_update(sy.decrypt(result.model), expected.model, model)
    assert result.history[0][:4] == pytest.approx(expected.history[0][:4], abs=1e-4)


def test_a_frozen_layer_is_public_only_if_that_was_asked_for(trio):
    share = functools.partial(sy.share, crypto_provider=trio[2])
    data = {name: share(each, *trio[:2]) for name, each in CLASSES.items()}
    by_part, asked = Bigram(pools=True), share(Bigram(pools=True), *trio[:2], only="trainable")
    share(by_part.head, *trio[:2])
    assert is_shared(sy.fit(Bigram(pools=True), data).model) == {True}
    assert is_shared(sy.fit(by_part, data).model) == {True}
    assert is_shared(sy.fit(asked, data).model) == {False}
    asked.embed.requires_grad_()
    assert isinstance(sy.fit(asked, data).model.embed.weight, sy.SharedTensor)


def test_predict_takes_a_dict_and_leaves_out_its_labels(share):
    model = Bigram()
    for only in (None, "trainable"):
        logits = sy.predict(model, shared(share, TEXTS), only=only, batch_size=3)
        assert torch.allclose(plain(logits), model(**INPUTS).logits, atol=1e-4)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}


def test_a_run_resumes_on_the_same_base_only(share, tmp_path, monkeypatch):
    monkeypatch.setenv("HUSHTORCH_SAVES", str(tmp_path))
    model, other, data = Bigram(), Bigram(), shared(share, TEXTS)
    options = IN_ORDER | {"task": "causal_lm", "checkpoint": "tuning", "resume": True}
    sy.fit(model, data, **options)
    with pytest.raises(sy.DataError, match=r"embed\.weight public.*has other values"):
        sy.fit(other, data, epochs=2, **options)
    with pytest.raises(sy.UsageError, match="task was causal_lm"):
        sy.fit(model, data, epochs=2, **options | {"task": "classification"})
    records = []
    result = sy.fit(model, data, epochs=2, on_epoch=records.append, **options)
    assert [each.epoch for each in records] == [2] and is_shared(result.model) == {False}
    expected = by_hand(model, TEXTS, next_token_loss, epochs=2)
    assert_same_update(sy.decrypt(result.model), expected, model)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (INPUTS, {}, 'no "labels".*masked_fill'),
        (INPUTS | {"label": IDS[:, 0]}, {}, 'Rename "label"'),
        (TEXTS | {"input_ids": IDS.tolist()}, {}, "return_tensors"),
        (TEXTS | {"labels": IDS.numpy()}, {}, "torch.as_tensor"),
        ([rows_of(TEXTS, 0), rows_of(TEXTS, 1)], {"task": None}, "one dict.*A collator"),
        (TEXTS | {"input_ids": IDS[:3]}, {}, "same number of rows"),
        (TEXTS | {"offsets": IDS}, {}, "unexpected keyword argument 'offsets'"),
        (TEXTS | {"labels": IDS[:, 1:]}, {}, "scores for 5 tokens"),
        (TEXTS | {"labels": IDS + 5}, {}, "from 0 to 22, or else -100"),
        (TEXTS | {"labels": IDS * 0 - 100}, {}, "every label"),
        (TEXTS, {"task": None}, "cannot tell whether to shift"),
        (TEXTS, {"task": "regression"}, "for a dict, task is"),
        (TEXTS, {"loss": next_token_loss}, "leave task out"),
        (TEXTS, {"class_weight": "balanced"}, "one label for each row"),
        (TEXTS, {"auc": True, "test": 0.5}, "one label for each row"),
        (TEXTS, {"standardise": True}, "leave standardise out"),
        (TEXTS, {"test": (IDS, IDS)}, "test must be a dict"),
        (TEXTS, {"test": {"input_ids": IDS, "labels": IDS}}, "Give them the same"),
        (TEXTS, {"only": ["*.lora_*"]}, "matches no parameter"),
    ],
)
def test_bad_input_is_refused(share, data, options, message):
    with pytest.raises((sy.UsageError, sy.DataError), match=message):
        sy.fit(share(Bigram()), data, **{"task": "causal_lm"} | options)


@pytest.mark.slow
def test_ids_of_another_tokenizer_are_refused(share):
    with pytest.raises(sy.DataError, match="input_ids must run from 0 to 22"):
        sy.fit(lora("bert"), shared(share, CLASSES | {"input_ids": IDS + 5}), only="trainable")


@pytest.fixture
def noiseless(monkeypatch):
    def zeros(like, shape, sigma):
        return primitives.constant(like.backend, 0, EXACT, tuple(shape))

    monkeypatch.setattr(noise, "gaussian", zeros)


def clipped_gradients(model, data, clip, loss=None):
    """Each text's own, by a loop."""
    model, found = copy.deepcopy(model).double(), []
    parameters = [each for each in model.parameters() if each.requires_grad]
    for row in range(len(data["labels"])):
        text = rows_of(data, [row])
        if (text["labels"] == -100).all():
            continue
        own = (
            loss(model(**rows_of(INPUTS, [row])).logits, text["labels"])
            if loss
            else model(**text).loss
        )
        gradient = torch.cat([each.flatten() for each in torch.autograd.grad(own, parameters)])
        found.append(gradient * min(1, clip / gradient.norm()))
    return torch.stack(found)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "data"), [("bert", CLASSES), ("llama", TEXTS)])
def test_with_privacy_each_text_is_clipped(noiseless, share, kind, data):
    model, hidden = lora(kind), shared(share, data)
    clip = clipped_gradients(model, data, 1e9).norm(dim=1).median().item()
    privacy = sy.Privacy(3, clip=clip)
    rows = clipped_gradients(model, data, clip)
    assert rows.norm(dim=1).min() < 0.99 * clip < rows.norm(dim=1).max()
    result = sy.fit(model, hidden, test=hidden, only="trainable", privacy=privacy, lr=1.0)
    assert is_shared(result.model) == {False}
    for each in result.model.parameters():  # An alarm would go around the noise.
        assert not each.requires_grad or not each._read().buffer.handle.causes
    tuned = sy.decrypt(result.model)
    assert torch.allclose(trained(model) - trained(tuned), rows.sum(0) / 8, atol=1e-4)
    if kind == "bert":
        right = tuned(**INPUTS).logits.argmax(1) == data["labels"]
        assert result.history[0].accuracy == pytest.approx(int(right.sum()) / 7, abs=1e-4)
    else:
        losses = torch.stack([tuned(**rows_of(data, [row])).loss for row in range(8)])
        assert result.history[0].test_loss == pytest.approx(losses.mean().item(), abs=1e-3)


@pytest.mark.slow
def test_with_privacy_a_sample_in_chunks_sums_whole_texts(noiseless, share):
    model, privacy = Bigram(), sy.Privacy(3, clip=0.5)
    options = {"task": "causal_lm", "only": "trainable", "batch_size": 3, "lr": 0.0}
    steps = []

    class Recording(torch.optim.SGD):
        def step(self):
            own = self.param_groups[0]["params"]
            steps.append(torch.cat([plain(p.grad).flatten() for p in own if p.requires_grad]))

    sy.fit(model, shared(share, TEXTS), privacy=privacy, optimizer=Recording, epochs=2, **options)
    rows = clipped_gradients(model, TEXTS, 0.5, next_token_loss)
    sums = torch.stack(steps).double() * 8 / 3
    chosen = torch.linalg.lstsq(rows.T, sums.T).solution.T.round()
    # Six samples are all empty with a chance of 4e-9.
    assert {*chosen.flatten().tolist()} == {0, 1}
    assert torch.allclose(chosen @ rows, sums, atol=2e-4)


def test_with_privacy_texts_must_not_mix_through_their_masks(share):
    class Mixing(Bigram):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids, attention_mask / attention_mask.sum())

    with pytest.raises(sy.UsageError, match="rows must not mix"):
        sy.fit(Mixing(), shared(share, TEXTS), task="causal_lm", privacy=sy.Privacy(3))


def test_with_privacy_dropout_must_not_be_drawn_again_in_the_backward_pass(noiseless, share):
    class Recomputing(Bigram):
        rate = 0.0

        def forward(self, input_ids, attention_mask):
            def block(states):
                return self.head(functional.dropout(states, self.rate)).tanh()

            states = self.embed(input_ids) * attention_mask[..., None]
            return types.SimpleNamespace(logits=checkpoint(block, states, use_reentrant=False))

    model, options = Recomputing(), {"task": "causal_lm", "only": "trainable", "lr": 1.0}
    result = sy.fit(model, shared(share, TEXTS), privacy=sy.Privacy(3), **options)
    expected = clipped_gradients(model, TEXTS, 1, next_token_loss).mean(0)
    assert torch.allclose(trained(model) - trained(sy.decrypt(result.model)), expected, atol=1e-4)
    model.rate = 0.5
    with pytest.raises(sy.UsageError, match="gradient_checkpointing_disable"):
        sy.fit(model, shared(share, TEXTS), privacy=sy.Privacy(3), **options)


def test_with_privacy_texts_with_unknown_tokens_are_left_out_and_counted(noiseless, share):
    class Known(Bigram):
        def get_input_embeddings(self):
            return self.embed

    model, privacy = Known(pools=True), sy.Privacy(50)
    ids = IDS.clone()
    ids[7, 0] = VOCABULARY
    options = {"only": "trainable", "privacy": privacy, "lr": 1.0}
    result = sy.fit(model, shared(share, CLASSES | {"input_ids": ids}), reveal=False, **options)
    kept = CLASSES | {"labels": CLASSES["labels"].masked_fill(torch.arange(8) == 7, -100)}
    expected = clipped_gradients(model, kept, 1, functional.cross_entropy).sum(0) / 8
    assert torch.allclose(trained(model) - trained(sy.decrypt(result.model)), expected, atol=1e-4)
    with pytest.raises(sy.RangeError, match="model's own tokenizer"):
        sy.fit(model, shared(share, CLASSES | {"input_ids": IDS + VOCABULARY}), **options)
