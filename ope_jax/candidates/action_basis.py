"""Features of an action, whose mean under a candidate is all that a model needs to know of it."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.distributions import Categorical, Deterministic, Gaussian
from ope_jax.core.arrays import Array, namespace

MAX_JOINT = 64  # of multi-discrete actions that each get an output; past this, Q adds over the choices
MAX_CROSSED, MAX_WAVY = 6, 3  # action dimensions up to which Q has all products, and waves too
DRAWS = 16


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActionBasis:
    """Features of an action in which Q is linear, so that V needs only their mean under the candidate.

    The first is 1. The rest are one-hot for discrete actions; for continuous ones, powers and waves.
    """

    choices: int | None = field(metadata={"static": True})
    range: Array  # [4, D] mean, standard deviation, least and greatest of the logged actions

    @classmethod
    def fit(cls, actions: np.ndarray, choices: int | None) -> "ActionBasis":
        flat = actions.reshape(len(actions), -1).astype(np.float64)
        low, high = flat.min(0), flat.max(0)
        return cls(choices, np.stack([flat.mean(0), np.where(low < high, flat.std(0), 1), low, high]))

    @property
    def size(self) -> int:
        return self.of_actions(np.zeros((1, self.range.shape[1]))).shape[1]

    def of_actions(self, actions: Array) -> Array:
        """[B, ...] to [B, F]."""
        xp = namespace(actions, self.range)
        flat = actions.reshape(len(actions), -1)
        if self.choices is not None:
            return self.of_probs(flat[..., None] == xp.arange(self.choices))
        mean, std, low, high = self.range
        # The log says nothing past its own range, and powers would grow there without bound.
        z = ((xp.clip(flat, low, high) - mean) / std).astype(np.float32)
        parts = [xp.ones_like(z[:, :1]), z, (z**2 - 1) / 2]
        if z.shape[1] <= MAX_CROSSED:
            parts += [z[:, :i] * z[:, i : i + 1] for i in range(1, z.shape[1])]
        if z.shape[1] <= MAX_WAVY:
            parts += [wave(pitch * z) / 2 for wave in (xp.sin, xp.cos) for pitch in (1.5, 3.0)]
        return xp.concatenate(parts, 1)

    def of_probs(self, probs: Array) -> Array:
        """[B, ..., A] to the mean features [B, F]."""
        xp = namespace(probs)
        count, choices = len(probs), probs.shape[-1]
        probs = probs.reshape(count, -1, choices).astype(np.float32)
        hot = probs.reshape(count, -1)
        if choices ** probs.shape[1] <= MAX_JOINT:
            hot = probs[:, 0]
            for part in range(1, probs.shape[1]):
                hot = (hot[:, :, None] * probs[:, part, None]).reshape(count, -1)
        return xp.concatenate([xp.ones_like(hot[:, :1]), hot], 1)

    def of_distribution(self, chosen: Any, key: Array) -> Array:
        """The mean features [B, F]: exact where actions can be listed, and otherwise from draws."""
        if isinstance(chosen, Categorical):
            return self.of_probs(jnp.exp(chosen.log_probs()))
        if isinstance(chosen, Deterministic):
            return self.of_actions(chosen.action)
        if isinstance(chosen, Gaussian):
            noise = jax.random.normal(key, (DRAWS // 2, *chosen.mean.shape))
            draws = chosen.from_noise(jnp.concatenate([noise, -noise]))
        else:
            draws = jax.vmap(lambda seed: chosen.sample(seed=seed))(jax.random.split(key, DRAWS))
        return jax.vmap(self.of_actions)(draws).mean(0)
