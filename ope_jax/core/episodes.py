"""Logged episodes, padded to one horizon."""

from dataclasses import dataclass
from types import EllipsisType
from typing import Any, Generic

import chex
import jax
import numpy as np

from ope_jax.core.arrays import A, Array, PyTree, namespace
from ope_jax.core.errors import InputError

PER_STEP = ("rewards", "behavior_logp", "actions", "observations", "behavior_probs", "action_mask")
PER_EPISODE = ("lengths", "weights", "terminated", "truncated", "final_observations", "clusters")
UNPACK_HINT = "from_rollout and from_buffer return a pair: episodes, left_out = ope.from_rollout(...)."


@dataclass(frozen=True)
class Fields(Generic[A]):
    """What a log holds, whichever way its steps are laid out."""

    rewards: A
    lengths: A
    behavior_logp: A | None = None
    actions: A | None = None
    observations: PyTree = None
    behavior_probs: A | None = None
    action_mask: A | None = None
    weights: A | None = None
    terminated: A | None = None
    truncated: A | None = None
    final_observations: PyTree = None
    clusters: A | None = None

    @property
    def stopped(self) -> Any:
        """[N] whether the episode could have gone on; None when the log has no end flags."""
        if self.terminated is None:
            return None if self.truncated is None else self.truncated != 0
        return self.terminated == 0

    @property
    def unfinished(self) -> Any:
        """[N] whether the logger stopped before the episode did; None when the log has no end flags."""
        return self.stopped if self.truncated is None else self.stopped & (self.truncated == 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Episodes(Fields[Array]):
    """N episodes padded to H steps. Padding may hold anything, NaN too.

    Args:
        rewards: [N, H].
        lengths: [N] real steps in each episode. The pure layer skips a row of length 0.
        behavior_logp: [N, H] log-probability or log-density of the logged action; None if not logged.
        actions: [N, H, ...].
        observations: any pytree of [N, H, ...].
        behavior_probs: [N, H, A] the logging policy's whole distribution, for an exact coverage check.
        action_mask: [N, H, A] true where an action was available.
        weights: [N] how many episodes each row stands for, in a down-sampled log.
        terminated: [N] the episode reached a terminal state. Without this, all episodes count as finished.
        truncated: [N] it reached the task's time limit. With neither flag set, or short of the longest
            episode, it is unfinished.
        final_observations: pytree of [N, ...], the observation after the last step.
        clusters: [N] ids of groups, such as users, whose episodes are not independent.

    >>> episodes = ope.Episodes(rewards=np.array([[1.0, 2.0], [5.0, np.nan]]), lengths=np.array([2, 1]))
    """


def real_steps(episodes: Episodes) -> Array:
    """[N, H] true on steps that are not padding."""
    xp = namespace(episodes.lengths)
    return xp.arange(episodes.rewards.shape[1]) < episodes.lengths[:, None]


def require_shape(
    name: str, array: Array, shape: tuple[int | EllipsisType | None, ...], expected: str
) -> None:
    """Refuse any other shape. None stands for any size but 0, and ... for any further axes."""
    found = np.shape(array)
    try:
        chex.assert_shape(jax.ShapeDtypeStruct(found, bool), shape)
        fits = not any(size is None and not length for size, length in zip(shape, found, strict=False))
    except AssertionError:
        fits = False
    if not fits:
        raise InputError(f"{name} has shape {found}; expected {expected}.")


def require_leading(name: str, tree: PyTree, lead: tuple[int, ...], form: str) -> None:
    """Refuse any leaf that does not start with the axes `lead`; it may have more if `form` has dots."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        expected = f"{form}, starting with {lead} to match rewards"
        require_shape(
            name + jax.tree_util.keystr(path), leaf, (*lead, ...) if "..." in form else lead, expected
        )


def check_shapes(episodes: Episodes) -> None:
    """Refuse fields whose shapes disagree. Safe under `jit`."""
    if not isinstance(episodes, Episodes):
        found = f"Expected ope.Episodes, got {type(episodes).__name__}."
        raise InputError(UNPACK_HINT if hasattr(episodes, "left_out") else found)
    shape = np.shape(episodes.rewards)
    if len(shape) != 2:
        raise InputError(f"rewards has shape {shape}; expected [episodes, steps].")
    if 0 in shape:
        raise InputError(f"The log is empty: rewards has shape {shape}.")
    require_leading("behavior_logp", episodes.behavior_logp, shape, "[episodes, steps]")
    for name in ("actions", "observations"):
        require_leading(name, getattr(episodes, name), shape, "[episodes, steps, ...]")
    for name in ("behavior_probs", "action_mask"):
        require_leading(name, getattr(episodes, name), shape, "[episodes, steps, ..., actions]")
    for name in PER_EPISODE:
        form = "[episodes, ...]" if name == "final_observations" else "[episodes]"
        require_leading(name, getattr(episodes, name), shape[:1], form)
