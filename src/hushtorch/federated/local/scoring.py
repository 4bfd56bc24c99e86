"""A model's loss and accuracy: `score` gives each client's totals, and `scores_of` pools them."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from hushtorch.data.token_labels import IGNORED, logits_of
from hushtorch.errors import UsageError
from hushtorch.federated import named_metrics
from hushtorch.federated.aggregation.accumulators import widened
from hushtorch.federated.aggregation.rows import RowFormat
from hushtorch.federated.client_data import (
    Inputs,
    LazySamples,
    Pair,
    Samples,
    kind_of,
    map_inputs,
    size_of,
)
from hushtorch.federated.history import PERCENTILES, ClientId, ClientScore, Scores
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.local.trainer import Trainer
from hushtorch.federated.losses import TOKEN_LOSSES, next_labels, next_token_cross_entropy
from hushtorch.runtime.devices import without_tf32
from hushtorch.torch_internals import tree_map_only

Accuracy: TypeAlias = Callable[[Any, Tensor], Tensor | tuple[Tensor, Tensor]]
"""Gives each sample's score, or how much of each sample is right and how much of it counts."""
_Piece: TypeAlias = tuple[int, Inputs, Tensor]
Predictions: TypeAlias = list[Pair]
"""One client's outputs and labels, in batches."""
_ROWS = 256


def score(
    trainer: Trainer,
    model: Snapshot,
    clients: Iterable[tuple[ClientId, Samples]],
    accuracy: Accuracy | None = None,
    predictions: list[Predictions] | None = None,
) -> Tensor:
    """[clients, 4]: each one's samples, summed loss, right answers and counted answers.

    Each client's outputs are added to `predictions`, if that is given.
    """
    totals: list[list[float]] = []
    kept: list[Predictions] = []
    parameters, buffers = trainer.model.split(model.weights), [b.clone() for b in model.buffers]
    is_by_token = trainer.loss in TOKEN_LOSSES
    few = max(1, min(_ROWS, trainer.most_samples))  # A language model's logits are large.

    def pieces() -> Iterator[_Piece]:
        for index, (client, samples) in enumerate(clients):
            totals.append([0.0] * 4)
            kept.append([])
            most = few if isinstance(samples, LazySamples) or is_by_token else _ROWS
            for start in range(0, size_of(samples), most):
                x, y = trainer.read(client, samples, slice(start, start + most))
                if is_by_token:  # A text with no label has no loss, and is no sample.
                    has_label = (_token_labels(trainer, y) != IGNORED).any(1)
                    x, y = map_inputs(operator.itemgetter(has_label), x), y[has_label]
                totals[index][0] += len(y)
                if len(y):
                    yield index, x, y

    for pack in _packs(
        pieces(), _ROWS if isinstance(trainer.x, Tensor) and not is_by_token else few
    ):
        indices, xs, ys = zip(*pack, strict=True)
        x, y = map_inputs(lambda *each: torch.cat(each), *xs), torch.cat(ys)
        trainer.model.set_training(False)
        with torch.no_grad(), without_tf32(y.device):
            output = trainer.model(parameters, buffers, x)
            right, counted = _answers(accuracy, trainer, output, y)
            start = 0
            for index, part in zip(indices, y.split([len(each) for each in ys]), strict=True):
                rows = slice(start, start := start + len(part))
                own = _rows_of(output, rows)
                if is_by_token:  # Each text has its own mean, or the score would vary by batch.
                    totals[index][1] += float(sum(map(trainer.loss, own.split(1), part.split(1))))
                else:
                    totals[index][1] += float(trainer.loss(own, part)) * len(part)
                totals[index][2] += sum(right[rows])
                totals[index][3] += sum(counted[rows])
                if predictions is not None:
                    kept[index].append((_widened(logits_of(own)).cpu(), part.cpu()))
    if predictions is not None:
        predictions += kept
    return torch.tensor(totals, dtype=torch.float64).view(-1, 4)


def _packs(pieces: Iterable[_Piece], most: int) -> Iterator[list[_Piece]]:
    """Groups consecutive pieces of clients' samples into batches."""
    pack: list[_Piece] = []
    rows = 0
    for piece in pieces:
        if pack and (rows + len(piece[2]) > most or kind_of(*piece[1:]) != kind_of(*pack[0][1:])):
            yield pack
            pack, rows = [], 0
        pack.append(piece)
        rows += len(piece[2])
    if pack:
        yield pack


