"""Whether an estimated logging policy predicts the actions of episodes that it was not fitted on."""

from typing import NamedTuple

import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core.arrays import divide
from ope_jax.core.findings import Finding, Verdict
from ope_jax.core.steps import Steps
from ope_jax.models.cross_fitting import fitting_rows
from ope_jax.models.interface import Remarks
from ope_jax.models.returns import relative_weights

BINS = 10
CHECK_CELLS = 32  # numbers that the check holds for each probability
ALARM = 4.5  # standard errors
FOLD_NOISE = 4.0
LEAST_ERROR = 0.02  # in probability; a long log would otherwise flag errors too small to matter


class Forecast(NamedTuple):
    probs: np.ndarray  # [T, D, A] of each outcome, for each part of the action
    outcomes: np.ndarray  # [T, D]


def calibration_sample(batch: Batch, seed: int) -> Steps:
    cells = CHECK_CELLS * np.asarray(batch.steps.actions)[0].size * (batch.scoring.choices or BINS)
    return batch.steps.take(fitting_rows(batch.steps, cells, seed))


def calibration_remarks(model: str, steps: Steps, forecast: Forecast) -> Remarks:
    """What a report says of a logging policy that was estimated by `model`."""
    errors = miscalibration(steps, forecast)
    blind = ", and taken to ignore the state, as the log has no observations" * (steps.observations is None)
    note = f"The logging policy was estimated by {model}, cross-fitted by episode{blind}."
    remarks = Remarks((), (note,), {"behavior": {"model": model, "miscalibration": errors}})
    if not errors:
        return remarks
    cause = max(errors, key=lambda name: errors[name])
    reason = (
        f"The estimated logging policy is miscalibrated: grouped by {cause}, it misplaces {errors[cause]:.0%} of "
        "the probability. Add what the logger saw to the observations, or log its propensities."
    )
    return remarks._replace(findings=(Finding(reason, Verdict.UNRELIABLE, "weights"),))


def miscalibration(steps: Steps, forecast: Forecast) -> dict[str, float]:
    """The errors in probability that are both large and beyond chance, by what they follow.

    Under a right model, what happened less what was forecast has mean 0 in any group of steps that is known
    before the action is taken.
    """
    probs, outcomes = forecast
    _, parts, choices = probs.shape
    weight = np.broadcast_to(relative_weights(steps)[:, None, None], probs.shape)
    option = np.arange(choices)
    surprise = (outcomes[..., None] == option) - probs
    each = np.arange(parts)[:, None] * choices + option

    def split(marks: np.ndarray) -> np.ndarray:
        return each * 3 + marks

    repeated = np.where(steps.step[:, None, None] > 0, np.roll(outcomes, 1, 0)[..., None] == option, 2)
    groupings = {
        "its own forecasts": each * BINS + np.minimum(probs * BINS, BINS - 1).astype(int),
        "the previous action": split(repeated),
        "the step": split((steps.step > np.median(steps.step))[:, None, None]),
    }
    if parts > 1:
        groupings["the other parts of the action"] = each * choices + np.roll(outcomes, 1, 1)[..., None]
    # A cluster may share one action. Forecasts also differ between folds by chance, and grouping by them shows it.
    noise = len(steps.lengths) / len(np.unique(steps.units))
    errors = {
        name: _error(
            group, surprise, probs, weight, noise * (FOLD_NOISE if name == "its own forecasts" else 1)
        )
        for name, group in groupings.items()
    }
    return {name: error for name, error in errors.items() if error > LEAST_ERROR}


def _error(
    group: np.ndarray, surprise: np.ndarray, probs: np.ndarray, weight: np.ndarray, noise: float
) -> float:
    """The share of probability that is misplaced, less what chance explains; 0 if chance explains it all."""
    index = np.broadcast_to(group, probs.shape).ravel()
    total = np.bincount(index, (weight * surprise).ravel())
    # The observed part of the variance keeps a group of a few steps from looking significant.
    variance = noise * np.bincount(
        index, (weight**2 * np.maximum(probs * (1 - probs), surprise**2 / 2)).ravel()
    )
    expected = noise * np.bincount(index, (weight**2 * probs * (1 - probs)).ravel())
    excess = divide(total**2 - expected, variance)
    # An action's errors mirror the other actions', which doubles the usual variance of a chi-square.
    if excess.sum() <= ALARM * np.sqrt(4 * np.count_nonzero(variance)):
        return 0.0
    return float(np.sqrt(np.maximum(total**2 - expected, 0)).sum() / (2 * probs.shape[0] * probs.shape[1]))
