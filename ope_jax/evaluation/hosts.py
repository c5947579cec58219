"""Merging summaries across the processes of a `jax.distributed` job. No log ever travels."""

import io
from collections.abc import Callable
from functools import reduce
from typing import TypeVar

import jax
import numpy as np

T = TypeVar("T")


def merge_hosts(summary: T, merge: Callable[[T, T], T]) -> T:
    """Every process calls this with its own summary, and gets the merge of all, in process order."""
    from jax.experimental.multihost_utils import process_allgather

    # As bytes, because sizes differ between hosts and JAX would round float64.
    leaves, structure = jax.tree.flatten(summary)
    np.savez(saved := io.BytesIO(), *leaves, allow_pickle=False)
    payload = np.frombuffer(saved.getvalue(), np.uint8)
    sizes = process_allgather(np.int32(len(payload))).ravel()
    payloads = process_allgather(np.pad(payload, (0, sizes.max() - len(payload))))

    def load(row: np.ndarray, size: int) -> T:
        with np.load(io.BytesIO(row[:size].tobytes())) as arrays:
            return jax.tree.unflatten(structure, [x if x.ndim else x.item() for x in arrays.values()])

    return reduce(merge, map(load, payloads, sizes))
