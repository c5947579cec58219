"""What the logged actions say of the logged propensities, whatever the candidates are."""

from functools import reduce
from typing import NamedTuple

import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, divide
from ope_jax.core.checks import is_discrete
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.steps import Steps

MAX_CELLS = 2**18  # states x actions; past it, states are pooled
FALSE_ALARMS = 1e-4
TOLERATED = 1.03  # times as often as its propensity says, which rounding can cause
LEAST_CLUSTERS = 10  # to measure how far they share their actions
LEAST_LOG = -30.0  # keeps 1 / p^2 finite


class Counts(NamedTuple):
    """Sums over some steps, with row weights w and propensities p."""

    steps: np.ndarray
    weight: np.ndarray  # of w
    implied: np.ndarray  # of w / p: for one action, the number of steps at which it could have been taken
    variance: np.ndarray  # of `implied`


class ActionCounts(NamedTuple):
    cells: Counts  # [S, A], by integer observation; one row if the observation is anything else
    by_state: bool
    likeliest: Counts  # [2] of the other steps, then of those whose action had a propensity above 1/2

    def merge(self, other: "ActionCounts") -> "ActionCounts":
        both = [np.stack(each.cells) for each in (self, other)]
        by_state = (
            self.by_state and other.by_state and np.maximum(*(x[0].shape for x in both)).prod() <= MAX_CELLS
        )
        both = both if by_state else [x.sum(1, keepdims=True) for x in both]
        shape = np.maximum(both[0].shape, both[1].shape)
        cells = np.add(*(np.pad(x, [(0, n) for n in shape - x.shape]) for x in both))
        return ActionCounts(Counts(*cells), bool(by_state), Counts(*np.add(self.likeliest, other.likeliest)))


def count_actions(steps: Steps) -> ActionCounts | None:
    """None unless an action is one whole number. Without propensities, each is taken as 1."""
    taken = np.asarray(steps.actions)
    if taken.ndim != 1 or not (is_discrete(taken) or (taken % 1 == 0).all()):
        return None
    seen, countable = steps.observations, (taken >= 0) & (taken < np.float64(MAX_CELLS - 1))
    action = np.where(countable, taken, 0).astype(np.int32)  # ids too large to count by are left out
    size = int(action.max()) + 1
    by_state = isinstance(seen, np.ndarray) and seen.ndim == 1 and is_discrete(seen)
    by_state = by_state and seen.min() >= 0 and (int(seen.max()) + 1) * size <= MAX_CELLS
    states = int(seen.max()) + 1 if by_state else 1
    cell = np.where(countable, seen.astype(np.int32) * size + action if by_state else action, states * size)
    logp = np.zeros(len(action)) if steps.behavior_logp is None else steps.behavior_logp
    weights = None if steps.weights is None else steps.step_weights

    def summed(at: slice) -> np.ndarray:
        inverse = np.exp(-np.maximum(logp[at], LEAST_LOG, dtype=float))
        weight, bins = None if weights is None else weights[at], 2 * cell[at] + (inverse < 2 / TOLERATED)
        implied = inverse if weight is None else inverse * weight
        terms = None, weight, implied, implied * np.maximum(inverse - 1, 0)
        return np.array([np.bincount(bins, x, 2 * states * size + 2).reshape(-1, 2) for x in terms], float)

    block = max(budgets.CACHED_CELLS, 4 * states * size)
    sums = reduce(np.add, (summed(slice(start, start + block)) for start in range(0, len(cell), block)))
    sums[-1] *= _dependence(steps, np.where(countable, action.astype(np.int64) + 1, 0))
    cells = sums[:, :-1].sum(-1).reshape(-1, states, size)
    return ActionCounts(Counts(*cells), bool(by_state), Counts(*sums.sum(1)))


def _dependence(steps: Steps, action: np.ndarray) -> float:
    """How much row weights, and clusters that share their actions, may raise the variance of a count."""
    factor = 1.0 if steps.weights is None else float(steps.weights.max())
    if steps.clusters is None:
        return factor
    _, cluster, episodes = np.unique(steps.clusters, return_inverse=True, return_counts=True)
    most, sizes = episodes @ episodes / episodes.sum(), np.bincount(cluster, steps.lengths)
    if len(sizes) < LEAST_CLUSTERS:
        return factor * most
    pairs, counts = np.unique(action * len(sizes) + cluster[steps.episode], return_counts=True)
    (which, where), shares = np.divmod(pairs, len(sizes)), np.bincount(action) / len(action)
    # Each action's design effect: sum over clusters of (count - share x size)^2, over its binomial value.
    spread = np.bincount(which, counts * (counts - 2 * shares[which] * sizes[where])) + shares**2 * (
        sizes @ sizes
    )
    effect = divide(spread, len(action) * shares * (1 - shares)).max() if shares.max() < 1 else most
    return factor * float(np.clip(2 * effect, 1, most))  # doubled, as it is only an estimate


def refuted_propensities(counts: ActionCounts) -> list[Finding]:
    """No action can have been available at more steps than there are, nor two have had a chance above 1/2."""
    cells, likeliest = counts.cells, Counts(*(x[1:] for x in counts.likeliest))
    total, visits = counts.likeliest.weight.sum(), cells.weight.sum(1, keepdims=True)
    tests = {
        "action {0} is": (Counts(*(x.sum(0) for x in cells)), total),
        "the likeliest action is": (likeliest, total),
        "in state {0}, action {1} is": (cells, visits + total - visits.sum()),  # with the steps of large ids
    }
    alarm = np.sqrt(2 * np.log((2 * np.count_nonzero(cells.steps) + 1) / FALSE_ALARMS))
    for subject, (found, available) in tests.items():
        z = divide(found.implied - TOLERATED * available, np.sqrt(found.variance))
        if z.max() > alarm:
            worst = np.unravel_index(z.argmax(), z.shape)
            reason = (
                f"The logged propensities are wrong: {subject.format(*worst)} taken "
                f"{divide(found.implied, available)[worst]:.3g} times as often as they allow. Correct them, or "
                "leave them out so that they are estimated."
            )
            return [Finding(reason, Verdict.UNRELIABLE, "weights")]
    return []


def rounding_error(logp: Array, behavior_logp: np.ndarray) -> np.ndarray:
    """[K] how far a step's mean ratio could be from 1, if the probabilities in `logp` [K, n] look rounded."""
    probs = np.exp(np.minimum(logp, 0), dtype=float)

    def on_grid(step: float) -> np.ndarray:
        return np.asarray((np.abs(probs - step * np.round(probs / step)) < 3e-7).all(-1))

    # Multiples of 0.05 were most likely meant as they stand.
    half = np.select([on_grid(step) for step in (0.05, 0.01, 0.001, 0.0001)], [0, 0.005, 0.0005, 0.00005])
    return np.minimum(half * np.exp(-np.maximum(behavior_logp, LEAST_LOG), dtype=float).mean(), TOLERATED - 1)
