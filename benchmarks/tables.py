"""Times summaries and regressions on three processes, and compares with pandas and statsmodels."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from timing import print_row

import hushtorch as sy

ROWS, COLUMNS = 10_000, 20


def incomes() -> pd.DataFrame:
    """Columns in raw units that are correlated, and an outcome for each family."""
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(ROWS, COLUMNS)) + rng.normal(size=(ROWS, 1))
    frame = pd.DataFrame(np.exp(10 + scores / 2).round(2)).add_prefix("x")
    signal = (frame["x0"] - frame["x1"]) / 1e5
    return frame.assign(
        gaussian=rng.normal(5e4 + 1e4 * signal, 2e4),
        binomial=(rng.logistic(size=ROWS) < 3 * signal - 1).astype(int),
        poisson=rng.poisson(np.exp(signal / 2)),
    )


def timed(ask: Callable[..., Any], *arguments: Any) -> tuple[Any, dict[str, str]]:
    sy.synchronize()
    with sy.traffic() as sent:
        start = time.perf_counter()
        answer = ask(*arguments)
        seconds = time.perf_counter() - start
    total = sent.bytes + sent.dealer_bytes + sent.coordinator_bytes
    costs = {"Seconds": f"{seconds:.1f}", "Rounds": f"{sent.rounds:,}", "MB": f"{total / 1e6:,.0f}"}
    return answer, costs


def main(*holders: sy.Worker, dealer: sy.Worker) -> None:
    raw = incomes()
    fair = sm.datasets.fair.load_pandas().data
    fair["affairs"] = (fair["affairs"] > 0).astype(int)
    visits = sm.datasets.randhie.load_pandas().data
    terms = " + ".join(raw.columns[:COLUMNS])
    fits = [("incomes", raw, f"{y} ~ {terms}", y) for y in raw.columns[COLUMNS:]]
    fits.append(("fair", fair, "affairs ~ " + " + ".join(fair.columns[:-1]), "binomial"))
    fits.append(("randhie", visits, "mdvis ~ " + " + ".join(visits.columns[1:]), "poisson"))
    for number, (name, frame, formula, family) in enumerate(fits, 1):
        table = sy.share_table(frame, *holders, crypto_provider=dealer)
        got, costs = timed(table.glm, formula, family)
        exact = smf.glm(formula, frame, family=getattr(sm.families, family.title())()).fit()
        errors = (got.params - exact.params) / exact.bse, got.bse / exact.bse - 1
        error = ", ".join(f"{each.abs().max():.0e}" for each in errors)
        print_row({"Question": f"`glm`, {family}, on {name}", **costs, "Error": error}, number)

    frame = raw.iloc[:, :COLUMNS].assign(group=raw["binomial"])
    table = sy.share_table(frame, *holders, crypto_provider=dealer)
    summaries = {
        "describe()": lambda rows: rows.describe(),
        "corr()": lambda rows: rows.corr(),
        "groupby().mean()": lambda rows: rows.groupby("group").mean(),
    }
    for number, (name, ask) in enumerate(summaries.items(), len(fits) + 1):
        got, costs = timed(ask, table)
        error = ((got - ask(frame)) / ask(frame)).abs().max(axis=None)
        print_row({"Question": f"`{name}` on incomes", **costs, "Error": f"{error:.0e}"}, number)


if __name__ == "__main__":
    with sy.local_cluster("alice", "bob", "dealer") as (alice, bob, third):
        main(alice, bob, dealer=third)
