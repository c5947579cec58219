"""Copying some of a log's episodes into a padded array, with no array in between."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ope_jax.core.arrays import Array
from ope_jax.core.steps import Steps

ALIGNMENT = 64


@dataclass(frozen=True)
class Padding:
    """Some episodes, and the [rows, width] shape that they are padded to. What fills the padding is undefined."""

    steps: Steps
    episodes: np.ndarray  # rows of `steps`, rising
    shape: tuple[int, int]

    @cached_property
    def index(self) -> np.ndarray:
        return self.steps.starts[self.episodes, None] + np.arange(self.shape[1])

    def copy_flat(self, source: np.ndarray, out: np.ndarray) -> np.ndarray:
        """From [..., T]."""
        filled = out[..., : len(self.episodes), :]
        if source.dtype == out.dtype and filled.flags.c_contiguous:
            source.take(self.index, -1, filled, mode="clip")
        else:
            filled[:] = source.take(self.index, -1, mode="clip")
        return out

    def copy_padded(self, source: np.ndarray, out: np.ndarray) -> np.ndarray:
        """From [..., N, H]."""
        count, source = len(self.episodes), source[..., : self.shape[1]]
        first, last = self.episodes[[0, -1]]
        rows = slice(first, last + 1) if last - first + 1 == count else self.episodes
        out[..., :count, : source.shape[-1]] = source[..., rows, :]
        return out

    def per_episode(self, source: Array, dtype: np.typing.DTypeLike) -> np.ndarray:
        """[..., N] to [..., rows], with zeros in the spare rows."""
        out = np.zeros((*source.shape[:-1], self.shape[0]), dtype)
        out[..., : len(self.episodes)] = source[..., self.episodes]
        return out


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX uses on a CPU without copying it."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + size].view(dtype).reshape(shape)
