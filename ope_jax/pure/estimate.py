"""The pure layer's estimate: one jitted call for all candidates and estimators."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.score import require_scores
from ope_jax.candidates.scores import Scores
from ope_jax.core.arrays import Array, divide, namespace, sum_by
from ope_jax.core.candidate_loop import across_devices, group_size, lanes_for, map_candidates
from ope_jax.core.checks import check_confidence, check_count, check_gamma
from ope_jax.core.endings import Endings, is_censored
from ope_jax.core.episodes import Episodes
from ope_jax.core.sharding import left_to_compiler, shards_of
from ope_jax.estimators.block import Block, PaddedLog, View
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.outcomes import outcomes_of
from ope_jax.estimators.plan import Plan, given_inputs
from ope_jax.estimators.reduction import Reducer
from ope_jax.estimators.registry import choose_estimators
from ope_jax.inference.estimates import Estimates, Reduced, conclude
from ope_jax.pure.long_logs import is_long, reduce_long
from ope_jax.pure.passes import reduce_candidate


def estimate(
    episodes: Episodes,
    scores: Scores,
    *,
    gamma: chex.Numeric,
    estimators: Iterable[str | Estimator] | None = None,
    confidence: float = 0.95,
    block: int | None = None,
) -> Estimates:
    """Each candidate's value by each estimator, with standard errors, intervals and verdicts.

    Works under jit, vmap, grad, scan and sharding, and checks shapes only; `evaluate` checks values too.

    Args:
        episodes: the log.
        scores: from `score`.
        gamma: the discount, in [0, 1].
        estimators: names, or your own `Estimator`s; by default every standard one that the inputs allow.
        confidence: of `lower` and `upper`.
        block: candidates reduced at once; by default it follows the shape, the back end and the sharding.

    >>> episodes = ope.Episodes(np.array([[1.0], [3.0]]), np.array([1, 1]), np.log([[0.5], [0.5]]))
    >>> result = ope.estimate(episodes, ope.Scores(np.log([[[0.25], [0.75]]])), gamma=1, estimators=["is"])
    >>> print(result.value["is"].round(3))
    [2.5]
    """
    plan = plan_for(episodes, scores, gamma, estimators)
    check_confidence(confidence)
    if block is not None:
        check_count("block", block)
    block = block or across_devices(
        group_size(int(np.size(episodes.rewards))), scores.count, shards_of(scores)
    )
    return _estimate(essentials(episodes), scores, gamma, plan, float(confidence), block)


def plan_for(
    episodes: Episodes, scores: Scores, gamma: chex.Numeric, estimators: Iterable[str | Estimator] | None
) -> Plan:
    """Check what can be checked under `jit`, and settle what to compute."""
    require_scores(episodes, scores)
    if not isinstance(gamma, jax.Array):
        check_gamma(gamma)
    inputs = given_inputs(episodes.behavior_logp, scores, episodes.clusters is not None)
    return Plan(choose_estimators(estimators, inputs), inputs)


def essentials(episodes: Episodes) -> Episodes:
    """Without the fields that no estimator reads, so that they are not copied to the device."""
    clusters = episodes.clusters
    if isinstance(clusters, np.ndarray):  # JAX takes no strings, and would cut 64-bit ids short
        clusters = np.unique(clusters, return_inverse=True)[1]
    unread = dict.fromkeys(["actions", "observations", "behavior_probs", "action_mask", "final_observations"])
    return replace(episodes, clusters=clusters, **unread)  # type: ignore[arg-type]


@partial(jax.jit, static_argnums=(3, 4, 5))
def _estimate(
    episodes: Episodes, scores: Scores, gamma: chex.Numeric, plan: Plan, confidence: float, block: int
) -> Estimates:
    with jax.default_matmul_precision("highest"):  # a GPU would round these sums to TF32
        run = partial(estimate_plan, plan=plan, confidence=confidence, group=block)
        return left_to_compiler(run, (episodes, scores, gamma))


def estimate_plan(
    episodes: Episodes, scores: Scores, gamma: chex.Numeric, plan: Plan, confidence: float, group: int
) -> Estimates:
    """`estimate` after its checks, on JAX or NumPy arrays."""
    reduced = reduce_plan(episodes, scores, gamma, plan, group)
    gamma = namespace(reduced).asarray(gamma, reduced.units.dtype)
    return conclude(plan, reduced, gamma, confidence).estimates


def reduce_plan(episodes: Episodes, scores: Scores, gamma: chex.Numeric, plan: Plan, group: int) -> Reduced:
    rows = padded_log(episodes, scores, gamma)
    reduce = _reduce_long if is_long(rows, plan) else _reduce_whole
    totals, shares, moments, outcomes = reduce(plan, group, rows, scores)
    uncovered = None
    if scores.uncovered is not None:
        block = Block(rows)
        uncovered = divide(block.total(scores.uncovered), block.row_weights.sum())
    reduced = Reduced(totals, shares, moments, outcomes, _units(rows), uncovered)
    if rows.censored is None:
        return reduced
    endings = _endings(rows, episodes)
    return reduced._replace(cut_short=endings.outrunning(rows.gamma), longest=endings.longest)


def _reduce_whole(plan: Plan, group: int, rows: PaddedLog, scores: Scores) -> tuple:
    block = Block(rows)

    def reduce(one: Scores) -> tuple:
        view = View(block, jax.tree.map(lambda x: x.astype(rows.gamma.dtype), one))
        totals, shares, spread = reduce_candidate(plan, Reducer(view))
        return totals, shares, spread.moments

    return *map_candidates(reduce, scores, group, lanes_for(rows.rewards.size)), outcomes_of(block)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _reduce_long(plan: Plan, group: int, rows: PaddedLog, scores: Scores) -> tuple:
    return reduce_long(plan, rows, scores)


# The gradient of a block would be an array of all the scores, once for every block.
_reduce_long.defjvp(lambda plan, group, *given: jax.jvp(partial(_reduce_whole, plan, group), *given))


def _endings(rows: PaddedLog, episodes: Episodes) -> Endings:
    return Endings.of(replace(episodes, lengths=rows.lengths, weights=rows.weights), rows.rewards.shape[1])


def padded_log(episodes: Episodes, scores: Scores, gamma: chex.Numeric) -> PaddedLog:
    """The log as the kernel takes it, in the widest float type among the inputs and at least float32."""
    xp = namespace(episodes, scores, gamma)
    floats = jax.tree.leaves((episodes.rewards, episodes.behavior_logp, scores))
    dtype = xp.result_type(*(x.dtype for x in floats), np.float32)
    count, width = episodes.rewards.shape
    weights = xp.ones(count, dtype) if episodes.weights is None else episodes.weights.astype(dtype)
    lengths = xp.where(weights == 0, 0, xp.clip(episodes.lengths.astype("int32"), 0, width))
    logp = None if episodes.behavior_logp is None else episodes.behavior_logp.astype(dtype)
    rows = PaddedLog(episodes.rewards.astype(dtype), logp, lengths, weights, xp.asarray(gamma, dtype))
    if episodes.clusters is not None:
        size = {"size": count} if xp is jnp else {}
        rows = rows._replace(clusters=xp.unique(episodes.clusters, return_inverse=True, **size)[1])
    if episodes.stopped is None or scores.v_end is not None:  # the continuing value bootstraps them instead
        return rows
    rate = _endings(rows, episodes).logging_rate.astype(dtype)
    return rows._replace(censored=is_censored(lengths, episodes.stopped, lengths.max()), logging_rate=rate)


def _units(rows: PaddedLog) -> Array:
    present = rows.lengths > 0
    if rows.clusters is not None:
        present = sum_by(rows.clusters, present.astype("int32"), len(present)) > 0
    return present.sum().astype(rows.gamma.dtype)
