"""`simulate`: a federated run in this process, or in those of `torchrun`."""

import copy
import time
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from hushtorch.errors import DataWarning, UsageError
from hushtorch.federated.algorithms import Algorithm, FedAvg
from hushtorch.federated.attacks import Attack
from hushtorch.federated.checkpoint import Checkpoint, bytes_of
from hushtorch.federated.combining.privacy import Accountant, DifferentialPrivacy
from hushtorch.federated.combining.secure import SecureAggregation
from hushtorch.federated.evaluation import Evaluation
from hushtorch.federated.history import Record, Result
from hushtorch.federated.local.passes import Loss
from hushtorch.federated.local.scoring import Accuracy
from hushtorch.federated.local.trainer import OptimizerFactory, Trainer
from hushtorch.federated.playing import play_round
from hushtorch.federated.population import ClientSet, Population
from hushtorch.federated.processes import Processes
from hushtorch.federated.ranges import require_count
from hushtorch.federated.run import Run
from hushtorch.federated.settings import Settings
from hushtorch.tensors.modules import tensors_of
from hushtorch.tensors.wrapper import WrapperTensor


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
    privacy: DifferentialPrivacy | None = None,
    eval_every: int | None = None,
    eval_sets: Sequence[str] | None = None,
    eval_clients: int | None = None,
    checkpoint: str | Path | None = None,
    resume: bool = False,
    batched: bool | None = None,
    on_round: Callable[[Record], object] | None = None,
) -> Result:
    """Trains a copy of the model on clients that map each id to its (x, y).

    Args:
        algorithm: By default FedAvg.
        batch_size: None makes all of a client's samples one batch.
        minibatch: In place of epochs, one step on this fraction of each client's samples.
        lr: The clients' rate, or a function of the round's number, which starts at 1.
        optimizer: Called as `optimizer(parameters, lr=lr)` in each round. By default plain SGD.
        loss: `loss(output, y)` gives a batch's mean. By default cross-entropy.
        accuracy: `accuracy(output, y)` gives each sample's score. By default the top class's.
        stragglers: The fraction of a round's clients that do only part of their work.
        dropouts: The probability that a client's report is lost.
        corrupted: The fraction of all the clients that always send what `attack` makes.
        eval_every: None scores after the last round alone, and 0 never.
        eval_sets: Of "train", "test", "val" and "held_out". By default all there are but "val",
            and with `secure` or `privacy` but "train".
        eval_clients: Scores at most so many clients of each set.
        checkpoint: A file that is brought up to date after each round.
        resume: Goes on from that file, if it is there.
        batched: False trains the clients one by one. True refuses a model that needs that.
        on_round: Is called with each record, from round 0 on.
    """
    settings = Settings(
        algorithm=FedAvg() if algorithm is None else algorithm,
        clients_per_round=clients_per_round,
        epochs=epochs,
        batch_size=batch_size,
        minibatch=minibatch,
        lr=lr,
        optimizer=optimizer,
        loss=functional.cross_entropy if loss is None else loss,
        seed=seed,
        stragglers=stragglers,
        dropouts=dropouts,
        corrupted=corrupted,
        attack=attack,
        secure=secure,
        privacy=privacy,
    )
    require_count("rounds", rounds, least=0)
    require_count("eval_every", eval_every or 0, least=0)
    require_count("eval_clients", 1 if eval_clients is None else eval_clients)
    with torch.random.fork_rng([]), torch.inference_mode(False), torch.no_grad():
        run = _start(model, clients, settings, batched)
        sets = settings.sets_to_score(eval_sets, [*run.population.sets])
        evaluate = Evaluation(run, sets, eval_clients, accuracy)
        saved = _open_checkpoint(run, checkpoint, resume, rounds)
        for number in range(rounds + 1):
            if number == len(run.records):
                started = time.perf_counter()
                record, remembered, released = play_round(run, number)
                # A private round's time would tell how many clients were sampled.
                record.seconds = None if privacy else time.perf_counter() - started
                if eval_every != 0 and (
                    number == rounds or (eval_every and not number % eval_every)
                ):
                    record.scores = evaluate(number)
                run.records.append(record)
                # Before anyone sees the round, or a kill could leave its privacy uncounted.
                if saved and run.processes.rank == 0:
                    saved.save(run, remembered, released)
            elif number == rounds and eval_every != 0 and not run.records[-1].scores:
                run.records[-1].scores = evaluate(number)
            if on_round:
                on_round(run.records[number])
        trained = run.trainer.model.module_with(run.model)
    return Result(trained, run.records[1:], run.records[0], run.trainer.is_batched, run.state)


def _start(model: nn.Module, clients: ClientSet, settings: Settings, batched: bool | None) -> Run:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be an nn.Module, not a {type(model).__name__}")
    if any(isinstance(each, WrapperTensor) for each in tensors_of(model)):
        raise UsageError("simulate takes a plain model: call get() and float_precision() first")
    population, processes = Population(clients, settings), Processes()
    torch.default_generator.manual_seed(settings.seed)
    own = copy.deepcopy(model)
    own.zero_grad()
    for tensor in tensors_of(own):  # Each process may have drawn other first weights.
        if not nn.parameter.is_lazy(tensor):
            processes.from_first(tensor)
    trainer = Trainer(own, settings.loss, settings.optimizer, batched, population.example())
    settings.require_enough(population.per_round)
    if (settings.batch_size or 2) < trainer.smallest_batch:
        raise UsageError("this model cannot train on one sample at a time: raise batch_size")
    privacy = settings.privacy
    population.check(trainer.require_samples)
    accountant = Accountant(privacy, population.sampling_rate) if privacy else None
    run = Run(settings, population, trainer, processes, accountant, trainer.model.start())
    digest = torch.tensor(zlib.crc32(repr(_describe(run)).encode()))
    if processes.total((processes.from_first(digest.clone()) != digest).long()):
        raise UsageError("the processes differ in their settings or clients: give all one seed")
    return run


def _open_checkpoint(
    run: Run, path: str | Path | None, resume: bool, rounds: int
) -> Checkpoint | None:
    if path is None:
        if resume:
            raise UsageError("there is nothing to resume from: name the checkpoint's file")
        return None
    checkpoint = Checkpoint(path, _describe(run))
    if checkpoint.has_rounds():
        if not resume:
            raise UsageError(f"{path} holds an earlier run: resume it, delete it or name another")
        checkpoint.load_into(run)
    elif resume:
        warnings.warn(f"{path} has no rounds yet, so the run starts", DataWarning, stacklevel=3)
    done = torch.tensor(len(run.records))
    if run.processes.total(done.clone()) != done * run.processes.count:
        raise UsageError(f"the processes do not all see the same {path}: put it on a shared disk")
    if done - 1 > rounds:
        raise UsageError(f"{path} is already at round {done - 1}, past the {rounds} asked for")
    return checkpoint


def _describe(run: Run) -> dict[str, str]:
    """What must be the same in a run that is resumed, and in all of its processes."""
    model = run.trainer.model.template
    named: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    digest = zlib.crc32(repr([(name, str(t.dtype), [*t.shape]) for name, t in named]).encode())
    for frozen in (each for each in model.parameters() if not each.requires_grad):
        digest = zlib.crc32(bytes_of(frozen), digest)
    return run.settings.described() | {
        "population": run.population.described(),
        "model": f"one whose layers and frozen weights sum to {digest}",
    }
