"""Running `Policies` on logged steps."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.bare_arrays import read_array
from ope_jax.candidates.distributions import (
    Categorical,
    Deterministic,
    Foreign,
    Gaussian,
    Greedy,
    floats,
    stacked_logits,
)
from ope_jax.candidates.policies import (
    STACK_HINT,
    Policies,
    Policy,
    count_policies,
    distinct_policies,
    map_policies,
)
from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.episodes import Episodes, Fields, real_steps
from ope_jax.core.errors import InputError

CPU_BLOCK, ACCELERATOR_BLOCK = 2**11, 2**16  # steps at once: to stay in cache, or to need few launches
BLOCK_CELLS = 2**22
TRIAL_BATCH = 101  # an unusual size, so that no other axis passes for the batch


class Situations(NamedTuple):
    """What policies need of a batch of B logged steps."""

    observations: PyTree
    actions: Array
    action_mask: Array | None
    behavior_probs: Array | None

    @classmethod
    def of(cls, logged: Fields) -> "Situations":
        return cls(logged.observations, logged.actions, logged.action_mask, logged.behavior_probs)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kind:
    """What a candidate's output says of it."""

    choices: int | None  # how many discrete actions it spreads over, if it tells
    discrete: bool
    smoothed: bool  # deterministic and continuous
    sampled: bool = False  # expectations over its actions need draws


def distribution(policy: Policy, rows: Situations, bandwidth: Array | None) -> Any:
    """The policy's output as a distribution over the available actions, its shape checked."""
    output = policy(rows.observations)
    if isinstance(output, (jax.Array, np.ndarray)):
        output = read_array(policy, rows.observations, output)
    if isinstance(output, Deterministic):
        output = _deterministic(output, rows, bandwidth)
    elif not isinstance(output, (Categorical, Greedy, Gaussian)):
        output = _foreign(output, rows)
    if isinstance(output, Greedy):
        values = _available(floats(output.values), rows)
        best = jnp.arange(values.shape[-1]) == values.argmax(-1, keepdims=True)
        broken = ~(values.max(-1, keepdims=True) > -jnp.inf)
        return Categorical(jnp.where(broken, jnp.nan, jnp.where(best, 0.0, -jnp.inf)))
    if isinstance(output, Categorical):
        return Categorical(_available(stacked_logits(output.logits), rows))
    if isinstance(output, Gaussian):
        _require_actions(jnp.shape(output.mean), rows, "mean")
    if rows.action_mask is not None:
        raise InputError("the log has an action_mask, which needs logits or a deterministic discrete action.")
    return output


def _deterministic(output: Deterministic, rows: Situations, bandwidth: Array | None) -> Any:
    _require_actions(jnp.shape(output.action), rows, "action")
    if output.smoothed and output.bandwidth is None:
        width = 1.0 if bandwidth is None else bandwidth.reshape(output.action.shape[1:])
        return replace(output, bandwidth=width)
    choices = _logged_choices(rows)
    if output.smoothed or choices is None:
        return output
    return Categorical(jnp.where(output.action[..., None] == jnp.arange(choices), 0.0, -jnp.inf))


def _foreign(output: Any, rows: Situations) -> Any:
    if not hasattr(output, "log_prob"):
        raise InputError(
            f"it returned a {type(output).__name__}; expected logits or a distribution. "
            "From a network with several outputs, return the policy's alone."
        )
    shape = np.shape(getattr(output, "logits", 0))
    choices = shape[1] if len(shape) == 2 else _logged_choices(rows)
    if choices is None or rows.actions.ndim != 1:
        return Foreign(output)
    # Asking about every action makes expectations exact.
    every = jnp.broadcast_to(jnp.arange(choices)[:, None], (choices, len(rows.actions)))
    return Categorical(jax.vmap(Foreign(output).log_prob, out_axes=1)(every))


def _logged_choices(rows: Situations) -> int | None:
    return next((x.shape[-1] for x in (rows.action_mask, rows.behavior_probs) if x is not None), None)


