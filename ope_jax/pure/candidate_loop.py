"""The loop over candidates, in groups whose scratch memory does not grow with their number."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, namespace


def group_size(cells: int) -> int:
    """How many candidates of `cells` cells each to reduce at once on the default back end."""
    fits = budgets.device().group_cells // cells
    if jax.default_backend() != "cpu":
        return max(1, fits)
    # A power of two: XLA leaves narrow rows unvectorised when it cannot split them evenly between threads.
    return 1 << max(0, fits.bit_length() - 1)


def lanes_for(cells: int) -> int:
    """XLA spreads only large operations over a CPU's cores, so small candidates go two abreast."""
    return 2 if jax.default_backend() == "cpu" and cells <= budgets.CPU.group_cells else 1


def map_candidates(
    function: Callable[[PyTree], PyTree], stacked: PyTree, group: int, lanes: int = 1
) -> PyTree:
    """`function` over axis 0, `group` at a time: scratch memory follows `group`, not the number of candidates.

    With `lanes` above 1, that many groups are in flight at once.
    """
    count = len(jax.tree.leaves(stacked)[0])
    if namespace(stacked) is np:
        results = [function(jax.tree.map(lambda x, k=k: x[k], stacked)) for k in range(count)]
        return jax.tree.map(lambda *leaves: np.stack(leaves), *results)
    if group >= count > 1:
        return jax.vmap(function)(stacked)
    function = jax.checkpoint(function, prevent_cse=False)  # else a gradient stores every candidate's scratch
    if group == 1 or count == 1:
        return _loop(function, stacked, lanes)
    # A round takes every `rounds`-th candidate, so that one sharded over `group` devices stays where it is.
    rounds = -(-count // group)
    if count % group:

        def pick(i: Array) -> PyTree:
            return jax.tree.map(lambda x: x[jnp.minimum(jnp.arange(group) * rounds + i, count - 1)], stacked)
    else:

        def pick(i: Array) -> PyTree:
            return jax.tree.map(lambda x: x.reshape(group, rounds, *x.shape[1:])[:, i], stacked)

    results = _loop(lambda i: jax.vmap(function)(pick(i)), jnp.arange(rounds), lanes)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:count], results)


def _loop(function: Callable[[PyTree], PyTree], stacked: PyTree, lanes: int) -> PyTree:
    return jax.lax.scan(lambda _, one: (None, function(one)), None, stacked, unroll=lanes)[1]
