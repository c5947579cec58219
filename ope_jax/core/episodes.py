"""Logged episodes, padded to one horizon."""

from dataclasses import dataclass

import jax
import numpy as np

from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.errors import InputError

PER_STEP = ("rewards", "behavior_logp", "actions", "observations", "behavior_probs", "action_mask")
PER_EPISODE = ("lengths", "weights", "terminated", "truncated", "final_observations", "clusters")
UNPACK_HINT = "from_rollout and from_buffer return a pair: episodes, left_out = ope.from_rollout(...)."


@dataclass(frozen=True)
class Fields:
    """What a log holds, whichever way its steps are laid out."""

    rewards: Array
    lengths: Array
    behavior_logp: Array | None = None
    actions: Array | None = None
    observations: PyTree = None
    behavior_probs: Array | None = None
    action_mask: Array | None = None
    weights: Array | None = None
    terminated: Array | None = None
    truncated: Array | None = None
    final_observations: PyTree = None
    clusters: Array | None = None

    @property
    def stopped(self) -> Array | None:
        """[N] whether the episode could have gone on; None when the log has no end flags."""
        if self.terminated is None:
            return None if self.truncated is None else self.truncated != 0
        return self.terminated == 0

    @property
    def unfinished(self) -> Array | None:
        """[N] whether the logger stopped before the episode did; None when the log has no end flags."""
        return self.stopped if self.truncated is None else self.stopped & (self.truncated == 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Episodes(Fields):
    """N episodes padded to H steps. Padding may hold anything, NaN too.

    Attributes:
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
    """


def real_steps(episodes: Episodes) -> Array:
    """[N, H] true on steps that are not padding."""
    xp = namespace(episodes.lengths)
    return xp.arange(episodes.rewards.shape[1]) < episodes.lengths[:, None]


def require_shape(name: str, tree: PyTree, lead: tuple[int, ...], form: str, rank: int | None) -> None:
    """Refuse any leaf that does not start with the axes `lead`, or has not `rank` axes."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        shape = np.shape(leaf)
        if shape[: len(lead)] != lead or rank not in (None, len(shape)):
            raise InputError(
                f"{name}{jax.tree_util.keystr(path)} has shape {shape}; "
                f"expected {form}, starting with {lead} to match rewards."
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
    require_shape("behavior_logp", episodes.behavior_logp, shape, "[episodes, steps]", 2)
    for name in ("actions", "observations"):
        require_shape(name, getattr(episodes, name), shape, "[episodes, steps, ...]", None)
    for name in ("behavior_probs", "action_mask"):
        require_shape(name, getattr(episodes, name), shape, "[episodes, steps, ..., actions]", None)
    for name in PER_EPISODE:
        rank, form = (None, "[episodes, ...]") if name == "final_observations" else (1, "[episodes]")
        require_shape(name, getattr(episodes, name), shape[:1], form, rank)
