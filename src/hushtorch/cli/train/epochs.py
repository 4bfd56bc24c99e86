"""The epochs of `train`, from a checkpoint or the start, up to the revealed results."""

import contextlib
import itertools
import secrets
import time
from collections.abc import Iterator

import torch

from hushtorch.cli.printing import note
from hushtorch.cli.train import report
from hushtorch.cli.train.checkpoint import Checkpoint
from hushtorch.cli.train.items import Items
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.loop import Loop, Position, Score
from hushtorch.cli.train.parties import Parties
from hushtorch.cli.train.release import release
from hushtorch.cli.train.report import Results
from hushtorch.errors import PrivacyError, RangeError, WorkerError


def run_epochs(
    job: Job,
    parties: Parties,
    loop: Loop,
    first_loss: float,
    results: Results,
    afterwards: contextlib.ExitStack,
) -> None:
    settings = job.settings
    optimizer = torch.optim.SGD(job.model.parameters(), settings.lr, settings.momentum)
    name = settings.checkpoint or f"unnamed-{secrets.token_hex(4)}"
    checkpoint = Checkpoint(name, job, parties, optimizer)
    position = checkpoint.start() if settings.checkpoint else Position.first(settings.seed)
    if job.test and settings.predictions and position.epochs == settings.epochs:
        results.last_test = loop.evaluate(job.test, "Test", keeps_predictions=True)
    while position.epochs < settings.epochs:
        with _advising(job, f"in epoch {position.epochs + 1}", settings.checkpoint):
            _run_epoch(job, loop, checkpoint, position, first_loss, results)
    if settings.is_private and not settings.checkpoint:
        afterwards.enter_context(_kept_meanwhile(checkpoint, position))
    with _advising(job, "at the results", name if settings.is_private else settings.checkpoint):
        release(job, position, first_loss, results)
    if settings.is_private:
        print()
        pairs = itertools.zip_longest(results.curves.loss, results.curves.accuracy)
        for epoch, (loss, accuracy) in enumerate(pairs, 1):
            report.print_epoch(epoch, loss, accuracy, None)


def _run_epoch(
    job: Job,
    loop: Loop,
    checkpoint: Checkpoint,
    position: Position,
    first_loss: float,
    results: Results,
) -> None:
    assert job.train
    settings, started = job.settings, time.perf_counter()
    loop.train(job.train, checkpoint.optimizer, position, first_loss, checkpoint.write)
    if job.test:
        keeps_predictions = bool(settings.predictions) and position.epochs == settings.epochs
        results.last_test = loop.evaluate(job.test, "Test", keeps_predictions)
        assert results.last_test.right is not None
        position.rights.append(results.last_test.right)
    if settings.checkpoint:
        checkpoint.write(position)
    loss, accuracy = (
        mean_of(position.losses[-1], job.train),
        mean_of(results.last_test.right, job.test),
    )
    report.print_epoch(position.epochs, loss, accuracy, time.perf_counter() - started)


def mean_of(score: Score | None, items: Items | None) -> float | None:
    return score / len(items) if items and isinstance(score, float) else None


@contextlib.contextmanager
def _kept_meanwhile(checkpoint: Checkpoint, position: Position) -> Iterator[None]:
    """So that a run is not lost if an owner refuses, or is away."""
    checkpoint.write(position)
    note(f"Until its results are written, the holders keep this run as {checkpoint.name!r}.")
    try:
        yield
    except RangeError:  # A run that diverged is not worth its room.
        checkpoint.delete()
        raise
    checkpoint.delete()


@contextlib.contextmanager
def _advising(job: Job, place: str, checkpoint: str | None) -> Iterator[None]:
    try:
        yield
    except RangeError as error:
        other_loss = ", pass --loss cross-entropy" if job.loss == "mse" else ""
        other_data = "" if job.scale else ", or standardise the data"
        raise RangeError(
            f"stopped {place}: {error}\nLower --lr{other_loss}{other_data}."
        ) from error
    except (WorkerError, PrivacyError) as error:
        if checkpoint:
            error.args = (f"{error}\nTo go on, run it with --checkpoint {checkpoint} --resume.",)
        raise
