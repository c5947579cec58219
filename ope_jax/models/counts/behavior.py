"""The logging policy, estimated by counting, for logs that did not record it."""

from dataclasses import dataclass

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core.steps import Steps, take_actions
from ope_jax.models.calibration import Forecast, calibration_remarks, calibration_sample
from ope_jax.models.counts.indexing import find, is_countable, states_and_actions
from ope_jax.models.counts.shrinkage import choose_prior
from ope_jax.models.interface import Annotator, CrossFitting, Fitted, Task

FOLDS = 10


@dataclass(frozen=True)
class CountedBehavior:
    """Action counts by state. Both tables end in a row of zeros, for what was never seen."""

    states: np.ndarray  # [S] sorted
    counts: np.ndarray  # [S + 1, A]
    cells: np.ndarray  # [C] sorted: place among the states * FOLDS + fold
    own_counts: np.ndarray  # [C + 1, A]
    seed: int
    prior: float  # the visits' worth of overall shares that each state is given

    def probs(self, steps: Steps) -> np.ndarray:
        """[T, A] the shares of the actions in the other folds, with the step itself counted in.

        Counting the step keeps its action's probability above 0, and makes the reciprocal, which is what
        the weights use, all but unbiased: E[(n + 1) / (k + 1)] = (1 - (1 - p)^(n + 1)) / p.
        """
        observed, action = states_and_actions(steps)
        state = find(self.states, observed)
        cell = find(self.cells, state * FOLDS + steps.folds(FOLDS, self.seed)[steps.episode])
        counts = np.maximum(self.counts[state] - self.own_counts[cell], 0) + self.prior * _overall(
            self.counts
        )
        counts[np.arange(len(action)), action] += steps.step_weights
        return counts / counts.sum(1, keepdims=True)

    def annotate(self, batch: Batch) -> Batch:
        return batch.with_propensities(
            np.log(take_actions(self.probs(batch.steps), np.asarray(batch.steps.actions))[:, 0])
        )


class CountedBehaviorLearner(CrossFitting):
    def fit(self, batch: Batch, task: Task) -> Fitted | None:
        if (choices := batch.scoring.choices) is None or not is_countable(batch.steps):
            return None
        model, some = count_behavior(batch.steps, choices, task.seed), calibration_sample(batch, task.seed)
        forecast = Forecast(model.probs(some)[:, None], np.asarray(some.actions, int)[:, None])
        return Annotator(model.annotate, calibration_remarks("counts", some, forecast))


def count_behavior(steps: Steps, actions: int, seed: int = 0) -> CountedBehavior:
    """Count the actions taken at each integer observation; a log without observations has one state."""
    observed, action = states_and_actions(steps)
    states, state = np.unique(observed, return_inverse=True)
    cells, cell = np.unique(state * FOLDS + steps.folds(FOLDS, seed)[steps.episode], return_inverse=True)
    own = np.bincount(cell * actions + action, steps.step_weights, (len(cells) + 1) * actions)
    own = own.reshape(-1, actions)
    counts = np.add.reduceat(own, np.searchsorted(cells, np.arange(len(states) + 1) * FOLDS))
    held, others = own[:-1], np.maximum(counts[cells // FOLDS] - own[:-1], 0)
    prior = choose_prior(
        others, others.sum(1, keepdims=True), _overall(counts), held, held.sum(1, keepdims=True)
    )
    # With one state the constant is the table itself.
    return CountedBehavior(states, counts, cells, own, seed, prior * (len(states) > 1))


def _overall(counts: np.ndarray) -> np.ndarray:
    return counts.sum(0) / counts.sum()
