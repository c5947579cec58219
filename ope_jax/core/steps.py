"""A log's real steps, end to end, in host memory: the layout whose cost ignores the longest episode."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np

from ope_jax.core.arrays import Array, PyTree, hash_ids
from ope_jax.core.endings import Endings
from ope_jax.core.episodes import PER_EPISODE, PER_STEP, Episodes, Fields


@dataclass(frozen=True)
class Steps(Fields[np.ndarray]):
    """The fields of `Episodes` as NumPy arrays, with [N, H, ...] flattened to the T real steps [T, ...]."""

    numbers: np.ndarray | None = None  # [N] each episode's place in the whole log, if this is a part of it
    keys: np.ndarray | None = None  # [N] random ids that follow an episode's content; see `episode_keys`

    @cached_property
    def starts(self) -> np.ndarray:
        """[N] where each episode begins."""
        return np.cumsum(self.lengths, dtype=np.int64) - self.lengths

    @property
    def has_propensities(self) -> bool:
        return self.behavior_logp is not None or self.behavior_probs is not None

    @property
    def lasts(self) -> np.ndarray:
        """[N] each episode's last step."""
        return self.starts + self.lengths - 1

    @cached_property
    def endings(self) -> Endings:
        return Endings.of(self, int(self.lengths.max()))

    @cached_property
    def episode(self) -> np.ndarray:
        """[T] the episode of each step."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def step(self) -> np.ndarray:
        """[T] the place of each step in its episode."""
        return spans(np.zeros_like(self.starts), self.lengths)

    @cached_property
    def places(self) -> np.ndarray:
        """[N] each episode's place in the whole log."""
        return np.arange(len(self.lengths)) if self.numbers is None else self.numbers

    @cached_property
    def step_weights(self) -> np.ndarray:
        """[T] how many episodes each step's row stands for."""
        return (
            np.ones(len(self.rewards)) if self.weights is None else self.weights[self.episode].astype(float)
        )

    @property
    def ids(self) -> np.ndarray:
        """[N] what random choices of episodes go by."""
        return self.places if self.keys is None else self.keys

    @property
    def units(self) -> np.ndarray:
        """[N] integer id of the independent unit that each episode belongs to."""
        return self.ids if self.clusters is None else self.clusters

    def folds(self, count: int, seed: int) -> np.ndarray:
        """[N] a random fold for each episode, the same in any batching; a cluster stays in one fold."""
        # Each run of `count` ids is dealt round from a random start, which keeps the folds even.
        return (self.units % count + hash_ids(self.units // count, seed)) % count

    def where(self, rows: np.ndarray) -> np.ndarray:
        """The positions among the T steps of the episodes `rows`."""
        return spans(self.starts[rows], self.lengths[rows])

    def take(self, rows: np.ndarray) -> "Steps":
        """The episodes `rows`, in that order."""
        index = self.where(rows)
        fields = _mapped(self, lambda x: x[index], lambda x: x[rows])
        return Steps(**fields, numbers=self.places[rows], keys=self.ids[rows])

    def at(self, index: np.ndarray, lengths: np.ndarray) -> "Steps":
        """The same episodes, but made of the steps at `index`, with these lengths."""
        return replace(self, **(_mapped(self, lambda x: x[index], lambda x: x) | {"lengths": lengths}))

    def pad(self, flat: np.ndarray) -> np.ndarray:
        """[T, ...] to [N, H, ...], padded with zeros."""
        padded = np.zeros((len(self.lengths), self.lengths.max(), *flat.shape[1:]), flat.dtype)
        padded[self.episode, self.step] = flat
        return padded

    def unpad(self, padded: Array, axis: int = 0) -> np.ndarray:
        """[N, H] at `axis` to [T]."""
        return _unpadder(self.lengths, padded.shape[axis + 1], axis)(padded)

    def to_episodes(self) -> Episodes:
        return Episodes(**_mapped(self, self.pad, lambda x: x))


def take_actions(table: Array, actions: Array) -> np.ndarray:
    """[T, D] the logged actions' entries in `table` [T, ..., A]."""
    flat = table.reshape(len(table), -1, table.shape[-1])
    return np.take_along_axis(flat, np.asarray(actions, np.int64).reshape(len(table), -1, 1), -1)[..., 0]


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges [start, start + length), joined."""
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.repeat(starts - (ends - lengths), lengths) + np.arange(ends[-1] if len(ends) else 0)


def pack(episodes: Episodes) -> Steps:
    """Drop the padding. `lengths` must be whole numbers in [0, H]."""
    lengths = np.asarray(episodes.lengths, np.int64)
    fields = _mapped(episodes, _unpadder(lengths, np.shape(episodes.rewards)[1], 0), np.asarray)
    steps = replace(Steps(**fields), lengths=lengths)
    return (
        replace(steps, terminated=~steps.stopped)
        if steps.terminated is None and steps.stopped is not None
        else steps
    )


def join(parts: Sequence[Steps]) -> Steps:
    """The episodes of all `parts`, one after another."""
    fields = [{name: getattr(part, name) for name in (*PER_STEP, *PER_EPISODE)} for part in parts]
    joined = jax.tree.map(lambda *leaves: np.concatenate(leaves), *fields)
    numbers, keys = np.concatenate([(part.places, part.ids) for part in parts], 1)
    return Steps(**joined, numbers=numbers, keys=keys)


def _unpadder(lengths: np.ndarray, horizon: int, axis: int) -> Callable[[Array], np.ndarray]:
    size = len(lengths) * horizon
    index = None if lengths.sum() == size else spans(np.arange(0, size, horizon), lengths)

    def unpad(padded: Array) -> np.ndarray:
        flat = np.asarray(padded).reshape(*padded.shape[:axis], size, *padded.shape[axis + 2 :])
        if index is not None:
            return flat.take(index, axis)
        return np.ascontiguousarray(flat) if flat.ndim == 1 else flat

    return unpad


def _mapped(log: Fields, per_step: Callable[[Any], Any], per_episode: Callable[[Any], Any]) -> PyTree:
    return {
        name: jax.tree.map(per_step if name in PER_STEP else per_episode, getattr(log, name))
        for name in (*PER_STEP, *PER_EPISODE)
    }
