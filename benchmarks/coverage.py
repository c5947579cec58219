"""How often the default intervals and the guaranteed bounds hold, and how often selection errs.

The verdict rule was chosen on tasks 0 to 7 of each kind; these are tasks 100 and up.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import ope_jax as ope
from benchmarks.coverage_settings import KINDS, make_task
from benchmarks.timing import header, row
from ope_jax.inference.intervals import t_quantile

WELL = 0.94


def run_task(kind, seed, logs):
    """[5, logs, 4]: verdict; covered; covered by the textbook t interval; by the bounds; their relative width."""
    task, found = make_task(kind, seed), []
    for log in range(logs):
        bounded = kind != "estimated propensities"
        evidence = task.evaluate(log, reward_bounds=task.reward_bounds if bounded else None).evidence
        value, stderr, lower, upper, verdict = (
            evidence.headline(getattr(evidence.estimates, key))
            for key in ("value", "stderr", "lower", "upper", "verdict")
        )
        textbook = abs(value - task.truth) <= t_quantile(1.96, evidence.episodes - 1) * stderr
        low, high = evidence.guaranteed["betting"] if bounded else np.full((2, 4), np.nan)
        held = (low <= task.truth) & (task.truth <= high) if bounded else low
        with np.errstate(all="ignore"):
            width = (high - low) / (upper - lower)
        numbered = verdict < ope.Verdict.NO_OVERLAP
        found.append(
            [
                verdict,
                numbered & (lower <= task.truth) & (task.truth <= upper),
                numbered & textbook,
                held,
                width,
            ]
        )
    return np.array(found, float).swapaxes(0, 1)


def share(flags):
    return f"{np.mean(flags):.1%}" if np.size(flags) else "-"


def show(label, runs):
    verdict, covered, textbook, held, width = runs
    cells = [share(verdict == 0), *(share(covered[verdict == code]) for code in range(3))]
    flagged = [share(verdict[:, each.mean(0) >= WELL] > 0) for each in (textbook, covered)]
    bounded, finite = held[:, ~np.isnan(held[0])], width[np.isfinite(width) & (verdict == 0)]
    worst = share(bounded.mean(0).min(keepdims=True)) if bounded.size else "-"
    row(label, verdict.shape[1], *cells, *flagged, worst, f"{np.median(finite):.1f}" if finite.size else "-")


def equal_candidates(seed, count=500, candidates=50, gain=0.0):
    """Two actions, of which the second pays 1 more. Each candidate leans to a random side in each context."""
    rng = np.random.default_rng(seed)
    action = rng.random((count, 1)) < 0.5
    rewards = action + 3 * rng.normal(size=(count, 1))
    chance = 0.5 + 0.2 * rng.choice([-1, 1], (candidates, count, 1))
    if gain:
        chance[0] = 0.5 + gain
    episodes = ope.Episodes(rewards, np.ones(count, int), np.full((count, 1), np.log(0.5)))
    found = ope.evaluate(
        episodes, ope.Scores(np.log(np.where(action, chance, 1 - chance))), gamma=1, estimators=["wpdis"]
    ).to_dict()
    selection, first, logged = found["selection"], found["candidates"][0], found["logged"]
    highest = max(each["value"] for each in found["candidates"])
    better = selection["better_than_logged"]
    return (
        bool(better),
        first["name"] in better,
        first["lower"] > logged["upper"],
        highest - 0.5,
        selection["best"]["value"] - 0.5,
    )


def show_selection(logs):
    wrong, _, _, naive, corrected = np.mean([equal_candidates(seed) for seed in range(logs)], 0)
    _, paired, unpaired, _, _ = np.mean(
        [equal_candidates(seed, 3000, gain=0.02) for seed in range(logs // 10)], 0
    )
    print(f"\n50 candidates as good as the logging policy: one is called better in {wrong:.1%} of logs.")
    print(f"The highest estimate is {naive:+.3f} off on average, and {corrected:+.3f} once corrected.")
    print(
        f"A gain of 0.02 among them is found in {paired:.0%} of logs; by separate intervals, {unpaired:.0%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=8, help="of each kind; each has four candidates")
    parser.add_argument("--logs", type=int, default=200)
    arguments = parser.parse_args()
    header(
        *("kind", "settings", "called reliable", "reliable covers", "caution covers", "unreliable covers"),
        *("flagged (A)", "flagged (B)", "bounds, worst setting", "bounds, width"),
    )
    by_kind, seeds = {}, range(100, 100 + arguments.tasks)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for kind in KINDS:
            by_kind[kind] = np.concatenate(
                list(pool.map(run_task, *zip(*((kind, s, arguments.logs) for s in seeds), strict=True))), 2
            )
            show(kind, by_kind[kind])
    show("all with logged propensities", np.concatenate([by_kind[kind] for kind in KINDS[:-1]], 2))
    show("all", np.concatenate(list(by_kind.values()), 2))
    show_selection(5 * arguments.logs)
