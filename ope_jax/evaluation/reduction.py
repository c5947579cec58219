"""The passes over a whole log, with their results merged in float64."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import reduce
from itertools import chain
from typing import NamedTuple

import jax
import numpy as np

from ope_jax.candidates.scores import Scores
from ope_jax.core.arrays import Array, PyTree, float64
from ope_jax.estimators.block import Block, View
from ope_jax.estimators.moments import moments
from ope_jax.estimators.plan import Plan, scaled_value_of
from ope_jax.estimators.reduction import Reducer, Totals, episode_count, merge_totals, widen_totals
from ope_jax.evaluation.dispatch import Done, Job, run
from ope_jax.evaluation.episode_summaries import (
    SAMPLE_CELLS,
    ClusterSums,
    EpisodeSummary,
    Influence,
    Pairing,
    pair,
    summarise_tile,
)
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.inference.estimates import Reduced
from ope_jax.inference.evidence import join_samples
from ope_jax.pure import passes as kernel


class Passes(NamedTuple):
    reduced: Reduced
    tally: EpisodeSummary
    pairing: Pairing
    pair_again: Callable[[list[str]], Pairing]  # for other headlines; another pass, if the log is large


def reduce_log(
    log: ScoredLog,
    plan: Plan,
    jobs: Iterator[Job],
    headlines: list[str],
    options: Collection[str],
    limits: tuple[float, float] | None,
) -> Passes:
    """`jobs` is the first pass, and `options` are the estimators that could become headlines."""
    totals, shares, last_pass = _first_passes(log, plan, jobs)
    scales = {
        each.name: np.exp(scaled_value_of(each, totals, shares, log.gamma)[1])
        for each in plan.estimators
        if each.name in options
    }
    census, tally, pairing = log.census, None, None
    by_cluster = None if census.clusters is None else ClusterSums(census.clusters)
    small = len(options) > 1 and len(plan.kept) * log.count * census.episodes <= SAMPLE_CELLS
    kept: list[Influence] = []
    for job, spread in last_pass():
        part = summarise_tile(job, spread, census, limits, log.options.seed)
        tally = tally.merge(part) if tally else part
        if by_cluster:
            by_cluster.add(job.tile, spread.kept)
            continue
        paired = pair(_influence(job, spread), scales, headlines)
        pairing = pairing.merge(paired) if pairing else paired
        kept += [_influence(job, spread)] * small
    assert tally is not None
    samples = (join_samples(tally.samples),) if tally.samples else ()
    tally = log.merge_hosts(tally._replace(samples=samples), EpisodeSummary.merge)
    uncovered = None if tally.uncovered is None else tally.uncovered / episode_count(totals)
    reduced = Reduced(totals, shares, tally.moments, tally.outcomes, np.float64(census.units), uncovered)
    if by_cluster:
        sums = log.merge_hosts(by_cluster.sums, _add)
        each = (moments(sums[quantity.name]) for quantity in plan.quantities)
        reduced = reduced._replace(moments=jax.tree.map(lambda *x: np.stack(x, -1), *each))
        return Passes(reduced, tally, pair(sums, scales, headlines), lambda names: pair(sums, scales, names))

    def pair_again(names: list[str]) -> Pairing:
        terms = kept or (_influence(*each) for each in last_pass())
        return log.merge_hosts(reduce(Pairing.merge, (pair(x, scales, names) for x in terms)), Pairing.merge)

    assert pairing is not None
    return Passes(reduced, tally, log.merge_hosts(pairing, Pairing.merge), pair_again)


def _first_passes(
    log: ScoredLog, plan: Plan, jobs: Iterator[Job]
) -> tuple[Totals, dict[str, Array], Callable[[], Iterable[tuple[Job, kernel.Spread]]]]:
    """The totals, the blends' shares, and a way to make the last pass. A log of one tile needs only one."""
    first = next(jobs)
    if log.is_whole(first) and not (log.clustered and plan.blends):
        (done,) = run(_all_passes, plan, chain([first], jobs))
        totals, shares = float64(done.results[:2])
        return totals, shares, lambda: [(done.job, done.results[2])]
    totals = merged_totals(log, run(_first_pass, plan, chain([first], jobs)))
    per_step = {part.weights.name for part in plan.parts if part.weights.per_step}
    wide = widen_totals(totals, _room(log.census.longest), per_step)
    shares = _shares(log, plan, wide) if plan.blends else {}
    return totals, shares, lambda: run(_last_pass, plan, log.jobs("intervals"), (wide, shares))


def _influence(job: Job, spread: kernel.Spread) -> Influence:
    return {name: x[:, : len(job.tile.episodes)] for name, x in spread.kept.items()}


def _add(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(np.add, left, right)


def merged_totals(log: ScoredLog, results: Iterable[Done]) -> Totals:
    # Tiles of one width merge first: widening each to the longest episode would cost more than its steps.
    by_width: dict[int, Totals] = {}
    for done in results:
        width, totals = done.job.tile.shape[1], float64(done.results)
        by_width[width] = merge_totals(by_width[width], totals) if width in by_width else totals
    merged = reduce(merge_totals, (by_width[width] for width in sorted(by_width)))
    return log.merge_hosts(merged, merge_totals)


def _room(longest: int) -> int:
    """Columns enough for any tile's padding, in few sizes, since each size is a compilation."""
    return 1 << (2 * longest + 8).bit_length()


def _shares(log: ScoredLog, plan: Plan, totals: Totals) -> dict[str, Array]:
    if log.census.clusters is None:
        tiles = (
            float64(done.results) for done in run(_blend_covariances, plan, log.jobs("blending"), totals)
        )
        covariances = log.merge_hosts(reduce(_add, tiles), _add)
    else:
        by_cluster = ClusterSums(log.census.clusters)
        for job, influence in run(_blend_pass, plan, log.jobs("blending"), totals):
            by_cluster.add(job.tile, influence)
        covariances = jax.tree.map(kernel.covariance_of, log.merge_hosts(by_cluster.sums, _add))
    return kernel.map_candidates(
        lambda one: kernel.choose_shares(plan, one[0], one[1], log.gamma), (totals, covariances), 1
    )


def _all_passes(plan: Plan, block: Block, scores: Scores, _: None, __: None) -> PyTree:
    return kernel.reduce_candidate(plan, block, scores)


def _first_pass(plan: Plan, block: Block, scores: Scores, _: None, __: None) -> PyTree:
    return kernel.first_pass(plan, Reducer(View(block, scores)))


def _blend_pass(plan: Plan, block: Block, scores: Scores, totals: Totals, _: None) -> PyTree:
    return kernel.blend_pass(plan, Reducer(View(block, scores)), totals)


def _blend_covariances(plan: Plan, block: Block, scores: Scores, totals: Totals, _: None) -> PyTree:
    return jax.tree.map(kernel.covariance_of, _blend_pass(plan, block, scores, totals, None))


def _last_pass(plan: Plan, block: Block, scores: Scores, given: PyTree, _: None) -> PyTree:
    return kernel.last_pass(plan, Reducer(View(block, scores)), *given)
