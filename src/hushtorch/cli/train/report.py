"""The results of `train` and `infer`: as text, and in the files that the flags name."""

import collections
import json
import math
from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from hushtorch.cli.curves import plot, plot_inference
from hushtorch.cli.options import LABEL_HINT
from hushtorch.cli.printing import print_line, print_written
from hushtorch.cli.train import units
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.monitor import CostMonitor
from hushtorch.cli.train.settings import TrainFlags
from hushtorch.cli.user_code import shape_text
from hushtorch.outputs import write_table, writing
from hushtorch.training.hosted import HostedDataset
from hushtorch.training.loop import EpochRecord, Loop
from hushtorch.training.result import FitResult
from hushtorch.training.samples import BatchSource
from hushtorch.training.stand_ins import by_source
from hushtorch.wording import counted, listed
from hushtorch.zoo import save_weights

FORMAT_VERSION = 1
_TRAINING_SETTINGS = ("batch_size", "epochs", "lr", "momentum", "optimizer", "class_weight")
_SHARING_SETTINGS = ("protocol", "holders", "preprocess", "latency_ms", "bandwidth_mbps")


def print_plan(job: Job) -> None:
    flags, items = job.flags, job.sets[0]
    verb = "predict for" if job.is_regression else "classify"
    sizes = [(job.train, "train on"), (job.test, "test" if flags.train else verb)]
    parameters = sum(each.numel() for each in job.model.parameters())
    outputs = "a number to predict" if job.is_regression else f"{len(job.classes):,} classes"
    print_line("Model", f"{flags.model}, with {parameters:,} parameters")
    print_line(
        "Data",
        f"{flags.source}: inputs of {shape_text(items.shape)}, {outputs}, "
        + ", ".join(f"{counted(len(each), 'item')} to {verb}" for each, verb in sizes if each),
    )
    if job.label:
        print_line("Label", job.label + LABEL_HINT * (not flags.label))
    if job.encoding and job.columns:
        how = " under encryption" * bool(job.hosted)
        scaled = f"; standardised{how}" * ("inputs" in job.standardised)
        print_line("Columns", listed(job.encoding.columns) + scaled)
    if isinstance(job.hosted, HostedDataset):
        sizes_by_owner = collections.Counter[str]()
        for owner, size in [each for noise in by_source(job.sets) for each in noise.sizes]:
            sizes_by_owner[owner] += size
        owners = (f"{owner} with {size:,} items" for owner, size in sizes_by_owner.items())
        print_line("Owners", ", ".join(owners))
    if flags.train:
        optimizer = f"{flags.optimizer or 'SGD'} at {flags.lr}"
        optimizer += "" if flags.optimizer else f" with momentum {flags.momentum}"
        print_line("Training", f"{job.loss}, {optimizer}, batches of {flags.batch_size}")
    print_line("Numbers", _describe_mode(flags))


def print_epoch(job: Job, record: EpochRecord, seconds: float | None) -> None:
    parts = [
        "results still secret" if record.loss is None else f"loss {record.loss:.4f}",
        None if record.accuracy is None else f"test accuracy {record.accuracy:.2%}",
        None if record.auc is None else f"AUC {_area(record.auc)}",
        None if (error := _rmse(job, record)) is None else f"test RMSE {error:,.6g}",
        None if seconds is None else f"{seconds:,.1f} s",
    ]
    print_line(f"Epoch {record.epoch}", ", ".join(filter(None, parts)))


def _area(auc: float) -> str:
    return "undefined, as the test set has one class" if math.isnan(auc) else f"{auc:.4f}"


def _rmse(job: Job, record: EpochRecord | None) -> float | None:
    """The root of the mean squared error, in the label's own unit."""
    if record is None or record.test_loss is None:
        return None
    targets = job.scalers.get("targets")
    return math.sqrt(max(record.test_loss, 0)) * (float(targets.deviation) if targets else 1)


