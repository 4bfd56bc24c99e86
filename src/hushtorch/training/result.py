"""What `fit` returns."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from hushtorch.training.checks import DataChecks
from hushtorch.training.loop import EpochRecord, Loop


class FitResult:
    """What `fit` returns.

    Attributes:
        model: The trained model, in eval mode. It is shared if the model or the data was.
        history: For each epoch, its `epoch` and `loss`, and the test set's `test_loss`, `accuracy`
            and `auc`. A score is None while it is secret, and where it does not apply.
        epsilon: With `privacy`, what the model and the scores cost together, at its delta.
        noise_multiplier: With `privacy`, the deviation of each step's noise, over `clip`.
    """

    def __init__(
        self,
        model: nn.Module,
        reveal: Callable[..., list[Any]],
        history: Callable[[], list[EpochRecord]],
    ) -> None:
        self.model, self.history = model, history()
        self.epsilon: float | None = None
        self.noise_multiplier: float | None = None
        self._reveal, self._history = reveal, history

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
