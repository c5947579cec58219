"""Checks of the propensities, logged or estimated, on the log's counts and a sample of its episodes."""

from dataclasses import replace

import numpy as np

from ope_jax.core import budgets
from ope_jax.core.findings import Finding
from ope_jax.evaluation.propensity_bias import check_balance
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.evaluation.support_gaps import counted_gaps, gap_findings, unserved_gaps
from ope_jax.inference.action_counts import refuted_propensities, rounding_error
from ope_jax.inference.estimates import Reduced
from ope_jax.models.features import input_width

ROUNDED_STEPS = 512


def check_propensities(log: ScoredLog, reduced: Reduced) -> tuple[Reduced, list[Finding], float]:
    """Whether they are wrong, rounded or leave gaps; and the luck that estimating them takes out (see `Balance`)."""
    counts, logged = log.census.actions, log.checked.sample.steps.has_propensities
    sample, findings, luck = replace(log.checked.sample, scoring=log.models.scoring), [], 0.0
    cells = log.count + (0 if sample.given else sample.scoring.choices or 0)
    some = sample.random_part(min(budgets.GAP_STEPS if counts else ROUNDED_STEPS, budgets.GAP_CELLS // cells))
    if logged:
        behavior = np.asarray(some.steps.behavior_logp)[:ROUNDED_STEPS]
        rounding = rounding_error(behavior[None], behavior)
        if some.given:  # whole distributions are normalised, which undoes their rounding
            rounding = rounding + rounding_error(some.scores.logp[:, :ROUNDED_STEPS], behavior)
        reduced = reduced._replace(weight_slack=np.expm1(rounding * log.census.steps / log.census.episodes))
        findings += refuted_propensities(counts) if counts else []
    else:
        cells = log.count + input_width(sample.steps.observations)
        many = log.models.behavior.annotate(sample.random_part(max(budgets.BALANCE_CELLS // cells, 1)))
        bias, luck = check_balance(many, log.request.task.gamma)
        reduced = reduced._replace(imbalance=bias, model_error=log.models.remarks.weight_error)
    if counts is None or some.steps.behavior_probs is not None:
        return reduced, findings, luck
    gaps = [*counted_gaps(counts, logged, sample.header.origin), *(() if logged else unserved_gaps(sample))]
    chances, more = gap_findings(gaps, some, log.census.episodes)
    if chances.any():
        reduced = reduced._replace(
            uncovered=np.maximum(chances, 0 if reduced.uncovered is None else reduced.uncovered)
        )
    return reduced, findings + more, luck
