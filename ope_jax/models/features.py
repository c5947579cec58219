"""Observations, steps and actions as well-scaled numbers for a network."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.distributions import Categorical, Deterministic, Gaussian
from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.errors import InputError

MAX_CATEGORIES = 1024
TAIL = 3.0  # standard deviations past which an input is compressed
MAX_JOINT = 64  # of multi-discrete actions that each get an output; past this, Q adds over the choices
MAX_CROSSED, MAX_WAVY = 6, 3  # action dimensions up to which Q has all products, and waves too
DRAWS = 16


@dataclass(frozen=True)
class Column:
    """How one array of the observation is coded."""

    shape: tuple[int, ...]
    mean: np.ndarray
    scale: np.ndarray
    categories: np.ndarray  # a lone integer may be a label, so it is also one-hot coded

    @classmethod
    def fit(cls, leaf: np.ndarray) -> "Column":
        flat = leaf.reshape(len(leaf), -1)
        std = flat.std(0, dtype=np.float64)
        labels = np.unique(flat) if flat.shape[1] == 1 and leaf.dtype.kind in "iu" else np.zeros(0)
        labels = labels if 2 < len(labels) <= MAX_CATEGORIES else labels[:0]
        varies = flat.max(0) != flat.min(0)
        return cls(leaf.shape[1:], flat.mean(0, dtype=np.float64), np.where(varies, std, np.inf), labels)

    def __call__(self, leaf: np.ndarray) -> list[np.ndarray]:
        flat = leaf.reshape(len(leaf), -1)
        z = ((flat - self.mean) / self.scale).astype(np.float32)
        far = np.abs(z) > TAIL
        z[far] = np.sign(z[far]) * (TAIL + np.log1p(np.abs(z[far]) - TAIL))
        return [z, flat[:, :1] == self.categories] if len(self.categories) else [z]


@dataclass(frozen=True)
class StateCoder:
    """Flattens and standardises any pytree of observations, then appends features of the step."""

    columns: list[Column]
    time_features: np.ndarray  # [H, C]; later steps count as the last

    @classmethod
    def fit(cls, observations: PyTree, time_features: np.ndarray) -> "StateCoder":
        return cls([Column.fit(leaf) for leaf in jax.tree.leaves(observations)], time_features)

    @property
    def width(self) -> int:
        return self.time_features.shape[1] + sum(len(c.mean) + len(c.categories) for c in self.columns)

    def __call__(self, observations: PyTree, step: np.ndarray) -> np.ndarray:
        leaves = jax.tree.leaves(observations)
        found, expected = [leaf.shape[1:] for leaf in leaves], [column.shape for column in self.columns]
        if found != expected:
            raise InputError(f"Observations have shapes {found}, but the model was fitted on {expected}.")
        parts = [part for column, leaf in zip(self.columns, leaves, strict=True) for part in column(leaf)]
        return np.concatenate([*parts, self.time_features.take(step, 0, mode="clip")], 1, dtype=np.float32)


def input_width(observations: PyTree) -> int:
    """About how many numbers a `StateCoder` makes of one step."""
    leaves = jax.tree.leaves(observations)
    labels = [x for x in leaves if x.dtype.kind in "iu" and x[0].size == 1]
    spans = [min(int(x.max()) - int(x.min()) + 1, MAX_CATEGORIES) for x in labels]
    return 5 + sum(leaf[0].size for leaf in leaves) + sum(spans)


def steps_left(horizon: int, gamma: float) -> np.ndarray:
    """[H] the discounted number of steps from each step to the time limit."""
    return np.cumsum(gamma ** np.arange(horizon, dtype=np.float64))[::-1]


def time_features(horizon: int, gamma: float) -> np.ndarray:
    """[H, 5] features of the step that resolve the start, the middle and the approach of the time limit."""
    step, left = np.arange(horizon), steps_left(horizon, gamma)
    shares = [step / horizon, np.log1p(step) / np.log1p(horizon), left / left[0]]
    features = [*(3 * share - 1.5 for share in shares), step == 0, 1 / (horizon - step)]
    return np.stack(features, 1, dtype=np.float32) * (horizon > 1)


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
