"""Checks of the propensities, logged or estimated, on the log's counts and a sample of its episodes."""

import numpy as np

from ope_jax.core.findings import Finding
from ope_jax.evaluation import support_gaps as support
from ope_jax.evaluation.propensity_balance import Balance, check_balance
from ope_jax.evaluation.scoring import ScoredLog
from ope_jax.inference.action_counts import refuted_propensities, rounding_error
from ope_jax.inference.estimates import Reduced
from ope_jax.models.features import input_width
from ope_jax.models.logged import with_logged_propensities
from ope_jax.models.propensities import Propensities

PROBED_STEPS, PROBED_CELLS = 2**14, 2**21  # of the sample on which candidates are checked against gaps
ROUNDED_STEPS = 512
BALANCED_CELLS = 2**24


def check_actions(log: ScoredLog, reduced: Reduced) -> tuple[Reduced, list[Finding]]:
    """What the logged actions and propensities say: whether those are wrong, rounded, or leave gaps."""
    counts, logged, sample = log.census.actions, log.logged_propensities, log.sample
    cells = log.count + ((log.scorer.chooser and log.scorer.chooser.choices) or 0)
    some = sample.random_part(min(PROBED_STEPS if counts else ROUNDED_STEPS, PROBED_CELLS // cells))
    steps, findings = with_logged_propensities(some.steps), []
    if logged:
        behavior = np.asarray(steps.behavior_logp)[:ROUNDED_STEPS]
        rounding = rounding_error(behavior[None], behavior)
        if log.scorer.chooser is None:  # whole distributions are normalised, which undoes their rounding
            rounding = rounding + rounding_error(some.candidates.logp[:, :ROUNDED_STEPS], behavior)
        reduced = reduced._replace(weight_slack=np.expm1(rounding * log.census.steps / log.census.episodes))
        findings += refuted_propensities(counts) if counts else []
    if counts is None or steps.behavior_probs is not None:
        return reduced, findings
    gaps = [*support.counted_gaps(counts, logged, log.origin)]
    gaps += [] if logged else support.unserved_gaps(sample.steps, log.origin)
    chances, more = support.gap_findings(
        gaps, steps, some.candidates, log.scorer.chooser, log.census.episodes, log.origin
    )
    if chances.any():
        reduced = reduced._replace(
            uncovered=np.maximum(chances, 0 if reduced.uncovered is None else reduced.uncovered)
        )
    return reduced, findings + more


def check_estimated(log: ScoredLog, propensities: Propensities) -> Balance:
    scorer = log.scorer
    cells = log.count + input_width(log.sample.steps.observations)
    some = log.sample.random_part(max(BALANCED_CELLS // cells, 1))
    scores = some.candidates if scorer.chooser is None else scorer.chooser.scores(some.steps, some.candidates)
    return check_balance(
        scorer.with_propensities(some.steps), scores.logp, propensities.choices, float(log.gamma)
    )
