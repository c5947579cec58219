"""The MDP that a log's counts describe, once for each fold, and one step of planning in it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ope_jax.core.arrays import divide
from ope_jax.core.steps import Steps
from ope_jax.models.counts.indexing import find
from ope_jax.models.counts.shrinkage import choose_prior, shrunk

ENDED, CUT, UNCLEAR = -1, -2, -3  # in place of a next state: none; one that was not logged; either
DENSE_FILL = 24  # with one cell in this many filled, a dense product is as quick, and SciPy need not load


class Moves(NamedTuple):
    """[T] each: the logged steps. States are places among the log's distinct states."""

    state: np.ndarray
    action: np.ndarray
    reward: np.ndarray
    after: np.ndarray
    weight: np.ndarray
    fold: np.ndarray

    def take(self, index: np.ndarray) -> "Moves":
        return Moves(*(column[index] for column in self))


def last_moves(steps: Steps, states: np.ndarray, limit: int | None, continuing: bool) -> np.ndarray:
    """[N] what followed each episode's last step: a state, ENDED, CUT or UNCLEAR."""
    at_limit = steps.lengths >= (limit or np.inf)
    if steps.terminated is None:
        ended = ~at_limit
        unclear = at_limit & (not continuing)
    else:
        ended = steps.terminated != 0
        # Some logs flag the time limit itself as a terminal state.
        unclear = at_limit & (not continuing and ended[at_limit].all())
    final = steps.final_observations
    after = CUT if final is None else find(states, final)
    return np.where(unclear, UNCLEAR, np.where(ended, ENDED, after))


class FoldMatrices:
    """F sparse matrices with `values` [F, E] at distinct (`rows`, `columns`); `@` takes [F, columns, K]."""

    def __init__(
        self, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self.dense = math.prod(shape) <= DENSE_FILL * len(rows)
        if self.dense:
            self.matrix = np.zeros((len(values), *shape))
            self.matrix[:, rows, columns] = values
            return
        from scipy.sparse import csr_array

        fold = np.arange(len(values))[:, None]
        places = (fold * shape[0] + rows).ravel(), (fold * shape[1] + columns).ravel()
        self.matrix = csr_array((values.ravel(), places), np.multiply(len(values), shape))

    def __matmul__(self, x: np.ndarray) -> np.ndarray:
        return (self.matrix @ (x if self.dense else x.reshape(-1, x.shape[-1]))).reshape(
            len(x), -1, x.shape[-1]
        )


@dataclass(frozen=True)
class TablePolicies:
    """K candidates in a `CountedMDP`. Their weight on actions never seen goes to the actions seen there."""

    probs: np.ndarray  # [F, P, K]
    unseen: np.ndarray  # [F, S, K] the weight that was moved


class CountedMDP:
    """Mean rewards and transitions of the P logged state-action pairs, each fold from the other folds.

    The last of the S states stands for any state not logged. It, like a state that only the fold itself
    saw, is worth the average of the states visited. Arrays are [F, P or S, K].
    """

    def __init__(self, moves: Moves, states: int, actions: int, folds: int) -> None:
        self.folds, self.actions = folds, actions
        self.pairs, pair = np.unique(moves.state * actions + moves.action, return_inverse=True)
        self.state, self.action = np.divmod(self.pairs, actions)
        size = len(self.pairs)

        def own(index: np.ndarray, length: int, values: np.ndarray) -> np.ndarray:
            return np.bincount(moves.fold * length + index, moves.weight * values, folds * length).reshape(
                folds, -1
            )

        # Adding up the other folds, unlike subtracting from the whole, leaves exact zeros.
        others = 1 - np.eye(folds) if folds > 1 else np.eye(1)

        def total(index: np.ndarray, length: int, values: np.ndarray) -> np.ndarray:
            return others @ own(index, length, values)

        held = own(pair, size, moves.reward), own(pair, size, np.ones(1))
        earned, count = others @ held[0], others @ held[1]
        visits = total(moves.state, states, np.ones(1))
        self.seen, self.visited = count > 0, visits[..., None] > 0
        self.visits = divide(visits, visits.sum(1, keepdims=True))[:, None]
        self.behavior = divide(count, visits[:, self.state])[..., None]
        self.by_state = FoldMatrices(self.state, np.arange(size), np.ones((folds, size)), (states, size))

        # A cut step tells that the episode went on, though not where to.
        ends = divide(total(pair, size, moves.after == ENDED), total(pair, size, moves.after != UNCLEAR))
        self.survival = 1 - ends[..., None]
        # The constant model tells only the steps that end an episode from the others.
        kind, ones = (moves.after == ENDED).astype(int), np.ones(1)
        going, ending = divide(total(kind, 2, moves.reward), total(kind, 2, ones)).T[..., None]
        mean = going + (ending - going) * divide(total(pair, size, kind), count)
        self.reward = shrunk(earned, count, mean, choose_prior(earned, count, mean, *held))[..., None]
        known = moves.after >= 0
        keys = pair * states + np.where(known, moves.after, states - 1)
        edges, edge = np.unique(
            np.concatenate([keys, np.arange(1, size + 1) * states - 1]), return_inverse=True
        )
        source, target = np.divmod(edges, states)
        onward = total(pair, size, known)
        chance = divide(total(edge[: len(keys)], len(edges), known), onward[:, source])
        chance[:, target == states - 1] += (onward == 0) & self.seen & (ends < 1)
        used = chance.any(0)
        source, target, chance = source[used], target[used], chance[:, used]
        self.ahead = FoldMatrices(source, target, chance, (size, states))
        self.behind = FoldMatrices(target, source, chance, (states, size))

    def choices(self, probs: np.ndarray) -> TablePolicies:
        """`probs` is [S, A, K]."""
        kept = probs[self.state, self.action] * self.seen[..., None]
        unseen = np.maximum(1 - self.by_state @ kept, 0)
        return TablePolicies(kept + unseen[:, self.state] * self.behavior, unseen)

    def q(self, v_next: np.ndarray, gamma: float) -> np.ndarray:
        return self.reward + gamma * self.survival * (self.ahead @ v_next)

    def v(self, q: np.ndarray, choices: TablePolicies) -> np.ndarray:
        v = self.by_state @ (choices.probs * q)
        return np.where(self.visited, v, self.visits @ v)

    def with_fallbacks(self, q: np.ndarray, v: np.ndarray) -> np.ndarray:
        """[F, P + S, K] `q`, then what an unseen action is worth in each state; `rows` indexes it."""
        return np.concatenate([q, np.where(self.visited, self.by_state @ (self.behavior * q), v)], 1)

    def rows(self, state: np.ndarray, action: np.ndarray, fold: np.ndarray) -> np.ndarray:
        size = len(self.pairs)
        pair = find(self.pairs, state * self.actions + action)
        seen = (pair < size) & self.seen[fold, np.minimum(pair, size - 1)]
        return np.where(seen, pair, size + state)

    def advance(self, occupancy: np.ndarray, choices: TablePolicies) -> np.ndarray:
        """The chance of each state one step later."""
        lost = (~self.visited).mT @ occupancy
        placed = occupancy + self.visits.mT * lost
        return self.behind @ (placed[:, self.state] * choices.probs * self.survival)
