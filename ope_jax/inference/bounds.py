"""Bounds that hold at any sample size, given bounds on the return.

With G in [low, high], the margins w (G - low) and w (high - G) are non-negative, and their means are at most
value - low and high - value (less, where the log lacks coverage). So a lower bound on the mean of a
non-negative variable gives both ends. Margins are kept as histograms, which merge and ignore order. Each is
split between the two grid points around it so that the mean is kept; every bound here is concave in the
margins, so that can only loosen it.
"""

import numpy as np

from ope_jax.core.errors import InputError

PER_OCTAVE = 64
LOWEST, HIGHEST = -16, 24  # octaves around the unit; a larger margin is cut down, which loosens too
GRID = np.append(0, 2 ** (np.arange(LOWEST * PER_OCTAVE, HIGHEST * PER_OCTAVE + 1) / PER_OCTAVE))
METHODS = ("betting", "bernstein", "hoeffding")


def check_bounds(name: str, pair: tuple[float, float] | None) -> tuple[float, float] | None:
    if pair is None:
        return None
    if np.shape(pair) != (2,) or not pair[0] < pair[1] or not np.isfinite(pair).any():
        raise InputError(f"{name} is {pair!r}: expected (low, high) with low < high, at least one finite.")
    return float(pair[0]), float(pair[1])


def bounds_on_return(rewards: tuple[float, float], gamma: float, longest: float) -> tuple[float, float]:
    """For episodes of 1 to `longest` steps; `longest` may be infinite."""
    spans = [steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma) for steps in (1, longest)]
    low, high = ([reward * span if reward else 0.0 for span in spans] for reward in rewards)
    return min(low), max(high)


def _unit(limits: tuple[float, float]) -> float:
    span = limits[1] - limits[0]
    return span if 0 < span < np.inf else 1.0


def histograms(log_weight: np.ndarray, returns: np.ndarray, limits: tuple[float, float]) -> np.ndarray:
    """[2, K, grid] of the margins above the lower limit and below the upper one."""
    counts = np.zeros((2, len(log_weight), len(GRID)))
    for side, gaps in zip(counts, (returns - limits[0], limits[1] - returns), strict=True):
        if not np.isfinite(gaps).all():
            continue
        gaps = np.maximum(gaps, 0) / _unit(limits)
        for row, logs in zip(side, log_weight, strict=True):
            margins = np.fmin(np.exp(np.minimum(logs, 700, dtype=np.float64)) * gaps, GRID[-1])
            cells = (np.log2(np.maximum(margins, GRID[1] / 2)) - LOWEST) * PER_OCTAVE + 1
            cells = cells.clip(0, len(GRID) - 2).astype(np.intp)
            upper = ((margins - GRID[cells]) / (GRID[cells + 1] - GRID[cells])).clip(0, 1)
            row += np.bincount(cells, 1 - upper, len(GRID)) + np.bincount(cells + 1, upper, len(GRID))
    return counts


def guaranteed(
    counts: np.ndarray, episodes: int, limits: tuple[float, float], confidence: float
) -> dict[str, np.ndarray]:
    """[2, K] lower and upper bounds by each of METHODS, from `histograms`."""
    risk = (1 - confidence) / 2
    used = counts.any((0, 1))
    flat, grid = np.concatenate(counts[..., used]), GRID[used]
    result = {}
    for name, method in zip(METHODS, (_betting, _bernstein, _hoeffding), strict=True):
        above, below = np.maximum(method(flat, grid, episodes, risk), 0).reshape(2, -1) * _unit(limits)
        # The two ends cross only when one has failed; then nothing narrower than their hull is claimed.
        result[name] = np.sort([limits[0] + above, limits[1] - below], 0).clip(*limits)
    return result


def _betting(counts: np.ndarray, grid: np.ndarray, episodes: int, risk: float) -> np.ndarray:
    """The largest mean m against which betting would have multiplied a stake by 1 / risk.

    Wealth is prod(1 - b + b x / m), averaged over fixed stakes b (Waudby-Smith & Ramdas 2024): it has mean
    at most 1 if m is at least the true mean, needs no cap on x, and does not depend on the order.
    """
    stakes = np.append(0.7 / 2.0 ** np.arange(int(np.log2(episodes) / 2) + 3), 0.95)
    # log wealth = n log(1 - b) + sum log(1 + s x) at s = b / ((1 - b) m). The sum is concave in s, so
    # interpolating it from a table errs on the safe side.
    lowest, per_octave = LOWEST - 20, 24
    slopes = 2 ** (lowest + np.arange((HIGHEST - lowest) * per_octave) / per_octave)
    table = counts @ np.log1p(grid[:, None] * slopes)
    low, high = np.zeros(len(counts)), counts @ grid / episodes
    for _ in range(30):
        mean = (low + high) / 2
        slope = np.minimum(stakes / (1 - stakes) / np.maximum(mean, 1e-300)[:, None], slopes[-1])
        cell = ((np.log2(slope) - lowest) * per_octave).clip(0, len(slopes) - 2).astype(np.intp)
        left, right = np.take_along_axis(table, cell, 1), np.take_along_axis(table, cell + 1, 1)
        gains = left + (right - left) * (slope - slopes[cell]) / (slopes[cell + 1] - slopes[cell])
        wealth = np.logaddexp.reduce(gains + episodes * np.log1p(-stakes), 1) - np.log(len(stakes))
        refuted = wealth >= -np.log(risk)
        low, high = np.where(refuted, mean, low), np.where(refuted, high, mean)
    return low


def _capped(counts: np.ndarray, grid: np.ndarray, episodes: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Mean, variance and cap. The classical bounds need a known range; capping only lowers the mean."""
    cap = 2.0 ** round(np.log2(episodes) / 4)
    values = np.minimum(grid, cap)
    mean = counts @ values / episodes
    return mean, np.maximum(counts @ values**2 - episodes * mean**2, 0) / max(episodes - 1, 1), cap


def _hoeffding(counts: np.ndarray, grid: np.ndarray, episodes: int, risk: float) -> np.ndarray:
    mean, _, cap = _capped(counts, grid, episodes)
    return mean - cap * np.sqrt(-np.log(risk) / (2 * episodes))


def _bernstein(counts: np.ndarray, grid: np.ndarray, episodes: int, risk: float) -> np.ndarray:
    """Maurer & Pontil (2009)."""
    mean, variance, cap = _capped(counts, grid, episodes)
    log = np.log(2 / risk)
    return mean - np.sqrt(2 * variance * log / episodes) - 7 * cap * log / (3 * max(episodes - 1, 1))
