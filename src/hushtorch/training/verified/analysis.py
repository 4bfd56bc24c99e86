"""The analysis that `allow = ["fit"]` names."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Annotated

import torch
from msgspec import Meta

from hushtorch.accounting import GaussianMechanism
from hushtorch.data.schema import Schema
from hushtorch.errors import UsageError
from hushtorch.tables.analysis import Analysis, register
from hushtorch.tables.forms import MinRows
from hushtorch.tables.rows import Rows
from hushtorch.tables.table import SharedTable
from hushtorch.tensors.optimizers import install_step_hooks
from hushtorch.tensors.releases import request
from hushtorch.training.loop import EpochRecord
from hushtorch.training.placement import Placement
from hushtorch.training.private import dp_sgd
from hushtorch.training.private.noise_plan import MOST_STEPS, NoisePlan
from hushtorch.training.result import FitResult
from hushtorch.training.samples import held_out
from hushtorch.training.sets import training_sets
from hushtorch.training.settings import FitSettings
from hushtorch.training.table_data import TableDataset
from hushtorch.training.targets import encoding_of
from hushtorch.training.verified import exact
from hushtorch.training.verified.specs import OptimizerSpec, SequentialSpec, require_runnable
from hushtorch.wording import counted

on_epoch: ContextVar[Callable[[EpochRecord], object] | None] = ContextVar("on_epoch", default=None)
"""The script's own callback, which is no part of the claim."""
_ROWS_PER_NUMBER = 3
"""For each weight and score. DataSHIELD asks as much of a regression."""
_MOST_RATE, _MOST_DECAY, _MOST_WEIGHT_RATIO = 1.0, 0.01, 100
"""Past these, a model could be made to keep little but its last batch, or one class of it."""


@register
class Fit(Analysis, frozen=True, kw_only=True):
    name = "fit"
    min_rows: MinRows
    label: str
    classes: Annotated[tuple[str, ...], Meta(max_length=1000)]
    """Empty for a regression."""
    model: SequentialSpec
    optimizer: OptimizerSpec
    batch_size: Annotated[int, Meta(ge=1, le=2**63 - 1)]
    class_weight: tuple[Annotated[float, Meta(gt=0, le=1e6)], ...]
    is_balanced: bool
    standardises: bool
    test: Annotated[float, Meta(gt=0, lt=1)] | None
    measures_auc: bool
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)]
    noise: NoisePlan | None

    def __post_init__(self) -> None:
        if (self.noise is None) != (self.model.weights is None):
            raise ValueError("the first weights are public with noise, and secret without")
        if self.noise and self.noise.gradients.steps % self.epochs:
            raise ValueError("each epoch has as many steps")

    @property
    def epochs(self) -> int:
        return len(self.optimizer.rates)

    def cost(self, schema: Schema, rows: int) -> Sequence[GaussianMechanism]:
        """It also refuses a claim that could not be run."""
        if self.label not in schema:
            raise UsageError("the claimed label is not one of the table's columns")
        require_runnable(self.model, self.optimizer, len(encoding_of(schema, self.label).names))
        if not self.noise and self.epochs * rows > MOST_STEPS * self.batch_size:
            raise UsageError(f"a run that is verified has at most {MOST_STEPS:,} steps")
        return self.noise.mechanisms if self.noise else ()

    def why_disclosive(self, schema: Schema, rows: int) -> str | None:
        tested = held_out(rows, self.test) if self.test else 0
        numbers = self.model.size + self.epochs * (4 if self.test else 1)
        decay, rate = self.optimizer.numbers.get("weight_decay", 0.0), max(self.optimizer.rates)
        weights = self.class_weight
        if self.noise:
            return "its first weights are the coordinator's, and no budget limits its repeats"
        if min(self.batch_size, rows - tested, tested or rows) < self.min_rows:
            return f"a batch or the test set has fewer than {self.min_rows} rows"
        surviving = math.prod(
            1 - each.number for each in self.model.layers if each.kind == "Dropout"
        )
        if min(self.batch_size, rows - tested) * surviving < self.min_rows or surviving < 0.25:
            return f"its dropout leaves under a quarter of a batch, or under {self.min_rows} rows"
        if numbers * _ROWS_PER_NUMBER > rows - tested:
            return (
                f"it gives {numbers:,} weights and scores, which is over a third of its "
                f"{rows - tested:,} training rows"
            )
        if self.model.frozen:
            return "some of its weights are frozen"
        if rate > _MOST_RATE or rate * decay > _MOST_DECAY:
            return f"its lr is over {_MOST_RATE:g}, or lr times weight_decay is over {_MOST_DECAY}"
        if weights and max(weights) > _MOST_WEIGHT_RATIO * min(weights):
            return f"one class weighs over {_MOST_WEIGHT_RATIO} times as much as another"
        return None

    def summary(self) -> str:
        how = "by DP-SGD" if self.noise else "with no noise"
        size, epochs = counted(self.model.size, "weight"), counted(self.epochs, "epoch")
        return f"fit of {size} to {self.label!r} {how}, for {epochs}"

    def run(self, rows: Rows) -> FitResult:
        install_step_hooks()
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
            model, placement = self.model.build(), Placement.within(rows.backend)
            torch.default_generator.manual_seed(self.seed)
            shared = SharedTable.__new__(SharedTable)
            shared._rows = rows
            table = TableDataset({"train": shared}, self.label)
            if self.classes:
                table._use_classes(self.classes)
            sets = training_sets(table, self.test, self.seed)
            settings = FitSettings(
                epochs=self.epochs,
                batch_size=self.batch_size,
                optimizer=self.optimizer.factory,
                lr=self.optimizer.rate,
                loss=None,
                class_weight="balanced" if self.is_balanced else self.class_weight or None,
                standardises=self.standardises,
                test=self.test,
                auc=self.measures_auc,
                seed=self.seed,
                on_epoch=on_epoch.get(),
            )
            if self.noise:
                whole, found = dp_sgd.train(model, sets, table, placement, settings, self.noise)
                request(found.secret, whole)
                result = FitResult(whole, found.reveal, found.history)
            else:
                whole, loop, checks = exact.train(
                    model, sets, table, placement, settings, self.min_rows
                )
                loop.reveal(checks=checks, granted=[whole])
                result = FitResult._of_loop(whole, loop, checks)
        result.reveal()
        return result
