"""What an owner's data sets have spent of their privacy budgets, over all sessions."""

import contextlib
import logging
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from hushtorch.accounting import GaussianMechanism, epsilon_of
from hushtorch.errors import PrivacyError, WorkerError
from hushtorch.federated import sqlite_files
from hushtorch.policy.datasets import PrivacyBudget

log = logging.getLogger("hushtorch")
_TABLES = {"spent": "(data TEXT, noise_multiplier REAL, sampling_rate REAL, steps INTEGER)"}
_LOCK_SECONDS = 120


class BudgetLedger:
    """A data set is known here by its name in the config."""

    def __init__(self, state_folder: Path, owner: str | None = None) -> None:
        """A refusal names `owner`, as a study's owners may have different budgets."""
        self._owner = "its owner" if owner is None else repr(owner)
        self.path = state_folder / "budget.sqlite"

    def spent(self, data: str, budget: PrivacyBudget) -> float:
        """The epsilon so far, at the budget's delta."""
        if not self.path.exists():
            return 0.0
        with self._opened() as database:
            earlier = _earlier(database, data)
        return epsilon_of(earlier, budget.delta)

    def names(self) -> list[str]:
        """The data sets that have spent anything."""
        if not self.path.exists():
            return []
        with self._opened() as database:
            return [name for (name,) in database.execute("SELECT DISTINCT data FROM spent")]

    def require_room(
        self, data: str, budget: PrivacyBudget, cost: Sequence[GaussianMechanism]
    ) -> None:
        """Raises as `spend` would, and spends nothing."""
        with self._opened() as database:
            _total(data, self._owner, budget, _earlier(database, data), cost)

    def spend(self, data: str, budget: PrivacyBudget, cost: Sequence[GaussianMechanism]) -> float:
        """Returns the new epsilon once the cost is on disk. Sessions take turns here."""
        with self._opened() as database:
            total = _total(data, self._owner, budget, _earlier(database, data), cost)
            for each in cost:
                row = data, float(each.noise_multiplier), float(each.sampling_rate), each.steps
                database.execute("INSERT INTO spent VALUES (?, ?, ?, ?)", row)
        return total

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            with sqlite_files.ledger_transaction(self.path, _LOCK_SECONDS) as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                if version not in (0, sqlite_files.FORMAT_VERSION):
                    raise sqlite3.DataError("it is from a later hushtorch")
                if version:
                    sqlite_files.require_intact(database, version)
                sqlite_files.prepare(database, version, _TABLES)
                yield database
        except (*sqlite_files.ERRORS, OSError) as error:
            log.error("cannot use %s: %s. Restore it from a backup.", self.path, error)
            raise WorkerError(
                "the owner cannot read or write its privacy budget, so nothing leaves"
            ) from None


def _earlier(database: sqlite3.Connection, data: str) -> list[GaussianMechanism]:
    query = "SELECT noise_multiplier, sampling_rate, steps FROM spent WHERE data = ?"
    return [GaussianMechanism(*row) for row in database.execute(query, [data])]


def _total(
    data: str,
    owner: str,
    budget: PrivacyBudget,
    earlier: Sequence[GaussianMechanism],
    cost: Sequence[GaussianMechanism],
) -> float:
    if not (total := epsilon_of([*earlier, *cost], budget.delta)) <= budget.epsilon:
        raise PrivacyError(
            f"this would take the data {data!r} past its privacy budget: from epsilon "
            f"{epsilon_of(earlier, budget.delta):.3g} to {total:.3g}, of {budget.epsilon:g} at "
            f"delta {budget.delta:g}. Ask for a smaller epsilon, or ask {owner} for more."
        )
    return total
