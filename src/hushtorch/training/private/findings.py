"""What a private run found besides its weights: its test score, and whether it went wrong.

All of it is worked out from noisy sums, so revealing it costs nothing more.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from hushtorch.errors import DataWarning, RangeError
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.tensors.releases import request
from hushtorch.tensors.values import checks
from hushtorch.training.dict_task import TokenTask
from hushtorch.training.loop import EpochRecord
from hushtorch.training.placement import reveal
from hushtorch.training.private.noise_plan import NoisePlan
from hushtorch.training.private.sums import INPUT_BITS, value_of
from hushtorch.training.settings import FitSettings
from hushtorch.training.task import Task
from hushtorch.wording import listed

MOST_LOSS = 9.0
"""That a test row counts for. It is the squared error of three deviations."""
_DEVIATIONS, _TOLERATED = 6.5, 0.01
"""Rows were left out if the count is so far above its noise. Up to 1% of them is a warning."""
_MOST_WEIGHT = 2.0**10
_IDS_ADVICE = " A text with an unknown token is left out too: use the model's own tokenizer."


class Findings:
    def __init__(
        self,
        model: nn.Module,
        left_out: Sequence[Tensor],
        lost: Mapping[str, Tensor],
        score: Tensor | None,
        task: Task | TokenTask,
        rows: int,
        settings: FitSettings,
        plan: NoisePlan,
        checks_ids: bool = False,
    ) -> None:
        """`left_out` has each epoch's noisy count of rows, and `lost` a bit for each column."""
        self._trained = [each for each in model.parameters() if each.requires_grad]
        self._settings, self._columns, self._classifies = settings, [*lost], bool(task.classify)
        self._ids_advice = _IDS_ADVICE * checks_ids
        self._is_scored = score is not None
        self._is_accuracy = self._classifies and isinstance(task, Task)
        self._score: float | None = None
        mechanism, counts = plan.gradients, torch.stack([*left_out])
        noise = _DEVIATIONS * mechanism.noise_multiplier * math.sqrt(mechanism.steps)
        self._sampled, total = rows * mechanism.sampling_rate * mechanism.steps, counts.sum()
        self._noise, tolerated, epochs = noise, _TOLERATED * self._sampled, len(counts)
        is_late = (counts > noise / math.sqrt(epochs) + tolerated / epochs).any()
        largest = torch.cat([each.flatten() for each in self._trained]).abs().amax()
        self._has_failed = is_late | (total > noise + tolerated) | (largest > _MOST_WEIGHT)
        numbers = [self._has_failed, total, total if score is None else score, *lost.values()]
        self.secret = torch.stack([each.double() for each in numbers])

    @property
    def _problem(self) -> str:
        labels = ", or as their label is not one of the classes" * self._classifies
        return (
            f"training failed: a weight grew past {_MOST_WEIGHT:,.0f}, or rows were left out, as "
            f"they overflowed or gave a layer an input past {1 << INPUT_BITS:,}{labels}. "
            f"{self._settings.advice}{self._ids_advice}"
        )

    def alarm_weights(self) -> None:
        """So that revealing the weights of a failed run raises, as after any overflow."""
        for each in self._trained:
            assert isinstance(each, EncodedTensor)
            own = checks.flag(
                value_of(each), value_of(self._has_failed), self._problem, True, False
            )
            each._live_storage.content = own.whole_buffer

    def reveal(self, *secrets: Tensor | nn.Module) -> list[Any]:
        """Reveals the findings, and the secrets that it returns. Owners are asked once."""
        request(self.secret, *secrets)
        is_new, self.secret = isinstance(self.secret, EncodedTensor), reveal(self.secret)
        has_failed, left_out, score, *lost = self.secret.tolist()
        if has_failed:
            raise RangeError(self._problem)
        self._score = score if self._is_scored else None
        problems = []
        if left_out > self._noise:
            problems.append(
                f"about {left_out / self._sampled:.1%} of the rows were left out of training, as "
                "they overflowed or their label is not one of the classes"
                + (self._ids_advice and f".{self._ids_advice}")
            )
        if names := [name for name, bit in zip(self._columns, lost, strict=True) if bit]:
            problems.append(
                f"the model learned nothing of {listed(names)}: too few values are other than 0 "
                "to find their scale through the noise, or they are past 2e11. Give them a "
                "minimum and a maximum in the schema, or drop them."
            )
        for problem in problems if is_new else ():
            warnings.warn(problem, DataWarning, stacklevel=5)
        return [*map(reveal, secrets)]

    def history(self) -> list[EpochRecord]:
        records = [EpochRecord(n + 1, None, None, None) for n in range(self._settings.epochs)]
        if self._score is not None and self._is_accuracy:
            records[-1] = records[-1]._replace(accuracy=self._score)
        elif self._score is not None:
            records[-1] = records[-1]._replace(test_loss=self._score * MOST_LOSS)
        return records
