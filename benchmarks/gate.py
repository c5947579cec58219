"""A gate that is checked on each of 28 days as the log grows: how often it passes, with and without `anytime`."""

from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np

import ope_jax as ope
from benchmarks.timing import header, row

DAYS, RUNS = 28, 300
# Rows a day, rewards with a given mean, that mean, and further options.
SETTINGS = {
    "normal rewards": (200, lambda rng, mean: rng.normal(mean), 1.0, {"q": None}),
    "2% clicks": (1000, lambda rng, mean: 1.0 * (rng.random(len(mean)) < mean), 0.02, {"q": None}),
    "lognormal, with Q": (100, lambda rng, mean: mean * rng.lognormal(-0.5, 1, len(mean)), 1.0, {}),
    "against a near rival": (
        300,
        lambda rng, mean: 1.0 * (rng.random(len(mean)) < mean),
        0.3,
        {"q": None, "against": "live"},
    ),
}


def looks(setting, gain, anytime, seed):
    """[DAYS] whether it passed. The candidate takes action 1 for half the rows; the rival, for 45%."""
    (daily, draw, mean, options), rng = SETTINGS[setting], np.random.default_rng(seed)
    x, actions = rng.random(DAYS * daily), 1 * (rng.random(DAYS * daily) < 0.3)
    table = {
        "obs": x,
        "action": actions,
        "behavior_prob": np.where(actions, 0.3, 0.7),
        "choice_new": 1 * (x < 0.5),
    }
    table["reward"] = draw(rng, mean * (1 + gain * actions))
    table |= {"choice_live": 1 * (x < 0.45)} if "against" in options else {}
    days = ({name: column[: day * daily] for name, column in table.items()} for day in range(1, DAYS + 1))
    return [ope.evaluate(log, require="new", anytime=anytime, **options).passed for log in days]


def first_day(shares):
    return int(np.argmax(shares >= 0.8)) + 1 if shares.max() >= 0.8 else f"over {DAYS}"


if __name__ == "__main__":
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:

        def passes(*job, runs=RUNS):
            return np.array(list(pool.map(partial(looks, *job), range(runs), chunksize=10)))

        header("no true gain", "runs that pass", "with `anytime`")
        for setting in SETTINGS:
            row(setting, *(f"{passes(setting, 0, anytime).any(1).mean():.1%}" for anytime in (False, True)))
        header("a true gain", "days for an 80% chance: one look", "daily looks with `anytime`")
        for setting, gain in ("normal rewards", 0.7), ("2% clicks", 2.4):
            once, always = (passes(setting, gain, anytime, runs=100) for anytime in (False, True))
            row(setting, first_day(once.mean(0)), first_day(np.maximum.accumulate(always, 1).mean(0)))
