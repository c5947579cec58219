"""The passes over a whole log, with their results merged in float64."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain

import jax
import numpy as np

from ope_jax.core.arrays import Array, PyTree, float64
from ope_jax.core.block import Block, View
from ope_jax.core.candidates import Scores
from ope_jax.core.reduction import Columns, Totals, episode_count, merge_totals, widen_totals
from ope_jax.engine import kernel
from ope_jax.engine.runner import Done, Job, run
from ope_jax.engine.scored import ScoredLog
from ope_jax.engine.tally import Tallier, Tally
from ope_jax.estimators.plan import Plan, scaled_value_of
from ope_jax.inference.estimates import Reduced
from ope_jax.inference.evidence import join_samples


def reduce_log(
    log: ScoredLog, plan: Plan, jobs: Iterator[Job], headlines: list[str], limits: tuple[float, float] | None
) -> tuple[Reduced, Tally]:
    """`jobs` is the first pass. A log that fits one tile needs no other."""
    first = next(jobs)
    finished: Iterable[tuple[Done, kernel.Spread]]
    if log.is_whole(first):
        (done,) = run(_all_passes, plan, chain([first], jobs))
        totals, shares = float64(done.results[:2])
        finished = [(done, done.results[2])]
    else:
        totals = merged_totals(log, run(_first_pass, plan, chain([first], jobs)))
        wide = widen_totals(
            totals, _room(log.survey.longest), {p.weights.name for p in plan.parts if p.weights.per_step}
        )
        shares = _shares(log, plan, wide) if plan.blends else {}
        finished = (
            (done, done.results) for done in run(_last_pass, plan, log.jobs("intervals"), (wide, shares))
        )
    quantities = {each.name: each for each in plan.quantities}
    log_scales = {
        name: scaled_value_of(quantities[name], totals, shares, log.gamma)[1] for name in set(headlines)
    }
    scales = np.exp([log_scales[name][k] for k, name in enumerate(headlines)])
    tallier = Tallier(log.survey, tuple(quantities), headlines, scales, limits, log.options.seed)
    for done, spread in finished:
        tallier.add(done, spread)
    assert tallier.total is not None
    samples = tallier.total.samples
    tally = log.merge_hosts(
        tallier.total._replace(samples=(join_samples(samples),) if samples else ()), Tally.merge
    )
    if tallier.by_cluster is not None:
        tally = tallier.with_clusters(tally, log.merge_hosts(tallier.by_cluster, np.add))
    uncovered = None if tally.uncovered is None else tally.uncovered / episode_count(totals)
    return Reduced(totals, shares, tally.moments, np.float64(log.survey.units), uncovered), tally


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
    def add(left: PyTree, right: PyTree) -> PyTree:
        return jax.tree.map(np.add, left, right)

    tiles = (float64(done.results) for done in run(_blend_pass, plan, log.jobs("blending"), totals))
    covariances = log.merge_hosts(reduce(add, tiles), add)
    return kernel.map_candidates(
        lambda one: kernel.choose_shares(plan, one[0], one[1], log.gamma), (totals, covariances), 1
    )


def _all_passes(plan: Plan, block: Block, scores: Scores, _: None, __: None) -> PyTree:
    return kernel.reduce_candidate(plan, block, scores)


def _first_pass(plan: Plan, block: Block, scores: Scores, _: None, __: None) -> PyTree:
    return kernel.first_pass(plan, Columns(View(block, scores)))


def _blend_pass(plan: Plan, block: Block, scores: Scores, totals: Totals, _: None) -> PyTree:
    return kernel.blend_pass(plan, Columns(View(block, scores)), totals)


def _last_pass(plan: Plan, block: Block, scores: Scores, given: PyTree, _: None) -> PyTree:
    return kernel.last_pass(plan, Columns(View(block, scores)), *given)
