"""Comparing candidates on one log. Their errors are correlated, so differences are known far better than values."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ope_jax.core.verdict import Verdict
from ope_jax.estimators.probes import LOGGED
from ope_jax.estimators.registry import ESTIMATORS
from ope_jax.inference import intervals
from ope_jax.inference.diagnostics import concerns
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.verdicts import CAUTION_DF

DRAWS = 1000, 4000  # the maximum of many candidates varies less, so it needs fewer
DRAWN_CELLS = 400_000
ROUNDING = 1e-5  # of the values: a smaller difference is float32's, not the candidates'


class Difference(NamedTuple):
    value: np.ndarray
    stderr: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def correlated_noise(covariance: np.ndarray, seed: int) -> np.ndarray:
    """[draws, K] Gaussian draws with the correlations of `covariance`, and unit variances."""
    order = np.argsort(np.diag(covariance))  # so that the order of the candidates changes no result
    covariance = covariance[np.ix_(order, order)]
    size = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
    correlation = covariance / size / size[:, None]
    np.fill_diagonal(correlation, 1 + 1e-6)  # identical candidates make it singular
    root = np.linalg.cholesky(correlation).astype(np.float32)
    draws = int(np.clip(DRAWN_CELLS // max(len(size), 1), *DRAWS))
    return (
        np.random.default_rng(seed).standard_normal((draws, len(size)), np.float32)
        @ root[np.argsort(order)].T
    )


def joint_quantile(noise: np.ndarray, confidence: float) -> float:
    """The normal quantile at which all the intervals hold together."""
    alone = intervals.normal_quantile(confidence)
    if noise.shape[1] < 2:
        return alone
    independent = intervals.normal_quantile(confidence ** (1 / noise.shape[1]))
    if (1 - confidence) * len(noise) < 20:  # too far out in the tail to simulate
        return independent
    return float(np.clip(np.quantile(np.abs(noise).max(1), confidence), alone, independent))


@dataclass(frozen=True)
class Selection:
    evidence: Evidence

    @cached_property
    def values(self) -> np.ndarray:
        return self.evidence.headline(self.evidence.estimates.value)

    @cached_property
    def usable(self) -> np.ndarray:
        """The candidates with an interval worth comparing: not one that leaves out a model's error."""
        evidence = self.evidence
        learnt = [finding for finding in evidence.findings if finding.about == "marginal"]
        honest = [
            ESTIMATORS[name].best == Verdict.RELIABLE
            and not any(concerns(finding, ESTIMATORS[name], evidence.shares, k) for finding in learnt)
            for k, name in enumerate(evidence.headlines)
        ]
        return np.flatnonzero((evidence.headline(evidence.estimates.verdict) <= Verdict.CAUTION) & honest)

    @cached_property
    def _shape(self) -> tuple[np.ndarray, np.ndarray]:
        """[K] degrees of freedom and skew of the headlines."""
        probes = self.evidence.probes.items()
        return (
            self.evidence.headline({name: probe.df for name, probe in probes}),
            self.evidence.headline({name: probe.skew for name, probe in probes}),
        )

    @cached_property
    def _noise(self) -> np.ndarray:
        return correlated_noise(
            self.evidence.covariance[np.ix_(self.usable, self.usable)], self.evidence.seed
        )

    @cached_property
    def simultaneous(self) -> np.ndarray:
        """[2, K] intervals that hold for all usable candidates at once; NaN for the others."""
        stderr = self.evidence.headline(self.evidence.estimates.stderr)
        z = joint_quantile(self._noise, self.evidence.confidence)
        ends = np.full((2, len(stderr)), np.nan)
        value, stderr, df, skew = (x[self.usable] for x in (self.values, stderr, *self._shape))
        ends[:, self.usable] = intervals.interval(value, stderr, df, skew, z)
        return ends

    def gains(self, z: float) -> Difference:
        """[K] each candidate's value less the logging policy's, with intervals at the normal quantile `z`."""
        evidence, logged = self.evidence, self.evidence.probes[LOGGED.name]
        value = self.values - logged.value[0]
        stderr = intervals.standard_error(evidence.gain, np.float64(evidence.units))
        df, skew = intervals.degrees_of_freedom(evidence.gain), intervals.skewness(evidence.gain)
        lower, upper = intervals.interval(value, stderr, df, skew, z)
        slack = ROUNDING * (abs(logged.value[0]) + logged.stderr[0] * evidence.units**0.5)
        return Difference(value, stderr, lower - slack, upper + slack)

    @cached_property
    def joint_gains(self) -> Difference:
        """`gains`, with intervals that hold for all usable candidates at once."""
        both, usable = self.evidence.covariance, self.usable
        paired = both[np.ix_(usable, usable)] - both[usable, -1] - both[usable, -1:] + both[-1, -1]
        paired += np.diag(1e-9 * (np.diag(both)[usable] + both[-1, -1]))  # what the subtraction rounded away
        return self.gains(
            joint_quantile(correlated_noise(paired, self.evidence.seed), self.evidence.confidence)
        )

    @cached_property
    def better_than_logged(self) -> np.ndarray:
        """Best first. The chance that any of them is not better is at most 1 - confidence."""
        if self.evidence.continuing:  # the log's own returns stop at the time limit, so they are no baseline
            return self.usable[:0]
        shown = (self.joint_gains.lower > 0) & (
            intervals.degrees_of_freedom(self.evidence.gain) >= CAUTION_DF
        )
        return self._best_first(self.usable[shown[self.usable]])

    def differences(self, rows: np.ndarray, columns: np.ndarray, z: float) -> Difference:
        """[rows, columns] one candidate's value less another's."""
        covariance, values, (df, _) = self.evidence.covariance, self.values, self._shape
        variance = np.diag(covariance)
        value = values[rows, None] - values[columns]
        spread = variance[rows, None] + variance[columns] - 2 * covariance[np.ix_(rows, columns)]
        stderr = np.sqrt(np.maximum(spread, 0))
        t = intervals.t_quantile(z, df)
        size = np.abs(values) + np.sqrt(variance[:-1] * self.evidence.units)
        half = np.maximum(t[rows, None], t[columns]) * stderr + ROUNDING * size[rows, None]
        return Difference(value, stderr, value - half, value + half)

    @cached_property
    def contenders(self) -> np.ndarray:
        """The usable candidates that no other is shown to beat, best first. The true best is among them."""
        z = NormalDist().inv_cdf(1 - (1 - self.evidence.confidence) / max(len(self.usable) - 1, 2))
        beaten = (self.differences(self.usable, self.usable, z).upper < 0).any(1)
        return self._best_first(self.usable[~beaten])

    @cached_property
    def corrected_best(self) -> float:
        """The highest estimate, less the luck that went into its being the highest.

        That luck is simulated around the estimates, first pulled together until they spread no more than the
        true values seem to.
        """
        values = self.values[self.usable]
        noise = self._noise * np.sqrt(np.diag(self.evidence.covariance))[self.usable].astype(np.float32)
        pull = np.sqrt(max(0, 1 - noise.var(1).mean() / values.var())) if values.var() > 0 else 0
        winners = (pull * (values - values.mean()) + noise).argmax(1)
        luck = np.mean(noise[np.arange(len(noise)), winners] - noise.mean(0)[winners])
        return float(values.max() - max(luck, 0))

    def _best_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(-self.values[rows], kind="stable")]
