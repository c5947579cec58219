"""Why a candidate got its verdict, and what to do next, in plain words."""

import numpy as np

from ope_jax.core.verdict import Verdict
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import MEAN_WEIGHT
from ope_jax.estimators.registry import ESTIMATORS
from ope_jax.inference import planning, verdicts
from ope_jax.inference.diagnostics import concerns
from ope_jax.inference.evidence import Evidence

NEARER = " Log more episodes, or log with a policy nearer to it."


def reasons(evidence: Evidence, k: int, name: str) -> list[str]:
    """For candidate `k` under the estimator `name`, the gravest first."""
    estimator = ESTIMATORS[name]
    found = [
        (f.verdict, f.reason) for f in evidence.findings_on(k) if concerns(f, estimator, evidence.shares, k)
    ]
    explained = any(verdict == Verdict.UNSUPPORTED for verdict, _ in found)
    if evidence.estimates.verdict[name][k] != Verdict.RELIABLE and not explained:
        found += _from_numbers(evidence, k, estimator)
    found += _range_reasons(evidence, k, name)
    ordered = list(dict.fromkeys(reason for _, reason in sorted(found, key=lambda pair: -pair[0])))
    advised = [i for i, reason in enumerate(ordered) if reason.endswith(NEARER)]
    return [reason.removesuffix(NEARER) if i in advised[1:] else reason for i, reason in enumerate(ordered)]


def more_episodes(evidence: Evidence, k: int) -> int | None:
    """To make the headline reliable, if a thin spread is all that stands in the way."""
    estimator = ESTIMATORS[evidence.headlines[k]]
    if evidence.estimates.verdict[estimator.name][k] != Verdict.CAUTION:
        return None
    limited = any(f.verdict and concerns(f, estimator, evidence.shares, k) for f in evidence.findings_on(k))
    if (
        limited
        or estimator.best
        or _weight_reasons(evidence, k, estimator)
        or _is_flat(evidence, k, estimator.name)
    ):
        return None
    return planning.episodes_to_reliable(evidence.episodes, float(evidence.estimates.df[estimator.name][k]))


def _from_numbers(evidence: Evidence, k: int, estimator: Estimator) -> list[tuple[Verdict, str]]:
    found = _weight_reasons(evidence, k, estimator)
    if any(verdict >= Verdict.NO_OVERLAP for verdict, _ in found):
        return found
    if any(rung.best for rung in _rungs_in_use(evidence, k, estimator)):
        found.append((Verdict.CAUTION, "It rests on the Q-model, whose own error the interval leaves out."))
    return found + _spread_reasons(evidence, k, estimator.name)


def _rungs_in_use(evidence: Evidence, k: int, estimator: Estimator) -> list[Estimator]:
    shares = evidence.shares.get(estimator.name)
    return [estimator, *(rung for rung in estimator.rungs if shares and shares[rung.name][k] > 0)]


def _weight_reasons(evidence: Evidence, k: int, estimator: Estimator) -> list[tuple[Verdict, str]]:
    checks = {rung.check for rung in _rungs_in_use(evidence, k, estimator) if rung.check}
    if not checks:
        return []
    found = []
    uncovered = evidence.weights["uncovered"][k] if "uncovered" in evidence.weights else 0
    if uncovered > verdicts.UNCOVERED_CAUTION:
        reason = (
            f"In about {100 * uncovered:.2g}% of episodes it would take an action that the logging policy never "
            "takes there, so the log cannot show what follows. Restrict it to logged actions, or log with a "
            "policy that tries them."
        )
        found.append((Verdict(int(verdicts.coverage_verdict(np.asarray(uncovered)))), reason))
    verdict = evidence.estimates.verdict[estimator.name][k]
    if verdict == Verdict.UNSUPPORTED and uncovered <= verdicts.UNCOVERED_UNSUPPORTED:
        reason = "It takes a logged action of behaviour probability 0 (the notes say where). Check the propensities."
        return [*found, (Verdict.UNSUPPORTED, reason)]
    if verdict == Verdict.NO_OVERLAP:
        reason = (
            "No logged episode follows it to the end, so there is nothing to weight. Log with a policy nearer "
            "to it, or give observations so that a Q-model can be fitted."
        )
        return [*found, (Verdict.NO_OVERLAP, reason)]
    for check in sorted(checks, key=lambda each: each.name):
        probe = evidence.probes[check.name]
        if np.isfinite(probe.value[k]) and not verdicts.weights_balance(probe.value[k], probe.stderr[k]):
            which = "weights" if check is MEAN_WEIGHT else "marginal weights"
            low, high = (
                f"the log lacks the episodes typical of it.{NEARER}",
                "check the probabilities on both sides.",
            )
            cause = low if probe.value[k] < 1 else high
            found.append((Verdict.UNRELIABLE, f"Its {which} average {probe.value[k]:.3g}, not 1: {cause}"))
        elif verdicts.weights_collapse(probe.value[k], probe.stderr[k]):
            found.append(
                (Verdict.UNRELIABLE, f"Two or three episodes hold nearly all of its weight.{NEARER}")
            )
    return found


def _range_reasons(evidence: Evidence, k: int, name: str) -> list[tuple[Verdict, str]]:
    (least, greatest), value = evidence.returns, evidence.estimates.value[name][k]
    outside = max(least - value, value - greatest) > 1e-5 * abs(value)
    if not outside or evidence.continuing or evidence.estimates.verdict[name][k] >= Verdict.NO_OVERLAP:
        return []
    reason = (
        f"It lies outside the range of the logged returns, [{least:.4g}, {greatest:.4g}]. Weights and model "
        "corrections can do that; it is not clipped, which would bias it."
    )
    return [(Verdict.RELIABLE, reason)]


def _is_flat(evidence: Evidence, k: int, name: str) -> bool:
    return bool(
        verdicts.is_flat(
            evidence.estimates.value[name][k], evidence.estimates.stderr[name][k], evidence.units
        )
    )


def _spread_reasons(evidence: Evidence, k: int, name: str) -> list[tuple[Verdict, str]]:
    df = float(evidence.estimates.df[name][k])
    if np.isnan(evidence.estimates.value[name][k]):
        return [(Verdict.UNRELIABLE, "It has no number: its scores are not finite, or its weights overflow.")]
    if evidence.units < 2:
        return [(Verdict.UNRELIABLE, "One episode or cluster gives no measure of spread. Log more.")]
    if _is_flat(evidence, k, name):
        return [
            (
                Verdict.CAUTION,
                "Every episode gives the same estimate, so the interval has no spread to go on.",
            )
        ]
    if df >= verdicts.RELIABLE_DF:
        return []
    reason = (
        f"Its interval rests on only about {max(df // 1, 1):.0f} of the episodes "
        f"({verdicts.RELIABLE_DF:.0f} are needed): a few large weights or rewards dominate.{NEARER}"
    )
    return [(Verdict.CAUTION if df >= verdicts.CAUTION_DF else Verdict.UNRELIABLE, reason)]
