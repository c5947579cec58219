"""A world with continuous states and actions whose values are known exactly."""

from dataclasses import dataclass

import numpy as np

from ope_jax.candidates.distributions import Deterministic, Gaussian
from ope_jax.candidates.policies import Policies
from ope_jax.core.arrays import Array
from ope_jax.core.episodes import Episodes


@dataclass(frozen=True)
class LinearWorld:
    """s' = dynamics s + control a + noise, from s ~ N(0, I), paying 1 - |s|^2 / S - effort |a|^2.

    A policy is a gain [D, S] and a standard deviation: a ~ N(gain s, std^2). Deterministic at std 0.
    """

    dynamics: np.ndarray  # [S, S]
    control: np.ndarray  # [S, D]
    horizon: int
    noise: float = 0.3
    effort: float = 0.1

    def covariances(self, gains: np.ndarray, std: float) -> np.ndarray:
        """[K, H, S, S] the covariance of the state, which is normal with mean 0, at each step."""
        loop = self.dynamics + self.control @ gains
        identity = np.eye(len(self.dynamics))
        fresh = std**2 * self.control @ self.control.T + self.noise**2 * identity
        found = [np.broadcast_to(identity, loop.shape)]
        for _ in range(self.horizon - 1):
            found.append(loop @ found[-1] @ loop.mT + fresh)
        return np.stack(found, 1)

    def values(self, gains: np.ndarray, std: float, gamma: float) -> np.ndarray:
        """[K] the exact expected discounted return of each of `gains` [K, D, S]."""
        states, actions = self.control.shape
        cost = np.eye(states) / states + self.effort * gains.mT @ gains
        spent = np.einsum("khij,kij->kh", self.covariances(gains, std), cost) + self.effort * actions * std**2
        return (1 - spent) @ gamma ** np.arange(self.horizon)

    def sample(self, gain: np.ndarray, std: float, count: int, seed: int) -> Episodes:
        """`count` episodes under one policy, with std > 0."""
        rng = np.random.default_rng(seed)
        states = np.empty((count, self.horizon + 1, len(self.dynamics)))
        states[:, 0] = rng.normal(size=states[:, 0].shape)
        dither = rng.normal(size=(count, self.horizon, len(gain)))
        actions = std * dither
        for step in range(self.horizon):
            actions[:, step] += states[:, step] @ gain.T
            shock = self.noise * rng.normal(size=states[:, 0].shape)
            states[:, step + 1] = (
                states[:, step] @ self.dynamics.T + actions[:, step] @ self.control.T + shock
            )
        return Episodes(
            rewards=1 - (states[:, :-1] ** 2).mean(-1) - self.effort * (actions**2).sum(-1),
            lengths=np.full(count, self.horizon),
            behavior_logp=(-0.5 * dither**2 - np.log(std * np.sqrt(2 * np.pi))).sum(-1),
            actions=actions,
            observations=states[:, :-1],
            terminated=np.zeros(count, bool),
            truncated=np.ones(count, bool),
            final_observations=states[:, -1],
        )

    def gains(self, strengths: np.ndarray) -> np.ndarray:
        """[K, D, S] gains from doing nothing (strength 0) to cancelling all that control can (1)."""
        return -np.asarray(strengths)[:, None, None] * (np.linalg.pinv(self.control) @ self.dynamics)


def linear_world(seed: int, states: int = 2, actions: int = 1, horizon: int = 20) -> LinearWorld:
    """A slowly decaying random rotation, pushed along random directions."""
    rng = np.random.default_rng(seed)
    rotation, _ = np.linalg.qr(rng.normal(size=(states, states)))
    directions, _ = np.linalg.qr(rng.normal(size=(states, actions)))
    return LinearWorld(0.9 * rotation, 0.5 * directions, horizon)


def linear_policies(gains: np.ndarray, std: float) -> Policies:
    """The candidates `gains` [K, D, S], as `evaluate` takes them."""
    if std == 0:
        return Policies(_steer, gains)
    return Policies(_steer_noisily, (gains, np.full(len(gains), std)))


def _steer(gain: Array, states: Array) -> Deterministic:
    return Deterministic(states @ gain.T)


def _steer_noisily(params: tuple[Array, Array], states: Array) -> Gaussian:
    return Gaussian(states @ params[0].T, params[1])
