"""Propensities for a log that has none, and how far they can be trusted."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ope_jax.core.checks import require_indices, step_place
from ope_jax.core.errors import InputError
from ope_jax.core.findings import NO_CONFOUNDING, Finding, Verdict, unassumed
from ope_jax.core.steps import Steps
from ope_jax.models.calibration import BINS, Forecast, miscalibration
from ope_jax.models.counts.behavior import count_behavior
from ope_jax.models.counts.q import is_countable
from ope_jax.models.cross_fitting import thinned
from ope_jax.models.logged import take_actions
from ope_jax.models.training import ModelOptions, Training

NETWORK = "a network"
MAX_CHOICES = 100_000
CHECK_CELLS = 32  # numbers that the calibration check holds for each probability
RIGID = 0.02  # a spread of actions, given the state, this far below their overall spread

ESTIMATED = unassumed(
    NO_CONFOUNDING,
    "The log has no propensities, so its weights rest on an estimated logging policy",
    "weights",
)
UNSETTLED = Finding(
    "The model of the logging policy has not converged. Raise max_updates in behavior=ope.Training(...).",
    Verdict.UNRELIABLE,
    "weights",
)
DETERMINISTIC = Finding(
    "The logged actions follow from the observations with almost no noise, so they have no density to weight "
    "by and say little of other actions. Log with some exploration.",
    Verdict.UNRELIABLE,
)


@dataclass(frozen=True)
class Propensities:
    logp: Callable[[Steps], np.ndarray]  # [T] cross-fitted
    kind: str
    choices: int | None
    findings: list[Finding]
    errors: dict[str, float]  # from `miscalibration`

    @property
    def error(self) -> float:
        """In standard errors. Even times that of Q, a network's error shrinks no faster than one of those."""
        return float(self.kind == NETWORK)


def fit_propensities(steps: Steps, choices: int | None, options: ModelOptions) -> Propensities:
    """Counts for integer states, or else a network. `choices` is None for continuous actions."""
    if choices is not None and choices > MAX_CHOICES:
        raise InputError(f"A logging policy over {choices:,} actions is past the limit of {MAX_CHOICES:,}.")
    cells = CHECK_CELLS * np.asarray(steps.actions)[0].size * (choices or BINS)
    some, _ = thinned(steps, None, cells, options.seed)
    if choices is not None and is_countable(steps) and not isinstance(options.behavior, Training):
        counted = count_behavior(steps, choices, options.seed)
        forecast = Forecast(counted.probs(some)[:, None], np.asarray(some.actions, int)[:, None])

        def logp(steps: Steps) -> np.ndarray:
            return np.log(take_actions(counted.probs(steps), np.asarray(steps.actions))[:, 0])

        return _judged(logp, "counts", choices, [], some, forecast)
    from ope_jax.models.networks.behavior import (
        fit_network_behavior,  # flax and optax load only when they are needed
    )

    def checked_logp(steps: Steps) -> np.ndarray:
        if choices is not None:
            require_indices(np.asarray(steps.actions), choices, "actions", step_place(steps))
        if np.isfinite(logp := model.logp(steps)).all():
            return logp
        raise InputError(
            "Training of the logging policy's model diverged. "
            "Pass behavior=ope.Training(optimizer=...) with a lower learning rate."
        )

    model = fit_network_behavior(steps, choices, options)
    mean_logp, findings = checked_logp(some).mean(), [] if model.settled else [UNSETTLED]
    if choices is None:
        std = model.cloning.std
        if (-mean_logp - np.log(std).sum()) / len(std) < np.log(RIGID * np.sqrt(2 * np.pi * np.e)):
            findings.append(DETERMINISTIC)
    return _judged(
        checked_logp,
        NETWORK if model.network else "a ridge model",
        choices,
        findings,
        some,
        model.forecast(some),
    )


def _judged(
    logp: Callable[[Steps], np.ndarray],
    kind: str,
    choices: int | None,
    findings: list[Finding],
    steps: Steps,
    forecast: Forecast,
) -> Propensities:
    errors = miscalibration(steps, forecast)
    if errors:
        cause = max(errors, key=lambda name: errors[name])
        reason = (
            f"The estimated logging policy is miscalibrated: grouped by {cause}, it misplaces "
            f"{errors[cause]:.0%} of the probability. Add what the logger saw to the observations, or log "
            "its propensities."
        )
        findings = [*findings, Finding(reason, Verdict.UNRELIABLE, "weights")]
    return Propensities(logp, kind, choices, [ESTIMATED, *findings], errors)
