"""Tests of what a table assumes: that only the state and action decide what happens next."""

import numpy as np

from ope_jax.core.arrays import divide, hash_ids
from ope_jax.models.counts.mdp import ENDED, UNCLEAR, Moves

ALARM = 3.7  # in standard normal units; up to 40 tests are made on each log
FALSE_ALARMS = 2e-3  # a bound, which is loose by a factor of about ten
PHASES = 3
LAGS = (1, 2, 3, 4)  # past actions tested one by one, with the first of the episode


def depends_on_step(moves: Moves, step: np.ndarray) -> bool:
    """Whether rewards or transitions change with the step, abruptly or by slow drift."""
    cell = _cross(moves.state, moves.action)
    return _explains([step, _phases(step)], cell, _residuals(moves, cell))


def depends_on_past(moves: Moves, step: np.ndarray, stepwise: bool) -> bool:
    """Whether earlier steps tell more about this one's outcome than the state does."""
    later = np.flatnonzero(step > 0)
    if not len(later):
        return False
    pair = _cross(moves.state, moves.action)
    cell = _cross(pair, step) if stepwise else pair
    lucky = _centred(moves.reward, moves.weight, cell) > 0
    actions = [moves.action[later - np.minimum(lag, step[later])] for lag in (*LAGS, len(step))]
    marks = np.cumsum(hash_ids(moves.action, 0), dtype=np.int64)
    first = later - step[later]
    habit = (marks[later - 1] - np.where(first > 0, marks[first - 1], 0)) / step[later]  # of all past actions
    contexts = [*actions, _phases(habit), pair[later - 1], lucky[later - 1]]
    # Weighted rows may have been picked by their rewards, which plain counts would mistake for memory.
    if np.ptp(moves.weight) == 0 and _stands_out(lucky[later], cell[later], _cross(cell[later], actions[0])):
        return True
    return _explains(contexts, cell[later], _residuals(moves.take(later), cell[later]))


def _stands_out(event: np.ndarray, cell: np.ndarray, group: np.ndarray) -> bool:
    """Whether any one group has far more or fewer of `event` than its cell, by Chernoff's bound.

    A handful of steps can suffice, where `_agreement` needs a dozen or more.
    """
    size, usual = np.bincount(group), np.zeros(group.max() + 1)
    usual[group] = divide(np.bincount(cell, event), np.bincount(cell))[cell]
    rate = np.bincount(group, event) / size
    surprise = sum(
        p * np.log(np.where(p > 0, divide(p, q), 1)) for p, q in ((rate, usual), (1 - rate, 1 - usual))
    )
    return bool(np.max(size * surprise) > np.log(len(size) / FALSE_ALARMS))


def _phases(values: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.quantile(values, np.arange(1, PHASES) / PHASES), values)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(first * (int(second.max()) + 1) + second, return_inverse=True)[1]


def _centred(values: np.ndarray, weight: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Weighted differences from each cell's mean; exactly 0 in a cell of equal values."""
    sample = np.zeros(cell.max() + 1)
    sample[cell[weight > 0]] = values[weight > 0]
    values = values - sample[cell]
    return weight * (values - divide(np.bincount(cell, weight * values), np.bincount(cell, weight))[cell])


def _residuals(moves: Moves, cell: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """(residual, weight) of the reward, of ending, and of two random numbers given to each next state."""
    outcomes = [(moves.reward, moves.weight), (moves.after == ENDED, moves.weight * (moves.after != UNCLEAR))]
    for seed in (0, 1):
        marks = hash_ids(np.arange(max(moves.after.max(), 0) + 1), seed) / 2**32
        outcomes.append((marks[np.maximum(moves.after, 0)], moves.weight * (moves.after >= 0)))
    centred = [(_centred(values, weight, cell), weight) for values, weight in outcomes]
    return [(residual / np.abs(residual).max(), weight) for residual, weight in centred if residual.any()]


def _explains(
    contexts: list[np.ndarray], cell: np.ndarray, residuals: list[tuple[np.ndarray, np.ndarray]]
) -> bool:
    groups = (_cross(cell, context) for context in contexts)
    return any(_agreement(*outcome, cell, group) > ALARM for group in groups for outcome in residuals)


def _agreement(residual: np.ndarray, weight: np.ndarray, cell: np.ndarray, group: np.ndarray) -> float:
    """A z-score of how much the residuals within each group, a part of a cell, share a sign.

    It sums the products of distinct residuals in a group, so one outlier cannot raise the alarm.
    """
    parent = np.zeros(group.max() + 1, int)
    parent[group] = cell
    count = np.bincount(cell, weight > 0)
    square = residual**2 * (count / np.maximum(count - 1, 1))[cell]
    share = divide(np.bincount(group, weight), np.bincount(cell, weight)[parent])
    spread = np.bincount(group, square)
    expected = spread * (1 - 2 * share) + share**2 * np.bincount(cell, square)[parent]  # after centring
    excess = np.sum(np.bincount(group, residual) ** 2 - expected)
    # The second part keeps a floor under the variance where a few large residuals make up a group.
    products = np.maximum(spread**2 - np.bincount(group, square**2), 0) + (share * spread) ** 2
    variances = 2 * products * (1 - share) ** 2 * (1 + 2 * share)
    if excess <= 0 or variances.sum() < 1e-12:
        return 0.0
    # Read as a chi-square with as many degrees as there are groups that matter (Wilson-Hilferty).
    degrees = max(variances.sum() ** 3 / np.sum(variances**1.5) ** 2 / 2, 1)
    ratio = 1 + excess / np.sqrt(variances.sum()) * np.sqrt(2 / degrees)
    return float((np.cbrt(ratio) - 1 + 2 / (9 * degrees)) / np.sqrt(2 / (9 * degrees)))
