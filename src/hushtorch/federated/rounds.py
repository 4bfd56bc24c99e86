"""One round, as the server's half of an algorithm sees it."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, cast

import torch
from torch import Tensor

from hushtorch.errors import UsageError
from hushtorch.federated.attacks import ATTACKS
from hushtorch.federated.attendance import Attendance
from hushtorch.federated.combining.privacy import PrivateMean
from hushtorch.federated.combining.secure import SecureMean, SecureSum
from hushtorch.federated.combining.tally import LOSS, Collection, Mean, Outcome, RoundSkipped, Tally
from hushtorch.federated.local.cohort import Cohort
from hushtorch.federated.local.task import Member
from hushtorch.federated.run import Run

Report = TypeVar("Report", Tensor, dict[str, Tensor])
_Any = TypeVar("_Any")
BUFFERS = "buffers"


class Round:
    def __init__(self, run: Run, number: int) -> None:
        self.number = number
        """From 1."""
        self.weights = run.model.weights
        """The server's model, as one vector. Leave it as it is."""
        self.state = {name: each.clone() for name, each in run.state.items()}
        """What the server keeps from round to round: tensors, by name."""
        self._run, self._task = run, run.task(number)
        self.lr = self._task.lr
        self._attendance = Attendance(run, number)
        self._last = Outcome({}, None, None)
        self._trained: dict[str, Tensor] = {}
        """The mean loss and change of the buffers."""
        self._remembered: dict[str, dict[int, Tensor]] = {}
        self._released = 0

    @property
    def share_of_population(self) -> float:
        """How much of all the clients' weight the last `gather` was a mean over."""
        population, samples = self._run.population, self._last.samples
        return population.sampling_rate if samples is None else samples / population.samples

    def gather(self, report: Callable[..., Report], **sent: Tensor) -> Report:
        """Has the clients run `report(cohort, **sent)`, and aggregates what they return.

        That is a tensor with a row for each client, or a dict of them. It is all that leaves the
        clients, so secure aggregation and differential privacy cover any algorithm.
        """
        example = self._exchange(report, sent, self._tally())
        self._released += len(self._last.parts)
        self._trained |= {n: each for n, each in self._last.parts.items() if n in (LOSS, BUFFERS)}
        means = {
            name: self._last.parts[name].to(like).view(like.shape[1:])
            for name, like in _named(report, example).items()
        }
        return means if isinstance(example, dict) else means.popitem()[1]

    def ask_each(self, report: Callable[[Cohort], Tensor]) -> tuple[Tensor, Tensor]:
        """Each client's own answer, and its number of samples. Refused if clients are hidden."""
        self._run.settings.require_seeing_clients("each client's own answer")

        def with_sizes(name: str, rows: Tensor, sizes: Tensor) -> Tensor:
            return torch.cat([rows.double(), sizes.double()[:, None]], 1)

        tally = Collection(self._run.processes, len(self._attendance.picks), with_sizes)
        ((name, like),) = _named(report, self._exchange(report, {}, tally)).items()
        answers = self._last.parts[name]
        return answers[:, :-1].to(like).reshape(-1, *like.shape[1:]), answers[:, -1]

    def keep(self, is_kept: Tensor) -> None:
        """Goes on with some of the clients that `ask_each` heard from."""
        self._attendance.keep(is_kept.tolist())

    def _tally(self) -> Tally:
        run, places = self._run, len(self._attendance.picks)
        settings, secure = run.settings, None
        if settings.secure:
            count, cut_off = len(settings.secure.aggregators), self._attendance.cut_off
            secure = SecureSum(count, settings.quorum, run.processes, places, cut_off)
        if settings.privacy:
            return PrivateMean(settings.privacy, run.population.per_round, run.processes, secure)
        if secure:
            return SecureMean(secure)
        if not settings.algorithm.overrides("aggregate"):
            return Mean(run.processes)

        def combine(name: str, rows: Tensor, sizes: Tensor) -> Tensor:
            if len(rows) < (needed := settings.algorithm.fewest_clients):
                raise RoundSkipped(f"the algorithm needs {needed} updates, and got {len(rows)}")
            shares = sizes / sizes.sum()
            return shares @ rows if name == LOSS else settings.algorithm.aggregate(rows, shares)

        return Collection(run.processes, places, combine)

    def _exchange(
        self, report: Callable[..., _Any], sent: Mapping[str, Tensor], tally: Tally
    ) -> _Any:
        """Returns some cohort's report, for its form."""
        attendance = self._attendance
        for members, is_real in self._cohorts():
            cohort = Cohort(self._task, members)
            reported = report(cohort, **sent)
            parts = self._parts(_named(report, reported), cohort, members)
            fits = tally.fits(parts, cohort.sizes) & is_real
            places = [*map(attendance.place, itertools.compress(members, fits.tolist()))]
            if is_real:
                written = sum(part[0].nbytes for name, part in parts.items() if name != LOSS)
                read = sum(each.nbytes for each in sent.values())
                attendance.note(
                    members, fits.tolist(), written, read, cohort._bench.computed_on.tolist()
                )
            for name, rows in cohort._remembered.items():
                kept = zip(places, rows[fits], strict=True)
                self._remembered.setdefault(name, {}).update(kept)
            if len(places) < len(members):
                parts = {name: part[fits] for name, part in parts.items()}
            tally.add(places, cohort.sizes[fits], parts)
        attendance.end_exchange()
        self._last = tally.close()
        return reported

    def _cohorts(self) -> Iterator[tuple[list[Member], bool]]:
        """With no client, a stand-in shows the report's form, for noise and other processes."""
        cohorts = self._task.cohorts(self._attendance.members())
        yield from ((members, True) for members in cohorts)
        if not cohorts:
            yield [Member(-1, "", self._run.trainer.x, self._run.trainer.y, seed=0)], False

    def _parts(
        self, reported: Mapping[str, Tensor], cohort: Cohort, members: list[Member]
    ) -> dict[str, Tensor]:
        run, settings, parts = self._run, self._run.settings, {}
        attack = ATTACKS[settings.attack] if isinstance(settings.attack, str) else settings.attack
        corrupted = [row for row, m in enumerate(members) if m.number in run.population.corrupted]
        for name, rows in reported.items():
            if not isinstance(rows, Tensor) or rows.shape[:1] != (len(members),):
                raise UsageError(f"the report {name!r} must be a tensor with a row for each client")
            part = rows if rows.is_floating_point() else rows.double()
            parts[name] = (part.clone() if corrupted else part).reshape(len(members), -1)
            for row in corrupted:
                generator = torch.Generator().manual_seed(members[row].seed)
                parts[name][row] = attack(parts[name][row], generator)
        if cohort._trained_on.any():
            if {LOSS, BUFFERS} & {*parts}:
                raise UsageError(f"{LOSS!r} and {BUFFERS!r} are reported anyway: use other names")
            if run.shared_buffers:
                parts[BUFFERS] = run.buffer_changes(cohort._bench.buffers).to(self.weights)
            if not settings.privacy or LOSS in settings.privacy.bounds:
                trained_on = cohort._loss_sums.new_tensor(cohort._trained_on)
                parts[LOSS] = (cohort._loss_sums / trained_on)[:, None]
        return parts


def _named(report: Callable[..., object], reported: object) -> Mapping[str, Tensor]:
    """A lone tensor has its function's name, and `local_update`'s is "update"."""
    name = getattr(report, "__name__", "report").removeprefix("local_")
    return reported if isinstance(reported, dict) else {name: cast(Tensor, reported)}
