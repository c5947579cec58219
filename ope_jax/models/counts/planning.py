"""Values and state occupancies of a few candidates in the counted MDP."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from ope_jax.core.arrays import divide, log
from ope_jax.models.counts.mdp import CountedMDP, TablePolicies

TOLERANCE = 1e-7
MAX_SWEEPS = 20_000
DAMPING = 0.9  # below 1, so that a periodic chain settles too

QAndV = tuple[np.ndarray, np.ndarray]  # Q with its fallbacks [F, P + S, K], and V [F, S, K]


@dataclass(frozen=True)
class Planner:
    tables: list[CountedMDP]  # one for each step, or one for all
    start: np.ndarray  # [F, S, 1]
    horizon: int
    gamma: float
    resolution: float  # the least chance of a state that the log can vouch for

    def table(self, step: int) -> CountedMDP:
        return self.tables[min(step, len(self.tables) - 1)]

    def backward(self, probs: np.ndarray) -> Iterator[QAndV]:
        """The values of `probs` [S, A, K] at each step, from the last to the first."""
        v = np.zeros((*self.start.shape[:2], probs.shape[-1]))
        for table, choices in self._choices(probs, reversed(range(self.horizon))):
            q = table.q(v, self.gamma)
            v = table.v(q, choices)
            yield table.with_fallbacks(q, v), v

    def fixed_point(self, probs: np.ndarray) -> tuple[QAndV, np.ndarray]:
        """The values with no time limit, and [K] whether they exist; if not, those of the longest episode."""
        table = self.tables[0]
        choices = table.choices(probs)
        v = change = result = np.zeros((*self.start.shape[:2], probs.shape[-1]))
        settled = endless = np.zeros((table.folds, 1, probs.shape[-1]), bool)
        for _ in range(MAX_SWEEPS):
            before, change = change, DAMPING * (table.v(table.q(v, self.gamma), choices) - v)
            v = v + change
            # Once the changes shrink by a steady factor, the rest is a geometric series.
            rate = divide((change * before).sum(1, keepdims=True), (before**2).sum(1, keepdims=True))
            wobble, size = _largest(change - rate * before), _largest(v)
            stalled = np.abs(1 - rate) < TOLERANCE
            endless = (
                endless | (~settled & stalled & (wobble <= TOLERANCE * _largest(change))) | np.isnan(size)
            )
            exact = (wobble <= np.maximum(TOLERANCE * (1 - rate) ** 2, 1e-14) * size) & (rate < 1) & ~stalled
            now = exact & ~settled & ~endless
            result = np.where(now, v + change * divide(rate, 1 - rate), result)
            settled = settled | now
            if (settled | endless).all():
                break
        exists = np.asarray(settled.all((0, 1)))
        if not exists.all():
            for _, v in self.backward(probs):
                result = np.where(exists, result, v)
        q = table.q(result, self.gamma)
        v = table.v(q, choices)
        return (table.with_fallbacks(q, v), v), exists

    def forward(self, probs: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each step's log state ratio [F, S, K], and [K] the chance of an action not seen in its state."""
        # A last candidate with no weight anywhere has all of it moved to the logged actions: the logger.
        probs = np.concatenate([probs, np.zeros_like(probs[..., :1])], -1)
        occupancy = np.repeat(self.start, probs.shape[-1], -1)
        for table, choices in self._choices(probs, range(self.horizon)):
            own, logged = occupancy[..., :-1], occupancy[..., -1:]
            # The counts may all but rule out a state that a held-out episode then visits.
            ratio = np.minimum(divide(own, logged), np.maximum(own / self.resolution, 1))
            ratio = np.where(logged > 0, log(ratio), 0)
            yield ratio, (own * choices.unseen[..., :-1]).sum(1).mean(0)
            occupancy = table.advance(occupancy, choices)

    def _choices(self, probs: np.ndarray, steps: Iterable[int]) -> Iterator[tuple[CountedMDP, TablePolicies]]:
        shared = self.tables[0].choices(probs) if len(self.tables) == 1 else None
        for step in steps:
            yield self.table(step), shared or self.table(step).choices(probs)


def _largest(x: np.ndarray) -> np.ndarray:
    return np.abs(x).max(1, keepdims=True)
