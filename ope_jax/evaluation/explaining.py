"""Stage 6: from a reduced log to the evidence for a report: intervals, verdicts, findings and headlines."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from ope_jax.candidates.scores import Scores
from ope_jax.core import budgets
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.findings import COMPLETE_STATE, unassumed
from ope_jax.estimators.auxiliary import MODEL_GAP
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.plan import Plan
from ope_jax.evaluation.bootstrap import bootstrap_all
from ope_jax.evaluation.estimator_choice import Agenda
from ope_jax.evaluation.influence_sums import as_factor
from ope_jax.evaluation.log_notes import MOVING, contradiction_notes, end_notes
from ope_jax.evaluation.propensity_checks import check_propensities
from ope_jax.evaluation.reduction import Reduction
from ope_jax.evaluation.return_range import possible_returns, return_findings, return_limits
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.inference.bounds import guaranteed
from ope_jax.inference.diagnostics import coverage_findings, model_findings, weight_diagnostics
from ope_jax.inference.estimates import Conclusion, Reduced, conclude
from ope_jax.inference.evidence import Evidence, Sample, join_samples
from ope_jax.inference.headlines import settle_headlines
from ope_jax.inference.model_estimate import with_model_estimate
from ope_jax.pure.estimate import reduce_plan

MARGINAL = unassumed(
    COMPLETE_STATE, "It weights each step by its state alone, whatever led there", "marginal"
)


def explain(reduction: Reduction, agenda: Agenda, names: list[str]) -> Evidence:
    log, request = reduction.log, reduction.log.request
    evidence = _evidence(reduction, agenda, names)
    if len(agenda.possible) > 1 and agenda.by_weights:
        settled = settle_headlines(evidence, agenda.preferred, agenda.by_weights)
        # Each host's own models may tip the choice, and the pass that follows needs them all to agree.
        headlines = request.merge_hosts(np.array(settled.headlines), lambda first, _: first).tolist()
        if headlines != evidence.headlines:
            factor = as_factor(reduction.products_for(headlines), evidence.units)
            evidence = replace(settled, headlines=headlines, factor=factor)
    if values := log.models.remarks.values:
        evidence = with_model_estimate(evidence, request.merge_hosts(dict(values), lambda first, _: first))
    limits, notes = return_limits(log)
    evidence = replace(evidence, notes=[*evidence.notes, *notes])
    if limits and (margins := reduction.episodes.margins) is not None:
        evidence = replace(
            evidence, guaranteed=guaranteed(margins, evidence.episodes, limits, evidence.level)
        )
    if request.bootstrap:
        evidence = replace(
            evidence, bootstrap=bootstrap_all(log, agenda.plan, reduction.reduced.shares, evidence)
        )
    return evidence


def _evidence(reduction: Reduction, agenda: Agenda, names: list[str]) -> Evidence:
    """With the agenda's first headlines."""
    log, plan, outcomes = reduction.log, agenda.plan, reduction.episodes.outcomes
    request, census, remarks, continuing = log.request, log.census, log.models.remarks, "v_end" in plan.inputs
    origin = log.checked.sample.header.origin
    returns = float(outcomes.least), float(outcomes.greatest)
    sample = join_samples(reduction.episodes.samples) if reduction.episodes.samples else None
    least, greatest = possible_returns(returns, census, request.bounds)
    reduced = reduction.reduced._replace(
        outcomes=outcomes._replace(least=least, greatest=greatest),
        cut_short=census.endings.outrunning(log.gamma) * (not continuing),
        longest=census.endings.longest,
    )
    reduced, findings, luck = check_propensities(log, reduced) if plan.weighted else (reduced, [], 0.0)
    concluded = [(plan, conclude(plan, reduced, log.gamma, _level(log)))]
    if len(suspects := np.flatnonzero(~concluded[0][1].facts.finite.all(1))) and log.checked.sample.given:
        for batch in log.checked.batches:  # NaN in the user's own scores is refused, with its place
            batch.check(names, suspects.tolist())
    if whole := tuple(each for each in agenda.estimators if each.whole):
        concluded.insert(0, _conclude_whole(whole, log, sample, reduced))
    estimates, first = concluded[-1][1].estimates, concluded[0][1].estimates
    by_name = {key: x | getattr(first, key) for key, x in vars(estimates).items() if isinstance(x, dict)}
    measured, leverage, facts = (_by_quantity(concluded, part) for part in ("measured", "leverage", "facts"))

    findings += [*remarks.findings, *reduction.broken]
    findings += [] if continuing else return_findings(returns, sample, request.bounds)
    if plan.weighted:
        findings += coverage_findings(measured, reduced, names, log.checked.sample.steps.has_propensities)
    if MODEL_GAP.name in measured:
        findings += model_findings(measured)
    if "log_marginal" in plan.inputs and census.longest > 1 and not remarks.whole_histories:
        findings.append(MARGINAL)
    return Evidence(
        names=names,
        origin=origin,
        gamma=request.task.gamma,
        confidence=request.confidence,
        question=request.question,
        continuing=continuing,
        assumed=request.assumed,
        episodes=census.episodes,
        steps=census.steps,
        units=census.units,
        outcomes=reduced.outcomes,
        needs={x.name: x.needs for each in agenda.estimators for x in (each, *each.components)},
        by_rules=replace(estimates, **by_name),
        measured=measured,
        leverage=leverage,
        facts=facts,
        headlines=agenda.first_headlines,
        factor=as_factor(reduction.pairing.products, census.units),
        gains=reduction.pairing.gains,
        findings=findings,
        read_notes=census.notes,
        notes=[
            *remarks.notes,
            *end_notes(census, continuing),
            *contradiction_notes(census),
            *[MOVING] * (request.question.anytime and origin.moving),
        ],
        seed=request.task.seed,
        returns=returns,
        luck=luck,
        weights=weight_diagnostics(reduced, sample, census.episodes, census.longest) if sample else {},
        sample=sample,
        shares={
            blend.name: {
                each.name: reduced.shares[blend.name][:, i] for i, each in enumerate(blend.components)
            }
            for blend in plan.blends
        },
        models=dict(remarks.details),
    )


