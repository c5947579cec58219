"""Importance sampling, by trajectory and per decision (Precup, Sutton & Singh 2000)."""

from ope_jax.core.reduction import Part, Term, Weights
from ope_jax.estimators.estimator import Estimator

STEP = Weights("step", lambda view: view.log_weight, per_step=True)
LAST = Weights("last", lambda view: view.log_weight[:, -1])

REWARD = Term("reward", lambda view: view.rewards)
RETURN = Term("return", lambda view: view.returns)
ONE = Term("one", lambda view: view.xp.ones_like(view.block.returns))

MEAN_WEIGHT = Estimator("mean_weight", (Part(LAST, ONE, normalised=False),))


def _weighted(name: str, part: Part) -> Estimator:
    return Estimator(name, (part,), needs=("behavior_logp",), check=MEAN_WEIGHT)


IS = _weighted("is", Part(LAST, RETURN, normalised=False))  # mean of w_last G
WIS = _weighted("wis", Part(LAST, RETURN, normalised=True))  # sum(w_last G) / sum(w_last)
PDIS = _weighted("pdis", Part(STEP, REWARD, normalised=False))  # mean of sum_t gamma^t w_t r_t
WPDIS = _weighted("wpdis", Part(STEP, REWARD, normalised=True))  # sum_t gamma^t sum(w_t r_t) / sum(w_t)
