"""Tries the model on a few items in the clear, to find an overflow before any worker starts."""

import copy
import math
from typing import Any

import torch
from torch import Tensor

from hushtorch.cli.options import given
from hushtorch.cli.printing import note
from hushtorch.cli.train.job import Job
from hushtorch.cli.user_code import reporting
from hushtorch.data import arrays
from hushtorch.errors import UsageError
from hushtorch.tensors.dry_run import dry_run
from hushtorch.training.samples import BatchSource

_MOST_ITEMS, _MOST_VALUES = 8, 1 << 14
_MOST_PARAMETERS = 16_000_000
"""For a dry run of the backward pass, which takes about 100 bytes a parameter."""


def try_model(job: Job) -> None:
    """Also sets the job's first loss."""
    flags, model = job.flags, job.model

    def mean_loss(logits: Tensor, targets: Any) -> Tensor:
        return job.summed_loss(logits, targets) / len(targets)

    if job.train:
        flags.new_optimizer(model)
        inputs, targets = job.train.batch(_few(job, job.train, flags.batch_size))
        with reporting(f"{flags.model} cannot train on a batch of {len(inputs)}"):
            with torch.random.fork_rng([]):
                loss = mean_loss(copy.deepcopy(model.train())(inputs.clone()), targets)
                loss.backward()
            is_small = sum(each.numel() for each in model.parameters()) <= _MOST_PARAMETERS
            _require_fit(job, inputs, **{"loss": mean_loss, "target": targets} if is_small else {})
        job.first_loss = loss.item()
    if job.test:
        inputs, _ = job.test.batch(_few(job, job.test, flags.test_batch_size))
        model.eval()
        with reporting(f"{flags.model} failed on a batch of {len(inputs)}"):
            _require_fit(job, inputs)


def _require_fit(job: Job, inputs: Tensor, **scoring: Any) -> None:
    flags = job.flags
    if flags.public:
        return
    sharing = given(flags, "holders", "precision_bits", "protocol")
    report = dry_run(job.model, inputs, **sharing, **scoring)
    if flags.verbose:
        purpose = "training" if job.model.training else "inference"
        note(f"A dry run of {purpose} on {len(inputs)} items:")
        note(f"{report}\n")
    for layer in report.layers:
        if layer.problem:
            raise UsageError(
                f"{flags.model} would fail on this data with --precision-bits "
                f"{flags.precision_bits}, at {layer.name} ({layer.kind}): {layer.problem}"
            )


def _few(job: Job, items: BatchSource, batch_size: int) -> Tensor:
    """The items with the largest values. Images are bounded and slow to read, so any do."""
    count = min(_MOST_ITEMS, _MOST_VALUES // math.prod(items.shape))
    count = min(len(items), batch_size, max(2, count))
    assert items.examples
    if len(items.examples.shape) == 3 and not job.flags.source.lower().endswith(arrays.SUFFIXES):
        return torch.arange(count) * len(items) // count
    return items.largest(count)
