"""Running one pass of the kernel over tiles, for all candidates, on every local device."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import cycle
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.scores import SCORES_PER_STEP, Scores
from ope_jax.core import budgets
from ope_jax.core.arrays import PyTree, device_float
from ope_jax.core.candidate_loop import group_size, map_candidates
from ope_jax.core.compiling import KERNEL, Compiled
from ope_jax.core.padding import aligned
from ope_jax.estimators.block import Block, PaddedLog, View
from ope_jax.estimators.plan import Plan
from ope_jax.estimators.reduction import Reducer
from ope_jax.evaluation.tiles import Tile

# (plan, one candidate's reducer, what is given for that candidate, what is given for the tile)
Pass: TypeAlias = Callable[[Plan, Reducer, PyTree, PyTree], PyTree]
SUMS = 32  # rows that take as much room as a candidate's column sums


def dispatch(
    kernel: Pass,
    plan: Plan,
    tiles: Iterable[Tile],
    given: Callable[[np.ndarray], PyTree] = lambda _: None,
    for_tile: Callable[[Tile], PyTree] = lambda _: None,
) -> Iterator[tuple[Tile, PyTree]]:
    """Each tile in order, with its results [K, ...]. `given` is for some candidates, by their numbers.

    Workers overlap one call's copying with another's arithmetic.
    """
    devices, workers = cycle(jax.local_devices()), max(2, jax.local_device_count())
    call = partial(_call, kernel, plan, given, device_float() == np.float64, threading.local())
    pool = ThreadPoolExecutor(workers)
    waiting: deque[tuple[Tile, list[Future]]] = deque()
    try:
        for tile in tiles:
            size, shared = _call_size(tile, workers), (tile.log, for_tile(tile))
            starts = range(0, tile.scores.count, size)
            waiting.append(
                (tile, [pool.submit(call, tile, shared, at, size, next(devices)) for at in starts])
            )
            while sum(len(each) for _, each in waiting) - len(waiting[0][1]) >= workers:
                yield _collect(*waiting.popleft())
        while waiting:
            yield _collect(*waiting.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _call_size(tile: Tile, workers: int) -> int:
    """Candidates a call. If compiled, a power of two, so that there are few sizes."""
    count, cells = tile.scores.count, (tile.shape[0] + SUMS) * tile.shape[1]
    if not tile.compiled:
        return min(max(1, budgets.NUMPY_CALL_CELLS // cells), count)
    return 1 << max(0, round(np.log2(min(budgets.device().call_cells / cells, count / workers))))


def _collect(tile: Tile, futures: list[Future]) -> tuple[Tile, PyTree]:
    parts = [future.result() for future in futures]
    return tile, jax.tree.map(lambda *x: np.concatenate(x)[: tile.scores.count], *parts)


def _call(
    kernel: Pass,
    plan: Plan,
    given: Callable[[np.ndarray], PyTree],
    x64: bool,
    worker: threading.local,
    tile: Tile,
    shared: tuple[PaddedLog, PyTree],
    start: int,
    size: int,
    device: jax.Device,
) -> PyTree:
    scores, dtype = tile.scores, shared[0].gamma.dtype
    stop, few = min(start + size, scores.count), max(1, budgets.CACHED_CELLS // math.prod(tile.shape))
    # A compiled call is always full. What it gives for the spare places is dropped.
    chosen = np.arange(start, start + size if tile.compiled else stop).clip(max=stop - 1)
    with np.errstate(all="ignore"):  # padding holds anything, and what overflows is caught by its verdict
        staged = {}
        for name in scores.given.keys() & SCORES_PER_STEP:
            if isinstance(getattr(scores, name), jax.Array):
                staged[name] = (jnp if tile.compiled else np).asarray(
                    scores.gather(name, chosen, tile), dtype
                )
                continue
            staged[name] = _staging(worker, name, (len(chosen), *tile.shape), dtype)
            for first in range(start, stop, few):
                last = min(first + few, stop)
                scores.copy_into(name, slice(first, last), tile, staged[name][first - start : last - start])
        after = None if scores.v_end is None else tile.per_episode(scores.v_end[chosen], dtype)
        inputs = (
            *shared,
            Scores(**staged, v_end=after),
            jax.tree.map(lambda x: x.astype(dtype), given(chosen)),
        )
        if not tile.compiled:
            return _apply(kernel, plan, *inputs)
        with jax.enable_x64(x64), jax.default_matmul_precision("highest"):  # both are per thread
            return jax.device_get(_compiled_apply(kernel, plan, *jax.device_put(inputs, device)))


def _staging(worker: threading.local, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """In memory that this worker uses again: fresh pages cost more than the copy into them."""
    size = math.prod(shape) * dtype.itemsize
    if len(getattr(worker, name, ())) < size:
        setattr(worker, name, aligned((size,), np.dtype(np.uint8)))
    return getattr(worker, name)[:size].view(dtype).reshape(shape)


def _apply(kernel: Pass, plan: Plan, log: PaddedLog, shared: PyTree, scores: Scores, given: PyTree) -> PyTree:
    block = Block(log)
    return map_candidates(
        lambda one: kernel(plan, Reducer(View(block, one[0])), one[1], shared),
        (scores, given),
        group_size(log.rewards.size),
    )


_compiled_apply = Compiled(_apply, (0, 1), KERNEL)
