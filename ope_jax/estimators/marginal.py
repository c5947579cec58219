"""Marginalised importance sampling (Xie et al. 2019) and its doubly robust form (Kallus & Uehara 2020).

A step is weighted by how much likelier its state and action are under the candidate, whatever led there.
That ratio does not grow with the horizon, but it is right only if the observation is the whole state.
"""

from functools import partial

from ope_jax.core.arrays import Array, namespace
from ope_jax.estimators.block import View
from ope_jax.estimators.doubly_robust import RESIDUAL, START_VALUE
from ope_jax.estimators.estimator import Estimator, statistic
from ope_jax.estimators.importance import ONE, REWARD
from ope_jax.estimators.log_weights import INFINITE, ZERO, is_infinite, prefix_sum
from ope_jax.estimators.reduction import WeightedMean, Weights


def _delayed(x: Array, steps: int) -> Array:
    return namespace(x).pad(x, ((0, 0), (steps, 0)))[:, : x.shape[1]]


def _log_weight(memory: int, view: View) -> Array:
    """The marginal ratio `memory` steps ago, times the action ratios since. `memory` is 0 or a power of 2."""
    xp, block = view.xp, view.block
    log = xp.clip(xp.where(block.real, view.scores.log_marginal, 0), ZERO, INFINITE)
    if memory:
        # A difference of running sums would lose every digit after one zero ratio.
        recent = view.log_ratio
        for doubling in range(memory.bit_length() - 1):
            recent = recent + _delayed(recent, 2**doubling)
        log = _delayed(log, memory) + recent
    last = xp.take_along_axis(log, xp.maximum(block.rows.lengths - 1, 0)[:, None], 1)
    log = xp.where(block.real, log, last)
    whole = view.log_weight[:, -1:]  # a fitted ratio cannot make up for an impossible step
    log = xp.where(is_infinite(whole) | xp.isnan(whole), whole, log)
    if block.rows.censored is None:
        return log + block.log_row_weights[:, None]
    return log + prefix_sum(block.log_ratio_of_log())[:, : block.width]


def marginal_weights(memory: int) -> tuple[Weights, Estimator]:
    """The weights of every step, and the mean of the last ones, which should be 1."""
    log, name = partial(_log_weight, memory), f"marginal_{memory}"
    last = Weights(f"last_{name}", lambda view: log(view)[:, -1])
    return Weights(name, log, per_step=True), statistic(
        f"mean_{name}", WeightedMean(last, ONE, normalised=False)
    )


def windowed(name: str, memory: int) -> Estimator:
    """`mdr` at memory 0, and `wdr` once the memory spans the episode."""
    weights, mean = marginal_weights(memory)
    parts = START_VALUE, WeightedMean(weights, RESIDUAL, normalised=True)
    return Estimator(
        name, parts, needs=("behavior_logp", "q", "log_marginal"), unbiased=True, mean_weight=mean
    )


MDR = windowed("mdr", 0)  # dm + sum_t gamma^t sum(m_t delta_t) / sum(m_t)

# sum_t gamma^t sum(m_t r_t) / sum(m_t). Its standard error leaves out the error of the fitted ratios.
MIS = Estimator(
    "mis",
    (WeightedMean(MDR.parts[1].weights, REWARD, normalised=True),),
    needs=("behavior_logp", "log_marginal"),
    mean_weight=MDR.mean_weight,
)
