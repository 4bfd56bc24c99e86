"""`groupby`: statistics for each combination of some columns' values."""

from collections.abc import Sequence
from typing import Any

from hushtorch.accounting import Privacy
from hushtorch.tables.group_statistics import Groups, Statistic
from hushtorch.tables.rows import Rows


class SharedGroups:
    """What `SharedTable.groupby` gives. Index it with a column or a list, to choose among them.

    Each method reveals one result, laid out as in pandas. A gap is skipped, and a group with no
    rows is left out.

    Args:
        rows: The table's.
        by: The columns whose values make the groups.
        chosen: The columns to summarise. By default all the others that suit the method.

    Raises:
        UsageError: A column's values are not listed in the schema, or the groups are too many.
    """

    def __init__(self, rows: Rows, by: Sequence[str], chosen: str | list[str] | None = None):
        self._groups, self._chosen = Groups(rows, by), chosen

    def __getitem__(self, names: str | Sequence[str]) -> "SharedGroups":
        rows, by = self._groups.rows, self._groups.by
        for name in [names] if isinstance(names, str) else names:
            rows.field(name)
        return SharedGroups(rows, by, names if isinstance(names, str) else [*names])

    def size(self, *, privacy: Privacy | None = None, exact: bool = False) -> Any:
        """Counts each group's rows.

        Args:
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A Series.
        """
        return self._release("size", privacy, exact)

    def count(self, *, privacy: Privacy | None = None, exact: bool = False) -> Any:
        """Counts each column's values.

        Args:
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        return self._release("count", privacy, exact)

    def sum(self, *, privacy: Privacy | None = None, exact: bool = False) -> Any:
        """Adds up each column of numbers.

        Args:
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        return self._release("sum", privacy, exact)

    def mean(self, *, privacy: Privacy | None = None, exact: bool = False) -> Any:
        """Averages each column of numbers or dates.

        Args:
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        return self._release("mean", privacy, exact)

    def std(self, *, privacy: Privacy | None = None, exact: bool = False) -> Any:
        """Takes the sample standard deviation of each column of numbers.

        Args:
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame, or a Series if one column was chosen.
        """
        return self._release("std", privacy, exact)

    def _release(self, statistic: Statistic, privacy: Privacy | None, exact: bool) -> Any:
        from hushtorch.tables import summary_analyses

        chosen = self._chosen
        names = self._groups.names(statistic, [chosen] if isinstance(chosen, str) else chosen)
        found = summary_analyses.groupby(self._groups, statistic, names, privacy, exact)
        return found[chosen] if names and isinstance(chosen, str) else found
