"""A log as transitions between vectors, and the way back to observations that a policy can read."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core.arrays import Array, PyTree, divide
from ope_jax.core.steps import Steps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StateSpace:
    """Observations as standardised vectors, which is what the models of a task read and predict."""

    structure: Any = field(metadata={"static": True})
    leaves: tuple[jax.ShapeDtypeStruct, ...] = field(metadata={"static": True})  # of one observation
    mean: Array  # [S] each
    std: Array  # 0 for a constant
    low: Array
    high: Array
    whole: Array  # only ever a whole number

    @classmethod
    def fit(cls, observations: PyTree) -> "StateSpace":
        (leaves, structure), flat = jax.tree.flatten(observations), flatten(observations)
        shapes = (jax.ShapeDtypeStruct(x.shape[1:], jax.dtypes.canonicalize_dtype(x.dtype)) for x in leaves)
        moments = flat.mean(0), flat.std(0) * (np.ptp(flat, 0) > 0), flat.min(0), flat.max(0)
        mean, std, low, high = np.array(moments, np.float32)
        return cls(structure, tuple(shapes), mean, std, low, high, (flat % 1 == 0).all(0))

    def encode(self, observations: PyTree) -> np.ndarray:
        return divide(flatten(observations) - self.mean, self.std).astype(np.float32)

    def confine(self, states: Array) -> Array:
        """To the range that the log shows, and to whole numbers where it shows only those."""
        return divide(self._values(states) - self.mean, self.std)

    def decode(self, states: Array) -> PyTree:
        """From [..., S]."""
        parts = jnp.split(self._values(states), np.cumsum([x.size for x in self.leaves])[:-1], -1)
        return jax.tree.unflatten(
            self.structure,
            [
                x.reshape(*x.shape[:-1], *like.shape).astype(like.dtype)
                for x, like in zip(parts, self.leaves, strict=True)
            ],
        )

    def _values(self, states: Array) -> Array:
        values = jnp.clip(self.mean + self.std * states, self.low, self.high)
        return jnp.where(self.whole, values.round(), values)


def flatten(observations: PyTree) -> np.ndarray:
    return np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(observations)], dtype=float)


def terminal_steps(steps: Steps, limit: int | None) -> np.ndarray:
    """[T] where an episode came to its own end, as against being stopped."""
    ended = np.ones(len(steps.lengths), bool) if steps.stopped is None else ~steps.stopped
    terminal = np.zeros(len(steps.rewards), bool)
    terminal[steps.lasts] = ended & (steps.lengths != limit)
    return terminal
