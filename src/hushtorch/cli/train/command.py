"""`hushtorch train` and `hushtorch infer`, which is the same but for the epochs."""

import argparse
import contextlib
import secrets
import time
from collections.abc import Iterator, Sequence, Sized
from pathlib import Path
from typing import Any

import torch

from hushtorch.cli.options import flag, given
from hushtorch.cli.printing import note, warnings_as_lines
from hushtorch.cli.train import report, sources, through_fit, trial, units
from hushtorch.cli.train.job import Job, prepare
from hushtorch.cli.train.monitor import CostMonitor
from hushtorch.cli.train.settings import TrainFlags
from hushtorch.deployment.connection import Cluster, connect
from hushtorch.errors import PrivacyError, UsageError, WorkerError
from hushtorch.extras import require_extra
from hushtorch.runtime.coordinator.purpose import stating
from hushtorch.tensors.remote.movement import get
from hushtorch.tensors.remote.search import borrow
from hushtorch.training.checkpoint import Checkpointer, LoopState
from hushtorch.training.checks import DataChecks
from hushtorch.training.loop import Loop
from hushtorch.training.placement import Placement
from hushtorch.training.samples import digest
from hushtorch.training.table_data import TableDataset
from hushtorch.workers import VirtualWorker, Worker, local_cluster

_LASTING = (
    *("batch_size", "lr", "momentum", "optimizer", "class_weight", "seed", "precision_bits"),
    *("hosted", "join"),
)
"""The flags that a resumed run must have as they were."""


def run(options: argparse.Namespace) -> None:
    require_extra("train", "tqdm")
    flags = TrainFlags.of(options)
    with warnings_as_lines(), contextlib.ExitStack() as stack:
        cluster = _open_cluster(flags, stack) if flags.cluster else None
        command = "train" if flags.train else "infer"
        stack.enter_context(stating(f"hushtorch {command} --model {Path(flags.model).name}"[:200]))
        job = prepare(flags, cluster)
        units.choose(job)
        if uses_fit := sources.goes_through_fit(flags, cluster):
            through_fit.check(job)
        else:
            trial.try_model(job)
        report.print_plan(job)
        if flags.test and not flags.train:
            (clear := _loop(job, Placement())).test("In the clear")
            job.in_the_clear = clear.record(0)

        placement = _start_workers(flags, cluster, stack)
        if cluster and flags.hosted_weights:
            owner, tag = flags.hosted_weights
            get(placement.put(borrow(job.model, cluster[owner], tag)))
        if uses_fit:
            return through_fit.run(job, placement)
        placement.put(job.model)
        if job.hosted:
            job.hosted._share(job.sets, placement)
            units.apply(job, placement)
        units.follow_checkpoint(job, placement)
        job.weigh_classes(placement)
        loop = _loop(job, placement)
        if flags.train:
            predictions = _train(job, loop, stack)
        else:
            loop.test("Inference")
            predictions = _reveal(job, loop)
        return report.finish(job, loop, predictions)


def _open_cluster(flags: TrainFlags, stack: contextlib.ExitStack) -> Cluster:
    """Connects, and sets --holders to what the cluster file names."""
    cluster = stack.enter_context(connect(flags.cluster))
    count = len(Placement.on(cluster, flags.cluster).holders)
    if flags.holders not in (2, count):
        raise UsageError(f"{flags.cluster} names {count} holders: leave --holders out")
    flags.holders = count
    flags.check()
    return cluster


def _start_workers(
    flags: TrainFlags, cluster: Cluster | None, stack: contextlib.ExitStack
) -> Placement:
    if not flags.is_shared:
        return Placement(None if flags.public else flags.precision_bits)
    if cluster:
        return Placement(flags.precision_bits, cluster.holders, cluster.dealer, flags.protocol)
    ids = ["dealer", *(f"holder{number + 1}" for number in range(flags.holders))]
    device, link = flags.device or "cpu", given(flags, "latency_ms", "bandwidth_mbps")
    workers: Sequence[Worker]
    if flags.virtual:
        workers = [VirtualWorker(id=each, device=device) for each in ids]
    else:
        workers = stack.enter_context(local_cluster(*ids, device=device, **link))
    return Placement(flags.precision_bits, workers[1:], workers[0], flags.protocol)


