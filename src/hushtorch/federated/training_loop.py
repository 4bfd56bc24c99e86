"""The loop that `simulate` and `train` share: each round, then its evaluation and checkpoint."""

import collections
import inspect
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from torch import nn

from hushtorch.errors import DataWarning, UsageError
from hushtorch.federated.aggregation.accumulators import BUFFERS
from hushtorch.federated.checkpoint import RunCheckpoint
from hushtorch.federated.history import Record, Result
from hushtorch.federated.named_metrics import as_values
from hushtorch.federated.server import RoundResult, ServerRound, ServerState
from hushtorch.ranges import require_count
from hushtorch.tensors.modules import tensors_of
from hushtorch.tensors.wrapper import WrapperTensor
from hushtorch.wording import counted

UNTRAINED = "no round counted, so the model is untrained"
Evaluate: TypeAlias = Callable[[int, nn.Module], Mapping[str, Any] | None]
_Server = TypeVar("_Server", bound=ServerState)


@dataclass(frozen=True)
class RoundLoop:
    rounds: int
    eval_every: int | None
    checkpoint: str | Path | None
    resume: bool
    on_round: Callable[[Record], object] | None
    evaluate: Evaluate | None

    def __post_init__(self) -> None:
        try:
            if self.evaluate is not None:
                inspect.signature(self.evaluate).bind(0, None)
        except TypeError as error:
            raise UsageError(f"evaluate must be a function of (round, model): {error}") from None
        require_count("rounds", self.rounds, least=0)
        require_count("eval_every", self.eval_every or 0, least=0)

    def run(self, server: _Server, new_round: Callable[[_Server, int], ServerRound]) -> Result:
        rounds, eval_every, records = self.rounds, self.eval_every, server.records
        _warn_of_noisy_buffers(server)
        checkpoint = self._open_checkpoint(server)
        for number in range(rounds + 1):
            is_due = number == rounds or (eval_every and not number % eval_every)
            result = None
            if number == len(records):  # Earlier rounds came from the checkpoint.
                started = time.perf_counter()
                if number:
                    result = new_round(server, number).run()
                else:  # Round 0 only scores the initial model.
                    initial = Record(round=0, epsilon=0.0 if server.accountant else None)
                    initial.clock = 0.0 if server.has_clock else None
                    result = RoundResult(initial, {}, 0)
                # Under differential privacy, the time would tell how many clients were sampled.
                result.record.seconds = None if server.accountant else time.perf_counter() - started
                records.append(result.record)
            # Of the rounds from a checkpoint, only the last one's model is there to be scored.
            is_current = result or number == rounds
            if is_due and is_current and eval_every != 0:
                self._score(server, records[number])
            # Save before `on_round` sees it, or a kill could leave its privacy cost uncounted.
            if result and checkpoint and server.processes.rank == 0:
                checkpoint.save(server, result)
            if self.on_round:
                self.on_round(records[number])
        _warn_of_skipped(records[1:])
        return result_of(server)

    def _score(self, server: ServerState, record: Record) -> None:
        # A record from a checkpoint may have been scored with other options.
        if server.has_metrics or not record.scores or record.scores.keys() < {*server.eval_sets}:
            scores = server.evaluate(record.round, is_last=record.round == self.rounds)
            record.scores = {name: each for name, each in scores.items() if each}
        if self.evaluate:
            model = server.flat.module_with(server.model, shares_frozen=True).eval()
            try:
                record.metrics = as_values(self.evaluate(record.round, model) or {}, "evaluate")
            except Exception as error:
                if not record.round:
                    raise
                # An error now would lose the trained model.
                message = f"evaluate failed in round {record.round}: {error!r}"
                warnings.warn(message, DataWarning, stacklevel=4)

    def _open_checkpoint(self, server: ServerState) -> RunCheckpoint | None:
        if (path := self.checkpoint) is None:
            if self.resume:
                raise UsageError("there is nothing to resume from: name the checkpoint's file")
            return None
        checkpoint = RunCheckpoint(path, server.described())
        if checkpoint.has_rounds():
            if not self.resume:
                raise UsageError(
                    f"{path} holds an earlier run: resume it, delete it or name another"
                )
            checkpoint.load_into(server)
        elif self.resume:
            warnings.warn(f"{path} has no rounds yet, so the run starts", DataWarning, stacklevel=4)
        last = len(server.records) - 1
        if not server.processes.agree_on(last):
            raise UsageError(
                f"the processes do not all see the same {path}: put it on a shared disk"
            )
        if last > self.rounds:
            raise UsageError(f"{path} is already at round {last}, past the {self.rounds} asked for")
        return checkpoint


def result_of(server: ServerState) -> Result:
    trained, records = server.flat.module_with(server.model), server.records
    history, personal = records[1:], server.personal()
    return Result(trained, history, records[0], server.is_batched, server.state, personal=personal)


def why_untrained(history: Sequence[Record]) -> str | None:
    """The reason, if there were rounds and all of them were skipped."""
    if not history or not all(record.skipped for record in history):
        return None
    return f"{UNTRAINED}. {_commonest_reason(history)}"


def _commonest_reason(history: Sequence[Record]) -> str:
    reasons = collections.Counter(record.skipped for record in history if record.skipped)
    ((reason, count),) = reasons.most_common(1)
    return f"In {count:,} of {counted(len(history), 'round')}: {reason}."


def _warn_of_skipped(history: Sequence[Record]) -> None:
    message = why_untrained(history)
    if not message and 2 * sum(bool(record.skipped) for record in history) > len(history):
        message = f"most rounds were skipped. {_commonest_reason(history)}"
    if message:
        warnings.warn(message, DataWarning, stacklevel=4)


def _warn_of_noisy_buffers(server: ServerState) -> None:
    privacy = server.settings.privacy
    if privacy and server.reported_buffers and BUFFERS not in privacy.bounds:
        warnings.warn(
            "under differential privacy the model's buffers, such as BatchNorm's statistics, get "
            f"noise and move by at most {privacy.clip:g} a round, so on raw units they stay far "
            'off. Use GroupNorm or LayerNorm, scale the inputs, or give "buffers" a bound.',
            DataWarning,
            stacklevel=4,
        )


def require_plain(model: nn.Module, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be an nn.Module, not a {type(model).__name__}")
    if any(isinstance(each, WrapperTensor) for each in tensors_of(model)):
        raise UsageError(f"{caller} takes a plain model: call get() and float_precision() first")
