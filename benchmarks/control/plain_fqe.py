"""A plain model-free baseline: fitted Q evaluation, with a network of its own for each candidate."""

from functools import partial

import flax.linen as nn
import jax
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

WIDTH, UPDATES, BATCH = 256, 4000, 128
# Q does not see the time, so it bootstraps through the time limit. UPDATES * TARGET_RATE is about the number of
# Bellman backups, and so of the steps that Q looks ahead.
TARGET_RATE = 0.05
OPTIMISER = optax.adam(optax.cosine_decay_schedule(1e-3, UPDATES))
REWARDS_PER_UNIT = 10  # Q is learned in units of this many typical rewards


class QNetwork(nn.Module):
    space: ActionSpace

    @nn.compact
    def __call__(self, scale, observations, actions):
        x = network_inputs(scale, self.space, observations, actions)
        for _ in range(2):
            x = nn.relu(nn.LayerNorm()(nn.Dense(WIDTH)(x)))
        return nn.Dense(1, kernel_init=nn.initializers.zeros)(x)[:, 0]


@partial(jax.jit, static_argnames=("network", "kind"))
def fitted_values(network, scale, transitions, candidates, kind, starts, key):
    init_key, train_key, start_key = jax.random.split(key, 3)

    def state_values(params, candidate, observations, key):
        return network.apply(params, scale, observations, act(candidate, observations, key, kind)[0])

    def loss(params, batch, targets):
        return optax.l2_loss(network.apply(params, scale, batch.observations, batch.actions), targets).mean()

    def update(candidate, learner, key):
        params, target, moments = learner
        batch_key, act_key = jax.random.split(key)
        batch = minibatch(transitions, BATCH, batch_key)
        following = state_values(target, candidate, batch.next_observations, act_key)
        gradient = jax.grad(loss)(params, batch, batch.rewards + GAMMA * (1 - batch.terminated) * following)
        change, moments = OPTIMISER.update(gradient, moments)
        params = optax.apply_updates(params, change)
        return (params, optax.incremental_update(params, target, TARGET_RATE), moments), None

    def value(candidate):
        params = network.init(init_key, scale, transitions.observations[:1], transitions.actions[:1])
        learner = params, params, OPTIMISER.init(params)
        (params, *_), _ = jax.lax.scan(
            partial(update, candidate), learner, jax.random.split(train_key, UPDATES)
        )
        return state_values(params, candidate, starts, start_key).mean()

    return jax.vmap(value)(candidates)


def plain_fqe_values(job, seed=0):
    log = transitions_of(job.episodes)
    unit = REWARDS_PER_UNIT * np.sqrt(np.mean(log.rewards**2))
    values = fitted_values(
        QNetwork(ActionSpace.of(job)),
        Scale.of(log.observations),
        log._replace(rewards=log.rewards / unit),
        job.policies.params,
        job.kind,
        first_observations(job.episodes),
        jax.random.key(seed),
    )
    return unit * np.asarray(values)
