"""`hushtorch train` and `hushtorch infer`, which is the same but for the epochs."""

import argparse
import contextlib
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from hushtorch.cli import report
from hushtorch.cli.curves import plot, plot_inference
from hushtorch.cli.items import Items
from hushtorch.cli.job import Job, prepare
from hushtorch.cli.loop import Loop
from hushtorch.cli.parties import hiding, in_the_clear, reveal
from hushtorch.cli.progress import note
from hushtorch.cli.report import Results
from hushtorch.cli.settings import Settings
from hushtorch.cli.trial import try_inference, try_training
from hushtorch.errors import RangeError, RangeWarning
from hushtorch.extras import require_extra
from hushtorch.outputs import write_table
from hushtorch.zoo import save_weights


def run(options: argparse.Namespace) -> None:
    require_extra("train", "tqdm")
    settings = Settings.of(options)
    job = prepare(settings)
    with _one_range_warning():
        first_loss = try_training(job, job.train) if job.train else 0
        if job.test:
            try_inference(job, job.test)
        report.print_plan(job)
        clear_accuracy = _clear_accuracy(job)
        with hiding(settings) as hide:
            hide(job.model)
            loop = Loop(job, hide, settings.preprocess)
            results = Results(loop.training, loop.testing, clear_accuracy=clear_accuracy)
            if job.train:
                _train(job, job.train, loop, first_loss, results)
            elif job.test:
                results.last_test = loop.evaluate(job.test, "Inference", bool(settings.predictions))
            if settings.save:
                job.model.zero_grad()  # Or the gradients would be revealed with the weights.
                reveal(job.model)
    report.print_results(job, results)
    _write_files(job, results)


def _train(job: Job, items: Items, loop: Loop, first_loss: float, results: Results) -> None:
    settings, curves = job.settings, results.curves
    optimizer = torch.optim.SGD(job.model.parameters(), settings.lr, settings.momentum)
    for epoch in range(1, settings.epochs + 1):
        started, title = time.perf_counter(), f"Epoch {epoch}/{settings.epochs}"
        try:
            curves.loss.append(loop.train(items, optimizer, title, first_loss))
            if job.test:
                keeps_predictions = bool(settings.predictions) and epoch == settings.epochs
                results.last_test = loop.evaluate(job.test, "Test", keeps_predictions)
        except RangeError as error:
            other_loss = ", pass --loss cross-entropy" if job.loss == "mse" else ""
            raise RangeError(
                f"stopped in epoch {epoch}: {error}\n"
                f"Lower --lr{other_loss}, or standardise the data."
            ) from error
        if results.last_test.accuracy is not None:
            curves.accuracy.append(results.last_test.accuracy)
        report.print_epoch(epoch, curves, time.perf_counter() - started)


def _clear_accuracy(job: Job) -> float | None:
    if job.train or not (job.settings.test and job.test):
        return None
    loop = Loop(job, in_the_clear, deals_ahead=False)
    return loop.evaluate(job.test, "In the clear", keeps_predictions=False).accuracy


def _write_files(job: Job, results: Results) -> None:
    settings = job.settings
    if settings.save:  # First, as it took the longest to make.
        save_weights(job.model, settings.save, classes=job.classes, columns=job.columns)
        report.print_written("Weights", settings.save)
    if settings.predictions and job.test:
        names = [job.classes[number] for number in results.last_test.predictions]
        _write_predictions(job.test, names, settings.predictions)
        report.print_written("Predictions", settings.predictions)
    if settings.json:
        report.write_json(job, results, settings.json)
        report.print_written("Results", settings.json)
    if settings.plot:
        _plot(job, results, settings.plot)
        report.print_written("Plot", settings.plot)


def _write_predictions(items: Items, names: list[str], path: Path) -> None:
    rows = items.rows.tolist()
    columns: dict[str, Sequence[object]] = {
        "item": [row + 1 for row in rows],
        "source": [items.examples.place(row) for row in rows],
        "prediction": names,
    }
    if labels := items.label_names:
        columns["label"] = labels
    write_table(path, [*columns], zip(*columns.values(), strict=True))


def _plot(job: Job, results: Results, path: Path) -> None:
    if job.train:
        plot({job.settings.model: results.curves}, path)
        return
    costs = results.testing
    parts = {"online": costs.online, "offline": costs.offline}
    per_item = {
        name: [each / size for each, size in zip(seconds, costs.sizes, strict=True)]
        for name, seconds in (parts if costs.deals_ahead else {"total": costs.online}).items()
    }
    plot_inference(per_item, results.last_test.accuracy_after, path)


@contextlib.contextmanager
def _one_range_warning() -> Iterator[None]:
    """Large values would else bring a warning with each batch, in the library's terms."""
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: object) -> None:
        if category is not RangeWarning:
            return show_others(message, category, *place)  # type: ignore[arg-type]
        warnings.simplefilter("ignore", RangeWarning)
        return note(
            "Warning: some inputs or weights are so large that their squares would overflow. "
            "If they are inputs, standardise them or lower --precision-bits."
        )

    with warnings.catch_warnings(action="always", category=RangeWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield
