"""What comparisons need of the influence terms: their sums by cluster, and their products between candidates."""

from dataclasses import dataclass, field
from functools import reduce
from operator import iadd
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ope_jax.core.arrays import hash_ids
from ope_jax.core.blockwise import in_cache
from ope_jax.estimators.auxiliary import LOGGED
from ope_jax.estimators.moments import Moments, merge_moments, moments
from ope_jax.evaluation.tiles import Tile

SKETCH = 2048  # columns that stand in for the episodes, where there are over half as many candidates
COLUMNS = 4096  # multiplied at once, in cache

Influence: TypeAlias = dict[str, Any]  # by quantity, [K, episodes or clusters]


class Pairing(NamedTuple):
    gains: dict[str, Moments]  # [K] of an estimator less the logging policy's value
    products: np.ndarray  # for the headlines; see `products`

    def merge(self, other: "Pairing") -> "Pairing":
        """It uses this one up."""
        gains = {name: merge_moments(x, other.gains[name]) for name, x in self.gains.items()}
        return Pairing(gains, np.add(self.products, other.products, out=self.products))


def pair(
    influence: Influence, scales: dict[str, np.ndarray], headlines: list[str], places: np.ndarray
) -> Pairing:
    """`scales` holds the unit [K] of the influence terms, for each estimator that could be a headline."""
    logged = influence[LOGGED.name][0]

    def gains(terms: np.ndarray, scale: np.ndarray) -> Moments:
        return Moments(*in_cache(lambda k: moments(_scaled(terms[k], scale[k]) - logged), terms.shape))

    found = {name: gains(influence[name], scale) for name, scale in scales.items()}
    return Pairing(found, products(influence, scales, headlines, places))


def products(
    influence: Influence, scales: dict[str, np.ndarray], headlines: list[str], places: np.ndarray
) -> np.ndarray:
    """Sums of the terms' products, [K + 1, K + 1] with the logging policy last; `places` number the terms in the log.

    Where that would be too large, the terms are added into a few columns with random signs. Those have the same
    products: exactly if each term has its own column, and else with standard errors right to about 2%.
    """
    logged = influence[LOGGED.name][0]
    leading = {name: np.flatnonzero(np.array(headlines) == name) for name in set(headlines)}

    def stacked(some: slice) -> np.ndarray:
        stack = np.empty((len(headlines) + 1, len(logged[some])))
        stack[-1] = logged[some]
        for name, rows in leading.items():
            stack[rows] = _scaled(influence[name][rows, some], scales[name][rows])
        return stack

    if len(headlines) < SKETCH // 2:
        stacks = (stacked(slice(first, first + COLUMNS)) for first in range(0, len(logged), COLUMNS))
        return reduce(iadd, (stack @ stack.T for stack in stacks))
    sketch, signs = np.zeros((len(headlines) + 1, SKETCH)), 1.0 - 2 * (hash_ids(places, 0) & 1)
    for row, terms in zip(sketch, stacked(slice(None)), strict=True):
        row[:] = np.bincount(places % SKETCH, signs * terms, SKETCH)
    return sketch


def as_factor(products: np.ndarray, units: int) -> np.ndarray:
    """[K + 1, r] whose rows' products are the covariances. It does not depend on the order of the candidates."""
    scale = np.sqrt(units / max(units - 1, 1))
    if len(products) > SKETCH // 2:
        products = products[:, products.any(0)]
        return np.multiply(products, scale, out=products)
    size = np.sqrt(np.maximum(np.diag(products), 1e-300))
    values, vectors = np.linalg.eigh(np.nan_to_num(products / size / size[:, None]))
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    return scale * size[:, None] * root[:, np.argsort(size)]


def _scaled(influence: np.ndarray, scale: np.ndarray) -> np.ndarray:
    terms = influence * scale[:, None]
    terms[~np.isfinite(terms.sum(1))] = 0  # such a candidate is never compared; keep its NaN from the others
    return terms


@dataclass
class ClusterSums:
    """Influence terms, added up by cluster as the tiles go by."""

    clusters: np.ndarray  # their sorted ids
    sums: Influence = field(default_factory=dict)

    def add(self, tile: Tile, influence: Influence) -> None:
        """Arrays end in the tile's rows."""
        present, index = np.unique(tile.steps.units[tile.episodes], return_inverse=True)
        columns = np.searchsorted(self.clusters, present)
        for name, terms in influence.items():
            if name not in self.sums:
                self.sums[name] = np.zeros((*terms.shape[:-1], len(self.clusters)))
            for at in np.ndindex(terms.shape[:-1]):
                self.sums[name][at][columns] += np.bincount(index, terms[at][: len(index)], len(present))
