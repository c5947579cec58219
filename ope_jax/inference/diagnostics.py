"""What the weights and probes say about each candidate, and the findings that follow."""

from statistics import NormalDist
from typing import Any

import numpy as np

from ope_jax.core.blockwise import in_cache
from ope_jax.core.findings import Finding, Verdict
from ope_jax.estimators.auxiliary import EXCESS_RATIO, MODEL_GAP
from ope_jax.estimators.importance import LAST, STEP
from ope_jax.estimators.log_weights import is_infinite
from ope_jax.estimators.reduction import episode_count
from ope_jax.inference.estimates import Reduced, effective_size
from ope_jax.inference.evidence import Sample
from ope_jax.inference.intervals import Measured, interval
from ope_jax.inference.rules import RELIABLE_DF, RESTRICT, UNCOVERED_UNSUPPORTED, WEIGHT_SLACK

QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95, 0.99)
COVERAGE_SIGMAS = 4.0  # a false alarm here condemns a sound candidate, and there may be hundreds
MODEL_SIGMAS = 3.0
FALSE_ALARMS = 2e-4


def weight_diagnostics(reduced: Reduced, sample: Sample, episodes: int, longest: int) -> dict[str, Any]:
    """[K, ...] each. A row's weight is included, relative to the mean row weight."""
    last = reduced.totals[LAST.name]
    log_mean_row = np.log(episode_count(reduced.totals) / episodes)
    logs = sample.log_weights
    ranks = np.ceil(np.array(QUANTILES) * logs.shape[1]).astype(int) - 1
    quantiles = in_cache(lambda k: np.sort(logs[k], 1)[:, ranks].T, logs.shape).T
    found = {
        "max_weight": np.exp(last.shift[:, 0] - log_mean_row),
        "max_weight_share": 1 / last.weight[:, 0],
        "weight_quantiles": np.exp(quantiles - log_mean_row[:, None]),
        "ess_by_step": effective_size(reduced.totals[STEP.name])[:, :longest],
    }
    infinite = is_infinite(last.shift[:, 0])
    for values in found.values():
        values[infinite] = np.nan
    return found if reduced.uncovered is None else {**found, "uncovered": reduced.uncovered}


def _side(probe: Measured, slack: float | np.ndarray, sigmas: float) -> np.ndarray:
    """[K] -1 or 1 where the probe is clearly below or above 0, else 0."""
    lower, upper = interval(probe._replace(below=np.zeros(()), above=np.zeros(())), sigmas)
    return np.asarray(lower > slack, int) - np.asarray(upper < -slack)


def coverage_findings(
    auxiliary: dict[str, Measured], reduced: Reduced, names: list[str], logged: bool
) -> list[Finding]:
    """Missing coverage and wrong propensities, from the ratios of single steps."""
    excess, slack = auxiliary[EXCESS_RATIO.name], WEIGHT_SLACK + np.log1p(reduced.weight_slack)
    side = _side(excess, slack, COVERAGE_SIGMAS) * (reduced.units >= RELIABLE_DF)
    # One alarm on the high side condemns every candidate, so it allows for their number.
    strict = max(COVERAGE_SIGMAS, NormalDist().inv_cdf(1 - FALSE_ALARMS / len(names)))
    side = np.minimum(side, np.maximum(_side(excess, slack, strict), 0))
    side[is_infinite(reduced.totals[LAST.name].shift[:, 0])] = 0
    if reduced.uncovered is not None:
        side[(side < 0) & (reduced.uncovered > UNCOVERED_UNSUPPORTED)] = 0  # a rule says so already
    rounded = np.broadcast_to(reduced.weight_slack, side.shape)
    findings = [
        Finding(
            f"Coverage is missing: about {-excess.value[k]:.2g} times an episode it would take an action that "
            f"the logging policy never, or almost never, takes there. {RESTRICT}"
            + " Or, if the probabilities were rounded, give them more digits."
            * bool(rounded[k]),
            Verdict.UNRELIABLE,
            "weights",
            k,
        )
        for k in np.flatnonzero(side < 0).tolist()
    ]
    if (side > 0).any():  # no candidate's ratios can be too large if the propensities are right
        k = np.where(side > 0, excess.value, 0).argmax()
        advice = (
            "Check that they are those of the policy that chose the actions, and that the probabilities "
            f"of {names[k]} are of the logged actions."
            if logged
            else "Log the true ones."
        )
        reason = (
            f"The {'logged' if logged else 'estimated'} propensities look wrong: the ratios of {names[k]} exceed 1 "
            f"by {excess.value[k]:.2g} an episode, where they should average 1. {advice}"
        )
        findings.append(Finding(reason, Verdict.UNRELIABLE, "weights"))
    return findings


def model_findings(auxiliary: dict[str, Measured]) -> list[Finding]:
    """Where the weighted residuals show the direct method to be off."""
    gap = auxiliary[MODEL_GAP.name]
    slack = 1e-4 * np.abs(auxiliary["dm"].value) if "dm" in auxiliary else 0
    return [
        Finding(
            f"The direct method is off by about {-gap.value[k]:+.3g}, going by the weighted estimates. "
            "Use a doubly robust estimate.",
            Verdict.UNRELIABLE,
            "dm",
            int(k),
        )
        for k in np.flatnonzero((_side(gap, slack, MODEL_SIGMAS) != 0) & (gap.df >= RELIABLE_DF))
    ]
