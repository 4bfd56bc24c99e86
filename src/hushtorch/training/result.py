"""What `fit` returns."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from hushtorch.training.checks import DataChecks
from hushtorch.training.loop import EpochRecord, Loop


@dataclass(repr=False)
class FitResult:
    """What `fit` returns.

    Attributes:
        model: The trained model, in eval mode. It is shared if the model or the data was.
        history: For each epoch, its `epoch` and `loss`, and the test set's `test_loss`, `accuracy`
            and `auc`. A score is None while it is secret, and where it does not apply.
        epsilon: With `privacy`, what the model and the scores cost together, at its delta.
        noise_multiplier: With `privacy`, the deviation of each step's noise, over `clip`.
    """

    model: nn.Module
    _reveal: Callable[..., list[Any]]
    _history: Callable[[], list[EpochRecord]]
    history: list[EpochRecord] = field(init=False)
    epsilon: float | None = None
    noise_multiplier: float | None = None

    def __post_init__(self) -> None:
        self.history = self._history()

    @staticmethod
    def _of_loop(model: nn.Module, loop: Loop, checks: DataChecks) -> "FitResult":
        return FitResult(model, functools.partial(loop.reveal, checks=checks), loop.history)

    def reveal(self, *secrets: Tensor | nn.Module) -> list[Any]:
        """Reveals the scores in `history`, and any other secrets, with one approval by each owner.

        Args:
            *secrets: Shared tensors and modules, such as `result.model`.

        Returns:
            Each of them as plain: a new tensor, or the same module changed in place.

        Raises:
            PrivacyError: An owner refused.
            RangeError: Training diverged or overflowed.
            DataError: A label was not one of the model's classes, or no row had a label.
        """
        shown = self._reveal(*secrets)
        self.history = self._history()
        return shown

    def __repr__(self) -> str:
        last = self.history[-1]
        if self.epsilon is not None:
            return f"FitResult({len(self.history)} epochs at epsilon {self.epsilon:.3g}: {last})"
        scores = "its scores are secret until reveal()" if last.loss is None else last
        return f"FitResult({len(self.history)} epochs: {scores})"
