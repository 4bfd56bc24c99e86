"""`hushtorch generate`: the prompts go in as shares, and only this command sees the text."""

import argparse
import contextlib
import re
import time
from typing import Any

from torch import Tensor

from hushtorch.cli.options import given, require_at_least, require_positive
from hushtorch.cli.printing import note, warnings_as_lines
from hushtorch.cli.progress import progress
from hushtorch.deployment.connection import connect
from hushtorch.errors import UsageError
from hushtorch.extras import require_extra
from hushtorch.generation.loop import generate
from hushtorch.runtime.coordinator.purpose import stating
from hushtorch.runtime.coordinator.traffic import traffic
from hushtorch.tensors.conversions import share
from hushtorch.tensors.remote.movement import get
from hushtorch.tensors.remote.search import borrow
from hushtorch.training.placement import Placement
from hushtorch.workers import local_cluster

_HOSTED = re.compile("hosted:([^/]+)/(.+)")
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A terminal would obey these."""


def run(options: argparse.Namespace) -> None:
    _check(options)
    require_extra("language", "transformers", "tqdm", *["peft"] * bool(options.adapter))
    from hushtorch.cli.generate import loading

    source = loading.source_of(options.model)
    with warnings_as_lines(), contextlib.ExitStack() as stack:
        tokenizer = loading.load_tokenizer(source)
        ids, mask = loading.encode(tokenizer, options)
        model = loading.load_model(source, has_weights=not options.load)
        if options.adapter:
            model = loading.with_adapter(model, options.adapter)
        placement = _place(model, options, stack)
        is_padded = options.cluster or not mask.all()  # On a cluster, every prompt has one plan.
        new = _generate(model, placement.put(ids), mask if is_padded else None, options)
    for prompt, row in zip(ids, mask, strict=True):
        is_continued = not (options.chat or model.config.is_encoder_decoder)
        tokens = [*prompt[row].tolist()] * is_continued + _until_the_end(new.pop(0), model)
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        print(_CONTROL.sub(lambda found: repr(found[0])[1:-1], text))


def _check(options: argparse.Namespace) -> None:
    require_at_least(1, **given(options, "max_new_tokens", "prompt_tokens", "top_k"))
    require_at_least(0, **given(options, "latency_ms"))
    require_positive(**given(options, "temperature", "bandwidth_mbps"))
    if options.load and not (options.cluster and _HOSTED.fullmatch(options.load)):
        raise UsageError("hosted weights need --cluster, and are named hosted:WORKER/TAG")
    if options.load and options.adapter:
        raise UsageError("--adapter cannot go on hosted weights. Their owner can merge it in.")
    if options.cluster and given(options, "latency_ms", "bandwidth_mbps"):
        raise UsageError("only a local cluster simulates a link: drop that flag, or --cluster")


def _place(model: Any, options: argparse.Namespace, stack: contextlib.ExitStack) -> Placement:
    """Starts or reaches the workers, and shares whichever weights are secret."""
    if options.cluster:
        cluster = stack.enter_context(connect(options.cluster))
        placement = Placement.on(cluster, options.cluster)
        stack.enter_context(stating("hushtorch generate"))
    else:
        link = given(options, "latency_ms", "bandwidth_mbps")
        dealer, *holders = stack.enter_context(
            local_cluster("dealer", "holder1", "holder2", **link)
        )
        placement = Placement(None, holders, dealer)
    if hosted := _HOSTED.fullmatch(options.load or ""):
        get(placement.put(borrow(model, cluster[hosted[1]], hosted[2])))
    elif options.share_weights or options.adapter:
        only = None if options.share_weights else "trainable"
        share(model, *placement.holders, crypto_provider=placement.dealer, only=only)
    return placement


def _generate(
    model: Any, ids: Tensor, mask: Tensor | None, options: argparse.Namespace
) -> list[list[int]]:
    """The new tokens of each prompt."""
    count, sampling = options.max_new_tokens, given(options, "temperature", "top_k")
    started = time.perf_counter()
    with traffic() as sent, progress("Generating", count, False, "token") as bar:

        def on_token(done: int) -> None:
            bar.advance(1)
            bar.show(f"{time.perf_counter() - started:.1f} s")

        text = generate(model, ids, count, mask, bool(sampling), **sampling, on_token=on_token)
    note(
        f"{time.perf_counter() - started:.1f} s, {sent.rounds:,} rounds and "
        f"{sent.bytes / 1e6:,.0f} MB between the holders."
    )
    new: list[list[int]] = get(text)[:, -count:].tolist()  # A slice would be another plan.
    return new


def _until_the_end(tokens: list[int], model: Any) -> list[int]:
    """The padding need not be a special token, which decoding would skip."""
    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    return tokens[: next((place for place, each in enumerate(tokens) if each in ends), None)]
