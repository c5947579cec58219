"""Everything that was learnt from a log: what a report is written from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ope_jax.core.arrays import Array
from ope_jax.core.findings import COMPLETE_STATE, MODEL, NO_CONFOUNDING, Finding, Verdict
from ope_jax.core.origin import Origin
from ope_jax.estimators.moments import Moments
from ope_jax.estimators.outcomes import Outcomes
from ope_jax.inference.bootstrap import Bootstrap
from ope_jax.inference.estimates import Estimates
from ope_jax.inference.intervals import Measured, normal_quantile
from ope_jax.inference.question import Question
from ope_jax.inference.rules import RULES, Facts, Rule
from ope_jax.inference.unseen import Leverage

Shares: TypeAlias = dict[str, dict[str, Array]]  # by blend and component, [K]


class Sample(NamedTuple):
    """Episode by episode: all of them, or a random share of a very large log."""

    log_weights: np.ndarray  # [K, n] last weights, row weights included
    logged_log_weights: np.ndarray  # [n] the same for the logging policy
    returns: np.ndarray  # [n]
    row_weights: np.ndarray  # [n]
    units: np.ndarray  # [n] the cluster of each episode, or its own number


def join_samples(parts: Iterable[Sample]) -> Sample:
    return Sample(*(np.concatenate(x, -1) for x in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Evidence:
    names: list[str]
    origin: Origin
    gamma: float
    confidence: float
    question: Question
    continuing: bool
    assumed: tuple[str, ...]
    episodes: int
    steps: int
    units: int  # independent episodes or clusters
    outcomes: Outcomes
    needs: dict[str, tuple[str, ...]]  # of each estimator, and of each component of a blend
    by_rules: Estimates  # before the findings
    # These three are by estimator or probe, [K] each.
    measured: dict[str, Measured]
    leverage: dict[str, Leverage]
    facts: dict[str, Facts]
    headlines: list[str]  # [K] the estimator that each candidate leads with
    factor: np.ndarray  # [K + 1, r] of the headline values' covariance; the logging policy is last
    gains: dict[str, Moments]  # [K] of the value less the logging policy's, for each possible headline
    findings: list[Finding]
    read_notes: tuple[str, ...]  # the reader's, which quote the log
    notes: list[str]
    seed: int
    returns: tuple[float, float]  # the least and the greatest logged
    luck: float = 0.0  # see `Balance`, in the checked layer
    earned: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # shown better by weights alone
    weights: dict[str, Any] = field(default_factory=dict)  # diagnostics, [K, ...] each
    sample: Sample | None = None
    shares: Shares = field(default_factory=dict)
    guaranteed: dict[str, np.ndarray] | None = None  # by method, [2, K]
    bootstrap: dict[str, list[Bootstrap]] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)

    @property
    def level(self) -> float:
        """The confidence of one interval at this look."""
        return self.question.level(self.confidence, self.units)

    @property
    def z(self) -> float:
        return normal_quantile(self.level)

    @property
    def joint_confidence(self) -> float:
        """Of all the comparisons in this metric and segment together."""
        return 1 - (1 - self.confidence) * self.question.share

    @property
    def one_step(self) -> bool:
        return self.steps == self.episodes and not self.continuing

    @cached_property
    def estimates(self) -> Estimates:
        """With the findings applied."""
        verdicts = {name: codes.copy() for name, codes in self.by_rules.verdict.items()}
        for name, codes in verdicts.items():
            for finding in self.findings:
                k = slice(None) if finding.candidate is None else finding.candidate
                codes[k] = np.maximum(codes[k], self.concerns(finding, name, k) * self.limit(finding, name))
        return Estimates(**{**vars(self.by_rules), "verdict": verdicts})

    def concerns(self, finding: Finding, name: str, k: int | slice) -> bool | np.ndarray:
        """Whether the finding is about this estimator, for the candidates `k`."""
        if (
            name == MODEL or finding.about == "guess"
        ):  # it uses no weights, but needs the actions to have been tried
            untried = finding.about == "weights" and finding.verdict == Verdict.UNSUPPORTED
            return name == MODEL and (untried or finding.about in ("guess", "all", "returns"))
        if finding.about == "marginal" and name in self.shares:  # only where such a component is in use
            return np.any(
                [x[k] > 0 for each, x in self.shares[name].items() if "log_marginal" in self.needs[each]], 0
            )
        # Even the direct method takes its interval from the weights.
        about = {
            "model": "q" in self.needs[name],
            "marginal": "log_marginal" in self.needs[name],
            "dm": name == "dm",
        }
        return about.get(finding.about, True)

    def limit(self, finding: Finding, name: str) -> Verdict:
        """The best verdict that the finding leaves to an estimator which it concerns."""
        if finding.rests_on in self.assumed:
            return Verdict.RELIABLE
        guess = finding.about == "weights" and name in (
            "dm",
            MODEL,
        )  # it keeps its number where the weights have none
        return min(finding.verdict, Verdict.UNRELIABLE) if guess else finding.verdict

    def findings_on(self, k: int, name: str) -> list[Finding]:
        found = *self._findings_by_candidate.get(None, ()), *self._findings_by_candidate.get(k, ())
        return [finding for finding in found if self.concerns(finding, name, k)]

    def rules_on(self, k: int, name: str) -> list[Rule]:
        return [rule for rule, holds in zip(RULES, self._rules_held[name], strict=True) if holds[k]]

    @cached_property
    def _rules_held(self) -> dict[str, list[Array]]:
        return {name: [rule.holds(self.facts[name]) for rule in RULES] for name in self.by_rules.verdict}

    def rests_on(self, k: int, name: str) -> list[str]:
        """What an estimate needs to be true, beyond the logged propensities."""
        found = {finding.rests_on for finding in self.findings_on(k, name)}
        if self.facts[name].biased[k] and set(self.needs[name]) - {"behavior_logp"}:
            found.add(MODEL)
        return [each for each in (COMPLETE_STATE, NO_CONFOUNDING, MODEL) if each in found]

    @cached_property
    def _findings_by_candidate(self) -> dict[int | None, list[Finding]]:
        grouped: dict[int | None, list[Finding]] = {}
        for finding in self.findings:
            grouped.setdefault(finding.candidate, []).append(finding)
        return grouped

    def headline(self, by_estimator: dict[str, Any]) -> Any:
        """[K] each candidate's entry under its own headline estimator, for arrays or tuples of them.

        `model` takes no part in comparisons, so any entry will do for it in what only they read.
        """
        names, index = np.unique(self.headlines, return_inverse=True)
        by_estimator = {MODEL: next(iter(by_estimator.values()))} | by_estimator
        return jax.tree.map(lambda *x: np.choose(index, x), *(by_estimator[name] for name in names))
