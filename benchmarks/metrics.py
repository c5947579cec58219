"""What several metrics, and segments, cost beside one run."""

from functools import partial

import numpy as np
import pandas as pd

import ope_jax as ope
from benchmarks.timing import best, header, row

METRICS = ["reward", "spend", "churn"]


def analysts_table(rows, seed=0):
    """12 numbers and 2 categories as features, 4 actions, 3 metrics and 8 rules."""
    rng = np.random.default_rng(seed)
    x, actions, labels = (
        rng.normal(size=(rows, 12)),
        rng.integers(0, 4, rows),
        np.array(["none", "mail", "call", "gift"]),
    )
    columns = {f"obs_{i}": each for i, each in enumerate(x.T)}
    columns |= {name: rng.choice(list("abcdefgh"), rows) for name in ("obs_plan", "obs_country")}
    columns |= {"action": labels[actions], "behavior_prob": 0.25}
    columns |= {
        name: np.tanh(x[np.arange(rows), actions + i]) + rng.normal(size=rows)
        for i, name in enumerate(METRICS)
    }
    return pd.DataFrame(columns | {f"choice_rule{k}": labels[x[:, k : k + 4].argmax(1)] for k in range(8)})


def seconds(frame, **options):
    return best(lambda: str(ope.evaluate(frame, **options)), 2)[1]


if __name__ == "__main__":
    header("rows", "propensities", "one metric, s", "three, in runs", "and 8 segments")
    for rows, logged in (5_000, True), (200_000, True), (20_000, False):
        run = partial(seconds, analysts_table(rows).drop(columns=[] if logged else "behavior_prob"))
        one = run()
        row(
            f"{rows:,}",
            "logged" if logged else "estimated",
            one,
            run(metrics=METRICS) / one,
            run(metrics=METRICS, by="obs_country") / one,
        )
