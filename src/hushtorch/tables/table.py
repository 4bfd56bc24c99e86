"""`SharedTable`. `layout.py` says what is shared, and `rows.py` how the analyses read it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from hushtorch.accounting import Privacy
from hushtorch.data.encoding import Encoding
from hushtorch.data.schema import Schema
from hushtorch.errors import PlacementError, UsageError
from hushtorch.extras import require_extra
from hushtorch.tables import features, filters
from hushtorch.tables.cells import both
from hushtorch.tables.column import SharedColumn
from hushtorch.tables.forms import allowed_by_any
from hushtorch.tables.glm_result import GLMResult
from hushtorch.tables.groups import SharedGroups
from hushtorch.tables.mask import filter_of
from hushtorch.tables.rows import Rows, as_tensor
from hushtorch.tensors import operands
from hushtorch.tensors.shared import SharedTensor
from hushtorch.tensors.values import arithmetic, logic
from hushtorch.tensors.values.value import EXACT
from hushtorch.wording import counted, listed


class SharedTable:
    """A table whose rows are secret-shared, from `share_table`, `cluster.table` or `cluster.join`.

    The script knows its schema and its number of rows. Each summary and each `glm` is one release,
    which the rows' owners must approve. A summary is laid out as in pandas, and skips gaps.

    An analysis that an owner's `allow` lists leaves unasked. Its small cells are then NaN, or it
    has noise if the owner has a privacy budget. A noisy result's `attrs` give the noise's size.

    Args:
        schema: Its columns. Text columns are left out.
        words: The rows, as their owners shared them.
        values: If the script has the rows: each numeric column's distinct values, in order.

    Examples:
        >>> import pandas as pd
        >>> frame = pd.DataFrame({"age": [61, 35, 48], "job": ["nurse", "cook", "nurse"]})
        >>> table = sy.share_table(frame, alice, bob, crypto_provider=dealer)
        >>> table.where(table["job"] == "nurse").describe().loc["mean", "age"].item()
        54.5
    """

    def __init__(
        self, schema: Schema, words: Tensor, values: Mapping[str, Sequence[float]] | None = None
    ) -> None:
        assert isinstance(words, SharedTensor)
        self._rows = replace(Rows.of(schema, words._read_encoded()), values=values)

    @property
    def schema(self) -> Schema:
        """The columns' types, categories and ranges."""
        return self._rows.schema

    @property
    def columns(self) -> list[str]:
        """The columns' names."""
        return [*self._rows.columns]

    def __len__(self) -> int:
        """The rows, with those that `where` left out, as their number is secret."""
        return self._rows.count

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __getitem__(self, key: Any) -> Any:
        """A name gives a `SharedColumn`, a list of names a table, and a mask `where(mask)`."""
        if isinstance(key, Tensor):
            return self.where(key)
        if isinstance(key, list):
            return self._with(columns={name: self._rows.stored(name) for name in key})
        return SharedColumn._of(self._rows, key)

    def __repr__(self) -> str:
        rows = "up to " * bool(self._rows.kept) + counted(len(self), "row")
        return f"SharedTable({rows} of {listed(self.columns)}, {self._rows.backend.describe()})"

    def drop(self, *names: str) -> Self:
        """Leaves columns out.

        Args:
            *names: The columns.

        Returns:
            A table of the others.
        """
        gone = {self._rows.field(name).name for name in names}
        return self._with(columns={n: c for n, c in self._rows.columns.items() if n not in gone})

    def beside(self, other: "SharedTable") -> Self:
        """Puts the columns of two tables of the same rows side by side.

        Args:
            other: Its columns must have other names.

        Returns:
            A table with the columns of both.

        Raises:
            UsageError: They differ in length or holders, or have a name in common.
        """
        own, theirs = self._rows, other._rows
        if (own.count, own.backend) != (theirs.count, theirs.backend):
            raise UsageError("the two tables must have as many rows, and the same holders")
        if twice := [name for name in own.columns if name in theirs.columns]:
            raise UsageError(f"both tables have {listed(twice)}: drop them from one")
        columns = {**own.columns, **theirs.columns}
        values = {**(own.values or {}), **(theirs.values or {})}
        with own.computing("beside"):
            kept = both(own.kept, theirs.kept)
            whole = self._with(columns=columns, kept=kept, values=values, origin=None)
        return whole._with(allowed=allowed_by_any(own) | allowed_by_any(theirs))

    def where(self, mask: Tensor) -> Self:
        """Keeps the rows where a mask holds. Which, and how many, stays secret.

        Args:
            mask: A bool for each row, such as `(table["age"] > 50) & (table["sex"] == "F")`.

        Returns:
            A table of the same length, in which the other rows count for nothing.

        Raises:
            UsageError: The mask is not a bool for each row.
            PlacementError: It has other holders.
        """
        if not isinstance(mask, Tensor) or (mask.dtype, mask.shape) != (torch.bool, (len(self),)):
            raise UsageError(
                f'where needs a bool tensor of {len(self):,} rows, such as table["age"] > 50'
            )
        rows = self._rows
        with rows.computing("where"):
            if isinstance(mask, SharedTensor) and mask._backend != rows.backend:
                raise PlacementError(f"the mask is {mask._backend.describe()}, unlike the table")
            list(operands.encoded_among([mask]))  # It refuses a pointer.
            if isinstance(bits := operands.to_operand(mask), Tensor):
                bits = arithmetic.encode(bits, EXACT, rows.backend)
            kept = both(rows.kept, logic.as_bit(bits))
            return self._with(kept=kept, filter=filters.narrowed(rows, filter_of(mask)))

    def has(self, *names: str) -> Tensor | None:
        """Finds the rows that `where` kept, and that have no gap in these columns.

        Args:
            *names: The columns.

        Returns:
            A shared mask, or None if the schema shows that it would be all the rows.
        """
        with self._rows.computing("has"):
            mask = self._rows.having(*names)
            return as_tensor(mask, torch.bool) if mask else None

    def features(self, *names: str) -> list[str]:
        """Names the columns of `tensor`.

        Args:
            *names: As for `tensor`.

        Returns:
            Such as "age", "age=missing" and "job=nurse".
        """
        return [*self._encoding(names).names]

    def tensor(self, *names: str, standardise: bool = False) -> Tensor:
        """Makes a model's inputs. Nothing is revealed.

        A category is one-hot. A gap has the column's mean, and a column that the schema lets have
        gaps is followed by a flag of them. A row that `where` left out has all the means.

        Args:
            *names: The columns. By default all.
            standardise: Gives each input mean 0 and deviation 1. A constant one is then 0.

        Returns:
            A shared float32 matrix, whose columns `features` names.
        """
        encoding = self._encoding(names)
        with self._rows.computing("tensor"):
            return as_tensor(features.inputs(self._rows, encoding, standardise), torch.float32)

    def describe(
        self,
        percentiles: Sequence[float] | None = None,
        include: Any = None,
        exclude: Any = None,
        *,
        privacy: Privacy | None = None,
        exact: bool = False,
    ) -> Any:
        """Reveals each numeric column's count, mean, deviation, extremes and quartiles.

        Args:
            percentiles: Others, from 0 to 1.
            include: "all" adds the categories' and booleans' commonest values.
            exclude: Types to leave out, as in pandas.
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame.
        """
        from hushtorch.tables import summary_analyses

        return summary_analyses.describe(self._rows, percentiles, include, exclude, privacy, exact)

    def corr(
        self, *, numeric_only: bool = True, privacy: Privacy | None = None, exact: bool = False
    ) -> Any:
        """Reveals Pearson's correlation of each two numeric columns, over the rows with both.

        Args:
            numeric_only: Accepted as in pandas. Categories and dates are always left out.
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame.
        """
        from hushtorch.tables import summary_analyses

        return summary_analyses.corr(self._rows, privacy, exact)

    def crosstab(
        self, index: str, columns: str, *, privacy: Privacy | None = None, exact: bool = False
    ) -> Any:
        """Reveals how many rows have each pair of values.

        Args:
            index: A category, a boolean, or integers whose range the schema gives.
            columns: Another.
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame.
        """
        from hushtorch.tables import summary_analyses

        return summary_analyses.crosstab(self._rows, index, columns, privacy, exact)

    def histogram(
        self,
        name: str,
        bins: int | Sequence[Any] = 10,
        *,
        privacy: Privacy | None = None,
        exact: bool = False,
    ) -> Any:
        """Reveals how many values are in each bin. As in NumPy, the last includes its upper edge.

        Args:
            name: A column of numbers or dates.
            bins: Their edges, or how many of equal width divide the range in the schema.
            privacy: Adds noise, for differential privacy.
            exact: Hides nothing and adds no noise, so each owner is asked.

        Returns:
            A DataFrame of one column, "count", by interval.
        """
        from hushtorch.tables import summary_analyses

        return summary_analyses.histogram(self._rows, name, bins, privacy, exact)

    def groupby(self, by: str | Sequence[str]) -> SharedGroups:
        """Groups the rows, for `mean()`, `sum()`, `count()`, `std()` or `size()`.

        Args:
            by: One column or several, as for `crosstab`.

        Returns:
            The groups. Nothing is revealed yet.
        """
        return SharedGroups(self._rows, [by] if isinstance(by, str) else [*by])

    def glm(
        self,
        formula: str,
        family: str = "gaussian",
        *,
        offset: str | None = None,
        exposure: str | None = None,
        maxiter: int = 15,
        exact: bool = False,
    ) -> GLMResult:
        """Fits a generalised linear model to the rows that have no gap in its columns.

        It reveals the coefficients, their standard errors and the number of rows, or else only
        what went wrong.

        Args:
            formula: As for statsmodels, such as "ill ~ age + np.log(income) + sex * job".
            family: "gaussian", "binomial" or "poisson", each with its canonical link.
            offset: A column to add to the linear predictor.
            exposure: For "poisson", a column whose logarithm is added.
            maxiter: The steps of Newton's method. All are taken, as convergence is secret.
            exact: Skips the checks of an allowed model, so each owner is asked.

        Returns:
            The coefficients and their uncertainty.

        Raises:
            UsageError: The formula or an option cannot work.
            DataError: Columns are collinear, the outcome is separated or outside the family's
                range, there are too few rows, or the fit did not converge.
            PrivacyError: An allowed model could tell of too few rows.
        """
        require_extra("tables", "formulaic")
        from hushtorch.tables.glm_analysis import glm

        return glm(self._rows, formula, family, offset, exposure, maxiter, exact)

    def _encoding(self, names: Sequence[str]) -> Encoding:
        if not (chosen := names or self.columns):
            raise UsageError("the table has no columns")
        return Encoding.of(Schema(tuple(map(self._rows.field, chosen))))

    def _with(self, **changes: Any) -> Self:
        table = copy.copy(self)
        table._rows = replace(self._rows, **changes)
        return table
