"""True values from rollouts, and the choice of twelve checkpoints whose values are well spread."""

import jax
import numpy as np

from benchmarks.control.checkpoints import checkpoint_at
from benchmarks.control.jobs import GAMMA, TRUTH_OF_KIND

CHECKPOINTS, SURVEYED = 12, 60
STDERR_SHARE = 0.008  # of the spread of true values
FEWEST_BATCHES, MOST_BATCHES = 2, 40


def real_steps(steps):
    """[time limit, episodes] true up to and including each episode's first termination."""
    terminated = np.asarray(steps.terminated)
    return terminated.cumsum(0) - terminated == 0


def played_returns(task, checkpoint, kind, key):
    """[2, episodes] the discounted and undiscounted returns of one batch."""
    steps = task.play(checkpoint, kind, task.episodes_at_once, key)
    rewards = np.where(real_steps(steps), steps.rewards, 0.0)
    return np.array([[GAMMA], [1.0]]) ** np.arange(len(rewards)) @ rewards


def evenly_spread(values):
    """Indices of the first value, the best, and those before the best that lie nearest to even steps."""
    best = int(values.argmax())
    if best < CHECKPOINTS - 1:
        raise ValueError("Training peaked too early to give twelve checkpoints. Try another seed.")
    chosen = {0, best}
    for level in np.linspace(values[0], values[best], CHECKPOINTS)[1:-1]:
        chosen.add(min(set(range(best)) - chosen, key=lambda i: abs(values[i] - level)))
    return sorted(chosen)


def chosen_updates(task, history, key):
    # Values move fastest early in training, so the survey is densest there.
    last = len(history["W0"]) - 1
    updates = np.unique(np.round(last * np.linspace(0, 1, SURVEYED) ** 1.5).astype(int))
    values = [played_returns(task, checkpoint_at(history, i), "stochastic", key)[0].mean() for i in updates]
    return updates[evenly_spread(np.array(values))]


def stderr(returns):
    return returns.std(-1, ddof=1) / np.sqrt(returns.shape[-1])


def precise_returns(task, checkpoints, kind, key):
    """Each checkpoint's returns, from as many batches as it takes to make its standard error small."""

    def batch(k, number):
        batch_key = jax.random.fold_in(jax.random.fold_in(key, k), number)
        return played_returns(task, checkpoint_at(checkpoints, k), kind, batch_key)

    returns = [np.hstack([batch(k, number) for number in range(FEWEST_BATCHES)]) for k in range(CHECKPOINTS)]
    wanted = STDERR_SHARE * np.ptp([x[0].mean() for x in returns])
    for k in range(CHECKPOINTS):
        for number in range(FEWEST_BATCHES, MOST_BATCHES):
            if stderr(returns[k][0]) <= wanted:
                break
            returns[k] = np.hstack([returns[k], batch(k, number)])
    return returns


def true_values(task, checkpoints, key):
    """The `true_` arrays of a policies file."""
    arrays = {}
    for number, (kind, name) in enumerate(TRUTH_OF_KIND.items()):
        returns = precise_returns(task, checkpoints, kind, jax.random.fold_in(key, number))
        for row, suffix in enumerate(["", "_undiscounted"]):
            arrays[f"{name}{suffix}"] = np.float32([x[row].mean() for x in returns])
            arrays[f"{name}{suffix}_se"] = np.float32([stderr(x[row]) for x in returns])
    return arrays
