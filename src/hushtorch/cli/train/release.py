"""Revealing what a run made. What comes of an owner's data is asked for once, and all together."""

import torch
from torch import Tensor, nn

from hushtorch.cli.printing import note
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.loop import Position, Score, require_sane
from hushtorch.cli.train.parties import reveal
from hushtorch.cli.train.report import Results
from hushtorch.cli.train.scaling import Scale, fold
from hushtorch.tensors.releases import request

_MEANINGS = {
    "losses": "each epoch's loss",
    "rights": "the counts of right answers",
    "predictions": "each item's class",
    "scale": "the columns' means and deviations",
}


def release(job: Job, position: Position, first_loss: float, results: Results) -> None:
    """Fills in the results, and with `--save` makes the model plain."""
    settings, test = job.settings, results.last_test
    job.model.zero_grad()  # Or the gradients would be revealed with the weights.
    rights = position.rights or ([] if test.right is None else [test.right])
    scale = job.scale if settings.save else None
    wanted = {
        "losses": _stacked(position.losses),
        "rights": _stacked(rights),
        "predictions": torch.cat(test.predictions) if test.predictions else None,
        "scale": torch.stack([scale.mean, scale.deviation]) if scale else None,
    }
    tensors = {name: each for name, each in wanted.items() if each is not None}
    asked: list[Tensor | nn.Module] = [*tensors.values(), *([job.model] if settings.save else [])]
    if settings.is_private and asked:
        parts = [f"{_MEANINGS[name]} {list(each.shape)}" for name, each in tensors.items()]
        note(f"Asking for: {', '.join(parts + ['the weights'] * bool(settings.save))}.")
        note("Each owner who must agree runs `hushtorch approve`.")
        request(*asked)
    shown = {name: reveal(each) for name, each in tensors.items()}
    if job.train:
        results.curves.loss = (shown["losses"] / len(job.train)).tolist()
        for loss in results.curves.loss:
            require_sane(loss, first_loss)
    if job.test and rights:
        accuracies = (shown["rights"] / len(job.test)).tolist()
        results.curves.accuracy, results.accuracy = accuracies if job.train else [], accuracies[-1]
        test.accuracy_after.setdefault(len(job.test), accuracies[-1])
    if test.predictions:
        results.predictions = shown["predictions"].tolist()
    if settings.save:
        reveal(job.model)
    if scale:
        fold(job.model, Scale(*shown["scale"]))


def _stacked(scores: list[Score]) -> Tensor | None:
    if not scores:
        return None
    return torch.stack([torch.as_tensor(each, dtype=torch.float64) for each in scores])
