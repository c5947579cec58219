"""Ids that follow what an episode holds, so that folds and fits do not depend on how the log is sorted."""

import hashlib
from dataclasses import replace

import jax
import numpy as np

from ope_jax.core.checks import require
from ope_jax.core.steps import Steps

HASHED_COLUMNS = 64  # of each array
REMEMBERED = 2**19  # distinct episodes of a stream


class Keyer:
    """Keys the batches of one log in turn. Equal episodes are told apart by how many came before."""

    def __init__(self) -> None:
        self._contents, self._counts = np.zeros(0, np.uint64), np.zeros(0, np.int64)
        self._full = False

    def __call__(self, steps: Steps) -> Steps:
        every = _contents(steps)
        order = np.argsort(every, kind="stable")
        contents, first, counts = np.unique(every[order], return_index=True, return_counts=True)
        earlier = np.empty_like(order)
        earlier[order] = np.arange(len(order)) + np.repeat(self._count(contents, counts) - first, counts)
        # Once there are too many to go on counting, their places tell them apart.
        earlier += steps.places[0] if self._full else 0
        self._full = len(self._contents) >= REMEMBERED
        keys = _mix(every + _mix(earlier.astype(np.uint64)))
        return replace(steps, keys=(keys >> np.uint64(1)).astype(np.int64))

    def _count(self, contents: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """How many of each of the sorted `contents` came in earlier batches. These are then added."""
        before = np.zeros_like(counts)
        if self._full:
            return before
        at = np.searchsorted(self._contents, contents)
        known = at < np.searchsorted(self._contents, contents, "right")
        before[known] = self._counts[at[known]]
        self._counts[at[known]] += counts[known]
        self._contents = np.insert(self._contents, at[~known], contents[~known])
        self._counts = np.insert(self._counts, at[~known], counts[~known])
        return before


def _contents(steps: Steps) -> np.ndarray:
    """[N] a hash of each episode."""
    by_step = _fold_in(steps.step, (steps.rewards, steps.behavior_logp, steps.actions, steps.observations))
    return _fold_in(
        np.add.reduceat(by_step, steps.starts),
        (steps.weights, steps.terminated, steps.truncated, steps.final_observations),
    )


def _fold_in(hashes: np.ndarray, arrays: tuple) -> np.ndarray:
    hashes = hashes.astype(np.uint64)
    for leaf in jax.tree.leaves(arrays):
        if leaf.dtype.kind not in "fiubV" or not leaf.size:  # what is not a number is refused later
            continue
        flat = leaf.reshape(len(leaf), -1)
        with np.errstate(over="ignore"):
            bits = (flat[:, :: -(-flat.shape[1] // HASHED_COLUMNS)].astype(np.float32) + 0).view(np.uint32)
        hashes = _mix(hashes + bits @ _mix(np.arange(bits.shape[1], dtype=np.uint64)))
    return hashes


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return x ^ (x >> np.uint64(31))


def cluster_ids(clusters: np.ndarray) -> np.ndarray:
    """int64 ids that depend on the label alone, so that batches agree without a table of all labels."""
    if clusters.dtype.kind in "iub":
        return clusters.astype(np.int64)
    require(clusters == clusters, clusters, "clusters", "episode {}".format, "every episode needs a cluster")
    labels, index = np.unique(clusters.astype(str), return_inverse=True)
    return np.fromiter(map(_label_number, labels.tolist()), np.int64, len(labels))[index]


def _label_number(text: str) -> int:
    if text.isdecimal() and len(text) < 20 and str(int(text)) == text and int(text) < 2**63:
        return int(text)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1
