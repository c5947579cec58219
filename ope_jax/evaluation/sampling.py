"""Random samples of whole episodes, which are the same in any batching."""

from typing import NamedTuple

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core import budgets
from ope_jax.core.arrays import hash_ids


class RandomSample(NamedTuple):
    parts: tuple[Batch, ...] = ()
    share: float = 1.0  # of the episodes seen so far


def in_sample(ids: np.ndarray, share: float, seed: int) -> np.ndarray:
    """The rows of a random `share` of the episodes. A smaller share picks a subset."""
    return np.flatnonzero(hash_ids(ids, seed + 1) < share * 2**32)


def add_to_sample(sample: RandomSample, batch: Batch, seed: int) -> RandomSample:
    """The share halves whenever the sample outgrows its budget."""

    def thinned(part: Batch, share: float) -> Batch:
        return part.take(in_sample(part.steps.ids, share, seed))

    parts, share = (*sample.parts, thinned(batch, sample.share)), sample.share
    while (
        sum(part.nbytes for part in parts) > budgets.SAMPLE_BYTES
        or sum(len(part.steps.rewards) for part in parts) > budgets.SAMPLE_STEPS
    ):
        share /= 2
        parts = tuple(thinned(part, share) for part in parts)
    return RandomSample(parts, share)
