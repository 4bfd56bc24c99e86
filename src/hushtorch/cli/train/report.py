"""The results of `train` and `infer`, as text and as JSON."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from hushtorch.cli.curves import Curves
from hushtorch.cli.printing import print_line
from hushtorch.cli.recipes import shape_text
from hushtorch.cli.train.costs import Costs
from hushtorch.cli.train.job import Job
from hushtorch.cli.train.loop import Evaluation
from hushtorch.cli.train.settings import Settings
from hushtorch.outputs import writing
from hushtorch.wording import counted

FORMAT_VERSION = 1
_GENERAL_SETTINGS = ("model", "load", "dataset", "hosted", "mode")
_TRAINING_SETTINGS = ("batch_size", "epochs", "lr", "momentum")
_SHARING_SETTINGS = ("protocol", "holders", "preprocess", "latency_ms", "bandwidth_mbps")


@dataclass
class Results:
    training: Costs
    testing: Costs
    curves: Curves = field(default_factory=Curves)
    last_test: Evaluation = field(default_factory=Evaluation)
    accuracy: float | None = None
    clear_accuracy: float | None = None
    predictions: list[int] = field(default_factory=list)


def print_plan(job: Job, owners: str | None) -> None:
    settings, items = job.settings, job.train or job.test
    assert items
    sizes = [(job.train, "train on"), (job.test, "test" if settings.train else "classify")]
    parameters = sum(each.numel() for each in job.model.parameters())
    print_line("Model", f"{settings.model}, with {parameters:,} parameters")
    print_line(
        "Data",
        f"{settings.source}: inputs of {shape_text(items.shape)}, {len(job.classes):,} classes, "
        + ", ".join(f"{counted(len(each), 'item')} to {verb}" for each, verb in sizes if each),
    )
    if owners:
        print_line("Owners", owners)
    if settings.train:
        print_line(
            "Training",
            f"{job.loss}, SGD at {settings.lr} with momentum {settings.momentum}, "
            f"batches of {settings.batch_size}",
        )
    print_line("Numbers", _describe_mode(settings))


def print_epoch(
    number: int, loss: float | None, accuracy: float | None, seconds: float | None
) -> None:
    parts = [
        "results still secret" if loss is None else f"loss {loss:.4f}",
        None if accuracy is None else f"test accuracy {accuracy:.2%}",
        None if seconds is None else f"{seconds:,.1f} s",
    ]
    print_line(f"Epoch {number}", ", ".join(filter(None, parts)))


def print_results(job: Job, results: Results) -> None:
    print()
    if job.test and (accuracy := results.accuracy) is not None:
        text = f"{accuracy:.2%} ({round(accuracy * len(job.test)):,} of {len(job.test):,})"
        if results.clear_accuracy is not None:
            text += f"; {results.clear_accuracy:.2%} in the clear"
        print_line("Accuracy", text)
    for title, costs in [("Training", results.training), ("Inference", results.testing)]:
        if costs.items:
            for line, text in enumerate(_describe_costs(costs, job.settings)):
                print_line("" if line else title, text)


def write_json(job: Job, results: Results, path: Path) -> None:
    """Every key is always there, and is null where it does not apply."""
    settings = job.settings
    document = {
        "format_version": FORMAT_VERSION,
        "command": "train" if settings.train else "infer",
        "settings": {
            **{name: getattr(settings, name) for name in _GENERAL_SETTINGS},
            "precision_bits": None if settings.public else settings.precision_bits,
            **_some_settings(settings, _SHARING_SETTINGS, settings.is_shared),
            **_some_settings(settings, _TRAINING_SETTINGS, settings.train),
            "loss": job.loss if settings.train else None,
            "test_batch_size": settings.test_batch_size,
            "seed": settings.seed,
        },
        "classes": job.classes,
        "train_items": len(job.train or ()),
        "test_items": len(job.test or ()),
        "loss_by_epoch": results.curves.loss,
        "accuracy_by_epoch": results.curves.accuracy,
        "accuracy": results.accuracy,
        "clear_accuracy": results.clear_accuracy,
        "training": _costs_as_json(results.training),
        "inference": _costs_as_json(results.testing),
    }
    with writing(path):
        path.write_text(json.dumps(document, indent=2) + "\n")


def _some_settings(settings: Settings, names: tuple[str, ...], apply: bool) -> dict[str, object]:
    return {name: getattr(settings, name) if apply else None for name in names}


def _costs_as_json(costs: Costs) -> dict[str, float | None] | None:
    if not (items := costs.items):
        return None
    return {
        "items": items,
        "batches": len(costs.sizes),
        "seconds_per_item": costs.seconds / items,
        "online_seconds_per_item": sum(costs.online) / items if costs.deals_ahead else None,
        "offline_seconds_per_item": sum(costs.offline) / items if costs.deals_ahead else None,
        "holder_bytes_per_item": costs.sent.bytes / items,
        "dealer_bytes_per_item": costs.sent.dealer_bytes / items,
        "coordinator_bytes_per_item": costs.sent.coordinator_bytes / items,
        "rounds_per_batch": costs.sent.rounds / len(costs.sizes),
    }


def _describe_mode(settings: Settings) -> str:
    if settings.public:
        return "floating point, in the clear"
    fixed = f"fixed point with {settings.precision_bits} bits"
    if settings.fp_only:
        return f"{fixed}, in the clear"
    text = f"{fixed}, shared ({settings.protocol}) among {settings.holders} holders with a dealer, "
    if settings.cluster:
        return f"{text}as {settings.cluster} names them"
    text += "all in this process" if settings.virtual else "each a process"
    text += f", on {settings.device}" if settings.device else ""
    text += f", {settings.latency_ms:g} ms apart" if settings.latency_ms else ""
    return text + (f", at {settings.bandwidth_mbps:g} Mbit/s" if settings.bandwidth_mbps else "")


def _describe_costs(costs: Costs, settings: Settings) -> list[str]:
    items, sent = costs.items, costs.sent
    time = f"{_duration(costs.seconds / items)} an item"
    if not settings.is_shared:
        return [time]
    if costs.deals_ahead:
        online, offline = (_duration(sum(each) / items) for each in (costs.online, costs.offline))
        time = f"{online} an item online, and {offline} offline"
    else:
        time += ", with the dealing live and inside that time (--preprocess parts them)"
    lines = [
        time,
        f"{_size(sent.bytes / items)} an item among the holders, "
        f"and {_size(sent.dealer_bytes / items)} from the dealer",
        f"{sent.rounds / len(costs.sizes):,.0f} rounds a batch",
    ]
    if settings.comm_info:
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
