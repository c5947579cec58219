"""Logs, candidates and true values for the fitted Q benchmarks."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ope_jax as ope
from ope_jax.worlds.catalog import icu_sepsis, mixtures, random_mdp, random_policy
from ope_jax.worlds.linear import linear_policies, linear_world

COUNT = 16


@dataclass
class Problem:
    episodes: ope.Episodes
    candidates: Any
    truth: np.ndarray
    gamma: float


def _from_table(world, behavior, target, features, episodes, gamma, seed):
    """A tabular world of which a network sees only `features` [S, D]."""
    tables = mixtures(behavior, target, np.linspace(0, 1, COUNT))
    log = world.sample(behavior, episodes, seed)
    longest = log.lengths.max()
    log = jax.tree.map(lambda x: x[:, :longest] if x.ndim > 1 else x, log)
    probs = ope.ActionProbs(tables.astype(np.float32)[:, log.observations])
    log = replace(log, observations=features[log.observations], final_observations=None)
    return Problem(log, probs, world.values(tables, gamma), gamma)


def _softened_best(world, behavior, gamma, share):
    best = world.q_values(behavior[None], gamma)[0, 0] - 1e9 * (behavior == 0)
    return (1 - share) * behavior + share * np.eye(best.shape[1])[best.argmax(1)]


def tabular(seed, episodes=10_000):
    world = random_mdp(seed, states=20, actions=4, horizon=30, stop=0.02)
    behavior = random_policy(world, seed, 0.5)
    target = _softened_best(world, behavior, 0.98, 0.9)
    return _from_table(world, behavior, target, np.eye(21, dtype=np.float32), episodes, 0.98, seed)


def deterministic(seed, episodes=2000):
    """Candidates that follow a good policy in more and more states, and a poor one elsewhere.

    Episodes never end early, since d3rlpy's Huber loss underweights rare endings and settles on a wrong value.
    """
    world = random_mdp(seed, states=20, actions=4, horizon=30)
    behavior = random_policy(world, seed, 0.5)
    q = world.q_values(behavior[None], 0.98)[0, 0]
    switched = np.arange(21) < np.linspace(0, 20, COUNT)[:, None]
    choices = np.where(switched, q.argmax(1), q.argmin(1))
    log = world.sample(behavior, episodes, seed)
    log = replace(log, observations=np.eye(21, dtype=np.float32)[log.observations], final_observations=None)
    tables = np.eye(4, dtype=np.float32)[choices]
    return Problem(log, ope.Policies(_look_up, tables), world.values(tables, 0.98), 0.98)


def _look_up(table, one_hot):
    return ope.Greedy(one_hot @ table)


def sepsis(seed, path, episodes=10_000):
    world, expert, features = icu_sepsis(path)
    target = _softened_best(world, expert, 1.0, 0.5)
    return _from_table(world, expert, target, features.astype(np.float32), episodes, 1.0, seed)


def continuous(seed, std=0.5, episodes=5000):
    world = linear_world(seed, states=4, actions=2, horizon=30)
    gains = world.gains(np.linspace(0, 0.8, COUNT))
    log = world.sample(world.gains([0.3])[0], 0.8, episodes, seed)
    return Problem(log, linear_policies(gains, std), world.values(gains, std, 0.98), 0.98)


def scales(seed):
    """`continuous`, seen in units from 1e-4 to 1e5, off centre, and paid in thousands around a million."""
    problem = continuous(seed)
    unit = np.array([1e-4, 1.0, 1e2, 1e5])
    log = problem.episodes
    log = replace(log, observations=(log.observations + 50) * unit, rewards=1e6 + 1e3 * log.rewards)
    inner = problem.candidates
    candidates = ope.Policies(lambda params, seen: inner.apply(params, seen / unit - 50), inner.params)
    return Problem(log, candidates, 1e3 * problem.truth + 1e6 * (0.98 ** np.arange(30)).sum(), 0.98)


def _push(weights, states):
    lean = states @ weights
    return jnp.stack([jnp.zeros_like(lean), lean], -1)


def _push_greedily(weights, states):
    return ope.Greedy(_push(weights, states))


@partial(jax.jit, static_argnums=(1, 2))
def _play(weights, count, horizon, key):
    """gymnax CartPole under a logistic policy: states, actions, their log-probabilities, and end flags."""
    import gymnax

    env, settings = gymnax.make("CartPole-v1")

    def step(carry, key):
        seen, state = carry
        logits = _push(weights, seen)
        action = jax.random.categorical(key, logits)
        after, state, _, done, _ = jax.vmap(lambda s, a: env.step_env(key, s, a, settings))(state, action)
        return (after, state), (seen, action, ope.Categorical(logits).log_prob(action), done)

    first, rest = jax.random.split(key)
    start = jax.vmap(lambda key: env.reset_env(key, settings))(jax.random.split(first, count))
    return jax.tree.map(
        lambda x: x.swapaxes(0, 1), jax.lax.scan(step, start, jax.random.split(rest, horizon))[1]
    )


def cartpole(seed, greedy=False, episodes=2000, horizon=200, gamma=0.99):
    """Logistic controllers from poor to good; the truth is the mean of 4,000 episodes of each."""
    rng = np.random.default_rng(seed)
    good = np.array([0.3, 1.0, 15.0, 3.0]) * rng.uniform(0.8, 1.2, 4)
    weights = np.linspace(0.1, 1.0, COUNT)[:, None] * good
    if greedy:  # scale means nothing to a greedy policy, so these differ in how much they damp the pole
        weights = np.stack([[0, 0, 1, damping] for damping in np.linspace(-0.03, 0.03, COUNT)]) * good[2]

    def lengths(done):
        return np.where(done.any(1), done.argmax(1) + 1, horizon)

    played = (_play(w * (1e6 if greedy else 1), 4000, horizon, jax.random.key(seed + 1))[3] for w in weights)
    truth = np.array([np.mean((1 - gamma ** lengths(np.asarray(done))) / (1 - gamma)) for done in played])
    seen, actions, logp, done = jax.device_get(_play(0.4 * good, episodes, horizon, jax.random.key(seed)))
    ended = done.any(1)
    log = ope.Episodes(
        np.ones_like(logp), lengths(done), logp, actions, seen, terminated=ended, truncated=~ended
    )
    return Problem(log, ope.Policies(_push_greedily if greedy else _push, weights), truth, gamma)
