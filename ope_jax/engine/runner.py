"""Running a stage of the kernel over tiles, for all candidates, on every local device."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from ope_jax.core.arrays import Array, PyTree, device_float
from ope_jax.core.block import Block, Rows
from ope_jax.core.candidates import Scores
from ope_jax.engine.kernel import group_size, map_candidates
from ope_jax.engine.tiles import Tile, aligned
from ope_jax.estimators.plan import Plan

# (plan, block, one candidate's scores, what is given for that candidate, what is given for the tile)
Stage: TypeAlias = Callable[[Plan, Block, Scores, PyTree, PyTree], PyTree]

CPU_CALL_CELLS = 2**21  # what is copied for one call is still in cache when the kernel reads it
ACCELERATOR_CALL_CELLS = 2**26
NUMPY_CALL_CELLS = 2**18


class Job(NamedTuple):
    tile: Tile
    rows: Rows
    scores: Scores  # of the tile's whole batch
    shared: PyTree = None


class Done(NamedTuple):
    job: Job
    returns: np.ndarray  # [rows] each episode's discounted return
    results: PyTree  # [K, ...]


def run(stage: Stage, plan: Plan, jobs: Iterable[Job], given: PyTree = None) -> Iterator[Done]:
    """Results in the order of `jobs`. Workers overlap one call's copying with another's arithmetic."""
    devices = jax.local_devices()
    workers = max(2, len(devices))
    call = partial(_call, stage, plan, given, threading.local(), device_float() == np.float64)
    pool = ThreadPoolExecutor(workers)
    waiting: deque[tuple[Job, list[Future]]] = deque()
    calls = 0
    try:
        for job in jobs:
            count, size = len(job.scores.logp), _call_size(job.tile, len(job.scores.logp), workers)
            futures = []
            for start in range(0, count, size):
                futures.append(pool.submit(call, job, start, size, devices[calls % len(devices)]))
                calls += 1
            waiting.append((job, futures))
            while sum(len(each) for _, each in waiting) - len(waiting[0][1]) >= workers:
                yield _collect(*waiting.popleft())
        while waiting:
            yield _collect(*waiting.popleft())
    finally:
        pool.shutdown(cancel_futures=True)


def _call_size(tile: Tile, count: int, workers: int) -> int:
    """Candidates a call: a power of two, so that few sizes get compiled."""
    budget = CPU_CALL_CELLS if jax.default_backend() == "cpu" else ACCELERATOR_CALL_CELLS
    fits = (budget if tile.compiled else NUMPY_CALL_CELLS) / (tile.shape[0] * tile.shape[1])
    if not tile.compiled:
        return min(max(1, int(fits)), count)
    return 1 << max(0, round(np.log2(min(fits, count / workers))))


def _collect(job: Job, futures: list[Future]) -> Done:
    returns, parts = zip(*(future.result() for future in futures), strict=True)
    return Done(job, returns[0], jax.tree.map(lambda *x: np.concatenate(x)[: len(job.scores.logp)], *parts))


def _call(
    stage: Stage,
    plan: Plan,
    given: PyTree,
    local: threading.local,
    x64: bool,
    job: Job,
    start: int,
    size: int,
    device: jax.Device,
) -> PyTree:
    tile, dtype, count = job.tile, job.rows.gamma.dtype, len(job.scores.logp)
    chosen = (
        np.arange(start, start + size).clip(max=count - 1)
        if tile.compiled
        else np.arange(start, min(start + size, count))
    )
    arrays = {}
    for name, source in vars(job.scores).items():
        if source is None or name == "uncovered":
            continue
        if name == "v_end":
            arrays[name] = tile.per_episode(source[chosen], dtype)
        else:
            arrays[name] = _buffer(local, name, (len(chosen), *tile.shape), dtype)
            for out, k in zip(arrays[name], chosen, strict=True):
                tile.fill(out, source[k])
    with np.errstate(all="ignore"):  # padding holds anything, and what overflows is caught by its verdict
        inputs = (
            job.rows,
            Scores(**arrays),
            jax.tree.map(lambda x: x[chosen].astype(dtype), given),
            job.shared,
        )
        if not tile.compiled:
            return _apply(stage, plan, *inputs)
    with jax.enable_x64(x64), jax.default_matmul_precision("highest"):  # both are per thread
        return jax.device_get(_compiled(stage, plan)(*jax.device_put(inputs, device)))


def _buffer(local: threading.local, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """This worker's staging memory: fresh pages cost more to touch than the copy into them."""
    size = int(np.prod(shape)) * dtype.itemsize
    if len(getattr(local, name, ())) < size:
        setattr(local, name, aligned((size,), np.dtype(np.uint8)))
    return getattr(local, name)[:size].view(dtype).reshape(shape)


def _apply(
    stage: Stage, plan: Plan, rows: Rows, scores: Scores, given: PyTree, shared: PyTree
) -> tuple[Array, PyTree]:
    block = Block(rows)
    group = group_size(rows.rewards.size)
    return block.returns, map_candidates(
        lambda one: stage(plan, block, one[0], one[1], shared), (scores, given), group
    )


@cache
def _compiled(stage: Stage, plan: Plan) -> Callable[..., PyTree]:
    return jax.jit(partial(_apply, stage, plan))
