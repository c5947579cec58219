"""Exact fitted Q evaluation and marginal ratios for integer states, cross-fitted by episode."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ope_jax.candidates.score import check_candidate_shapes, chosen_probs
from ope_jax.candidates.scores import Tabular
from ope_jax.core.arrays import divide, log
from ope_jax.core.checks import check_gamma, require_indices, step_place
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.steps import Steps
from ope_jax.models.counts.behavior import CountedBehavior, count_behavior, states_and_actions
from ope_jax.models.counts.markov_tests import depends_on_past, depends_on_step
from ope_jax.models.counts.mdp import CUT, ENDED, CountedMDP, Moves, has_time_limit, last_moves
from ope_jax.models.counts.planning import Planner, QAndV
from ope_jax.models.counts.sparse import compact, find

FOLDS = 5
MIN_UNITS = 10
BLOCK_CELLS = 2**19  # of one working array; candidates go in blocks of this size
KEPT_CELLS = 2**25  # of solutions kept between calls of `predict`; the rest are solved again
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
    continuing: bool
    marginal: bool
    markov: bool
    behavior: CountedBehavior | None
    seed: int
    blocks: list[Solution] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def stationary(self) -> bool:
        return len(self.planner.tables) == 1 and (self.continuing or self.limit is None)

    def predict(self, steps: Steps) -> dict[str, np.ndarray]:
        """Fields of `Scores` for whole episodes: q, v and log_marginal [K, T]; v_end [K, N] if continuing."""
        observed, action = _checked(steps, self.probs)
        state = find(self.states, observed)
        fold = steps.folds(self.planner.tables[0].folds, self.seed)[steps.episode]
        by_step = _by_step(steps.step, self.planner.horizon)
        everything = [np.arange(len(state))]
        row = np.empty_like(state)
        for table, at in zip(
            self.planner.tables, by_step if self.planner.tables[1:] else everything, strict=True
        ):
            row[at] = table.rows(state[at], action[at], fold[at])
        q, v = np.empty((2, len(self.probs), len(state)))
        for block in self.blocks:
            values: Iterable[QAndV] = block.values or self.planner.backward(block.probs)
            for at, (q_now, v_now) in zip(
                everything if self.stationary else by_step[::-1], values, strict=True
            ):
                q[block.which, at] = q_now[fold[at], row[at]].T
                v[block.which, at] = v_now[fold[at], state[at]].T
        fields = {"q": q, "v": v}
        if self.continuing:
            last = steps.starts + steps.lengths - 1
            fields["v_end"] = self._v_end(steps, fold[last], row[last])
        if self.marginal:
            fields["log_marginal"] = self._log_marginal(steps, state, fold, by_step)
        return fields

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

    def _log_marginal(
        self, steps: Steps, state: np.ndarray, fold: np.ndarray, by_step: list[np.ndarray]
    ) -> np.ndarray:
        """The state's ratio times the action's."""
        behavior_logp = steps.behavior_logp
        if behavior_logp is None:
            assert self.behavior is not None
            taken = np.asarray(steps.actions, int)
            behavior_logp = np.log(self.behavior.probs(steps)[np.arange(len(state)), taken])
        ratio = log(chosen_probs(steps, Tabular(self.probs)))
        ratio -= np.where(behavior_logp > -np.inf, behavior_logp, 0)  # the estimators judge such steps
        if not self.markov:
            for at in _by_step(steps.step, int(steps.lengths.max()))[1:]:
                ratio[:, at] += ratio[:, at - 1]
            return ratio
        for block in self.blocks:
            ratios = block.ratios or (now for now, _ in self.planner.forward(block.probs))
            for at, now in zip(by_step, ratios, strict=True):
                ratio[block.which, at] += now[fold[at], state[at]].T
        return ratio


def fit_tabular(
    steps: Steps,
    probs: np.ndarray,
    gamma: float,
    *,
    continuing: bool = False,
    marginal: bool = True,
    seed: int = 0,
) -> TabularModel:
    """Solve the MDP counted from `steps` for the candidates `probs` [K, S, A].

    Counts are pooled over steps unless the log shows that the step matters. An action never seen in a state
    is worth the mean of those seen there, and a state never seen the mean of all states.
    """
    check_gamma(gamma)
    if continuing and gamma == 1:
        raise InputError("gamma is 1: the continuing value needs a discount below 1.")
    probs = np.asarray(probs, np.float64)
    observed, action = _checked(steps, probs)
    states, state = compact(observed)
    horizon = int(steps.lengths.max())
    limit = horizon if has_time_limit(steps) else None
    enough = len(np.unique(steps.units)) >= MIN_UNITS and np.ptp(steps.folds(FOLDS, seed)) > 0
    folds = FOLDS if enough else 1
    after = np.roll(state, -1)
    after[steps.starts + steps.lengths - 1] = last_moves(steps, states, limit, continuing)
    fold = steps.folds(folds, seed)[steps.episode]
    moves = Moves(state, action, steps.rewards.astype(float), after, steps.step_weights, fold)

    tested = steps.where(_independent_episodes(steps))
    stepwise = depends_on_step(moves.take(tested), steps.step[tested])
    markov = not depends_on_past(moves.take(tested), steps.step[tested], stepwise)
    layers = map(moves.take, _by_step(steps.step, horizon)) if stepwise and not continuing else [moves]
    sizes = (len(states) + 1, probs.shape[-1], folds)
    start = CountedMDP(moves.take(steps.starts), *sizes).visits.mT
    planner = Planner(
        [CountedMDP(layer, *sizes) for layer in layers], start, horizon, float(gamma), 1 / len(state)
    )
    behavior = count_behavior(steps, probs.shape[-1], seed) if steps.behavior_logp is None else None
    model = TabularModel(probs, states, planner, limit, continuing, marginal, markov, behavior, seed)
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
    width, room = max(BLOCK_CELLS // cells, 1), KEPT_CELLS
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
        if model.marginal and model.markov and span * state_cells <= room:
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


def _checked(steps: Steps, probs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    check_candidate_shapes(steps, Tabular(probs))
    require_indices(steps.observations, probs.shape[1], "observations", step_place(steps))
    return states_and_actions(steps, probs.shape[-1])


def _by_step(step: np.ndarray, horizon: int) -> list[np.ndarray]:
    """The positions at each step below `horizon`; later steps go with the last."""
    step = np.minimum(step, horizon - 1).astype(np.min_scalar_type(horizon))  # narrow integers sort faster
    return np.split(np.argsort(step, kind="stable"), np.cumsum(np.bincount(step, minlength=horizon))[:-1])
