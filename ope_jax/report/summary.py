"""A report as plain data. Every other form of it is drawn from this one."""

import math
from typing import Any

import numpy as np

from ope_jax import __version__
from ope_jax.core.findings import Verdict
from ope_jax.estimators.auxiliary import EXCESS_RATIO, LOGGED, MODEL_GAP
from ope_jax.estimators.importance import MEAN_WEIGHT
from ope_jax.inference import rules
from ope_jax.inference.diagnostics import QUANTILES
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.intervals import interval
from ope_jax.inference.selection import Difference, Selection
from ope_jax.report.decision import decision_on, selection_summary
from ope_jax.report.reasons import more_episodes, reasons
from ope_jax.report.wording import in_its_terms, quantity


@np.errstate(all="ignore")  # candidates with no number stay without one
def summarise(selection: Selection, brief: bool = False) -> dict[str, Any]:
    """`brief` leaves out what the text does not show: diagnostics, and all estimators but the headline."""
    evidence = selection.evidence
    gains, question = selection.gains(evidence.z), evidence.question
    return {
        "quantity": quantity(evidence),
        "unit": "row" if evidence.one_step else "episode",
        "version": __version__,
        "log": evidence.origin.log,
        "reward": evidence.origin.reward,
        "segment": evidence.origin.segment,
        "by": evidence.origin.by,
        "features": list(evidence.origin.features),
        "assumed": list(evidence.assumed),
        "gamma": evidence.gamma,
        "confidence": evidence.confidence,
        "minimize": question.minimize,
        "against": None if question.against is None else evidence.names[question.against],
        "anytime": question.anytime,
        "episodes": evidence.episodes,
        "steps": evidence.steps,
        "logged": None if evidence.continuing else plain(_logged(evidence)),
        "candidates": [plain(_candidate(selection, k, gains, brief)) for k in range(len(evidence.names))],
        "selection": plain(selection_summary(selection)),
        "notes": [*evidence.read_notes, *(in_its_terms(evidence, note) for note in evidence.notes)],
        "models": plain(evidence.models),
    }


def plain(data: Any) -> Any:
    """Built-in types only, with None where there is no number, as JSON needs."""
    if isinstance(data, float):
        return float(data) if math.isfinite(data) else None
    if isinstance(data, dict):
        return {key: plain(value) for key, value in data.items()}
    if isinstance(data, (list, tuple)):
        return [plain(value) for value in data]
    if isinstance(data, (np.ndarray, np.generic)):
        return data.tolist() if np.isfinite(data).all() else plain(data.tolist())
    return data


def _logged(evidence: Evidence) -> dict[str, Any]:
    found, bounded = evidence.measured[LOGGED.name].take(0), evidence.units > 1
    lower, upper = interval(found, evidence.z) if bounded else (None, None)
    facts = rules.Facts(*(x[0] for x in evidence.facts[LOGGED.name]))
    limits = [f.verdict for f in evidence.findings if f.about == "returns"]
    return {
        "value": found.value,
        "stderr": found.stderr if bounded else None,
        "lower": lower,
        "upper": upper,
        "verdict": str(Verdict(max([int(rules.grade(facts)), *limits]))),
    }


def _candidate(selection: Selection, k: int, gains: Difference, brief: bool) -> dict[str, Any]:
    evidence = selection.evidence
    headline = evidence.headlines[k]
    estimates = {
        name: _estimate(evidence, k, name) for name in ([headline] if brief else evidence.estimates.value)
    }
    entry = {
        "name": evidence.names[k],
        "estimator": headline,
        **{
            key: estimates[headline][key]
            for key in ("value", "stderr", "lower", "upper", "verdict", "reasons", "rests_on")
        },
        "ess": evidence.estimates.ess[k],
        "more_episodes": more_episodes(evidence, k),
        "simultaneous": _ends(selection.simultaneous[:, k]),
        "gain": {key: x[k] if selection.compared[k] else None for key, x in gains._asdict().items()},
        "decision": decision_on(selection, k),
        "estimates": estimates,
        "diagnostics": {} if brief else _diagnostics(evidence, k),
    }
    if evidence.guaranteed:
        # Wrong or rounded propensities void the guarantee; missing coverage only widens it.
        wrong = any(f.about == "weights" and f.candidate is None for f in evidence.findings_on(k, headline))
        weights = evidence.measured[MEAN_WEIGHT.name].take(k)
        inflated = weights.value - 1 > rules.WEIGHT_SIGMAS * weights.stderr + rules.WEIGHT_SLACK
        sound = not (wrong or inflated or np.isnan(evidence.estimates.ess[k]))
        methods = {
            name: _ends(ends[:, k] if sound else (None, None)) for name, ends in evidence.guaranteed.items()
        }
        entry["guaranteed"] = {**methods.pop("betting"), **methods}
    return entry


def _estimate(evidence: Evidence, k: int, name: str) -> dict[str, Any]:
    estimates = evidence.estimates
    verdict = Verdict(int(estimates.verdict[name][k]))
    numbered = verdict < Verdict.NO_OVERLAP
    entry: dict[str, Any] = {
        key: getattr(estimates, key)[name][k] if numbered else None
        for key in ("value", "stderr", "lower", "upper", "df")
    }
    entry.update(
        verdict=str(verdict),
        reasons=[in_its_terms(evidence, each) for each in reasons(evidence, k, name)],
        rests_on=evidence.rests_on(k, name),
    )
    if name in evidence.shares:
        entry["used"] = {
            component: shares[k] for component, shares in evidence.shares[name].items() if shares[k] > 0
        }
    if name in evidence.bootstrap and numbered:
        drawn = evidence.bootstrap[name][k]
        entry["bootstrap"] = {
            "percentile": _ends(drawn.percentile),
            "bca": _ends(drawn.bca),
            "empty": drawn.empty,
        }
    return entry


def _diagnostics(evidence: Evidence, k: int) -> dict[str, Any]:
    found = {name: values[k] for name, values in evidence.weights.items()}
    if found:
        found["weight_quantiles"] = dict(zip(map(str, QUANTILES), found["weight_quantiles"], strict=True))
        found["mean_weight"] = evidence.estimates.mean_weight[k]
    for probe in (EXCESS_RATIO, MODEL_GAP):
        if probe.name in evidence.measured and not np.isnan(evidence.estimates.ess[k]):
            measured = evidence.measured[probe.name]
            found[probe.name] = {"value": measured.value[k], "stderr": measured.stderr[k]}
    return found


def _ends(pair: Any) -> dict[str, Any]:
    return {"lower": pair[0], "upper": pair[1]}
