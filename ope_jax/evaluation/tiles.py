"""Cutting a batch into padded tiles of similar lengths, in few shapes, so that cost follows real steps."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope_jax.core import endings as censoring
from ope_jax.core.steps import Steps
from ope_jax.estimators.block import PaddedLog
from ope_jax.estimators.log_weights import LANES
from ope_jax.evaluation.census import Census

WASTE = 2.5  # padding up to this many cells a real step costs less than the second pass that tiles need
HEADROOM = 1.06  # a new shape leaves room for the next, slightly larger, log

ALIGNMENT = 64
NUMPY_CELLS = 2**17  # NumPy makes an array of every intermediate, and they must stay in cache

_shapes: set[tuple[int, int]] = set()  # compiled so far


@dataclass(frozen=True)
class Tile:
    """Some of a batch's episodes, and the [rows, width] shape that they are padded to."""

    steps: Steps
    episodes: np.ndarray  # rows of `steps`, rising
    shape: tuple[int, int]
    censored: np.ndarray | None  # [N] of the whole batch
    compiled: bool  # else it is small enough to reduce with NumPy sooner than XLA could compile

    @cached_property
    def _index(self) -> np.ndarray:
        # Padding picks up the next episode's steps; the kernel ignores whatever is there.
        return self.steps.starts[self.episodes, None] + np.arange(self.shape[1])

    def fill(self, out: np.ndarray, source: np.ndarray) -> np.ndarray:
        """Copy these episodes from `source`, flat [T] or padded [N, H], into `out`."""
        count = len(self.episodes)
        if source.ndim == 1 and source.dtype == out.dtype:
            source.take(self._index, out=out[:count], mode="clip")
        elif source.ndim == 1:
            out[:count] = source.take(self._index, mode="clip")
        else:
            width = min(self.shape[1], source.shape[1])
            first, last = self.episodes[[0, -1]]
            if last - first + 1 == count:
                out[:count, :width] = source[first : last + 1, :width]
            else:
                out[:count, :width] = _take_rows(source[:, :width], self.episodes)
        return out

    def per_episode(self, source: np.ndarray, dtype: np.typing.DTypeLike) -> np.ndarray:
        """[..., N] to [..., rows], with zeros in the spare rows."""
        out = np.zeros((*source.shape[:-1], self.shape[0]), dtype)
        out[..., : len(self.episodes)] = source[..., self.episodes]
        return out

    def rows(self, gamma: float, dtype: np.dtype, censor: Census | None) -> PaddedLog:
        steps = self.steps
        logp = (
            None
            if steps.behavior_logp is None
            else self.fill(aligned(self.shape, dtype), steps.behavior_logp)
        )
        weights = (
            np.ones(self.shape[0], dtype) if steps.weights is None else self.per_episode(steps.weights, dtype)
        )
        lengths = self.per_episode(steps.lengths, np.int32)
        rows = PaddedLog(
            self.fill(aligned(self.shape, dtype), steps.rewards),
            logp,
            lengths,
            weights,
            np.asarray(gamma, dtype),
        )
        if censor is None or self.censored is None:
            return rows
        rate = np.ones(self.shape[1], dtype)
        rate[: censor.longest] = censoring.logging_rate(censor.ends)[: len(rate)]
        return rows._replace(censored=self.per_episode(self.censored, bool), logging_rate=rate)


def _take_rows(source: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`source[rows]`. NumPy gathers short rows sooner when each is one opaque item."""
    if source.strides[1] != source.itemsize:
        return source[rows]
    return source.view(f"V{source[0].nbytes}")[:, 0][rows, None].view(source.dtype)


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX uses on a CPU without copying it."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)


def cut(
    steps: Steps, censor: Census | None, most_cells: int, most_rows: int, compile_from: float
) -> Iterator[Tile]:
    """Tiles of at most about `most_cells` cells; those of `compile_from` cells or more get compiled shapes."""
    censored = None if censor is None else _censored(steps, censor)
    extents = steps.lengths if censored is None else steps.lengths + censored
    for episodes in _by_length(extents, most_cells, compile_from):
        width = int(extents[episodes].max())
        compiled = len(episodes) * width >= compile_from
        fit = min((most_cells if compiled else NUMPY_CELLS) // width, most_rows)
        rows = math.ceil(len(episodes) / math.ceil(len(episodes) / max(1, fit)))
        for start in range(0, len(episodes), rows):
            part = episodes[start : start + rows]
            yield Tile(
                steps, part, _shape(rows, width) if compiled else (len(part), width), censored, compiled
            )


def _censored(steps: Steps, census: Census) -> np.ndarray:
    stopped = np.zeros(len(steps.lengths), bool) if steps.stopped is None else steps.stopped
    return censoring.is_censored(steps.lengths, stopped, census.longest)


def _by_length(extents: np.ndarray, most_cells: int, compile_from: float) -> list[np.ndarray]:
    """Groups of rows. Every group may cost a compilation, so they are split only while that halves the padding."""
    cells = len(extents) * int(extents.max())
    if (
        cells <= (WASTE if cells <= most_cells and cells >= compile_from else 1.5) * extents.sum()
        or cells < 2**10
    ):
        return [np.arange(len(extents))]
    octaves = np.frexp(np.maximum(extents, LANES if extents.mean() > 2 else 1) - 1)[1]
    return [np.flatnonzero(octaves == octave) for octave in np.flatnonzero(np.bincount(octaves))]


def _shape(rows: int, width: int) -> tuple[int, int]:
    """A compiled shape that fits without much waste, or else a new one."""
    fitting = [
        (r * w, r, w) for r, w in list(_shapes) if r >= rows and w >= width and r * w <= 1.5 * rows * width
    ]
    if fitting:
        return min(fitting)[1:]
    roomy = int(rows * HEADROOM)
    shape = (
        roomy + -roomy % (16 if rows > 64 else 1),
        padded_width(width),
    )  # rows that split evenly between threads
    _shapes.add(shape)
    return shape


def padded_width(width: int) -> int:
    """`width` rounded up by at most an eighth, to whole vectors once it is longer than one."""
    unit = 1 if width <= 4 else max(LANES, 1 << max(0, width.bit_length() - 4))
    return width + -width % unit
