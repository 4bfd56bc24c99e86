"""Tiny Hugging Face models with random weights, and prompts for them."""

import torch

VOCABULARY, PAD, END = 61, 0, 1
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4}
T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4}
T5 |= {"decoder_start_token_id": PAD}
BART = {"d_model": 16, "decoder_start_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 24)]
}
ARCHITECTURES = {
    "gpt2": SIZES,
    "gpt_neo": SIZES | {"attention_types": [[["local"], 1]], "window_size": 4},
    "gpt_neox": SIZES | {"intermediate_size": 24, "num_attention_heads": 2},
    "gptj": SIZES | {"rotary_dim": 2},
    "gpt_bigcode": SIZES,
    "opt": SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16},
    "bloom": SIZES,
    "falcon": SIZES,
    "llama": LLAMA,
    "mistral": LLAMA | {"sliding_window": 4},
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "gemma": LLAMA,
    "gemma2": LLAMA | {"sliding_window": 4},
    "gemma3_text": LLAMA | {"sliding_window": 4},
    "phi": LLAMA,
    "phi3": LLAMA,
    "olmo2": LLAMA,
    "granite": LLAMA,
    "smollm3": LLAMA,
    "t5": T5,
    "mt5": T5,
    "bart": BART,
    "marian": BART,
    "pegasus": BART,
    "m2m_100": BART,
}


def tiny(kind="gpt2", **options):
    """In float64. The weights are large, so that the text depends on the whole prompt."""
    import transformers

    settings = ARCHITECTURES.get(kind, {}) | TOKENS | options
    config = transformers.AutoConfig.for_model(kind, **settings)
    auto = transformers.AutoModelForCausalLM
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else auto
    model = auto.from_config(config).double().eval()
    with torch.no_grad():
        for each in model.parameters():
            if each.requires_grad:
                each.add_(torch.randn_like(each), alpha=0.4)
    return model


def prompts(*lengths, side="left"):
    ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)))
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    return ids * mask, mask.long()


def stock(model, ids, count, **options):
    """Transformers' own greedy text, padded as if it had not stopped."""
    text = model.generate(ids, max_new_tokens=count, do_sample=False, **options)
    width = count + (1 if model.config.is_encoder_decoder else ids.shape[1])
    pad = options.get("pad_token_id", PAD)
    return torch.nn.functional.pad(text, (0, width - text.shape[1]), value=pad)
