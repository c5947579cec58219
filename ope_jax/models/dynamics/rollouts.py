"""Rolling every candidate out in the fitted models, from the logged first states."""

from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.interface import Candidates, Situations
from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.compiling import quick_jit
from ope_jax.core.steps import Steps
from ope_jax.models.dynamics.ensemble import Member, Simulator
from ope_jax.models.interface import Task
from ope_jax.models.returns import LONGEST_RUN

STARTS, STRETCH = 100, 25  # episodes and steps in a call
LEAST_STEPS = 150_000  # simulated for a candidate, if the log has the first states for them
NEGLIGIBLE = 2e-3  # of an episode, after discounting
WATCHED = 2  # episodes whose inputs are kept at each step


class Rollouts(NamedTuple):
    """The last of the K + 1 policies is the logging policy's clone."""

    episodes: (
        np.ndarray
    )  # [blocks, B] the logged episode whose first state it starts from; blocks go round the members
    returns: np.ndarray  # [blocks, K + 1, B]
    unfinished: np.ndarray  # [K + 1] the discounted share of episodes that were still running at the end
    visited: np.ndarray  # [K + 1, n, ...] some of the states and actions
    presence: np.ndarray  # [K + 1, n] the discounted chance of getting that far


def roll_out(
    simulator: Simulator,
    members: list[Member],
    candidates: Candidates,
    steps: Steps,
    limit: int | None,
    task: Task,
    pool: Executor,
) -> Rollouts:
    horizon = limit or (2**20 if task.continuing else LONGEST_RUN * int(steps.lengths.max()))
    rounds = min(
        -(-len(steps.lengths) // (STARTS * len(members))),
        max(LEAST_STEPS // (STARTS * len(members) * horizon), 1),
    )
    episodes = np.resize(np.arange(len(steps.lengths)), (rounds * len(members), STARTS))
    first = simulator.space.encode(jax.tree.map(lambda x: x[steps.starts], steps.observations))
    like = Situations(None, np.asarray(steps.actions).take(np.zeros(STARTS, int), 0), None, None)
    fixed = jax.device_put((simulator, candidates, like, np.float32(task.gamma), limit or -1))

    def block(index: int) -> PyTree:
        shape, member = (candidates.count + 1, STARTS), jax.device_put(members[index % len(members)])
        states = np.broadcast_to(first[episodes[index]], (*shape, first.shape[1]))
        carry, seen = jax.device_put((states, np.ones(shape, np.float32), np.zeros(shape, np.float32))), []
        for start in range(0, horizon, STRETCH):
            key = np.array([task.seed % 2**32, index << 20 | start], np.uint32)
            carry, watched = _stretch(*fixed, member, episodes[index], carry, start, key)
            seen.append(watched)
            if not (np.asarray(carry[1]).mean(1) > NEGLIGIBLE).any():
                break
        candidates.raise_failures(carry)
        visited, presence = (np.concatenate(x, 1) for x in zip(*jax.device_get(seen), strict=True))
        return np.asarray(carry[2]), np.asarray(carry[1]).mean(1), visited, presence

    returns, alive, visited, presence = zip(*pool.map(block, range(len(episodes))), strict=True)
    return Rollouts(
        episodes,
        np.stack(returns).astype(float),
        np.mean(alive, 0),
        np.concatenate(visited, 1),
        np.concatenate(presence, 1),
    )


@quick_jit()
def _stretch(
    simulator: Simulator,
    candidates: Candidates,
    like: Situations,
    gamma: Array,
    limit: Array,
    member: Member,
    episodes: Array,
    carry: PyTree,
    start: Array,
    key: jax.Array,
) -> PyTree:
    def step(carry: PyTree, now: tuple[Array, Array]) -> PyTree:
        (states, alive, returns), (time, (acting, moving)) = carry, now
        own = candidates.act(like._replace(observations=simulator.space.decode(states[:-1])), acting)
        logged = simulator.as_logged(states[-1], episodes, acting)
        actions = jnp.concatenate([own.reshape(-1, logged.shape[1]), logged])
        inputs = simulator.inputs(states.reshape(len(actions), -1), actions).reshape(*alive.shape, -1)
        states, rewards, ending = simulator.step(member, inputs, time + 1 == limit, moving)
        # An end is never drawn: its chance is taken off the episode's weight, which has less variance.
        later = states, alive * gamma * (1 - ending) * (time + 1 != limit), returns + alive * rewards
        watched = (WATCHED * time + jnp.arange(WATCHED)) % STARTS
        return jax.tree.map(partial(jnp.asarray, dtype=jnp.float32), later), (
            inputs[:, watched],
            alive[:, watched],
        )

    keys = jax.random.split(jax.random.wrap_key_data(key, impl="threefry2x32"), (STRETCH, 2))
    carry, watched = jax.lax.scan(step, carry, (start + jnp.arange(STRETCH), keys))
    return carry, jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:]), watched)
