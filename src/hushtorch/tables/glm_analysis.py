"""`glm` as an analysis that an owner can verify."""

from typing import Annotated, Any

from msgspec import Meta

from hushtorch.data.schema import Schema
from hushtorch.extras import require_extra
from hushtorch.tables import forms
from hushtorch.tables.analysis import register
from hushtorch.tables.forms import TableAnalysis
from hushtorch.tables.glm_result import GLMResult
from hushtorch.tables.rows import Rows

_MOST_STEPS = 100


@register
class Regression(TableAnalysis, frozen=True, kw_only=True):
    name = "glm"
    exact_risk = "a level or a term that few rows have is not hidden, and would tell of those rows"
    formula: Annotated[str, Meta(max_length=100_000)]
    family: Annotated[str, Meta(max_length=20)]
    offset: str | None
    exposure: str | None
    maxiter: int

    def why_unguarded(self, schema: Schema) -> str | None:
        require_extra("tables", "formulaic")
        from hushtorch.tables import glm_disclosure

        if self.offset is not None:
            return "an offset could give one row all the weight"
        if self.maxiter > _MOST_STEPS:
            return f"it takes over {_MOST_STEPS} steps"
        return glm_disclosure.why_disclosive(schema, self.formula)

    def subject(self) -> str:
        exposure = f", with the exposure {self.exposure!r}" * (self.exposure is not None)
        return f"{self.family.lower()} glm of {self.formula!r}{exposure}"

    def compute(self, rows: Rows, min_rows: int | None) -> Any:
        from hushtorch.tables.glm import glm

        options = self.offset, self.exposure, self.maxiter
        return glm(rows, self.formula, self.family, *options, min_rows)


def glm(
    rows: Rows,
    formula: str,
    family: str,
    offset: str | None,
    exposure: str | None,
    maxiter: int,
    exact: bool,
) -> GLMResult:
    from hushtorch.tables.glm import require_options

    require_options(rows, family, offset, exposure, maxiter)
    analysis = Regression(
        min_rows=forms.min_rows_of(rows),
        formula=str(formula),
        family=family,
        offset=offset,
        exposure=exposure,
        maxiter=int(maxiter),
    )
    result: GLMResult = forms.release(rows, analysis, exact)
    return result
