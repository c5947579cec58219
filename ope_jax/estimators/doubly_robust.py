"""The direct method, and its correction by weighted residuals (Jiang & Li 2016; Thomas & Brunskill 2016)."""

from ope_jax.core.arrays import Array
from ope_jax.estimators.block import View
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import MEAN_WEIGHT, STEP
from ope_jax.estimators.reduction import ROWS, Term, WeightedMean


def _start_value(view: View) -> Array:
    assert view.scores.v is not None
    return view.xp.where(view.block.rows.lengths > 0, view.scores.v[:, 0], 0)


RESIDUAL = Term("residual", lambda view: view.residuals)
MODEL = WeightedMean(ROWS, Term("start", _start_value), normalised=True)  # mean of V(s_0)


def _corrected(name: str, normalised: bool) -> Estimator:
    parts = MODEL, WeightedMean(STEP, RESIDUAL, normalised)
    return Estimator(name, parts, needs=("behavior_logp", "q"), check=MEAN_WEIGHT)


DR = _corrected("dr", normalised=False)  # dm + mean of sum_t gamma^t w_t delta_t
WDR = _corrected("wdr", normalised=True)  # dm + sum_t gamma^t sum(w_t delta_t) / sum(w_t)
DM = Estimator("dm", (MODEL,), needs=("q",), anchor=WDR)
