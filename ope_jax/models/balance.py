"""The bias that estimated propensities leave: true weights would balance every function of the state."""

import numpy as np

from ope_jax.core.arrays import divide
from ope_jax.core.steps import Steps
from ope_jax.models.features import ActionBasis, StateCoder, clock
from ope_jax.models.logged import MOST_LOG_RATIO, log_ratios
from ope_jax.models.returns import episodic_discounts, to_go

MAX_INPUTS, MAX_ACTIONS = 1024, 64
PRODUCTS = 2**33  # steps x inputs^2 in the regression


def imbalance(steps: Steps, logp: np.ndarray, choices: int | None, gamma: float) -> np.ndarray:
    """[K] how much of a weighted estimate comes from favouring states that do better whatever is chosen."""
    ratios = np.exp(np.minimum(log_ratios(logp, steps.behavior_logp), MOST_LOG_RATIO))
    weights = steps.step_weights * gamma**steps.step / steps.step_weights[steps.starts].sum()
    values = _state_values(steps, choices, gamma)
    values -= divide(np.bincount(steps.step, weights * values), np.bincount(steps.step, weights))[steps.step]
    return np.nan_to_num(divide(ratios @ (weights * values), ratios @ weights / weights.sum()))


def _state_values(steps: Steps, choices: int | None, gamma: float) -> np.ndarray:
    """[T] the state's part in a linear fit of the return from each step on."""
    inputs = StateCoder.fit(steps.observations, clock(int(steps.lengths.max()), gamma))(
        steps.observations, steps.step
    )
    inputs = inputs[:, :: -(-inputs.shape[1] // MAX_INPUTS)]
    actions = np.asarray(steps.actions)
    # The action's own effect must not pass for the state's.
    taken = (
        ActionBasis.fit(actions, choices).of_actions(actions)
        if (choices or 0) <= MAX_ACTIONS
        else inputs[:, :0]
    )
    rows = slice(PRODUCTS // (inputs.shape[1] + taken.shape[1]) ** 2)
    x, y = (
        np.hstack([inputs[rows], taken[rows]], dtype=float),
        to_go(steps.rewards, episodic_discounts(steps, gamma))[rows],
    )
    x, y = x - x.mean(0), y - y.mean()
    return inputs @ np.linalg.solve(x.T @ x + np.eye(x.shape[1]), x.T @ y)[: inputs.shape[1]]
