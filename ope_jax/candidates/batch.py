"""Whole episodes with their candidates, in host memory: what the checked layer scores and models annotate."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.interface import Candidates, Choices, Kind, Query, Reach, Situations
from ope_jax.candidates.scores import ScoreFields, StepScores
from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, device_float, hash_ids
from ope_jax.core.blockwise import block_size, blockwise, take_rows
from ope_jax.core.checks import (
    Place,
    is_discrete,
    require,
    require_indices,
    require_log_probabilities,
    step_place,
)
from ope_jax.core.episodes import PER_STEP, require_shape
from ope_jax.core.errors import InputError
from ope_jax.core.origin import Origin
from ope_jax.core.steps import Steps, join, take_actions


class Header(NamedTuple):
    """What the source says of a batch."""

    names: tuple[str, ...] = ()  # of the candidates
    notes: tuple[str, ...] = ()
    origin: Origin = Origin()
    width: int | None = None  # the horizon to which it came padded
    staying: tuple[str, ...] = ()  # the names of the log's own candidates, if they follow others


@dataclass(frozen=True)
class Scoring:
    """What is settled once about the candidates, so that every batch is scored alike."""

    kinds: list[Kind]
    logged_choices: int | None = None  # how many discrete actions the log shows, if no candidate tells
    bandwidth: Array | None = None
    seed: int = 0
    typical: PyTree = None  # see `Query`
    first: int = 0  # the number of the first candidate, if they are a group of those that the models know

    @property
    def told_choices(self) -> int | None:
        return max(kind.choices or 0 for kind in self.kinds) or None

    @property
    def choices(self) -> int | None:
        """None: continuous actions."""
        return self.told_choices or self.logged_choices

    @property
    def smoothed(self) -> list[int]:
        return [index for index, kind in enumerate(self.kinds) if kind.smoothed]


@dataclass(frozen=True)
class Batch:
    """Whole episodes and K candidates, as a `Learner` gets them. It never changes: methods return new batches.

    Args:
        steps: the fields of `Episodes` as NumPy arrays, with the T real steps end to end: `rewards`, `actions`
            and `observations` are [T, ...]. `steps.episode` and `steps.step` place each step; `steps.starts`
            and `steps.lengths` are [N].
        candidates: in any form; ask `action_probs` or `scores` what they do.
        scoring: how they are scored; `scoring.choices` is the number of discrete actions.
        annotated: the scores, once a model has added to them.
        ids: [N] what the source calls the episodes.
        header: what else the source says.

    >>> def annotate(batch):  # as a `Fitted` model whose Q is the action's number
    ...     q = np.arange(batch.scoring.choices)
    ...     return batch.with_values(q=q[batch.steps.actions], v=batch.action_probs() @ q)
    """

    steps: Steps
    candidates: Candidates
    scoring: Scoring
    annotated: StepScores | None = None
    ids: np.ndarray | None = None
    header: Header = Header()

    @property
    def count(self) -> int:
        """K."""
        return len(self.scoring.kinds)

    @property
    def reach(self) -> Reach:
        return self.candidates.reach

    @property
    def names(self) -> list[str]:
        numbered = (f"candidate {k}" for k in range(self.count - len(self.header.staying)))
        return list(self.header.names) or [*numbered, *self.header.staying]

    @property
    def given(self) -> Collection[str]:
        """The scores that the candidates came as. Empty if they tell whole distributions, and have to be scored."""
        if isinstance(self.candidates, ScoreFields):
            return self.candidates.given.keys()
        return ("logp",) * (self.reach == Reach.LOGGED_ACTIONS)

    @cached_property
    def scores(self) -> ScoreFields:
        """`logp` [K, T] of the logged actions, and whatever models have added."""
        if self.annotated or isinstance(self.candidates, ScoreFields):
            return cast(ScoreFields, self.annotated or self.candidates)
        return self.scores_of(self.choices())

    def action_probs(self) -> np.ndarray:
        """[K, T, A] each candidate's probability of every discrete action."""
        if self.scoring.choices is None or np.asarray(self.steps.actions).ndim != 1 or self.given:
            raise InputError(
                "action_probs needs one discrete action a step, and candidates' whole distributions."
            )
        basis = ActionBasis(self.scoring.choices, np.zeros((4, 1)))
        return np.asarray(self.choices(basis).expected)[..., 1:]

    def with_values(self, q: Array, v: Array, v_end: Array | None = None) -> "Batch":
        """With Q of each logged action and V of its state, [K, T]; for the continuing value, V after the end [K, N].

        An array without the first axis serves all candidates.
        """
        fields = {}
        for name, values in {"q": q, "v": v, "v_end": v_end}.items():
            shape = self.count, len(self.steps.lengths if name == "v_end" else self.steps.rewards)
            if values is not None:
                require_shape(name, values, shape[1:] if np.ndim(values) == 1 else shape, str(shape))
                fields[name] = np.broadcast_to(values, shape)
        return self.with_scores(**fields)

    def with_propensities(self, logp: Array) -> "Batch":
        """With [T] the logging policy's log-probability, or log-density, of each logged action."""
        require_shape("behavior_logp", logp, self.steps.rewards.shape, str(self.steps.rewards.shape))
        discrete, name = is_discrete(self.steps.actions), "the estimated behavior_logp"
        require_log_probabilities(np.asarray(logp), name, self.place, discrete)
        return replace(self, steps=replace(self.steps, behavior_logp=np.asarray(logp)))

    def with_scores(self, **fields: Array) -> "Batch":
        return replace(self, annotated=StepScores(**(self.scores.given | fields)))

    def choose(self, at: np.ndarray, basis: ActionBasis | None) -> Choices:
        """At the positions `at`, all at once."""
        key = np.array([self.scoring.seed % 2**32, at[0]], np.uint32)
        query = Query(self.scoring.bandwidth, basis, key, True, self.scoring.typical)
        candidates = self.candidates.map_logged(lambda x: x[:, at])
        return candidates.choose(take_rows(Situations.of(self.steps), at), query)

    def block_size(self, basis: ActionBasis | None) -> int:
        return block_size(
            Situations.of(self.steps), self.count * (basis.cells if basis else self.scoring.choices or 1)
        )

    def choices(self, basis: ActionBasis | None = None) -> Choices:
        """At every step."""
        if basis is None and not self.candidates.compiled:
            return self.candidates.choose(Situations.of(self.steps), Query(checked=True))
        length, dtype = len(self.steps.rewards), np.float32 if basis else self.score_type
        size = self.block_size(basis)
        return blockwise(lambda _, at: self.choose(at, basis), [np.arange(length)], size, length, dtype)

    def scored_in_place(self) -> "Batch":
        """With the scores of networks left on the accelerator that ran them, where no model will read them."""
        if self.annotated or not (self.candidates.compiled and budgets.device().resident):
            return self
        length, size = len(self.steps.rewards), self.block_size(None)
        blocks = [self.choose((start + np.arange(size)) % length, None) for start in range(0, length, size)]
        found = jax.tree.map(lambda *x: jnp.concatenate(x, 1)[:, :length], *blocks)
        return replace(self, annotated=self.scores_of(found))

    @property
    def score_type(self) -> np.dtype:
        return (
            np.dtype(float)
            if self.count * len(self.steps.rewards) <= budgets.DOUBLE_CELLS
            else device_float()
        )

    def scores_of(self, choices: Choices) -> StepScores:
        # Gathering from a strided array would copy all of it for every tile.
        logp, missed = budgets.at_hand(choices.logp), jax.device_get(choices.uncovered)
        uncovered = None if missed is None else 1 - np.multiply.reduceat(1 - missed, self.steps.starts, 1)
        if isinstance(logp, np.ndarray):
            logp = np.ascontiguousarray(logp, min(logp.dtype, self.score_type))
        return StepScores(logp, uncovered=uncovered)

    @property
    def place(self) -> Place:
        return step_place(self.steps, self.ids)

    def check(self, names: Sequence[str] = (), suspects: Sequence[int] = ()) -> None:
        """Refuse actions and candidates whose values cannot be right; see `Candidates.check`."""
        steps, actions = self.steps, np.asarray(self.steps.actions)
        tables = [x for x in (steps.action_mask, steps.behavior_probs) if x is not None]
        if not self.given and self.scoring.kinds[0].discrete:
            require_indices(
                actions,
                min([self.scoring.told_choices or 2**31, *(x.shape[-1] for x in tables)]),
                "actions",
                self.place,
            )
        if not self.given and steps.action_mask is not None:
            allowed = take_actions(steps.action_mask, actions) != 0
            require(
                allowed, actions.reshape(allowed.shape), "actions", self.place, "action_mask rules it out"
            )
        self.candidates.check(steps, self.place, names or self.names, suspects)

    def take(self, rows: np.ndarray) -> "Batch":
        """The episodes `rows`, in that order."""
        steps, ids = self.steps, None if self.ids is None else self.ids[rows]
        annotated = cast(StepScores | None, self.annotated and self.annotated.take(steps, rows))
        return Batch(
            steps.take(rows), self.candidates.take(steps, rows), self.scoring, annotated, ids, self.header
        )

    def openings(self) -> "Batch":
        """Each episode's first step."""
        starts = self.steps.starts
        steps = self.steps.at(starts, np.ones_like(starts))
        return Batch(steps, self.candidates.map_logged(lambda x: x[:, starts]), self.scoring)

    def apart(self, at: np.ndarray, **fields: Any) -> "Batch":
        """The steps at `at`, each as an episode by itself, and with any other `fields`."""
        situations = take_rows(Situations.of(self.steps), at)._asdict()
        steps = Steps(
            at, np.ones_like(at), **({name: situations.get(name) for name in PER_STEP[2:]} | fields)
        )
        return Batch(steps, self.candidates.map_logged(lambda x: x[:, at]), self.scoring)

    def random_part(self, most_steps: int) -> "Batch":
        """Whole episodes, of about `most_steps` steps in all."""
        ranks, share = hash_ids(self.steps.ids, 0), 2 * most_steps / len(self.steps.rewards)
        rows = np.flatnonzero(ranks <= max(min(share, 1) * 2**32, ranks.min()))
        rows = rows[np.argsort(ranks[rows])]
        return self.take(rows[: np.searchsorted(np.cumsum(self.steps.lengths[rows]), most_steps) + 1])

    @property
    def nbytes(self) -> int:
        """Of the observations, and of whatever the candidates hold for each step."""
        held = self.steps.observations, self.candidates.logged_arrays()
        return sum(leaf.nbytes for leaf in jax.tree.leaves(held))


def join_batches(parts: Sequence[Batch]) -> Batch:
    """For parts made by `Batch.take`."""
    if len(parts) == 1:
        return parts[0]
    first = parts[0]

    def joined(trees: list[PyTree]) -> PyTree:
        return jax.tree.map(lambda *x: np.concatenate(x, 1), *trees)

    arrays = iter(joined([part.candidates.logged_arrays() for part in parts]))
    candidates = first.candidates.map_logged(lambda _: next(arrays), lambda _: next(arrays))
    steps, annotated = join([part.steps for part in parts]), joined([part.annotated for part in parts])
    return Batch(steps, candidates, first.scoring, annotated, None, first.header)
