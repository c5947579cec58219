"""Large weights cut down to size, at a threshold chosen from the log.

Clipping (Ionides 2008), switching to the model (Wang, Agarwal & Dudik 2017) and shrinkage (Su et al. 2020),
each applied to every step's cumulative weight.
"""

import math
from collections.abc import Callable
from functools import partial

from ope_jax.core.arrays import Array, namespace
from ope_jax.estimators.blending import gap_variances, only, variance_inflation
from ope_jax.estimators.block import View
from ope_jax.estimators.doubly_robust import START_VALUE, WDR
from ope_jax.estimators.estimator import Blend, Estimator
from ope_jax.estimators.importance import MEAN_WEIGHT, REWARD, WPDIS
from ope_jax.estimators.reduction import ROWS, Term, WeightedMean, Weights

THRESHOLDS = (2.0, 10.0, 50.0)
LOG_WEIGHT_CAP = 20.0  # far above every threshold, and its square fits float32
WORTHWHILE = 0.8  # bias is accepted only for a squared error at most this share of the uncontrolled one

Control = Callable[[Array, float], Array]


def least_error(values: Array, covariance: Array) -> Array:
    """The component with the least variance plus squared bias, measured against the uncontrolled component."""
    xp, top = namespace(values), len(THRESHOLDS)
    factor = variance_inflation(values[-1], covariance[-1, -1])
    variance = xp.diagonal(covariance)
    bias = xp.maximum((values - values[top]) ** 2 - factor * gap_variances(covariance)[top], 0)
    error = (variance + bias)[:top]
    return only(xp.where(error.min() < WORTHWHILE * factor * variance[top], error.argmin(), top), values)


def _clipped(threshold: float) -> tuple[WeightedMean, ...]:
    """With no model to stand in for the weight that is cut off, what is left must be normalised again."""

    def log(view: View) -> Array:
        return view.xp.minimum(view.log_weight, view.block.log_row_weights[:, None] + math.log(threshold))

    return (WeightedMean(Weights(f"clip_{threshold:g}", log, per_step=True), REWARD, normalised=True),)


def _corrected(name: str, control: Control, threshold: float) -> tuple[WeightedMean, ...]:
    """The model, plus each episode's sum_t gamma^t control(w_t) delta_t. A row's weight is no part of w_t."""

    def correction(view: View) -> Array:
        xp, block = view.xp, view.block
        log_weight = view.log_weight[:, : block.width] - block.log_row_weights[:, None]
        weight = xp.exp(xp.minimum(log_weight, LOG_WEIGHT_CAP))
        return (control(weight, threshold) * view.residuals) @ block.discounts

    return START_VALUE, WeightedMean(ROWS, Term(f"{name}_{threshold:g}", correction), normalised=True)


def _thresholded(
    name: str, parts: Callable[[float], tuple[WeightedMean, ...]], uncontrolled: Estimator
) -> Estimator:
    needs = uncontrolled.needs
    components = (Estimator(f"{name}_{c:g}", parts(c), needs=needs) for c in THRESHOLDS)
    return Estimator(name, blend=Blend((*components, uncontrolled, MEAN_WEIGHT), least_error), needs=needs)


CLIP = _thresholded("clip", _clipped, WPDIS)
SWITCH = _thresholded("switch", partial(_corrected, "switch", lambda w, c: w * (w <= c)), WDR)
SHRINK = _thresholded("shrink", partial(_corrected, "shrink", lambda w, c: w * c**2 / (w * w + c**2)), WDR)
