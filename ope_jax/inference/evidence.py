"""Everything that was learnt from a log: what a report is written from."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ope_jax.core.moments import Moments
from ope_jax.core.verdict import Finding
from ope_jax.inference.bootstrap import Bootstrap
from ope_jax.inference.estimates import Estimates

Shares: TypeAlias = dict[str, dict[str, np.ndarray]]  # by blend and rung, [K]


class Sample(NamedTuple):
    """Episode by episode: all of them, or a random share of a very large log."""

    log_weights: np.ndarray  # [K, n] last weights, row weights included
    returns: np.ndarray  # [n]
    row_weights: np.ndarray  # [n]
    units: np.ndarray  # [n] the cluster of each episode, or its own number


def join_samples(parts: Iterable[Sample]) -> Sample:
    return Sample(*(np.concatenate(x, -1) for x in zip(*parts, strict=True)))


class Probe(NamedTuple):
    """[K] each."""

    value: np.ndarray
    stderr: np.ndarray
    df: np.ndarray
    skew: np.ndarray


@dataclass(frozen=True)
class Evidence:
    names: list[str]
    gamma: float
    confidence: float
    continuing: bool
    episodes: int
    steps: int
    units: int  # independent episodes or clusters
    estimates: Estimates  # with the findings applied
    headlines: list[str]  # [K] the estimator that each candidate leads with
    probes: dict[str, Probe]  # every estimator and probe, as measured
    covariance: np.ndarray  # [K + 1, K + 1] of the headline values; the logging policy is last
    gain: Moments  # [K] of the headline less the logging policy's value
    findings: list[Finding]
    notes: list[str]
    seed: int
    returns: tuple[float, float]  # the least and the greatest logged
    weights: dict[str, Any] = field(default_factory=dict)  # diagnostics, [K, ...] each
    sample: Sample | None = None
    shares: Shares = field(default_factory=dict)
    guaranteed: dict[str, np.ndarray] | None = None  # by method, [2, K]
    bootstrap: dict[str, list[Bootstrap]] = field(default_factory=dict)
    models: dict[str, Any] = field(default_factory=dict)

    def findings_on(self, candidate: int) -> list[Finding]:
        return [*self._findings_by_candidate.get(None, ()), *self._findings_by_candidate.get(candidate, ())]

    @cached_property
    def _findings_by_candidate(self) -> dict[int | None, list[Finding]]:
        grouped: dict[int | None, list[Finding]] = {}
        for finding in self.findings:
            grouped.setdefault(finding.candidate, []).append(finding)
        return grouped

    def headline(self, by_estimator: dict[str, np.ndarray]) -> np.ndarray:
        """[K] each candidate's entry under its own headline estimator."""
        return np.array([by_estimator[name][k] for k, name in enumerate(self.headlines)])
