"""Candidates as the one discrete action that each takes at each logged step, as a rule or `.predict()` gives it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import numpy as np

from ope_jax.candidates.interface import Candidates, Choices, Kind, Query, Reach, Situations
from ope_jax.candidates.probabilities import ActionProbs
from ope_jax.core.arrays import Array
from ope_jax.core.episodes import Fields
from ope_jax.core.steps import Steps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ChosenActions(Candidates):
    """For flat `Steps`. Unlike probabilities, they take no more room for there being many actions."""

    actions: Array  # [K, T]
    choices: int | None = field(metadata={"static": True})  # how many actions there are, if the log says

    reach = Reach.LOGGED_STATES

    @property
    def count(self) -> int:
        return len(self.actions)

    def describe(self, log: Fields) -> list[Kind]:
        return [Kind(self.choices)] * self.count

    def choose(self, situations: Situations, query: Query) -> Choices:
        own, behavior, basis = np.asarray(self.actions), situations.behavior_probs, query.basis
        return Choices(
            np.where(own == situations.actions, 0.0, -np.inf),
            None if behavior is None else 1.0 * (behavior[np.arange(len(behavior)), own] == 0),
            np.asarray(basis.of_actions(np.arange(basis.choices or 0)))[own] if basis else None,
        )

    def map_logged(
        self, per_step: Callable[[Array], Array], per_episode: Callable[[Array], Array] = lambda x: x
    ) -> Self:
        return replace(self, actions=per_step(self.actions))

    def for_episodes(self, steps: Steps) -> ActionProbs:
        count = self.choices or int(max(self.actions.max(), np.asarray(steps.actions).max())) + 1
        return ActionProbs(
            np.eye(count, dtype=np.float32)[np.stack([steps.pad(row) for row in self.actions])]
        )
