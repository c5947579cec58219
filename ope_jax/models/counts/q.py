"""The exact tabular model, for candidates in any form whose choice depends on one integer state alone."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ope_jax.candidates.policies import Policies
from ope_jax.candidates.score import chosen_probs
from ope_jax.candidates.scores import ActionProbs, Scores, Tabular
from ope_jax.core.findings import Finding
from ope_jax.core.steps import Steps
from ope_jax.models.choices import Chooser, normalised
from ope_jax.models.counts.solution import TabularModel, fit_tabular
from ope_jax.models.counts.sparse import find
from ope_jax.models.cross_fitting import FIT_CELLS
from ope_jax.models.features import ActionBasis
from ope_jax.models.training import ModelOptions

LEAST_VISITS = 5  # to the average state, for counts to mean something
SAME = 1e-5


@dataclass(frozen=True, repr=False)
class CountedQ:
    model: TabularModel
    states: np.ndarray | None  # what the rows of the model's table stand for, if not their own numbers
    episodes: int
    failed: np.ndarray  # [K]

    @property
    def findings(self) -> list[Finding]:
        return self.model.findings

    def is_for(self, steps: Steps, logp: np.ndarray) -> bool:
        """Whether the candidates that it was solved for give the logged actions `logp`, in the states it knows."""
        renamed = _renamed(steps, self.states)
        known = np.ix_(~self.failed, find(self.model.states, renamed.observations) < len(self.model.states))
        return not (
            np.abs(chosen_probs(renamed, Tabular(self.model.probs)) - np.exp(logp))[known] > 100 * SAME
        ).any()

    def scores(self, steps: Steps, candidates: Any, chooser: Chooser) -> Scores:
        scores = chooser.scores(steps, candidates)
        renamed = _renamed(steps, self.states)
        fields = self.model.predict(renamed)
        if self.states is not None and "log_marginal" in fields and steps.behavior_logp is not None:
            # The table does not know what candidates do in a state that it never saw.
            new = renamed.observations == len(self.states)
            fields["log_marginal"][:, new] = scores.logp[:, new] - steps.behavior_logp[new]
        for values in fields.values():
            values[self.failed] = np.nan
        return replace(scores, **fields)


def fit_counted_q(steps: Steps, candidates: Any, chooser: Chooser, options: ModelOptions) -> CountedQ | None:
    """None where a table cannot stand for the candidates."""
    states = None
    if isinstance(candidates, Tabular):
        table = normalised(candidates).probs
    elif (found := _tabulate(steps, candidates, chooser)) is None:
        return None
    else:
        states, table = found
    failed = np.isnan(table).any((1, 2))
    model = fit_tabular(
        _renamed(steps, states),
        np.where(failed[:, None, None], 1 / table.shape[-1], table),
        options.gamma,
        continuing=options.continuing,
        marginal=options.marginal,
        seed=options.seed,
    )
    return CountedQ(model, states, len(steps.lengths), failed)


def is_countable(steps: Steps) -> bool:
    """Whether a step is one action in one integer state, and the states recur."""
    seen = steps.observations
    if np.asarray(steps.actions).ndim != 1 or steps.action_mask is not None:
        return False
    if not isinstance(seen, np.ndarray) or seen.ndim != 1 or seen.dtype.kind not in "iub":
        return seen is None
    return len(np.unique(seen)) <= max(len(seen) // LEAST_VISITS, LEAST_VISITS)


def _tabulate(steps: Steps, candidates: Any, chooser: Chooser) -> tuple[np.ndarray, np.ndarray] | None:
    """The logged states [S], and the candidates' table [K, S + 1, A], whose last row is for any other."""
    if chooser.choices is None or not is_countable(steps):
        return None
    states, first, state = np.unique(steps.observations, return_index=True, return_inverse=True)
    shape = (len(chooser.kinds), len(states) + 1, chooser.choices)
    if np.prod(shape) > FIT_CELLS // 4 or (isinstance(candidates, Policies) and chooser.sampled):
        return None
    table = np.full(shape, 1 / chooser.choices)
    basis = ActionBasis.fit(np.asarray(steps.actions), chooser.choices)
    for at, choices in chooser.blocks(steps, candidates, first, basis):
        assert choices.expected is not None
        table[:, state[at]] = choices.expected[:, : len(at), 1:]
    if isinstance(candidates, ActionProbs):
        for probs in candidates.probs:
            if np.abs(probs - probs[first][state]).max() > SAME:
                return None
    return states, table


def _renamed(steps: Steps, states: np.ndarray | None) -> Steps:
    if states is None:
        return steps
    final = None if steps.final_observations is None else find(states, steps.final_observations)
    return replace(steps, observations=find(states, steps.observations), final_observations=final)
