"""The default interval beside vw-estimators' Cressie-Read interval, on one-step logs with no Q-model.

The peer has its default bounds on the weights, and the logged range of rewards.
"""

import numpy as np
from estimators.bandits import cressieread

import ope_jax as ope
from benchmarks.coverage import development, held_out
from benchmarks.coverage.runs import logs_of, make_task
from benchmarks.timing import header, row

FAMILIES = (
    development.epsilon_greedy_successes,
    development.epsilon_greedy_clicks,
    development.epsilon_greedy_revenue,
    development.epsilon_greedy_normal,
    development.classification,
    held_out.annealed_logger,
)
TASKS, LOGS = 2, 100


def theirs(logged, rewards, probs):
    interval = cressieread.Interval(rmin=rewards.min(), rmax=rewards.max())
    for example in zip(logged.tolist(), rewards.tolist(), probs.tolist(), strict=True):
        interval.add_example(*example)
    return interval.get()


def both(episodes, candidates):
    """[K, 5]: whether ours is usable, its ends, and the peer's."""
    logged, rewards = np.exp(episodes.behavior_logp[:, 0]), episodes.rewards[:, 0]
    found = ope.evaluate(episodes, candidates, gamma=1, q=None).to_dict()["candidates"]
    return [
        [c["verdict"] in ("reliable", "caution"), c["lower"], c["upper"], *theirs(logged, rewards, probs)]
        for c, probs in zip(found, np.exp(ope.score(episodes, candidates).logp[..., 0]), strict=True)
    ]


def settings(family, number):
    """[5, K]: the share of usable logs; misses among all logs and the width ratio among the usable."""
    task = make_task(family, number)
    usable, *ends = np.array([both(*log) for log in logs_of(task, number, LOGS)], float).transpose(2, 0, 1)
    ours, peer = (~((low <= task.truth) & (task.truth <= high)) for low, high in (ends[:2], ends[2:]))
    ratios = np.ma.masked_array((ends[1] - ends[0]) / (ends[3] - ends[2]), usable == 0)
    shares = usable, ours * usable, peer * usable, peer
    return np.array([*(x.mean(0) for x in shares), np.ma.median(ratios, 0).filled(np.nan)])


if __name__ == "__main__":
    header(
        "family",
        "usable",
        "ours missed",
        "theirs, on those logs",
        "theirs, on all",
        "width, ours over theirs",
    )
    for family in FAMILIES:
        usable, *missed, ratios = np.hstack([settings(family, number) for number in range(TASKS)])
        width = f"{np.nanmedian(ratios):.2f} ({np.nanmin(ratios):.2f} to {np.nanmax(ratios):.2f})"
        row(
            family.__name__.replace("_", " "),
            f"{usable.mean():.0%}",
            *(f"{x.max():.0%}" for x in missed),
            width,
        )
