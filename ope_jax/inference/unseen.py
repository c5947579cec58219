"""Allowing for outcomes that the heavy episodes happen not to show.

When a few dozen episodes hold much of the weight and share an outcome, they add nothing to the standard
error. The log as a whole tells how much they should have added. To the extent that they fall short, the
interval makes room for more episodes as heavy as the heaviest, at the extreme returns.
"""

from typing import NamedTuple

import numpy as np

from ope_jax.core.arrays import Array, constant, divide, namespace, sqrt
from ope_jax.estimators.outcomes import Outcomes
from ope_jax.estimators.reduction import Sums

REACH = 6.0  # standard deviations; an outcome further out than this is allowed for in any case
HEAVY_TAIL = 0.6  # the tail's shape, 1 / Pareto's index; the variance is infinite from 0.5
TAIL_DEPTHS = 10, 40


class Leverage(NamedTuple):
    """How an estimate spreads over the episodes, and how much their outcomes vary."""

    largest: Array  # the heaviest episode's share of the weight
    inverse_size: Array  # the sum of the squared shares
    variance: Array  # of one episode's outcome


def weight_shares(sums: Sums, outcomes: Outcomes) -> tuple[Array, Array]:
    """[...] the largest share and the sum of squared shares, averaged over the steps where rewards vary."""
    xp, width = namespace(sums, outcomes), sums.weight.shape[-1]
    profile = (
        xp.pad(outcomes.variance[1:], (0, width))[:width] if width > 1 else xp.ones_like(outcomes.mean[:1])
    )
    profile = xp.where(profile.sum() > 0, profile, 1)
    largest = divide(1, sums.weight)  # each column is scaled so that its largest weight is 1
    return constant(largest @ profile / profile.sum()), constant(
        sums.square * largest**2 @ profile / profile.sum()
    )


def unseen_distances(
    value: Array, stderr: Array, leverage: Leverage, outcomes: Outcomes
) -> tuple[Array, Array]:
    """How far below and above `value` an episode that the standard error overlooks could lie."""
    xp = namespace(value, outcomes)
    # A heavy episode pulls the mean its own way, and so shows less spread even when nothing is amiss.
    expected = (
        leverage.variance * leverage.inverse_size * (1 - 2 * leverage.largest + leverage.inverse_size) ** 2
    )
    unshown = constant(xp.clip(1 - divide(stderr**2, expected), 0, 1))
    usual, centre = REACH * sqrt(outcomes.variance[0]), xp.clip(value, outcomes.least, outcomes.greatest)
    below, above = centre - outcomes.least, outcomes.greatest - centre
    return xp.maximum(unshown * below, below - usual), xp.maximum(unshown * above, above - usual)


def tail_shapes(returns: np.ndarray) -> np.ndarray:
    """Hill's estimates for the lower and the upper tail; 0 where there are too few returns to tell."""
    centred = np.sort(returns - np.median(returns))
    sides = -centred, centred[::-1]
    return np.array([max(_hill(side[side > 0], depth) for depth in TAIL_DEPTHS) for side in sides])


def _hill(falling: np.ndarray, depth: int) -> float:
    if len(falling) < 5 * TAIL_DEPTHS[0]:
        return 0.0
    depth = min(depth, len(falling) // 5)
    spacings = np.sort(np.arange(1, depth + 1) * -np.diff(np.log(falling[: depth + 1])))
    # The two widest are cut down: one gap marks a rare outcome of fixed size, not a tail.
    return float(np.minimum(spacings, spacings[-3]).sum() / (depth - 2))
