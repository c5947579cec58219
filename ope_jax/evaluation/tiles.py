"""Cutting scored batches into padded tiles of similar lengths, in few shapes, so that cost follows real steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import jax
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.candidates.scores import ScoreFields
from ope_jax.core import budgets
from ope_jax.core.arrays import device_float
from ope_jax.core.endings import is_censored
from ope_jax.core.padding import Padding, aligned
from ope_jax.estimators.block import PaddedLog
from ope_jax.estimators.log_weights import LANES
from ope_jax.estimators.plan import Plan
from ope_jax.evaluation.census import Census
from ope_jax.evaluation.scoring import Scored, ScoredLog

WASTE = 2.5  # padding up to this many cells a real step costs less than the second pass that tiles need
HEADROOM = 1.06  # a new shape leaves room for the next, slightly larger, log


@dataclass(frozen=True)
class Tile(Padding):
    """What the kernel takes at once."""

    compiled: bool  # else it is small enough to reduce with NumPy sooner than XLA could compile
    scores: ScoreFields  # of the whole batch
    scored: Scored
    gamma: float

    @cached_property
    def log(self) -> PaddedLog:
        steps, census, dtype = (
            self.steps,
            self.scored.census,
            device_float() if self.compiled else np.dtype(float),
        )
        rewards, logp = jax.tree.map(
            lambda x: self.copy_flat(x, aligned(self.shape, dtype)), (steps.rewards, steps.behavior_logp)
        )
        weights = (
            np.ones(self.shape[0], dtype) if steps.weights is None else self.per_episode(steps.weights, dtype)
        )
        log = PaddedLog(
            rewards, logp, self.per_episode(steps.lengths, np.int32), weights, np.asarray(self.gamma, dtype)
        )
        if not _corrects_censoring(self.scores, census):
            return log
        rate = np.ones(self.shape[1], dtype)
        rate[: census.longest] = census.endings.logging_rate[: len(rate)]
        censored = is_censored(log.lengths, self.per_episode(steps.stopped, bool), census.longest)
        return log._replace(censored=censored, logging_rate=rate)


def tiles_of(log: ScoredLog, plan: Plan, label: str, most_rows: int = 2**31) -> Iterator[Tile]:
    """One pass over the log."""
    most_rows = min(most_rows, max(budgets.TILE_EPISODE_CELLS // log.count, 2**8))
    for batch, scored in log.batches(label):
        steps, census, extents = batch.steps, scored.census, batch.steps.lengths
        if _corrects_censoring(batch.scores, census):  # the step that the logger left out takes a column
            extents = extents + is_censored(steps.lengths, steps.stopped, census.longest)
        compile_from = _compile_from(log.request.compile, log.count, batch, census)
        for episodes in _by_length(extents, compile_from):
            width = int(extents[episodes].max())
            compiled = len(episodes) * width >= compile_from
            fit = min(
                (budgets.device().tile_cells if compiled else budgets.NUMPY_TILE_CELLS) // width, most_rows
            )
            rows = math.ceil(len(episodes) / math.ceil(len(episodes) / max(1, fit)))
            for part in np.split(episodes, range(rows, len(episodes), rows)):
                shape = _compiled_shape(plan, rows, width) if compiled else (len(part), width)
                yield Tile(steps, part, shape, compiled, batch.scores, scored, log.request.task.gamma)


def _corrects_censoring(scores: ScoreFields, census: Census) -> bool:
    """The continuing value bootstraps unfinished episodes instead."""
    return scores.v_end is None and bool(census.endings.censored_share)


def _compile_from(asked: bool | None, candidates: int, batch: Batch, census: Census) -> float:
    """The number of cells from which a tile is compiled."""
    if asked is not None:
        return 0 if asked else np.inf
    share = len(batch.steps.rewards) / census.steps  # the other batches will have tiles like these
    worthwhile = budgets.COMPILE_CELLS * share / candidates - budgets.NUMPY_OVERHEAD_CELLS
    return 0 if isinstance(batch.scores.logp, jax.Array) else worthwhile


def _by_length(extents: np.ndarray, compile_from: float) -> list[np.ndarray]:
    """Groups of rows. Every group may cost a compilation, so they are split only while that halves the padding."""
    cells = len(extents) * int(extents.max())
    waste = WASTE if compile_from <= cells <= budgets.device().tile_cells else 1.5
    if cells <= waste * extents.sum() or cells < 2**10:
        return [np.arange(len(extents))]
    octaves = np.frexp(np.maximum(extents, LANES if extents.mean() > 2 else 1) - 1)[1]
    return [np.flatnonzero(octaves == octave) for octave in np.flatnonzero(np.bincount(octaves))]


@cache
def _shapes_compiled_for(plan: Plan) -> set[tuple[int, int]]:
    """An index of JAX's own cache of that plan's programs, which cannot be asked what it holds."""
    return set()


def _compiled_shape(plan: Plan, rows: int, width: int) -> tuple[int, int]:
    """One that is compiled already and fits without much waste, or else a new one."""
    known = _shapes_compiled_for(plan)
    fitting = [(r, w) for r, w in list(known) if r >= rows and w >= width and r * w <= 1.5 * rows * width]
    roomy = int(rows * HEADROOM)
    # Rows that split evenly between threads; a width rounded up by at most an eighth, to whole vectors.
    row_unit, unit = (
        16 if rows > 64 else 1,
        1 if width <= 4 else max(LANES, 1 << max(0, width.bit_length() - 4)),
    )
    shape = min(fitting, key=math.prod, default=(roomy + -roomy % row_unit, width + -width % unit))
    known.add(shape)
    return shape
