"""`generate`: a loop whose commands depend on the shapes and the settings, and on no token."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from hushtorch.generation import choice
from hushtorch.generation.decoder import DecoderOnly, EncoderDecoder, require_generative
from hushtorch.generation.layers import for_generation
from hushtorch.generation.prompts import secret_prompts
from hushtorch.generation.settings import settings_of
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.values import segments
from hushtorch.tensors.values.scheduling import shared_rounds
from hushtorch.torch_internals import never_compile


@never_compile
def generate(
    model: nn.Module,
    ids: Tensor,
    max_new_tokens: int = 20,
    attention_mask: Tensor | None = None,
    do_sample: bool = False,
    temperature: float = 1.0,
    top_k: int | None = None,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    on_token: Callable[[int], object] | None = None,
) -> Tensor:
    """Continues secret prompts with a Hugging Face model, and reveals nothing.

    It always takes `max_new_tokens` steps, so no party learns where a text ends.

    Args:
        model: A decoder or an encoder-decoder. Its weights may be shared, or plain and so public.
        ids: Shared token ids, of the shape [prompts, tokens]. Beside a shared model, plain ones
            are shared for you.
        max_new_tokens: How many tokens to add to each prompt.
        attention_mask: 0 for padding, on either side. It is shared for you if it is plain.
        do_sample: Draws each token from secret randomness, in place of taking the likeliest.
        temperature: Divides the logits before a draw.
        top_k: Draws only among so many of the likeliest tokens.
        eos_token_id: The end token, or several. By default those in the model's generation config.
        pad_token_id: Follows an end token. By default the model's, or else the first end token.
        on_token: Is given the number of new tokens so far, whenever the workers have finished one.

    Returns:
        Shared ids: each prompt as it was given, or an encoder-decoder's start token, and then the
        new tokens.

    Raises:
        UsageError: An argument is wrong, or the text is longer than the model allows.
        UnsupportedError: The model has no key-value cache, or uses an op that has no rule.

    Examples:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2))
        >>> ids = sy.share(torch.tensor([[464, 5827]]), alice, bob, crypto_provider=dealer)
        >>> sy.generate(model, ids, max_new_tokens=2).get().shape
        torch.Size([1, 4])
    """
    require_generative(model)
    settings = settings_of(
        model, max_new_tokens, do_sample, temperature, top_k, eos_token_id, pad_token_id
    )
    kind = EncoderDecoder if model.config.is_encoder_decoder else DecoderOnly  # type: ignore[union-attr]
    with torch.no_grad(), for_generation(model), segments.noting():
        with shared_rounds():
            decoder = kind(model, secret_prompts(model, ids, attention_mask, settings), settings)
        processors = choice.processors_of(settings, decoder.start.shape[1])
        tokens: list[Tensor] = []
        for _ in range(settings.new_tokens):
            with shared_rounds():
                logits = decoder.logits(tokens[-1] if tokens else None)
                for process in processors:
                    logits = process(torch.cat([decoder.start, *tokens], 1), logits)
                tokens.append(choice.next_token(logits, settings))
            if on_token:
                assert isinstance(tokens[-1], EncodedTensor)
                tokens[-1]._wait_until_stored()
                on_token(len(tokens))
        new = choice.padded_after_the_end(torch.cat(tokens, 1), settings)
        return torch.cat([decoder.start, new], 1)
