"""Candidates as their distribution at each logged step, however it was worked out: by a recurrent network, say."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeAlias

import jax
import numpy as np

from ope_jax.candidates.distributions import Distribution, in_full
from ope_jax.candidates.interface import Candidates, Choices, Kind, Query, Reach, Situations
from ope_jax.candidates.outputs import distribution_of, kind_of
from ope_jax.candidates.policies import TRIAL_BATCH, Policies, trial_situations
from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.episodes import Fields
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps

CandidatesLike: TypeAlias = Candidates | Distribution


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepDistributions(Candidates):
    """Arrays lead with [K, N, H] beside `Episodes`, and with [K, T] beside `Steps`."""

    distribution: Distribution

    reach = Reach.LOGGED_STATES
    compiled = True

    @property
    def count(self) -> int:
        return len(jax.tree.leaves(self.distribution)[0])

    def describe(self, log: Fields) -> list[Kind]:
        lead = np.shape(log.rewards)
        if log.actions is None:
            raise InputError("A distribution as candidates needs the log's actions.")
        try:
            full = self._in_full(lead)
            trial = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(
                    (TRIAL_BATCH, *x.shape[1 + len(lead) :]), jax.dtypes.canonicalize_dtype(x.dtype)
                ),
                full,
            )
            situations = trial_situations(log)
            return [
                jax.eval_shape(
                    lambda x, at: kind_of(distribution_of(lambda _: x, at, None), at), trial, situations
                )
            ] * self.count
        except InputError as error:
            raise InputError(
                f"The candidates' {type(self.distribution).__name__} does not fit the log: {error}"
            ) from None

    def _in_full(self, lead: tuple[int | None, ...]) -> Distribution:
        return in_full(self.distribution, (None, *lead))

    def choose(self, situations: Situations, query: Query) -> Choices:
        if (real := situations.real) is None:
            return Policies(_itself, self.distribution).choose(situations._replace(observations=None), query)
        # A real step stands in for all padding, which could make a gradient NaN.
        xp = namespace(self, situations)
        index = xp.where(real.ravel(), xp.arange(real.size), real.argmax())
        flat = jax.tree.map(
            lambda x: x.reshape(real.size, *x.shape[2:])[index],
            situations._replace(observations=None, real=None),
        )
        own = jax.tree.map(
            lambda x: x.reshape(len(x), real.size, *x.shape[3:])[:, index], self._in_full(real.shape)
        )
        found = StepDistributions(own).choose(flat, query)
        return jax.tree.map(lambda x: namespace(x).where(real, x.reshape(-1, *real.shape), 0), found)

    def map_logged(
        self, per_step: Callable[[Array], Array], per_episode: Callable[[Array], Array] = lambda x: x
    ) -> Self:
        return jax.tree.map(per_step, self)

    def for_steps(self, steps: Steps) -> "StepDistributions":
        return StepDistributions(self._in_full((None, None))).map_logged(lambda x: steps.unpad(x, 1))

    def for_episodes(self, steps: Steps) -> "StepDistributions":
        return self.map_logged(lambda x: np.stack([steps.pad(row) for row in x]))


def _itself(distribution: Distribution, _: PyTree) -> Distribution:
    return distribution


def as_candidates(given: object) -> Candidates:
    if isinstance(given, Distribution):
        return StepDistributions(given)
    if not isinstance(given, Candidates):
        raise InputError(
            f"Candidates of type {type(given).__name__} need a named form: ope.Scores, ope.ActionProbs, "
            "ope.Tabular, ope.Policies, or a distribution at each step, such as ope.Gaussian."
        )
    return given
