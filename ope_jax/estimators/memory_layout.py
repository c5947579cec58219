"""How [N, H] arrays lie in memory. Nothing here changes a value."""

from collections.abc import Callable
from functools import reduce
from operator import add

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from ope_jax.core.arrays import Array, constant, namespace

NARROW, UNROLLED = 24, 8  # steps


def is_narrow(x: Array) -> bool:
    """Whether the work on each episode outweighs that on its steps, in compiled code."""
    return namespace(x) is not np and x.shape[1] < NARROW


def by_step(x: Array) -> bool:
    """Short rows do not fill a CPU's vector registers, so there they are held as [H, N]."""
    return is_narrow(x) and jax.default_backend() == "cpu"


def lay(x: Array, flipped: bool) -> Array:
    """From [N, H] to how it is held, or back. XLA cancels a transpose that undoes another."""
    return x.T if flipped else x


def as_held(function: Callable[..., Array], *arrays: Array) -> Array:
    """An elementwise `function`, worked out in the layout that suits the first array."""
    flipped = by_step(arrays[0])
    return lay(function(*(lay(x, flipped) for x in arrays)), flipped)


def down(x: Array, how: str = "sum") -> Array:
    """[H] over the episodes. A product with ones would do for a sum, but adds in sequence and loses float32 digits."""
    if by_step(x) and x.shape[1] == 1:  # ten times slower if that axis is kept
        return getattr(x.T, how)()[None]
    return getattr(x.T, how)(1) if by_step(x) else getattr(x, how)(0)


def along(x: Array, factors: Array) -> Array:
    """[N] `x @ factors`."""
    if x.shape[1] == 1 or (is_narrow(x) and x.shape[1] <= UNROLLED and not by_step(x)):
        return reduce(add, (x[:, step] * factors[step] for step in range(x.shape[1])))
    return factors @ x.T if by_step(x) else x @ factors


def widened(x: Array, columns: int) -> Array:
    """With so many more, of zeros. On a CPU, XLA's pad would leave all that it is fused with unvectorised."""
    if not columns or jax.default_backend() != "cpu":
        return jnp.pad(x, ((0, 0), (0, columns)))
    start = jax.lax.optimization_barrier(0)  # or this would be turned into a pad
    return jax.lax.dynamic_update_slice(jnp.zeros((len(x), x.shape[1] + columns), x.dtype), x, (start, start))


def in_rows(x: Array) -> Array:
    """Left alone, XLA may choose to transpose the whole input for a GPU, and then fail to compile."""
    # The layout spreads from a floor that costs nothing. To constrain `x` itself would gather it from all devices.
    floor = jnp.full_like(x, jnp.fmin(constant(x[0, 0]), -np.inf))
    return jnp.maximum(x, with_layout_constraint(floor, Layout((0, 1))))
