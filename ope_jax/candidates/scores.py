"""The forms in which candidates come as arrays. Each becomes `Scores`, so no estimator sees an action."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax

from ope_jax.core.arrays import Array

SCORES_PER_STEP = ("logp", "q", "v", "log_marginal")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scores:
    """What K candidates make of each logged step.

    Attributes:
        logp: [K, N, H] log pi(a_t | s_t).
        q: [K, N, H] Q(s_t, a_t), fitted on other episodes.
        v: [K, N, H] V(s_t), the mean of Q(s_t, .) under the candidate.
        v_end: [K, N] V after the last step, 0 where terminated. Given this, the value is the continuing one.
        log_marginal: [K, N, H] log of how much likelier (s_t, a_t) is at step t under the candidate.
        uncovered: [K, N] chance that the candidate, along this episode, takes an action never logged there.
    """

    logp: Array
    q: Array | None = None
    v: Array | None = None
    v_end: Array | None = None
    log_marginal: Array | None = None
    uncovered: Array | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ActionProbs:
    """[K, N, H, A] each candidate's probability of every action at every logged step."""

    probs: Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tabular:
    """[K, S, A] each candidate's probability of every action in every state, for integer observations."""

    probs: Array


def map_logged(
    candidates: Any, per_step: Callable[[Array], Array], per_episode: Callable[[Array], Array] = lambda x: x
) -> Any:
    """Transform the arrays that follow the log's steps or episodes (axis 1). Other forms pass through."""
    if isinstance(candidates, ActionProbs):
        return ActionProbs(per_step(candidates.probs))
    if not isinstance(candidates, Scores):
        return candidates
    given = {name: leaf for name, leaf in vars(candidates).items() if leaf is not None}
    return replace(
        candidates,
        **{name: (per_step if name in SCORES_PER_STEP else per_episode)(x) for name, x in given.items()},
    )
