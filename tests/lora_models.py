"""Tiny Hugging Face models with LoRA and no dropout, and padded texts for them."""

import copy

import torch

VOCABULARY, LENGTHS = 23, torch.tensor([5, 2, 4, 5, 3, 5, 3, 4])
MASK = (torch.arange(5) < LENGTHS[:, None]).long()
IDS = torch.randint(1, VOCABULARY, (8, 5), generator=torch.Generator().manual_seed(0)) * MASK
INPUTS = {"input_ids": IDS, "attention_mask": MASK}
TEXTS = INPUTS | {"labels": IDS.masked_fill(MASK == 0, -100)}
CLASSES = INPUTS | {"labels": torch.tensor([0, 2, 1, -100, 0, 1, 2, 1])}


def base(kind, seed=0, **options):
    import transformers as hf

    torch.manual_seed(seed)
    options |= {"vocab_size": VOCABULARY, "pad_token_id": 0}
    if kind == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = hf.T5Config(decoder_start_token_id=0, dropout_rate=0.0, **sizes, **options)
        return hf.T5ForConditionalGeneration(config)
    options["initializer_range"] = 0.3
    if kind == "gpt2":
        options |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        options |= {"bos_token_id": 0, "eos_token_id": 0}
        return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=1, n_head=2, **options))
    if kind == "llama":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        return hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **sizes, **options))
    options |= dict.fromkeys(["dropout", "attention_dropout", "seq_classif_dropout"], 0.0)
    config = hf.DistilBertConfig(
        dim=8, n_layers=1, n_heads=2, hidden_dim=8, num_labels=3, **options
    )
    if kind == "masked":
        return hf.DistilBertForMaskedLM(config)
    return hf.DistilBertForSequenceClassification(config)


def lora(kind, dtype=torch.float32, seed=0, **options):
    import peft

    own = {
        "gpt2": {"task_type": "CAUSAL_LM", "fan_in_fan_out": True},
        "llama": {"task_type": "CAUSAL_LM"},
        "t5": {"task_type": "SEQ_2_SEQ_LM"},
        "bert": {"task_type": "SEQ_CLS", "target_modules": ["q_lin", "v_lin"]},
        "masked": {"target_modules": ["q_lin", "v_lin"]},
    }
    config = peft.LoraConfig(r=2, lora_alpha=2, init_lora_weights=False, **own[kind], **options)
    return peft.get_peft_model(base(kind, seed).to(dtype), config)


def rows_of(data, rows):
    return {name: each[rows] for name, each in data.items()}


def trained(model):
    return torch.cat([p.detach().double().flatten() for p in model.parameters() if p.requires_grad])


def plain_loop(model, data, size, lr, epochs=1, optimizer=torch.optim.SGD, loss=None):
    """In float64, by default on the model's own loss. Gives the model, and each step's loss."""
    model, losses = copy.deepcopy(model).double(), []
    stepper = optimizer(model.parameters(), lr=lr)
    for rows in torch.arange(len(data["labels"])).split(size) * epochs:
        batch = rows_of(data, rows)
        outputs = model(**batch)
        mean = loss(outputs.logits, batch["labels"]) if loss else outputs.loss
        stepper.zero_grad()
        mean.backward()
        stepper.step()
        losses.append(mean.item())
    return model, losses


def assert_same_update(got, expected, before, tolerance=2e-3):
    change = trained(expected) - trained(before)
    assert change.norm() > 0.01
    assert (trained(got) - trained(expected)).norm() < tolerance * change.norm()
