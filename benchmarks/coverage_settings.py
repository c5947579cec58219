"""Random tasks with exact values, of every kind on which intervals are known to struggle."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import ope_jax as ope
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy
from ope_jax.worlds.linear import linear_world

GAMMA = 0.98
KINDS = (
    "dense rewards",
    "sparse rewards",
    "rare rewards",
    "heavy-tailed rewards",
    "deterministic candidates",
    "continuous actions",
    "fitted Q",
    "estimated propensities",
)


@dataclass(frozen=True)
class Task:
    """A world, a logging policy, a log size and four candidates: four settings."""

    truth: np.ndarray
    evaluate: Callable[..., ope.Report]  # (the log's seed, **options)
    reward_bounds: tuple[float, float]


def make_task(kind, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    count = int(rng.choice([100, 300, 1000, 3000]))
    shares = np.sort(rng.uniform(0.02, 1, 4))
    return (
        _continuous(rng, count, shares)
        if kind == "continuous actions"
        else _tabular(kind, rng, count, shares)
    )


def _tabular(kind, rng, count, shares):
    seed, deterministic = int(rng.integers(2**30)), kind == "deterministic candidates"
    horizon = int(rng.choice([1, 2, 3, 5] if deterministic else [1, 3, 5, 10, 20]))
    stop = 0.2 if kind == "sparse rewards" else rng.choice([0, 0.1])
    world = random_mdp(seed, int(rng.integers(3, 12)), int(rng.integers(2, 5)), horizon, stop, noise=0)
    if kind == "sparse rewards":
        world = replace(world, reward=world.reward * world.terminal)
    if kind == "rare rewards":
        world = replace(world, reward=world.reward * rng.choice([0.003, 0.01, 0.05]))
    behavior = random_policy(world, seed + 1, 0.7)
    policies = mixtures(behavior, random_policy(world, seed + 2, 1.5), shares)
    if deterministic:
        policies = np.eye(behavior.shape[1])[policies.argmax(-1)]
    tail = rng.choice([1.0, 1.5, 2.0])

    def evaluate(log_seed, **options):
        episodes, noise = (
            world.sample(behavior, count, [seed, log_seed]),
            np.random.default_rng([log_seed, seed, 1]),
        )
        mean = episodes.rewards
        if kind == "heavy-tailed rewards":
            rewards = mean * noise.lognormal(-(tail**2) / 2, tail, mean.shape)
        else:
            rewards = (noise.random(mean.shape) < mean).astype(float)
        logp = None if kind == "estimated propensities" else episodes.behavior_logp
        q = "auto" if kind in ("fitted Q", "estimated propensities") else None
        episodes = replace(episodes, rewards=rewards, behavior_logp=logp)
        return ope.evaluate(episodes, ope.Tabular(policies), gamma=GAMMA, q=q, **options)

    highest = np.inf if kind == "heavy-tailed rewards" else 1
    return Task(world.values(policies, GAMMA), evaluate, (0, highest))


def _continuous(rng, count, shares):
    seed, std = int(rng.integers(2**30)), 1.0
    world = linear_world(seed, horizon=int(rng.choice([1, 3, 5, 10])))
    logged, gains = world.gains(np.array([0.3]))[0], world.gains(0.3 + 0.4 * shares)

    def evaluate(log_seed, **options):
        episodes = world.sample(logged, std, count, [seed, log_seed])
        gap = episodes.actions - np.einsum("kds,nhs->knhd", gains, episodes.observations)
        logp = (-0.5 * (gap / std) ** 2 - np.log(std * np.sqrt(2 * np.pi))).sum(-1)
        return ope.evaluate(episodes, ope.Scores(logp), gamma=GAMMA, **options)

    return Task(world.values(gains, std, GAMMA), evaluate, (-np.inf, 1))
