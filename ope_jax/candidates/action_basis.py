"""Actions as numbers for a model: the logged ones, and those that a candidate would take."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.distributions import Categorical, Gaussian
from ope_jax.core.arrays import Array, namespace

MAX_JOINT = 64  # of multi-discrete actions that each get an output; past this, Q adds over the choices
DISCRETE_DRAWS = 16  # from a distribution whose actions cannot be listed


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActionBasis:
    """Discrete actions become a 1 and a one-hot code. Q is linear in those, so V needs only their mean.

    Continuous ones are standardised, as inputs of a network, and V needs draws of them.
    """

    choices: int | None = field(metadata={"static": True})
    range: Array  # [4, D] mean and spread of the logged actions within `limit`; the least and the greatest
    limit: Array | None = None  # the size at which the task seems to clip them
    draws: int = field(default=2, metadata={"static": True})

    @classmethod
    def fit(
        cls, actions: np.ndarray, choices: int | None, limit: float | None = None, draws: int = 2
    ) -> "ActionBasis":
        flat = actions.reshape(len(actions), -1).astype(np.float64)
        felt = flat if limit is None else flat.clip(-limit, limit)
        spread = np.where(np.ptp(felt, 0) > 0, felt.std(0), 1)
        if limit is not None:  # one limit means one unit
            spread[:] = np.sqrt(np.mean(felt.var(0))) or 1
        ranges = np.stack([felt.mean(0), spread, flat.min(0), flat.max(0)])
        return cls(choices, ranges, None if limit is None else np.array(limit), draws)

    @property
    def size(self) -> int:
        return self.of_actions(np.zeros((1, self.range.shape[1]))).shape[1]

    @property
    def cells(self) -> int:
        """How many numbers `of_distribution` gives for a step."""
        return self.size * (1 if self.choices else self.draws)

    def of_actions(self, actions: Array) -> Array:
        """[B, ...] to [B, F]."""
        xp = namespace(actions, self.range)
        flat = actions.reshape(len(actions), -1)
        if self.choices is not None:
            return self.of_probs(flat[..., None] == xp.arange(self.choices))
        mean, std, low, high = self.range
        flat = xp.clip(flat, low, high)  # the log says nothing past its own range
        if self.limit is None:
            return ((flat - mean) / std).astype(np.float32)
        # What was cut off is kept, in small: the limit may be wrong, or a cost be charged on the whole action.
        felt = xp.clip(flat, -self.limit, self.limit)
        excess = xp.arcsinh((flat - felt) / self.limit) / 4
        return xp.concatenate([(felt - mean) / std, excess], 1).astype(np.float32)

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
        """The mean features [B, F] of discrete actions, or those of draws [B, draws, F] of continuous ones."""
        if isinstance(chosen, Categorical):
            return self.of_probs(jnp.exp(chosen.log_probs()))
        if isinstance(chosen, Gaussian):
            noise = jax.random.normal(key, (self.draws // 2, *chosen.mean.shape))
            drawn = chosen.from_noise(jnp.concatenate([noise, -noise]))
        else:
            keys = jax.random.split(key, DISCRETE_DRAWS if self.choices else self.draws)
            drawn = jax.vmap(lambda seed: chosen.sample(seed=seed))(keys)
        features = jax.vmap(self.of_actions, out_axes=1)(drawn)
        return features.mean(1) if self.choices else features
