"""The script's side: one name, on all its holders. See Note [Saving in three steps]."""

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from hushtorch.errors import DataError, HushError, WorkerError
from hushtorch.wording import all_of
from hushtorch.workers.coordinator.network import Network, next_number
from hushtorch.workers.coordinator.rehearsal import refuse_in_rehearsal
from hushtorch.workers.saves.errands import (
    SERVICE,
    Answer,
    Commit,
    Damaged,
    Describe,
    Discard,
    Done,
    Prune,
    Request,
    Restore,
    Stamp,
    Stock,
    Summary,
    Survey,
    Task,
    Write,
    require_name,
)
from hushtorch.workers.wire.messages import Errand, Ref, WorkerId

_Answer = TypeVar("_Answer", bound=Answer)


@dataclass(frozen=True)
class Shelf:
    network: Network
    holders: tuple[WorkerId, ...]
    name: str
    folder: str | None

    def __post_init__(self) -> None:
        require_name(self.name)
        refuse_in_rehearsal("saving or loading")

    def put(self, manifest: bytes, shares: list[Ref]) -> None:
        stocks = self._ask(Survey(), Stock)
        last = max((stamp.generation for each in stocks for stamp in each.committed), default=0)
        stamp = Stamp(last + 1, secrets.token_hex(16))
        try:
            self._ask(Write(stamp, self.holders, manifest, shares), Done)
        except BaseException:
            for holder, stock in zip(self.holders, stocks, strict=True):
                with contextlib.suppress(HushError):  # The first error says what is wrong.
                    self._ask(Discard(stamp, stock.has_unfinished), Done, [holder])
            raise
        self._ask(Commit(stamp), Done)
        self._ask(Prune(stamp), Done)

    def newest(self) -> Stamp | None:
        """None if no save under this name was ever finished."""
        stocks = self._ask(Survey(), Stock)
        if common := set.intersection(*(set(each.committed) for each in stocks)):
            return max(common)
        lacking = [self.holders[place] for place, each in enumerate(stocks) if not each.committed]
        if len(lacking) == len(stocks) or any(each.has_unfinished for each in stocks):
            return None
        holder, stock = next(
            pair for pair in zip(self.holders, stocks, strict=True) if pair[1].committed
        )
        self._require_holders(*self._ask(Describe(max(stock.committed)), Summary, [holder]))
        if lacking:
            raise DataError(
                f"the file of {self.name!r} is missing on {all_of(lacking)}, and the other shares "
                "are only noise without it. Put it back from that holder's backup."
            )
        raise DataError(
            f"{all_of(self.holders)} have shares from different saves of {self.name!r}, which "
            "would add up to noise. Put back the files of one save on all of them."
        )

    def describe(self, stamp: Stamp) -> Summary:
        first, *others = self._ask(Describe(stamp), Summary)
        self._require_holders(first)
        if any(each != first for each in others):
            raise DataError(
                f"the holders disagree about what is in {self.name!r}, so a file was altered. "
                "Put back the files of one save on all of them."
            )
        return first

    def restore(self, stamp: Stamp, ids: list[int]) -> None:
        self._ask(Restore(stamp, ids), Done)

    def delete(self) -> None:
        self._ask(Prune(None), Done)

    def _require_holders(self, summary: Summary) -> None:
        if summary.holders != self.holders:
            raise DataError(
                f"{self.name!r} was saved by {all_of(summary.holders)}, not by "
                f"{all_of(self.holders)}. Load it with those holders."
            )

    def _ask(
        self, task: Task, kind: type[_Answer], holders: Sequence[WorkerId] = ()
    ) -> list[_Answer]:
        body = msgspec.msgpack.encode(Request(self.name, self.folder, task))
        network = self.network
        answers: list[_Answer] = []
        with network.lock:
            errand = Errand(next_number(), SERVICE, body)
            network.deliver(errand, dict.fromkeys(holders or self.holders, ()))
            for holder in holders or self.holders:
                answer: Answer = network.own_node.post.reply(holder, errand.step, Answer)  # type: ignore[arg-type]
                if isinstance(answer, Damaged):
                    raise DataError(answer.reason)
                if not isinstance(answer, kind):
                    raise WorkerError(f"worker {holder!r} gave the wrong answer about a save")
                answers.append(answer)
        return answers
