"""When to stop fitting Q, and what to say of the fit. Values are in units of the spread of returns."""

import numpy as np

from ope_jax.core.findings import Finding, Verdict
from ope_jax.models.networks.trainer import History, levelled
from ope_jax.models.training import Training

SWEEPS = 2.0  # how many times over a reward must have had time to travel back to the start
WARM_ROUNDS = 12
TOLERANCE = 0.01
MOST_PENDING = 0.25
BLOW_UP = 10.0


def settled(least: np.ndarray | int, history: History) -> np.ndarray:
    """[K] whether the value has levelled off, after at least `least` rounds."""
    value = history.held_out["value"]
    # Among many noisy candidates, some always seem to move at any one moment.
    tolerance = TOLERANCE * _size(history)
    lately = [levelled(value[: len(value) * tenths // 10], tolerance) for tenths in (8, 9, 10)]
    return (len(value) >= least) & np.any(lately, 0)


def _size(history: History) -> np.ndarray:
    """[K] the spread of returns, or the candidate's distance from the logging policy if that is greater."""
    return np.maximum(np.abs(history.held_out["value"][-1]), 1)


def diverged(history: History) -> np.ndarray:
    """[K] whether the error ended far above that of the untrained model, on the same held-out steps."""
    loss = history.held_out["loss"]
    return ~(loss[-1] <= BLOW_UP * np.maximum(loss[0], 1))


def unfinished(history: History, crossing: np.ndarray) -> np.ndarray:
    """[K] whether the value was still moving, or the targets still pull it one way.

    A reward takes `crossing` [K] rounds to reach the start, so a pull adds up that many times.
    This catches a value that stands still only because the optimiser does.
    """
    gaps = history.fitted["gap"][-8:]
    with np.errstate(invalid="ignore", over="ignore"):
        pull = np.abs(gaps.mean(0)) - 3 * gaps.std(0) / np.sqrt(len(gaps))
        return ~history.settled | (pull * crossing > MOST_PENDING * _size(history))


def divergence_finding(candidate: int, continuing: bool) -> Finding:
    reason = (
        "Training of Q diverged, so estimates that use it are left out. Pass q=ope.Training(optimizer=...) "
        "with a lower learning rate; if the rate was not the cause, the log does not cover this candidate."
    )
    return Finding(reason, Verdict.UNRELIABLE, "all" if continuing else "model", candidate)


def unfinished_finding(candidate: int, updates: int, settings: Training, continuing: bool) -> Finding:
    advice = "The log may not cover this candidate."
    if updates >= settings.max_updates:
        advice = "Pass q=ope.Training(max_updates=...) with more."
    elif settings.optimizer:
        advice = "Give the optimizer another learning rate."
    reason = f"Q has not converged after {updates:,} updates. {advice}"
    # Doubly robust estimates hold for any Q, unless it supplies the value after the log ends.
    return Finding(reason, Verdict.UNRELIABLE, "all" if continuing else "dm", candidate)
