"""What the weights and probes say about each candidate, and the findings that follow."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from ope_jax.core.reduction import episode_count
from ope_jax.core.verdict import Finding, Verdict
from ope_jax.core.weights import is_infinite
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import LAST, STEP
from ope_jax.estimators.probes import EXCESS_RATIO, MODEL_GAP
from ope_jax.inference.estimates import Estimates, Reduced, effective_size
from ope_jax.inference.evidence import Probe, Sample, Shares
from ope_jax.inference.intervals import interval
from ope_jax.inference.verdicts import RELIABLE_DF, UNCOVERED_UNSUPPORTED, WEIGHT_SLACK

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
COVERAGE_SIGMAS = 4.0  # a false alarm here condemns a sound candidate, and there may be hundreds
MODEL_SIGMAS = 3.0


def weight_diagnostics(reduced: Reduced, sample: Sample, episodes: int, longest: int) -> dict[str, Any]:
    """[K, ...] each. A row's weight is included, relative to the mean row weight."""
    last = reduced.totals[LAST.name]
    log_mean_row = np.log(episode_count(reduced.totals) / episodes)
    ordered = np.sort(sample.log_weights, 1)
    ranks = np.ceil(np.array(QUANTILES) * ordered.shape[1]).astype(int) - 1
    found = {
        "max_weight": np.exp(last.shift[:, 0] - log_mean_row),
        "max_weight_share": 1 / last.weight[:, 0],
        "weight_quantiles": np.exp(ordered[:, ranks] - log_mean_row[:, None]),
        "ess_by_step": effective_size(reduced.totals[STEP.name])[:, :longest],
    }
    infinite = is_infinite(last.shift[:, 0])
    for values in found.values():
        values[infinite] = np.nan
    return found if reduced.uncovered is None else {**found, "uncovered": reduced.uncovered}


def _side(probe: Probe, slack: float | np.ndarray, sigmas: float) -> np.ndarray:
    """[K] -1 or 1 where the probe is clearly below or above 0, else 0."""
    lower, upper = interval(probe.value, probe.stderr, probe.df, probe.skew, sigmas)
    return (lower > slack).astype(int) - (upper < -slack)


def coverage_findings(probes: dict[str, Probe], reduced: Reduced) -> list[Finding]:
    """Missing coverage and wrong propensities, from the ratios of single steps."""
    findings = []
    excess, uncovered = probes[EXCESS_RATIO.name], reduced.uncovered
    infinite = is_infinite(reduced.totals[LAST.name].shift[:, 0])
    for k, side in enumerate(_side(excess, WEIGHT_SLACK, COVERAGE_SIGMAS) * (reduced.units >= RELIABLE_DF)):
        if uncovered is not None and uncovered[k] > UNCOVERED_UNSUPPORTED:
            reason = "The model has no data on those actions either."
            findings.append(Finding(reason, Verdict.UNRELIABLE, "dm", k))
        elif side < 0:
            reason = (
                f"Coverage is missing: about {-excess.value[k]:.2g} times an episode it would take an action that "
                "the logging policy never, or almost never, takes there. Restrict it to logged actions, or log "
                "with a policy that tries them."
            )
            findings.append(Finding(reason, Verdict.UNRELIABLE, "all", k))
        elif side > 0 and not infinite[k]:
            reason = (
                f"Its ratios are too large to come from this log (they exceed 1 by {excess.value[k]:.2g} an "
                "episode). Check that the propensities are those of the policy that chose the actions, and that "
                "the candidate's probabilities are of the logged actions."
            )
            findings.append(Finding(reason, Verdict.UNRELIABLE, "weights", k))
    return findings


def model_findings(probes: dict[str, Probe]) -> list[Finding]:
    """Where the weighted residuals show the direct method to be off."""
    gap = probes[MODEL_GAP.name]
    slack = 1e-4 * np.abs(probes["dm"].value) if "dm" in probes else 0
    return [
        Finding(
            f"The direct method is off by about {-gap.value[k]:+.3g}, going by the weighted estimates. "
            "Do not use dm alone; the observations may hide part of the state.",
            Verdict.UNRELIABLE,
            "dm",
            int(k),
        )
        for k in np.flatnonzero((_side(gap, slack, MODEL_SIGMAS) != 0) & (gap.df >= RELIABLE_DF))
    ]


def concerns(finding: Finding, estimator: Estimator, shares: Shares, k: int | slice) -> bool | np.ndarray:
    """Whether the finding limits this estimator, for the candidates `k`."""
    if finding.about == "marginal" and estimator.blend:  # only where such a rung is in use
        rungs = [rung.name for rung in estimator.rungs if "log_marginal" in rung.needs]
        return np.any([shares[estimator.name][name][k] > 0 for name in rungs], 0)
    weighted, modelled, marginal = (
        need in estimator.needs for need in ("behavior_logp", "q", "log_marginal")
    )
    about = {"all": True, "weights": weighted, "model": modelled, "marginal": marginal, "dm": not weighted}
    return about[finding.about]


def apply_findings(
    estimates: Estimates, estimators: Iterable[Estimator], findings: list[Finding], shares: Shares
) -> Estimates:
    verdicts = {name: codes.copy() for name, codes in estimates.verdict.items()}
    for estimator in estimators:
        codes = verdicts[estimator.name]
        for finding in findings:
            k = slice(None) if finding.candidate is None else finding.candidate
            codes[k] = np.maximum(codes[k], concerns(finding, estimator, shares, k) * int(finding.verdict))
    return replace(estimates, verdict=verdicts)
