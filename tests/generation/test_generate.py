"""`sy.generate` against Transformers' own generate, in float64."""

import copy
import re
from pathlib import Path

import pytest
import torch
from scipy import stats
from support import counting_reveals, sharer
from tiny_models import ARCHITECTURES, END, LLAMA, PAD, SIZES, VOCABULARY, prompts, stock, tiny

import hushtorch as sy

pytestmark = pytest.mark.slow  # Importing Transformers takes seconds.
PAGE = (Path(__file__).parents[2] / "docs" / "language-models.md").read_text()
WHISPER = {"d_model": 12, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 2}
REFUSED = {"mixtral": LLAMA, "mamba": SIZES, "whisper": WHISPER}


def each_alone(model, ids, mask, count, **options):
    """The new tokens of each prompt, run with no padding."""
    rows = [row[real][None] for row, real in zip(ids, mask.bool(), strict=True)]
    ones = torch.ones_like
    return torch.cat(
        [stock(model, r, count, attention_mask=ones(r), **options)[:, -count:] for r in rows]
    )


def test_the_docs_list_the_architectures_that_are_tested():
    rows = re.findall(r"^\| (Decoders|Encoder|Refused).*?\| (`.*) \|$", PAGE, re.MULTILINE)
    listed = {name: kind for kind, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert {name for name in listed if listed[name] != "Refused"} == {*ARCHITECTURES}
    assert listed.keys() - ARCHITECTURES.keys() == {*REFUSED}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_greedy_text_with_shared_weights(share, kind):
    model, (ids, mask) = tiny(kind), prompts(5, 3, side="right")
    expected = each_alone(model, ids, mask, 3)
    text = sy.generate(share(model), share(ids), 3, share(mask)).get()
    assert torch.equal(text[:, -3:], expected)
    assert text.shape == (2, 4 if model.config.is_encoder_decoder else 8)


@pytest.mark.parametrize("kind", REFUSED)
def test_other_architectures_are_refused_with_the_reason(share, kind):
    import transformers

    with pytest.raises(sy.UnsupportedError, match=r"experts|key-value cache|input_features"):
        if kind == "whisper":
            model = transformers.WhisperForConditionalGeneration(
                transformers.WhisperConfig(**WHISPER)
            )
        else:
            model = tiny(kind, **REFUSED[kind]).float()
        sy.generate(model, share(prompts(3)[0]), 2)


@pytest.mark.parametrize(
    ("kind", "attention"), [("gpt2", "sdpa"), ("llama", "sdpa"), ("llama", "eager"), ("t5", "sdpa")]
)
def test_a_long_text_with_public_weights_on_processes(cluster, kind, attention):
    """It is long enough for the cache to have several segments."""
    model = tiny(kind, eos_token_id=None, pad_token_id=None, attn_implementation=attention)
    ann, ben, _, dee = cluster
    ids = prompts(7, 7)[0]
    text = sy.generate(model, sy.share(ids, ann, ben, crypto_provider=dee), 15)
    assert torch.equal(text.get(), stock(model, ids, 15))


def test_every_back_end_and_padding_anywhere(hide):
    model, (ids, mask) = tiny(), prompts(5, 3, 1, 5)
    mask[3, 2] = 0
    text = sy.generate(model, hide(ids), 2, mask)
    text = text.get() if isinstance(text, sy.SharedTensor) else text.float_precision()
    assert torch.equal(text, torch.cat([ids, each_alone(model, ids, mask, 2)], 1))


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_a_missing_mask_is_inferred_as_transformers_does(share, kind):
    model, (ids, _) = tiny(kind), prompts(4, 2)
    assert torch.equal(sy.generate(model, share(ids), 2).get(), stock(model, ids, 2))


def test_a_text_is_padded_after_any_of_its_end_tokens(share):
    model, (ids, mask) = tiny(), prompts(3, 3, 3)
    free = stock(model, ids, 4, attention_mask=mask)
    options = {"eos_token_id": [free[0, 3].item(), free[1, 5].item()], "pad_token_id": 60}
    expected = stock(model, ids, 4, attention_mask=mask, **options)
    assert expected[0, 4:].tolist() == [60] * 3
    assert torch.equal(sy.generate(model, share(ids), 4, mask, **options).get(), expected)


def test_nothing_is_revealed_and_the_traffic_tells_no_length(share):
    model, costs = tiny(), []
    for lengths in (4, 1), (2, 4):
        ids, mask = prompts(*lengths)
        with counting_reveals() as reveals, sy.traffic() as sent:
            sy.generate(model, share(ids), 2, mask, do_sample=True, top_k=5)
        assert reveals == []
        costs.append(sent)
    assert costs[0].rounds == costs[1].rounds
    assert costs[0].bytes == pytest.approx(costs[1].bytes, rel=0.01)  # Headers have step numbers.


def test_a_later_token_does_not_open_the_prompts_cache_again(share):
    model = tiny(hidden_size=128, num_attention_heads=1, num_hidden_layers=1, pad_token_id=None)

    def third_token(length):
        marks = []
        with sy.traffic() as sent:
            mark = lambda count: (sy.synchronize(), marks.append(sent.bytes))  # noqa: E731
            sy.generate(model, share(prompts(length)[0]), 3, on_token=mark)
        return marks[2] - marks[1]

    keys_and_values = 2 * (48 - 8) * 128 * 16
    assert third_token(48) - third_token(8) < keys_and_values / 8


@pytest.mark.parametrize(("temperature", "top_k"), [(1.0, None), (2.5, 7), (1.7, 1000)])
def test_sampled_tokens_follow_the_models_distribution(share, temperature, top_k):
    model, ids, draws = tiny(num_hidden_layers=1, hidden_size=8), prompts(1)[0], 3000
    logits = model(ids).logits[0, -1].detach() / temperature
    least = logits.topk(min(top_k or VOCABULARY, VOCABULARY)).values[-1]
    expected = logits.masked_fill(logits < least, -torch.inf).softmax(0) * draws
    options = {"do_sample": True, "temperature": temperature, "top_k": top_k}
    text = sy.generate(model, share(ids.repeat(draws, 1)), 1, **options).get()
    counts, is_common = text[:, 1].bincount(minlength=VOCABULARY), expected > 30
    assert not counts[expected == 0].any()
    assert is_common.sum() > 4
    # The rare tokens count with the commonest, so that the statistic's tail is as chi-square's.
    counts[expected.argmax()] += counts[~is_common].sum()
    expected[expected.argmax()] += expected[~is_common].sum()
    assert stats.chisquare(counts[is_common], expected[is_common]).pvalue > 1e-8


def test_no_seed_decides_a_draw(share):
    model, ids, texts = tiny(), prompts(1)[0].repeat(40, 1), []
    for _ in range(2):
        torch.manual_seed(0)
        texts.append(sy.generate(model, share(ids), 1, do_sample=True, temperature=50).get())
    assert not torch.equal(*texts)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"repetition_penalty": 3.0}),
        ("gpt2", {"suppress_tokens": [*range(3, 50)], "begin_suppress_tokens": [*range(50, 60)]}),
        ("gpt2", {"min_new_tokens": 2, "eos_token_id": [*range(1, 60)]}),
        ("bart", {"forced_bos_token_id": 7, "forced_eos_token_id": END, "min_length": 3}),
    ],
)
def test_the_generation_config_is_applied(share, kind, settings):
    model, (ids, mask) = tiny(kind), prompts(4, 4)
    without = stock(model, ids, 4, attention_mask=mask)
    model.generation_config.update(**settings)
    expected = stock(model, ids, 4, attention_mask=mask)
    assert not torch.equal(expected, without)
    assert torch.equal(sy.generate(model, share(ids), 4, mask).get(), expected)


