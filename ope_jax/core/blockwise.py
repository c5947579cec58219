"""Running a function over many rows, in blocks."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import PyTree


def block_size(rows: PyTree, extra: int = 0) -> int:
    """A power of two: how many of the flat `rows` to take at once, when each yields `extra` more numbers."""
    cells = extra + sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))
    fits = 1 << max(4, (budgets.device().block_cells // max(cells, 1)).bit_length() - 1)
    return min(budgets.device().block_steps, fits)


def take_rows(tree: PyTree, at: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x.take(at, 0), tree)


def blockwise(
    predict: Callable[[int, np.ndarray], PyTree],
    groups: Sequence[np.ndarray],
    size: int,
    length: int,
    dtype: np.typing.DTypeLike = float,
) -> PyTree:
    """[K, `length`, ...] from `predict(group, positions)`, which gives [K, `size`, ...] for `size` positions.

    With folds as the `groups`, this is cross-fitted prediction. Positions that are in no group get 0.
    """
    whole = None
    for group, rows in enumerate(groups):
        for start in range(0, max(len(rows), whole is None), size):  # at least once, to learn the shapes
            at = rows[start : start + size]
            # Not filled with repeats: what is judged from a block as a whole would then rest on a few rows.
            found = jax.device_get(predict(group, np.append(at, np.arange(size - len(at)) % length)))
            if whole is None:
                whole = jax.tree.map(lambda x: np.zeros((len(x), length, *x.shape[2:]), dtype), found)
            for out, part in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=True):
                out[:, at] = part[:, : len(at)]
    return whole


def in_cache(job: Callable[[slice], Any], shape: tuple[int, ...]) -> np.ndarray:
    """[results, K] from `job` on a few rows of [K, n] arrays at a time: NumPy is slow on large intermediates."""
    few = max(1, budgets.CACHED_CELLS // max(shape[1], 1))
    return np.concatenate([job(slice(first, first + few)) for first in range(0, shape[0], few)], 1)
