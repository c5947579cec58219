"""Stage 4: the log with every candidate's scores and the models' annotations, for as many passes as are needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import jax
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.scores import broken_finding, is_broken
from ope_jax.core import budgets
from ope_jax.core.arrays import namespace
from ope_jax.core.findings import Finding, Verdict
from ope_jax.estimators.plan import given_inputs
from ope_jax.evaluation.census import Census
from ope_jax.evaluation.check_and_count import CheckedLog
from ope_jax.evaluation.progress import with_progress
from ope_jax.evaluation.request import Request
from ope_jax.models.automatic import Models


class Scored(NamedTuple):
    """What goes with a scored batch."""

    census: Census  # so far
    broken: dict[int, Finding]  # the candidates that gave no number in it


@dataclass(frozen=True)
class ScoredLog:
    checked: CheckedLog
    models: Models
    among: int  # all the candidates, if these are a group; they share the room for what is kept
    kept: tuple[
        tuple[Batch, Scored], ...
    ] = ()  # the first parts of a log in memory, scored once for all passes

    @property
    def request(self) -> Request:
        return self.checked.request

    @property
    def census(self) -> Census:
        return self.checked.census

    @property
    def count(self) -> int:
        return self.checked.sample.count

    @property
    def gamma(self) -> np.float64:
        return np.float64(self.request.task.gamma)

    def batches(self, label: str) -> Iterator[tuple[Batch, Scored]]:
        """One pass."""
        steps = self.census.steps if self.checked.size else None
        return with_progress(chain(self.kept, self._unkept()), label, steps, self.request.task.progress)

    def _unkept(self) -> Iterator[tuple[Batch, Scored]]:
        for whole, census in self.checked:
            # Given scores take no more room for being used all at once.
            most = (
                len(whole.steps.rewards)
                if whole.given
                else max(1, budgets.device().scored_cells // self.count)
            )
            cuts = np.flatnonzero(np.diff(whole.steps.starts // most)) + 1
            for rows in np.split(np.arange(len(whole.steps.lengths)), cuts)[len(self.kept) :]:
                batch = self.models.annotate(whole.take(rows) if len(cuts) else whole)
                batch, broken = self._blanked(batch.scored_in_place())
                yield batch, Scored(census, broken)

    def _blanked(self, batch: Batch) -> tuple[Batch, dict[int, Finding]]:
        """With NaN throughout for the candidates that gave no number somewhere. Given scores are refused instead."""
        if batch.given:
            return batch, {}
        logp = batch.scores.logp
        refused = {
            f.candidate - batch.scoring.first
            for f in self.models.remarks.findings
            if f.verdict == Verdict.UNSUPPORTED and f.candidate is not None
        }
        found = {
            k: broken_finding(batch.steps, k, is_broken(logp[k]))
            for k in np.flatnonzero(~np.asarray((logp < np.inf).all(1))).tolist()
            if k not in refused
        }
        blank = np.array([k in found or k in refused for k in range(self.count)])[:, None]
        scores = (
            {name: namespace(x).where(blank, np.nan, x) for name, x in batch.scores.given.items()}
            if blank.any()
            else {}
        )
        return batch.with_scores(**scores), found

    @cached_property
    def inputs(self) -> frozenset[str]:
        """Which of the things that estimators need are at hand."""
        batch = self.kept[0][0] if self.kept else self.models.annotate(self.checked.sample.random_part(256))
        return given_inputs(batch.steps.behavior_logp, batch.scores, batch.steps.clusters is not None)


def score_batches(checked: CheckedLog, models: Models, among: int = 0) -> ScoredLog:
    """A log in memory is scored now, as far as the budget allows; the rest, and a stream, on each pass."""
    log, kept, size = ScoredLog(checked, models, among or checked.sample.count), [], 0
    room = budgets.KEPT_SCORE_BYTES - budgets.CANDIDATE_BYTES * log.among
    if checked.batches.stream is None:
        for batch, scored in log.batches("scoring"):
            kept.append((batch, scored))
            size += sum(leaf.nbytes for leaf in jax.tree.leaves(batch.annotated))
            share = sum(len(each.steps.rewards) for each, _ in kept) / checked.census.steps
            if size > 4 * share * room:  # a small part would save little
                return log
            if size > room:
                break
    return replace(log, kept=tuple(kept))
