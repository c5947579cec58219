"""Stage 5: the passes of the kernel over the whole log, with their results merged in float64."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, starmap
from operator import iadd
from typing import Any, NamedTuple, TypeAlias, cast

import jax
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, float64
from ope_jax.core.candidate_loop import map_candidates
from ope_jax.core.findings import Finding
from ope_jax.estimators.moments import moments
from ope_jax.estimators.plan import Plan, scaled_value_of
from ope_jax.estimators.reduction import Reducer, Totals, episode_count, merge_totals, widen_totals
from ope_jax.evaluation.census import Census
from ope_jax.evaluation.dispatch import dispatch
from ope_jax.evaluation.estimator_choice import Agenda
from ope_jax.evaluation.influence_sums import ClusterSums, Influence, Pairing, pair, products
from ope_jax.evaluation.return_range import return_limits
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.evaluation.tile_summaries import EpisodeSummary, summarise_tile
from ope_jax.evaluation.tiles import Tile, tiles_of
from ope_jax.inference.estimates import Reduced
from ope_jax.inference.evidence import join_samples
from ope_jax.pure.passes import (
    Spread,
    blend_pass,
    choose_shares,
    covariance_of,
    first_pass,
    last_pass,
    reduce_candidate,
)

Spreads: TypeAlias = Callable[[], Iterable[tuple[Tile, Spread]]]  # makes the last pass


class Reduction(NamedTuple):
    log: ScoredLog  # now counted to its end
    reduced: Reduced
    episodes: EpisodeSummary
    broken: list[Finding]  # candidates that gave no number
    pairing: Pairing  # for the agenda's first headlines
    products_for: Callable[[list[str]], np.ndarray]  # for other headlines; another pass, if the log is large


def reduce_log(log: ScoredLog, agenda: Agenda) -> Reduction:
    plan, (log, totals, shares, spreads) = agenda.plan, _first_passes(log, agenda.plan)
    census, merge_hosts, limits = log.census, log.request.merge_hosts, return_limits(log)[0]
    headlines = [each for each in plan.estimators if each.name in agenda.possible]
    scales = {each.name: np.exp(scaled_value_of(each, totals, shares, log.gamma)[1]) for each in headlines}
    room = budgets.KEPT_EPISODE_CELLS / (log.among * census.episodes)
    keep = 1 < len(scales) <= room
    by_cluster = None if census.clusters is None else ClusterSums(census.clusters)
    summary, pairing, kept, broken = None, None, [], dict[int, Finding]()
    for tile, spread in spreads():
        summary, broken = (
            _merged(summary, summarise_tile(tile, spread, limits, room, log.request.task.seed)),
            tile.scored.broken | broken,
        )
        if by_cluster:
            by_cluster.add(tile, spread.kept)
        else:
            influence, places = _influence(tile, spread)
            pairing = _merged(pairing, pair(influence, scales, agenda.first_headlines, places))
            kept += [(influence, places)] * keep
    assert summary is not None
    samples = (join_samples(summary.samples),) if summary.samples else ()
    summary = merge_hosts(summary._replace(samples=samples), EpisodeSummary.merge)
    uncovered = None if summary.uncovered is None else summary.uncovered / episode_count(totals)
    reduced = Reduced(
        totals, shares, summary.moments, summary.outcomes, np.array(census.units, float), uncovered
    )
    if by_cluster:
        kept = [(sums := merge_hosts(by_cluster.sums, _add), places := np.arange(census.units))]
        each = (moments(sums[quantity.name]) for quantity in plan.quantities)
        reduced = reduced._replace(moments=jax.tree.map(lambda *x: np.stack(x, -1), *each))
        pairing = pair(sums, scales, agenda.first_headlines, places)
    else:
        pairing = merge_hosts(cast(Pairing, pairing), Pairing.merge)

    def products_for(names: list[str]) -> np.ndarray:
        found = reduce(
            iadd,
            (products(terms, scales, names, at) for terms, at in kept or starmap(_influence, spreads())),
        )
        return found if by_cluster else merge_hosts(found, np.add)

    return Reduction(log, reduced, summary, list(broken.values()), pairing, products_for)


def _first_passes(log: ScoredLog, plan: Plan) -> tuple[ScoredLog, Totals, dict[str, Array], Spreads]:
    """The counted log, the totals, the blends' shares, and the last pass. A log of one tile needs only one pass."""
    tiles = tiles_of(log, plan, "estimating")
    first = next(tiles)
    whole = log.checked.size and not log.request.all_hosts and len(first.episodes) == log.census.episodes
    if whole and not ("clusters" in plan.inputs and plan.blends):
        ((_, (totals, shares, spread)),) = dispatch(_all_passes, plan, chain([first], tiles))
        return log, float64(totals), float64(shares), partial(list, [(first, spread)])
    tiles = chain(iter([first]), tiles)
    del first  # or its scores would be held through all the passes
    totals, census = merged_totals(log, dispatch(_first_pass, plan, tiles))
    log = replace(log, checked=log.checked.counted(census))

    def widened(chosen: np.ndarray) -> Totals:
        """With columns enough for any tile's padding, in few sizes, since each size is a compilation."""
        return widen_totals(_rows(totals, chosen), 1 << (2 * census.longest + 8).bit_length(), plan.per_step)

    shares = _shares(log, plan, totals, widened) if plan.blends else {}

    def spreads() -> Iterable[tuple[Tile, Spread]]:
        return dispatch(
            _last_pass, plan, tiles_of(log, plan, "intervals"), lambda k: (widened(k), _rows(shares, k))
        )

    return log, totals, shares, spreads


