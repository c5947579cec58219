"""Running a stage of the kernel over tiles, for all candidates, on every local device."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from ope_jax.candidates.scores import SCORES_PER_STEP, Scores
from ope_jax.core.arrays import PyTree, device_float
from ope_jax.estimators.block import Block, PaddedLog
from ope_jax.estimators.plan import Plan
from ope_jax.evaluation.tiles import ALIGNMENT, Tile, aligned
from ope_jax.pure.passes import group_size, map_candidates

# (plan, block, one candidate's scores, what is given for that candidate, what is given for the tile)
Stage: TypeAlias = Callable[[Plan, Block, Scores, PyTree, PyTree], PyTree]

CPU_CALL_CELLS = 2**22  # enough candidates to share the work on the log itself
ACCELERATOR_CALL_CELLS = 2**26
NUMPY_CALL_CELLS = 2**18
KEPT_BYTES = 2**27  # of staging memory between runs

_spare: list[np.ndarray] = []


class Job(NamedTuple):
    tile: Tile
    rows: PaddedLog
    scores: Scores  # of the tile's whole batch
    shared: PyTree = None


class Done(NamedTuple):
    job: Job
    results: PyTree  # [K, ...]


def run(stage: Stage, plan: Plan, jobs: Iterable[Job], given: PyTree = None) -> Iterator[Done]:
    """Results in the order of `jobs`. Workers overlap one call's copying with another's arithmetic."""
    devices = jax.local_devices()
    workers = max(2, len(devices))
    call = partial(_call, stage, plan, given, device_float() == np.float64)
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
        if sum(map(len, _spare)) > KEPT_BYTES:
            _spare.clear()


def _call_size(tile: Tile, count: int, workers: int) -> int:
    """Candidates a call: a power of two, so that few sizes get compiled."""
    budget = CPU_CALL_CELLS if jax.default_backend() == "cpu" else ACCELERATOR_CALL_CELLS
    fits = (budget if tile.compiled else NUMPY_CALL_CELLS) / (tile.shape[0] * tile.shape[1])
    if not tile.compiled:
        return min(max(1, int(fits)), count)
    return 1 << max(0, round(np.log2(min(fits, count / workers))))


def _collect(job: Job, futures: list[Future]) -> Done:
    parts = [future.result() for future in futures]
    return Done(job, jax.tree.map(lambda *x: np.concatenate(x)[: len(job.scores.logp)], *parts))


def _call(
    stage: Stage, plan: Plan, given: PyTree, x64: bool, job: Job, start: int, size: int, device: jax.Device
) -> PyTree:
    tile, dtype, count = job.tile, job.rows.gamma.dtype, len(job.scores.logp)
    # A compiled call is always full: the last candidate is repeated.
    chosen = np.arange(start, start + size if tile.compiled else min(start + size, count)).clip(max=count - 1)
    sources = {name: x for name in SCORES_PER_STEP if (x := getattr(job.scores, name)) is not None}
    # Padding holds anything, and what overflows is caught by its verdict.
    with _staging((len(sources), len(chosen), *tile.shape), dtype) as staged, np.errstate(all="ignore"):
        for stack, source in zip(staged, sources.values(), strict=True):
            for out, k in zip(stack, chosen, strict=True):
                tile.fill(out, source[k])
        after = None if job.scores.v_end is None else tile.per_episode(job.scores.v_end[chosen], dtype)
        scores = Scores(**dict(zip(sources, staged, strict=True)), v_end=after)
        inputs = job.rows, scores, jax.tree.map(lambda x: x[chosen].astype(dtype), given), job.shared
        if not tile.compiled:
            return _apply(stage, plan, *inputs)
        with jax.enable_x64(x64), jax.default_matmul_precision("highest"):  # both are per thread
            return jax.device_get(_compiled(stage, plan)(*jax.device_put(inputs, device)))


@contextmanager
def _staging(shape: tuple[int, ...], dtype: np.dtype) -> Iterator[list[np.ndarray]]:
    """`shape[0]` aligned arrays, in memory that is used again: fresh pages cost more than the copy into them."""
    size = math.prod(shape[1:]) * dtype.itemsize
    stride = size + -size % ALIGNMENT
    try:
        memory = _spare.pop()
    except IndexError:
        memory = np.empty(0, np.uint8)
    if len(memory) < shape[0] * stride:
        memory = aligned((shape[0] * stride,), memory.dtype)
    yield [memory[i * stride :][:size].view(dtype).reshape(shape[1:]) for i in range(shape[0])]
    _spare.append(memory)


def _apply(
    stage: Stage, plan: Plan, rows: PaddedLog, scores: Scores, given: PyTree, shared: PyTree
) -> PyTree:
    block = Block(rows)
    group = group_size(rows.rewards.size)
    return map_candidates(lambda one: stage(plan, block, one[0], one[1], shared), (scores, given), group)


@cache
def _compiled(stage: Stage, plan: Plan) -> Callable[..., PyTree]:
    return jax.jit(partial(_apply, stage, plan))
