"""Calls a Hugging Face model for one token after another, with its key-value cache."""

import inspect
from typing import Any

import torch
from torch import Tensor

from hushtorch.errors import UnsupportedError, UsageError
from hushtorch.generation.prompts import Prompts, padded_on_the_left
from hushtorch.generation.settings import Settings

_EXPERTS = "num_experts", "num_local_experts", "n_routed_experts"


def require_generative(model: Any) -> None:
    if not getattr(model, "can_generate", lambda: False)():
        raise UsageError(
            f"a {type(model).__name__} cannot generate text. Load the model with Transformers' "
            "AutoModelForCausalLM or AutoModelForSeq2SeqLM."
        )
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        raise UnsupportedError("sy.generate does not run peft's learned prompts: use LoRA")
    config = model.config.get_text_config()
    if any(getattr(config, name, 0) for name in _EXPERTS):
        raise UnsupportedError(
            "a mixture of experts would have to reveal which experts each token goes to. Use a "
            "dense model."
        )
    if {"linear_attention", "mamba", "conv"} & {*(getattr(config, "layer_types", None) or ())}:
        raise UnsupportedError(
            "sy.generate needs a key-value cache in each layer, and this model has recurrent ones"
        )
    if model.main_input_name != "input_ids":
        raise UnsupportedError(
            f"sy.generate takes token ids, and this model takes {model.main_input_name}"
        )


class Decoder:
    """What the two kinds of model have in common."""

    start: Tensor
    """The ids that the result begins with."""

    def __init__(self, model: Any) -> None:
        self._model, self._cache = model, None
        stock = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._takes = {*inspect.signature(stock.forward).parameters}
        self._cache_name = "cache" if "cache" in self._takes else "past_key_values"
        if self._cache_name not in self._takes:
            raise UnsupportedError(
                f"sy.generate needs a model with a key-value cache, and a {type(stock).__name__} "
                "has none. Call the model in a loop of your own, with argmax."
            )

    def logits(self, token: Tensor | None) -> Tensor:
        """[prompts, vocabulary], for what follows this token, or at first the prompt."""
        only_last = {"logits_to_keep": 1} if "logits_to_keep" in self._takes else {}
        inputs = self._inputs(token) | only_last | {self._cache_name: self._cache}
        outputs = self._model(**inputs, use_cache=True, return_dict=True)
        self._cache = outputs[self._cache_name]
        logits: Tensor = outputs.logits[:, -1]
        return logits

    def _inputs(self, token: Tensor | None) -> dict[str, Any]:
        raise NotImplementedError

    def _require_room(self, length: int, what: str, fix: str) -> None:
        config = self._model.config.get_text_config()
        most = getattr(config, "max_position_embeddings", None)
        rotary = getattr(config, "rope_parameters", None) or {}
        if rotary.get("rope_type") == "longrope" or rotary.get("llama_4_scaling_beta"):
            # From there on, these change with a text's true length, which is secret.
            most = rotary["original_max_position_embeddings"]
        if most and length > most:
            raise UsageError(f"{what} {length:,} positions, and the model allows {most:,}. {fix}")


class DecoderOnly(Decoder):
    def __init__(self, model: Any, prompts: Prompts, settings: Settings) -> None:
        super().__init__(model)
        self._require_room(
            prompts.ids.shape[1] + settings.new_tokens - 1,
            "the prompt, with its padding, and the new tokens need",
            "Shorten the prompt, or lower max_new_tokens.",
        )
        self.start = prompts.ids
        self._ids, self._mask = padded_on_the_left(prompts)
        # Rotary attention sees only differences of positions, which padding does not change.
        is_rotary = bool(getattr(model.config.get_text_config(), "rope_parameters", None))
        self._positions = None
        if self._mask is not None and "position_ids" in self._takes and not is_rotary:
            self._positions = self._mask.cumsum(1) - self._mask.long()

    def _inputs(self, token: Tensor | None) -> dict[str, Any]:
        if token is not None and self._mask is not None:
            self._mask = torch.cat([self._mask, self._mask[:, -1:]], 1)
        if token is not None and self._positions is not None:
            self._positions = self._positions[:, -1:] + 1
        inputs = {"input_ids": self._ids if token is None else token, "attention_mask": self._mask}
        return inputs if self._positions is None else inputs | {"position_ids": self._positions}


class EncoderDecoder(Decoder):
    def __init__(self, model: Any, prompts: Prompts, settings: Settings) -> None:
        super().__init__(model)
        ids, self._mask = prompts
        self._require_room(ids.shape[1], "the prompt, with its padding, needs", "Shorten it.")
        self._require_room(settings.new_tokens, "the new tokens need", "Lower max_new_tokens.")
        firsts = settings.config.decoder_start_token_id, settings.config.bos_token_id
        if (first := next((each for each in firsts if each is not None), None)) is None:
            raise UsageError(
                "the decoder has no first token: set decoder_start_token_id in generation_config"
            )
        self.start = ids._copy_here(torch.full((len(ids), 1), first))  # type: ignore[attr-defined]
        self._encoded = model.get_encoder()(
            input_ids=ids, attention_mask=self._mask, return_dict=True
        )

    def _inputs(self, token: Tensor | None) -> dict[str, Any]:
        return {
            "encoder_outputs": self._encoded,
            "attention_mask": self._mask,
            "decoder_input_ids": self.start if token is None else token,
        }
