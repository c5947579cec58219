"""Where weights collapse: what each kind of model makes of the candidates by itself, and how wrong it may be."""

from collections.abc import Callable

import jax
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.interface import Reach
from ope_jax.core import budgets
from ope_jax.inference.model_estimate import ModelValues
from ope_jax.models.cross_fitting import fitting_rows, fold_episodes
from ope_jax.models.interface import Fitted, Remarks, Task
from ope_jax.models.products import CHECK_CELLS, action_ratios
from ope_jax.models.returns import logged_returns, value_scale
from ope_jax.models.threads import side_by_side

LEAST_EPISODES, LEAST_TRANSITIONS, MOST_INPUTS, LEAST_PIXELS = 30, 1000, 512, 64
# Fitted Q's error, as shares of the scale of values: always; where the candidate never acts as the log does.
FLOOR, STRAYING = 0.05, 0.3
DISTANCE = 0.4  # and as a share of its distance from the logging policy's value


def fit_with_guesses(
    fit_q: Callable[[], Fitted | None], sample: Batch, task: Task
) -> tuple[Fitted | None, Remarks]:
    why = _rollout_obstacle(sample)
    if why or sample.steps.lengths.max() == 1:
        q = fit_q()
        rolled = Remarks(
            notes=(f"No model of the dynamics was fitted: {why}.",) * bool(sample.steps.lengths.max() > 1)
        )
    else:
        q, rolled = _beside_rollouts(fit_q, sample, task)
    return q, Remarks() if q is None or q.remarks.counted else rolled.merge(_direct_values(q, sample, task))


def _beside_rollouts(
    fit_q: Callable[[], Fitted | None], sample: Batch, task: Task
) -> tuple[Fitted | None, Remarks]:
    from ope_jax.models.dynamics.values import simulated_values  # which loads flax

    with side_by_side(budgets.FITTING_THREADS) as pool:
        rolling = pool.submit(simulated_values, sample, task, pool)
        return fit_q(), rolling.result()


def _rollout_obstacle(sample: Batch) -> str | None:
    """Why the candidates cannot be rolled out in a model of the task, if they cannot."""
    steps = sample.steps
    leaves = jax.tree.leaves(steps.observations)
    obstacles = {
        "the candidates are known only on the logged steps": sample.reach < Reach.ANY_STATE,
        "the observations are images": any(x.ndim > 2 and x[0].size >= LEAST_PIXELS for x in leaves),
        f"an observation has over {MOST_INPUTS} numbers": sum(x[0].size for x in leaves) > MOST_INPUTS,
        "the observation is one integer": len(leaves) == 1
        and leaves[0].ndim == 1
        and leaves[0].dtype.kind in "iub",
        "the log has an action_mask": steps.action_mask is not None,
        "there are too few episodes or steps": len(np.unique(steps.units[steps.lengths > 1])) < LEAST_EPISODES
        or len(steps.rewards) - len(steps.lengths) < LEAST_TRANSITIONS,
    }
    return next((why for why, so in obstacles.items() if so), None)


def _direct_values(q: Fitted, sample: Batch, task: Task) -> Remarks:
    """The direct method. Its two folds are refits; and it is the more wrong, the further it reaches from the log."""
    steps = sample.steps
    starts, weights = np.asarray(q.annotate(sample.openings()).scores.v), steps.step_weights[steps.starts]
    folds = [
        np.average(starts[:, rows], 1, weights[rows]) for rows in fold_episodes(steps, task.seed) if len(rows)
    ]
    value, scale = np.average(starts, 1, weights), value_scale(steps, task.gamma, task.continuing)
    distance = value - np.average(logged_returns(steps, task.gamma), 0, weights)
    parts = (
        np.ptp(folds, 0) / 2,
        starts.std(1) / len(np.unique(steps.units)) ** 0.5,
        DISTANCE * distance * (1 - 1 / steps.lengths.mean()),
        np.hypot(FLOOR, STRAYING * _straying(sample, task.seed)) * scale,
    )
    error = np.sqrt(sum(part**2 for part in parts))
    error[[each.candidate for each in q.remarks.findings if each.candidate is not None]] *= (
        2  # it did not converge
    )
    return Remarks(values={"dm": ModelValues(value, error, scale)})


def _straying(sample: Batch, seed: int) -> np.ndarray:
    """[K] in [0, 1]: the share of its actions that the log lacks; or, since errors add up along an episode, that
    differ from the logged ones."""
    some = sample.take(fitting_rows(sample.steps, 16 * CHECK_CELLS * sample.count, seed))
    ratios = action_ratios(some.scores.logp.T, some.steps, some.scoring.choices is not None)
    lacking, differing = (1 - np.minimum(ratios, most).mean(0) for most in (len(ratios) ** 0.5, 1))
    return np.fmax(lacking, differing * (1 - some.steps.lengths.mean() ** -0.5))