def _available(logits: Array, rows: Situations) -> Array:
    if logits.ndim < 2 or not _same_actions(logits.shape[:-1], rows.actions.shape):
        raise InputError(
            f"its logits have shape {logits.shape} for actions of shape {rows.actions.shape}; expected one "
            "more axis, over the choices. Log actions as indices, not one-hot, and wrap a returned action in "
            "ope.Deterministic or ope.Gaussian."
        )
    for name in ("action_mask", "behavior_probs"):
        given = getattr(rows, name)
        if given is not None and not _same_actions(given.shape, logits.shape):
            raise InputError(f"its logits have shape {logits.shape}, but {name} has {given.shape}.")
    if rows.action_mask is None:
        return logits
    return jnp.where(rows.action_mask.reshape(logits.shape) != 0, logits, -jnp.inf)


def _same_actions(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Equal, but for axes of size 1 after the batch."""
    return one[:1] == other[:1] and [n for n in one[1:] if n != 1] == [n for n in other[1:] if n != 1]


def _require_actions(shape: tuple[int, ...], rows: Situations, name: str) -> None:
    if not _same_actions(shape, rows.actions.shape):
        raise InputError(f"its {name} has shape {shape}, but the logged actions have {rows.actions.shape}.")


def uncovered_mass(chosen: Any, rows: Situations) -> Array | None:
    """[B] the probability of actions that the logging policy never takes there; None if it cannot be told."""
    if rows.behavior_probs is None or not isinstance(chosen, Categorical):
        return None
    probs = jnp.exp(chosen.log_probs())
    missed = jnp.where(rows.behavior_probs.reshape(probs.shape) == 0, probs, 0).sum(-1)
    return 1 - jnp.prod(1 - missed.reshape(len(probs), -1), 1)


def describe(logged: Fields, policies: Policies) -> list[Kind]:
    """Each candidate's kind, from shapes alone. Refuses candidates that do not fit the log."""
    count = count_policies(policies)
    if logged.observations is None or logged.actions is None:
        raise InputError("Policies need the log's observations and actions.")
    lead = np.ndim(logged.rewards)
    rows = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (TRIAL_BATCH, *x.shape[lead:]), jax.dtypes.canonicalize_dtype(x.dtype)
        ),
        Situations.of(logged),
    )
    kinds = jax.eval_shape(_kinds, policies, rows)
    _require_one_space(kinds)
    return kinds * (count // len(kinds))


def _kinds(policies: Policies, rows: Situations) -> list[Kind]:
    kinds: list[Kind] = []
    try:
        for policy in distinct_policies(policies):
            kinds.append(_kind(distribution(policy, rows, None), rows))
    except Exception as error:
        stacked = not isinstance(policies.apply, tuple)
        who = "the candidates" if stacked else f"candidate {len(kinds)}"
        hint = "" if isinstance(error, InputError) else f"\n{_call_made(policies, rows)}"
        raise InputError(
            f"Cannot run {who} on a trial batch of {TRIAL_BATCH} steps: {error}{hint}"
        ) from error
    return kinds


def _call_made(policies: Policies, rows: Situations) -> str:
    """What the user's function was given, which its own error rarely says."""
    seen = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", rows.observations)
    if isinstance(policies.apply, tuple):
        return f"It was called as function(observations), with no parameters, on {seen}."
    keys = f", whose keys are {list(policies.params)[:5]}," if isinstance(policies.params, dict) else ""
    return f"It was called with one candidate's parameters{keys} and observations {seen}. {STACK_HINT}"


def _kind(chosen: Any, rows: Situations) -> Kind:
    chosen.log_prob(rows.actions)
    whole = not jnp.issubdtype(rows.actions.dtype, jnp.floating)
    if isinstance(chosen, Categorical):
        return Kind(chosen.log_probs().shape[-1], True, False)
    fixed = isinstance(chosen, Deterministic)
    smoothed = fixed and chosen.smoothed
    if whole and (smoothed or isinstance(chosen, Gaussian)):
        raise InputError("its actions are floats, but the logged actions are integers.")
    return Kind(None, whole or (fixed and not smoothed), smoothed, not fixed)


def _require_one_space(kinds: list[Kind]) -> None:
    sized = next((index for index, kind in enumerate(kinds) if kind.choices), 0)
    for index, kind in enumerate(kinds):
        if kind.discrete != kinds[sized].discrete or kind.choices not in (None, kinds[sized].choices):
            found, expected = (
                f"{x.choices or 'discrete'}" if x.discrete else "continuous" for x in (kind, kinds[sized])
            )
            raise InputError(
                f"There are {found} actions for candidate {index}, but {expected} for candidate {sized}."
            )


def kernel_bandwidth(actions: Array, behavior_logp: Array | None, real: Array, episodes: Array) -> Array:
    """A kernel's width for each part of the action, from flat steps of which `real` count.

    It is the logging policy's own spread, narrowed at the usual rate n^(-1/(d + 4)) for smoothing in d
    dimensions, where d counts all the actions of an episode since their kernels multiply.
    """
    xp = namespace(actions, behavior_logp, real)
    actions, count = actions.reshape(len(actions), -1), real.sum()
    centre = xp.where(real[:, None], actions, 0).sum(0) / count
    spread = xp.sqrt((xp.where(real[:, None], actions - centre, 0) ** 2).sum(0) / count)
    spread = xp.where(spread > 0, spread, 1)
    if behavior_logp is not None:
        # Part of that spread follows the state. The mean log-density, an entropy, tells what is left.
        entropy = -xp.where(real & xp.isfinite(behavior_logp), behavior_logp, 0).sum() / count
        left = entropy / len(spread) - 0.5 * float(np.log(2 * np.pi * np.e)) - xp.log(spread).mean()
        spread = spread * xp.exp(xp.minimum(left, 0))
    return spread * episodes ** (-1 / (4 + len(spread) * count / episodes))


def block_size(rows: PyTree, extra: int = 0) -> int:
    """A power of two: how many of the flat `rows` to take at once, when each yields `extra` more numbers."""
    cells = extra + sum(prod(leaf.shape[1:]) for leaf in jax.tree.leaves(rows))
    most = CPU_BLOCK if jax.default_backend() == "cpu" else ACCELERATOR_BLOCK
    return min(most, 1 << max(4, (BLOCK_CELLS // max(cells, 1)).bit_length() - 1))


@jax.jit
def score_padded(episodes: Episodes, policies: Policies) -> tuple[Array, Array | None]:
    """logp [K, N, H], 0 on padding, and the uncovered chance [K, N] if the log can tell it."""
    real = real_steps(episodes)
    flat = real.reshape(-1)
    rows = jax.tree.map(lambda x: x.reshape(real.size, *x.shape[2:]), Situations.of(episodes))
    logp = None if episodes.behavior_logp is None else episodes.behavior_logp.reshape(-1)
    bandwidth = kernel_bandwidth(floats(rows.actions), logp, flat, floats((episodes.lengths > 0).sum()))
    blocks = _blocks(rows, flat)

    def job(policy: Policy) -> tuple[Array, Array | None]:
        def block(rows: Situations) -> tuple[Array, Array | None]:
            chosen = distribution(policy, rows, jax.lax.stop_gradient(bandwidth))
            return chosen.log_prob(rows.actions), uncovered_mass(chosen, rows)

        results = jax.lax.map(jax.checkpoint(block), blocks)
        logp, missed = jax.tree.map(
            lambda x: jnp.where(real, x.reshape(-1)[: real.size].reshape(real.shape), 0), results
        )
        return logp, None if missed is None else 1 - jnp.prod(1 - missed, -1)

    return map_policies(job, policies)


def _blocks(rows: Situations, real: Array) -> Situations:
    """[blocks, B, ...], with a real step in place of all padding: zeros too can make a gradient NaN."""
    count = -(-len(real) // block_size(rows))
    size = -(-len(real) // count)
    real = jnp.pad(real, (0, count * size - len(real)))
    index = jnp.where(real, jnp.arange(len(real)), real.argmax()).reshape(count, size)
    return jax.tree.map(lambda x: jnp.where(real.any(), x[index], jnp.ones((), x.dtype)), rows)
