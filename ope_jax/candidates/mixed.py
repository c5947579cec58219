"""Candidates of several forms, as one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import jax
import numpy as np

from ope_jax.candidates.interface import Candidates, Choices, Kind, Query, Reach, Situations
from ope_jax.candidates.outputs import require_one_space
from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.checks import Place
from ope_jax.core.episodes import Fields
from ope_jax.core.steps import Steps


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mixed(Candidates):
    """They tell as much as the part that tells least."""

    parts: tuple[Candidates, ...]

    @cached_property
    def reach(self) -> Reach:  # type: ignore[override]
        return min(part.reach for part in self.parts)

    @cached_property
    def compiled(self) -> bool:  # type: ignore[override]
        return any(part.compiled for part in self.parts)

    @property
    def count(self) -> int:
        return sum(part.count for part in self.parts)

    def describe(self, log: Fields) -> list[Kind]:
        kinds = [kind for part in self.parts for kind in part.describe(log)]
        if self.reach > Reach.LOGGED_ACTIONS:
            require_one_space(kinds)
        return kinds

    def choose(self, situations: Situations, query: Query) -> Choices:
        found = [part.choose(situations, query) for part in self.parts]
        xp = namespace(found)
        missed = [xp.zeros_like(each.logp) if each.uncovered is None else each.uncovered for each in found]
        return Choices(
            xp.concatenate([each.logp for each in found]),
            None if all(each.uncovered is None for each in found) else xp.concatenate(missed),
            xp.concatenate([each.expected for each in found]) if query.basis else None,
        )

    def map_logged(
        self, per_step: Callable[[Array], Array], per_episode: Callable[[Array], Array] = lambda x: x
    ) -> Self:
        return type(self)(tuple(part.map_logged(per_step, per_episode) for part in self.parts))

    def for_steps(self, steps: Steps) -> "Mixed":
        return Mixed(tuple(flat(part, steps) for part in self.parts))

    def for_episodes(self, steps: Steps) -> "Mixed":
        return Mixed(tuple(part.for_episodes(steps) for part in self.parts))

    def check(self, steps: Steps, place: Place, labels: Sequence[str], suspects: Sequence[int] = ()) -> None:
        first = 0
        for part in self.parts:
            own = [k - first for k in suspects if first <= k < first + part.count]
            part.check(steps, place, labels[first : first + part.count], own)
            first += part.count

    def raise_failures(self, results: PyTree) -> None:
        for part in self.parts:
            part.raise_failures(results)


def flat(candidates: Candidates, steps: Steps) -> Candidates:
    """With no padding left, even on scores."""
    held = candidates.for_steps(steps)
    return held.take(steps, np.arange(len(steps.lengths))) if held.reach == Reach.LOGGED_ACTIONS else held
