"""Finite MDPs that can be sampled and solved exactly."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ope_jax.core.arrays import log
from ope_jax.core.episodes import Episodes


@dataclass(frozen=True)
class TabularWorld:
    """An MDP with a time limit. Policies are [observations, A] tables."""

    start: np.ndarray  # [S]
    transition: np.ndarray  # [S, A, S]
    reward: np.ndarray  # [S, A, S] the mean reward of each transition
    terminal: np.ndarray  # [S] entering one of these ends the episode
    horizon: int
    noise: float = 0.0  # standard deviation of Gaussian noise on each reward
    observed: np.ndarray | None = None  # [S] what is seen of each state; None: the state itself

    def seen(self, policy: np.ndarray) -> np.ndarray:
        """A policy [..., observations, A] as a table over the true states."""
        return policy if self.observed is None else policy[..., self.observed, :]

    def q_values(self, policies: np.ndarray, gamma: float) -> np.ndarray:
        """[K, H, S, A] exact Q at each step, by backward induction."""
        return np.stack(list(self._backups(policies, gamma))[::-1], 1)

    def values(self, policies: np.ndarray, gamma: float) -> np.ndarray:
        """[K] the exact expected discounted return of each of `policies` [K, observations, A]."""
        first = np.zeros(())
        for q in self._backups(policies, gamma):
            settled, first = np.abs(q - first).max() <= 1e-12 * np.abs(q).max(), q
            if settled:  # all but a trace of the episodes end long before the time limit
                break
        return (self.seen(policies) * first).sum(-1) @ self.start

    def _backups(self, policies: np.ndarray, gamma: float) -> Iterator[np.ndarray]:
        tables = self.seen(policies)
        mean_reward = (self.transition * self.reward).sum(-1)
        onward = (self.transition * ~self.terminal).reshape(-1, len(self.start))
        value = np.zeros(tables.shape[:2])
        for _ in range(self.horizon):
            q = mean_reward + gamma * (value @ onward.T).reshape(tables.shape)
            value = (tables * q).sum(-1)
            yield q

    def sample(self, behavior: np.ndarray, count: int, seed: int) -> Episodes:
        """`count` episodes under `behavior`, padded to the time limit."""
        rng = np.random.default_rng(seed)
        table = self.seen(behavior)
        states, actions = np.zeros((2, count, self.horizon), np.int32)
        rewards = np.zeros((count, self.horizon))
        lengths = np.zeros(count, np.int32)
        state = _draw(rng, np.broadcast_to(self.start, (count, len(self.start))))
        rows = np.arange(count)
        for step in range(self.horizon):
            here = state[rows]
            action = _draw(rng, table[here])
            state[rows] = after = _draw(rng, self.transition[here, action])
            states[rows, step], actions[rows, step] = here, action
            rewards[rows, step] = self.reward[here, action, after] + self.noise * rng.normal(size=len(rows))
            lengths[rows] += 1
            rows = rows[~self.terminal[after]]
            if not len(rows):
                break
        observe = np.arange(len(self.start), dtype=np.int32) if self.observed is None else self.observed
        return Episodes(
            rewards=rewards,
            lengths=lengths,
            behavior_logp=log(table)[states, actions],
            actions=actions,
            observations=observe[states],
            terminated=self.terminal[state],
            truncated=~self.terminal[state],
            final_observations=observe[state],
        )


def _draw(rng: np.random.Generator, probs: np.ndarray) -> np.ndarray:
    """One index from each row of `probs`."""
    cumulative = probs.cumsum(1)
    return (cumulative <= rng.random((len(probs), 1)) * cumulative[:, -1:]).sum(1)
