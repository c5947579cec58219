"""From a reduced log to the evidence for a report."""

from dataclasses import replace

import numpy as np

from ope_jax.core.candidates import Scores
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError
from ope_jax.core.verdict import Finding
from ope_jax.engine import assumptions
from ope_jax.engine.estimate import estimate_plan
from ope_jax.engine.scored import ScoredLog
from ope_jax.engine.tally import SAMPLE_CELLS, Tally
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.plan import Plan
from ope_jax.estimators.probes import MODEL_GAP
from ope_jax.inference import diagnostics
from ope_jax.inference.estimates import Estimates, Reduced, conclude, measure
from ope_jax.inference.evidence import Evidence, Probe, Sample, join_samples


def gather_evidence(
    log: ScoredLog,
    plan: Plan,
    chosen: tuple[Estimator, ...],
    reduced: Reduced,
    tally: Tally,
    names: list[str],
    headlines: list[str],
    confidence: float,
    continuing: bool,
) -> Evidence:
    survey = log.survey
    measured = measure(plan, reduced, log.gamma)
    log.check_scores(np.flatnonzero(~measured.finite.all(1)), names)
    probes = {each.name: Probe(*(x[:, i] for x in measured[:4])) for i, each in enumerate(plan.quantities)}
    notes, findings = assumptions.end_findings(survey, float(log.gamma), continuing)
    findings += [*log.scorer.findings, *assumptions.return_findings(tally.returns, continuing)]
    findings += _probe_findings(plan, probes, reduced)
    sample = join_samples(tally.samples) if tally.samples else None
    estimates = conclude(plan, reduced, log.gamma, confidence)
    whole = tuple(each for each in chosen if each.whole)
    if whole:
        estimates = _with_whole(estimates, whole, log, sample, reduced, confidence, continuing)
    shares = {
        blend.name: {rung.name: reduced.shares[blend.name][:, i] for i, rung in enumerate(blend.rungs)}
        for blend in plan.blends
    }
    return Evidence(
        names=names,
        gamma=float(log.gamma),
        confidence=confidence,
        continuing=continuing,
        episodes=survey.episodes,
        steps=survey.steps,
        units=survey.units,
        estimates=diagnostics.apply_findings(estimates, chosen, findings, shares),
        headlines=headlines,
        probes=probes,
        covariance=tally.products * survey.units / max(survey.units - 1, 1),
        gain=tally.gain,
        findings=findings,
        notes=[*log.notes, *log.scorer.notes, *notes, *assumptions.contradiction_notes(survey)],
        seed=log.options.seed,
        returns=tally.returns,
        weights=diagnostics.weight_diagnostics(reduced, sample, survey.episodes, survey.longest)
        if sample
        else {},
        sample=sample,
        shares=shares,
        models=log.scorer.details,
    )


def _probe_findings(plan: Plan, probes: dict[str, Probe], reduced: Reduced) -> list[Finding]:
    if not plan.weighted:
        return []
    by_model = diagnostics.model_findings(probes) if MODEL_GAP.name in probes else []
    return [*diagnostics.coverage_findings(probes, reduced), *by_model]


def _with_whole(
    estimates: Estimates,
    whole: tuple[Estimator, ...],
    log: ScoredLog,
    sample: Sample | None,
    reduced: Reduced,
    confidence: float,
    continuing: bool,
) -> Estimates:
    """Add the estimators that see each episode as one step, with its last weight and its return."""
    assert sample is not None
    if continuing or log.clustered or len(sample.returns) < log.survey.episodes:
        raise InputError(
            f"{whole[0].name!r} needs every episode's own weight and return: no clusters, no continuing value, "
            f"and at most {SAMPLE_CELLS:,} candidates x episodes."
        )
    ones = np.ones(len(sample.returns), int)
    episodes = Episodes(
        sample.returns[:, None], ones, np.log(sample.row_weights)[:, None], weights=sample.row_weights
    )
    uncovered = None if reduced.uncovered is None else reduced.uncovered[:, None] * ones
    scores = Scores(sample.log_weights[..., None], uncovered=uncovered)
    more = estimate_plan(episodes, scores, log.gamma, Plan(whole, weighted=True), confidence, 1)
    by_name = {
        name: {**x, **getattr(more, name)} for name, x in vars(estimates).items() if isinstance(x, dict)
    }
    return replace(estimates, **by_name)
