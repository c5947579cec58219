"""Checks on the values in a log, made once, on the host, before anything is estimated."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ope_jax.core.arrays import Array
from ope_jax.core.errors import InputError
from ope_jax.core.steps import Steps, take_actions

# Probabilities are often saved rounded or in half precision.
SUM_TOLERANCE = 0.01
MOST_ROUNDED = 0.05
ROUNDING = 1e-5

Place = Callable[[int], str]


def episode_place(steps: Steps, ids: np.ndarray | None = None) -> Place:
    """Names an episode, given its row."""
    return lambda row: f"episode {(steps.places if ids is None else ids)[row]}"


def step_place(steps: Steps, ids: np.ndarray | None = None) -> Place:
    """Names an episode and step, given a position among the T steps."""
    return lambda i: f"{episode_place(steps, ids)(steps.episode[i])}, step {steps.step[i]}"


def require(good: Array, values: Array, name: str, place: Place, rule: str) -> None:
    """Refuse unless `good` holds everywhere, naming the first bad value and its place along axis 0."""
    if good.all():
        return
    first = np.unravel_index(np.argmin(good), good.shape)
    others = good.size - np.count_nonzero(good) - 1
    more = f" (and {others:,} more)" if others else ""
    raise InputError(f"{name} is {values[first]!s} at {place(int(first[0]))}{more}: {rule}.")


def require_probabilities(probs: Array, name: str, place: Place) -> None:
    require((probs >= 0) & (probs <= 1 + ROUNDING), probs, name, place, "a probability lies in [0, 1]")


def require_distributions(probs: Array, name: str, place: Place) -> None:
    """Refuse rows of [..., A] that are not probability distributions."""
    require_probabilities(probs, name, place)
    totals = probs @ np.ones(probs.shape[-1], np.float32)
    rule = "probabilities of all actions sum to 1"
    close = np.abs(totals - 1) <= SUM_TOLERANCE + ROUNDING
    if not close.all():  # each may have been rounded to two places
        rounded = (np.abs(probs - probs.round(2)) < ROUNDING).all(-1)
        close |= rounded & (
            np.abs(totals - 1) <= np.minimum(0.005 * (probs > 0).sum(-1), MOST_ROUNDED) + ROUNDING
        )
    require(close, totals, f"the sum of {name}", place, rule)


def require_indices(values: Array, size: int, name: str, place: Place) -> None:
    """JAX would wrap or clamp an index out of range, silently."""
    whole = True if values.dtype.kind in "iub" else values == np.floor(values)
    rule = f"expected a whole number from 0 to {size - 1}"
    require((values >= 0) & (values < size) & whole, values, name, place, rule)


def require_within(values: Array, ends: tuple[float, float], name: str, place: Place, who: str) -> None:
    """Refuse values outside the bounds that the user declared, up to rounding."""
    slack = ROUNDING * np.abs(values)
    inside = (values >= ends[0] - slack) & (values <= ends[1] + slack)
    require(inside, values, name, place, f"{who} promise [{ends[0]:g}, {ends[1]:g}]")


def is_discrete(actions: np.ndarray | None) -> bool:
    return actions is not None and actions.dtype.kind in "iub"


def check_steps(steps: Steps, ids: np.ndarray | None = None) -> None:
    """Refuse a log whose values cannot be right."""
    place = step_place(steps, ids)
    for name in ("rewards", "behavior_logp", "actions", "observations", "behavior_probs", "weights"):
        for leaf in jax.tree.leaves(getattr(steps, name)):
            if leaf.dtype.kind in "OSUMmc":
                raise InputError(f"{name} must hold real numbers, not {leaf.dtype}.")
    for name in ("rewards", "actions", "observations"):
        for path, leaf in jax.tree.leaves_with_path(getattr(steps, name)):
            require(np.isfinite(leaf), leaf, name + jax.tree_util.keystr(path), place, "it must be finite")
    if steps.behavior_logp is not None:
        require_log_probabilities(steps.behavior_logp, "behavior_logp", place, is_discrete(steps.actions))
    if steps.behavior_probs is not None:
        _check_behavior_probs(steps, place)
    if steps.weights is not None:
        good = np.isfinite(steps.weights) & (steps.weights > 0)
        require(good, steps.weights, "weights", episode_place(steps, ids), "it must be positive and finite")


def require_log_probabilities(logp: Array, name: str, place: Place, discrete: bool) -> None:
    """A density may exceed 1, so only discrete actions bound the log from above."""
    if discrete:
        require(logp <= ROUNDING, logp, name, place, "the log of a probability is a number at most 0")
    else:
        require(logp < np.inf, logp, name, place, "a log-probability or log-density is a number below +inf")


def _check_behavior_probs(steps: Steps, place: Place) -> None:
    probs = np.asarray(steps.behavior_probs)
    require_distributions(probs, "behavior_probs", place)
    if steps.actions is None or steps.actions.shape != probs.shape[:-1]:
        raise InputError("behavior_probs needs the logged actions, one for each distribution in it.")
    require_indices(steps.actions, probs.shape[-1], "actions", place)
    if steps.behavior_logp is not None:
        chosen = take_actions(probs, steps.actions).prod(1)
        entry = "the logged action's entry in behavior_probs"
        require_agreement(steps.behavior_logp, True, chosen, "behavior_logp", entry, place)


def require_agreement(given: Array, logs: bool, expected: Array, name: str, other: str, place: Place) -> None:
    """Refuse probabilities, or their `logs`, that are not the `expected` ones from `other`, up to rounding."""
    probs = np.exp(np.minimum(given, 700, dtype=float)) if logs else given
    require(
        np.abs(probs - expected) <= SUM_TOLERANCE * np.maximum(expected, 1),
        given,
        name,
        place,
        f"it contradicts {other}",
    )


def check_gamma(gamma: Any) -> None:
    if isinstance(gamma, (bool, str)) or gamma is None or np.ndim(gamma) or not 0 <= gamma <= 1:
        raise InputError(f"gamma is {gamma!r}: the discount is one number in [0, 1].")


def check_confidence(confidence: float) -> None:
    if not 0 < confidence < 1:
        raise InputError(f"confidence is {confidence!r}: it lies strictly between 0 and 1, such as 0.95.")


def check_count(name: str, count: Any) -> None:
    if isinstance(count, bool) or not isinstance(count, (int, np.integer)) or count < 1:
        raise InputError(f"{name} is {count!r}: it sets a shape, so it is a plain whole number, at least 1.")
