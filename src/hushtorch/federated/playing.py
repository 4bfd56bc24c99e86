"""Taking a run through one round: all of it, or after too few reports none."""

from typing import NamedTuple

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated.combining.tally import LOSS, RoundSkipped
from hushtorch.federated.history import Record
from hushtorch.federated.local.flat import Snapshot
from hushtorch.federated.rounds import BUFFERS, Round
from hushtorch.federated.run import Run


class Played(NamedTuple):
    record: Record
    remembered: dict[str, dict[int, Tensor]]
    """The clients' state that changed."""
    released: int
    """How many parts of reports were aggregated."""


def play_round(run: Run, number: int) -> Played:
    if number == 0:
        return Played(Record(round=0, epsilon=0.0 if run.accountant else None), {}, 0)
    round, algorithm = Round(run, number), run.settings.algorithm
    record, remembered = Record(round=number, lr=round.lr), {}
    try:
        algorithm.choose(round)
        model = _stepped(run, round, algorithm.server_step(algorithm.exchange(round), round.state))
    except RoundSkipped as shortage:
        record.skipped = str(shortage)
        record.participants = None if run.accountant else 0
    else:
        run.model, run.state, remembered = model, round.state, _gather_memory(run, round)
        for name, rows in remembered.items():
            run.memory.setdefault(name, {}).update(rows)
        record.participants = round._last.clients
        record.loss = float(round._trained[LOSS]) if LOSS in round._trained else None
    round._attendance.fill_in(record)
    if run.accountant:
        run.accountant.rounds[round._released] += 1
        record.epsilon = run.accountant.epsilon()
    return Played(record, remembered, round._released)


def _stepped(run: Run, round: Round, step: Tensor) -> Snapshot:
    before = run.model.weights
    if not isinstance(step, Tensor) or step.shape != before.shape:
        raise UsageError(
            f"{run.settings.algorithm!r} must give one update of {len(before)} numbers"
        )
    if not all(isinstance(each, Tensor) for each in round.state.values()):
        raise UsageError("the server's state may hold only tensors, as it goes into checkpoints")
    weights = before + step.to(before)
    if not weights.isfinite().all():
        raise RoundSkipped("the combined update would make the weights infinite or NaN")
    change = round._trained.get(BUFFERS)
    return Snapshot(weights, run.model.buffers if change is None else run.buffers_after(change))


def _gather_memory(run: Run, round: Round) -> dict[str, dict[int, Tensor]]:
    """Every process keeps every client's state, as any may be given that client next."""
    attendance, remembered = round._attendance, {}
    for name, own in round._remembered.items():
        zeros = torch.zeros_like(run.model.weights)
        remembered[name] = {
            attendance.picks[place].number: run.processes.total(own.get(place, zeros).clone())
            for place in attendance.present
        }
    return remembered
