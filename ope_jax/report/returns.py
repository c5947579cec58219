"""The distribution of returns, from a report's evidence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ope_jax.core.errors import InputError, printable
from ope_jax.core.findings import Verdict
from ope_jax.inference.distribution import ReturnDistribution, return_distribution
from ope_jax.inference.evidence import Evidence
from ope_jax.report.summary import plain
from ope_jax.report.text import numbers

TAIL = 0.1


@dataclass(frozen=True, repr=False)
class Returns(ReturnDistribution):
    """A `ReturnDistribution` with a name for each row, and notes on what it rests on."""

    names: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        columns = [
            ["candidate", *map(printable, self.names)],
            ["median", *_cells(self.quantile(0.5), *self.quantile_interval(0.5))],
            [f"mean of the worst {TAIL:.0%}", *_cells(self.cvar(TAIL), *self.cvar_interval(TAIL))],
            ["verdict", *(str(Verdict(code)) for code in self.verdict)],
        ]
        widths = [max(map(len, column)) for column in columns]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in zip(*columns, strict=True)]
        heading = f"Discounted returns, with {100 * self.confidence:g}% intervals."
        return "\n".join([heading, *lines, *(f"Note: {note}" for note in self.notes)])


def _cells(*columns: np.ndarray) -> list[str]:
    entries = [
        dict(zip(("value", "lower", "upper"), row, strict=True)) for row in plain(np.stack(columns, 1))
    ]
    return ["-" if entry["value"] is None else " ".join(numbers(entry)) for entry in entries]


def obstacle(evidence: Evidence) -> str | None:
    """Why there is no distribution, if there is none."""
    if evidence.continuing:
        return (
            "The continuing value has no distribution of returns: the log holds no whole continuing return."
        )
    if evidence.sample is None:
        return "The distribution of returns needs importance weights, and this log has no propensities."
    if "wis" not in evidence.estimates.verdict:
        return "The distribution of returns rests on the checks of 'wis': add it to estimators."
    return None


def distribution(evidence: Evidence, rows: Sequence[int]) -> Returns:
    if reason := obstacle(evidence):
        raise InputError(reason)
    assert evidence.sample is not None
    sample, rows, notes = evidence.sample, list(rows), []
    verdict, headline = evidence.estimates.verdict["wis"], evidence.headline(evidence.estimates.verdict)
    verdict = np.where(headline >= Verdict.NO_OVERLAP, np.maximum(headline, verdict), verdict)
    if len(sample.returns) < evidence.episodes:
        notes.append(
            f"The distribution is from a random {len(sample.returns):,} of the {evidence.episodes:,} episodes. "
            "Evaluate fewer candidates at once to use more."
        )
    clusters = sample.units if evidence.units < evidence.episodes else None
    found = return_distribution(
        sample.log_weights[rows],
        sample.returns,
        confidence=evidence.confidence,
        verdict=verdict[rows],
        clusters=clusters,
    )
    return Returns(**vars(found), names=[evidence.names[k] for k in rows], notes=notes)
