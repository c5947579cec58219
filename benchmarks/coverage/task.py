"""What a family of settings gives the benchmark, and the parts that families are built from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

import ope_jax as ope
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy

GAMMA = 0.98
SIZES = (100, 300, 1000, 3000)


@dataclass(frozen=True)
class Task:
    """A world, a logging policy, a log size and a few candidates, each of which is one setting."""

    truth: np.ndarray  # [K]
    logged: float  # the logging policy's true value
    draw: Callable  # a random generator -> (episodes, candidates)
    options: dict = field(default_factory=dict)  # for `evaluate`
    true: tuple[str, ...] = ()  # assumptions that hold; the task is run with and without them
    false: tuple[str, ...] = ()  # assumptions that do not; estimates that name one may miss
    normal: bool = False  # rewards have normal noise
    network: bool = False


def choose(rng, probs):
    """One index from each row of `probs`."""
    cumulative = probs.cumsum(-1)
    return (cumulative <= rng.random((*probs.shape[:-1], 1)) * cumulative[..., -1:]).sum(-1)


def softmax(logits):
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return odds / odds.sum(-1, keepdims=True)


def four_shares(rng):
    return np.sort(rng.uniform(0.02, 1, 4))


def epsilon_greedy(best, actions, epsilon):
    return epsilon / actions + (1 - epsilon) * np.eye(actions)[best]


def coin_flips(rng, mean):
    return (rng.random(mean.shape) < mean).astype(float)


def normal_noise(rng, mean):
    return mean + 0.5 * rng.normal(size=mean.shape)


def one_step(rewards, propensities, actions, observations=None, **more):
    """Episodes of one step, from [N] columns."""
    return ope.Episodes(
        rewards[:, None],
        np.ones(len(rewards), int),
        None if propensities is None else np.log(propensities)[:, None],
        actions[:, None],
        None if observations is None else observations[:, None],
        **more,
    )


def bandit(means, behavior, policies, count, noise, change=None, contexts=None, **task):
    """One step: `means` and `behavior` are [S, A], and `policies` [K, S, A]."""
    contexts = np.full(len(means), 1 / len(means)) if contexts is None else contexts

    def draw(rng):
        states = rng.choice(len(means), count, p=contexts)
        actions = choose(rng, behavior[states])
        episodes = one_step(noise(rng, means[states, actions]), behavior[states, actions], actions, states)
        return (change(rng, episodes) if change else episodes), ope.Tabular(policies)

    return Task((policies * means).sum(-1) @ contexts, (behavior * means).sum(-1) @ contexts, draw, **task)


def tabular(world, behavior, policies, count, noise, change=None, gamma=GAMMA, options=None, **task):
    """`world` gives mean rewards, and `noise` the logged ones. `change` may then alter the log."""

    def draw(rng):
        episodes = world.sample(behavior, count, rng)
        episodes = replace(episodes, rewards=noise(rng, episodes.rewards))
        return (change(rng, episodes) if change else episodes), ope.Tabular(policies)

    values = world.values(np.concatenate([policies, behavior[None]]), gamma)
    return Task(values[:-1], values[-1], draw, {"gamma": gamma, **(options or {})}, **task)


def random_problem(rng, horizons=(1, 3, 5, 10, 20), stops=(0, 0.1), reach=1.0):
    """A random world, a logging policy, and four candidates from near it to `reach` of the way to another."""
    seed = int(rng.integers(2**30))
    size = int(rng.integers(3, 12)), int(rng.integers(2, 5)), int(rng.choice(horizons))
    world = random_mdp(seed, *size, rng.choice(stops), noise=0)
    behavior = random_policy(world, seed + 1, 0.7)
    return world, behavior, mixtures(behavior, random_policy(world, seed + 2, 1.5), reach * four_shares(rng))


def without_propensities(_, episodes):
    return replace(episodes, behavior_logp=None)
