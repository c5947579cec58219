"""The estimate `model`: what the fitted models make of a candidate whose importance weights collapse."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ope_jax.core.arrays import Array
from ope_jax.core.findings import MODEL, Finding, Verdict
from ope_jax.inference import rules
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.rules import Facts
from ope_jax.inference.selection import Selection

LEAST_SHARE = 0.05
WIDEST = 0.15  # a usable standard error, in units of `ModelValues.scale`

RESTS_ON_MODEL = Finding(
    "Its weights say little, so this is the estimate of fitted models, with their error as far as the log shows it. "
    "Test it online before you deploy it.",
    Verdict.CAUTION,
    "guess",
    rests_on=MODEL,
)


class ModelValues(NamedTuple):
    """What one kind of model says of each candidate, [K]. NaN where it has nothing to say."""

    value: np.ndarray
    error: np.ndarray  # as a standard error, with the model's own error in it
    scale: float  # of what a policy could gain or lose


def with_model_estimate(evidence: Evidence, models: dict[str, ModelValues]) -> Evidence:
    """Each model counts by its precision. It leads where nothing is shown, and the weights are less sure than it."""
    z, usual = evidence.z, evidence.estimates
    lower, upper, verdict = (evidence.headline(x) for x in (usual.lower, usual.upper, usual.verdict))
    usable = verdict <= Verdict.CAUTION
    values = np.array([each.value for each in models.values()])
    errors = tested = np.array(
        [_tested(each, np.where(usable, [lower, upper], np.nan), z) for each in models.values()]
    )
    shares = _shares(np.where(np.isfinite(values), errors, np.nan))
    values, errors = (np.where(shares > 0, x, 0) for x in (values, errors))
    known = shares.any(0)
    value = np.where(shares.any(0), (shares * values).sum(0), np.nan)
    # Models of one log err together, so their errors are not averaged away. Their disagreement comes on top.
    stderr = np.sqrt((shares * errors).sum(0) ** 2 + (shares * (values - value) ** 2).sum(0))
    evidence = _with_estimate(evidence, value, stderr, z, dict(zip(models, shares, strict=True)))
    vague = np.flatnonzero(stderr > WIDEST * max(each.scale for each in models.values()))
    findings = [
        RESTS_ON_MODEL,
        *(_vague(k, dict(zip(models, values[:, k], strict=True)), shares[:, k]) for k in vague.tolist()),
    ]
    details = {
        name: {"value": each.value, "error": tested[i]} for i, (name, each) in enumerate(models.items())
    }
    evidence = replace(
        evidence, findings=evidence.findings + findings, models=evidence.models | {"values": details}
    )

    surer = (evidence.estimates.verdict[MODEL] <= Verdict.CAUTION) & (2 * z * stderr < upper - lower)
    leads = known & (surer | ~usable) & (evidence.estimates.verdict[MODEL] < Verdict.NO_OVERLAP)
    selection = Selection(evidence)
    leads[selection.better_than_logged] = False
    headlines = np.where(leads, MODEL, evidence.headlines).tolist()
    return replace(evidence, headlines=headlines, earned=selection.better_than_logged)


def _tested(model: ModelValues, intervals: np.ndarray, z: float) -> np.ndarray:
    """The model's errors, widened for every candidate by as much as it misses those that the weights can judge."""
    missed = np.maximum(intervals[0] - model.value, model.value - intervals[1]) - z * model.error
    missed = np.maximum(missed[np.isfinite(missed)], 0)
    return np.hypot(model.error, missed.mean() if len(missed) else 0)


def _shares(errors: np.ndarray) -> np.ndarray:
    precision = np.nan_to_num((np.fmin.reduce(errors + 1e-300) / (errors + 1e-300)) ** 2)
    precision[precision < LEAST_SHARE] = 0
    return np.nan_to_num(precision / precision.sum(0))


def _vague(k: int, values: dict[str, float], shares: np.ndarray) -> Finding:
    said = " and ".join(
        f"{value:.4g} by {name}" for (name, value), share in zip(values.items(), shares, strict=True) if share
    )
    reason = (
        f"The models are unsure of it ({said}). Log with a policy nearer to it, or with more exploration."
    )
    return Finding(reason, Verdict.UNRELIABLE, "guess", k)


def _with_estimate(
    evidence: Evidence, value: np.ndarray, stderr: np.ndarray, z: float, shares: dict[str, Array]
) -> Evidence:
    """With the entries that every estimator has."""
    endless = np.full(len(value), np.inf)
    facts = Facts(endless, np.array(evidence.units), finite=np.isfinite(value))
    own = {
        "value": value,
        "stderr": stderr,
        "lower": value - z * stderr,
        "upper": value + z * stderr,
        "verdict": rules.grade(facts),
        "df": endless,
    }
    return replace(
        evidence,
        by_rules=replace(
            evidence.by_rules, **{key: getattr(evidence.by_rules, key) | {MODEL: x} for key, x in own.items()}
        ),
        facts=evidence.facts | {MODEL: Facts(*(np.broadcast_to(x, value.shape) for x in facts))},
        needs=evidence.needs | dict.fromkeys([MODEL], ()),
        shares=evidence.shares | {MODEL: shares},
    )
