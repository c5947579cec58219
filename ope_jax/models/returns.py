"""The discounts that tie a log's steps together, and the returns that follow."""

import numpy as np

from ope_jax.core.steps import Steps

LONGEST_RUN = 10  # times the longest logged episode: how far a model looks where no time limit shows


def time_limit(steps: Steps) -> int | None:
    """The length at which episodes are stopped, if the log shows one."""
    return int(steps.lengths.max()) if steps.endings.shows_time_limit() else None


def episodic_discounts(steps: Steps, gamma: float) -> np.ndarray:
    """[T] the weight of the next step's value: 0 at an episode's end.

    Where the logger left some episodes unfinished, those that it followed past that step stand in for them.
    """
    discounts = gamma / np.append(steps.endings.logging_rate, 1)[steps.step + 1]
    discounts[steps.lasts] = 0
    return discounts


def relative_weights(steps: Steps) -> np.ndarray:
    """[T] what each step counts for in a loss, with mean 1."""
    return steps.step_weights / steps.step_weights.mean()


def to_go(values: np.ndarray, discounts: np.ndarray) -> np.ndarray:
    """[T, ...] x_t = values_t + discounts_t x_t+1, in as many passes as the longest episode has doublings."""
    total, discounts, reach = values.astype(np.float64), discounts.astype(np.float64), 1
    while reach < len(total) and discounts.any():
        total[:-reach] += discounts[:-reach] * total[reach:]
        discounts[:-reach] *= discounts[reach:]
        reach *= 2
    return total


def value_scale(steps: Steps, gamma: float, continuing: bool) -> float:
    """How much a policy could gain or lose: the spread of a step's reward, kept up for a whole episode."""
    horizon = time_limit(steps) or int(steps.lengths.max())
    span = (gamma ** np.arange(horizon)).sum()
    weights = steps.step_weights * gamma**steps.step / steps.step_weights[steps.starts].sum() / span
    mean = weights @ steps.rewards  # an episode that has ended earns 0
    spread = np.sqrt(weights @ (steps.rewards - mean) ** 2 + max(1 - weights.sum(), 0) * mean**2)
    return float(spread * (1 / (1 - gamma) if continuing else span))


def logged_returns(steps: Steps, gamma: float) -> np.ndarray:
    return to_go(steps.rewards, episodic_discounts(steps, gamma))[steps.starts]
