"""Features on which a linear model is a flexible one: the inputs, hinges in each, and a Gaussian kernel's."""

from dataclasses import dataclass
from typing import Self

import numpy as np

KNOTS = 0.25, 0.5, 0.75  # quantiles
SAMPLE = 2048
LEAST_EIGENVALUE = 1e-4  # of the kernel between landmarks; float32 cannot carry directions below it


@dataclass(frozen=True)
class Expansion:
    scale: np.ndarray  # [D] which makes the mean squared length of the inputs 1
    bent: np.ndarray  # the input of each hinge
    knots: np.ndarray
    landmarks: np.ndarray  # [M, D]
    mixing: np.ndarray  # from what `__call__` gives to features whose weights have the same prior

    @classmethod
    def fit(cls, inputs: np.ndarray, extra: int) -> Self:
        """From standardised rows in a random order, with up to `extra` features beyond the linear ones."""
        some = inputs[:SAMPLE]
        low, high = some.min(0), some.max(0)
        flags = ((some == low) | (some == high)).all(0)
        # Standardised, a rare category would count as much as a common one.
        scale = np.where(flags & (high > low), 2 / np.maximum(high - low, 2), 1).astype(np.float32)
        scale /= np.sqrt(max((some * scale).var(0).sum(), 1))
        bent = np.flatnonzero(~flags)
        bent = bent if len(KNOTS) * len(bent) <= extra * 2 // 3 else bent[:0]
        knots = np.quantile((some * scale)[:, bent], KNOTS, 0).ravel() if len(bent) else np.zeros(0)
        landmarks = some[: extra - len(knots)] * scale
        values, vectors = np.linalg.eigh(_kernel(landmarks, landmarks).astype(float))
        kept = values > LEAST_EIGENVALUE * values[-1]
        plain = 1 + len(scale) + len(knots)
        mixing = np.eye(plain + len(landmarks), plain + kept.sum(), dtype=np.float32)
        mixing[plain:, plain:] = 2 * vectors[:, kept] / np.sqrt(values[kept])
        return cls(scale, np.tile(bent, len(KNOTS)), knots.astype(np.float32), landmarks, mixing)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """[B, ...] a 1, then the inputs, then the rest."""
        x = inputs * self.scale
        hinges = np.abs(x[:, self.bent] - self.knots)
        return np.hstack([np.ones((len(x), 1), np.float32), x, hinges, _kernel(x, self.landmarks)])


def _kernel(x: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    distances = x @ (2 * landmarks.T)
    distances -= (x**2).sum(1, keepdims=True)
    distances -= (landmarks**2).sum(1)
    return np.exp(distances, out=distances)
