"""A plain model-based baseline: three networks learn the dynamics, and candidates are played on each."""

from functools import partial
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.control.acting import act
from benchmarks.control.jobs import GAMMA
from benchmarks.control.transitions import (
    ActionSpace,
    Scale,
    first_observations,
    minibatch,
    network_inputs,
    transitions_of,
)

MEMBERS, WIDTH, UPDATES, BATCH = 3, 128, 5000, 128
OPTIMISER = optax.adam(optax.cosine_decay_schedule(2e-3, UPDATES))
OPEN_HORIZON = 500  # for a log that never meets the time limit; discounting leaves under 1% beyond it


class Scales(NamedTuple):
    observation: Scale
    change: Scale
    reward: Scale


class Dynamics(nn.Module):
    """The standardised change in state and reward, and the logit of termination."""

    space: ActionSpace

    @nn.compact
    def __call__(self, scales, observations, actions):
        x = network_inputs(scales.observation, self.space, observations, actions)
        for _ in range(2):
            x = nn.silu(nn.Dense(WIDTH)(x))
        x = nn.Dense(observations.shape[1] + 2)(x)
        return x[:, :-2], x[:, -2], x[:, -1]


def loss(params, network, scales, batch):
    change, reward, ending = network.apply(params, scales, batch.observations, batch.actions)
    true_change = scales.change.standardise(batch.next_observations - batch.observations)
    return (
        optax.huber_loss(change, true_change).mean()
        + optax.huber_loss(reward, scales.reward.standardise(batch.rewards)).mean()
        + optax.sigmoid_binary_cross_entropy(ending, batch.terminated).mean()
    )


@partial(jax.jit, static_argnames="network")
def fit(network, scales, transitions, key):
    def update(learner, key):
        params, moments = learner
        gradient = jax.grad(loss)(params, network, scales, minibatch(transitions, BATCH, key))
        change, moments = OPTIMISER.update(gradient, moments)
        return (optax.apply_updates(params, change), moments), None

    init_key, batch_key = jax.random.split(key)
    params = network.init(init_key, scales, transitions.observations[:1], transitions.actions[:1])
    return jax.lax.scan(update, (params, OPTIMISER.init(params)), jax.random.split(batch_key, UPDATES))[0][0]


@partial(jax.jit, static_argnames=("network", "kind"))
def played_values(network, params, scales, ranges, candidates, kind, starts, step_keys):
    """[K] mean returns on one member. Each step's reward counts by the chance that the episode is still going."""
    observation_range, reward_range = ranges

    def step(candidate, carry, key):
        observations, weights = carry
        actions, _ = act(candidate, observations, key, kind)
        change, reward, ending = network.apply(params, scales, observations, actions)
        following = jnp.clip(observations + scales.change.restore(change), *observation_range)
        rewards = jnp.clip(scales.reward.restore(reward), *reward_range)
        return (following, weights * GAMMA * nn.sigmoid(-ending)), (weights * rewards).mean()

    def value(candidate):
        return jax.lax.scan(partial(step, candidate), (starts, jnp.ones(len(starts))), step_keys)[1].sum()

    return jax.vmap(value)(candidates)


def ensemble_values(job, seed=0):
    episodes, log = job.episodes, transitions_of(job.episodes)
    network = Dynamics(ActionSpace.of(job))
    scales = Scales(*map(Scale.of, (log.observations, log.next_observations - log.observations, log.rewards)))
    seen = np.concatenate([log.observations, log.next_observations])
    ranges = [(x.min(0), x.max(0)) for x in (seen, log.rewards)]
    horizon = episodes.lengths.max() if episodes.truncated.any() else OPEN_HORIZON

    def member_values(key):
        fit_key, play_key = jax.random.split(key)
        params = fit(network, scales, log, fit_key)
        starts, step_keys = first_observations(episodes), jax.random.split(play_key, horizon)
        return played_values(
            network, params, scales, ranges, job.policies.params, job.kind, starts, step_keys
        )

    return np.mean([member_values(key) for key in jax.random.split(jax.random.key(seed), MEMBERS)], axis=0)
