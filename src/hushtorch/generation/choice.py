"""Chooses each next token from secret logits, and pads the text after its end."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from hushtorch.generation.settings import Settings

Processor: TypeAlias = Callable[[Any, Any], Tensor]
"""From the ids so far and the next token's logits, other logits."""


def processors_of(settings: Settings, start: int) -> list[Processor]:
    """Those of Transformers that the model's generation config asks for, in its order.

    `start` is the length of the ids before the first new token.
    """
    import transformers as stock

    config, ends = settings.config, settings.end_tokens
    found: list[Processor] = []
    if config.repetition_penalty not in (None, 1):
        found.append(stock.RepetitionPenaltyLogitsProcessor(float(config.repetition_penalty)))
    shortest = config.min_length if config.min_new_tokens is None else start + config.min_new_tokens
    if shortest and ends:
        found.append(stock.MinLengthLogitsProcessor(shortest, ends))
    if (first := config.forced_bos_token_id) is not None:
        found.append(stock.ForcedBOSTokenLogitsProcessor(first))
    if (last := config.forced_eos_token_id) is not None:
        found.append(stock.ForcedEOSTokenLogitsProcessor(start + settings.new_tokens, last))
    if config.suppress_tokens:
        found.append(stock.SuppressTokensLogitsProcessor(config.suppress_tokens))
    if config.begin_suppress_tokens:
        begin = start + (start == 1 and first is not None)
        found.append(
            stock.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, begin)
        )
    return found


def next_token(logits: Tensor, settings: Settings) -> Tensor:
    """From [prompts, vocabulary] to [prompts, 1]."""
    if not settings.do_sample or settings.top_k == 1:
        return logits.argmax(-1, keepdim=True)
    if settings.top_k is None or settings.top_k >= logits.shape[-1]:
        return _draw(logits, settings.temperature)
    best, tokens = logits.topk(settings.top_k)
    return tokens.gather(1, _draw(best, settings.temperature))


def padded_after_the_end(tokens: Tensor, settings: Settings) -> Tensor:
    """The model goes on past an end token, as stopping would tell the text's length."""
    if not settings.end_tokens:
        return tokens
    assert settings.pad_token is not None
    ends = (tokens[..., None] == torch.tensor(settings.end_tokens)).sum(-1)
    return tokens.masked_fill(ends.cumsum(1) > ends, settings.pad_token)


def _draw(logits: Tensor, temperature: float) -> Tensor:
    return torch.multinomial((logits / temperature).softmax(-1), 1)
