"""What every form of candidates can do. Nothing outside this folder knows which form it holds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import ClassVar, NamedTuple, Self, cast

import jax
import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.checks import Place
from ope_jax.core.episodes import Fields
from ope_jax.core.steps import Steps


class Reach(IntEnum):
    """How much a form tells of its policies."""

    LOGGED_ACTIONS = 0  # the probability of what was done
    LOGGED_STATES = 1  # and of all that could have been done there
    ANY_STATE = 2


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kind:
    """What a candidate's output says of its actions."""

    choices: int | None = None  # how many discrete actions it spreads over, if it tells
    discrete: bool = True
    smoothed: bool = False  # deterministic and continuous
    sampled: bool = False  # expectations over its actions need draws


class Situations(NamedTuple):
    """Where candidates are asked to choose: B steps or, given `real`, [N, H] padded ones."""

    observations: PyTree
    actions: Array
    action_mask: Array | None
    behavior_probs: Array | None
    real: Array | None = None

    @classmethod
    def of(cls, log: Fields, real: Array | None = None) -> "Situations":
        return cls(log.observations, cast(Array, log.actions), log.action_mask, log.behavior_probs, real)


class Query(NamedTuple):
    """What is asked, and how."""

    bandwidth: Array | None = None  # of the kernel around a deterministic continuous action
    basis: ActionBasis | None = None  # asks for `Choices.expected`
    key: Array | None = None  # for the draws that those may need
    checked: bool = False  # the checked layer asks: values may be looked at, mended and refused
    typical: PyTree = None  # observations from all over the log, by which to judge a policy's outputs


class Choices(NamedTuple):
    """What K candidates do in some situations. Padding gets 0."""

    logp: Array  # [K, ...] of the logged action
    uncovered: Array | None = None  # [K, ...] the probability of actions that the logger never takes there
    expected: Array | None = None  # [K, B, ...] the candidate's own action, by `ActionBasis.of_distribution`


class Candidates(ABC):
    """K policies, as a pytree. A new form subclasses this, and joins the suite in tests/candidates."""

    reach: ClassVar[Reach]
    compiled: ClassVar[bool] = False  # `choose` is compiled for each shape, so is asked in blocks of one size

    @property
    @abstractmethod
    def count(self) -> int:
        """K."""

    @abstractmethod
    def describe(self, log: Fields) -> list[Kind]:
        """Each candidate's kind, from shapes alone. Refuses candidates that do not fit the log."""

    @abstractmethod
    def choose(self, situations: Situations, query: Query) -> Choices:
        """With less than `Reach.ANY_STATE`, `map_logged` must first have lined them up with the situations."""

    def map_logged(
        self, per_step: Callable[[Array], Array], per_episode: Callable[[Array], Array] = lambda x: x
    ) -> Self:
        """Transform the arrays whose axis 1 follows the log's steps, or its episodes."""
        return self

    def for_steps(self, steps: Steps) -> "Candidates":
        """As the checked layer holds them beside `steps`, from the form that goes with `Episodes`."""
        return self

    def for_episodes(self, steps: Steps) -> "Candidates":
        """The other way."""
        return self

    def logged_arrays(self) -> list[Array]:
        """Those that `map_logged` transforms, in its order."""
        found: list[Array] = []

        def note(x: Array) -> Array:
            found.append(x)
            return x

        self.map_logged(note, note)
        return found

    def take(self, steps: Steps, rows: np.ndarray) -> "Candidates":
        """For `steps.take(rows)`."""
        at = steps.where(rows)
        return self.map_logged(lambda x: x[:, at], lambda x: x[:, rows])

    def check(self, steps: Steps, place: Place, labels: Sequence[str], suspects: Sequence[int] = ()) -> None:
        """Refuse values that cannot be right. Checks that cost as much as the kernel wait for `suspects`."""
        return

    def act(self, situations: Situations, key: Array) -> Array:
        """[K, B, ...] actions, each candidate's on its own observations [K, B, ...]. Only functions can.

        All draw the same random numbers. The situations' actions give only a shape and type.
        """
        raise NotImplementedError

    def raise_failures(self, results: PyTree) -> None:
        """What went wrong in the compiled code that gave `results`, which could not raise it."""
        return

    def table(self) -> np.ndarray | None:
        """[K, S, A], if they are given by integer state."""
        return None
