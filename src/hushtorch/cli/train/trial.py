"""Tries the model on a few items in the clear, as real workers could not see an overflow."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from hushtorch.cli.printing import note
from hushtorch.cli.recipes import blaming
from hushtorch.cli.train.items import Items
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.losses import LOSSES
from hushtorch.data import arrays
from hushtorch.errors import UsageError
from hushtorch.tensors.dry_run import dry_run

_MOST_ITEMS, _MOST_VALUES = 8, 1 << 14
_VALUES_SCANNED_AT_ONCE = 1 << 22
_MOST_PARAMETERS = 16_000_000
"""For a dry run of the backward pass, which takes about 100 bytes a parameter."""


def try_training(job: Job, items: Items) -> float:
    """Returns the loss of an item before any training."""

    def mean_loss(logits: Tensor, targets: Tensor) -> Tensor:
        return LOSSES[job.loss](logits, targets) / len(targets)

    few = _few(job, items, job.settings.batch_size)
    inputs, targets = items.training_batch(few, len(job.classes))
    with blaming(f"{job.settings.model} cannot train on a batch of {len(inputs)}"):
        with torch.random.fork_rng([]):
            loss = mean_loss(copy.deepcopy(job.model.train())(inputs.clone()), targets)
            loss.backward()
        is_small = sum(each.numel() for each in job.model.parameters()) <= _MOST_PARAMETERS
        _require_fit(job, inputs, **({"loss": mean_loss, "target": targets} if is_small else {}))
    return loss.item()


def try_inference(job: Job, items: Items) -> None:
    inputs, _ = items.batch(_few(job, items, job.settings.test_batch_size))
    job.model.eval()
    with blaming(f"{job.settings.model} failed on a batch of {len(inputs)}"):
        _require_fit(job, inputs)


def _require_fit(job: Job, inputs: Tensor, **scoring: Any) -> None:
    settings = job.settings
    if settings.public:
        return
    report = dry_run(
        job.model,
        inputs,
        holders=settings.holders,
        precision_bits=settings.precision_bits,
        protocol=settings.protocol,
        **scoring,
    )
    if settings.verbose:
        purpose = "training" if job.model.training else "inference"
        note(f"A dry run of {purpose} on {len(inputs)} items:")
        note(f"{report}\n")
    for layer in report.layers:
        if layer.problem:
            raise UsageError(
                f"{settings.model} would fail on this data with --precision-bits "
                f"{settings.precision_bits}, at {layer.name} ({layer.kind}): {layer.problem}"
            )


def _few(job: Job, items: Items, batch_size: int) -> Tensor:
    """Those with the largest values, but for images: they are bounded, and slow to read."""
    values = math.prod(items.shape)
    count = min(len(items), batch_size, max(2, min(_MOST_ITEMS, _MOST_VALUES // values)))
    if len(items.examples.shape) == 3 and not job.settings.source.lower().endswith(arrays.SUFFIXES):
        return torch.arange(count) * len(items) // count
    chunks = torch.arange(len(items)).split(max(1, _VALUES_SCANNED_AT_ONCE // values))
    sizes = [items.batch(each)[0].reshape(len(each), -1).abs().amax(1) for each in chunks]
    return torch.cat(sizes).topk(count).indices
