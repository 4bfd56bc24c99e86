"""The settings of one call of `generate`: its arguments, and the model's generation config."""

import math
import operator
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hushtorch.errors import UsageError
from hushtorch.wording import listed

_NOT_APPLIED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1.0,
    "bad_words_ids": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "guidance_scale": 1.0,
    "penalty_alpha": 0.0,
    "stop_strings": None,
    "watermarking_config": None,
}
"""Keys of a generation config that would change the text, each with the value that does not."""
_NOT_APPLIED_IN_SAMPLING = {
    "top_p": 1.0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
}


@dataclass(frozen=True)
class Settings:
    new_tokens: int
    do_sample: bool
    temperature: float
    top_k: int | None
    end_tokens: list[int]
    pad_token: int | None
    """None only if there is no end token either."""
    config: Any
    """The model's `GenerationConfig`."""


def settings_of(
    model: Any,
    max_new_tokens: int,
    do_sample: bool,
    temperature: float,
    top_k: int | None,
    eos_token_id: int | Sequence[int] | None,
    pad_token_id: int | None,
) -> Settings:
    config = model.generation_config
    if do_sample and not 0 < temperature < math.inf:
        raise UsageError(
            f"temperature must be above 0, not {temperature!r}. For the likeliest token each time, "
            "pass do_sample=False."
        )
    if not do_sample and (temperature != 1 or top_k):
        warnings.warn("temperature and top_k have no effect unless do_sample=True", stacklevel=3)
    ends: Any = config.eos_token_id if eos_token_id is None else eos_token_id
    ends = ends.tolist() if hasattr(ends, "tolist") else [] if ends is None else ends
    ends = [_whole("eos_token_id", each, 0) for each in _as_list(ends)]
    pads = [each for each in (pad_token_id, config.pad_token_id, *ends) if each is not None]
    _warn_of_unapplied(config, do_sample)
    return Settings(
        _whole("max_new_tokens", max_new_tokens, 1),
        do_sample,
        temperature,
        None if top_k is None else _whole("top_k", top_k, 0) or None,  # Transformers' 0 is "all".
        ends,
        _whole("pad_token_id", pads[0], -math.inf) if pads else None,
        config,
    )


def _as_list(tokens: Any) -> list[Any]:
    return [*tokens] if isinstance(tokens, list | tuple) else [tokens]


def _whole(name: str, number: Any, least: float) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise UsageError(f"{name} must be a whole number, not {number!r}")
    if number < least:
        raise UsageError(f"{name} must be at least {least}, not {number}")
    return operator.index(number)


def _warn_of_unapplied(config: Any, do_sample: bool) -> None:
    neutral = _NOT_APPLIED | (_NOT_APPLIED_IN_SAMPLING if do_sample else {})
    given = {name: getattr(config, name, None) for name in neutral}
    if found := [name for name, value in given.items() if value not in (None, neutral[name])]:
        warnings.warn(
            f"sy.generate does not apply {listed(found)} from the model's generation_config, so "
            "the text can differ from Transformers'. To silence this, set each to None there.",
            stacklevel=4,
        )
