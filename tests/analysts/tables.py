"""Tables as an analyst has them, with exact values."""

import numpy as np
import pandas as pd


def coupons(rows=4000, seed=0, effect=0.1):
    """A coin gives a coupon, which raises the chance of buying by `effect` for the young and lowers it for the old."""
    rng = np.random.default_rng(seed)
    age, given = rng.uniform(20, 60, rows), rng.random(rows) < 0.5
    young = age < 40
    return pd.DataFrame(
        {
            "time": pd.Timestamp("2026-03-01") + pd.to_timedelta(np.arange(rows) * 20 // rows, "D"),
            "obs_age": age,
            "country": rng.choice(["DE", "FR", "PE"], rows),
            "action": np.where(given, "coupon", "none"),
            "behavior_prob": 0.5,
            "reward": 1 * (rng.random(rows) < 0.3 + given * np.where(young, effect, -effect)),
            "churn": 1 * (rng.random(rows) < 0.3 - given * effect),
            "choice_young": np.where(young, "coupon", "none"),
            "choice_old": np.where(young, "none", "coupon"),
        }
    )


def by_name(report):
    return {c["name"]: c for c in report.to_dict()["candidates"]}


def holds(entry, value):
    return entry["lower"] < value < entry["upper"]
