"""Merging summaries across the processes of a `jax.distributed` job. No log ever travels."""

from collections.abc import Callable
from functools import reduce
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def merge_hosts(summary: T, merge: Callable[[T, T], T]) -> T:
    """Every process calls this with its own summary, and gets the merge of all, in process order."""
    import pickle

    from jax.experimental.multihost_utils import process_allgather

    # As bytes, because sizes differ between hosts and JAX would round float64. Only the job's own
    # processes, which already run one program, can send them.
    payload = np.frombuffer(pickle.dumps(summary), np.uint8)
    sizes = process_allgather(np.int32(len(payload))).ravel()
    payloads = process_allgather(np.pad(payload, (0, sizes.max() - len(payload))))
    return reduce(
        merge, (pickle.loads(row[:size].tobytes()) for row, size in zip(payloads, sizes, strict=True))
    )