def _print_scores(job: Job, last: EpochRecord) -> None:
    clear, test = job.in_the_clear, job.test
    if test and last.accuracy is not None:
        right = f" ({round(last.accuracy * len(test)):,} of {len(test):,})" * (test.mask is None)
        right = ", with noise" if job.flags.epsilon else right
        beside = (
            f"; {clear.accuracy:.2%} in the clear" if clear and clear.accuracy is not None else ""
        )
        print_line("Accuracy", f"{last.accuracy:.2%}{right}{beside}")
    if last.auc is not None:
        how = ", the mean of each class against the rest" * (len(job.classes) > 2)
        print_line("AUC", _area(last.auc) + how * (not math.isnan(last.auc)))
    if (error := _rmse(job, last)) is not None:
        beside = f"; {_rmse(job, clear):,.6g} in the clear" if clear else ""
        beside += ", with noise" * bool(job.flags.epsilon)
        print_line("RMSE", f"{error:,.6g}{beside}")


def finish(job: Job, loop: Loop, predictions: list[Any]) -> None:
    flags, last = job.flags, loop.record(loop.state.epochs)
    training, testing = cast(CostMonitor, loop.training), cast(CostMonitor, loop.testing)
    print()
    _print_scores(job, last)
    if job.test and last.accuracy is not None:
        testing.accuracy_after.setdefault(len(job.test), last.accuracy)
    costs = {"training": _costs(training), "inference": _costs(testing)}
    for (title, each), monitor in zip(costs.items(), (training, testing), strict=True):
        for line, text in enumerate(_describe_costs(each, monitor, flags) if each else ()):
            print_line("" if line else title.capitalize(), text)

    if flags.save:  # First, as it took the longest to make.
        _write_weights(job)
    if flags.predictions and job.test:
        _write_predictions(job, job.test, predictions)
    if flags.json:
        _write_json(job, loop.history(), last, costs)
    if flags.plot:
        if job.train:
            plot({flags.model: loop.history()}, flags.plot)
        else:
            parts = {"online": testing.online, "offline": testing.offline}
            seconds = parts if testing.offline else {"total": testing.online}
            plot_inference(seconds, testing.sizes, testing.accuracy_after, flags.plot)
        print_written("Plot", flags.plot)


def finish_fit(job: Job, result: FitResult, means: Tensor | None) -> None:
    """For a run that went through `fit`, which measures no costs."""
    flags, history = job.flags, result.history
    print()
    if privacy := flags.privacy:
        print_line(
            "Privacy",
            f"epsilon {result.epsilon:.3g} at delta {privacy.delta:g}; gradients clipped to "
            f"{privacy.clip:g}, with noise of {result.noise_multiplier:.3g} times that",
        )
    for record in () if privacy else history:
        print_epoch(job, record, None)
    _print_scores(job, history[-1])
    if flags.save:
        _write_weights(job, means)
    if flags.json:
        _write_json(job, history, history[-1], dict.fromkeys(("training", "inference")), result)
    if flags.plot:
        plot({flags.model: history}, flags.plot)
        print_written("Plot", flags.plot)


def _write_weights(job: Job, means: Tensor | None = None) -> None:
    flags = job.flags
    scaling = units.fold(job, means)
    save_weights(
        job.model,
        flags.save,
        classes=job.classes or None,
        columns=job.columns,
        encoding=job.encoding,
        task="regression" if job.is_regression else "classification",
        scaling=scaling,
    )
    print_written("Weights", flags.save)
    if job.columns:
        print_line("Its inputs", listed(job.columns))


def _write_predictions(job: Job, items: BatchSource, predictions: list[Any]) -> None:
    assert items.examples
    rows = items.rows.tolist()
    columns: dict[str, Sequence[object]] = {
        "item": [row + 1 for row in rows],
        "source": [items.examples.place(row) for row in rows],
        "prediction": [job.classes[each] for each in predictions] if job.classes else predictions,
    }
    if labels := job.test_labels:
        columns["label"] = labels if job.classes else [*map(float, labels)]
    write_table(job.flags.predictions, [*columns], zip(*columns.values(), strict=True))
    print_written("Predictions", job.flags.predictions)