def test_settings_that_are_not_applied_are_warned_of(share):
    model, ids = tiny(), share(prompts(2)[0])
    with pytest.warns(UserWarning, match="no effect unless do_sample"):
        sy.generate(model, ids, 1, temperature=0.5)
    model.generation_config.num_beams, model.generation_config.top_p = 4, 0.9
    with pytest.warns(UserWarning, match="does not apply 'num_beams', 'top_p'") as caught:
        sy.generate(model, ids, 1, do_sample=True)
    assert caught[0].filename == __file__


def test_the_model_runs_in_eval_mode_and_is_left_as_it_was(share):
    model, ids = tiny(resid_pdrop=0.5), prompts(4)[0]
    expected = stock(model, ids, 2)
    model.train().transformer.h[0].attn.eval()
    before = [(name, id(each), each.training) for name, each in model.named_modules()]
    assert torch.equal(sy.generate(model, share(ids), 2).get(), expected)
    assert [(name, id(each), each.training) for name, each in model.named_modules()] == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_secret_adapters_on_a_public_base(trio, dtype):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=64)
    model, ids = peft.get_peft_model(tiny("llama").to(dtype), config), prompts(4, 4)[0]
    expected = stock(copy.deepcopy(model).double().merge_and_unload(), ids, 3)
    sy.share(model, *trio[:2], crypto_provider=trio[2], only="trainable")
    assert torch.equal(sy.generate(model, ids, 3).get(), expected)


