"""Estimates from a log that arrives in batches, in a state of fixed size."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.score import require_scores
from ope_jax.candidates.scores import Scores
from ope_jax.core.arrays import Array, divide
from ope_jax.core.candidate_loop import group_size, map_candidates
from ope_jax.core.checks import check_confidence, check_count, check_gamma
from ope_jax.core.endings import Endings
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.resets import TracedEpisodes
from ope_jax.estimators.block import Block, View
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.log_weights import ZERO
from ope_jax.estimators.moments import Moments
from ope_jax.estimators.outcomes import Outcomes, merge_outcomes, outcomes_of
from ope_jax.estimators.plan import Plan, given_inputs
from ope_jax.estimators.reduction import ROWS, Reducer, Sums, Totals, episode_count
from ope_jax.estimators.registry import NEEDS, choose_estimators, require_inputs
from ope_jax.inference.estimates import Estimates, Reduced, conclude
from ope_jax.pure.estimate import essentials, padded_log
from ope_jax.pure.gram import TINY, Summary, add_batch, merge_summaries

MAX_CELLS = 2**29  # of the Gram matrices: 2 GB in float32
# A share s of episodes cut short costs about s standard deviations of the return, or s sqrt(episodes)
# standard errors. Half of one takes a 95% interval down to 92%.
STRANDED_ERRORS = 0.5


@jax.tree_util.register_dataclass
@dataclass(frozen=True, repr=False)
class Running:
    """What `estimate` needs to remember of the batches so far. A pytree, fit to be a `lax.scan` carry.

    Make one with `init`, which lists the arguments. `update` and `merge` return new states. All are pure, and
    check shapes only.

    >>> batch = ope.Episodes(np.ones((4, 2)), np.full(4, 2), np.zeros((4, 2))), ope.Scores(np.zeros((1, 4, 2)))
    >>> state = ope.Running.init(candidates=1, horizon=2, gamma=1).update(*batch)
    >>> int(state.episodes)
    4
    """

    summary: Summary  # stacked over candidates
    endings: Endings  # with each batch's censored episodes already made up for
    uncovered: Array  # [K] a sum over episodes
    outcomes: Outcomes
    plan: Plan = field(metadata={"static": True})
    gamma: float = field(metadata={"static": True})

    @classmethod
    def init(
        cls,
        *,
        candidates: int,
        horizon: int,
        gamma: float,
        estimators: Iterable[str | Estimator] | None = None,
    ) -> "Running":
        """The state before any batch. It holds about candidates x (2 horizon)^2 numbers; 3 with a model.

        Args:
            candidates: how many.
            horizon: the most steps to which any batch is padded.
            gamma: the discount, a plain number.
            estimators: by default "is", "wis", "pdis" and "wpdis". Blends and "psis" need the whole log.
        """
        check_count("candidates", candidates)
        check_count("horizon", horizon)
        if isinstance(gamma, jax.core.Tracer):
            raise InputError("gamma is traced: a running state keeps one discount, as a plain number.")
        check_gamma(gamma)
        plan = _plan(estimators)
        endings = Endings(jnp.zeros(horizon + 1, int), *jnp.zeros((3, horizon + 1)))
        outcomes = Outcomes(*jnp.zeros(2), *jnp.zeros((2, horizon + 1)), *jnp.array([np.inf, -np.inf]))
        return cls(
            _empty_summary(plan, candidates, horizon),
            endings,
            jnp.zeros(candidates),
            outcomes,
            plan,
            float(gamma),
        )

    @property
    def candidates(self) -> int:
        return self.uncovered.shape[-1]

    @property
    def horizon(self) -> int:
        return self.endings.episodes.shape[-1] - 1

    @property
    def episodes(self) -> Array:
        """How many have been added."""
        return self.endings.episodes.sum(-1)

    def update(self, episodes: Episodes, scores: Scores) -> "Running":
        """With one more batch. Its unfinished episodes are corrected for within the batch."""
        require_scores(episodes, scores)
        require_inputs(self.plan.estimators, given_inputs(episodes.behavior_logp, scores, False))
        if isinstance(episodes, TracedEpisodes):
            episodes = replace(episodes, clusters=None)
        if episodes.clusters is not None:
            raise InputError(
                "A running state cannot follow clusters from batch to batch: use ope.evaluate on the batches."
            )
        count, _, width = np.shape(scores.logp)
        if count != self.candidates or width > self.horizon:
            raise InputError(
                f"This batch has {count} candidates and {width} steps, but the state was made for "
                f"{self.candidates} candidates and at most {self.horizon} steps."
            )
        return _update(self, essentials(episodes), scores)

    def merge(self, other: "Running") -> "Running":
        """The state of both sets of batches, which must share no episode."""
        if not isinstance(other, Running):
            raise InputError(f"Expected another ope.Running, got {type(other).__name__}.")
        if self._settings() != other._settings():
            raise InputError(f"Cannot merge a state of {self._settings()} with one of {other._settings()}.")
        return _merge(self, other)

    def result(self, confidence: float = 0.95) -> Estimates:
        """What `estimate` gives for all the batches together; `df` is approximate, and errs low."""
        check_confidence(confidence)
        return _result(self, float(confidence))

    def __repr__(self) -> str:
        return f"Running({self._settings()})"

    def _settings(self) -> str:
        names = ", ".join(estimator.name for estimator in self.plan.estimators)
        return f"{self.candidates} candidates, horizon {self.horizon} and gamma {self.gamma} ({names})"


def _plan(names: Iterable[str | Estimator] | None) -> Plan:
    given = ("behavior_logp",) if names is None else NEEDS
    chosen = choose_estimators(names, given)
    for estimator in chosen:
        if estimator.blend or estimator.whole:
            raise InputError(
                f"The estimator {estimator.name!r} tunes itself on the whole log, so it has no running "
                "state: use ope.estimate, or ope.evaluate on the batches."
            )
    return Plan(chosen, frozenset(need for estimator in chosen for need in estimator.needs))


def _empty_summary(plan: Plan, candidates: int, horizon: int) -> Summary:
    totals: Totals = {}
    for weights in (ROWS, *(part.weights for part in plan.parts)):
        zeros = partial(jnp.zeros, (candidates, horizon if weights.per_step else 1))
        terms: dict[str, Array] = {
            part.term.name: zeros() for part in plan.parts if part.weights.name == weights.name
        }
        square = zeros() if weights.name in plan.squared else None
        totals[weights.name] = Sums(zeros() + ZERO / 10, zeros(), terms, square)
    size = 1 + sum(sums.shift.shape[-1] * (1 + len(sums.terms)) for sums in totals.values())
    if candidates * size**2 > MAX_CELLS:
        raise InputError(
            f"A running state for {candidates:,} candidates and {horizon:,} steps would hold "
            f"{candidates * size**2:,} numbers; the limit is {MAX_CELLS:,}. Use ope.evaluate on the batches."
        )
    shape = candidates, len(plan.quantities)
    moments = Moments(jnp.zeros(shape) + TINY, *jnp.zeros((3, *shape)))
    return Summary(totals, jnp.zeros((candidates, size, size)), jnp.zeros((*shape, size)), moments)


@jax.jit
@jax.default_matmul_precision("highest")  # a GPU would round these sums to TF32
def _update(state: Running, episodes: Episodes, scores: Scores) -> Running:
    gram = state.summary.gram

    def widen(x: Array) -> Array:
        return jnp.pad(x.astype(gram.dtype), [(0, 0)] * (x.ndim - 1) + [(0, state.horizon - x.shape[-1])])

    scores = scores.map_logged(widen, lambda x: x.astype(gram.dtype))
    logged = jax.tree.map(widen, {"rewards": episodes.rewards, "behavior_logp": episodes.behavior_logp})
    episodes = replace(episodes, **logged)
    block = Block(padded_log(episodes, scores, state.gamma))

    def add(pair: tuple[Summary, Scores]) -> Summary:
        return add_batch(state.plan, block.rows.gamma, pair[0], Reducer(View(block, pair[1])))

    summary = map_candidates(add, (state.summary, scores), group_size(episodes.rewards.size + gram[0].size))
    ended = replace(episodes, lengths=block.rows.lengths, weights=block.rows.weights)
    if block.rows.censored is None:  # no flags, or the continuing value makes up for them
        ended = replace(ended, terminated=None, truncated=None)
    endings = state.endings.merge(Endings.of(ended, block.width).uncensored())
    uncovered = state.uncovered + (0 if scores.uncovered is None else block.total(scores.uncovered))
    outcomes = merge_outcomes(state.outcomes, outcomes_of(block))
    return replace(state, summary=summary, endings=endings, uncovered=uncovered, outcomes=outcomes)


@jax.jit
@jax.default_matmul_precision("highest")
def _merge(left: Running, right: Running) -> Running:
    gram = left.summary.gram
    merge = partial(merge_summaries, left.plan, jnp.asarray(left.gamma, gram.dtype))
    summary = map_candidates(
        lambda pair: merge(*pair), (left.summary, right.summary), group_size(gram[0].size)
    )
    endings, outcomes = left.endings.merge(right.endings), merge_outcomes(left.outcomes, right.outcomes)
    uncovered = left.uncovered + right.uncovered
    return replace(left, summary=summary, endings=endings, uncovered=uncovered, outcomes=outcomes)


@partial(jax.jit, static_argnums=1)
@jax.default_matmul_precision("highest")
def _result(state: Running, confidence: float) -> Estimates:
    summary, endings, dtype = state.summary, state.endings, state.summary.gram.dtype
    units, uncovered = state.episodes.astype(dtype), divide(state.uncovered, episode_count(summary.totals))
    reduced = Reduced(summary.totals, {}, summary.moments, state.outcomes, units, uncovered)
    # Each batch took its longest episode for the time limit. Longer ones in other batches show that it was not.
    stranded = endings.censored_share * jnp.sqrt(units) > STRANDED_ERRORS
    reduced = reduced._replace(cut_short=endings.outrunning(state.gamma), stranded=stranded)
    return conclude(state.plan, reduced, jnp.asarray(state.gamma, dtype), confidence).estimates
