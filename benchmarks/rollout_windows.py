"""Bias and coverage when a window cuts the episodes of a rollout, against exact values.

python -m benchmarks.rollout_windows
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

import ope_jax as ope
from benchmarks.timing import header, row
from ope_jax.core.steps import pack
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy

GAMMA, STEPS, ENVS = 0.99, 40, 256
WORLD = random_mdp(seed=0, states=6, actions=2, horizon=30, stop=0.08)
BEHAVIOR = random_policy(WORLD, seed=1, sharpness=0.3)
CANDIDATES = mixtures(BEHAVIOR, random_policy(WORLD, seed=2), np.array([0.0, 0.3]))
TRUTH = WORLD.values(CANDIDATES, GAMMA)
ESTIMATOR = "wpdis"


def rollout(seed, steps=STEPS, envs=ENVS):
    """[steps, envs] arrays. Each environment is a stretch of one long stream, so it starts mid-episode."""
    stride = steps + WORLD.horizon  # no episode is in two environments
    log = pack(WORLD.sample(BEHAVIOR, envs * stride // 8, seed))
    fields = {name: getattr(log, name) for name in ("rewards", "behavior_logp", "actions", "observations")}
    fields["done"] = log.step + 1 == log.lengths[log.episode]
    index = np.arange(steps)[:, None] + stride * np.arange(envs) + WORLD.horizon
    return {name: x[index] for name, x in fields.items()}


@jax.jit
def each_way(fields):
    """The value and interval of each candidate, by each way of making episodes."""

    def cut(max_episodes=6 * ENVS):
        return ope.from_rollout(**fields, horizon=WORLD.horizon, max_episodes=max_episodes).episodes

    episodes = cut()
    flagless = replace(episodes, terminated=None, truncated=None)
    ways = {
        "`from_rollout`": episodes,
        "`from_rollout`, with rows for about half of the episodes": cut(3 * ENVS // 2),
        "finished episodes only": replace(
            flagless, lengths=jnp.where(episodes.unfinished, 0, episodes.lengths)
        ),
        "cut episodes taken as finished": flagless,
    }

    def interval(log):
        found = ope.estimate(
            log, ope.score(log, ope.Tabular(CANDIDATES)), gamma=GAMMA, estimators=[ESTIMATOR]
        )
        return jnp.stack([x[ESTIMATOR] for x in (found.value, found.lower, found.upper)])

    return {name: interval(log) for name, log in ways.items()}


def simulate(runs):
    """By way, [K] each: the relative bias, its standard error, and the share of intervals that cover."""
    results = [jax.device_get(each_way(rollout(seed))) for seed in range(runs)]
    summary = {}
    for name in results[0]:
        value, lower, upper = np.stack([result[name] for result in results], 1)
        error = value / TRUTH - 1
        summary[name] = error.mean(0), error.std(0) / runs**0.5, ((lower <= TRUTH) & (upper >= TRUTH)).mean(0)
    return summary


if __name__ == "__main__":
    header("Episodes made by", "Bias, on-policy", "Covered", "Bias, off-policy", "Covered")
    for name, columns in simulate(1000).items():
        cells = [
            (f"{bias:+.1%} ± {noise:.1%}", f"{covered:.0%}")
            for bias, noise, covered in zip(*columns, strict=True)
        ]
        row(name, *cells[0], *cells[1])
