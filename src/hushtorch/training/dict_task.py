"""The loss for a dict of tensors: one label a row, or one for each token."""

import contextlib
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch.data.token_labels import IGNORED, LABELS, agree, shifts
from hushtorch.errors import UsageError
from hushtorch.torch_internals import BatchNormBase
from hushtorch.training.checks import DataChecks
from hushtorch.training.dict_source import DictSource
from hushtorch.training.placement import Placement
from hushtorch.training.preparing import evaluating, try_model
from hushtorch.training.samples import BatchSource
from hushtorch.training.scaling import dtype_of
from hushtorch.training.settings import FitSettings
from hushtorch.training.task import Task, mean_cross_entropy

_NEXT, _OWN = "causal_lm", "classification"
_ADVICE = f'Each key but "{LABELS}" must be one of its arguments, and none that it needs left out.'


class TokenTask:
    """Cross-entropy over the tokens that have a label. A set's mask has a bit for each token."""

    def __init__(self, classes: int, is_shifted: bool, checks: DataChecks) -> None:
        self.classes, self._is_shifted, self.checks = classes, is_shifted, checks

    def convert(self, samples: BatchSource) -> None:
        assert samples.targets is not None
        samples.targets = labels = samples.targets.long()[:, int(self._is_shifted) :]
        samples.mask = labels != IGNORED
        self.checks.add(
            ~self.is_unknown(labels).any(),
            f"the model has scores for {self.classes:,} tokens or classes, so each label must be "
            f"from 0 to {self.classes - 1:,}, or else -100, and some are not. Use the model's own "
            "tokenizer.",
        )

    def is_unknown(self, labels: Tensor) -> Tensor:
        return ((labels < 0) & (labels != IGNORED)) | (labels >= self.classes)

    def classify(self, outputs: Tensor) -> Tensor:
        return self._scores(outputs).argmax(-1)

    def loss(self, outputs: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        """Summed over the batch."""
        scores = self._scores(outputs).flatten(0, 1)
        return functional.cross_entropy(scores, labels.flatten(), reduction="sum")

    def mean_loss(self, outputs: Tensor, labels: Tensor, mask: Tensor) -> Tensor:
        scores = self._scores(outputs).flatten(0, 1)
        return mean_cross_entropy(scores, labels.flatten(), mask.flatten())

    def row_losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each text's mean over its own labels, or 0 if it has none."""
        scores = self._scores(outputs).flatten(0, 1)
        losses = functional.cross_entropy(scores, labels.flatten(), reduction="none")
        return losses.view(labels.shape).sum(1) / (labels != IGNORED).sum(1).clamp(min=1)

    def _scores(self, outputs: Tensor) -> Tensor:
        return outputs[:, :-1] if self._is_shifted else outputs


def dict_task(
    stand_in: nn.Module,
    sets: Sequence[DictSource],
    placement: Placement,
    settings: FitSettings,
    is_private: bool = False,
) -> Task | TokenTask:
    """Converts the sets' labels, and gives them masks for those that are -100.

    Args:
        stand_in: A plain model that is like the one to train.
        sets: The training set, and any test set.
        placement: Where the run computes.
        settings: The options of `fit`.
        is_private: Whether the caller takes each row's loss.
    """
    if settings.task not in (None, _NEXT, _OWN):
        raise UsageError(f'for a dict, task is "{_NEXT}" or "{_OWN}", not {settings.task!r}')
    if sets[0].keywords.keys() != sets[-1].keywords.keys():
        raise UsageError(
            f"the test set has {[*sets[-1].keywords]}, and the training set "
            f"{[*sets[0].keywords]}. Give them the same."
        )
    # The sets may be padded to different lengths, so each is tried. The training set is last.
    for each in reversed(sets):
        batch = each.made_up(2, dtype_of(stand_in))
        outputs, labels = try_model(stand_in, batch, _ADVICE).float(), each.targets
        assert labels is not None
        is_by_token = outputs.ndim == 3 and not (labels.is_floating_point() or settings.loss)
        if is_by_token and labels.shape[1:] != outputs.shape[1:2]:
            raise UsageError(
                f"the model gives scores for {outputs.shape[1]} tokens of each row, and a row's "
                f"labels have the shape {[*labels.shape[1:]]}. Give each token a label, with -100 "
                "for those that do not count."
            )
    checks = DataChecks()
    _check_ids(stand_in, sets, checks)
    task: Task | TokenTask
    if is_by_token:
        if settings.class_weight is not None or settings.auc:
            raise UsageError(
                "class_weight and auc need one label for each row, and these are labels of "
                "tokens. Leave them out. To weigh tokens, pass loss=."
            )
        is_shifted = settings.task == _NEXT if settings.task else _shifts(stand_in, batch, outputs)
        task = TokenTask(outputs.shape[2], is_shifted, checks)
        for each in sets:
            task.convert(each)
    else:
        task = _row_task(stand_in, batch, outputs, sets, placement, settings, checks, is_private)
    for each in sets:
        if each.mask is not None:
            checks.add(each.mask.any(), "every label of the data or of the test set is -100")
            each.mask = placement.put(each.mask)  # A plain one would be shown to the holders.
    return task


def _row_task(
    stand_in: nn.Module,
    batch: Mapping[str, Tensor],
    outputs: Tensor,
    sets: Sequence[DictSource],
    placement: Placement,
    settings: FitSettings,
    checks: DataChecks,
    is_private: bool,
) -> Task:
    if settings.task == _NEXT:
        raise UsageError(
            f'task="{_NEXT}" needs scores of [rows, tokens, vocabulary], whole numbers as labels '
            "and the default loss. Your own loss gets the labels as they are: leave task out."
        )
    if sets[0].shapes[LABELS] != sets[-1].shapes[LABELS]:
        raise UsageError(
            f"a test row's labels have the shape {sets[-1].shapes[LABELS]}, and a training row's "
            f"{sets[0].shapes[LABELS]}. Give them the same."
        )
    loss = settings.loss
    # Batch norm would count a row that has no label, so with it -100 stays an error.
    can_ignore = not (loss or any(isinstance(m, BatchNormBase) for m in stand_in.modules()))
    for each in sets:
        labels = each.targets
        assert labels is not None
        is_class = not labels.is_floating_point() and labels.shape[1:].numel() == 1
        if can_ignore and is_class:
            labels = labels.long().flatten()
            each.mask = labels != IGNORED
            each.targets = labels * each.mask
        elif labels.is_floating_point() and not loss and _is_multi_label(stand_in, batch, outputs):
            loss = functional.binary_cross_entropy_with_logits
    is_masked = sets[0].mask is not None
    return Task(
        outputs, sets, placement, loss, settings.class_weight, checks, is_private, is_masked
    )


def known_tokens(model: nn.Module) -> int | None:
    """The size of its vocabulary, if it tells that as in Transformers."""
    try:
        return int(cast(Any, model).get_input_embeddings().num_embeddings)
    except (AttributeError, NotImplementedError):
        return None


def _check_ids(stand_in: nn.Module, sets: Sequence[DictSource], checks: DataChecks) -> None:
    """A secret index that is out of bounds would only warn, and be read as zeros."""
    if (size := known_tokens(stand_in)) is None:
        return
    for each in sets:
        if (ids := each.keywords.get("input_ids")) is not None:
            checks.add(
                ((ids >= 0) & (ids < size)).all(),
                f"the model knows {size:,} tokens, so input_ids must run from 0 to {size - 1:,}, "
                "and some do not. Use the model's own tokenizer. If you added tokens to that, call "
                "model.resize_token_embeddings.",
            )


def _shifts(stand_in: nn.Module, batch: Mapping[str, Tensor], outputs: Tensor) -> bool:
    """Whether the model's own loss scores each token against the label after its own."""
    own_loss = functools.partial(_own_loss, stand_in, batch)
    if (is_shifted := shifts(own_loss, outputs, dtype_of(stand_in))) is None:
        raise UsageError(
            "fit cannot tell whether to shift the labels, as the model computes no cross-entropy "
            f'of its own when it is given labels=. Pass task="{_NEXT}" to predict each next '
            f'token, task="{_OWN}" to predict each token\'s own label, or loss=.'
        )
    return is_shifted


def _is_multi_label(stand_in: nn.Module, batch: Mapping[str, Tensor], outputs: Tensor) -> bool:
    """Transformers takes several floats a row as that many yes-or-no labels, by default."""
    labels = torch.ones_like(outputs)
    ours = functional.binary_cross_entropy_with_logits(outputs, labels)
    own = _own_loss(stand_in, batch, labels)
    if own is None or not agree(own, ours, dtype_of(stand_in)):
        return False
    return abs(own - float(ours)) < abs(own - float(functional.mse_loss(outputs, labels)))


def _own_loss(stand_in: nn.Module, batch: Mapping[str, Tensor], labels: Tensor) -> float | None:
    """None if the model takes no labels, or gives no loss."""
    with (
        evaluating(stand_in),
        contextlib.suppress(Exception),
        warnings.catch_warnings(action="ignore"),
    ):
        return float(stand_in(**batch, labels=labels).loss)
    return None
