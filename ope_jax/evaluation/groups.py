"""Thousands of candidates, a group at a time through all the passes.

Together they would leave room for so few episodes in a tile that time would grow with the square of their number.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import jax
import numpy as np

from ope_jax.core.arrays import PyTree
from ope_jax.estimators.reduction import widen_totals
from ope_jax.evaluation import influence_sums
from ope_jax.evaluation.estimator_choice import Agenda
from ope_jax.evaluation.influence_sums import Pairing
from ope_jax.evaluation.reduction import Reduction, reduce_log
from ope_jax.evaluation.scoring import ScoredLog, score_batches


def reduce_in_groups(log: ScoredLog, agenda: Agenda) -> Reduction:
    """What `reduce_log` gives."""
    groups = _groups(log)
    if not groups:
        return reduce_log(log, agenda)
    # Equal groups meet the episodes in the same order, so the last may overlap the one before.
    repeated = groups[-2].stop - groups[-1].start

    def reduced_with(headlines: list[str]) -> Iterator[Reduction]:
        for some in groups:
            own = agenda._replace(preferred=headlines[some], by_weights=None)
            # Without the two fields that hold on to the group's scores.
            yield reduce_log(_part(log, some), own)._replace(log=log, products_for=products_for)

    def products_for(headlines: list[str]) -> np.ndarray:
        return with_logged([each.pairing.products for each in reduced_with(headlines)])

    def joined(trees: Sequence[PyTree], axis: int = 0) -> PyTree:
        def join(*x: np.ndarray) -> np.ndarray:
            return np.concatenate([*x[:-1], np.split(x[-1], [repeated], axis)[1]], axis)

        return jax.tree.map(join, *trees)

    def with_logged(sketches: list[np.ndarray]) -> np.ndarray:
        """Each ends with the same row, for the logging policy."""
        return joined([*(x[:-1] for x in sketches[:-1]), sketches[-1]])

    found = list(reduced_with(agenda.first_headlines))
    width = max(sums.shift.shape[-1] for each in found for sums in each.reduced.totals.values())
    reduced, episodes = found[0].reduced, found[0].episodes
    shares, moments, uncovered = joined(
        [(x.reduced.shares, x.reduced.moments, x.reduced.uncovered) for x in found]
    )
    totals = joined([widen_totals(each.reduced.totals, width, agenda.plan.per_step) for each in found])
    samples = tuple(
        sample._replace(log_weights=joined([each.episodes.samples[0].log_weights for each in found]))
        for sample in episodes.samples
    )
    broken = {
        some.start + k: replace(finding, candidate=some.start + k)
        for some, each in zip(groups, found, strict=True)
        for finding in each.broken
        if (k := finding.candidate) is not None
    }
    return Reduction(
        log,
        reduced._replace(totals=totals, shares=shares, moments=moments, uncovered=uncovered),
        episodes._replace(samples=samples, margins=joined([each.episodes.margins for each in found], 1)),
        list(broken.values()),
        Pairing(joined([x.pairing.gains for x in found]), with_logged([x.pairing.products for x in found])),
        products_for,
    )


def _groups(log: ScoredLog) -> list[slice]:
    """Empty if the log is all scored already, would have to be read again, or has models that cannot be split."""
    count, sample = log.count // (influence_sums.SKETCH // 2), log.checked.sample
    held = sum(len(batch.steps.rewards) for batch, _ in log.kept) == log.census.steps
    stacked = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(sample.candidates)} == {(log.count,)}
    alone = log.checked.batches.stream is None and not log.request.all_hosts
    if count < 2 or held or not (stacked and alone and (log.models.remarks.counted or not log.models.values)):
        return []
    size = -(-log.count // count)  # enough for each group's products to be a sketch, whose rows can be joined
    return [
        slice(start, start + size) for start in np.minimum(size * np.arange(count), log.count - size).tolist()
    ]


def _part(log: ScoredLog, some: slice) -> ScoredLog:
    sample, models = log.checked.sample, log.models
    scoring = replace(models.scoring, kinds=models.scoring.kinds[some], first=some.start)
    sample = replace(sample, candidates=jax.tree.map(lambda x: x[some], sample.candidates), scoring=scoring)
    return score_batches(replace(log.checked, sample=sample), replace(models, scoring=scoring), log.count)