def _rows(tree: PyTree, chosen: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x[chosen], tree)


def merged_totals(log: ScoredLog, results: Iterable[tuple[Tile, Totals]]) -> tuple[Totals, Census]:
    # Tiles of about one width merge first: widening each to the longest episode would cost more than its steps.
    by_width: dict[int, Totals] = {}
    for tile, totals in results:
        width, totals = tile.shape[1].bit_length(), float64(totals)
        by_width[width] = merge_totals(by_width[width], totals) if width in by_width else totals
    merged = reduce(merge_totals, (by_width.pop(width) for width in sorted(by_width)))
    return log.request.merge_hosts(merged, merge_totals), tile.scored.census


def _shares(
    log: ScoredLog, plan: Plan, totals: Totals, widened: Callable[[np.ndarray], Totals]
) -> dict[str, Array]:
    tiles, merge_hosts = tiles_of(log, plan, "blending"), log.request.merge_hosts
    if log.census.clusters is None:
        each = (float64(found) for _, found in dispatch(_blend_covariances, plan, tiles, widened))
        covariances = merge_hosts(reduce(_add, each), _add)
    else:
        by_cluster = ClusterSums(log.census.clusters)
        for tile, influence in dispatch(_blend_pass, plan, tiles, widened):
            by_cluster.add(tile, influence)
        covariances = jax.tree.map(covariance_of, merge_hosts(by_cluster.sums, _add))
    return map_candidates(
        lambda one: choose_shares(plan, one[0], one[1], log.gamma), (totals, covariances), 1
    )


def _influence(tile: Tile, spread: Spread) -> tuple[Influence, np.ndarray]:
    return {name: x[:, : len(tile.episodes)] for name, x in spread.kept.items()}, tile.steps.places[
        tile.episodes
    ]


def _merged(so_far: Any, more: Any) -> Any:
    return more if so_far is None else so_far.merge(more)


def _add(left: PyTree, right: PyTree) -> PyTree:
    return jax.tree.map(np.add, left, right)


def _all_passes(plan: Plan, reducer: Reducer, *_: None) -> PyTree:
    return reduce_candidate(plan, reducer)


def _first_pass(plan: Plan, reducer: Reducer, *_: None) -> PyTree:
    return first_pass(plan, reducer)


def _blend_pass(plan: Plan, reducer: Reducer, totals: Totals, _: None) -> PyTree:
    return blend_pass(plan, reducer, totals)


def _blend_covariances(plan: Plan, reducer: Reducer, totals: Totals, _: None) -> PyTree:
    return jax.tree.map(covariance_of, blend_pass(plan, reducer, totals))


def _last_pass(plan: Plan, reducer: Reducer, given: PyTree, _: None) -> PyTree:
    return last_pass(plan, reducer, *given)