def test_the_stock_generate_points_to_ours(share):
    model, (ids, mask) = tiny(), prompts(3)
    for options in {}, {"attention_mask": mask}, {"attention_mask": share(mask), "do_sample": True}:
        with pytest.raises(sy.PrivacyError, match=r"Call sy\.generate"):
            model.generate(share(ids), max_new_tokens=2, **options)
    with pytest.raises(sy.HushError, match=r"Call sy\.generate"):
        share(model).generate(ids, max_new_tokens=2)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_stock_forward_pass_takes_a_secret_padding_mask(share, kind):
    model, (ids, mask) = tiny(kind), prompts(5, 2)
    logits = sy.decrypt(model(share(ids), attention_mask=share(mask)).logits)
    torch.testing.assert_close(logits, model(ids, attention_mask=mask).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": torch.ones(1, 2, dtype=torch.long)}, "neither the prompt nor the model"),
        ({"ids": "a prompt"}, "tensor of token ids, not a str"),
        ({"ids": torch.ones(1, 2)}, "whole numbers"),
        ({"ids": torch.ones(2, dtype=torch.long)}, r"ids\[None\]"),
        ({"ids": torch.ones(1, 0, dtype=torch.long)}, "at least one of each"),
        ({"attention_mask": torch.ones(1, 3)}, "shape of ids"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"max_new_tokens": 2.5}, "whole number"),
        ({"max_new_tokens": 1024}, "1,025 positions, and the model allows 1,024"),
        ({"do_sample": True, "temperature": 0}, "do_sample=False"),
        ({"do_sample": True, "top_k": -1}, "at least 0"),
        ({"eos_token_id": "</s>"}, "whole number"),
        ({"model": torch.nn.Linear(1, 1)}, "AutoModelForCausalLM"),
    ],
)
def test_bad_arguments_are_refused(share, change, message):
    with pytest.raises(sy.UsageError, match=message):
        sy.generate(**{"model": tiny(), "ids": share(prompts(2)[0])} | change)


def test_a_model_whose_positions_change_with_the_length_stops_before_they_do(share):
    rotary = {"rope_type": "longrope", "short_factor": [1.0, 1.0], "long_factor": [9.0, 9.0]}
    model = tiny("phi3", rope_parameters=rotary, original_max_position_embeddings=8)
    ids, mask = prompts(6, 2)
    text = sy.generate(model, share(ids), 3, mask).get()
    assert torch.equal(text[:, -3:], each_alone(model, ids, mask, 3))
    with pytest.raises(sy.UsageError, match="9 positions, and the model allows 8"):
        sy.generate(model, share(ids), 4, mask)


def test_bad_secrets_are_reported_by_real_workers(cluster):
    model, (ann, ben, _, dee) = tiny(), cluster
    share = lambda x: sy.share(torch.tensor(x), ann, ben, crypto_provider=dee)  # noqa: E731
    with pytest.raises(sy.RangeError, match="a prompt has no tokens"):
        sy.generate(model, share([[5, 6], [PAD, PAD]]), 1).get()
    with pytest.raises(sy.RangeWarning, match="out of bounds"):
        sy.generate(model, share([[5, VOCABULARY]]), 1).get()


def test_pointers_are_told_what_to_do(trio):
    with pytest.raises(sy.PlacementError, match="Share it and fetch"):
        sy.generate(tiny(), sy.send(prompts(2)[0], trio[0]), 1)


def test_three_holders_and_fss_sample_too():
    for share in sharer(3), sharer(2, "fss"):
        model, ids = tiny(num_hidden_layers=1), prompts(2)[0]
        text = sy.generate(model, share(ids), 1, do_sample=True, top_k=2).get()
        assert text[0, 2] in model(ids).logits[0, -1].topk(2).indices
