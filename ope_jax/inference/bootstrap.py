"""Bootstrap intervals, percentile and BCa (Efron 1987), from Poisson counts."""

from math import exp, factorial
from statistics import NormalDist
from typing import Any, NamedTuple

import chex
import numpy as np

from ope_jax.core.arrays import Array, mix_bits, namespace
from ope_jax.estimators.plan import Plan, scaled_value_of
from ope_jax.estimators.reduction import ROWS, Totals
from ope_jax.inference.intervals import normal_quantile

_STEPS = (np.cumsum([exp(-1) / factorial(n) for n in range(10)]) * 2**32).astype(np.uint32)


class Bootstrap(NamedTuple):
    percentile: tuple[float, float]
    bca: tuple[float, float]
    empty: int  # resamples left out because a denominator was 0


def poisson_counts(draws: Array, units: Array, dtype: Any) -> Array:
    """[B, N] Poisson(1) counts from uint32 hashes, so a unit counts the same in any tile, batch or host."""
    bits = mix_bits(mix_bits(units + draws[:, None]) ^ draws[:, None])
    counts = namespace(bits).zeros(bits.shape, "uint8")
    for step in _STEPS:
        counts += bits >= step
    return counts.astype(dtype)


def resampled_values(plan: Plan, totals: Totals, shares: dict[str, Array], gamma: chex.Numeric) -> Array:
    """[K, B, estimators] from the sums of resamples: each is normalised by its own weights."""
    shares = {name: x[:, None] for name, x in shares.items()}
    columns = []
    for estimator in plan.estimators:
        value, log_scale = scaled_value_of(estimator, totals, shares, gamma)
        dividing = {
            part.weights.name
            for component in estimator.components
            for part in component.parts
            if part.normalised
        }
        empty = np.any([totals[name].weight[..., -1] == 0 for name in {ROWS.name, *dividing}], 0)
        columns.append(np.where(empty, np.nan, value * np.exp(log_scale)))
    return np.stack(columns, -1)


def bootstrap_intervals(draws: np.ndarray, value: float, skew: float, confidence: float) -> Bootstrap:
    """From one estimate's resampled values. BCa's acceleration is a sixth of the influence terms' skew."""
    kept = np.sort(draws[np.isfinite(draws)])
    empty = len(draws) - len(kept)
    if not len(kept) or not np.isfinite([value, skew]).all():
        return Bootstrap((np.nan, np.nan), (np.nan, np.nan), empty)
    normal, z = NormalDist(), normal_quantile(confidence)
    tie = 1e-7 * abs(value)
    below = (np.searchsorted(kept, value - tie) + np.searchsorted(kept, value + tie, "right")) / 2
    bias = normal.inv_cdf((below + 0.5) / (len(kept) + 1))
    adjusted = [bias + (bias + side) / max(1 - skew / 6 * (bias + side), 1e-9) for side in (-z, z)]
    levels = np.array([normal.cdf(x) for x in (-z, z, *adjusted)])
    ends = np.interp(levels * (len(kept) - 1), np.arange(len(kept)), kept).tolist()
    return Bootstrap((ends[0], ends[1]), (ends[2], ends[3]), empty)