def _level(log: ScoredLog) -> float:
    return log.request.question.level(log.request.confidence, log.census.units)


def _by_quantity(concluded: list[tuple[Plan, Conclusion]], part: str) -> dict:
    """One part of the conclusions by the name of the quantity, [K] each."""
    found: dict = {}
    for plan, conclusion in concluded:
        whole = getattr(conclusion, part)
        whole = jax.tree.map(partial(np.broadcast_to, shape=conclusion.measured.value.shape), whole)
        found |= {each.name: type(whole)(*(x[:, i] for x in whole)) for i, each in enumerate(plan.quantities)}
    return found


def _conclude_whole(
    whole: tuple[Estimator, ...], log: ScoredLog, sample: Sample | None, reduced: Reduced
) -> tuple[Plan, Conclusion]:
    """The estimators that see each episode as one step, with its last weight and its return."""
    assert sample is not None
    if len(sample.returns) < log.census.episodes:  # only the hosts' parts together are too large
        raise InputError(
            f"{whole[0].name!r} takes at most {budgets.KEPT_EPISODE_CELLS:,} candidates x episodes."
        )
    ones, weights = np.ones(len(sample.returns), int), sample.row_weights
    episodes = Episodes(sample.returns[:, None], ones, np.log(weights)[:, None], weights=weights)
    scores, plan = Scores(sample.log_weights[..., None]), Plan(whole, frozenset({"behavior_logp"}))
    more = reduce_plan(episodes, scores, log.gamma, plan, 1)
    outcomes = more.outcomes._replace(least=reduced.outcomes.least, greatest=reduced.outcomes.greatest)
    more = reduced._replace(totals=more.totals, moments=more.moments, outcomes=outcomes)
    return plan, conclude(plan, more, log.gamma, _level(log))
