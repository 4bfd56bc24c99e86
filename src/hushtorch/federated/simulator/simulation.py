"""`simulate`: a federated run in this process, or in those of `torchrun`."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

from hushtorch.accounting import Privacy
from hushtorch.federated.aggregation.privacy import DifferentialPrivacy
from hushtorch.federated.aggregation.secure import SecureAggregation
from hushtorch.federated.algorithms import Algorithm
from hushtorch.federated.client_data import Collate
from hushtorch.federated.clock import Clock
from hushtorch.federated.compression import Compressor
from hushtorch.federated.history import Record, Result
from hushtorch.federated.local.flat import device_of
from hushtorch.federated.local.passes import Loss
from hushtorch.federated.local.scoring import Accuracy
from hushtorch.federated.local.trainer import OptimizerFactory
from hushtorch.federated.named_metrics import MetricsOption, metrics_by_name
from hushtorch.federated.settings import Attack, RunSettings
from hushtorch.federated.simulator.population import ClientSet
from hushtorch.federated.simulator.round import SimulatedRound
from hushtorch.federated.simulator.server import SimulatedServer
from hushtorch.federated.training_loop import Evaluate, RoundLoop, require_plain
from hushtorch.ranges import require_count
from hushtorch.runtime.devices import keeping_generators


def simulate(
    model: nn.Module,
    clients: ClientSet,
    algorithm: Algorithm | None = None,
    *,
    rounds: int,
    clients_per_round: int = 10,
    epochs: int = 1,
    batch_size: int | None = 10,
    minibatch: float | None = None,
    lr: float | Callable[[int], float] = 0.01,
    optimizer: OptimizerFactory | None = None,
    loss: Loss | None = None,
    accuracy: Accuracy | None = None,
    seed: int = 0,
    stragglers: float = 0.0,
    dropouts: float = 0.0,
    corrupted: float = 0.0,
    attack: str | Attack = "flip",
    secure: SecureAggregation | None = None,
    privacy: Privacy | DifferentialPrivacy | None = None,
    eval_every: int | None = None,
    eval_sets: Sequence[str] | None = None,
    eval_clients: int | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    batched: bool | None = None,
    on_round: Callable[[Record], object] | None = None,
    collate_fn: Collate | None = None,
    local: Sequence[str] | None = None,
    metrics: MetricsOption | None = None,
    evaluate: Evaluate | None = None,
    compress: Compressor | None = None,
    clock: Clock | None = None,
) -> Result:
    """Trains a copy of the model on simulated clients, in this process or under `torchrun`.

    Args:
        model: A plain module. The clients train on its device.
        clients: Maps each client's id to its (x, y), on any device, or to a map-style data set of
            tuples or dicts, which is read a batch at a time. `Clients` adds test sets.
        algorithm: By default FedAvg.
        rounds: How many rounds to run, including any that a checkpoint has.
        clients_per_round: How many clients each round samples.
        epochs: Local passes over a client's samples in each round.
        batch_size: The size of a local batch. None makes all of a client's samples one batch.
        minibatch: In place of epochs, one step on this fraction of each client's samples.
        lr: The clients' learning rate, or a function of the round's number, which starts at 1.
        optimizer: Called as `optimizer(parameters, lr=lr)` in each round. By default plain SGD.
        loss: `loss(output, y)` gives a batch's mean. By default cross-entropy, or for a Hugging
            Face model the loss that it computes itself. It gets an output's `logits`.
        accuracy: `accuracy(output, y)` gives each sample's score. By default top-1 accuracy.
        seed: Fixes the result, unless there is differential privacy.
        stragglers: The fraction of a round's clients that do only part of their work.
        dropouts: The probability that a client's report is lost.
        corrupted: The fraction of all the clients that always send what `attack` makes.
        attack: "flip", "noise", "nan", or a function `attack(report, generator)`.
        secure: Hides each client's report in a secret-shared sum.
        privacy: `sy.Privacy` protects each row, by DP-SGD at each client, at that cost for the
            whole run. `fl.DifferentialPrivacy` protects each client, by noise on the reports' sum.
        eval_every: Rounds between evaluations. None scores only the last round, and 0 none.
        eval_sets: Some of "train", "test", "val" and "held_out". By default all that exist
            except "val", and with `secure` or `privacy` also except "train".
        eval_clients: Scores at most this many clients of each set.
        checkpoint: A file that is brought up to date after each round.
        resume: Continues from that file, if it exists.
        batched: False trains the clients one by one. True says why, if they cannot be batched.
        on_round: Is called with each round's record, from round 0 on.
        collate_fn: Makes a batch of a list of items, as in a DataLoader.
        local: Patterns such as "*.bn.*". These parameters and buffers stay with each client.
        metrics: Functions of a set's (outputs, labels), by name. Each gives a number or a dict.
        evaluate: `evaluate(round, model)` gives a dict of numbers, in each round that is scored.
        compress: `TopK` or `Quantize`, for what the clients send.
        clock: Simulates how long the clients take.

    Returns:
        The trained model, and a record of each round.

    Raises:
        UsageError: If an option is invalid, or the checkpoint is from another run.
        DataError: If a client's samples do not fit the model, or the checkpoint is damaged.
        PrivacyError: If the algorithm or an option would defeat `secure` or `privacy`.

    Examples:
        >>> clients = fl.synthetic(clients=5, samples=20)
        >>> result = fl.simulate(nn.Linear(60, 10), clients, fl.FedProx(mu=0.1), rounds=2)
        >>> [record.participants for record in result.history], result.scores["test"].samples
        ([5, 5], 10)
    """
    settings = RunSettings.from_arguments(locals())
    loop = RoundLoop(rounds, eval_every, checkpoint, resume, on_round, evaluate)
    named = metrics_by_name(metrics, loss)
    require_count("eval_clients", 1 if eval_clients is None else eval_clients)
    require_plain(model, "simulate")
    with keeping_generators(device_of(model)), torch.inference_mode(False), torch.no_grad():
        server = SimulatedServer(model, clients, settings, batched, accuracy, named, eval_clients)
        sets = settings.sets_to_score(eval_sets, [*server.population.sets])
        server.eval_sets = [] if eval_every == 0 else sets
        return loop.run(server, SimulatedRound)
