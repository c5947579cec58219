"""From the kernel's sums to values, intervals and verdicts."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ope_jax.core.arrays import Array, divide, namespace
from ope_jax.core.moments import Moments
from ope_jax.core.reduction import Sums, Totals
from ope_jax.core.verdict import Verdict
from ope_jax.core.weights import is_infinite
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import LAST, MEAN_WEIGHT
from ope_jax.estimators.plan import Plan, scaled_value_of
from ope_jax.inference import intervals, verdicts


class Reduced(NamedTuple):
    """A whole log reduced, with any leading axes for candidates."""

    totals: Totals
    shares: dict[str, Array]  # of each blend, [..., R]
    moments: Moments  # [..., quantities]
    units: Array  # independent episodes or clusters
    uncovered: Array | None = None
    cut_short: Array = False  # many episodes run on past all that is logged


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Estimates:
    """Results by estimator name, [K] each. `verdict` holds codes of `Verdict`."""

    value: dict[str, Array]
    stderr: dict[str, Array]
    lower: dict[str, Array]
    upper: dict[str, Array]
    verdict: dict[str, Array]
    df: dict[str, Array]  # about how many episodes the standard error rests on
    ess: Array  # effective sample size of the last weights; NaN without propensities
    mean_weight: Array  # near 1 when the log covers the candidate


class Measured(NamedTuple):
    """[..., quantities], in the order of `Plan.quantities`. Not `finite`: overflowed, or NaN came in."""

    value: Array
    stderr: Array
    df: Array
    skew: Array
    finite: Array


def measure(plan: Plan, reduced: Reduced, gamma: Array) -> Measured:
    xp = namespace(reduced)
    scaled = [scaled_value_of(each, reduced.totals, reduced.shares, gamma) for each in plan.quantities]
    value, log_scale = (xp.stack(each, -1) for each in zip(*scaled, strict=True))
    limit = float(np.log(np.finfo(value.dtype).max)) - 1
    scale = xp.exp(xp.minimum(log_scale, limit))
    value, stderr = value * scale, intervals.standard_error(reduced.moments, reduced.units) * scale
    finite = (log_scale < limit) & xp.isfinite(value) & xp.isfinite(stderr)
    df, skew = intervals.degrees_of_freedom(reduced.moments), intervals.skewness(reduced.moments)
    return Measured(value, stderr, df, skew, finite)


def effective_size(sums: Sums) -> Array:
    """[..., C] (sum w)^2 / sum w^2."""
    return divide(sums.weight**2, sums.square)


def conclude(plan: Plan, reduced: Reduced, gamma: Array, confidence: float) -> Estimates:
    xp = namespace(reduced)
    measured = measure(plan, reduced, gamma)
    value, stderr, df, skew, finite = (x[..., : len(plan.estimators)] for x in measured)
    by_weights = [_weights_verdict(estimator, plan, reduced, measured) for estimator in plan.estimators]
    verdict = verdicts.grade(
        xp,
        (True, xp.stack(xp.broadcast_arrays(value[..., 0], *by_weights)[1:], -1)),
        (True, verdicts.spread_verdict(df, verdicts.is_flat(value, stderr, reduced.units), reduced.units)),
        (~finite, Verdict.UNRELIABLE),
        (reduced.cut_short, Verdict.CAUTION),
    )
    known = finite & (verdict != Verdict.UNSUPPORTED)
    bounded = known & (verdict != Verdict.NO_OVERLAP) & (reduced.units > 1)
    z = intervals.normal_quantile(confidence)
    lower, upper = intervals.interval(value, xp.where(bounded, stderr, 0), df, skew, z)

    def by_name(x: Array) -> dict[str, Array]:
        return {estimator.name: x[..., i] for i, estimator in enumerate(plan.estimators)}

    ess = mean_weight = xp.full_like(value[..., 0], np.nan)
    if plan.weighted:
        last, at = reduced.totals[LAST.name], plan.quantities.index(MEAN_WEIGHT)
        infinite = is_infinite(last.shift[..., 0])
        ess = xp.where(infinite, np.nan, effective_size(last)[..., 0])
        mean_weight = xp.where(measured.finite[..., at], measured.value[..., at], np.nan)
    return Estimates(
        value=by_name(xp.where(known, value, np.nan)),
        stderr=by_name(xp.where(bounded, stderr, np.inf)),
        lower=by_name(xp.where(bounded, lower, -np.inf)),
        upper=by_name(xp.where(bounded, upper, np.inf)),
        verdict=by_name(verdict),
        df=by_name(df),
        ess=ess,
        mean_weight=mean_weight,
    )


def _weights_verdict(estimator: Estimator, plan: Plan, reduced: Reduced, measured: Measured) -> Array:
    """What the weights allow; for a blend, the worst of the rungs in use."""
    xp = namespace(reduced)
    rules: list[tuple[Array, Array]] = [(True, estimator.best)]
    if estimator.blend:
        used = reduced.shares[estimator.name] > 0
        for i, rung in enumerate(estimator.rungs):
            rules.append((used[..., i], _weights_verdict(rung, plan, reduced, measured)))
    elif estimator.check:
        at = plan.quantities.index(estimator.check)
        sums = reduced.totals[estimator.check.parts[0].weights.name]
        mean = measured.value[..., at], measured.stderr[..., at]
        balanced = verdicts.weights_balance(*mean) & ~verdicts.weights_collapse(*mean)
        rules += [
            (~(balanced & measured.finite[..., at]), Verdict.UNRELIABLE),
            (sums.weight[..., -1] == 0, Verdict.NO_OVERLAP),
            (is_infinite(sums.shift[..., -1]), Verdict.UNSUPPORTED),
        ]
        if reduced.uncovered is not None:
            rules.append((True, verdicts.coverage_verdict(reduced.uncovered)))
    return verdicts.grade(xp, *rules)
