"""From the kernel's sums to values, intervals and verdicts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import chex
import jax
import numpy as np

from ope_jax.core.arrays import Array, PyTree, constant, divide, namespace
from ope_jax.core.findings import Verdict
from ope_jax.estimators.auxiliary import LOGGED, MODEL_GAP, RESIDUAL_SUM, UNLOGGED_SHARE
from ope_jax.estimators.estimator import Estimator
from ope_jax.estimators.importance import LAST, MEAN_WEIGHT
from ope_jax.estimators.log_weights import is_infinite
from ope_jax.estimators.moments import Moments
from ope_jax.estimators.outcomes import Outcomes
from ope_jax.estimators.plan import Plan, anchor_of, mean_weight_of, scaled_value_of
from ope_jax.estimators.reduction import ROWS, Sums, Totals
from ope_jax.inference import intervals, rules, unseen
from ope_jax.inference.intervals import Measured
from ope_jax.inference.unseen import Leverage

UNEXPLAINED = 1e-3  # of the returns' variance: a Q-model that leaves no residuals is not thereby certain


class Reduced(NamedTuple):
    """A whole log reduced, with any leading axes for candidates."""

    totals: Totals
    shares: dict[str, Array]  # of each blend, [..., R]
    moments: Moments  # [..., quantities]
    outcomes: Outcomes
    units: Array  # independent episodes or clusters
    uncovered: Array | None = None
    imbalance: Array | None = None  # the bias that estimated propensities leave where no Q corrects it
    model_error: float = 0.0  # in standard errors: what a network's propensities may leave in any estimate
    weight_slack: Array = np.array(0, np.float32)  # this and the rest are as in `rules.Facts`
    cut_short: Array = np.array(0, np.float32)
    longest: Array = np.array(0, np.int32)
    stranded: Array = np.array(False)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Estimates:
    """What `estimate` returns. A pytree; the first six fields are dicts by estimator name, and arrays are [K].

    Args:
        value, stderr: the estimate and its standard error.
        lower, upper: the ends of its interval.
        verdict: codes of `Verdict`.
        df: about how many episodes the standard error rests on.
        ess: the effective sample size of the last weights; NaN without propensities.
        mean_weight: near 1 when the log covers the candidate.

    >>> def safest(result: ope.Estimates):
    ...     return np.where(result.verdict["wpdis"] <= ope.Verdict.CAUTION, result.lower["wpdis"], -np.inf).argmax()
    """

    value: dict[str, Array]
    stderr: dict[str, Array]
    lower: dict[str, Array]
    upper: dict[str, Array]
    verdict: dict[str, Array]
    df: dict[str, Array]
    ess: Array
    mean_weight: Array


class Conclusion(NamedTuple):
    """The estimates, and what they follow from: [..., quantities] each."""

    estimates: Estimates
    measured: Measured
    leverage: Leverage
    facts: rules.Facts


def effective_size(sums: Sums) -> Array:
    """[..., C] (sum w)^2 / sum w^2."""
    return divide(sums.weight**2, cast(Array, sums.square))


def conclude(plan: Plan, reduced: Reduced, gamma: chex.Numeric, confidence: float) -> Conclusion:
    xp, quantities = namespace(reduced), plan.quantities
    measured, finite = _measure(plan, reduced, gamma)
    leverage = _leverage(plan, reduced, measured)
    below, above = unseen.unseen_distances(measured.value, measured.stderr, leverage, reduced.outcomes)
    measured = measured._replace(below=leverage.largest * below, above=leverage.largest * above)
    facts = _facts(plan, reduced, measured, finite)
    lower, upper = intervals.interval(measured, intervals.normal_quantile(confidence))
    if reduced.imbalance is not None:
        bias = reduced.imbalance[..., None] * _each(
            quantities, reduced, lambda component: "q" not in component.needs
        )
        lower, upper = lower - xp.maximum(bias, 0), upper - xp.minimum(bias, 0)

    # A biased estimate borrows the interval and the verdict of the unbiased one that is its anchor.
    places: dict[Estimator | None, int] = {quantity: i for i, quantity in enumerate(quantities)}
    anchor = _each(quantities, reduced, lambda each: places.get(anchor_of(each), -1))
    graded, low, high = (xp.take_along_axis(x, anchor, -1) for x in (rules.grade(facts), lower, upper))
    facts = facts._replace(vouched=(anchor >= 0) & (graded <= Verdict.CAUTION))
    slack = _slack(plan, reduced, measured, facts)
    lower = xp.where(facts.vouched, xp.minimum(lower, low), lower) - slack
    upper = xp.where(facts.vouched, xp.maximum(upper, high), upper) + slack

    verdict = rules.grade(facts)
    known = finite & (verdict != Verdict.UNSUPPORTED)
    bounded = known & (verdict != Verdict.NO_OVERLAP) & (reduced.units > 1)

    def by_name(x: Array) -> dict[str, Array]:
        return {estimator.name: x[..., i] for i, estimator in enumerate(plan.estimators)}

    ess = mean_weight = xp.full_like(lower[..., 0], np.nan)
    if plan.weighted:
        last, at = reduced.totals[LAST.name], quantities.index(MEAN_WEIGHT)
        ess = xp.where(is_infinite(last.shift[..., 0]), np.nan, effective_size(last)[..., 0])
        mean_weight = xp.where(finite[..., at], measured.value[..., at], np.nan)
    estimates = Estimates(
        value=by_name(xp.where(known, measured.value, np.nan)),
        stderr=by_name(xp.where(bounded, measured.stderr, np.inf)),
        lower=by_name(xp.where(bounded, lower, -np.inf)),
        upper=by_name(xp.where(bounded, upper, np.inf)),
        verdict=by_name(verdict),
        df=by_name(measured.df),
        ess=ess,
        mean_weight=mean_weight,
    )
    return Conclusion(estimates, measured, leverage, facts)


def _measure(plan: Plan, reduced: Reduced, gamma: chex.Numeric) -> tuple[Measured, Array]:
    """And where that is finite: elsewhere it overflowed, or NaN came in."""
    xp = namespace(reduced)
    scaled = [scaled_value_of(each, reduced.totals, reduced.shares, gamma) for each in plan.quantities]
    value, log_scale = (xp.stack(each, -1) for each in zip(*scaled, strict=True))
    limit = float(np.log(np.finfo(value.dtype).max)) - 1
    scale = xp.exp(xp.minimum(log_scale, limit))
    measured = intervals.measure(value * scale, reduced.moments, reduced.units)
    measured = measured._replace(stderr=measured.stderr * scale)
    return measured, (log_scale < limit) & xp.isfinite(measured.value) & xp.isfinite(measured.stderr)


def _each(quantities: Sequence[Estimator], reduced: Reduced, of: Callable[[Estimator], PyTree]) -> PyTree:
    """[..., quantities] `of` each; for a blend, of the most biased component in use."""
    xp, shape = namespace(reduced), reduced.moments.unit.shape[:-1]

    def chosen(quantity: Estimator) -> PyTree:
        *components, last = quantity.components
        found = of(last)
        for i, component in reversed(list(enumerate(components))):
            used = reduced.shares[quantity.name][..., i] > 0
            found = jax.tree.map(lambda new, old, used=used: xp.where(used, new, old), of(component), found)
        return found

    return jax.tree.map(
        lambda *x: xp.stack([xp.broadcast_to(y, shape) for y in x], -1), *map(chosen, quantities)
    )


def _leverage(plan: Plan, reduced: Reduced, measured: Measured) -> Leverage:
    xp, outcomes, quantities = namespace(reduced), reduced.outcomes, plan.quantities
    design_effect = 1  # the factor by which clusters raise the variance of the mean return
    if "clusters" in plan.inputs:
        error = constant(measured.stderr[..., quantities.index(LOGGED)])
        design_effect = xp.maximum(divide(error**2, outcomes.variance[0] * outcomes.inverse_size), 1)
    shares = {
        name: unseen.weight_shares(sums, outcomes)
        for name, sums in reduced.totals.items()
        if name in plan.squared
    }
    alike = outcomes.inverse_size, outcomes.inverse_size
    variance = dict.fromkeys((False, True), outcomes.variance[0])
    if RESIDUAL_SUM in quantities:  # a Q-model leaves only its residuals to be weighted
        error = constant(measured.stderr[..., quantities.index(RESIDUAL_SUM)])
        variance[True] = (
            divide(error**2, outcomes.inverse_size * design_effect) + UNEXPLAINED * variance[False]
        )

    def of(component: Estimator) -> Leverage:
        weights = component.parts[-1].weights.name
        return Leverage(
            *shares.get(weights, alike), variance["q" in component.needs and weights != ROWS.name]
        )

    found = _each(quantities, reduced, of)
    if "clusters" not in plan.inputs or not plan.weighted:
        return found
    # A cluster counts as one heavy episode as far as its episodes share both their weight and their outcome.
    mean, error = (x[..., quantities.index(MEAN_WEIGHT)] for x in measured[:2])
    apart = divide(1, effective_size(reduced.totals[LAST.name])[..., 0]) - outcomes.inverse_size
    together = constant(xp.clip(divide(error**2, mean**2 * apart), 1, design_effect))[..., None]
    return Leverage(xp.minimum(found.largest * together, 1), found.inverse_size * together, found.variance)


def _facts(plan: Plan, reduced: Reduced, measured: Measured, finite: Array) -> rules.Facts:
    xp, quantities = namespace(reduced), plan.quantities
    sound = rules.Facts(measured.df, reduced.units)
    fields = "mean_weight", "weight_error", "weightless", "infinite", "uncovered"

    def of(component: Estimator) -> dict[str, Any]:
        found = [getattr(sound, name) for name in fields]
        if check := mean_weight_of(component):
            at, sums = (
                quantities.index(check),
                reduced.totals[check.parts[0].weights.name],
            )
            found = [
                xp.where(finite[..., at], measured.value[..., at], np.nan),
                measured.stderr[..., at],
                sums.weight[..., -1] == 0,
                is_infinite(sums.shift[..., -1]),
                sound.uncovered if reduced.uncovered is None else reduced.uncovered,
            ]
        return dict(zip(fields, found, strict=True), biased=not component.unbiased)

    return sound._replace(
        **_each(quantities, reduced, of),
        flat=rules.is_flat(measured.value, measured.stderr, reduced.units),
        finite=finite,
        weight_slack=xp.asarray(reduced.weight_slack)[..., None],
        cut_short=reduced.cut_short,
        longest=reduced.longest,
        stranded=xp.asarray(reduced.stranded)[..., None],
    )


def _slack(plan: Plan, reduced: Reduced, measured: Measured, facts: rules.Facts) -> chex.Numeric:
    """[..., quantities] room for what the log does not reach: actions never taken, and steps past its end."""
    xp, quantities = namespace(reduced), plan.quantities
    slack = (
        0
        if reduced.uncovered is None
        else facts.uncovered * (reduced.outcomes.greatest - reduced.outcomes.least)
    )
    if reduced.weight_slack.any():  # rounding that scales every weight cancels only where they are normalised
        plain = _each(quantities, reduced, lambda component: not component.parts[0].normalised)
        slack = slack + plain * xp.abs(measured.value) * xp.fmin(
            facts.weight_slack, xp.abs(1 / facts.mean_weight - 1)
        )
    if reduced.model_error:
        slack = slack + reduced.model_error * measured.stderr
    if UNLOGGED_SHARE not in quantities:
        return slack
    # V after the last step is about as wrong as V at the first, so an error comes round again and again.
    share = xp.minimum(constant(measured.value[..., quantities.index(UNLOGGED_SHARE), None]), 1 - 1e-6)
    gap = measured.value[..., quantities.index(MODEL_GAP), None] if MODEL_GAP in quantities else 0
    return slack + share / (1 - share) * xp.maximum(2 * measured.stderr, xp.abs(gap))
