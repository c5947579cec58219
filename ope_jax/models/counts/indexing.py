"""From a log's states and actions to places in a table."""

import numpy as np

from ope_jax.core.steps import Steps

LEAST_VISITS = 5  # to the average state, for counts to mean something


def is_countable(steps: Steps) -> bool:
    """Whether a step is one action in one integer state, and the states recur."""
    seen = steps.observations
    if np.asarray(steps.actions).ndim != 1 or steps.action_mask is not None:
        return False
    if not isinstance(seen, np.ndarray) or seen.ndim != 1 or seen.dtype.kind not in "iub":
        return seen is None
    return len(np.unique(seen)) <= max(len(seen) // LEAST_VISITS, LEAST_VISITS)


def states_and_actions(steps: Steps) -> tuple[np.ndarray, np.ndarray]:
    """[T] each. A log without observations has one state."""
    action = np.asarray(steps.actions, np.int64)
    return np.zeros_like(action) if steps.observations is None else steps.observations.astype(
        np.int64
    ), action


def find(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Each key's place in the sorted `known`, or `len(known)` if it is not there."""
    place = np.searchsorted(known, keys)
    return np.where(known.take(place, mode="clip") == keys, place, len(known))
