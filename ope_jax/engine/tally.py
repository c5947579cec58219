"""What the last pass leaves of each tile: summaries whose size does not grow with the log, and which merge."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ope_jax.core.arrays import float64
from ope_jax.core.checks import episode_place, require
from ope_jax.core.moments import Moments, merge_moments, moments
from ope_jax.engine.kernel import Spread
from ope_jax.engine.runner import Done
from ope_jax.engine.survey import Survey, in_sample
from ope_jax.estimators.probes import LOGGED
from ope_jax.inference import bounds
from ope_jax.inference.evidence import Sample

SAMPLE_CELLS = 2**24  # last weights kept, candidates x episodes; a larger log keeps a random share


class Tally(NamedTuple):
    moments: Moments  # [K, quantities]
    gain: Moments  # [K] of the headline less the logging policy's value
    products: np.ndarray  # [K + 1, K + 1] sums of products of headline influence; the logging policy is last
    samples: tuple[Sample, ...] = ()
    returns: tuple[float, float] = (np.inf, -np.inf)  # the least and the greatest
    uncovered: np.ndarray | None = None  # [K] weighted sum
    margins: np.ndarray | None = None  # see `bounds.histograms`

    def merge(self, other: "Tally") -> "Tally":
        return Tally(
            merge_moments(self.moments, other.moments),
            merge_moments(self.gain, other.gain),
            self.products + other.products,
            self.samples + other.samples,
            (min(self.returns[0], other.returns[0]), max(self.returns[1], other.returns[1])),
            *jax.tree.map(np.add, (self.uncovered, self.margins), (other.uncovered, other.margins)),
        )


@dataclass
class Tallier:
    """Folds the tiles' results into one `Tally`."""

    survey: Survey
    quantities: tuple[str, ...]
    headlines: list[str]  # [K]
    scales: np.ndarray  # [K] the unit of each headline's influence terms
    return_bounds: tuple[float, float] | None
    seed: int
    total: Tally | None = None
    by_cluster: np.ndarray | None = None  # [quantities, K, clusters]

    def add(self, done: Done, spread: Spread) -> None:
        tile, count = done.job.tile, len(done.job.tile.episodes)
        influence = {name: x[:, :count] for name, x in spread.kept.items()}
        if self.survey.clusters is not None:
            self._add_to_clusters(influence, tile.steps.units[tile.episodes])
            influence = {name: x[:, :1] for name, x in influence.items()}  # replaced in `with_clusters`
        returns = done.returns[:count].astype(np.float64)
        weights = done.job.rows.weights[:count].astype(np.float64)
        tally = Tally(
            float64(spread.moments), *self._paired(influence), returns=(returns.min(), returns.max())
        )
        if spread.log_weight is not None:
            log_weight = spread.log_weight[:, :count]
            tally = tally._replace(samples=(self._sample(done, log_weight, returns, weights),))
            if self.return_bounds:
                self._check_returns(done, returns)
                tally = tally._replace(margins=bounds.histograms(log_weight, returns, self.return_bounds))
        if done.job.scores.uncovered is not None:
            tally = tally._replace(uncovered=done.job.scores.uncovered[:, tile.episodes] @ weights)
        self.total = tally if self.total is None else self.total.merge(tally)

    def with_clusters(self, tally: Tally, by_cluster: np.ndarray) -> Tally:
        """`tally`, with clusters in place of episodes as the independent units."""
        gain, products = self._paired(dict(zip(self.quantities, by_cluster, strict=True)))
        return tally._replace(moments=moments(by_cluster.swapaxes(0, 1)), gain=gain, products=products)

    def _paired(self, influence: dict[str, np.ndarray]) -> tuple[Moments, np.ndarray]:
        logged = influence[LOGGED.name]
        stack = np.empty((len(logged) + 1, logged.shape[1]))
        for k, name in enumerate(self.headlines):
            stack[k] = influence[name][k]
        stack[-1] = logged[0]
        if (self.scales != 1).any():
            stack[:-1] *= self.scales[:, None]
        stack[~np.isfinite(stack.sum(1))] = (
            0  # such a candidate is never compared; keep its NaN from the others
        )
        return moments(stack[:-1] - stack[-1]), stack @ stack.T

    def _add_to_clusters(self, influence: dict[str, np.ndarray], ids: np.ndarray) -> None:
        assert self.survey.clusters is not None
        if self.by_cluster is None:
            self.by_cluster = np.zeros((len(self.quantities), len(self.headlines), self.survey.units))
        present, index = np.unique(ids, return_inverse=True)
        columns = np.searchsorted(self.survey.clusters, present)
        for sums, name in zip(self.by_cluster, self.quantities, strict=True):
            for row, terms in zip(sums, influence[name], strict=True):
                row[columns] += np.bincount(index, terms, len(present))

    def _sample(self, done: Done, log_weight: np.ndarray, returns: np.ndarray, weights: np.ndarray) -> Sample:
        tile = done.job.tile
        share = SAMPLE_CELLS / (len(self.headlines) * self.survey.episodes)
        sample = Sample(log_weight, returns, weights, tile.steps.units[tile.episodes])
        if share >= 1:
            return sample
        kept = in_sample(tile.steps.places[tile.episodes], share, self.seed)
        return Sample(*(x[..., kept] for x in sample))

    def _check_returns(self, done: Done, returns: np.ndarray) -> None:
        assert self.return_bounds is not None
        low, high = self.return_bounds
        slack = 1e-5 * np.abs(returns)
        tile = done.job.tile
        rule = f"the bounds promise [{low:g}, {high:g}]"
        inside = (returns >= low - slack) & (returns <= high + slack)
        require(
            inside,
            returns,
            "the discounted return",
            lambda i: episode_place(tile.steps)(tile.episodes[i]),
            rule,
        )
