"""The option `metrics`: functions of a set's outputs and labels, and the built-in ones.

A metric such as AUC is no mean over samples, so the pooled value needs all the outputs in one
place. Where privacy forbids that, each client computes its own, and the server gets their mean
under the name "mean_" and the metric's. So the two are never mistaken for each other.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.data.token_labels import IGNORED
from hushtorch.errors import DataWarning, UsageError
from hushtorch.federated.client_data import Pair
from hushtorch.federated.losses import takes_probabilities
from hushtorch.wording import listed

Metric: TypeAlias = Callable[[Tensor, Tensor], Any]
"""Gives a number, or a dict of them by name."""
MetricsOption: TypeAlias = Mapping[str, Metric] | Sequence[Metric | str] | Metric | str
Values: TypeAlias = dict[str, float]
_LARGEST = 1e9
"""A client's value above this counts as undefined, so that a secure sum can hold the others."""


def auc(outputs: Tensor, labels: Tensor) -> float:
    """The area under the ROC curve. With more than two classes, the mean of each against the rest.

    Args:
        outputs: [samples, classes]: the logits. One logit for each sample stands for class 1.
        labels: [samples]: the classes.

    Returns:
        The area, or NaN if the labels have only one class.

    Raises:
        UsageError: If the labels are not one class for each sample.
    """
    logits, labels = _as_classes(outputs, labels)
    if logits.isnan().any():
        return math.nan
    is_binary = logits.shape[1] == 2
    scores = logits - logits[:, :1] if is_binary else logits.log_softmax(1)
    areas = []
    for each in labels.unique()[int(is_binary) :].tolist():
        positives, negatives = scores[labels == each, each], scores[labels != each, each].sort()[0]
        if len(negatives):  # A tie counts as half.
            wins = sum(
                torch.searchsorted(negatives, positives, right=r).sum() for r in (False, True)
            )
            areas.append(int(wins) / (2 * len(positives) * len(negatives)))
    return sum(areas) / len(areas) if areas else math.nan


def f1(outputs: Tensor, labels: Tensor) -> float:
    """The F1 score of class 1. With more than two classes, the mean over those that occur.

    Args:
        outputs: As for `auc`.
        labels: As for `auc`.

    Returns:
        The score, or NaN if class 1 is neither among the labels nor predicted.

    Raises:
        UsageError: If the labels are not one class for each sample.
    """
    right, actual, predicted = _class_counts(outputs, labels)
    scores = 2 * right / (actual + predicted)
    return float(scores[1] if len(scores) == 2 else scores.nanmean())


def balanced_accuracy(outputs: Tensor, labels: Tensor) -> float:
    """The mean of each class's accuracy, over the classes among the labels.

    Args:
        outputs: As for `auc`.
        labels: As for `auc`.

    Returns:
        The mean.

    Raises:
        UsageError: If the labels are not one class for each sample.
    """
    right, actual, _ = _class_counts(outputs, labels)
    return float((right / actual).nanmean())


METRICS: dict[str, Metric] = {each.__name__: each for each in (auc, f1, balanced_accuracy)}


def _as_classes(outputs: Tensor, labels: Tensor) -> Pair:
    if outputs.ndim > 2 or labels.numel() != len(outputs) or (labels != labels.long()).any():
        raise UsageError(
            "this metric needs one class for each sample, and the outputs have the shape "
            f"{[*outputs.shape]} and the labels {labels.dtype} {[*labels.shape]}"
        )
    logits, labels = outputs.double().reshape(len(outputs), -1), labels.flatten().long()
    if logits.shape[1] == 1:
        logits = functional.pad(logits, (1, 0))
    return logits[labels != IGNORED], labels[labels != IGNORED]


def _class_counts(outputs: Tensor, labels: Tensor) -> list[Tensor]:
    """For each class: how many samples are rightly predicted, are of it, and are predicted so."""
    logits, labels = _as_classes(outputs, labels)
    chosen = logits.argmax(1)
    groups = labels[chosen == labels], labels, chosen
    return [each.bincount(minlength=logits.shape[1]).double() for each in groups]


