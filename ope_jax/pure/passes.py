"""The passes over one block for one candidate.

Each function runs on JAX arrays or, with no compilation, on NumPy ones.
"""

from typing import NamedTuple

import chex

from ope_jax.core.arrays import Array, constant, sum_by
from ope_jax.estimators.block import Block
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import LAST
from ope_jax.estimators.memory_layout import UNROLLED, is_narrow
from ope_jax.estimators.moments import Moments, moments
from ope_jax.estimators.plan import Plan, component_values
from ope_jax.estimators.reduction import Reducer, Totals


class Spread(NamedTuple):
    """What the last pass yields."""

    moments: Moments  # [quantities]
    kept: dict[str, Array]  # [N] influence terms, by name
    log_weight: Array | None  # [N] the last weights


def first_pass(plan: Plan, reducer: Reducer) -> Totals:
    return reducer.totals(plan.parts, plan.squared)


def blend_pass(plan: Plan, reducer: Reducer, totals: Totals) -> dict[str, Array]:
    """[R, N] the influence terms of each blend's components."""
    return {blend.name: _component_influence(blend, reducer, totals) for blend in plan.blends}


def covariance_of(influence: Array) -> Array:
    return influence @ influence.mT


def choose_shares(
    plan: Plan, totals: Totals, covariances: dict[str, Array], gamma: chex.Numeric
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


def last_pass(plan: Plan, reducer: Reducer, totals: Totals, shares: dict[str, Array]) -> Spread:
    influence = {
        each.name: shares[each.name] @ _component_influence(each, reducer, totals)
        if each.blend
        else reducer.influence(each.parts, totals)
        for each in plan.quantities
    }
    block, terms = reducer.view.block, list(influence.values())
    if is_narrow(block.rewards) and block.width <= UNROLLED and block.rows.clusters is None:
        # A stack of them all would be larger than the scores.
        spread = Moments(*map(reducer.xp.stack, zip(*map(moments, terms), strict=True)))
    else:
        spread = moments(_by_unit(reducer.xp.stack(terms), block))
    log_weight = LAST.log(reducer.view) if plan.weighted and plan.kept else None
    return Spread(spread, {name: influence[name] for name in plan.kept}, log_weight)


def reduce_candidate(plan: Plan, reducer: Reducer) -> tuple[Totals, dict[str, Array], Spread]:
    """All passes at once, when the block is the whole log; they share the weights."""
    totals, block = first_pass(plan, reducer), reducer.view.block
    reducer = reducer.for_next_pass()
    covariances = {
        name: covariance_of(_by_unit(x, block)) for name, x in blend_pass(plan, reducer, totals).items()
    }
    shares = choose_shares(plan, totals, covariances, block.rows.gamma)
    return totals, shares, last_pass(plan, reducer, totals, shares)


def _by_unit(influence: Array, block: Block) -> Array:
    """[R, N], with each cluster's terms added up."""
    clusters = block.rows.clusters
    return influence if clusters is None else block.xp.stack([sum_by(clusters, x, len(x)) for x in influence])


def _component_influence(estimator: Estimator, reducer: Reducer, totals: Totals) -> Array:
    return reducer.xp.stack(
        [reducer.influence(component.parts, totals) for component in estimator.components]
    )
