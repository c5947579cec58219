"""Small readings of flat logged steps that several models share."""

from dataclasses import replace

import jax
import numpy as np

from ope_jax.core.arrays import Array, PyTree, log
from ope_jax.core.checks import step_place
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.steps import Steps

MOST_LOG_RATIO = 20.0


def take_rows(tree: PyTree, at: np.ndarray) -> PyTree:
    return jax.tree.map(lambda x: x.take(at, 0), tree)


def take_actions(table: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """[T, D] the logged actions' entries in `table` [T, ..., A]."""
    flat = table.reshape(len(table), -1, table.shape[-1])
    return np.take_along_axis(flat, actions.reshape(len(table), -1, 1).astype(np.int64), -1)[..., 0]


def count_choices(steps: Steps) -> int:
    """How many discrete actions there are, as far as the log tells."""
    tables = [x for x in (steps.action_mask, steps.behavior_probs) if x is not None]
    return tables[0].shape[-1] if tables else max(int(np.asarray(steps.actions).max()) + 1, 1)


def with_logged_propensities(steps: Steps) -> Steps:
    """With `behavior_logp` read off `behavior_probs`, if only those were logged."""
    if steps.behavior_logp is not None or steps.behavior_probs is None:
        return steps
    return replace(
        steps, behavior_logp=log(take_actions(steps.behavior_probs, np.asarray(steps.actions))).sum(1)
    )


def broken(logp: np.ndarray) -> np.ndarray:
    """Where a log-probability is NaN or +inf."""
    return ~(logp < np.inf)


def broken_finding(steps: Steps, candidate: int, position: int | np.integer) -> Finding:
    reason = (
        f"Its output at {step_place(steps)(int(position))} is NaN or not a distribution over the available "
        "actions, so it has no estimates. Check its parameters."
    )
    return Finding(reason, Verdict.UNSUPPORTED, "all", int(candidate))


def log_ratios(logp: np.ndarray, behavior_logp: Array) -> np.ndarray:
    """[K, T]. A step that the logger called impossible is left for the estimators to judge."""
    return logp - np.where(behavior_logp > -np.inf, behavior_logp, 0).astype(logp.dtype)


def action_ratios(logp: np.ndarray, steps: Steps, discrete: bool) -> np.ndarray:
    """[T, K] finite ratios for a learner. With no propensities: pi itself, never above rho; or else 0."""
    if steps.behavior_logp is None:
        return np.exp(logp) * discrete
    return np.exp(np.minimum(log_ratios(logp.T, steps.behavior_logp).T, MOST_LOG_RATIO))
