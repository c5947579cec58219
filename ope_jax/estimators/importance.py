"""Importance sampling, by trajectory and per decision (Precup, Sutton & Singh 2000)."""

from ope_jax.estimators.estimator import Estimator, statistic
from ope_jax.estimators.reduction import Term, WeightedMean, Weights

STEP = Weights("step", lambda view: view.log_weight, per_step=True)
LAST = Weights("last", lambda view: view.log_weight[:, -1])

REWARD = Term("reward", lambda view: view.rewards)
RETURN = Term("return", lambda view: view.returns)
ONE = Term("one", lambda view: view.xp.ones_like(view.block.returns))

MEAN_WEIGHT = statistic("mean_weight", WeightedMean(LAST, ONE, normalised=False))


def _weighted(name: str, part: WeightedMean) -> Estimator:
    return Estimator(name, (part,), unbiased=True)


IS = _weighted("is", WeightedMean(LAST, RETURN, normalised=False))  # mean of w_last G
WIS = _weighted("wis", WeightedMean(LAST, RETURN, normalised=True))  # sum(w_last G) / sum(w_last)
PDIS = _weighted("pdis", WeightedMean(STEP, REWARD, normalised=False))  # mean of sum_t gamma^t w_t r_t
WPDIS = _weighted(
    "wpdis", WeightedMean(STEP, REWARD, normalised=True)
)  # sum_t gamma^t sum(w_t r_t) / sum(w_t)
