"""How rewards and returns vary over the log as a whole. All candidates share this, and it merges."""

from typing import NamedTuple

import chex
import jax
import numpy as np

from ope_jax.core.arrays import Array, constant, divide, namespace
from ope_jax.estimators.block import Block


class Outcomes(NamedTuple):
    """Of the discounted return, then of each step's discounted reward, by row weight."""

    weight: Array
    square_weight: Array
    mean: Array  # [1 + H]
    variance: Array  # [1 + H]
    least: Array  # of the returns
    greatest: Array

    @property
    def inverse_size(self) -> Array:
        """One over the effective number of rows."""
        return divide(self.square_weight, self.weight**2)


def outcomes_of(block: Block) -> Outcomes:
    xp, weights = block.xp, block.row_weights
    shares = divide(weights, weights.sum())

    def describe(x: Array, discounts: chex.Numeric) -> tuple[Array, Array]:
        mean = _average(shares, x)
        return mean * discounts, _average(shares, (x - mean) ** 2) * discounts**2

    parts = describe(block.returns[:, None], 1), describe(block.rewards, block.discounts)
    mean, variance = (xp.concatenate(each) for each in zip(*parts, strict=True))
    least, greatest = (xp.where(weights > 0, block.returns, edge) for edge in (np.inf, -np.inf))
    found = Outcomes(weights.sum(), (weights**2).sum(), mean, variance, least.min(), greatest.max())
    return jax.tree.map(constant, found)


def _average(shares: Array, x: Array) -> Array:
    """A product is several times quicker than a sum, but JAX refuses one along an explicitly sharded axis."""
    sharded = isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)
    return (shares[:, None] * x).sum(0) if sharded else shares @ x


def merge_outcomes(left: Outcomes, right: Outcomes) -> Outcomes:
    xp, weight = namespace(left, right), left.weight + right.weight
    width = max(len(left.mean), len(right.mean))
    left, right = _widen(left, width - 1), _widen(right, width - 1)
    share, gap = divide(right.weight, weight), right.mean - left.mean
    return Outcomes(
        weight,
        left.square_weight + right.square_weight,
        left.mean + share * gap,
        (1 - share) * left.variance + share * right.variance + share * (1 - share) * gap**2,
        xp.minimum(left.least, right.least),
        xp.maximum(left.greatest, right.greatest),
    )


def _widen(outcomes: Outcomes, steps: int) -> Outcomes:
    """With later steps, in which these episodes have ended and earn nothing."""
    xp, extra = namespace(outcomes), (0, steps + 1 - len(outcomes.mean))
    return outcomes._replace(mean=xp.pad(outcomes.mean, extra), variance=xp.pad(outcomes.variance, extra))
