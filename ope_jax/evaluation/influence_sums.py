"""What comparisons need of the influence terms: their sums by cluster, and their products between candidates."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ope_jax.estimators.auxiliary import LOGGED
from ope_jax.estimators.moments import Moments, merge_moments, moments
from ope_jax.evaluation.tiles import Tile

Influence: TypeAlias = dict[str, Any]  # by quantity, [K, episodes or clusters]


class Pairing(NamedTuple):
    gains: dict[str, Moments]  # [K] of an estimator less the logging policy's value
    products: np.ndarray  # [K + 1, K + 1] sums of products for the headlines; the logging policy is last

    def merge(self, other: "Pairing") -> "Pairing":
        gains = {name: merge_moments(x, other.gains[name]) for name, x in self.gains.items()}
        return Pairing(gains, self.products + other.products)


def pair(influence: Influence, scales: dict[str, np.ndarray], headlines: list[str]) -> Pairing:
    """`scales` holds the unit [K] of the influence terms, for each estimator that could be a headline."""
    logged = influence[LOGGED.name][0]
    gains = {name: moments(_scaled(influence[name], scale) - logged) for name, scale in scales.items()}
    return Pairing(gains, products(influence, scales, headlines))


def products(influence: Influence, scales: dict[str, np.ndarray], headlines: list[str]) -> np.ndarray:
    stack = np.empty((len(headlines) + 1, influence[LOGGED.name].shape[1]))
    stack[-1] = influence[LOGGED.name][0]
    for name in set(headlines):
        leading = np.flatnonzero(np.array(headlines) == name)
        stack[leading] = _scaled(influence[name][leading], scales[name][leading])
    return stack @ stack.T


def as_covariance(products: np.ndarray, units: int) -> np.ndarray:
    return products * units / max(units - 1, 1)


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
