"""Where the log never shows some actions, and how often each candidate would take them there."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from ope_jax.core.arrays import divide
from ope_jax.core.log import Origin
from ope_jax.core.steps import Steps
from ope_jax.core.verdict import Finding, Verdict
from ope_jax.inference.action_counts import ActionCounts
from ope_jax.inference.rules import RESTRICT, UNCOVERED_UNSUPPORTED
from ope_jax.models.choices import Chooser

# Where every action that was seen was seen this often, one that was not is hardly missing by chance.
OFTEN = 5
NO_ROOM = 0.002  # of probability, left over by the actions seen
FALSE_ALARMS = 1e-3
MAX_FEATURES, MAX_VALUES, MAX_ACTIONS = 1024, 1024, 64  # that are searched for groups
MASK_CELLS = 2**22


class Gap(NamedTuple):
    """Some steps, at which the log shows only the actions `seen`."""

    place: str  # in words
    where: Callable[[Steps], np.ndarray]  # [T]
    seen: np.ndarray | None  # None: at each step, only the action that was taken


def counted_gaps(counts: ActionCounts, logged: bool, origin: Origin) -> Iterator[Gap]:
    """In the whole log and, given `logged` propensities, where they leave no room for another action."""
    cells = counts.cells
    overall = cells.steps.sum(0)
    if overall.sum() == counts.likeliest.steps.sum() and overall[overall > 0].min() >= OFTEN:
        yield Gap("anywhere", lambda steps: steps.step >= 0, np.flatnonzero(overall))
    if not logged:
        return
    yield Gap("where the logged propensity is 1", lambda steps: np.asarray(steps.behavior_logp) > -1e-6, None)
    full = np.abs(1 - divide(cells.weight, cells.implied).sum(1)) < NO_ROOM
    full &= ((cells.steps == 0) | (cells.steps >= OFTEN)).all(1) & ((cells.steps == 0) & (overall > 0)).any(1)
    for state in np.flatnonzero(full & counts.by_state).tolist():
        yield _group(origin, 0, "=", state, np.flatnonzero(cells.steps[state]))


def group_gaps(steps: Steps, origin: Origin) -> Iterator[Gap]:
    """With no propensities to go by: groups, marked out by one feature, that lack an action beyond chance."""
    taken, action = np.unique(np.asarray(steps.actions), return_inverse=True)
    columns = _columns(steps)
    if not 1 < len(taken) <= MAX_ACTIONS or len(columns) > MAX_FEATURES:
        return
    evidence = len(np.unique(steps.units)) / len(steps.lengths)  # a cluster may share one action
    for index, column in enumerate(columns):
        groups = list(_groups(column, action, len(taken)))
        bar = np.log(FALSE_ALARMS / (len(columns) * len(taken) * max(len(groups), 1)))
        for sign, value, counts, rates in groups:
            if evidence * counts.sum() * np.log1p(-min(rates[counts == 0].max(initial=0), 0.99)) < bar:
                yield _group(origin, index, sign, value, taken[counts > 0])


def _group(origin: Origin, feature: int, sign: str, value: Any, seen: np.ndarray) -> Gap:
    compare = {"=": np.equal, ">": np.greater, "<": np.less}[sign]
    return Gap(
        f"where {origin.describe(feature, sign, value)}",
        lambda steps: compare(_columns(steps)[feature], value),
        seen,
    )


def _columns(steps: Steps) -> list[np.ndarray]:
    return [
        column for leaf in jax.tree.leaves(steps.observations) for column in leaf.reshape(len(leaf), -1).T
    ]


def _groups(
    column: np.ndarray, action: np.ndarray, size: int
) -> Iterator[tuple[str, Any, np.ndarray, np.ndarray]]:
    """A comparison and its value; [A] the actions' counts in that group, and their rates outside it."""
    order = np.argsort(column)
    column, action = column[order], action[order]
    values, starts = np.unique(column, return_index=True)
    if len(values) <= MAX_VALUES or column.dtype.kind != "f":
        rates = np.bincount(action, minlength=size) / len(action)
        for value, start, stop in zip(values, starts, [*starts[1:], len(column)], strict=True):
            if stop - start >= OFTEN:
                yield "=", value, np.bincount(action[start:stop], minlength=size), rates
    if len(values) <= 2:
        return
    for sign, x, taken in ((">", column, action), ("<", column[::-1], action[::-1])):
        # Past an action's last use. The steps just inside tell a sharp edge from a chance that fades.
        for edge in np.unique([x[np.flatnonzero(taken == each)[-1]] for each in range(size)]):
            stop = np.flatnonzero(x == edge)[-1] + 1
            inside = taken[max(2 * stop - len(x), 0) : stop]
            if stop < len(x):
                counts = np.bincount(taken[stop:], minlength=size)
                yield sign, edge, counts, np.bincount(inside, minlength=size) / len(inside)


