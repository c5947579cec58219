"""Cumulative importance ratios in log space."""

import chex
import jax
import numpy as np

from ope_jax.core.arrays import Array, namespace
from ope_jax.estimators.memory_layout import by_step, in_rows, widened

# Infinities do not survive a matrix product, so two finite numbers stand in for them. Any sum that holds
# ZERO is still an exact zero weight, and one INFINITE outweighs every ZERO in an episode.
ZERO = -1e20
INFINITE = 1e30

LANES = 8  # rows a multiple of this wide keep exp in vector registers on a CPU
DIRECT_WIDTH = 128  # up to here one triangular product is the fastest prefix sum
CHUNKS = 32, 40, 48, 56, 64  # one that divides the row saves padding it


def is_infinite(log_weight: Array) -> Array:
    return (log_weight > INFINITE / 10) & (log_weight < np.inf)


def prefix_sum(x: Array) -> Array:
    """Running sums along the rows of finite [N, H], as [N, >= H]: spare columns repeat the last.

    XLA's own cumsum takes two to three times as long as these matrix products.
    """
    xp = namespace(x)
    count, width = x.shape
    if width == 1:
        return x
    if xp is np:
        return np.cumsum(x, 1)
    if width <= DIRECT_WIDTH:
        ones = np.triu(np.ones((width, width), x.dtype))
        if by_step(x):
            return (ones.T @ x.T).T
        if jax.default_backend() != "cpu":
            return in_rows(x @ ones)
        return x @ np.triu(np.ones((width, width + -width % LANES), x.dtype))
    # Long rows are cut into chunks. Each chunk's first entry takes in the total of those before it.
    size = next((size for size in CHUNKS if width % size == 0), CHUNKS[0])
    chunks = widened(x, -width % size).reshape(-1, size)
    totals = (chunks @ np.ones(size, x.dtype)).reshape(count, -1)
    before = prefix_sum(xp.pad(totals[:, :-1], ((0, 0), (1, 0))))[:, : totals.shape[1]]
    chunks = jax.lax.dynamic_update_slice(chunks, chunks[:, :1] + before.reshape(-1, 1), (0, 0))
    return prefix_sum(chunks).reshape(count, -1)


def log_discounts(gamma: chex.Numeric, width: int) -> Array:
    """[width] t log(gamma). Kept in logs because gamma^t may underflow where the weight overflows."""
    xp = namespace(gamma)
    return xp.arange(width, dtype=xp.result_type(gamma)) * xp.where(
        gamma > 0, xp.log(xp.where(gamma > 0, gamma, 1)), ZERO
    )
