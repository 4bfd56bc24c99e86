"""What `fit` minimises: the loss, and the targets in the shape, dtype and units that it needs."""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch.data.labels import class_name
from hushtorch.data.token_labels import IGNORED
from hushtorch.errors import DataError, UsageError
from hushtorch.federated.losses import takes_probabilities
from hushtorch.tensors.encoded import EncodedTensor
from hushtorch.training.checks import DataChecks
from hushtorch.training.loop import Loss, as_scores
from hushtorch.training.placement import Placement
from hushtorch.training.samples import BatchSource
from hushtorch.wording import listed

ClassWeight = str | Sequence[float] | Tensor


class Task:
    """Works out the task from the model's `outputs` for two samples, and converts the targets."""

    def __init__(
        self,
        outputs: Tensor,
        sets: Sequence[BatchSource],
        placement: Placement,
        loss: Loss | None,
        class_weight: ClassWeight | None,
        checks: DataChecks,
        is_by_rows: bool = False,
        keeps_labels: bool = False,
    ) -> None:
        """With `is_by_rows`, the caller takes each row's loss, and weighs the classes.

        With `keeps_labels`, classes do not become one-hot, and the sets have masks.
        """
        targets: list[Any] = [each.targets for each in sets]
        is_integer, classes = not targets[0].is_floating_point(), as_scores(outputs).shape[1]
        if class_weight is not None and not (is_integer and loss is None):
            raise UsageError("class_weight is for integer labels and the default loss")
        shape, dtype = _target_form(loss, outputs, targets[0])
        for each, own in zip(sets, targets, strict=True):
            each.targets = own.reshape(len(own), *shape).to(dtype)

        if loss is not None and (is_by_rows or any(each.mask is not None for each in sets)):
            _require_mean_of_rows(loss, *_made_up(outputs, shape, dtype))
        self.classes, self.row_loss = classes, loss or functional.mse_loss
        self.given_loss = loss
        self.loss = _summed(self.row_loss)
        """Summed over a batch, or over the rows of a mask."""
        self.mean_loss: Callable[..., Tensor] | None = None
        self.classify: Callable[[Tensor], Tensor] | None = None
        is_label = not (shape or dtype.is_floating_point)
        has_scores = loss is None or outputs.shape[1:] == (classes,)
        is_one_logit = outputs[0].numel() == 1 and is_logistic(loss)
        if is_integer and outputs[0].numel() == 1 and takes_probabilities(loss):
            self.classify = lambda outputs: (outputs > 0.5).long().reshape(-1, *shape)
        elif (is_label and has_scores) or (is_integer and is_one_logit):
            self.classify = lambda outputs: as_scores(outputs).argmax(1).reshape(-1, *shape)
        self.is_regression = dtype.is_floating_point and (
            loss is None or _ignores_shifts(loss, outputs, shape)
        )
        """Whether the loss depends only on the errors, so that the targets may be standardised."""
        self.checks = checks
        if self.classify:
            self._check_labels(sets, targets, loss, classes)
        if is_integer and loss is None and not is_by_rows:
            labels, weight = targets[0].reshape(-1, 1).long(), None
            one_hot = (labels == torch.arange(classes)).to(outputs.dtype)
            if class_weight is not None:
                weight = placement.put(class_weights(class_weight, one_hot, sets[0].mask))
            elif not keeps_labels:  # One-hot targets save the comparisons of each batch.
                sets[0].targets = one_hot
            self.loss = functools.partial(_cross_entropy, weight=weight)
            if keeps_labels:
                self.mean_loss = functools.partial(mean_cross_entropy, weight=weight)

    def _check_labels(
        self, sets: Sequence[BatchSource], targets: list[Tensor], loss: object, classes: int
    ) -> None:
        for each, own in zip(sets, targets, strict=True):
            if not each.examples:
                own = own.long()
                is_class = (own >= 0) & (own < classes)
                if loss is not None:
                    is_class = is_class | (own == getattr(loss, "ignore_index", -100))
                self.checks.add(
                    is_class.all(),
                    f"the model has scores for {classes} classes, so the labels must run from 0 "
                    f"to {classes - 1}, and some do not. For regression, pass y.float().",
                )
            elif len(names := each.examples.classes) != classes:
                raise DataError(
                    f"the model has scores for {classes} classes, and the data has {len(names)}: "
                    f"{[*names]}. Change its last layer."
                )


def is_logistic(loss: object) -> bool:
    function = functional.binary_cross_entropy_with_logits
    return isinstance(loss, nn.BCEWithLogitsLoss) or loss is function


def weighted_sum(losses: Tensor, mask: Tensor | None, weights: Tensor | None = None) -> Tensor:
    """The weighted mean of the rows' losses within the mask, times the number of those rows."""
    if weights is None:
        return (losses if mask is None else losses * mask).sum()
    if mask is None:
        return (losses * weights).sum() * len(losses) / weights.sum()
    weights, count = weights * mask, mask.sum()
    return (losses * weights).sum() * count / (weights.sum() + (count == 0))


def _cross_entropy(
    outputs: Tensor, targets: Tensor, mask: Tensor | None = None, weight: Tensor | None = None
) -> Tensor:
    """Summed over the batch. The targets are labels or, if there is no `weight`, one-hot."""
    scores = as_scores(outputs)
    if mask is not None:
        losses = functional.cross_entropy(scores, targets, reduction="none")
        return weighted_sum(losses, mask, None if weight is None else weight[targets])
    if weight is None:
        return functional.cross_entropy(scores, targets, reduction="sum")
    return functional.cross_entropy(scores, targets, weight) * len(targets)


