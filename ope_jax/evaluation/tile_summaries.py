"""What the last pass leaves of each tile: summaries whose size does not grow with the log, and which merge."""

from typing import NamedTuple

import jax
import numpy as np

from ope_jax.core.arrays import Array, float64
from ope_jax.core.checks import episode_place, require_within
from ope_jax.estimators.block import Block
from ope_jax.estimators.moments import Moments, merge_moments
from ope_jax.estimators.outcomes import Outcomes, merge_outcomes, outcomes_of
from ope_jax.evaluation.sampling import in_sample
from ope_jax.evaluation.tiles import Tile
from ope_jax.inference import bounds
from ope_jax.inference.evidence import Sample
from ope_jax.pure.passes import Spread


class EpisodeSummary(NamedTuple):
    moments: Moments  # [K, quantities]
    outcomes: Outcomes
    samples: tuple[Sample, ...] = ()
    uncovered: Array | None = None  # [K] weighted sum
    margins: np.ndarray | None = None  # see `bounds.histograms`

    def merge(self, other: "EpisodeSummary") -> "EpisodeSummary":
        return EpisodeSummary(
            merge_moments(self.moments, other.moments),
            merge_outcomes(self.outcomes, other.outcomes),
            self.samples + other.samples,
            *jax.tree.map(np.add, (self.uncovered, self.margins), (other.uncovered, other.margins)),
        )


def summarise_tile(
    tile: Tile, spread: Spread, limits: tuple[float, float] | None, share: float, seed: int
) -> EpisodeSummary:
    """That `share` of the episodes go into the sample."""
    count, place = len(tile.episodes), episode_place(tile.steps)
    block = Block(tile.log._replace(behavior_logp=None))
    summary = EpisodeSummary(float64(spread.moments), float64(outcomes_of(block)))
    returns, weights, logged = (
        np.asarray(x[:count], np.float64) for x in (block.returns, tile.log.weights, block.log_logged_weights)
    )
    if tile.scores.uncovered is not None:
        summary = summary._replace(uncovered=tile.scores.uncovered[:, tile.episodes] @ weights)
    if spread.log_weight is None:
        return summary
    log_weight = np.asarray(spread.log_weight)[:, :count]
    if limits:
        require_within(
            returns, limits, "the discounted return", lambda i: place(tile.episodes[i]), "the bounds"
        )
        summary = summary._replace(margins=bounds.histograms(log_weight, returns, limits))
    sample = Sample(log_weight, logged, returns, weights, tile.steps.units[tile.episodes])
    if share < 1:
        kept = in_sample(tile.steps.ids[tile.episodes], share, seed)
        sample = Sample(*(x[..., kept] for x in sample))
    return summary._replace(samples=(sample,))
