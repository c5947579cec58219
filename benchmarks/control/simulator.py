"""A task written in JAX, and whole episodes played on it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from benchmarks.control.acting import act


class Simulator(NamedTuple):
    reset: Callable  # key -> observation, state
    step: Callable  # key, state, action -> observation, state, reward, terminated
    time_limit: int
    action_size: int  # choices if discrete, dimensions if continuous
    continuous: bool


class Steps(NamedTuple):
    """Arrays that lead with [time limit, episodes]. What follows a termination means nothing."""

    observations: jax.Array
    actions: jax.Array
    behavior_logp: jax.Array
    rewards: jax.Array
    terminated: jax.Array
    next_observations: jax.Array


def reset_all(simulator, key, count):
    return jax.vmap(simulator.reset)(jax.random.split(key, count))


def step_all(simulator, params, kind, world, key):
    """One step of every episode in `world`, a pair of observations and states."""
    observations, states = world
    act_key, step_key = jax.random.split(key)
    actions, logp = act(params, observations, act_key, kind)
    following, states, rewards, terminated = jax.vmap(simulator.step)(
        jax.random.split(step_key, len(actions)), states, actions
    )
    return (following, states), Steps(observations, actions, logp, rewards, terminated, following)


@partial(jax.jit, static_argnames=("simulator", "kind", "count"))
def play(simulator, params, kind, count, key):
    reset_key, step_key = jax.random.split(key)
    world = reset_all(simulator, reset_key, count)
    keys = jax.random.split(step_key, simulator.time_limit)
    return jax.lax.scan(partial(step_all, simulator, params, kind), world, keys)[1]


def from_gymnax(env, env_params, time_limit, observation_dtype=jnp.float32):
    def reset(key):
        observation, state = env.reset_env(key, env_params)
        return observation.astype(observation_dtype), state

    def step(key, state, action):
        observation, state, reward, terminated, _ = env.step_env(key, state, action, env_params)
        return observation.astype(observation_dtype), state, jnp.float32(reward), terminated

    return Simulator(reset, step, time_limit, env.num_actions, continuous=False)