def _write_json(
    job: Job,
    history: list[EpochRecord],
    last: EpochRecord,
    costs: dict[str, Any],
    result: FitResult | None = None,
) -> None:
    """Every key but "privacy" is always there, and is null where it does not apply."""
    flags = job.flags

    def settings(names: Sequence[str], apply: bool = True) -> dict[str, object]:
        return {name: getattr(flags, name) if apply else None for name in names}

    document = {
        "format_version": FORMAT_VERSION,
        "command": "train" if flags.train else "infer",
        "settings": {
            **settings(["model", "load", "dataset", "hosted", "join", "mode"]),
            **settings(["precision_bits"], not flags.public),
            **settings(_SHARING_SETTINGS, flags.is_shared),
            **settings(_TRAINING_SETTINGS, flags.train),
            "loss": job.loss if flags.train else None,
            **settings(["test_batch_size", "seed"]),
        },
        "task": "regression" if job.is_regression else "classification",
        "label": job.label,
        "classes": job.classes,
        "train_items": len(job.train or ()),
        "test_items": len(job.test or ()),
        "loss_by_epoch": [each.loss for each in history],
        "accuracy_by_epoch": [each.accuracy for each in history if each.accuracy is not None],
        "accuracy": last.accuracy,
        "clear_accuracy": job.in_the_clear and job.in_the_clear.accuracy,
        "auc": None if last.auc is None or math.isnan(last.auc) else last.auc,
        "rmse": _rmse(job, last),
        **costs,
    }
    if result and flags.privacy:
        spent = {"epsilon": result.epsilon, "noise_multiplier": result.noise_multiplier}
        document["privacy"] = vars(flags.privacy) | spent
    with writing(flags.json):
        flags.json.write_text(json.dumps(document, indent=2) + "\n")
    print_written("Results", flags.json)


def _costs(monitor: CostMonitor) -> dict[str, Any] | None:
    if not (items := sum(monitor.sizes)):
        return None
    online, offline, sent = sum(monitor.online) / items, sum(monitor.offline) / items, monitor.sent
    return {
        "items": items,
        "batches": len(monitor.sizes),
        "seconds_per_item": online + offline,
        "online_seconds_per_item": online if monitor.offline else None,
        "offline_seconds_per_item": offline if monitor.offline else None,
        "holder_bytes_per_item": sent.bytes / items,
        "dealer_bytes_per_item": sent.dealer_bytes / items,
        "coordinator_bytes_per_item": sent.coordinator_bytes / items,
        "rounds_per_batch": sent.rounds / len(monitor.sizes),
    }


def _describe_mode(flags: TrainFlags) -> str:
    if flags.public:
        return "floating point, in the clear"
    fixed = f"fixed point with {flags.precision_bits} bits"
    if flags.fp_only:
        return f"{fixed}, in the clear"
    text = f"{fixed}, shared ({flags.protocol}) among {flags.holders} holders with a dealer, "
    if flags.cluster:
        return f"{text}as {flags.cluster} names them"
    text += "all in this process" if flags.virtual else "each a process"
    text += f", on {flags.device}" if flags.device else ""
    text += f", {flags.latency_ms:g} ms apart" if flags.latency_ms else ""
    return text + (f", at {flags.bandwidth_mbps:g} Mbit/s" if flags.bandwidth_mbps else "")


def _describe_costs(costs: dict[str, Any], monitor: CostMonitor, flags: TrainFlags) -> list[str]:
    time, sent = f"{_duration(costs['seconds_per_item'])} an item", monitor.sent
    if not flags.is_shared:
        return [time]
    if flags.preprocess:
        online, offline = costs["online_seconds_per_item"], costs["offline_seconds_per_item"]
        time = f"{_duration(online)} an item online, and {_duration(offline)} offline"
    else:
        time += ", which includes the dealer's work (--preprocess times that apart)"
    lines = [
        time,
        f"{_size(costs['holder_bytes_per_item'])} an item among the holders, "
        f"and {_size(costs['dealer_bytes_per_item'])} from the dealer",
        f"{costs['rounds_per_batch']:,.0f} rounds a batch",
    ]
    if flags.comm_info:
        lines.append(
            f"in all: {_size(sent.bytes)} among the holders, {_size(sent.dealer_bytes)} from the "
            f"dealer, {_size(sent.coordinator_bytes)} to and from this script, "
            f"{sent.rounds:,} rounds"
        )
    return lines


def _duration(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def _size(count: float) -> str:
    return f"{count / 1e6:,.2f} MB" if count >= 1e6 else f"{count / 1e3:,.2f} kB"
