"""Loads a Hugging Face model with its tokenizer, and encodes the prompts."""

import argparse
import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from hushtorch.cli.generate.flags import PADDED_LENGTH
from hushtorch.cli.printing import note
from hushtorch.errors import DataError, UsageError

_HUB_PREFIX = "hf:"


def source_of(model: str) -> str:
    if model.startswith(_HUB_PREFIX):
        return model.removeprefix(_HUB_PREFIX)
    if not (Path(model) / "config.json").is_file():
        raise UsageError(
            f"--model {model!r} is not a folder with a config.json. For a model on Hugging Face, "
            "write hf:OWNER/NAME."
        )
    return str(Path(model).resolve())


def load_tokenizer(source: str) -> Any:
    with _loading(f"the tokenizer of {source!r}"):
        return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)


def load_model(source: str, has_weights: bool) -> Any:
    """Without its weights, it is only the layers, for those that a worker hosts."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with _loading(f"the model {source!r}"):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        kind: Any = transformers.AutoModelForCausalLM
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else kind
        options = {"dtype": torch.float32, "trust_remote_code": False}
        if not has_weights:
            model = kind.from_config(config, **options)
            with contextlib.suppress(OSError):  # Many models have no such file.
                model.generation_config = transformers.GenerationConfig.from_pretrained(source)
            return model
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise DataError(
            f"{source!r} has no weights for {missing[0]}, so it would write at random. Choose a "
            "model that was trained to generate text."
        )
    return model


def with_adapter(model: Any, folder: Path) -> Any:
    """Only the adapter's parameters need a gradient, which is how they are told apart."""
    import peft

    if not (folder / "adapter_config.json").is_file():
        raise UsageError(f"--adapter {str(folder)!r} is not a folder with an adapter_config.json")
    with _loading(f"the adapter {str(folder)!r}"):
        return peft.PeftModel.from_pretrained(model, str(folder), is_trainable=True)


def encode(tokenizer: Any, options: argparse.Namespace) -> tuple[Tensor, Tensor]:
    """The ids and the mask. Any token can pad, as the mask hides it."""
    texts = options.prompt
    if options.chat and not tokenizer.chat_template:
        raise UsageError("this model has no chat template: leave --chat out")
    if options.chat:
        chats = [[{"role": "user", "content": each}] for each in texts]
        texts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    elif tokenizer.chat_template:
        note("This model has a chat template. To have it answer the prompt, add --chat.")
    rows = tokenizer(texts, add_special_tokens=not options.chat).input_ids
    if not all(rows):
        raise UsageError("a --prompt is empty, and the model needs at least one token")
    longest = max(map(len, rows))
    width = options.prompt_tokens or (PADDED_LENGTH if options.cluster else longest)
    if longest > width:
        raise UsageError(
            f"a prompt has {longest} tokens, and prompts are padded to {width}. Shorten it, or "
            f"pass --prompt-tokens {longest} or more."
        )
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])
    return ids, torch.arange(width) < torch.tensor([*map(len, rows)])[:, None]


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub, JSON, safetensors and torch each have their own.
        reason = str(error).strip().partition("\n")[0]
        raise DataError(f"cannot load {what}: {reason}") from error
