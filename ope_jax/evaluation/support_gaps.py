"""Where the log never shows some actions, and how often each candidate would take them there."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core.arrays import divide
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.origin import Origin
from ope_jax.core.steps import Steps
from ope_jax.evaluation.gap_search import Condition, members, unserved_groups
from ope_jax.inference.action_counts import ActionCounts, Counts
from ope_jax.inference.rules import RESTRICT, UNCOVERED_UNSUPPORTED

# Where every action that was seen was seen this often, one that was not is hardly missing by chance.
OFTEN = 5
NO_ROOM = 0.002  # of probability, left over by the actions seen


class Gap(NamedTuple):
    """Some steps, at which the log shows only the actions `seen`."""

    place: str  # in words
    where: Callable[[Steps], np.ndarray]  # [T]
    seen: np.ndarray | None  # None: at each step, only the action that was taken


def counted_gaps(counts: ActionCounts, logged: bool, origin: Origin) -> Iterator[Gap]:
    """In the whole log and, given `logged` propensities, where they leave no room for another action."""
    cells, overall = counts.cells, Counts(*(x.sum(0) for x in counts.cells))
    seen, counted = np.flatnonzero(overall.steps), overall.steps.sum() == counts.likeliest.steps.sum()
    closed = counted and (overall.steps[seen].min() >= OFTEN or (logged and _is_full(overall)))
    if closed:
        yield Gap("anywhere", lambda steps: steps.step >= 0, seen)
    if not logged:
        return
    yield Gap("where the logged propensity is 1", lambda steps: np.asarray(steps.behavior_logp) > -1e-6, None)
    telling = ((cells.steps == 0) & (overall.steps > 0)).any(1) | (not closed)
    for state in np.flatnonzero(_is_full(cells) & telling & counts.by_state & counted).tolist():
        yield _gap(origin, [(0, "=", state)], np.flatnonzero(cells.steps[state]))


def _is_full(counts: Counts) -> np.ndarray:
    """[...] whether the propensities of the actions seen, [..., A], add up to 1."""
    chances = divide(counts.weight, counts.implied)
    least = chances.min(-1, initial=2 * NO_ROOM, where=chances > 0)
    return np.asarray((np.abs(1 - chances.sum(-1)) < least / 2) & (counts.steps.sum(-1) >= 4 * OFTEN))


def unserved_gaps(batch: Batch) -> Iterator[Gap]:
    """With no propensities to go by: the groups that lack an action beyond chance."""
    for conditions, seen in unserved_groups(batch.steps):
        yield _gap(batch.header.origin, conditions, seen)


def _gap(origin: Origin, conditions: Sequence[Condition], seen: np.ndarray) -> Gap:
    place = " and ".join(origin.describe(*each) for each in conditions)
    return Gap(f"where {place}", partial(members, conditions), seen)


def gap_findings(gaps: list[Gap], sample: Batch, episodes: int) -> tuple[np.ndarray, list[Finding]]:
    """[K] the chance in an episode of an action in a gap, from a sample of the log's `episodes`."""
    steps, origin = sample.steps, sample.header.origin
    rows = [np.flatnonzero(gap.where(steps)) for gap in gaps]
    missed = (_missed_by_scores if sample.given else _missed)(gaps, rows, sample)
    chances = np.average(1 - np.multiply.reduceat(1 - missed, steps.starts, 1), 1, steps.weights)
    chances[~(chances * episodes > OFTEN)] = 0  # the logging policy itself could miss so few
    findings = []
    for k in np.flatnonzero(chances > UNCOVERED_UNSUPPORTED).tolist():
        # The narrowest gap that holds most of it.
        shares = np.array([missed[k, at].sum() for at in rows])
        i = min(np.flatnonzero(shares >= 0.75 * shares.max()), key=lambda i: len(rows[i]))
        seen = gaps[i].seen
        shown = "one action" if seen is None else origin.name_actions(seen)
        reason = (
            f"The log shows only {shown} {gaps[i].place}, and in about {100 * chances[k]:.3g}% of episodes "
            f"it would take an action that the logging policy never takes. {RESTRICT}"
        )
        findings.append(Finding(reason, Verdict.UNSUPPORTED, "weights", k))
    return chances, findings


def _missed(gaps: list[Gap], rows: list[np.ndarray], sample: Batch) -> np.ndarray:
    """[K, T] each candidate's probability of the actions in the gaps."""
    size, told, actions = (
        sample.scoring.choices or 0,
        sample.scoring.told_choices,
        np.asarray(sample.steps.actions),
    )
    wanting = [
        (gap, at)
        for gap, at in zip(gaps, rows, strict=True)
        if gap.seen is None or len(gap.seen) < size or not told
    ]
    if not size or not any(len(at) for _, at in wanting):
        return np.zeros((sample.count, len(actions)))
    shown = np.ones((len(actions), size), bool)
    for gap, at in wanting:
        shown[at] &= (
            actions[at, None] == np.arange(size) if gap.seen is None else np.isin(np.arange(size), gap.seen)
        )
    found = sample.apart(np.arange(len(actions)), behavior_probs=shown).choices()
    missed = np.nan_to_num(np.asarray(found.uncovered))
    # A rule that names an action past the logged ones has no distribution over them.
    return missed if told else np.where(np.isnan(found.logp) & ~np.isnan(sample.scores.logp), 1, missed)


def _missed_by_scores(gaps: list[Gap], rows: list[np.ndarray], sample: Batch) -> np.ndarray:
    """The same from the logged actions' probabilities [K, T], where each is constant throughout a gap."""
    actions, probs = np.asarray(sample.steps.actions), np.exp(sample.scores.logp)
    missed = np.zeros_like(probs)
    for gap, at in zip(gaps, rows, strict=True):
        taken, first, index = np.unique(actions[at], return_index=True, return_inverse=True)
        left = 1 - probs[:, at]
        if gap.seen is not None and len(gap.seen) > 1:
            each = probs[:, at[first]]
            known = (np.abs(probs[:, at] - each[:, index]) < 1e-6).all(1) & (len(taken) == len(gap.seen))
            left = 1 - each.sum(1, keepdims=True)
            # A sum of rounded probabilities may fall short by itself.
            left = np.where(known[:, None] & (left > 0.0051 * len(taken)), left, 0)
        missed[:, at] = np.fmax(missed[:, at], left)
    return missed
