"""From what a policy function returns to a distribution over the available actions."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.bare_arrays import Policy, read_array
from ope_jax.candidates.distributions import (
    Categorical,
    Deterministic,
    Foreign,
    Gaussian,
    Greedy,
    floats,
    stacked_logits,
)
from ope_jax.candidates.interface import Kind, Situations
from ope_jax.core.arrays import Array
from ope_jax.core.errors import InputError


def distribution_of(policy: Policy, situations: Situations, bandwidth: Array | None) -> Any:
    """The policy's output as a distribution over the available actions, its shape checked."""
    output = policy(situations.observations)
    if isinstance(output, (jax.Array, np.ndarray)):
        output = read_array(policy, situations.observations, output)
    if isinstance(output, Deterministic):
        output = _deterministic(output, situations, bandwidth)
    elif not isinstance(output, (Categorical, Greedy, Gaussian)):
        output = _foreign(output, situations)
    if isinstance(output, Greedy):
        values = _available(floats(output.values), situations)
        best = jnp.arange(values.shape[-1]) == values.argmax(-1, keepdims=True)
        broken = ~(values.max(-1, keepdims=True) > -jnp.inf)
        return Categorical(jnp.where(broken, jnp.nan, jnp.where(best, 0.0, -jnp.inf)))
    if isinstance(output, Categorical):
        return Categorical(_available(stacked_logits(output.logits), situations))
    if isinstance(output, Gaussian):
        _require_actions(jnp.shape(output.mean), situations, "mean")
    if situations.action_mask is not None:
        raise InputError("the log has an action_mask, which needs logits or a deterministic discrete action.")
    return output


def _deterministic(output: Deterministic, situations: Situations, bandwidth: Array | None) -> Any:
    _require_actions(jnp.shape(output.action), situations, "action")
    if output.smoothed and output.bandwidth is None:
        width = 1.0 if bandwidth is None else bandwidth.reshape(output.action.shape[1:])
        return replace(output, bandwidth=width)
    choices = _logged_choices(situations)
    if output.smoothed or choices is None:
        return output
    return Categorical(jnp.where(output.action[..., None] == jnp.arange(choices), 0.0, -jnp.inf))


def _foreign(output: Any, situations: Situations) -> Any:
    if not hasattr(output, "log_prob"):
        raise InputError(
            f"it returned a {type(output).__name__}; expected logits or a distribution. "
            "From a network with several outputs, return the policy's alone."
        )
    shape = np.shape(getattr(output, "logits", 0))
    choices = shape[1] if len(shape) == 2 else _logged_choices(situations)
    if choices is None or situations.actions.ndim != 1:
        return Foreign(output)
    # Asking about every action makes expectations exact.
    every = jnp.broadcast_to(jnp.arange(choices)[:, None], (choices, len(situations.actions)))
    return Categorical(jax.vmap(Foreign(output).log_prob, out_axes=1)(every))


def _logged_choices(situations: Situations) -> int | None:
    return next(
        (x.shape[-1] for x in (situations.action_mask, situations.behavior_probs) if x is not None), None
    )


def _available(logits: Array, situations: Situations) -> Array:
    if logits.ndim < 2 or not _same_actions(logits.shape[:-1], situations.actions.shape):
        raise InputError(
            f"its logits have shape {logits.shape} for actions of shape {situations.actions.shape}; expected one "
            "more axis, over the choices. Log actions as indices, not one-hot, and wrap a returned action in "
            "ope.Deterministic or ope.Gaussian."
        )
    for name in ("action_mask", "behavior_probs"):
        given = getattr(situations, name)
        if given is not None and not _same_actions(given.shape, logits.shape):
            raise InputError(f"its logits have shape {logits.shape}, but {name} has {given.shape}.")
    if situations.action_mask is None:
        return logits
    return jnp.where(situations.action_mask.reshape(logits.shape) != 0, logits, -jnp.inf)


def _same_actions(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Equal, but for axes of size 1 after the batch."""
    return one[:1] == other[:1] and [n for n in one[1:] if n != 1] == [n for n in other[1:] if n != 1]


def _require_actions(shape: tuple[int, ...], situations: Situations, name: str) -> None:
    if not _same_actions(shape, situations.actions.shape):
        raise InputError(
            f"its {name} has shape {shape}, but the logged actions have {situations.actions.shape}."
        )


def uncovered_mass(chosen: Any, situations: Situations) -> Array | None:
    """[B] the probability of actions that the logging policy never takes there; None if it cannot be told."""
    if situations.behavior_probs is None or not isinstance(chosen, Categorical):
        return None
    probs = jnp.exp(chosen.log_probs())
    missed = jnp.where(situations.behavior_probs.reshape(probs.shape) == 0, probs, 0).sum(-1)
    return 1 - jnp.prod(1 - missed.reshape(len(probs), -1), 1)


def kind_of(chosen: Any, situations: Situations) -> Kind:
    chosen.log_prob(situations.actions)
    whole = not jnp.issubdtype(situations.actions.dtype, jnp.floating)
    if isinstance(chosen, Categorical):
        return Kind(chosen.log_probs().shape[-1], True, False)
    fixed = isinstance(chosen, Deterministic)
    smoothed = fixed and chosen.smoothed
    if whole and (smoothed or isinstance(chosen, Gaussian)):
        raise InputError("its actions are floats, but the logged actions are integers.")
    return Kind(None, whole or (fixed and not smoothed), smoothed, not fixed)


def require_one_space(kinds: list[Kind]) -> None:
    sized = next((index for index, kind in enumerate(kinds) if kind.choices), 0)
    for index, kind in enumerate(kinds):
        if kind.discrete != kinds[sized].discrete or kind.choices not in (None, kinds[sized].choices):
            found, expected = (
                f"{x.choices or 'discrete'}" if x.discrete else "continuous" for x in (kind, kinds[sized])
            )
            raise InputError(
                f"There are {found} actions for candidate {index}, but {expected} for candidate {sized}. "
                "If the log lacks some of them, say how many there are in `actions`."
            )
