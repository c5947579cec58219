"""Searching a log's features for groups of steps that never get some action."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import divide
from ope_jax.core.steps import Steps
from ope_jax.models.cross_fitting import fitting_rows

FALSE_ALARMS = 1e-3
MAX_FEATURES, MAX_ACTIONS = 1024, 64
MAX_VALUES = 1024  # of a feature that is not an integer, for each to be a group
MAX_PAIRED = 64  # two-valued features
LEAST_STEPS = 5

Condition: TypeAlias = tuple[int, str, Any]  # a feature, one of COMPARISONS, and a value
COMPARISONS = {"=": np.equal, ">": np.greater, "<": np.less}


class Group(NamedTuple):
    conditions: list[Condition]
    counts: np.ndarray  # [A] of the actions in it
    rates: np.ndarray  # [A] of the actions in similar steps
    tries: float  # how many groups like it there are


def unserved_groups(steps: Steps) -> Iterator[tuple[list[Condition], np.ndarray]]:
    """Each group's conditions, and the only actions that it gets."""
    width = len(_columns(steps))
    if not 0 < width <= MAX_FEATURES:
        return
    some = steps.take(fitting_rows(steps, width * budgets.FIT_CELLS // budgets.GROUP_SEARCH_CELLS, 0))
    taken, action = np.unique(np.asarray(some.actions).astype(np.int64), return_inverse=True)
    if not 1 < len(taken) <= MAX_ACTIONS:
        return
    independent = len(np.unique(some.units)) / len(some.lengths)  # a cluster may share one action
    for group in _groups(_columns(some), action, len(taken)):
        missing = min(group.rates[group.counts == 0].max(initial=0), 0.99)
        chance = (1 - missing) ** (independent * group.counts.sum()) * group.tries * width * len(taken)
        seen = taken[group.counts > 0]
        if (
            chance < FALSE_ALARMS
            and np.isin(np.asarray(steps.actions)[members(group.conditions, steps)], seen).all()
        ):
            yield group.conditions, seen


def members(conditions: Sequence[Condition], steps: Steps) -> np.ndarray:
    """[T]."""
    columns = _columns(steps)
    return np.all([COMPARISONS[sign](columns[feature], value) for feature, sign, value in conditions], 0)


def _columns(steps: Steps) -> list[np.ndarray]:
    return [
        column for leaf in jax.tree.leaves(steps.observations) for column in leaf.reshape(len(leaf), -1).T
    ]


def _groups(columns: list[np.ndarray], action: np.ndarray, size: int) -> Iterator[Group]:
    flags: list[Condition] = []
    rates = np.bincount(action) / len(action)
    for feature, column in enumerate(columns):
        order = np.argsort(column)
        values, starts = np.unique(column[order], return_index=True)
        if len(values) <= MAX_VALUES or column.dtype.kind != "f":
            yield from _by_value(feature, values, np.split(action[order], starts[1:]), rates)
        if len(values) > 2:
            yield from _by_range(feature, column[order], action[order], rates)
        elif len(values) == 2 and len(flags) < 2 * MAX_PAIRED:
            flags += [(feature, "=", value) for value in values]
    if flags:
        yield from _by_pair(
            flags, np.stack([columns[i] == x for i, _, x in flags], dtype=np.float32), action, size
        )


def _by_value(
    feature: int, values: np.ndarray, actions: list[np.ndarray], rates: np.ndarray
) -> Iterator[Group]:
    for value, taken in zip(values, actions, strict=True):
        if len(taken) >= LEAST_STEPS:
            yield Group([(feature, "=", value)], np.bincount(taken, minlength=len(rates)), rates, len(values))


def _by_range(feature: int, column: np.ndarray, action: np.ndarray, overall: np.ndarray) -> Iterator[Group]:
    """In a sorted column: before an action's first use, after its last, and in its longest absence."""
    size = len(overall)
    for each in range(size):
        uses = np.flatnonzero(action == each)
        longest = int(np.diff(uses, append=uses[-1]).argmax())
        spans = (None, uses[0]), (uses[-1], None), (uses[longest], uses[min(longest + 1, len(uses) - 1)])
        for left, right in spans:
            start = 0 if left is None else np.searchsorted(column, column[left], "right")
            stop = len(column) if right is None else np.searchsorted(column, column[right])
            if (length := stop - start) < LEAST_STEPS:
                continue
            # The steps on either side tell a sharp edge from a chance that fades.
            beside = np.append(action[max(start - length, 0) : start], action[stop : stop + length])
            edges = [
                (feature, sign, column[at]) for sign, at in ((">", left), ("<", right)) if at is not None
            ]
            counts, rates = (np.bincount(x, minlength=size) for x in (action[start:stop], beside))
            yield Group(
                edges, counts, np.minimum(rates / len(beside), overall), len(uses) if len(edges) == 2 else 2
            )


def _by_pair(flags: list[Condition], holds: np.ndarray, action: np.ndarray, size: int) -> Iterator[Group]:
    """Where two of the conditions hold [C, T], beside where only one of them does."""
    counts = np.stack([holds[:, action == each] @ holds[:, action == each].T for each in range(size)], -1)
    for i, j in np.argwhere(np.triu((counts == 0).any(-1) & (counts.sum(-1) >= LEAST_STEPS), 1)):
        apart = counts[[i, j], [i, j]] - counts[i, j]
        rates = divide(apart, apart.sum(1, keepdims=True)).min(0)
        yield Group([flags[i], flags[j]], counts[i, j], rates, 2 * len(flags))
