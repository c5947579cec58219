"""Exact fitted Q evaluation and marginal ratios for integer states, cross-fitted by episode."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Literal

import jax
import numpy as np

from ope_jax.core import budgets
from ope_jax.core.arrays import divide
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.steps import Steps
from ope_jax.models.counts.indexing import find, states_and_actions
from ope_jax.models.counts.markov_tests import depends_on_past, depends_on_step
from ope_jax.models.counts.mdp import CUT, ENDED, CountedMDP, Moves, last_moves
from ope_jax.models.counts.planning import Planner, QAndV
from ope_jax.models.interface import Task
from ope_jax.models.products import running_sums

FOLDS = 5
MIN_UNITS = 10
MOST_UNSEEN = 0.05  # times an episode that a candidate may take an action which the table never saw there

TOO_SMALL = Finding(
    "The log has too few independent episodes to cross-fit, so Q was fitted on the episodes that it scores "
    "and intervals that use it are too narrow. Log more episodes.",
    Verdict.UNRELIABLE,
    "model",
)
HIDDEN_STATE = Finding(
    "Earlier steps predict rewards or transitions beyond what the observation does, so part of the "
    "state is hidden and the table is biased. Marginal ratios were replaced by whole-history weights. "
    "Add the missing history to the observation.",
    Verdict.UNRELIABLE,
    "dm",
)
DRIFTING = Finding(
    "Rewards or transitions change with the step, which the continuing value assumes that they do not. "
    "Add the step to the observation, or evaluate whole episodes.",
    Verdict.UNRELIABLE,
    "model",
)


@dataclass
class Solution:
    """Some candidates, with whatever of their solution is kept."""

    which: slice
    probs: np.ndarray  # [S, A, k]
    values: list[QAndV] | None = None  # from the last step to the first; one item without a time limit
    ratios: list[np.ndarray] | None = None


@dataclass
class TabularModel:
    """The result of `fit_tabular`."""

    probs: np.ndarray
    states: np.ndarray  # the distinct states logged
    planner: Planner
    limit: int | None  # the length at which episodes were stopped
    task: Task
    markov: bool
    blocks: list[Solution] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def stationary(self) -> bool:
        return len(self.planner.tables) == 1 and (self.task.continuing or self.limit is None)

    def of(self, some: slice) -> "TabularModel":
        """For those of its candidates."""
        blocks = []
        for block in self.blocks:
            start, stop = max(block.which.start, some.start), min(block.which.stop, some.stop)
            if start < stop:
                own = np.s_[..., start - block.which.start : stop - block.which.start]
                arrays = jax.tree.map(itemgetter(own), (block.probs, block.values, block.ratios))
                blocks.append(Solution(slice(start - some.start, stop - some.start), *arrays))
        return replace(self, probs=self.probs[some], blocks=blocks)

    def _locate(self, steps: Steps) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
        """[T] each step's place among the states, and its fold; and the positions at each step."""
        fold = steps.folds(self.planner.tables[0].folds, self.task.seed)[steps.episode]
        return find(self.states, steps.observations), fold, _by_step(steps.step, self.planner.horizon)

    def predict(self, steps: Steps, dtype: np.typing.DTypeLike = float) -> dict[str, np.ndarray]:
        """Fields of `Scores` for whole episodes: q and v [K, T]; v_end [K, N] if continuing."""
        (state, fold, by_step), action = self._locate(steps), np.asarray(steps.actions, np.int64)
        everything = [np.arange(len(state))]
        row = np.empty_like(state)
        for table, at in zip(
            self.planner.tables, by_step if self.planner.tables[1:] else everything, strict=True
        ):
            row[at] = table.rows(state[at], action[at], fold[at])
        q, v = np.empty((2, len(self.probs), len(state)), dtype)
        for block in self.blocks:
            values: Iterable[QAndV] = block.values or self.planner.backward(block.probs)
            for at, (q_now, v_now) in zip(
                everything if self.stationary else by_step[::-1], values, strict=True
            ):
                q[block.which, at] = q_now[fold[at], row[at]].T
                v[block.which, at] = v_now[fold[at], state[at]].T
        after = (
            {"v_end": self._v_end(steps, fold[steps.lasts], row[steps.lasts])} if self.task.continuing else {}
        )
        return {"q": q, "v": v, **after}

    def _v_end(self, steps: Steps, fold: np.ndarray, row: np.ndarray) -> np.ndarray:
        after = last_moves(steps, self.states, self.limit, continuing=True)
        table, parts = self.planner.tables[0], []
        for block in self.blocks:
            assert block.values is not None
            v = block.values[0][1]
            # With no final observation, take the mean over where the last action leads.
            expected = table.with_fallbacks(table.ahead @ v, v)[fold, row]
            parts.append(np.where(after == CUT, expected.T, v[fold, np.maximum(after, 0)].T))
        return np.where(after == ENDED, 0, np.concatenate(parts))

    def log_marginal(self, steps: Steps, ratio: np.ndarray) -> np.ndarray:
        """[K, T] the log of the actions' `ratio`, with that of the states added in place."""
        if not self.markov:
            return running_sums(steps, ratio)
        state, fold, by_step = self._locate(steps)
        for block in self.blocks:
            ratios = block.ratios or (now for now, _ in self.planner.forward(block.probs))
            for at, now in zip(by_step, ratios, strict=True):
                ratio[block.which, at] += now[fold[at], state[at]].T
        return ratio


