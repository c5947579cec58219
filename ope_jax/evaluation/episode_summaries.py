"""What the last pass leaves of each tile: summaries whose size does not grow with the log, and which merge."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from ope_jax.core.arrays import float64
from ope_jax.core.checks import episode_place, require
from ope_jax.estimators.auxiliary import LOGGED
from ope_jax.estimators.block import Block
from ope_jax.estimators.moments import Moments, merge_moments, moments
from ope_jax.estimators.outcomes import Outcomes, merge_outcomes, outcomes_of
from ope_jax.evaluation.census import Census, in_sample
from ope_jax.evaluation.dispatch import Job
from ope_jax.evaluation.tiles import Tile
from ope_jax.inference import bounds
from ope_jax.inference.evidence import Sample
from ope_jax.pure.passes import Spread

SAMPLE_CELLS = 2**24  # last weights kept, candidates x episodes; a larger log keeps a random share

Influence: TypeAlias = dict[str, np.ndarray]  # by quantity, [K, episodes or clusters]


class EpisodeSummary(NamedTuple):
    moments: Moments  # [K, quantities]
    outcomes: Outcomes
    samples: tuple[Sample, ...] = ()
    uncovered: np.ndarray | None = None  # [K] weighted sum
    margins: np.ndarray | None = None  # see `bounds.histograms`

    def merge(self, other: "EpisodeSummary") -> "EpisodeSummary":
        return EpisodeSummary(
            merge_moments(self.moments, other.moments),
            merge_outcomes(self.outcomes, other.outcomes),
            self.samples + other.samples,
            *jax.tree.map(np.add, (self.uncovered, self.margins), (other.uncovered, other.margins)),
        )


def summarise_tile(
    job: Job, spread: Spread, census: Census, limits: tuple[float, float] | None, seed: int
) -> EpisodeSummary:
    tile, count = job.tile, len(job.tile.episodes)
    block = Block(job.rows._replace(behavior_logp=None))
    tally = EpisodeSummary(float64(spread.moments), float64(outcomes_of(block)))
    returns, weights, logged = (
        x[:count].astype(np.float64) for x in (block.returns, job.rows.weights, block.log_logged_weights)
    )
    if job.scores.uncovered is not None:
        tally = tally._replace(uncovered=job.scores.uncovered[:, tile.episodes] @ weights)
    if spread.log_weight is None:
        return tally
    log_weight = spread.log_weight[:, :count]
    if limits:
        _check_returns(tile, returns, *limits)
        tally = tally._replace(margins=bounds.histograms(log_weight, returns, limits))
    sample = Sample(log_weight, logged, returns, weights, tile.steps.units[tile.episodes])
    if (share := SAMPLE_CELLS / (len(log_weight) * census.episodes)) < 1:
        kept = in_sample(tile.steps.ids[tile.episodes], share, seed)
        sample = Sample(*(x[..., kept] for x in sample))
    return tally._replace(samples=(sample,))


def _check_returns(tile: Tile, returns: np.ndarray, low: float, high: float) -> None:
    slack, place = 1e-5 * np.abs(returns), episode_place(tile.steps)
    inside = (returns >= low - slack) & (returns <= high + slack)
    rule = f"the bounds promise [{low:g}, {high:g}]"
    require(inside, returns, "the discounted return", lambda i: place(tile.episodes[i]), rule)


class Pairing(NamedTuple):
    """What comparisons need of the influence terms."""

    gains: dict[str, Moments]  # [K] of an estimator less the logging policy's value
    products: np.ndarray  # [K + 1, K + 1] sums of products for the headlines; the logging policy is last

    def merge(self, other: "Pairing") -> "Pairing":
        gains = {name: merge_moments(x, other.gains[name]) for name, x in self.gains.items()}
        return Pairing(gains, self.products + other.products)

    def covariance(self, units: int) -> np.ndarray:
        return self.products * units / max(units - 1, 1)


def pair(influence: Influence, scales: dict[str, np.ndarray], headlines: list[str]) -> Pairing:
    """`scales` holds the unit [K] of the influence terms, for each estimator that could be a headline."""
    logged, gains = influence[LOGGED.name][0], {}
    stack = np.empty((len(headlines) + 1, len(logged)))
    stack[-1] = logged
    for name, scale in scales.items():
        terms = influence[name] * scale[:, None]
        terms[~np.isfinite(terms.sum(1))] = (
            0  # such a candidate is never compared; keep its NaN from the others
        )
        leading = np.flatnonzero(np.array(headlines) == name)
        stack[leading], gains[name] = terms[leading], moments(terms - logged)
    return Pairing(gains, stack @ stack.T)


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
