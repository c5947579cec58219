"""The automatic estimate: `mdr` while the weights do not contradict it, and `wdr` when they do.

The components remember ever more of the history, so each assumes less than the one before and is noisier. The
first that agrees with all later ones is taken (Lepski's rule). benchmarks/accuracy.py holds the evidence.
"""

from dataclasses import replace

import numpy as np

from ope_jax.core.arrays import Array, namespace
from ope_jax.estimators.blending import COLLAPSE, gap_variances, only, variance_inflation
from ope_jax.estimators.doubly_robust import DM, WDR
from ope_jax.estimators.estimator import Blend, Estimator
from ope_jax.estimators.marginal import MDR, MIS, windowed
from ope_jax.estimators.plan import mean_weight_of

MEMORY = 8
DISAGREE = 2.5  # standard errors between two components
POOR_Q = 3.0  # standard errors between dm and mdr
POOR_RATIOS = 2.3  # standard errors between mis and mdr
AFFORDABLE = 1.5  # wdr assumes the least, so it is taken at up to this many times mdr's variance
USABLE_SIZE = 10.0  # the effective sample size from which wdr is preferred to a doubtful model
ROUNDING = 1e-5

# A component reached because the model failed a test is only as sure as wdr.
_RECENT = replace(windowed(f"mdr with {MEMORY} steps of history", MEMORY), unbiased=False)
_POOR_MODEL = replace(MDR, name="mdr with a doubtful model", unbiased=False)
_BY_MEMORY = MDR, _RECENT, WDR
_COMPONENTS = (
    *_BY_MEMORY,
    _POOR_MODEL,
    DM,
    MIS,
    *filter(None, map(mean_weight_of, _BY_MEMORY)),
)
_AT_WDR, _AT_POOR_MODEL, _AT_DM, _AT_MIS = map(_COMPONENTS.index, (WDR, _POOR_MODEL, DM, MIS))


def _choose(values: Array, covariance: Array) -> Array:
    xp, size = namespace(values), len(_BY_MEMORY)
    variance, noise = xp.diagonal(covariance), gap_variances(covariance)
    inflation = variance_inflation(values[-size:], variance[-size:])
    gaps = xp.maximum(xp.abs(values[:, None] - values) - ROUNDING * xp.abs(values[0]), 0) ** 2
    contradicted = (gaps[:size, :size] > DISAGREE**2 * noise[:size, :size] * inflation) & ~np.tri(
        size, dtype=bool
    )
    first = contradicted.any(1).argmin()
    poor_q = gaps[0, _AT_DM] > POOR_Q**2 * noise[0, _AT_DM] * inflation[0]
    poor_ratios = gaps[0, _AT_MIS] > POOR_RATIOS**2 * noise[0, _AT_MIS]
    poor = poor_q | poor_ratios
    affordable = variance[_AT_WDR] * inflation[_AT_WDR] <= AFFORDABLE * variance[0] * inflation[0]
    usable = inflation[_AT_WDR] <= xp.maximum((1 + COLLAPSE / USABLE_SIZE) ** 2, 1.01 * inflation[0])
    otherwise = xp.where(poor & (first == 0), _AT_POOR_MODEL, first)
    return only(xp.where(usable & (affordable | poor | (first > 0)), _AT_WDR, otherwise), values)


AUTO = Estimator("auto", blend=Blend(_COMPONENTS, _choose), needs=MDR.needs)
