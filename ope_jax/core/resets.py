"""How vector environments restart, as far as a rollout of [steps, envs, ...] arrays shows it."""

from dataclasses import dataclass

import jax
import numpy as np

from ope_jax.core.arrays import Array, PyTree, divide, namespace
from ope_jax.core.episodes import Episodes
from ope_jax.core.errors import InputError

AUTORESETS = "same_step", "next_step"
ENOUGH = 8  # ends of episodes, to tell anything by
PAYING = 0.2  # of steps, for the lack of a reward to mean something


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedEpisodes(Episodes):
    """From a rollout under `jit`, where `clusters` must be there before it is known whether they are needed."""


def spends_a_step(
    ends: Array, rewards: Array, observations: PyTree, following: PyTree, at_reset: Array
) -> Array:
    """Whether the row after an end is the reset, as by default in Gymnasium's vector environments.

    Such a row pays 0, never ends, and shows the final observation. `following` are the next observations.
    """
    xp = namespace(ends, rewards, observations, following, at_reset)
    after, second = (xp.pad(ends, ((lag, 0), (0, 0)))[: len(ends)] for lag in (1, 2))
    first = (xp.arange(len(ends)) == 0)[:, None] & xp.broadcast_to(at_reset, ends.shape[1:])
    possible = after.any() & ~(after & (ends | (rewards != 0))).any()

    def mean(x: Array, rows: Array) -> Array:
        return divide(xp.where(rows, x, 0).sum(), rows.sum())

    shown = (mean(rewards != 0, first) > PAYING) & (after.sum() >= ENOUGH)
    if observations is not None:
        seen = _flat(observations)
        if (
            following is not None
        ):  # unless all of them are the same, or the next ones are from after the reset
            final = (xp.roll(_flat(following), 1, 0) == seen).all(-1)
            moving = (xp.roll(seen, 1, 0) != seen).any(-1)
            shown |= (
                (mean(final, after) == 1) & (mean(moving, second) > 0) & (mean(rewards != 0, second) > PAYING)
            )
        # First states are more like each other than like final ones.
        distance = xp.abs(seen - divide(xp.where(first[0, :, None], seen[0], 0).sum(0), first.sum())).sum(-1)
        usual = xp.maximum(mean(distance, first), mean(distance, second))
        shown |= first.any() & (second.sum() >= ENOUGH) & (mean(distance, after) > 2 * usual)
    if (
        xp is np
        and possible
        and not shown
        and second.sum() >= 4 * ENOUGH
        and mean(rewards != 0, second) > PAYING
        and not first.any()
    ):
        raise InputError(
            "Every row after a done pays 0, unlike the rows after those. If it is the reset, as by default in "
            "Gymnasium's vector environments, pass autoreset='next_step'; if it is a first step, autoreset='same_step'."
        )
    return possible & shown


def repeats_its_start(starts: PyTree, env: Array, present: Array, envs: int) -> Array:
    """Whether each environment restarts from a fixed state of its own, as Brax's do. `starts` are [N, ...]."""
    xp = namespace(starts, env)
    flat = _flat(jax.tree.map(lambda x: x[None], starts))[0]
    order = xp.argsort(xp.where(present, env, envs), stable=True)
    flat, env, both = flat[order], env[order], present[order][1:]
    same_env, same_state = both & (env[1:] == env[:-1]), (flat[1:] == flat[:-1]).all(1)
    return (same_env.sum() >= ENOUGH) & (same_state | ~same_env).all() & (both & ~same_state).any()


def _flat(tree: PyTree) -> Array:
    """[steps, envs, at most 64 numbers of each array]."""
    leaves = [x.reshape(*x.shape[:2], -1) for x in jax.tree.leaves(tree)]
    return namespace(leaves).concatenate(
        [x[..., :: -(-x.shape[-1] // 64)].astype(np.float32) for x in leaves], -1
    )
