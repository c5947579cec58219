"""How networks see a log's actions. A task often clips continuous ones, and the log does not say where."""

import jax
import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.batch import Batch
from ope_jax.core.steps import Steps

MANY_STEPS = 2**14
ROWS, FEATURES, MOST_INPUTS = 4000, 64, 64
LEVELS = np.linspace(0.05, 1, 32)
EVIDENCE = 50.0  # in log-likelihood, to believe in a limit at all
USUAL, USUAL_SHARE = 1.0, 0.7  # the usual limit is taken if it explains this much of what the best one does


def action_basis(batch: Batch) -> ActionBasis:
    steps, choices = batch.steps, batch.scoring.choices
    # Opposite pairs of draws are exact where Q is linear. More would cost more than they add in a large log.
    draws = (
        (16 if len(steps.rewards) <= MANY_STEPS else 2)
        if any(kind.sampled for kind in batch.scoring.kinds)
        else 1
    )
    return ActionBasis.fit(
        np.asarray(steps.actions), choices, None if choices else action_limit(steps), draws
    )


def action_limit(steps: Steps) -> float | None:
    """The size past which an action does no more, by regressing what follows on the clipped action."""
    going = steps.where(np.argsort(steps.ids))  # in an order that ignores the log's
    going = going[steps.step[going] + 1 < steps.lengths[steps.episode[going]]]
    at = going[:: max(1, len(going) // ROWS)]
    if len(at) < 5 * FEATURES:
        return None
    now, later = (
        np.hstack([x[rows].reshape(len(at), -1) for x in jax.tree.leaves(steps.observations)], dtype=float)
        for rows in (at, at + 1)
    )
    thinned = slice(None, None, -(-now.shape[1] // MOST_INPUTS))
    state, effects = (
        _standard(now[:, thinned]),
        np.column_stack([(later - now)[:, thinned], steps.rewards[at]]),
    )
    mixing = np.random.default_rng(0).normal(size=(state.shape[1] + 1, FEATURES))
    curves = np.tanh(state @ mixing[1:] / state.shape[1] ** 0.5 + mixing[0])
    known = np.column_stack([np.ones(len(at)), state, curves])
    inverse = np.linalg.inv(known.T @ known + 1e-6 * np.eye(known.shape[1]))
    effects, actions = _standard(effects), np.asarray(steps.actions)[at].reshape(len(at), -1).astype(float)
    effects -= known @ (inverse @ (known.T @ effects))
    unexplained = effects.var(0)

    def misfit(limit: float) -> float:
        felt = actions.clip(-limit, limit)
        overlap, cross = known.T @ felt, felt.T @ effects
        slopes = np.linalg.lstsq(felt.T @ felt - overlap.T @ inverse @ overlap, cross, 1e-9)[0]
        left = unexplained - (slopes * cross).sum(0) / len(at)
        return len(at) / 2 * np.log(np.maximum(left, 1e-6)).sum()

    limits = np.append(np.quantile(np.abs(actions), LEVELS), USUAL)
    gains = misfit(np.inf) - np.array([misfit(limit) for limit in limits])
    if gains.max() < EVIDENCE:
        return None
    return USUAL if gains[-1] > USUAL_SHARE * gains.max() else float(limits[gains.argmax()])


def _standard(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(0)) / np.where(np.ptp(x, 0) > 0, x.std(0), 1)
