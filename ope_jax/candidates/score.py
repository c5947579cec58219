"""From candidates in any form to `Scores`."""

from typing import Any

import numpy as np

from ope_jax.candidates.outputs import describe, score_padded
from ope_jax.candidates.policies import Policies
from ope_jax.candidates.scores import SCORES_PER_STEP, ActionProbs, Scores, Tabular
from ope_jax.core.arrays import Array, log, namespace
from ope_jax.core.episodes import Episodes, Fields, check_shapes, real_steps
from ope_jax.core.errors import InputError


def score(episodes: Episodes, candidates: Any) -> Scores:
    """Each candidate's log-probability of each logged action. Pure; checks shapes only.

    An action or state out of range scores NaN, and so makes that candidate's estimates NaN.
    """
    check_shapes(episodes)
    check_candidate_shapes(episodes, candidates)
    if isinstance(candidates, Scores):
        return candidates
    if isinstance(candidates, Policies):
        logp, uncovered = score_padded(episodes, candidates)
        return Scores(logp, uncovered=uncovered)
    real = real_steps(episodes)
    xp = namespace(episodes, candidates)
    logp = log(xp.where(real, chosen_probs(episodes, candidates), 1))
    if episodes.behavior_probs is None:
        return Scores(logp)
    missed = xp.where(real, uncovered_probs(episodes, candidates), 0)
    return Scores(logp, uncovered=1 - xp.prod(1 - missed, -1))


def chosen_probs(logged: Fields, candidates: ActionProbs | Tabular) -> Array:
    """[K, *steps] the probability of the logged action, for padded or flat steps."""
    xp = namespace(logged, candidates)
    probs = xp.asarray(candidates.probs)
    action, valid = _index(xp.asarray(logged.actions), probs.shape[-1])
    if isinstance(candidates, Tabular):
        state, known = _index(xp.asarray(logged.observations), probs.shape[1])
        chosen = xp.take(probs.reshape(len(probs), -1), state * probs.shape[-1] + action, axis=1)
        valid = valid & known
    else:
        chosen = xp.take_along_axis(probs, action[None, ..., None], -1)[..., 0]
    return xp.where(valid, chosen, np.float32(np.nan))


def action_probs(logged: Fields, candidates: ActionProbs | Tabular) -> Array:
    """[K, *steps, A] each candidate's whole distribution."""
    if isinstance(candidates, ActionProbs):
        return candidates.probs
    xp = namespace(logged, candidates)
    state, _ = _index(xp.asarray(logged.observations), candidates.probs.shape[1])
    return xp.take(xp.asarray(candidates.probs), state, axis=1)


def uncovered_probs(logged: Fields, candidates: ActionProbs | Tabular) -> Array:
    """[K, *steps] the candidate's probability of the actions that the logging policy never takes there."""
    xp = namespace(logged, candidates)
    return xp.where(logged.behavior_probs == 0, action_probs(logged, candidates), 0).sum(-1)


def _index(values: Array, size: int) -> tuple[Array, Array]:
    """Indices that are safe to gather with, and where they were in range."""
    valid = (values >= 0) & (values < size)
    return namespace(values).where(valid, values, 0).astype(np.int32), valid


def check_candidate_shapes(logged: Fields, candidates: Any) -> None:
    """Refuse candidates that do not fit the log's shapes. Safe under `jit`."""
    steps = np.shape(logged.rewards)
    if isinstance(candidates, Scores):
        _check_scores(candidates, steps, np.shape(logged.lengths))
    elif isinstance(candidates, (ActionProbs, Tabular)):
        _check_probs(logged, candidates, steps)
    elif isinstance(candidates, Policies):
        describe(logged, candidates)
    else:
        raise InputError(
            f"Candidates of type {type(candidates).__name__} need a named form: "
            "ope.Scores, ope.ActionProbs, ope.Tabular or ope.Policies."
        )


def _check_scores(scores: Scores, steps: tuple[int, ...], episodes: tuple[int, ...]) -> None:
    count = np.shape(scores.logp)[:1] if np.ndim(scores.logp) == len(steps) + 1 else (1,)
    if count == (0,):
        raise InputError("There are no candidates: Scores.logp has none on its first axis.")
    for name, leaf in vars(scores).items():
        expected = count + (steps if name in SCORES_PER_STEP else episodes)
        if leaf is not None and np.shape(leaf) != expected:
            raise InputError(
                f"Scores.{name} has shape {np.shape(leaf)}; expected {expected}, with candidates first."
            )
    if (scores.q is None) != (scores.v is None):
        raise InputError("Scores needs both q and v, or neither.")


def _check_probs(logged: Fields, candidates: ActionProbs | Tabular, steps: tuple[int, ...]) -> None:
    form, shape = type(candidates).__name__, np.shape(candidates.probs)
    tabular = isinstance(candidates, Tabular)
    if 0 in shape or (len(shape) != 3 if tabular else shape[1:-1] != steps):
        middle = "states" if tabular else ", ".join(map(str, steps))
        raise InputError(f"{form}.probs has shape {shape}; expected (candidates, {middle}, actions).")
    for name in ("actions", "observations") if tabular else ("actions",):
        if getattr(getattr(logged, name), "shape", None) != steps:
            raise InputError(f"{form} candidates need integer {name} of shape {steps} in the log.")
    if logged.behavior_probs is not None and logged.behavior_probs.shape[-1] != shape[-1]:
        raise InputError(
            f"{form}.probs has {shape[-1]} actions, but behavior_probs has {logged.behavior_probs.shape[-1]}."
        )
