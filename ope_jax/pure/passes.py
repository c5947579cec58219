"""The passes over one block for one candidate, and the loop over candidates.

Each function runs on JAX arrays or, with no compilation, on NumPy ones.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.scores import Scores
from ope_jax.core.arrays import Array, PyTree, constant, namespace, sum_by
from ope_jax.estimators.block import Block, View
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import LAST
from ope_jax.estimators.moments import Moments, moments
from ope_jax.estimators.plan import Plan, component_values
from ope_jax.estimators.reduction import Reducer, Totals

# Candidates go through the kernel in groups of about this many cells. A CPU is fastest with one candidate
# at a time, in cache, unless they are small; an accelerator wants few, large launches.
CPU_CELLS = 2**18
ACCELERATOR_CELLS = 2**26


class Spread(NamedTuple):
    """What the last pass yields."""

    moments: Moments  # [quantities]
    kept: dict[str, Array]  # [N] influence terms, by name
    log_weight: Array | None  # [N] the last weights


def first_pass(plan: Plan, columns: Reducer) -> Totals:
    return columns.totals(plan.parts, plan.squared)


def blend_pass(plan: Plan, columns: Reducer, totals: Totals) -> dict[str, Array]:
    """[R, N] the influence terms of each blend's components."""
    return {blend.name: _component_influence(blend, columns, totals) for blend in plan.blends}


def covariance_of(influence: Array) -> Array:
    return influence @ influence.mT


def choose_shares(
    plan: Plan, totals: Totals, covariances: dict[str, Array], gamma: Array
) -> dict[str, Array]:
    return {
        each.name: constant(
            each.blend.choose(
                constant(component_values(each, totals, gamma)), constant(covariances[each.name])
            )
        )
        for each in plan.blends
        if each.blend
    }


def last_pass(plan: Plan, columns: Reducer, totals: Totals, shares: dict[str, Array]) -> Spread:
    influence = {
        each.name: shares[each.name] @ _component_influence(each, columns, totals)
        if each.blend
        else columns.influence(each.parts, totals)
        for each in plan.quantities
    }
    by_unit = _by_unit(columns.xp.stack(list(influence.values())), columns.view.block)
    log_weight = LAST.log(columns.view) if plan.weighted and plan.kept else None
    return Spread(moments(by_unit), {name: influence[name] for name in plan.kept}, log_weight)


def reduce_candidate(plan: Plan, block: Block, scores: Scores) -> tuple[Totals, dict[str, Array], Spread]:
    """All passes at once, when the block is the whole log; they share the weights."""
    columns = Reducer(View(block, scores))
    totals = first_pass(plan, columns)
    covariances = {
        name: covariance_of(_by_unit(x, block)) for name, x in blend_pass(plan, columns, totals).items()
    }
    shares = choose_shares(plan, totals, covariances, block.rows.gamma)
    return totals, shares, last_pass(plan, columns, totals, shares)


def _by_unit(influence: Array, block: Block) -> Array:
    """[R, N], with each cluster's terms added up."""
    clusters = block.rows.clusters
    return influence if clusters is None else block.xp.stack([sum_by(clusters, x, len(x)) for x in influence])


def _component_influence(estimator: Estimator, columns: Reducer, totals: Totals) -> Array:
    return columns.xp.stack(
        [columns.influence(component.parts, totals) for component in estimator.components]
    )


def group_size(cells: int) -> int:
    """How many candidates of `cells` cells each to reduce at once on the default back end."""
    if jax.default_backend() != "cpu":
        return max(1, ACCELERATOR_CELLS // cells)
    # A power of two: XLA leaves narrow rows unvectorised when it cannot split them evenly between threads.
    return 1 << max(0, (CPU_CELLS // cells).bit_length() - 1)


def lanes_for(cells: int) -> int:
    """XLA spreads only large operations over a CPU's cores, so small candidates go two abreast."""
    return 2 if jax.default_backend() == "cpu" and cells <= CPU_CELLS else 1


def map_candidates(
    function: Callable[[PyTree], PyTree], stacked: PyTree, group: int, lanes: int = 1
) -> PyTree:
    """`function` over axis 0, `group` at a time: scratch memory follows `group`, not the number of candidates.

    With `lanes` above 1, that many groups are in flight at once.
    """
    count = len(jax.tree.leaves(stacked)[0])
    if namespace(stacked) is np:
        results = [function(jax.tree.map(lambda x, k=k: x[k], stacked)) for k in range(count)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
    if group >= count > 1:
        return jax.vmap(function)(stacked)
    function = jax.checkpoint(function, prevent_cse=False)  # else a gradient stores every candidate's scratch
    if group == 1 or count == 1:
        return _loop(function, stacked, lanes)
    # A round takes every `rounds`-th candidate, so that one sharded over `group` devices stays where it is.
    rounds = -(-count // group)
    if count % group:

        def pick(i: Array) -> PyTree:
            return jax.tree.map(lambda x: x[jnp.minimum(jnp.arange(group) * rounds + i, count - 1)], stacked)
    else:

        def pick(i: Array) -> PyTree:
            return jax.tree.map(lambda x: x.reshape(group, rounds, *x.shape[1:])[:, i], stacked)

    results = _loop(lambda i: jax.vmap(function)(pick(i)), jnp.arange(rounds), lanes)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:count], results)


def _loop(function: Callable[[PyTree], PyTree], stacked: PyTree, lanes: int) -> PyTree:
    return jax.lax.scan(lambda _, one: (None, function(one)), None, stacked, unroll=lanes)[1]
