"""What candidates make of each logged step. Every form becomes this, so no estimator sees an action."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import jax
import numpy as np

from ope_jax.candidates.interface import Candidates, Choices, Kind, Query, Reach, Situations
from ope_jax.core import budgets
from ope_jax.core.arrays import Array, namespace
from ope_jax.core.checks import Place, is_discrete, require, require_log_probabilities, step_place
from ope_jax.core.compiling import Compiled
from ope_jax.core.episodes import Fields, require_shape
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.padding import Padding
from ope_jax.core.steps import Steps

SCORES_PER_STEP = ("logp", "q", "v", "log_marginal")


@dataclass(frozen=True)
class ScoreFields(Candidates):
    """What scores hold, whichever way their steps are laid out."""

    logp: Array
    q: Array | None = None
    v: Array | None = None
    v_end: Array | None = None
    log_marginal: Array | None = None
    uncovered: Array | None = None

    reach = Reach.LOGGED_ACTIONS

    @property
    def count(self) -> int:
        return len(self.logp)

    @property
    def given(self) -> dict[str, Array]:
        return {name: x for name, x in vars(self).items() if x is not None}

    def describe(self, log: Fields) -> list[Kind]:
        steps = np.shape(log.rewards)
        count = np.shape(self.logp)[:1] if np.ndim(self.logp) == len(steps) + 1 else (1,)
        if count == (0,):
            raise InputError("There are no candidates: Scores.logp has none on its first axis.")
        for name, leaf in self.given.items():
            shape = count + (steps if name in SCORES_PER_STEP else np.shape(log.lengths))
            require_shape(f"Scores.{name}", leaf, shape, f"{shape}, with candidates first")
        if (self.q is None) != (self.v is None):
            raise InputError("Scores needs both q and v, or neither.")
        return [Kind()] * self.count

    def choose(self, situations: Situations, query: Query) -> Choices:
        real = situations.real
        return Choices(self.logp if real is None else namespace(self, real).where(real, self.logp, 0))

    def map_logged(
        self, per_step: Callable[[Array], Array], per_episode: Callable[[Array], Array] = lambda x: x
    ) -> Self:
        given = self.given.items()
        return type(self)(
            **{name: (per_step if name in SCORES_PER_STEP else per_episode)(x) for name, x in given}
        )

    def check(self, steps: Steps, place: Place, labels: Sequence[str], suspects: Sequence[int] = ()) -> None:
        discrete, suspects = is_discrete(steps.actions), list(suspects)
        if (
            discrete
        ):  # a positive log-probability leaves no trace in the results, so it is looked for up front
            suspects += [k for k, x in enumerate(self.logp) if _highest(self._used(x, steps)) > 0]
        for k in suspects:
            one = jax.tree.map(lambda x, k=k: x[k : k + 1], self).take(steps, np.arange(len(steps.lengths)))
            require_log_probabilities(one.logp[0], f"{labels[k]}'s logp", place, discrete)
            for name in sorted({"q", "v"} & one.given.keys()):
                values = one.given[name][0]
                require(np.isfinite(values), values, f"{labels[k]}'s {name}", place, "it must be finite")

    def _used(self, one: Array, steps: Steps) -> Array:
        return one

    @abstractmethod
    def copy_into(self, name: str, some: slice, padding: Padding, out: np.ndarray) -> None:
        """Fill `out` with some candidates' field, on the padding's episodes."""

    @abstractmethod
    def gather(self, name: str, chosen: np.ndarray, padding: Padding) -> jax.Array:
        """The same for the `chosen` candidates, of a field that is on a device and stays there."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scores(ScoreFields):
    """What K candidates make of each step of `Episodes`.

    Args:
        logp: [K, N, H] log pi(a_t | s_t).
        q: [K, N, H] Q(s_t, a_t), fitted on other episodes.
        v: [K, N, H] V(s_t), the mean of Q(s_t, .) under the candidate.
        v_end: [K, N] V after the last step, 0 where terminated. Given this, the value is the continuing one.
        log_marginal: [K, N, H] log of how much likelier (s_t, a_t) is at step t under the candidate.
        uncovered: [K, N] chance that the candidate, along this episode, takes an action never logged there.

    >>> ope.Scores(np.log(np.full((3, 100, 20), 0.5))).count
    3
    """

    def for_steps(self, steps: Steps) -> "Scores":
        """They stay padded: the kernel copies from either layout, and would gain nothing by a second copy."""
        return self.map_logged(budgets.at_hand, np.asarray)

    def take(self, steps: Steps, rows: np.ndarray) -> "StepScores":
        at = steps.where(rows)
        flat = self.map_logged(
            lambda x: np.asarray(x[:, steps.episode[at], steps.step[at]]), lambda x: x[:, rows]
        )
        return StepScores(**flat.given)

    def _used(self, one: Array, steps: Steps) -> Array:
        return one[:, : steps.lengths.max()]

    def copy_into(self, name: str, some: slice, padding: Padding, out: np.ndarray) -> None:
        padding.copy_padded(getattr(self, name)[some], out)

    def gather(self, name: str, chosen: np.ndarray, padding: Padding) -> jax.Array:
        rows, steps = np.resize(padding.episodes, padding.shape[0]), np.arange(padding.shape[1])
        return _gathered(getattr(self, name), chosen[:, None, None], rows[:, None], steps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StepScores(ScoreFields):
    """The fields of `Scores` for flat `Steps`: [K, T] in place of [K, N, H]."""

    def for_episodes(self, steps: Steps) -> Scores:
        return Scores(**self.map_logged(lambda x: np.stack([steps.pad(row) for row in x])).given)

    def copy_into(self, name: str, some: slice, padding: Padding, out: np.ndarray) -> None:
        padding.copy_flat(getattr(self, name)[some], out)

    def gather(self, name: str, chosen: np.ndarray, padding: Padding) -> jax.Array:
        return _gathered(getattr(self, name), chosen[:, None, None], np.resize(padding.index, padding.shape))


@Compiled
def _gathered(x: jax.Array, *index: Array) -> jax.Array:
    return x.at[index].get(mode="clip")


def _highest(x: Array) -> Array:
    return np.fmax.reduce(x, None) if namespace(x) is np else namespace(x).nanmax(x)


def is_broken(logp: Array) -> np.ndarray:
    """Where a log-probability is NaN or +inf."""
    return ~np.asarray(logp < np.inf)


def broken_finding(steps: Steps, candidate: int, broken: np.ndarray) -> Finding:
    reason = (
        f"Its output at {step_place(steps)(int(broken.argmax()))} is NaN or not a distribution over the available "
        "actions, so it has no estimates. Check its parameters."
    )
    return Finding(reason, Verdict.UNSUPPORTED, "all", candidate)
