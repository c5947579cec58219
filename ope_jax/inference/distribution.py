"""The whole distribution of each candidate's return, from the weights that `wis` uses."""

from dataclasses import dataclass

import numpy as np

from ope_jax.core.arrays import divide
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Verdict
from ope_jax.estimators.log_weights import ZERO, is_infinite
from ope_jax.estimators.moments import moments
from ope_jax.inference import intervals, rules

Interval = tuple[np.ndarray, np.ndarray]
ROUNDING = 1e-12  # so that a level which the CDF meets exactly is not missed


@dataclass(frozen=True, repr=False)
class ReturnDistribution:
    """K step functions on the M distinct logged returns. Everything is NaN for a candidate with no estimate.

    Attributes:
        returns: [M] ascending.
        cdf: [K, M] the chance of a return at most that large.
        margin: [K] `cdf` is within this of the truth everywhere at once; 1 where the verdict is unreliable.
        ess: [K] the effective sample size.
        verdict: [K] codes of `Verdict`.
    """

    returns: np.ndarray
    cdf: np.ndarray
    margin: np.ndarray
    ess: np.ndarray
    verdict: np.ndarray
    confidence: float
    _weights: np.ndarray  # [K, N], summing to 1
    _places: np.ndarray  # [N] in `returns`
    _units: np.ndarray  # [N] each episode's independent unit, from 0

    @property
    def lower(self) -> np.ndarray:
        """[K, M] the band's lower edge."""
        return np.maximum(self.cdf - self.margin[:, None], 0)

    @property
    def upper(self) -> np.ndarray:
        """[K, M] the band's upper edge."""
        return np.minimum(self.cdf + self.margin[:, None], 1)

    @property
    def mean(self) -> np.ndarray:
        """[K], equal to `wis`."""
        return self._weights @ self.returns[self._places]

    @property
    def variance(self) -> np.ndarray:
        """[K] of the return itself, not of the estimate."""
        return (self._weights * (self.returns[self._places] - self.mean[:, None]) ** 2).sum(1)

    def cdf_at(self, threshold: float) -> np.ndarray:
        """[K] the chance of a return of at most `threshold`."""
        return self._weights @ (self.returns[self._places] <= threshold)

    def quantile(self, level: float) -> np.ndarray:
        """[K] the least return at which the CDF reaches `level`."""
        _check_level(level)
        return self._reaching(np.full(len(self.cdf), level))

    def quantile_interval(self, level: float) -> Interval:
        """[K] lower and upper ends, read off the band; infinite where the band does not reach `level`."""
        _check_level(level)
        return self._reaching(level - self.margin), self._reaching(level + self.margin)

    def cvar(self, level: float) -> np.ndarray:
        """[K] the mean return of the worst `level` of episodes."""
        return (self._weights * self._shortfalls(level)).sum(1)

    def cvar_interval(self, level: float) -> Interval:
        """[K] lower and upper ends; infinite where too few logged episodes lie in that tail."""
        value = self.cvar(level)
        spread = moments(_by_unit(self._weights * (self._shortfalls(level) - value[:, None]), self._units))
        measured = intervals.measure(value, spread, self._units.max() + 1)
        lower, upper = intervals.interval(measured, intervals.normal_quantile(self.confidence))
        slack = np.where((measured.df >= rules.CAUTION_DF) & (self.verdict < Verdict.UNRELIABLE), 0, np.inf)
        return np.asarray(lower - slack), np.asarray(upper + slack)

    def _shortfalls(self, level: float) -> np.ndarray:
        """[K, N] terms whose weighted mean is the CVaR, also when the quantile is an atom."""
        edge = self.quantile(level)[:, None]
        return edge - np.maximum(edge - self.returns[self._places], 0) / level

    def _reaching(self, levels: np.ndarray) -> np.ndarray:
        place = (self.cdf < levels[:, None] * (1 - ROUNDING)).sum(1)
        found = np.where(levels > 0, np.append(self.returns, np.inf)[place], -np.inf)
        return np.where(np.isnan(self.margin), np.nan, found)


def return_distribution(
    log_weights: np.ndarray,
    returns: np.ndarray,
    *,
    confidence: float = 0.95,
    verdict: np.ndarray | None = None,
    clusters: np.ndarray | None = None,
) -> ReturnDistribution:
    """Reweight the logged returns.

    Args:
        log_weights: [K, N] each episode's last log weight, with row weights and censoring in it.
        returns: [N] discounted returns.
        confidence: of the band and the intervals.
        verdict: [K] the best verdict allowed, normally that of `wis`, which has tested the mean weight.
        clusters: [N] ids of groups whose episodes are not independent.
    """
    log_weights, returns = np.asarray(log_weights, float), np.asarray(returns, float)
    units = np.arange(len(returns)) if clusters is None else np.unique(clusters, return_inverse=True)[1]
    largest = log_weights.max(1)
    facts = rules.Facts(
        np.array(np.inf),
        units.max() + 1,
        weightless=largest < ZERO / 10,
        infinite=is_infinite(largest) | ~(largest < np.inf),
    )
    grade = np.maximum(rules.grade(facts), 0 if verdict is None else verdict)
    known = grade < Verdict.NO_OVERLAP
    weights = np.exp(np.where(known[:, None], log_weights, 0) - np.where(known, largest, 0)[:, None])
    weights = np.where(known[:, None], weights / weights.sum(1, keepdims=True), np.nan)
    support, places = np.unique(returns, return_inverse=True)
    cdf = _accumulate(weights, places)
    unit_weights = _by_unit(weights, units)
    ess = 1 / (unit_weights**2).sum(1)
    df = intervals.degrees_of_freedom(moments(unit_weights))
    grade = np.maximum(grade, rules.grade(facts._replace(df=df)))
    margin = _margin(cdf, _accumulate(weights * unit_weights[:, units], places), ess, confidence)
    margin = np.where(grade == Verdict.UNRELIABLE, 1, np.minimum(margin, 1))
    return ReturnDistribution(support, cdf, margin, ess, grade, confidence, weights, places, units)


def _margin(cdf: np.ndarray, squared_share: np.ndarray, ess: np.ndarray, confidence: float) -> np.ndarray:
    """A large-sample bound on the greatest error of `cdf`; with equal weights, Dvoretzky-Kiefer-Wolfowitz.

    The error is a Brownian bridge in `squared_share`, the running share of the squared weights, plus one normal
    variable times `squared_share - cdf`, which matters when the large weights sit at one end of the returns.
    """
    bridge = np.sqrt(np.log(2 / (1 - confidence)) / 2)
    tilt = intervals.normal_quantile(confidence) * np.abs(squared_share - cdf).max(1)
    return (bridge + tilt) / np.sqrt(ess)


def _by_unit(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(index, row) for row in values])


def _accumulate(values: np.ndarray, places: np.ndarray) -> np.ndarray:
    running = _by_unit(values, places).cumsum(1)
    return divide(running, running[:, -1:])


def _check_level(level: float) -> None:
    if not 0 < level <= 1:
        raise InputError(f"level is {level!r}: it is a share of episodes in (0, 1], such as 0.1.")
