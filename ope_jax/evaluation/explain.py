"""From a reduced log to the evidence for a report."""

from dataclasses import replace

import jax
import numpy as np

from ope_jax.candidates.scores import Scores
from ope_jax.core import endings as censoring
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.findings import COMPLETE_STATE, unassumed
from ope_jax.estimators.auxiliary import MODEL_GAP
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.plan import Plan
from ope_jax.evaluation import return_range as assumptions
from ope_jax.evaluation.episode_summaries import SAMPLE_CELLS
from ope_jax.evaluation.propensity_checks import check_actions, check_estimated
from ope_jax.evaluation.reduction import Passes
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.inference import diagnostics
from ope_jax.inference.estimates import Conclusion, Reduced, conclude
from ope_jax.inference.evidence import Evidence, Sample, join_samples
from ope_jax.pure.estimate import reduce_plan

MARGINAL = unassumed(
    COMPLETE_STATE, "It weights each step by its state alone, whatever led there", "marginal"
)


def gather_evidence(
    log: ScoredLog,
    plan: Plan,
    chosen: tuple[Estimator, ...],
    passes: Passes,
    declared: assumptions.Declared,
    *,
    names: list[str],
    headlines: list[str],
    confidence: float,
    assumed: tuple[str, ...],
) -> Evidence:
    census, tally, continuing = log.census, passes.tally, "v_end" in plan.inputs
    returns = float(tally.outcomes.least), float(tally.outcomes.greatest)
    sample = join_samples(tally.samples) if tally.samples else None
    possible = assumptions.possible_returns(returns, census, declared)
    share, longest = censoring.cut_short(census.ends, log.gamma, census.episodes)
    reduced = passes.reduced._replace(
        outcomes=tally.outcomes._replace(least=possible[0], greatest=possible[1]),
        cut_short=share * (not continuing),
        longest=longest,
    )
    reduced, findings = check_actions(log, reduced) if plan.weighted else (reduced, [])
    luck = 0.0
    if propensities := log.scorer.propensities:
        imbalance, luck = check_estimated(log, propensities)
        reduced = reduced._replace(imbalance=imbalance, model_error=propensities.error)
    concluded = [(plan, conclude(plan, reduced, log.gamma, confidence))]
    log.check_scores(np.flatnonzero(~concluded[0][1].facts.finite.all(1)), names)
    if whole := tuple(each for each in chosen if each.whole):
        concluded.insert(0, _conclude_whole(whole, log, sample, reduced, confidence, continuing))
    estimates = concluded[-1][1].estimates
    by_name = {
        key: x | getattr(concluded[0][1].estimates, key)
        for key, x in vars(estimates).items()
        if isinstance(x, dict)
    }
    measured, leverage, facts = (_by_quantity(concluded, part) for part in ("measured", "leverage", "facts"))

    findings += log.scorer.findings + (
        [] if continuing else assumptions.return_findings(returns, sample, declared)
    )
    if plan.weighted:
        findings += diagnostics.coverage_findings(measured, reduced, names, log.logged_propensities)
    if MODEL_GAP.name in measured:
        findings += diagnostics.model_findings(measured)
    if "log_marginal" in plan.inputs and census.longest > 1 and not log.scorer.whole_histories:
        findings.append(MARGINAL)
    notes = [*assumptions.end_notes(census, continuing), *assumptions.contradiction_notes(census)]
    return Evidence(
        names=names,
        origin=log.origin,
        gamma=float(log.gamma),
        confidence=confidence,
        continuing=continuing,
        assumed=assumed,
        episodes=census.episodes,
        steps=census.steps,
        units=census.units,
        outcomes=reduced.outcomes,
        by_rules=replace(estimates, **by_name),
        measured=measured,
        leverage=leverage,
        facts=facts,
        headlines=headlines,
        covariance=passes.pairing.covariance(census.units),
        gains=passes.pairing.gains,
        findings=findings,
        notes=[*log.notes, *log.scorer.notes, *notes],
        seed=log.options.seed,
        returns=returns,
        luck=luck,
        weights=diagnostics.weight_diagnostics(reduced, sample, census.episodes, census.longest)
        if sample
        else {},
        sample=sample,
        shares={
            blend.name: {
                component.name: reduced.shares[blend.name][:, i]
                for i, component in enumerate(blend.components)
            }
            for blend in plan.blends
        },
        models=log.scorer.details,
    )


def _by_quantity(concluded: list[tuple[Plan, Conclusion]], part: str) -> dict:
    """One part of the conclusions by the name of the quantity, [K] each."""
    found: dict = {}
    for plan, conclusion in concluded:
        whole = getattr(conclusion, part)
        whole = jax.tree.map(
            lambda x, shape=conclusion.measured.value.shape: np.broadcast_to(x, shape), whole
        )
        found |= {each.name: type(whole)(*(x[:, i] for x in whole)) for i, each in enumerate(plan.quantities)}
    return found


def _conclude_whole(
    whole: tuple[Estimator, ...],
    log: ScoredLog,
    sample: Sample | None,
    reduced: Reduced,
    confidence: float,
    continuing: bool,
) -> tuple[Plan, Conclusion]:
    """The estimators that see each episode as one step, with its last weight and its return."""
    assert sample is not None
    if continuing or log.clustered or len(sample.returns) < log.census.episodes:
        raise InputError(
            f"{whole[0].name!r} needs every episode's own weight and return: no clusters, no continuing value, "
            f"and at most {SAMPLE_CELLS:,} candidates x episodes."
        )
    ones = np.ones(len(sample.returns), int)
    episodes = Episodes(
        sample.returns[:, None], ones, np.log(sample.row_weights)[:, None], weights=sample.row_weights
    )
    scores, plan = Scores(sample.log_weights[..., None]), Plan(whole, frozenset({"behavior_logp"}))
    more = reduce_plan(episodes, scores, log.gamma, plan, 1)
    extremes = {end: getattr(reduced.outcomes, end) for end in ("least", "greatest")}
    more = reduced._replace(
        totals=more.totals, moments=more.moments, outcomes=more.outcomes._replace(**extremes)
    )
    return plan, conclude(plan, more, log.gamma, confidence)
