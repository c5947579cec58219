"""What each kind of model makes of the candidates by itself, and how wrong it may be."""

from concurrent.futures import Executor

import jax
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.interface import Reach
from ope_jax.core.steps import Steps
from ope_jax.inference.model_estimate import ModelValues
from ope_jax.models.cross_fitting import fold_episodes
from ope_jax.models.interface import Fitted, Remarks, Task
from ope_jax.models.returns import episodic_discounts, time_limit, to_go

LEAST_EPISODES, LEAST_TRANSITIONS, MOST_INPUTS, LEAST_PIXELS = 30, 1000, 512, 64
# Fitted Q's error, as shares of the scale of values and of its distance from the logging policy.
Q_FLOOR, Q_DISTANCE = 0.05, 0.4


def value_scale(steps: Steps, task: Task) -> float:
    """How much a policy could gain or lose: the spread of a step's reward, kept up for a whole episode."""
    horizon = time_limit(steps) or int(steps.lengths.max())
    span = (task.gamma ** np.arange(horizon)).sum()
    weights = steps.step_weights * task.gamma**steps.step / steps.step_weights[steps.starts].sum() / span
    mean = weights @ steps.rewards  # an episode that has ended earns 0
    spread = np.sqrt(weights @ (steps.rewards - mean) ** 2 + max(1 - weights.sum(), 0) * mean**2)
    return float(spread * (1 / (1 - task.gamma) if task.continuing else span))


def logged_returns(steps: Steps, gamma: float) -> np.ndarray:
    return to_go(steps.rewards, episodic_discounts(steps, gamma))[steps.starts]


def direct_values(q: Fitted, sample: Batch, task: Task) -> Remarks:
    """The direct method. Its two folds are refits; and it is the more wrong, the further it reaches from the log."""
    steps = sample.steps
    starts, weights = np.asarray(q.annotate(sample.openings()).scores.v), steps.step_weights[steps.starts]
    folds = [
        np.average(starts[:, rows], 1, weights[rows]) for rows in fold_episodes(steps, task.seed) if len(rows)
    ]
    value, scale = np.average(starts, 1, weights), value_scale(steps, task)
    distance = value - np.average(logged_returns(steps, task.gamma), 0, weights)
    parts = np.ptp(folds, 0) / 2, starts.std(1) / len(weights) ** 0.5, Q_DISTANCE * distance, Q_FLOOR * scale
    error = np.sqrt(sum(part**2 for part in parts))
    unsettled = [f.candidate for f in q.remarks.findings if f.about != "guess" and f.candidate is not None]
    error[unsettled] *= 2
    return Remarks(
        values={"dm": ModelValues(value, error, scale)},
        details={"tune": {"folds": folds, "scale": scale, "unsettled": unsettled, "distance": distance}},
    )


def rollout_obstacle(sample: Batch) -> str | None:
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


def rolled_out_values(sample: Batch, task: Task, pool: Executor) -> Remarks:
    if sample.steps.lengths.max() == 1:
        return Remarks()
    if why := rollout_obstacle(sample):
        return Remarks(notes=(f"No model of the dynamics was fitted: {why}.",))
    from ope_jax.models.dynamics.values import simulated_values  # which loads flax

    return simulated_values(sample, task, pool)
