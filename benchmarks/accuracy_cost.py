"""What each further estimator costs, beside the basic seven together, and what the tabular model costs."""

import time
from functools import partial

import jax
import numpy as np

import ope_jax as ope
from benchmarks.timing import best, header, row
from ope_jax.estimators.registry import ESTIMATORS, STANDARD
from ope_jax.worlds import catalog

CANDIDATES, EPISODES, STEPS = 32, 10_000, 100


def timed(call, repeats=5):
    """The best wall-clock milliseconds of a burst, and the CPU milliseconds of one more call."""
    seconds = best(call, repeats)[1]
    start = time.process_time()
    jax.block_until_ready(call())
    return 1000 * seconds, 1000 * (time.process_time() - start)


def main():
    world = catalog.random_mdp(0, horizon=STEPS)
    behavior, target = (catalog.random_policy(world, seed) for seed in (1, 2))
    probs = catalog.mixtures(behavior, target, np.linspace(0, 0.5, CANDIDATES))
    episodes = world.sample(behavior, EPISODES, 0)

    def fitted():
        return ope.fit_q(episodes, ope.Tabular(probs), gamma=0.99).score(episodes, ope.Tabular(probs))

    inputs = jax.device_put((episodes, fitted()))

    def estimate(names):
        return timed(partial(ope.estimate, *inputs, gamma=0.99, estimators=names))

    basic = [estimator.name for estimator in STANDARD]
    costs = {"the basic seven": estimate(basic)}
    costs |= {name: estimate([name]) for name in ESTIMATORS if name not in basic}
    costs["tabular fit and scores"] = timed(fitted, 1)
    header(f"{CANDIDATES} x {EPISODES:,} x {STEPS}", "ms", "times the seven", "the same in CPU time")
    for name, (wall, cpu) in costs.items():
        row(name, round(wall), wall / costs["the basic seven"][0], cpu / costs["the basic seven"][1])


if __name__ == "__main__":
    main()