def _loop(job: Job, placement: Placement) -> Loop:
    flags = job.flags
    preprocesses = flags.preprocess and bool(placement.holders)
    other_loss = ", pass --loss cross-entropy" if job.loss == "mse" and job.classes else ""
    other_data = "" if job.standardised else ", or standardise the data"
    return Loop(
        model=job.model,
        placement=placement,
        train_set=job.train,
        test_set=job.test,
        loss=job.summed_loss,
        classify=None if job.is_regression else lambda scores: scores.argmax(1),
        measures_test_loss=job.is_regression,
        measures_auc=job.measures_auc,
        batch_size=flags.batch_size,
        test_batch_size=flags.test_batch_size,
        state=LoopState.first(flags.seed),
        reveals=not flags.is_private,
        interval=flags.log_interval,
        first_loss=job.first_loss,
        advice=f"Lower --lr{other_loss}{other_data}.",
        keeps_predictions=bool(flags.predictions),
        training=CostMonitor(flags, preprocesses),
        testing=CostMonitor(flags, preprocesses),
    )


def _train(job: Job, loop: Loop, stack: contextlib.ExitStack) -> list[Any]:
    flags, name = job.flags, job.flags.checkpoint or f"unnamed-{secrets.token_hex(4)}"
    optimizer = flags.new_optimizer(job.model)
    settings = {each: getattr(flags, each) for each in _LASTING}
    table = job.hosted if isinstance(job.hosted, TableDataset) else None
    settings["label"] = table and table.label
    checkpointer = Checkpointer(
        name=name,
        every=flags.checkpoint_every,
        holders=loop.placement.holders,
        model=job.model,
        optimizer=optimizer,
        settings=settings | {"loss": job.loss, "no_standardise": not job.standardised},
        data=job.digest or digest(job.sets, job.classes, job.columns),
        rows=table and table.rows_to_save,
        spell=lambda each, value=True: flag(each) + f" {value}" * (value is not True),
    )
    if flags.checkpoint and (state := checkpointer.start(flags.resume, flags.epochs)):
        batches = f" and {state.batches} batches" if state.batches else ""
        note(f"Resuming {name!r} after {state.epochs} epochs{batches}.")
        loop.state = state
    elif flags.resume:
        note(f"The holders have no checkpoint {name!r}, so this run starts afresh.")
    with _naming_checkpoint(flags.checkpoint):
        started = time.perf_counter()
        for record in loop.train(optimizer, flags.epochs, flags.checkpoint and checkpointer):
            report.print_epoch(job, record, time.perf_counter() - started)
            started = time.perf_counter()
    if flags.is_private and not flags.checkpoint:
        stack.enter_context(checkpointer.kept_meanwhile(loop.state))
        note(f"Until its results are written, the holders keep this run as {name!r}.")
    with _naming_checkpoint(name if flags.is_private else flags.checkpoint):
        predictions = _reveal(job, loop)
    if flags.is_private:
        print()
        for record in loop.history():
            report.print_epoch(job, record, None)
    return predictions


def _reveal(job: Job, loop: Loop) -> list[Any]:
    """Reveals the scores, and with --save the model. It returns any predictions."""
    flags, state, wanted = job.flags, loop.state, {}
    predicted = "each item's prediction" if job.is_regression else "each item's class"
    if loop.predictions:
        wanted[predicted] = torch.cat(loop.predictions)
    wanted |= units.secrets(job)
    checks = job.hosted.checks if isinstance(job.hosted, TableDataset) else DataChecks()
    sums: dict[str, Sized] = {
        "each epoch's loss": state.losses,
        "each test's loss": state.test_losses,
        "the counts of right answers": state.rights,
        "each test's AUC": state.aucs,
        "whether the labels are usable": checks.passed,
    }
    asked = [f"{what} [{len(each)}]" for what, each in sums.items() if each]
    asked += [f"{what} {[*each.shape]}" for what, each in wanted.items()]
    if flags.is_private and (asked := asked + ["the weights"] * bool(flags.save)):
        note(f"Asking for: {', '.join(asked)}.")
        note("Each owner who must agree runs `hushtorch approve`.")
    revealed = loop.reveal(*wanted.values(), *[job.model] * bool(flags.save), checks=checks)
    units.take_revealed(job, shown := dict(zip(wanted, revealed, strict=False)))
    if not loop.predictions:
        return []
    targets = job.scalers.get("targets")
    return (targets.inverse(shown[predicted]) if targets else shown[predicted]).flatten().tolist()


@contextlib.contextmanager
def _naming_checkpoint(checkpoint: str | None) -> Iterator[None]:
    try:
        yield
    except (WorkerError, PrivacyError) as error:
        if checkpoint:
            error.args = (f"{error}\nTo go on, run it with --checkpoint {checkpoint} --resume.",)
        raise
