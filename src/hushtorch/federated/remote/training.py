"""`train`: a federated run whose clients are workers, each with its own data."""

import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from hushtorch.accounting import Privacy
from hushtorch.errors import DataWarning, PrivacyError, UsageError
from hushtorch.federated.aggregation.secure import SecureAggregation
from hushtorch.federated.algorithms import Algorithm
from hushtorch.federated.client_data import Collate
from hushtorch.federated.clock import Clock
from hushtorch.federated.compression import Compressor
from hushtorch.federated.history import Record, Result, RunRefused
from hushtorch.federated.local.dp_sgd import require_no_batch_norm
from hushtorch.federated.local.flat import FlatModel
from hushtorch.federated.local.passes import Loss
from hushtorch.federated.local.personal import LayerSplit
from hushtorch.federated.local.scoring import Accuracy
from hushtorch.federated.local.trainer import OptimizerFactory
from hushtorch.federated.model_copies import view_of
from hushtorch.federated.named_metrics import MetricsOption, metrics_by_name
from hushtorch.federated.remote.asynchronous import AsyncRound, AsyncServer
from hushtorch.federated.remote.dispatcher import DEFAULT_DEADLINE, Dispatcher
from hushtorch.federated.remote.matching import common_names
from hushtorch.federated.remote.round import RemoteRound, RemoteServer
from hushtorch.federated.remote.run_setup import options_of, setup_of
from hushtorch.federated.remote.wire import Names
from hushtorch.federated.rescale import set_ranges, warn_of_raw_units
from hushtorch.federated.settings import RunSettings
from hushtorch.federated.training_loop import Evaluate, RoundLoop, require_plain, result_of
from hushtorch.runtime.coordinator.directory import Party, WorkerPool
from hushtorch.runtime.transport.messages import WorkerId
from hushtorch.wording import all_of, counted