def fit_tabular(steps: Steps, probs: np.ndarray, task: Task) -> TabularModel:
    """Solve the MDP counted from `steps` for the candidates `probs` [K, S, A].

    Counts are pooled over steps unless the log shows that the step matters. An action never seen in a state
    is worth the mean of those seen there, and a state never seen the mean of all states.
    """
    task.require_discount()
    probs, continuing, seed = np.asarray(probs, np.float64), task.continuing, task.seed
    observed, action = states_and_actions(steps)
    states, state = np.unique(observed, return_inverse=True)
    horizon = int(steps.lengths.max())
    limit = horizon if steps.endings.shows_time_limit() else None
    enough = len(np.unique(steps.units)) >= MIN_UNITS and np.ptp(steps.folds(FOLDS, seed)) > 0
    folds = FOLDS if enough else 1
    after = np.roll(state, -1)
    after[steps.lasts] = last_moves(steps, states, limit, continuing)
    fold = steps.folds(folds, seed)[steps.episode]
    moves = Moves(state, action, steps.rewards.astype(float), after, steps.step_weights, fold)

    tested = steps.where(_independent_episodes(steps))
    stepwise = depends_on_step(moves.take(tested), steps.step[tested])
    markov = not depends_on_past(moves.take(tested), steps.step[tested], stepwise)
    layers = map(moves.take, _by_step(steps.step, horizon)) if stepwise and not continuing else [moves]
    sizes = (len(states) + 1, probs.shape[-1], folds)
    start = CountedMDP(moves.take(steps.starts), *sizes).visits.mT
    planner = Planner(
        [CountedMDP(layer, *sizes) for layer in layers], start, horizon, float(task.gamma), 1 / len(state)
    )
    model = TabularModel(probs, states, planner, limit, task, markov)
    noticed = ((TOO_SMALL, not enough), (HIDDEN_STATE, not markov), (DRIFTING, stepwise and continuing))
    model.findings += [finding for finding, applies in noticed if applies]
    _solve(model)
    return model


def _independent_episodes(steps: Steps) -> np.ndarray:
    """One from each cluster: the tests would take the likeness of a cluster's episodes for memory."""
    if steps.clusters is None:
        return np.arange(len(steps.lengths))
    order = np.argsort(steps.ids)
    return order[np.unique(steps.clusters[order], return_index=True)[1]]


def _solve(model: TabularModel) -> None:
    """Fill in the model's blocks, and what they show about each candidate."""
    planner, count = model.planner, len(model.probs)
    state_cells = planner.start.size
    cells = max(table.seen.size for table in planner.tables) + 2 * state_cells
    width, room = max(budgets.TABLE_BLOCK_CELLS // cells, 1), budgets.KEPT_TABLE_CELLS
    for first in range(0, count, width):
        which = slice(first, first + width)
        probs = model.probs[which].take(np.append(model.states, 0), 1)
        block = Solution(which, np.moveaxis(divide(probs, probs.sum(-1, keepdims=True)), 0, -1))
        model.blocks.append(block)
        span = planner.horizon * len(probs)
        if model.stationary:
            values, exists = planner.fixed_point(block.probs)
            block.values = [values]
            model.findings += [_endless(first + int(k), planner.horizon) for k in np.flatnonzero(~exists)]
        elif span * cells <= room:
            block.values, room = list(planner.backward(block.probs)), room - span * cells
        if model.task.marginal and model.markov and span * state_cells <= room:
            block.ratios, room = [], room - span * state_cells
        unseen = np.zeros(len(probs))
        for step, (ratio, chance) in enumerate(planner.forward(block.probs)):
            unseen += planner.gamma**step * chance
            if block.ratios is not None:
                block.ratios.append(ratio)
        # With one step nothing follows such an action, and the weights make up for it.
        about: Literal["marginal", "dm"] = "marginal" if model.markov and planner.horizon > 1 else "dm"
        for k in np.flatnonzero(unseen > MOST_UNSEEN).tolist():
            reason = (
                f"About {unseen[k]:.2g} times an episode it takes an action that the table never saw in that state, "
                "so the table cannot tell what follows. Log with a policy nearer to it."
            )
            model.findings.append(Finding(reason, Verdict.UNRELIABLE, about, first + k))


def _endless(candidate: int, horizon: int) -> Finding:
    reason = (
        f"Q has not converged: in the counted model this candidate's episodes may never end, so its value "
        f"covers about {horizon:,} steps, as the longest logged episode does. Use a smaller gamma."
    )
    return Finding(reason, Verdict.UNRELIABLE, "model", candidate)


def _by_step(step: np.ndarray, horizon: int) -> list[np.ndarray]:
    """The positions at each step below `horizon`; later steps go with the last."""
    step = np.minimum(step, horizon - 1).astype(np.min_scalar_type(horizon))  # narrow integers sort faster
    return np.split(np.argsort(step, kind="stable"), np.cumsum(np.bincount(step, minlength=horizon))[:-1])
