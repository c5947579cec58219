"""Pulling a table of means towards a constant, where held-out steps show the constant to be better."""

import numpy as np

from ope_jax.core.arrays import divide

PRIORS = 0.0, 1.0, 4.0, 16.0, 64.0, 256.0, 1e9  # in visits to a cell


def shrunk(sums: np.ndarray, counts: np.ndarray, constant: np.ndarray, prior: float) -> np.ndarray:
    return divide(sums + prior * constant, counts + prior)


def choose_prior(
    sums: np.ndarray, counts: np.ndarray, constant: np.ndarray, held_sums: np.ndarray, held_counts: np.ndarray
) -> float:
    """0 if the plain means have less squared error than the constant; else the prior with the least."""
    held_means, weights = divide(held_sums, held_counts), held_counts * (counts > 0)

    def error(prior: float) -> float:
        return float((weights * (shrunk(sums, counts, constant, prior) - held_means) ** 2).sum())

    return 0.0 if error(PRIORS[0]) <= error(PRIORS[-1]) else min(PRIORS, key=error)
