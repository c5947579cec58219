"""Q and state ratios from a table of counts, for candidates whose choice depends on one integer state alone."""

from dataclasses import dataclass, replace

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.interface import Reach
from ope_jax.core import budgets
from ope_jax.core.arrays import Array
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps
from ope_jax.models.counts.indexing import find, is_countable
from ope_jax.models.counts.solution import TabularModel, fit_tabular
from ope_jax.models.interface import OTHER_CANDIDATES, CrossFitting, Fitted, Remarks, Task
from ope_jax.models.products import log_ratios

SAME = 1e-5


class CountedQLearner(CrossFitting):
    def fit(self, batch: Batch, task: Task) -> Fitted | None:
        states, table = None, batch.candidates.table()
        if table is None:
            if (found := _tabulate(batch)) is None:
                return None
            states, table = found
        failed = np.isnan(table).any((1, 2))
        model = fit_tabular(
            _renamed(batch.steps, states), np.where(failed[:, None, None], 1 / table.shape[-1], table), task
        )
        remarks = Remarks(
            tuple(model.findings),
            (f"Q was counted in a table, cross-fitted on {len(batch.steps.lengths):,} episodes.",),
            headlines=dict.fromkeys(np.flatnonzero(failed).tolist(), "wpdis"),
            whole_histories=not model.markov,
            counted=True,
        )
        return CountedQ(model, states, failed, remarks)


@dataclass(frozen=True, repr=False)
class CountedQ:
    model: TabularModel
    states: np.ndarray | None  # what the rows of the model's table stand for, if not their own numbers
    failed: np.ndarray  # [K]
    remarks: Remarks

    def annotate(self, batch: Batch) -> Batch:
        steps, logp, task = _renamed(batch.steps, self.states), batch.scores.logp, self.model.task
        some = slice(batch.scoring.first, batch.scoring.first + batch.count)
        model, failed = self.model.of(some), self.failed[some]
        if task.reused:
            _require_same(model, failed, steps, logp)
        fields = model.predict(steps, batch.score_type)
        if task.marginal and steps.behavior_logp is not None:
            fields["log_marginal"] = model.log_marginal(steps, log_ratios(logp, steps))
        for values in fields.values():
            values[failed] = np.nan
        return batch.with_scores(**fields)


def _require_same(model: TabularModel, failed: np.ndarray, steps: Steps, logp: Array) -> None:
    """Refuse candidates that act unlike those it was solved for, in the states that it knows."""
    known = np.flatnonzero(find(model.states, steps.observations) < len(model.states))
    solved = model.probs[:, steps.observations[known], np.asarray(steps.actions, int)[known]]
    if (np.abs(solved - np.exp(logp[:, known]))[~failed] > 100 * SAME).any():
        raise InputError(OTHER_CANDIDATES)


def _tabulate(batch: Batch) -> tuple[np.ndarray, np.ndarray] | None:
    """The logged states [S], and the candidates' table [K, S + 1, A], whose last row is for any other."""
    steps, choices = batch.steps, batch.scoring.choices
    if choices is None or not is_countable(steps) or any(kind.sampled for kind in batch.scoring.kinds):
        return None
    states, first, state = np.unique(steps.observations, return_index=True, return_inverse=True)
    if batch.count * (len(states) + 1) * choices > budgets.FIT_CELLS // 4:
        return None
    if batch.reach < Reach.ANY_STATE and not all(
        np.allclose(one, one[first][state], 0, SAME)
        for leaf in batch.candidates.logged_arrays()
        for one in leaf
    ):
        return None
    table = np.full((batch.count, len(states) + 1, choices), 1 / choices)
    table[:, :-1] = batch.apart(first).action_probs()
    return states, table


def _renamed(steps: Steps, states: np.ndarray | None) -> Steps:
    if states is None:
        return steps
    final = None if steps.final_observations is None else find(states, steps.final_observations)
    return replace(steps, observations=find(states, steps.observations), final_observations=final)
