"""What the two baselines share: a job's log as single transitions, and the inputs of their networks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.control.checkpoints import checkpoint_at, outputs


class Transitions(NamedTuple):
    """A row for each logged step. Observations are flattened."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminated: np.ndarray


class Scale(NamedTuple):
    mean: jax.Array
    std: jax.Array

    @classmethod
    def of(cls, rows):
        std = rows.std(0, dtype=np.float64)
        return cls(np.float32(rows.mean(0, dtype=np.float64)), np.float32(np.where(std > 1e-6, std, 1.0)))

    def standardise(self, x):
        return (x - self.mean) / self.std

    def restore(self, x):
        return self.mean + self.std * x


class ActionSpace(NamedTuple):
    size: int
    bound: float | None  # None if discrete

    @classmethod
    def of(cls, job):
        first = checkpoint_at(job.policies.params, 0)
        return cls(outputs(first, job.episodes.observations[0, :1]).shape[1], job.action_bound)

    def encode(self, actions):
        if self.bound is None:
            return jax.nn.one_hot(actions, self.size)
        return jnp.clip(actions / self.bound, -1.0, 1.0)


def flattened(observations):
    return np.float32(observations.reshape(len(observations), -1))


def first_observations(episodes):
    return flattened(episodes.observations[:, 0])


def transitions_of(episodes):
    real = np.arange(episodes.rewards.shape[1]) < episodes.lengths[:, None]
    last = episodes.lengths.cumsum() - 1
    observations = flattened(episodes.observations[real])
    following = np.roll(observations, -1, axis=0)
    following[last] = flattened(episodes.final_observations)
    terminated = np.zeros(len(observations), np.float32)
    terminated[last] = episodes.terminated
    return Transitions(observations, episodes.actions[real], episodes.rewards[real], following, terminated)


def minibatch(transitions, size, key):
    rows = jax.random.randint(key, (size,), 0, len(transitions.rewards))
    return jax.tree.map(lambda x: x[rows], transitions)


def network_inputs(scale, space, observations, actions):
    return jnp.concatenate([scale.standardise(observations), space.encode(actions)], axis=1)
