"""Observations and steps as well-scaled numbers for a network."""

from dataclasses import dataclass

import jax
import numpy as np

from ope_jax.core.arrays import PyTree
from ope_jax.core.errors import InputError

MAX_CATEGORIES = 1024
TAIL = 3.0  # standard deviations past which an input is compressed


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
        if leaf.ndim > 3:  # an image's pixels share a unit, or the rarest would count the most
            std[:] = std.max()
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


def faint_time_features(limit: int | None, gamma: float) -> np.ndarray:
    """[H, 5] for episodes that mostly end by themselves: the first few steps, and the approach of any time limit.

    More would let the step stand in for how far along the logging policy usually is, which misleads for others.
    """
    opening = np.exp(-np.arange(limit or 16)[:, None] / np.array([0.1, 1.5, 4], np.float32))
    closing = time_features(limit, gamma)[:, 2::2] * [0.3, 1] if limit else np.zeros((len(opening), 2))
    return np.hstack([opening, closing], dtype=np.float32)


def time_features(horizon: int, gamma: float) -> np.ndarray:
    """[H, 5] features of the step that resolve the start, the middle and the approach of the time limit."""
    step, left = np.arange(horizon), steps_left(horizon, gamma)
    shares = [step / horizon, np.log1p(step) / np.log1p(horizon), left / left[0]]
    features = [*(3 * share - 1.5 for share in shares), step == 0, 1 / (horizon - step)]
    return np.stack(features, 1, dtype=np.float32) * (horizon > 1)
