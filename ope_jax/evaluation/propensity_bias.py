"""What estimated propensities do to an estimate that has no Q-model to correct it, by linear fits of returns."""

from typing import NamedTuple

import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.batch import Batch
from ope_jax.core.arrays import divide
from ope_jax.models.features import StateCoder, time_features
from ope_jax.models.products import MOST_LOG_RATIO, log_ratios
from ope_jax.models.returns import episodic_discounts, to_go

MAX_INPUTS, MAX_ACTIONS = 1024, 64
FITTED_STEPS, PRODUCTS = 2**16, 2**33  # in a fit; the latter is steps x inputs^2


class Balance(NamedTuple):
    # [K] true weights would balance every function of the state. This much of an estimate comes from
    # favouring states that do better whatever is chosen.
    bias: np.ndarray
    # The variance that the luck of the logged actions adds to an episode's return. Estimated propensities take
    # it out of a candidate's value but not out of the log's own mean, so it does not cancel in a gain.
    luck: float


def check_balance(batch: Batch, gamma: float) -> Balance:
    steps, choices = batch.steps, batch.scoring.choices
    times, actions = time_features(int(steps.lengths.max()), gamma), np.asarray(steps.actions)
    state = (
        times[steps.step]
        if steps.observations is None
        else StateCoder.fit(steps.observations, times)(steps.observations, steps.step)
    )
    state = state[:, :: -(-state.shape[1] // MAX_INPUTS)]
    few = (choices or 0) <= MAX_ACTIONS
    action = ActionBasis.fit(actions, choices).of_actions(actions) if few else state[:, :0]
    action = action[:, 1:] if choices else np.hstack([action, action**2 / 2])
    returns = to_go(steps.rewards, episodic_discounts(steps, gamma))
    weights = steps.step_weights * gamma**steps.step / steps.step_weights[steps.starts].sum()

    # The action is in the fit so that its own effect does not pass for the state's.
    values = state @ _slopes(np.hstack([state, action]), returns)[: state.shape[1]]
    values -= divide(np.bincount(steps.step, weights * values), np.bincount(steps.step, weights))[steps.step]
    ratios = np.exp(np.minimum(log_ratios(batch.scores.logp, steps), MOST_LOG_RATIO))
    bias = np.nan_to_num(divide(ratios @ (weights * values), ratios @ weights / weights.sum()))
    if not few or state.shape[1] * action.shape[1] > MAX_INPUTS:
        return Balance(bias, np.inf)
    rows = _fitted_rows((state.shape[1] + 1) * (action.shape[1] + 1))
    state, action, returns, weights = state[rows], action[rows], returns[rows], weights[rows]
    both = np.hstack([state, action, (state[:, :, None] * action[:, None]).reshape(len(state), -1)])
    advantage = both @ _slopes(both, returns) - state @ _slopes(state, returns)
    squares = (advantage - advantage.mean()) ** 2 * gamma ** steps.step[rows]
    return Balance(bias, float(weights @ squares / weights[steps.step[rows] == 0].sum()))


def _fitted_rows(inputs: int) -> slice:
    return slice(min(FITTED_STEPS, PRODUCTS // inputs**2))


def _slopes(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    rows = _fitted_rows(inputs.shape[1])
    x, y = inputs[rows] - inputs[rows].mean(0, float), targets[rows] - targets[rows].mean()
    return np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)