def mean_cross_entropy(
    outputs: Tensor, labels: Tensor, mask: Tensor, weight: Tensor | None = None
) -> Tensor:
    """Over the rows within the mask. With none it is 0, where torch's would be NaN."""
    has_any, is_first = mask.any(), torch.arange(len(labels)) == 0
    labels = torch.where(mask, labels, torch.where(is_first & ~has_any, 0, IGNORED))
    return functional.cross_entropy(as_scores(outputs), labels, weight) * has_any


def each_row(loss: Loss, outputs: Tensor, targets: Tensor) -> Tensor:
    """The loss of each row, as a batch of its own."""
    return torch.vmap(loss)(outputs[:, None], targets[:, None]).reshape(len(targets))


def _require_mean_of_rows(loss: Loss, outputs: Tensor, targets: Tensor) -> None:
    def mean(is_by_rows: bool) -> Tensor:
        return each_row(loss, outputs, targets).mean() if is_by_rows else loss(outputs, targets)

    if _compare(mean, (True,), (False,)) == "different":
        raise UsageError(
            "with privacy, or if rows may be masked out or have no label, the loss must be a plain "
            "mean of each row's own loss. To weigh classes, leave loss out and pass class_weight."
        )


def _summed(loss: Loss) -> Callable[..., Tensor]:
    def total(outputs: Tensor, targets: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is not None:
            return weighted_sum(each_row(loss, outputs, targets), mask)
        mean = loss(outputs, targets)
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            raise UsageError("loss must give one number, the batch's mean: end it with .mean()")
        return mean.reshape(()) * len(targets)

    return total


def in_class_order(weights: Mapping[Any, float], classes: Sequence[str] | None) -> list[float]:
    """From scikit-learn's form, in which a class that is left out has the weight 1."""
    by_name = {class_name(name): weight for name, weight in weights.items()}
    names = classes or [*map(str, range(len(by_name)))]
    if unknown := [name for name in by_name if name not in names]:
        raise UsageError(f"class_weight has {listed(unknown)}, and the classes are {listed(names)}")
    return [by_name.get(name, 1) for name in names]


def class_weights(asked: ClassWeight, one_hot: Tensor, mask: Tensor | None) -> Tensor:
    count, classes = one_hot.shape
    if isinstance(asked, str) and asked == "balanced":
        sizes = (one_hot if mask is None else one_hot * mask[:, None]).sum(0)
        return ((count if mask is None else mask.sum()) / classes / sizes.clamp(min=1)).to(
            one_hot.dtype
        )
    with contextlib.suppress(TypeError, ValueError):
        weights = torch.as_tensor(asked, dtype=one_hot.dtype)
        if weights.shape == (classes,) and (weights.isfinite() & (weights > 0)).all():
            return weights
    raise UsageError(
        f'class_weight must be "balanced" or a list of {classes} numbers above 0, not {asked!r}'
    )


def _target_form(
    loss: Loss | None, outputs: Tensor, targets: Tensor
) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype that the loss needs for one target. Only sizes of 1 may come or go."""
    given, output = tuple(targets.shape[1:]), tuple(outputs.shape[1:])
    squeezed, squeezed_output = (tuple(n for n in each if n != 1) for each in (given, output))
    is_one_per_output = squeezed == squeezed_output
    own = outputs.dtype if targets.is_floating_point() else torch.int64
    if loss is None:
        if own.is_floating_point and is_one_per_output:
            return output, own
        if not own.is_floating_point and not squeezed and len(output) < 2:
            return (), own
        raise UsageError(
            f"the model gives {[*output]} for each sample, and its target is {[*given]} of "
            f"{targets.dtype}. Classes need one integer each, as in y.long(), and regression needs "
            "floats in the outputs' shape. For anything else, pass loss=."
        )
    # Integers that are compared with the outputs one by one, such as counts, are tried as floats.
    usual = (output, outputs.dtype) if is_one_per_output else (squeezed, own)
    forms = dict.fromkeys(itertools.product([usual[1], own], [given, usual[0], squeezed]))
    for dtype, shape in forms if len(forms) > 1 else ():
        made_up, values = _made_up(outputs, shape, dtype)
        # If the loss broadcasts, the targets' order makes no difference.
        if _compare(loss, (made_up, values), (made_up, values.flip(0))) == "different":
            return shape, dtype
    if given == usual[0]:  # Nothing had to be tried, or the loss ignores its targets.
        return given, own
    raise UsageError(
        f"the loss fails or broadcasts on outputs of {[*output]} and targets of {[*given]} and "
        f"{targets.dtype}. Give the targets the shape and dtype that it needs. If it uses a shared "
        "tensor of its own, they need the outputs' shape."
    )


def _ignores_shifts(loss: Loss, outputs: Tensor, shape: tuple[int, ...]) -> bool:
    if math.prod(shape) != outputs[0].numel():
        return False
    made_up, values = _made_up(outputs, shape, outputs.dtype)
    return all(
        _compare(loss, (made_up, values), (made_up + shift, values + shift)) == "same"
        for shift in (-3, 3)
    )


def _made_up(outputs: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Plain outputs and targets for two samples. The floats are between 0 and 1."""
    generator = torch.Generator().manual_seed(0)
    made_up = torch.rand(2, *outputs.shape[1:], dtype=outputs.dtype, generator=generator)
    values = (0.125, 0.75) if dtype.is_floating_point else (0, 1)
    return made_up, torch.stack([torch.full(shape, each, dtype=dtype) for each in values])


def _compare(loss: Callable[..., Tensor], *arguments: tuple[object, ...]) -> str:
    """Calls the loss twice: "same", "different", or "unknown" if it fails or gives a secret."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        first, second = (loss(*each) for each in arguments)
        if not isinstance(first, EncodedTensor):
            return "same" if torch.allclose(first, second, rtol=1e-4) else "different"
    return "unknown"
