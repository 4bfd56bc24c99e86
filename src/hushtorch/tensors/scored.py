"""A model with its loss, and the arguments that a dry run calls it with."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn


class Scored(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Any, Any], Tensor] | None) -> None:
        super().__init__()
        model.zero_grad()
        self.model, self.loss = model, copy.deepcopy(loss) if isinstance(loss, nn.Module) else loss
        self.has_loss = loss is not None
        """Also set once the model gives a loss of its own."""
        self.takes_logits: bool | None = None
        """Whether the loss takes the output's `logits`, or all of it. The first call finds out."""

    def forward(self, inputs: Any, keywords: Mapping[str, Any], target: Any) -> Any:
        output = self.model(*inputs, **keywords)
        if self.loss is None:
            own = getattr(output, "loss", None) if "labels" in keywords else None
            self.has_loss = isinstance(own, Tensor) and own.requires_grad
            return own if self.has_loss else output
        if not hasattr(output, "logits"):
            return self.loss(output, target)
        if self.takes_logits is None:
            # With positional inputs, a loss that can take either gets the whole output.
            self.takes_logits = bool(keywords)
            try:
                return self.loss(output.logits if self.takes_logits else output, target)
            except (TypeError, AttributeError, LookupError):
                self.takes_logits = not self.takes_logits
        return self.loss(output.logits if self.takes_logits else output, target)


def split_batch(
    model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any], target: Any, has_loss: bool
) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
    """The positional arguments, the keywords and the target."""
    if len(inputs) == 1 and isinstance(batch := inputs[0], Mapping):
        merged = {**batch, **keywords}
        unlabelled = {name: each for name, each in merged.items() if name != "labels"}
        if unlabelled and (_takes(model, merged) or _takes(model, unlabelled)):
            inputs, keywords = (), merged
    if "labels" in keywords and (has_loss or not _takes(model, keywords, *inputs)):
        keywords = dict(keywords)
        labels = keywords.pop("labels")
        target = labels if target is None else target
    return inputs, keywords, target


def _takes(model: nn.Module, keywords: Mapping[str, Any], *inputs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*inputs, **keywords)
    except (TypeError, ValueError):
        return False
    return True
