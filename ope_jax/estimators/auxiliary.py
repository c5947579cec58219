"""Quantities that explain an estimate."""

import numpy as np

from ope_jax.core.arrays import Array, constant
from ope_jax.estimators.block import View
from ope_jax.estimators.doubly_robust import RESIDUAL
from ope_jax.estimators.estimator import statistic
from ope_jax.estimators.importance import LAST, MEAN_WEIGHT, RETURN, STEP
from ope_jax.estimators.memory_layout import along, down
from ope_jax.estimators.reduction import ROWS, Term, WeightedMean, Weights

LOG_RATIO_CAP = 40.0  # keeps the sum finite; no log can balance a ratio this large anyway


def _excess(view: View) -> Array:
    ratios = view.xp.exp(view.xp.minimum(view.log_ratio, LOG_RATIO_CAP))
    return along(ratios - 1, view.xp.ones_like(view.block.discounts))


# Each ratio has mean 1 less the candidate's chance of an action that is never logged. Single steps have far
# lighter tails than their product, so this tells missing coverage from bad luck where the mean weight cannot.
EXCESS_RATIO = statistic("excess_ratio", WeightedMean(ROWS, Term("excess", _excess), normalised=True))


def _unlogged(view: View) -> Array:
    rows = view.block.rows
    return view.xp.where((view.scores.v_end != 0) & (rows.lengths > 0), rows.gamma**rows.lengths, 0)


# The share of a continuing value that lies past the end of the log.
UNLOGGED_SHARE = statistic("unlogged_share", WeightedMean(LAST, Term("unlogged", _unlogged), normalised=True))


def _residual_sum(view: View) -> Array:
    discounts = view.block.discounts
    if view.xp is not np:
        # With discounts of the candidate's own, XLA works a group's residuals out once rather than twice.
        discounts = discounts + 0 * constant(down(view.log_weight, "max")[0])
    return along(view.residuals, discounts)


# Its standard error tells how much the residuals vary over the whole log.
_RESIDUALS = Term("residual_sum", _residual_sum)
RESIDUAL_SUM = statistic("residual_sum", WeightedMean(ROWS, _RESIDUALS, normalised=True))

# wdr - dm
MODEL_GAP = statistic("model_gap", WeightedMean(STEP, RESIDUAL, normalised=True))

_AS_LOGGED = Weights("logged", lambda view: view.block.log_logged_weights)
LOGGED = statistic(
    "logged", WeightedMean(_AS_LOGGED, RETURN, normalised=True)
)  # the logging policy's own value


AUXILIARY = MEAN_WEIGHT, EXCESS_RATIO, UNLOGGED_SHARE, RESIDUAL_SUM, MODEL_GAP, LOGGED
