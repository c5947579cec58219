"""The passes over a log so long that one candidate's scratch would outgrow a CPU's cache: a block at a time."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from ope_jax.candidates.scores import Scores
from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.estimators.block import Block, PaddedLog, View
from ope_jax.estimators.moments import merge_moments
from ope_jax.estimators.outcomes import merge_outcomes, outcomes_of
from ope_jax.estimators.plan import Plan
from ope_jax.estimators.reduction import Reducer, merge_totals
from ope_jax.pure.passes import blend_pass, choose_shares, covariance_of, first_pass, last_pass

LEAST_ROWS = 256  # in a block, or its column sums would cost as much as its steps


def is_long(rows: PaddedLog, plan: Plan) -> bool:
    count, width = rows.rewards.shape
    alone = namespace(rows) is jnp and jax.default_backend() == "cpu" and jax.device_count() == 1
    divisible = rows.clusters is None and not any(each.whole for each in plan.estimators)
    large = count > budgets.LONG_LOG_EPISODES or count * width > budgets.LONG_LOG_CELLS
    return alone and divisible and large and count >= 4 * LEAST_ROWS


def reduce_long(plan: Plan, rows: PaddedLog, scores: Scores) -> tuple:
    """The totals, the blends' shares and the moments, [K, ...] each, and the outcomes."""

    def each(kernel: Callable[..., PyTree], *given: PyTree) -> PyTree:
        return _by_block(rows, partial(_by_candidate, kernel, scores, given))

    totals = _merged(merge_totals, each(partial(first_pass, plan)))
    products = each(lambda *given: jax.tree.map(covariance_of, blend_pass(plan, *given)), totals)
    covariances = jax.tree.map(lambda x: x.sum(0), products)
    shares = jax.vmap(partial(choose_shares, plan, gamma=rows.gamma))(totals, covariances)
    moments = each(lambda *given: last_pass(plan, *given).moments, totals, shares)
    outcomes = _by_block(rows, lambda block, _: outcomes_of(block))
    return totals, shares, _merged(merge_moments, moments), _merged(merge_outcomes, outcomes)


def _by_block(rows: PaddedLog, job: Callable[[Block, Array], PyTree]) -> PyTree:
    """[blocks, ...] `job(block, its first row)`, two abreast."""
    count, width = rows.rewards.shape
    blocks = 2 * -(-count // (2 * max(budgets.CPU.group_cells // width, LEAST_ROWS)))
    size = min(16 * -(-count // (16 * blocks)), count)  # whole vectors

    def one(_: None, first: Array) -> tuple[None, PyTree]:
        start = jnp.minimum(first, count - size)  # the last overlaps the one before, and skips those rows
        own = rows._replace(gamma=None, logging_rate=None)  # type: ignore[arg-type]
        part = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), own)
        lengths = jnp.where(start + jnp.arange(size) >= first, part.lengths, 0)
        part = part._replace(lengths=lengths, gamma=rows.gamma, logging_rate=rows.logging_rate)
        return None, job(Block(part), start)

    return jax.lax.scan(one, None, jnp.arange(0, count, size), unroll=2)[1]


def _by_candidate(
    kernel: Callable[..., PyTree], scores: Scores, given: tuple, block: Block, start: Array
) -> PyTree:
    def one(indexed: tuple[Array, tuple]) -> PyTree:
        def cut(x: Array) -> Array:
            part = jax.lax.dynamic_slice(
                x, (indexed[0], start, 0)[: x.ndim], (1, *block.rows.rewards.shape)[: x.ndim]
            )
            return part[0].astype(block.rows.gamma.dtype)

        return kernel(Reducer(View(block, jax.tree.map(cut, scores))), *indexed[1])

    return jax.lax.map(one, (jnp.arange(scores.count), given))


def _merged(merge: Callable[[PyTree, PyTree], PyTree], stacked: PyTree) -> PyTree:
    first, rest = jax.tree.map(lambda x: x[0], stacked), jax.tree.map(lambda x: x[1:], stacked)
    return jax.lax.scan(lambda so_far, more: (merge(so_far, more), None), first, rest)[0]
