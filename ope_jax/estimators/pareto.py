"""Pareto-smoothed importance sampling (Vehtari et al. 2024), with the tail fit of Zhang & Stephens (2009)."""

import jax
import numpy as np

from ope_jax.core.arrays import Array, constant, namespace
from ope_jax.estimators.block import View
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import LAST, RETURN
from ope_jax.estimators.reduction import WeightedMean, Weights

MIN_TAIL = 5
DEPTH = 40.0  # log weights further than this below the largest are no part of the tail
GRID = 40
PRIOR_SHAPE, PRIOR_COUNT = 0.5, 10


def tail_size(count: Array) -> Array:
    xp = namespace(count)
    return xp.minimum((count + 4) // 5, xp.ceil(xp.sqrt(9.0 * count)).astype("int32"))


def fit_tail(excess: Array, size: Array) -> tuple[Array, Array]:
    """Shape and scale of a generalised Pareto distribution, from `size` falling values followed by zeros."""
    xp = namespace(excess)
    count = size.astype(excess.dtype)
    quartile = excess[size - (size + 2) // 4]
    spacing = (1 - np.sqrt(GRID / (np.arange(GRID) + 0.5))).astype(excess.dtype)
    thetas = 1 / excess[0] + spacing / (3 * quartile)
    shapes = xp.log1p(-thetas[:, None] * excess).sum(1) / count
    fit = count * (xp.log(-thetas / shapes) - shapes - 1)
    posterior = xp.exp(fit - fit.max())
    theta = posterior @ thetas / posterior.sum()
    shape = xp.log1p(-theta * excess).sum() / count
    return (count * shape + PRIOR_COUNT * PRIOR_SHAPE) / (count + PRIOR_COUNT), -shape / theta


def smooth(log_weight: Array, count: Array) -> Array:
    """[N] log weights, `count` of them real, with the largest moved to the quantiles of their fitted tail."""
    xp, room = namespace(log_weight), int(tail_size(np.array(len(log_weight))))
    if room < MIN_TAIL:
        return log_weight
    top = -np.sort(-log_weight)[: room + 1] if xp is np else jax.lax.top_k(log_weight, room + 1)[0]
    cutoff = xp.maximum(top[tail_size(count)], top[0] - DEPTH)
    size = (top > cutoff).sum()
    floor = xp.exp(cutoff - top[0])
    shape, scale = fit_tail(xp.where(top > cutoff, xp.exp(top - top[0]) - floor, 0), size)
    # Equal weights share their middle rank, so the order of the episodes does not matter.
    rank = sum(xp.searchsorted(-top, -log_weight, side=side) for side in ("left", "right")) / 2
    survival = (rank / size).astype(log_weight.dtype)
    smoothed = xp.log(xp.minimum(floor + scale * xp.expm1(-shape * xp.log(survival)) / shape, 1)) + top[0]
    return xp.where((log_weight > cutoff) & (size >= MIN_TAIL) & xp.isfinite(smoothed), smoothed, log_weight)


def _smoothed(view: View) -> Array:
    log_weight = LAST.log(view)
    fixed = constant(log_weight)  # a gradient treats each weight's correction as a constant factor
    with np.errstate(all="ignore"):  # where there is no tail to fit, the result is not used
        return log_weight + (smooth(fixed, (view.block.rows.lengths > 0).sum()) - fixed)


_PART = WeightedMean(Weights("smoothed", _smoothed), RETURN, normalised=True)
PSIS = Estimator("psis", (_PART,), unbiased=True, whole=True)