def gap_findings(
    gaps: list[Gap], steps: Steps, candidates: Any, chooser: Chooser | None, episodes: int, origin: Origin
) -> tuple[np.ndarray, list[Finding]]:
    """[K] the chance in an episode of an action in a gap, from a sample `steps` of the log's `episodes`."""
    rows = [np.flatnonzero(gap.where(steps)) for gap in gaps]
    if chooser is None:
        missed = _missed_by_scores(gaps, rows, np.asarray(steps.actions), np.exp(candidates.logp))
    else:
        missed = _missed(gaps, rows, steps, candidates, chooser)
    chances = np.average(1 - np.multiply.reduceat(1 - missed, steps.starts, 1), 1, steps.weights)
    chances[~(chances * episodes > OFTEN)] = 0  # the logging policy itself could miss so few
    findings = []
    for k in np.flatnonzero(chances > UNCOVERED_UNSUPPORTED).tolist():
        # The narrowest gap that holds most of it.
        shares = np.array([missed[k, at].sum() for at in rows])
        i = max(np.flatnonzero(shares >= 0.9 * shares.max()), key=lambda i: (-len(rows[i]), i))
        seen = gaps[i].seen
        shown = "one action" if seen is None else origin.name_actions(seen)
        reason = (
            f"The log shows only {shown} {gaps[i].place}, and in about {100 * chances[k]:.3g}% of episodes "
            f"it would take an action that is never logged. {RESTRICT}"
        )
        findings.append(Finding(reason, Verdict.UNSUPPORTED, "weights", k))
    return chances, findings


def _missed(
    gaps: list[Gap], rows: list[np.ndarray], steps: Steps, candidates: Any, chooser: Chooser
) -> np.ndarray:
    """[K, T] each candidate's probability of the actions in the gaps."""
    size, actions = chooser.choices or 0, np.asarray(steps.actions)
    missed, told = np.zeros((len(chooser.kinds), len(actions))), any(kind.choices for kind in chooser.kinds)
    wanting = [
        (gap, at)
        for gap, at in zip(gaps, rows, strict=True)
        if gap.seen is None or len(gap.seen) < size or not told
    ]
    if not size or size * len(actions) > MASK_CELLS or not any(len(at) for _, at in wanting):
        return missed
    shown = np.ones((len(actions), size), bool)
    for gap, at in wanting:
        shown[at] &= (
            actions[at, None] == np.arange(size) if gap.seen is None else np.isin(np.arange(size), gap.seen)
        )
    apart = Steps(
        steps.rewards, np.ones(len(actions), int), None, actions, steps.observations, shown, steps.action_mask
    )
    found = chooser.scores(apart, candidates)
    if told:
        return np.nan_to_num(np.asarray(found.uncovered))
    # A rule that names an action past the logged ones has no distribution over them.
    beyond = np.isnan(found.logp) & ~np.isnan(
        chooser.scores(replace(apart, behavior_probs=None), candidates).logp
    )
    return np.where(beyond, 1, np.nan_to_num(np.asarray(found.uncovered)))


def _missed_by_scores(
    gaps: list[Gap], rows: list[np.ndarray], actions: np.ndarray, probs: np.ndarray
) -> np.ndarray:
    """The same from the logged actions' probabilities [K, T], where each is constant throughout a gap."""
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
