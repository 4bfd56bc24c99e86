"""A regression's table, in the clear."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

from hushtorch.ranges import require_fraction


class _Text(str):
    """A notebook shows it as it prints."""

    __repr__ = str.__str__


@dataclass(frozen=True, eq=False, repr=False)
class GLMResult:
    """What `SharedTable.glm` returns. The names are those of statsmodels.

    Attributes:
        formula: As it was given.
        family: "gaussian", "binomial" or "poisson".
        link: The family's canonical link.
        nobs: The number of rows that it rests on.
        params: The coefficients, as a Series by term.
        bse: Their standard errors.
    """

    formula: str
    family: str
    link: str
    nobs: int
    params: Any
    bse: Any

    @property
    def df_resid(self) -> int:
        """The rows less the coefficients."""
        return self.nobs - len(self.params)

    @property
    def tvalues(self) -> Any:
        """Each coefficient over its standard error."""
        return self.params / self.bse

    @property
    def pvalues(self) -> Any:
        """Two-sided, from the normal distribution, as for statsmodels' `glm`."""
        return self.tvalues.map(lambda z: math.erfc(abs(z) / math.sqrt(2)))

    def conf_int(self, alpha: float = 0.05) -> Any:
        """Gives Wald confidence intervals.

        Args:
            alpha: 0.05 is for intervals of 95%.

        Returns:
            A DataFrame by term, with the lower bounds in column 0 and the upper in column 1.

        Raises:
            UsageError: `alpha` is not between 0 and 1.
        """
        import pandas as pd

        require_fraction("alpha", alpha)
        margin = NormalDist().inv_cdf(1 - alpha / 2) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def summary(self, alpha: float = 0.05) -> str:
        """Lays out the regression table.

        Args:
            alpha: As for `conf_int`.

        Returns:
            Text to print.
        """
        table = self.conf_int(alpha).set_axis([f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"], axis=1)
        columns = {"coef": self.params, "std err": self.bse, "z": self.tvalues}
        for place, (name, column) in enumerate({**columns, "P>|z|": self.pvalues}.items()):
            table.insert(place, name, column)
        heading = f"{self.formula}\n{self.family} family, {self.link} link, {self.nobs:,} rows"
        return _Text(f"{heading}\n\n{table.to_string(float_format='{:.4g}'.format)}")

    def __repr__(self) -> str:
        return f"GLMResult({self.formula!r}, {self.family}, {self.nobs:,} rows)"
