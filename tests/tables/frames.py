"""A table in raw units, with each kind of column, and gaps."""

import numpy as np
import pandas as pd

import hushtorch as sy


def people(count=120, seed=0):
    random = np.random.default_rng(seed)
    age = random.integers(18, 90, count)
    frame = pd.DataFrame(
        {
            "age": age,
            "income": (random.lognormal(10, 0.8, count) + 400 * age).round(2),
            "level": random.lognormal(-13, 1, count),
            "turnover": random.normal(3e14, 1e6, count),
            "job": random.choice(["cook", "nurse", "pilot"], count),
            "smokes": random.random(count) < 0.4,
            "seen": pd.Timestamp("2024-01-01")
            + pd.to_timedelta(random.integers(0, 400, count), "D"),
            "ill": (random.random(count) < 1 / (1 + np.exp((50 - age) / 20))).astype(int),
            "visits": random.poisson(np.exp(age / 40)),
        }
    )
    frame.loc[::7, "income"] = np.nan
    frame.loc[3::11, "level"] = np.nan
    frame.loc[5::13, "job"] = None
    return frame


def shared(frame, holders=2, **options):
    *workers, dealer = (sy.VirtualWorker(id=f"table-{number}") for number in range(holders + 1))
    return sy.share_table(frame, *workers, crypto_provider=dealer, **options)


def assert_same(got, expected, rtol=1e-6):
    """Layouts must be equal. Only the resolution of dates and the width of types may differ."""
    check = pd.testing.assert_series_equal if got.ndim == 1 else pd.testing.assert_frame_equal
    check(got, expected, check_dtype=False, check_exact=False, rtol=rtol, atol=0)
