"""The bootstrap's passes: the first pass again, with each episode counted a random number of times."""

from dataclasses import replace

import jax
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, device_float, hash_ids
from ope_jax.estimators.plan import Plan
from ope_jax.estimators.reduction import Reducer
from ope_jax.evaluation.dispatch import dispatch
from ope_jax.evaluation.reduction import merged_totals
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.evaluation.tiles import Tile, tiles_of
from ope_jax.inference.bootstrap import Bootstrap, bootstrap_intervals, poisson_counts, resampled_values
from ope_jax.inference.evidence import Evidence

LEAST_DRAWS = 16

_compiled_counts = jax.jit(poisson_counts, static_argnums=2)


def bootstrap_all(
    log: ScoredLog, plan: Plan, shares: dict[str, Array], evidence: Evidence
) -> dict[str, list[Bootstrap]]:
    """By estimator, then candidate."""
    values = resample(log, plan, shares, log.request.bootstrap)
    return {
        each.name: [
            bootstrap_intervals(
                values[k, :, i], value, float(evidence.measured[each.name].skew[k]), evidence.level
            )
            for k, value in enumerate(evidence.estimates.value[each.name])
        ]
        for i, each in enumerate(plan.estimators)
    }


def resample(log: ScoredLog, plan: Plan, shares: dict[str, Array], draws: int) -> np.ndarray:
    """[K, draws, estimators] values on resamples that all candidates share; NaN where one is 0 / 0."""
    plan = replace(plan, auxiliary=(), kept=())
    passes = -(-draws // max(LEAST_DRAWS, budgets.RESAMPLE_PASS_CELLS // (log.count * log.census.longest)))
    size = -(-draws // passes)
    seed, values = log.request.task.seed, []
    for first in range(0, draws, size):
        salts = hash_ids(np.arange(first, first + size), seed + 2)

        def counts(tile: Tile, salts: np.ndarray = salts) -> Array:
            units = hash_ids(tile.per_episode(tile.steps.units, np.int64), seed + 3)
            if not tile.compiled:
                return poisson_counts(salts, units, np.float64)
            return _compiled_counts(salts, units, device_float())

        tiles = tiles_of(log, plan, "bootstrap", max(1, budgets.RESAMPLE_TILE_CELLS // size))
        totals, _ = merged_totals(log, dispatch(_counted, plan, tiles, for_tile=counts))
        values.append(resampled_values(plan, totals, shares, log.gamma))
    return np.concatenate(values, 1)[:, :draws]


def _counted(plan: Plan, reducer: Reducer, _: None, counts: Array) -> PyTree:
    parts = (
        part
        for estimator in plan.estimators
        for component in estimator.components
        for part in component.parts
    )
    totals = reducer.totals(parts, counts=counts)
    return {name: sums._replace(shift=sums.shift[None]) for name, sums in totals.items()}
