"""The options of `fit` that private and verified runs take."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.optim import Optimizer

from hushtorch.training.loop import EpochRecord, Loss
from hushtorch.training.task import ClassWeight


@dataclass(frozen=True, kw_only=True)
class FitSettings:
    epochs: int
    batch_size: int
    optimizer: Callable[..., Optimizer] | None
    lr: float | Callable[[int], float] | None
    loss: Loss | None
    class_weight: ClassWeight | None
    standardises: bool
    test: object
    auc: bool | None
    seed: int
    on_epoch: Callable[[EpochRecord], object] | None = None
    task: str | None = None

    @property
    def is_balanced(self) -> bool:
        return isinstance(self.class_weight, str) and self.class_weight == "balanced"

    @property
    def advice(self) -> str:
        """What to do if training diverges."""
        raw = " or, if the data is in raw units, pass standardise=True"
        return f"Lower lr{raw * (not self.standardises)}."