def _widened(outputs: Tensor) -> Tensor:
    return widened(outputs) if outputs.is_floating_point() else outputs


def _token_labels(trainer: Trainer, y: Tensor) -> Tensor:
    return next_labels(y) if trainer.loss is next_token_cross_entropy else y


def _rows_of(output: Any, rows: slice) -> Any:
    if isinstance(output, Tensor):
        return output[rows]
    return tree_map_only(Tensor, lambda each: each[rows], output)


def _answers(
    accuracy: Accuracy | None, trainer: Trainer, output: Any, y: Tensor
) -> list[list[float]]:
    """For each sample, how much is right and how much counts."""
    given = accuracy(output, y) if accuracy else _by_top_class(trainer, output, y)
    pair = (given, torch.ones_like(given)) if isinstance(given, Tensor) else given
    if any(each.shape[:1] != y.shape[:1] for each in pair):
        raise UsageError("accuracy must give a score for each sample, not one for the batch")
    return [each.reshape(len(y), -1).sum(1, dtype=torch.float64).tolist() for each in pair]


def _by_top_class(trainer: Trainer, output: Any, y: Tensor) -> tuple[Tensor, Tensor]:
    if trainer.loss in TOKEN_LOSSES:
        y = _token_labels(trainer, y)
        return output.argmax(-1) == y, y >= 0
    if trainer.loss is functional.cross_entropy and y.is_floating_point():
        y = y.argmax(1)
    is_named = (
        trainer.model.takes_logits or hasattr(output, "logits") or isinstance(trainer.x, dict)
    )
    output, undefined = logits_of(output), (y.new_zeros(len(y)), y.new_zeros(len(y)))
    if not isinstance(output, Tensor) or y.is_floating_point() or output.ndim != y.ndim + 1:
        return undefined
    # Only a user's loss knows where one logit divides the classes, or how tokens are laid out.
    has_tokens = is_named and output.ndim == 3 and trainer.loss is not functional.cross_entropy
    if output.shape[1] == 1 or output.shape[2:] != y.shape[1:] or has_tokens:
        return undefined
    return output.argmax(1) == y, y >= 0


def scores_of(totals: Tensor, ids: Sequence[ClientId] | None) -> Scores | None:
    """None if there are no samples. Given the ids, it includes each client's own scores."""
    has_samples = totals[:, 0] > 0
    if not has_samples.any():
        return None
    scores = Scores(*_means(*totals.sum(0).tolist()))
    if ids is not None:
        rows = zip(itertools.compress(ids, has_samples), totals[has_samples].tolist(), strict=True)
        scores.clients = [ClientScore(client, *_means(*row)) for client, row in rows]
        accuracies = [each.accuracy for each in scores.clients if each.accuracy is not None]
        scores.loss_percentiles = _percentiles([each.loss for each in scores.clients])
        scores.accuracy_percentiles = _percentiles(accuracies) if accuracies else None
    return scores


def add_metrics(
    scores: Scores, metrics: Mapping[str, named_metrics.Metric], clients: Sequence[Pair], round: int
) -> None:
    """`clients` has the outputs and labels of each one that has samples."""
    scores.metrics = named_metrics.pooled_values(metrics, clients, round)
    for each, pair in zip(scores.clients or (), clients, strict=False):
        own = named_metrics.client_values(metrics, [pair])
        each.metrics = {name: own.get(name, math.nan) for name in scores.metrics}


def for_secure_sum(totals: Tensor, clients: int) -> Tensor:
    """For a secure sum: a loss that it cannot hold becomes 0, and a fifth column counts those."""
    format = RowFormat.of({"totals": totals.shape[1]})
    is_unfit = ~format.fits({"totals": totals}, torch.ones(len(totals)), clients)
    totals = torch.cat([totals, is_unfit[:, None]], 1)
    totals[is_unfit, 1] = 0
    return totals


def scores_of_secure_sum(sums: Tensor) -> Scores | None:
    """From the sum of `for_secure_sum` rows. The loss is NaN if any client's was left out."""
    samples, loss, right, counted, unfit = sums.tolist()
    loss = torch.nan if unfit else loss
    return Scores(*_means(samples, loss, right, counted)) if samples else None


def _means(
    samples: float, loss: float, right: float, counted: float
) -> tuple[int, float, float | None]:
    return round(samples), loss / samples, right / counted if counted else None


def _percentiles(values: Sequence[float]) -> dict[int, float]:
    return dict(zip(PERCENTILES, np.percentile(values, PERCENTILES).tolist(), strict=True))