def metrics_by_name(given: MetricsOption | None, loss: object) -> dict[str, Metric]:
    named: list[tuple[Any, Any]]
    if isinstance(given, Mapping):
        named = [*given.items()]
    else:
        items = given if isinstance(given, list | tuple) else [] if given is None else [given]
        named = [(getattr(e, "__name__", e if isinstance(e, str) else "metric"), e) for e in items]
    found: dict[str, Any] = {
        name: METRICS.get(each) if isinstance(each, str) else each for name, each in named
    }
    for name, each in found.items():
        if not isinstance(name, str) or not callable(each) or len(found) < len(named):
            raise UsageError(
                'metrics must map different names to functions, as in {"auc": fl.auc}, or list '
                f"some of {listed([*METRICS])}. It has {name!r}."
            )
        if each in (f1, balanced_accuracy) and takes_probabilities(loss):
            raise UsageError(
                f"the metric {name!r} reads logits, and this loss takes probabilities, so every "
                "sample would count as class 1. Leave the sigmoid out of the model, and use "
                "binary_cross_entropy_with_logits."
            )
    return found


def joined(batches: Sequence[Pair]) -> Pair:
    """One tensor of outputs, and one of labels. Texts are padded, their labels with -100."""

    outputs, labels = zip(*batches, strict=True)
    are_tokens = labels[0].ndim > 1 and all(x.shape[:2] == y.shape[:2] for x, y in batches)

    def concatenated(tensors: Sequence[Tensor], padding: int) -> Tensor:
        if not are_tokens:
            return torch.cat([*tensors])
        longest, later = max(each.shape[1] for each in tensors), (0, 0) * (tensors[0].ndim - 2)
        gaps = [(*later, 0, longest - each.shape[1]) for each in tensors]
        return torch.cat([functional.pad(t, g, value=padding) for t, g in zip(tensors, gaps)])  # noqa: B905

    return concatenated(outputs, 0), concatenated(labels, IGNORED)


def as_values(result: object, subject: str) -> Values:
    """A user's dict of numbers, with tensors and NumPy's numbers as floats."""
    try:
        return {str(name): float(value) for name, value in result.items()}  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError, TypeError, ValueError):
        raise UsageError(f"{subject} must give numbers by name, not {result!r:.200}") from None


def pooled_values(metrics: Mapping[str, Metric], batches: Sequence[Pair], round: int) -> Values:
    """After round 0 a metric that fails is NaN, as an error would lose the trained model."""

    def on_failure(name: str, error: Exception) -> None:
        if not round:
            raise UsageError(f"the metric {name!r} failed: {error}") from error
        warnings.warn(f"the metric {name!r} failed, so it is NaN: {error}", DataWarning, 2)

    return _values(metrics, batches, on_failure)


def client_values(metrics: Mapping[str, Metric], batches: Sequence[Pair]) -> Values:
    """One that fails is NaN, and quietly: a client may well have samples of only one class."""
    with warnings.catch_warnings(action="ignore"):
        return _values(metrics, batches, lambda name, error: None)


def _values(
    metrics: Mapping[str, Metric],
    batches: Sequence[Pair],
    on_failure: Callable[[str, Exception], None],
) -> Values:
    values: Values = {}
    for name, metric in metrics.items():
        try:
            result = metric(*joined(batches))  # A new copy each, as a metric may write to them.
            own = as_values(result if isinstance(result, Mapping) else {name: result}, "it")
            if repeated := [each for each in own if each in values]:
                raise UsageError(f"another metric gives {listed(repeated)} too")
        except Exception as error:
            on_failure(name, error)
            own = {name: math.nan}
        values |= own
    return values


def for_mean(values: Mapping[str, float], names: Iterable[str], samples: float) -> Tensor:
    """[names, 2]: each value times the samples, and the samples. Both are 0 if it is undefined."""
    own = torch.tensor([values.get(name, math.nan) for name in names], dtype=torch.float64)
    is_defined = own.abs() < _LARGEST
    return torch.stack([own.where(is_defined, 0), is_defined.double()], 1) * samples


def mean_values(names: Iterable[str], sums: Tensor) -> Values:
    """From the sum of the clients' `for_mean`."""
    pairs = zip(names, sums.view(-1, 2).tolist(), strict=True)
    return {f"mean_{name}": total / n if n > 0.5 else math.nan for name, (total, n) in pairs}