def train(
    model: nn.Module,
    workers: WorkerPool | Iterable[Party],
    algorithm: Algorithm | None = None,
    *,
    data: str,
    rounds: int,
    model_name: str | None = None,
    columns: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    deadline: float | None = DEFAULT_DEADLINE,
    quorum: int | None = None,
    clients_per_round: int | None = None,
    epochs: int = 1,
    batch_size: int | None = 10,
    minibatch: float | None = None,
    lr: float | Callable[[int], float] = 0.01,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    accuracy: Accuracy | None = None,
    seed: int = 0,
    secure: SecureAggregation | None = None,
    privacy: Privacy | None = None,
    eval_every: int | None = None,
    eval_sets: Sequence[str] | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    on_round: Callable[[Record], object] | None = None,
    local: Sequence[str] | None = None,
    metrics: MetricsOption | None = None,
    evaluate: Evaluate | None = None,
    compress: Compressor | None = None,
    collate_fn: Collate | None = None,
    clock: Clock | None = None,
) -> Result:
    """Trains a copy of the model on data that stays with its owners' workers.

    Args:
        model: Gives the initial weights. Each owner runs its own code for the same layers.
        workers: What `sy.connect` gives, or some of its workers.
        algorithm: As in `simulate`.
        data: The name or a tag of the data set, as in the owners' configs.
        rounds: As in `simulate`.
        model_name: A key of `models` in their configs. It is needed if they list several.
        columns: The model's inputs, matched by name. By default in the first owner's order.
        classes: The model's outputs, likewise.
        deadline: The seconds that a client has for each exchange. None waits while it is alive.
        quorum: The fewest reports that make a round. By default 1, or the quorum of `secure`.
        clients_per_round: By default all the owners.
        epochs: As in `simulate`.
        batch_size: As in `simulate`.
        minibatch: As in `simulate`.
        lr: As in `simulate`.
        optimizer: As in `simulate`. Only its name and plain settings go to the owners.
        loss: Likewise.
        accuracy: Likewise.
        seed: As in `simulate`. An owner with `min_rows` shuffles by a secret of its own.
        secure: As in `simulate`. The aggregators are workers.
        privacy: Has each owner train with DP-SGD, at this cost to one row for the whole run.
        eval_every: As in `simulate`.
        eval_sets: As in `simulate`. Owners have only "train" and "test". By default none is scored
            in a private run on data with a privacy budget, as scores need approval.
        checkpoint: As in `simulate`.
        resume: As in `simulate`.
        on_round: As in `simulate`.
        local: As in `simulate`. Each owner keeps these layers in its state folder.
        metrics: As in `simulate`, if all the data is open and there is no secure sum. Otherwise
            each owner computes them, by name, and the scores have the mean of their values.
        evaluate: As in `simulate`. It runs in this script.
        compress: As in `simulate`.
        collate_fn: Is refused. An owner names its own in its config.
        clock: Is refused. Workers take real time, which each record has as `seconds`.

    Returns:
        The trained model, a record of each round, and the order of the columns and classes.

    Raises:
        UsageError: If an option is invalid, no worker hosts `data`, or an owner's model differs.
        DataError: If the owners' columns or classes cannot be matched.
        PrivacyError: If an owner's policy refuses the run.
        RunRefused: If it does so in the middle of a private run. The error has the finished rounds.
        WorkerError: If an aggregator is lost, or too few owners are left for the quorum.
    """
    if not isinstance(privacy, Privacy | None):
        raise UsageError(
            "pass privacy=sy.Privacy(epsilon=...), which protects each row. Differential privacy "
            "for a client is for fl.simulate alone: over workers the coordinator sees who was "
            "sampled, so the simulator's epsilon would not hold."
        )
    if collate_fn or clock:
        raise UsageError(
            "an owner runs only its own code, so it names any collate_fn in its config"
            if collate_fn
            else "a clock is for fl.simulate. Workers take real time: see each record's `seconds`."
        )
    require_plain(model, "train")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("the model's lazy layers have no shapes yet: call it once first")
    loop = RoundLoop(rounds, eval_every, checkpoint, resume, on_round, evaluate)
    named = metrics_by_name(metrics, loss)
    dispatcher = Dispatcher(workers, data, deadline)
    if clients_per_round is None:
        clients_per_round = len(dispatcher.workers)
    settings = RunSettings.from_arguments(locals())
    if settings.fedbuff and secure:
        raise PrivacyError(
            "over workers, FedBuff does not go with a secure sum. The aggregators add only reports "
            "on the same weights, or a coordinator could give all but one owner a model whose "
            "update is zero. To go on without slow owners, use FedAvg with deadline= and quorum=."
        )
    with torch.inference_mode(False), torch.no_grad():
        own = view_of(model).cpu()
        dispatcher.names = names = common_names(dispatcher.find_owners(), columns, classes)
        schema = next((e.schema for e in dispatcher.owners.values() if e and e.schema), None)
        set_ranges(own, names.columns, fields := schema.fields if schema else ())
        if privacy:
            require_no_batch_norm(own)
            warn_of_raw_units(own, names.columns, fields)
        else:
            _require_approvers(dispatcher, bool(secure))
        setup = setup_of(flat := FlatModel(own), model_name, settings, accuracy)
        LayerSplit(flat, settings.local)  # A wrong pattern is this script's error, not an owner's.
        is_open = all(each.policy == "open" for each in dispatcher.owners.values() if each)
        options = options_of(settings, named, can_pool=is_open and not secure)
        # This time each owner checks the model against its own, and the run against its limits.
        is_resumed = bool(resume and checkpoint and Path(checkpoint).exists())
        dispatcher.frozen = flat.frozen
        dispatcher.find_owners(setup, is_resumed, options)
        kind = AsyncServer if settings.fedbuff else RemoteServer
        server = kind(settings, flat, dispatcher, setup, options, named)
        dispatcher.configure_sums(server.population.per_round, secure, quorum)
        # A share has 8 bytes for each weight.
        dispatcher.require_room(server.bytes_sent, 8 * server.layers.size)
        if settings.fedbuff and 1 < len(dispatcher.owners) <= settings.fedbuff.buffer:
            warnings.warn(
                f"a buffer of {settings.fedbuff.buffer} waits for all {len(dispatcher.owners)} "
                "owners, so the slowest sets the pace. Give FedBuff a smaller one.",
                DataWarning,
                stacklevel=2,
            )
        if server.population.per_round < (needed := settings.algorithm.fewest_clients):
            raise UsageError(f"{settings.algorithm!r} needs {needed} clients in a round")
        has_test = any(each and each.has_test for each in dispatcher.owners.values())
        present = ["train", "test"] if has_test else ["train"]
        server.eval_sets = settings.sets_to_score(eval_sets, present)
        if privacy and dispatcher.budgets and eval_sets is None:
            server.eval_sets = []
        elif privacy and server.eval_sets and eval_every != 0:
            dispatcher.warn_of_no_noise("a score")
        try:
            result = loop.run(server, AsyncRound if settings.fedbuff else RemoteRound)
        except PrivacyError as error:
            if not (privacy and (finished := len(server.records[1:]))):
                raise
            message = f"the run stopped after {finished} of {counted(rounds, 'round')}: {error}"
            raise RunRefused(message, _named(result_of(server), names)) from None
    if dispatcher.cluster and dispatcher.has_redialled:
        dispatcher.cluster.rejoin()
    _warn_of_left_out(result.history, dispatcher.owners)
    return _named(result, names)


def _named(result: Result, names: Names) -> Result:
    return replace(result, columns=names.columns or None, classes=names.classes or None)


def _require_approvers(dispatcher: Dispatcher, is_secure: bool) -> None:
    """For a run with no noise. An owner who lets sums leave unasked does not expect requests."""
    if not (budgets := dispatcher.budgets):
        return
    message = (
        f"{all_of([*budgets])} keep{'s' * (len(budgets) == 1)} a privacy budget for "
        f"{dispatcher.data!r}, and this run has no noise. Pass privacy=sy.Privacy(epsilon=...) "
        f"(--epsilon on the command), with an epsilon of at most {min(budgets.values()):g}, or "
        "less if some of the budget is spent."
    )
    owners = [each for owner, each in dispatcher.owners.items() if each and owner in budgets]
    if is_secure and any(each.policy == "aggregate" for each in owners):
        raise PrivacyError(message)
    warnings.warn(message, DataWarning, stacklevel=3)


def _warn_of_left_out(history: Sequence[Record], owners: Collection[WorkerId]) -> None:
    def absent_from(record: Record) -> set[WorkerId]:
        absent = {*(record.stragglers or ()), *(record.dropouts or ()), *(record.rejected or ())}
        return absent | ({*owners} - dict(record.staleness).keys() if record.staleness else set())

    absences = [absent_from(record) for record in history if not record.skipped]
    if absences and (never := [o for o in owners if all(o in absent for absent in absences)]):
        warnings.warn(
            f"the model has learned nothing from {all_of(never)}: in every round the report was "
            "late, missing or withheld. The worker's log says why.",
            DataWarning,
            stacklevel=3,
        )
