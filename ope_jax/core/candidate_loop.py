"""The loop over candidates, in groups whose scratch memory does not grow with their number."""

import math
from collections.abc import Callable

import jax
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, constant, namespace, tangent_of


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


def across_devices(group: int, count: int, shards: int | None) -> int:
    """A group that takes as many from each device. `shards` is None where the split cannot be seen, as under `jit`."""
    if shards:
        return shards * group
    shards = math.gcd(count, jax.device_count())
    return shards * max(group // shards, 1)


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
    group = min(group, count)
    # A round takes a few from each of some equal runs, so that candidates split over devices stay where they are.
    runs = math.gcd(group, count, jax.device_count())
    length, few = count // runs, group // runs
    rounds = -(-length // few)
    few = few if jax.default_backend() == "cpu" else -(-length // rounds)  # even groups waste least
    starts = np.minimum(few * np.arange(rounds), length - few)  # the last may overlap the one before
    places = starts[:, None] + np.arange(few)

    def in_runs(x: Array) -> Array:
        return x.reshape(runs, length, *x.shape[1:]) if runs > 1 else x

    def one_round(given: tuple[Array, PyTree]) -> PyTree:
        def pick(x: Array, twin: Array) -> Array:
            found = jax.lax.dynamic_slice_in_dim(in_runs(constant(x)), given[0], few, int(runs > 1))
            # A slice costs no copy, but its gradient would add an array for all candidates in every round.
            return tangent_of(found.reshape(twin.shape), twin)

        picked = jax.tree.map(pick, stacked, given[1])
        if runs * few > 1:
            return jax.vmap(function)(picked)
        return jax.tree.map(lambda x: x[None], function(jax.tree.map(lambda x: x[0], picked)))

    def in_rounds(x: Array) -> Array:
        x = x.reshape(runs, length, *x.shape[1:])
        x = x[:, places] if length % few else x.reshape(runs, rounds, few, *x.shape[2:])
        return x.swapaxes(0, 1).reshape(rounds, runs * few, *x.shape[3:])

    def in_order(x: Array) -> Array:
        x = (
            x.reshape(rounds, runs, few, *x.shape[2:])
            .swapaxes(0, 1)
            .reshape(runs, rounds * few, *x.shape[2:])
        )
        x = x[:, np.unique(places, return_index=True)[1]] if length % few else x
        return x.reshape(count, *x.shape[2:])

    scanned = starts, jax.tree.map(in_rounds, stacked)
    return jax.tree.map(
        in_order, jax.lax.scan(lambda _, one: (None, one_round(one)), None, scanned, unroll=lanes)[1]
    )
