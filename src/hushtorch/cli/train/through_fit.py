"""A run that goes through `fit`: one with --epsilon, or one that owners let leave unasked."""

import dataclasses
from typing import Any

import torch
from torch import nn

from hushtorch.cli.printing import note, print_line
from hushtorch.cli.train import report
from hushtorch.cli.train.job import Job
from hushtorch.errors import UsageError
from hushtorch.training.fitting import fit
from hushtorch.training.loop import EpochRecord
from hushtorch.training.placement import Placement
from hushtorch.training.private.preparing import encoding_of
from hushtorch.training.scaling import Standardised, TableModel
from hushtorch.training.table_data import TableDataset


def check(job: Job) -> None:
    if job.classes and job.flags.loss == "mse":
        raise UsageError("with --epsilon, classes are trained by cross-entropy: leave --loss out")
    job.loss = "cross-entropy" if job.classes else "mse"
    if job.flags.epsilon and not job.hosted and job.encoding and job.encoding.is_inferred:
        note("The columns' types and categories are read from the file, and --epsilon does not")
        note("cover them. To fix them beforehand, pass --schema.")


def run(job: Job, placement: Placement) -> None:
    flags, model = job.flags, _model(job)
    options: dict[str, Any] = {}
    if job.hosted:
        data: Any = job.hosted
        options["test"] = flags.test_fraction or None
        if isinstance(job.hosted, TableDataset):
            options["task"] = "regression" if job.is_regression else "classification"
    else:
        data, *test = (dataclasses.replace(each, one_hot=None) for each in job.sets)
        options["test"] = test[0] if test else None
    if flags.epsilon and job.is_regression and "targets" not in job.standardised:
        options["test"] = None  # A noisy score needs a known scale.
    if flags.hosted_weights or not job.hosted:
        placement.put(model)

    def show_progress(record: EpochRecord) -> None:
        print_line(f"Epoch {record.epoch}", "trained")

    result = fit(
        model.train(),
        data,
        epochs=flags.epochs,
        batch_size=flags.batch_size,
        optimizer=flags.optimizer_factory,
        lr=flags.lr,
        class_weight=flags.class_weight,
        privacy=flags.privacy,
        auc=job.measures_auc and not flags.epsilon and bool(options["test"]),
        standardise="inputs" in job.standardised,
        seed=flags.seed,
        on_epoch=show_progress,
        **options,
    )
    whole = result.model
    is_encoded = any(type(each) is not nn.Parameter for each in whole.parameters())
    targets = whole.targets if isinstance(whole, Standardised) else None
    wanted = whole if flags.save else targets
    result.reveal(*[wanted] if wanted and is_encoded else [])
    job.model, job.scalers = whole, {}
    if isinstance(whole, Standardised):
        scalers = {"inputs": whole.inputs, "targets": whole.targets}
        job.model, job.scalers = whole.model, {part: s for part, s in scalers.items() if s}
    if flags.epsilon and job.encoding and job.train and not job.hosted:
        job.encoding = encoding_of(job.train, None)
    report.finish_fit(job, result, whole.means if isinstance(whole, TableModel) else None)


def _model(job: Job) -> nn.Module:
    """Loaded weights keep the scaling that they were trained with."""
    if not job.scalers:
        return job.model
    scaled = Standardised(job.model, job.scalers.get("inputs"), job.scalers.get("targets"))
    if not job.encoding:
        return scaled
    fills = [job.encoding.fills[each.column] for each in job.encoding.features]
    return TableModel(scaled, job.encoding, torch.tensor(fills, dtype=torch.float64), job.classes)
