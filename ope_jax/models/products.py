"""Products of importance ratios, as marginal ratios that need no fit: their state is the whole history."""

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.scores import is_broken
from ope_jax.core.arrays import Array
from ope_jax.core.steps import Steps
from ope_jax.models.cross_fitting import fitting_rows
from ope_jax.models.interface import Annotator, CrossFitting, Fitted, Remarks, Task

MOST_LOG_RATIO = 20.0
ENOUGH_EPISODES = 50  # the effective sample size from which products serve
CHECK_CELLS = 32  # as if each ratio were this many numbers, which keeps that check quick


class ProductLearner(CrossFitting):
    def fit(self, batch: Batch, task: Task) -> Fitted:
        return Annotator(_with_products, Remarks(whole_histories=True))


def _with_products(batch: Batch) -> Batch:
    return batch.with_scores(
        log_marginal=running_sums(batch.steps, log_ratios(batch.scores.logp, batch.steps))
    )


def log_ratios(logp: Array, steps: Steps) -> np.ndarray:
    """[K, T]. A step that the logger called impossible is left for the estimators to judge."""
    behavior = np.asarray(steps.behavior_logp)
    return np.asarray(logp) - np.where(behavior > -np.inf, behavior, 0).astype(logp.dtype)


def action_ratios(logp: Array, steps: Steps, discrete: bool) -> np.ndarray:
    """[T, K] finite ratios for a learner. With no propensities: pi itself, never above rho; or else 0."""
    if steps.behavior_logp is None:
        return np.exp(logp) * discrete
    return np.exp(np.minimum(log_ratios(logp.T, steps).T, MOST_LOG_RATIO))


@np.errstate(invalid="ignore")
def running_sums(steps: Steps, values: np.ndarray) -> np.ndarray:
    """[K, T] within each episode, in place. A difference of sums over the whole log would not survive a -inf."""
    starts, lengths = steps.starts, steps.lengths
    for step in range(1, int(lengths.max())):
        starts, lengths = starts[lengths > step], lengths[lengths > step]
        values[:, starts + step] += values[:, starts + step - 1]
    return values


def effective_shares(batch: Batch, seed: int) -> np.ndarray:
    """[K] the share of the episodes that products of ratios effectively keep; NaN for a broken candidate."""
    batch = batch.take(fitting_rows(batch.steps, CHECK_CELLS * batch.count, seed))
    ratios = log_ratios(batch.scores.logp, batch.steps)
    ratios[:, batch.steps.lasts] = 0  # the last action is weighted either way
    with np.errstate(invalid="ignore"):
        last = np.add.reduceat(ratios, batch.steps.starts, 1)
        weights = np.exp(last - last.max(1, keepdims=True))
        shares = np.nan_to_num(weights.mean(1) ** 2 / (weights**2).mean(1))
    return np.where(is_broken(last).any(1), np.nan, shares)


def weights_collapse(batch: Batch, seed: int) -> bool:
    """Whether some candidate has no density, or too few effective episodes."""
    return (
        bool(batch.scoring.smoothed)
        or (effective_shares(batch, seed) * len(batch.steps.lengths) < ENOUGH_EPISODES).any()
    )
