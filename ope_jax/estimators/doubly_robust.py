"""The direct method, and its correction by weighted residuals (Jiang & Li 2016; Thomas & Brunskill 2016)."""

from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import STEP
from ope_jax.estimators.reduction import ROWS, Term, WeightedMean

RESIDUAL = Term("residual", lambda view: view.residuals)
START_VALUE = WeightedMean(
    ROWS, Term("start", lambda view: view.start_values), normalised=True
)  # mean of V(s_0)


def _corrected(name: str, normalised: bool) -> Estimator:
    parts = START_VALUE, WeightedMean(STEP, RESIDUAL, normalised)
    return Estimator(name, parts, needs=("behavior_logp", "q"), unbiased=True)


DR = _corrected("dr", normalised=False)  # dm + mean of sum_t gamma^t w_t delta_t
WDR = _corrected("wdr", normalised=True)  # dm + sum_t gamma^t sum(w_t delta_t) / sum(w_t)
DM = Estimator("dm", (START_VALUE,), needs=("q",))
