"""Helpers that let one formula run on JAX arrays and, for small jobs and merges, on float64 NumPy."""

from typing import Any, TypeAlias, TypeVar

import chex
import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = chex.ArrayDevice | chex.ArrayNumpy
PyTree: TypeAlias = Any  # of arrays; the type checker cannot follow a tree's structure through `jax.tree`
A = TypeVar("A", bound=Array)  # results are NumPy arrays where the arguments are

_HOST = {np.ndarray, np.float64, float, int}


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` if any leaf is a JAX array or tracer, else `numpy`."""
    for leaf in jax.tree_util.tree_leaves(trees):
        if type(leaf) not in _HOST and isinstance(leaf, jax.Array):  # the first test is far quicker
            return jnp
    return np


def device_float() -> np.dtype:
    """float32, or float64 where the user has enabled it."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def float64(tree: PyTree) -> PyTree:
    """Host results, widened for merging."""
    return jax.tree.map(lambda x: x.astype(np.float64), tree)


def constant(x: A) -> A:
    """`x`, hidden from differentiation."""
    return jax.lax.stop_gradient(x) if type(x) not in _HOST and isinstance(x, jax.Array) else x


@jax.custom_jvp
def tangent_of(value: Array, twin: Array) -> Array:
    """`value`, differentiated as its equal `twin`, which is otherwise never worked out."""
    return value


tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def divide(top: chex.Numeric, bottom: chex.Numeric) -> Any:
    """`top / bottom`, and 0 where `bottom` is 0, with finite gradients there."""
    xp = namespace(top, bottom)
    empty = bottom == 0
    return xp.where(empty, 0, top / xp.where(empty, 1, bottom))


def sqrt(x: chex.Numeric) -> Any:
    """A square root whose gradient at 0 is 0."""
    xp = namespace(x)
    return xp.where(x <= 0, 0, xp.sqrt(xp.where(x <= 0, 1, x)))


def log(x: chex.Numeric) -> Any:
    """A logarithm that takes 0 to -inf with no warning and a finite gradient."""
    xp = namespace(x)
    with np.errstate(invalid="ignore"):
        return xp.where(x == 0, -np.inf, xp.log(xp.where(x == 0, 1, x)))


def sum_by(index: Array, values: Array, size: int) -> Array:
    """The sum of `values` [n] at each `index` in [0, size)."""
    if namespace(index, values) is np:
        return np.bincount(index, values, size)
    return jax.ops.segment_sum(values, index, size)


def mix_bits(x: Any) -> Any:
    """A well-spread uint32 hash of uint32 values: randomness that ignores order, blocks and devices."""
    for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
        x = (x ^ (x >> np.uint32(shift))) * np.uint32(factor)
    return x ^ (x >> np.uint32(16))


def hash_ids(ids: np.ndarray, seed: int) -> np.ndarray:
    """A uint32 hash of 64-bit ids, different for each seed."""
    ids = np.asarray(ids, np.int64)
    salt = mix_bits(np.array([(seed * 2 + 1) % 2**32], np.uint32))
    return mix_bits(mix_bits((ids >> 32).astype(np.uint32) ^ salt) ^ ids.astype(np.uint32))
