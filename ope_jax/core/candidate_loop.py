"""The loop over candidates, in groups whose scratch memory does not grow with their number."""

import math
from collections.abc import Callable

import jax
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, constant, namespace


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
    if group == 1 or count == 1:
        return _loop(function, stacked, lanes)
    # A round takes a few from each of some equal runs, so that candidates split over devices stay where they are.
    runs = math.gcd(group, count, jax.device_count())
    length, few = count // runs, group // runs
    rounds = -(-length // few)
    few = few if jax.default_backend() == "cpu" else -(-length // rounds)  # even groups waste least
    starts = np.minimum(few * np.arange(rounds), length - few)  # the last may overlap the one before
    places = starts[:, None] + np.arange(few)
    by_run = jax.tree.map(lambda x: x.reshape(runs, length, *x.shape[1:]), stacked)

    def one_round(given: tuple[Array, PyTree]) -> PyTree:
        def pick(x: Array, twin: Array) -> Array:
            found = _tangent_of(jax.lax.dynamic_slice_in_dim(constant(x), given[0], few, 1), twin)
            return found.reshape(-1, *x.shape[2:])

        return jax.vmap(function)(jax.tree.map(pick, by_run, given[1]))

    def in_order(x: Array) -> Array:
        x = (
            x.reshape(rounds, runs, few, *x.shape[2:])
            .swapaxes(0, 1)
            .reshape(runs, rounds * few, *x.shape[2:])
        )
        return x[:, np.unique(places, return_index=True)[1]].reshape(count, *x.shape[2:])

    twins = jax.tree.map(lambda x: x[:, places].swapaxes(0, 1), by_run)
    return jax.tree.map(in_order, _loop(one_round, (starts, twins), lanes))


@jax.custom_jvp
def _tangent_of(value: Array, twin: Array) -> Array:
    """`value`, differentiated as its equal `twin`, which is otherwise never made.

    A slice costs no copy, but its gradient would add an array for all candidates in every round.
    """
    return value


_tangent_of.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _loop(function: Callable[[PyTree], PyTree], stacked: PyTree, lanes: int) -> PyTree:
    return jax.lax.scan(lambda _, one: (None, function(one)), None, stacked, unroll=lanes)[1]
