"""Named tabular worlds, and policies for them."""

from pathlib import Path

import numpy as np

from ope_jax.worlds.tabular import TabularWorld


def random_mdp(
    seed: int, states: int = 12, actions: int = 3, horizon: int = 10, stop: float = 0.0, noise: float = 0.3
) -> TabularWorld:
    """Sparse random transitions and rewards in [0, 1]. The last state is terminal, entered at rate `stop`."""
    rng = np.random.default_rng(seed)
    onward = rng.dirichlet(np.full(states, min(0.3, 3 / states)), (states + 1, actions))
    leave = np.minimum(2 * stop * rng.random((states + 1, actions, 1)), 1)
    transition = np.concatenate([onward * (1 - leave), leave], -1)
    reward = np.broadcast_to(rng.random((states + 1, actions, 1)), transition.shape)
    start = np.append(rng.dirichlet(np.ones(states)), 0)
    return TabularWorld(start, transition, reward, np.arange(states + 1) == states, horizon, noise)


def random_policy(world: TabularWorld, seed: int, sharpness: float = 1.0) -> np.ndarray:
    """[S, A] a softmax of random preferences; `sharpness` 0 is uniform."""
    odds = np.exp(sharpness * np.random.default_rng(seed).normal(size=world.transition.shape[:2]))
    return odds / odds.sum(-1, keepdims=True)


def mixtures(behavior: np.ndarray, target: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """[K, S, A] policies on the line from `behavior` (share 0) to `target` (share 1)."""
    return behavior + np.asarray(shares)[:, None, None] * (target - behavior)


def coin_policy(world: TabularWorld, first: float) -> np.ndarray:
    """For two-action worlds: take action 0 with probability `first`, whatever is seen."""
    seen = len(world.start) if world.observed is None else world.observed.max() + 1
    return np.tile([first, 1 - first], (seen, 1))


def model_fail() -> TabularWorld:
    """Two steps that look alike; the first action sets the last reward (Thomas & Brunskill 2016)."""
    transition, reward = np.zeros((2, 4, 2, 4))
    transition[0, 0, 1] = transition[0, 1, 2] = transition[1:, :, 3] = 1
    reward[1], reward[2] = 1, -1
    return TabularWorld(
        np.eye(4)[0], transition, reward, np.arange(4) == 3, 2, observed=np.zeros(4, np.int32)
    )


def model_win(horizon: int = 20) -> TabularWorld:
    """Three states, fully observed, so a model is exact while ratios pile up (Thomas & Brunskill 2016)."""
    transition, reward = np.zeros((2, 3, 2, 3))
    transition[0, :, 1:] = [[0.4, 0.6], [0.6, 0.4]]
    transition[1:, :, 0] = 1
    reward[0, :, 1], reward[0, :, 2] = 1, -1
    return TabularWorld(np.eye(3)[0], transition, reward, np.zeros(3, bool), horizon)


def graph(horizon: int = 4, slip: float = 0.0) -> TabularWorld:
    """A ladder: action 0 aims at the rail that pays +1, action 1 at the one that pays -1 (Voloshin et al.)."""
    size = 2 * horizon + 1
    transition, reward = np.zeros((2, size, 2, size))
    for state in range(size):
        component = min((state + 1) // 2, horizon - 1)
        transition[state, :, 2 * component + 1 : 2 * component + 3] = [[1 - slip, slip], [slip, 1 - slip]]
    reward[:, :, 1::2], reward[:, :, 2::2] = 1, -1
    return TabularWorld(np.eye(size)[0], transition, reward, np.arange(size) >= size - 2, horizon)


def icu_sepsis(path: str | Path) -> tuple[TabularWorld, np.ndarray, np.ndarray]:
    """The ICU-Sepsis MDP from its `dynamics.npz`, with the expert's policy and each state's 47 features."""
    with np.load(path) as tables:
        expert = tables["expert_policy"]
        terminal = expert.sum(1) == 0
        world = TabularWorld(tables["d_0"], tables["tx_mat"], tables["r_mat"], terminal, horizon=500)
        expert = np.where(terminal[:, None], 1 / expert.shape[1], expert)
        return world, expert, tables["state_cluster_centers"]
