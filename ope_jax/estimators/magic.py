"""MAGIC (Thomas & Brunskill 2016): the best mixture of returns that trust the weights for j steps only."""

import itertools

import numpy as np

from ope_jax.core.arrays import Array, divide, namespace, sqrt
from ope_jax.estimators.blending import variance_inflation
from ope_jax.estimators.doubly_robust import RESIDUAL, START_VALUE, WDR
from ope_jax.estimators.estimator import Blend, Estimator
from ope_jax.estimators.importance import MEAN_WEIGHT, STEP
from ope_jax.estimators.reduction import WeightedMean

WEIGHTED_STEPS = (0, 1, 2, 4, 8, 16)  # and then all of them, which is wdr
BAND = 1.0  # standard errors round wdr, within which a return counts as unbiased
RIDGE = 1e-3  # returns that stop after the horizon are equal, which makes the problem singular
FLOOR = 1e-6


def simplex_minimum(matrix: Array) -> Array:
    """The shares x >= 0, summing to 1, with the least x' matrix x, for a small positive semi-definite matrix.

    Solves for every set of non-zero shares at once and keeps the one that meets the optimality conditions.
    """
    xp, size = namespace(matrix), len(matrix)
    identity = np.eye(size, dtype=matrix.dtype)
    largest = xp.diagonal(matrix).max()
    matrix = divide(matrix, largest) + FLOOR * identity
    scale = xp.diagonal(matrix) ** -0.5
    matrix, target = matrix * scale * scale[:, None] + RIDGE * identity, scale / scale.max()
    used = np.array(list(itertools.product([False, True], repeat=size))[1:])
    systems = xp.where(used[:, :, None] & used[:, None, :], matrix, identity)
    solutions = xp.linalg.solve(systems, xp.where(used, target, 0)[..., None])[..., 0]
    slack = xp.where(used, solutions, solutions @ matrix - target)
    shares = xp.maximum(solutions[slack.min(1).argmax()], 0) * scale
    return shares / shares.sum()


def _least_squared_error(values: Array, covariance: Array) -> Array:
    xp = namespace(values)
    band = BAND * sqrt(variance_inflation(values[-1], covariance[-1, -1]) * covariance[-2, -2])
    gap = values[:-1] - values[-2]
    bias = gap - xp.clip(gap, -band, band)
    return xp.pad(simplex_minimum(covariance[:-1, :-1] + bias * bias[:, None]), (0, 1))


def _return(steps: int) -> Estimator:
    parts = START_VALUE, WeightedMean(STEP, RESIDUAL, normalised=True, steps=steps)
    return Estimator(f"wdr_{steps}", parts, needs=WDR.needs)


_COMPONENTS = *map(_return, WEIGHTED_STEPS), WDR, MEAN_WEIGHT
MAGIC = Estimator("magic", blend=Blend(_COMPONENTS, _least_squared_error), needs=WDR.needs)
