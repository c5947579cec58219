"""Candidates as arrays of the probability of every discrete action: at each logged step, or in each state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from ope_jax.candidates.interface import Candidates, Choices, Kind, Query, Reach, Situations
from ope_jax.core.arrays import Array, log, namespace
from ope_jax.core.checks import ROUNDING, Place, require_distributions, require_indices
from ope_jax.core.episodes import Fields, require_shape
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps


@dataclass(frozen=True)
class Probabilities(Candidates):
    """What those forms share."""

    probs: Array

    @property
    def count(self) -> int:
        return len(self.probs)

    def choose(self, situations: Situations, query: Query) -> Choices:
        xp = namespace(self, situations)
        probs = _normalised(self.probs) if query.checked else xp.asarray(self.probs)

        def padded(x: Array, fill: int) -> Array:
            return x if situations.real is None else xp.where(situations.real, x, fill)

        chosen = self._of_action(probs, situations)
        choices = Choices(log(padded(chosen, 1)))
        if situations.behavior_probs is not None:
            missed = xp.where(situations.behavior_probs == 0, self._of_all(probs, situations), 0).sum(-1)
            choices = choices._replace(uncovered=padded(missed, 0))
        if query.basis is None:
            return choices
        expected = query.basis.of_probs(self._of_all(probs, situations).reshape(-1, probs.shape[-1]))
        return choices._replace(expected=expected.reshape(*chosen.shape, -1))

    def _of_action(self, probs: Array, situations: Situations) -> Array:
        """NaN where an index is out of range."""
        xp = namespace(probs)
        action, valid = _index(xp.asarray(situations.actions), probs.shape[-1])
        return xp.where(
            valid, xp.take_along_axis(probs, action[None, ..., None], -1)[..., 0], np.float32(np.nan)
        )

    def _of_all(self, probs: Array, situations: Situations) -> Array:
        return probs

    def _kinds(self, log: Fields, middle: tuple[int | None, ...], words: str, *indices: str) -> list[Kind]:
        form, steps = type(self).__name__, np.shape(log.rewards)
        require_shape(f"{form}.probs", self.probs, (None, *middle, None), f"(candidates, {words}, actions)")
        for name in indices:
            if getattr(getattr(log, name), "shape", None) != steps:
                raise InputError(f"{form} candidates need integer {name} of shape {steps} in the log.")
        choices = np.shape(self.probs)[-1]
        if log.behavior_probs is not None and log.behavior_probs.shape[-1] != choices:
            raise InputError(
                f"{form}.probs has {choices} actions, but behavior_probs has {log.behavior_probs.shape[-1]}."
            )
        return [Kind(choices)] * self.count

    def check(self, steps: Steps, place: Place, labels: Sequence[str], suspects: Sequence[int] = ()) -> None:
        for index, probs in enumerate(self.probs):
            require_distributions(probs, f"candidate {index}'s probability", place)


@dataclass(frozen=True)
class LoggedProbabilities(Probabilities):
    """Those that follow the log's steps, whichever way these are laid out."""

    reach = Reach.LOGGED_STATES

    def describe(self, log: Fields) -> list[Kind]:
        steps = np.shape(log.rewards)
        return self._kinds(log, steps, ", ".join(map(str, steps)), "actions")

    def map_logged(
        self, per_step: Callable[[Array], Array], per_episode: Callable[[Array], Array] = lambda x: x
    ) -> Self:
        return type(self)(per_step(self.probs))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActionProbs(LoggedProbabilities):
    """Each candidate's probability of every action at every step of `Episodes`.

    Args:
        probs: [K, N, H, A].

    >>> ope.ActionProbs(np.full((3, 100, 20, 4), 0.25)).count
    3
    """

    def for_steps(self, steps: Steps) -> "StepProbs":
        return StepProbs(steps.unpad(self.probs, 1))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepProbs(LoggedProbabilities):
    """`ActionProbs` for flat `Steps`: [K, T, A]."""

    def for_episodes(self, steps: Steps) -> ActionProbs:
        return ActionProbs(np.stack([steps.pad(row) for row in self.probs]))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tabular(Probabilities):
    """Each candidate's probability of every action in every state, for integer observations.

    Args:
        probs: [K, S, A].

    >>> ope.Tabular(np.array([[[0.9, 0.1], [0.5, 0.5]]])).count
    1
    """

    reach = Reach.ANY_STATE

    def describe(self, log: Fields) -> list[Kind]:
        return self._kinds(log, (None,), "states", "actions", "observations")

    def for_steps(self, steps: Steps) -> "Tabular":
        return Tabular(np.asarray(self.probs))

    def check(self, steps: Steps, place: Place, labels: Sequence[str], suspects: Sequence[int] = ()) -> None:
        require_indices(steps.observations, self.probs.shape[1], "observations", place)
        super().check(steps, "state {}".format, labels)

    def table(self) -> np.ndarray:
        return _normalised(self.probs)

    def _of_action(self, probs: Array, situations: Situations) -> Array:
        xp = namespace(probs)
        action, valid = _index(xp.asarray(situations.actions), probs.shape[-1])
        state, known = _index(xp.asarray(situations.observations), probs.shape[1])
        chosen = xp.take(probs.reshape(len(probs), -1), state * probs.shape[-1] + action, axis=1)
        return xp.where(valid & known, chosen, np.float32(np.nan))

    def _of_all(self, probs: Array, situations: Situations) -> Array:
        xp = namespace(probs)
        return xp.take(probs, _index(xp.asarray(situations.observations), probs.shape[1])[0], axis=1)


def _normalised(probs: Array) -> np.ndarray:
    """Rounded probabilities would leak or gain value at every step."""
    totals = probs @ np.ones(probs.shape[-1], np.float32)
    return np.asarray(probs / totals[..., None] if np.abs(totals - 1).max() > ROUNDING else probs)


def _index(values: Array, size: int) -> tuple[Array, Array]:
    """Indices that are safe to gather with, and where they were in range."""
    valid = (values >= 0) & (values < size)
    return namespace(values).where(valid, values, 0).astype(np.int32), valid
