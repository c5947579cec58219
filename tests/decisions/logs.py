"""Small logs with known values, and counting over many of them."""

import numpy as np

import ope_jax as ope
from benchmarks.coverage.task import choose, one_step

USABLE = ("reliable", "caution")


def summaries(task, count, **options):
    """The reports on `count` seeded logs of a benchmark task."""
    logs = (task.draw(np.random.default_rng(seed)) for seed in range(count))
    return [ope.evaluate(*log, **{"gamma": 1, **task.options, **options}).to_dict() for log in logs]


def misses(found, truth, k=0):
    """How many usable intervals leave out the truth."""
    entries = [each["candidates"][k] for each in found]
    return sum(c["verdict"] in USABLE and not c["lower"] <= truth <= c["upper"] for c in entries)


def recommendations(found):
    return sum(bool(each["selection"]["better_than_logged"]) for each in found)


def first(*inputs, **options):
    return ope.evaluate(*inputs, **{"gamma": 1, **options}).to_dict()["candidates"][0]


def rows(seed, count, behavior, means, stated=None, observations=None):
    """One-step episodes with 0/1 rewards. `stated` are the propensities as the log gives them."""
    rng, behavior = np.random.default_rng(seed), np.asarray(behavior, float)
    actions = choose(rng, np.broadcast_to(behavior, (count, behavior.shape[-1])))
    rewards = (rng.random(count) < np.asarray(means)[actions]).astype(float)
    return one_step(
        rewards, np.asarray(behavior if stated is None else stated)[actions], actions, observations
    )


def everywhere(episodes, *policies):
    """Candidates that ignore the observation."""
    shape = (len(policies), *episodes.rewards.shape, len(policies[0]))
    return ope.ActionProbs(np.broadcast_to(np.array(policies, float)[:, None, None], shape))
