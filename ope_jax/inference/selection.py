"""Comparing candidates on one log. Their errors are correlated, so differences are known far better than values."""

from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from ope_jax.core.arrays import Array, divide
from ope_jax.core.blockwise import in_cache
from ope_jax.core.findings import Verdict
from ope_jax.estimators.auxiliary import LOGGED
from ope_jax.inference import intervals
from ope_jax.inference.evidence import Evidence
from ope_jax.inference.intervals import Measured
from ope_jax.inference.rules import CAUTION_DF
from ope_jax.inference.unseen import Leverage, unseen_distances

SHORTLIST = 3
RIVALS = 256  # that the others are compared with at once
DRAWS = 1000, 4000  # the maximum of many candidates varies less, so it needs fewer
DRAWN_CELLS = 400_000
ROUNDING = 1e-5  # of the values: a smaller difference is float32's, not the candidates'


class Difference(NamedTuple):
    value: Array
    stderr: Array
    lower: np.ndarray
    upper: np.ndarray

    def signed(self, sign: int) -> "Difference":
        return self if sign > 0 else Difference(-self.value, self.stderr, -self.upper, -self.lower)


def correlated_noise(factor: np.ndarray, seed: int) -> np.ndarray:
    """[draws, K] Gaussian draws with the correlations of the rows of `factor`, and unit variances or 0."""
    directions = np.empty(factor.shape, np.float32)
    np.divide(factor, np.sqrt(np.maximum(_squares(factor), 1e-300))[:, None], out=directions)
    draws = int(np.clip(DRAWN_CELLS // max(len(factor), 1), *DRAWS))
    return (
        np.random.default_rng(seed % 2**32).standard_normal((draws, factor.shape[1]), np.float32)
        @ directions.T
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


def _as_shares(log_weights: np.ndarray) -> np.ndarray:
    shares = np.empty(log_weights.shape, np.float32)  # in place: fresh pages cost more than the arithmetic
    np.exp(np.subtract(log_weights, log_weights.max(-1, keepdims=True), out=shares), out=shares)
    return np.divide(shares, shares.sum(-1, keepdims=True), out=shares)


def _squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i", x, x)


@dataclass(frozen=True)
class Selection:
    evidence: Evidence

    @cached_property
    def values(self) -> np.ndarray:
        return self.evidence.headline(self.evidence.estimates.value)

    @cached_property
    def merits(self) -> np.ndarray:
        """The values, so that higher is better."""
        return self.evidence.question.sign * self.values

    @cached_property
    def compared(self) -> np.ndarray:
        """[K] whether it has a gain. Logged returns stop at the time limit, so they are no continuing baseline."""
        if (against := self.evidence.question.against) is None:
            return self.judged & (not self.evidence.continuing)
        return self.judged & self.judged[against] & (np.arange(len(self.judged)) != against)

    @cached_property
    def verdicts(self) -> np.ndarray:
        return self.evidence.headline(self.evidence.estimates.verdict)

    @cached_property
    def rests_on(self) -> list[list[str]]:
        return [self.evidence.rests_on(k, name) for k, name in enumerate(self.evidence.headlines)]

    @cached_property
    def judged(self) -> np.ndarray:
        """[K] whether a candidate's interval holds, and rests on nothing that is not assumed."""
        assumed = set(self.evidence.assumed)
        return (self.verdicts <= Verdict.CAUTION) & [assumed.issuperset(each) for each in self.rests_on]

    @cached_property
    def usable(self) -> np.ndarray:
        """The judged candidates."""
        return np.flatnonzero(self.judged)

    @cached_property
    def _measured(self) -> Measured:
        return self.evidence.headline(self.evidence.measured)

    @cached_property
    def _slack(self) -> np.ndarray:
        """[2, K] what the headline's interval adds below and above, for bias and for what the log does not reach."""
        evidence = self.evidence
        lower, upper = intervals.interval(self._measured, evidence.z)
        added = (
            lower - evidence.headline(evidence.estimates.lower),
            evidence.headline(evidence.estimates.upper) - upper,
        )
        return np.maximum(added, 0)

    @cached_property
    def _shares(self) -> tuple[np.ndarray, np.ndarray]:
        """Each episode's share of the last weights: [K, n] under the candidates, and [n] as logged."""
        sample = self.evidence.sample
        if sample is None:
            return np.ones((len(self.values), 1)), np.ones(1)
        return _as_shares(sample.log_weights), _as_shares(sample.logged_log_weights)

    @cached_property
    def _gain(self) -> Measured:
        """Only the weight that a candidate moves away from the logging policy's bears on its gain."""
        evidence, (own, logged) = self.evidence, self._shares
        value = self.values - evidence.measured[LOGGED.name].value[0]
        found = intervals.measure(value, evidence.headline(evidence.gains), np.float64(evidence.units))
        ours, base = evidence.headline(evidence.leverage), evidence.leverage[LOGGED.name]

        def extremes(moved: np.ndarray) -> tuple[np.ndarray, ...]:
            return moved.max(1), moved.min(1), _squares(moved)

        most, least, moved_squares = in_cache(lambda some: extremes(own[some] - logged), own.shape)

        def realised(step: np.ndarray, last: np.ndarray) -> np.ndarray:
            # Rewards come before the last step too, when less of the weight has moved.
            return np.where(np.abs(last) > 1e-6 * logged.max(), divide(step, last), 1).clip(0)

        raised = most * realised(ours.largest - base.largest, own.max(1) - logged.max())
        lowered = -least * (len(logged) / evidence.episodes)
        squares = moved_squares * realised(
            ours.inverse_size - base.inverse_size, _squares(own) - _squares(logged)
        )
        leverage = Leverage(
            np.minimum(raised, ours.largest), np.minimum(squares, ours.inverse_size), ours.variance
        )
        below, above = unseen_distances(self.values, found.stderr, leverage, evidence.outcomes)
        logged_error = evidence.measured[LOGGED.name].stderr
        luck = logged_error * np.sqrt(min(divide(evidence.luck, evidence.outcomes.variance[0]), 1))
        unmodelled = ["q" not in evidence.needs[name] for name in evidence.headlines]
        return found._replace(
            stderr=np.hypot(found.stderr, luck * unmodelled),
            below=np.maximum(leverage.largest * below, lowered * above),
            above=np.maximum(leverage.largest * above, lowered * below),
        )

    @cached_property
    def _noise(self) -> np.ndarray:
        return correlated_noise(self.evidence.factor[self.usable], self.evidence.seed)

    @cached_property
    def _variances(self) -> np.ndarray:
        return _squares(self.evidence.factor)

    @cached_property
    def simultaneous(self) -> np.ndarray:
        """[2, K] intervals that hold for all usable candidates at once; NaN for the others."""
        lower, upper = intervals.interval(self._measured, self._joint_quantile(self._noise))
        return np.where(self.judged, [lower - self._slack[0], upper + self._slack[1]], np.nan)

    def _joint_quantile(self, noise: np.ndarray) -> float:
        evidence = self.evidence
        return evidence.question.quantile(joint_quantile(noise, evidence.joint_confidence), evidence.units)

    @np.errstate(all="ignore")  # candidates with no number stay without one
    def gains(self, z: float) -> Difference:
        """[K] by how much each candidate is better than the baseline, with intervals at the normal quantile `z`."""
        question = self.evidence.question
        if question.against is not None:
            found = self.differences(np.arange(len(self.values)), np.array([question.against]), z)
            return Difference._make(x[:, 0] for x in found).signed(question.sign)
        logged, gain = self.evidence.measured[LOGGED.name], self._gain
        lower, upper = intervals.interval(gain, z)
        below, above = self._slack + ROUNDING * (
            abs(logged.value[0]) + logged.stderr[0] * self.evidence.units**0.5
        )
        return Difference(gain.value, gain.stderr, lower - below, upper + above).signed(question.sign)

    @cached_property
    def _firm(self) -> np.ndarray:
        """[K] whether a gain's interval rests on enough episodes to show anything."""
        df = self._gain.df if self.evidence.question.against is None else self._measured.df
        return self.compared & (df >= CAUTION_DF)

    def shown_better(self, gains: Difference) -> np.ndarray:
        return self._firm & (gains.lower > 0)

    @cached_property
    def joint_gains(self) -> Difference:
        """`gains`, with intervals that hold for all usable candidates at once."""
        factor, against = self.evidence.factor, self.evidence.question.against
        paired = factor[np.flatnonzero(self.compared)]
        paired -= factor[-1 if against is None else against]
        return self.gains(self._joint_quantile(correlated_noise(paired, self.evidence.seed)))

    @cached_property
    def better_than_logged(self) -> np.ndarray:
        """Best first. The chance that any of them is not better is at most 1 - confidence."""
        return self._best_first(
            np.union1d(np.flatnonzero(self.shown_better(self.joint_gains)), self.evidence.earned)
        )

    @cached_property
    def worse_than_logged(self) -> np.ndarray:
        return np.flatnonzero(self._firm & (self.joint_gains.upper < 0))

    def passes(self, k: int, margin: float) -> bool:
        """Whether candidate `k` is shown better than the baseline by more than `margin`."""
        gains = self.joint_gains
        alike = self.compared[k] and gains.stderr[k] == 0
        shown = (self._firm[k] or alike) and gains.lower[k] > margin
        return bool(shown or (margin <= 0 and k in self.better_than_logged))

    def differences(self, rows: np.ndarray, columns: np.ndarray, z: float) -> Difference:
        """[rows, columns] one candidate's value less another's."""
        factor, values, (own, logged) = self.evidence.factor, self.values, self._shares
        variance, first, second = (
            self._variances,
            self._gain.take(rows[:, None]),
            self._gain.take(columns),
        )
        spread = variance[rows, None] + variance[columns] - 2 * factor[rows] @ factor[columns].T
        # Two candidates with the same heavy episodes share whatever those fail to show.
        left, right = own[rows] - logged, own[columns] - logged
        sizes = _squares(left)[:, None], _squares(right)
        apart = np.maximum(sizes[0] + sizes[1] - 2 * left @ right.T - 1e-6 * sizes[0], 0)
        a, b = (np.sqrt(np.minimum(divide(apart, size), 1)) for size in sizes)
        found = Measured(
            values[rows, None] - values[columns],
            np.sqrt(np.maximum(spread, 0)),
            np.minimum(self._measured.df[rows, None], self._measured.df[columns]),
            np.where(sizes[0] > sizes[1], first.skew, -second.skew),
            np.maximum(a * first.below, b * second.above),
            np.maximum(a * first.above, b * second.below),
        )
        lower, upper = intervals.interval(found, z)
        below, above = self._slack + ROUNDING / 2 * (
            np.abs(values) + np.sqrt(variance[:-1] * self.evidence.units)
        )
        lower, upper = lower - below[rows, None] - above[columns], upper + above[rows, None] + below[columns]
        return Difference(found.value, found.stderr, lower, upper)

    @cached_property
    def contenders(self) -> np.ndarray:
        """The usable candidates that no other is shown to beat, best first. The true best is among them."""
        evidence, question = self.evidence, self.evidence.question
        z = NormalDist().inv_cdf(1 - (1 - evidence.joint_confidence) / max(len(self.usable) - 1, 2))
        z = question.quantile(z, evidence.units)
        left = order = self._best_first(self.usable)
        # The highest rivals go first, which soon leaves few to test.
        for rivals in np.split(order, [min(8, len(order)), *range(RIVALS, len(order), RIVALS)]):
            lower = left[self.merits[left] < self.merits[rivals].max(initial=-np.inf)]
            left = np.setdiff1d(
                left, lower[(self.differences(lower, rivals, z).signed(question.sign).upper < 0).any(1)]
            )
        return self._best_first(left)

    @cached_property
    def recommended(self) -> int | None:
        return next((int(k) for k in self.better_than_logged if k in self.contenders), None)

    @cached_property
    def ranking(self) -> np.ndarray:
        """Every candidate that has a number, best guess first."""
        return self._best_first(
            np.flatnonzero(np.isfinite(self.values) & (self.verdicts < Verdict.NO_OVERLAP))
        )

    @cached_property
    def shortlist(self) -> np.ndarray:
        """The first few of the ranking that the log does not rule out; always the recommended one."""
        out = np.union1d(self.worse_than_logged, np.setdiff1d(self.usable, self.contenders))
        open_ = self.ranking[~np.isin(self.ranking, out)]
        # A guess that is below the log's own value is worth trying only for want of anything else.
        hopeful = self.judged[open_] | (self.joint_gains.value[open_] > 0) | self.evidence.continuing
        open_ = open_[hopeful] if hopeful.any() else open_
        return self._best_first(open_[np.argsort(open_ != self.recommended, kind="stable")[:SHORTLIST]])

    @cached_property
    def corrected_best(self) -> float:
        """The highest estimate, less the luck that went into its being the highest.

        That luck is simulated around the estimates, first pulled together until they spread no more than the
        true values seem to.
        """
        values = self.merits[self.usable]
        noise = self._noise * np.sqrt(self._variances)[self.usable].astype(np.float32)
        pull = np.sqrt(max(0, 1 - noise.var(1).mean() / values.var())) if values.var() > 0 else 0
        winners = (pull * (values - values.mean()) + noise).argmax(1)
        luck = np.mean(noise[np.arange(len(noise)), winners] - noise.mean(0)[winners])
        return self.evidence.question.sign * float(values.max() - max(luck, 0))

    def _best_first(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.argsort(-self.merits[rows], kind="stable")]
