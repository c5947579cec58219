"""The candidates' values in a model of the task, and the tests of how far to believe them."""

from collections.abc import Iterator
from concurrent.futures import Executor

import jax
import numpy as np

from ope_jax.candidates.batch import Batch
from ope_jax.core.blockwise import blockwise
from ope_jax.core.findings import Finding, Verdict
from ope_jax.inference.model_estimate import ModelValues
from ope_jax.models.actions import action_basis
from ope_jax.models.cross_fitting import fitting_rows
from ope_jax.models.dynamics.ensemble import (
    MEMBERS,
    RESIDUALS,
    Member,
    Simulator,
    fit_ensemble,
    predict_change,
)
from ope_jax.models.dynamics.rollouts import Rollouts, roll_out
from ope_jax.models.features import input_width
from ope_jax.models.interface import Remarks, Task
from ope_jax.models.returns import logged_returns, time_limit, value_scale

CHECKED = 512  # simulated steps of each candidate
USUAL_QUANTILE, LEAST_DISAGREEMENT = 0.99, 0.01
FLOOR, OFF_LOG = 0.01, 0.8  # errors as shares of the scale of values: always, and when wholly off the log
MOSTLY_OFF, UNFINISHED = 0.2, 0.02


def simulated_values(sample: Batch, task: Task, pool: Executor) -> Remarks:
    limit, scale = (
        None if task.continuing else time_limit(sample.steps),
        value_scale(sample.steps, task.gamma, task.continuing),
    )
    sample = sample.take(fitting_rows(sample.steps, 4 * input_width(sample.steps.observations), task.seed))
    steps = sample.steps
    simulator, members, inputs = fit_ensemble(steps, action_basis(sample), limit, task.seed, pool)
    rollouts = roll_out(simulator, members, sample.candidates, steps, limit, task, pool)
    # Each first state counts once, however often it was used.
    weights = (
        steps.step_weights[steps.starts]
        / np.bincount(rollouts.episodes.ravel(), minlength=len(steps.lengths)).clip(1)
    )[rollouts.episodes]
    weights, returns = weights / weights.sum(), rollouts.returns.swapaxes(0, 1)
    value, off = (returns * weights).sum((1, 2)), _off_log(simulator, members, inputs, rollouts, task.seed)
    independent = len(np.unique(steps.units[rollouts.episodes]))
    by_member = [returns[:, index::MEMBERS].mean((1, 2)) for index in range(MEMBERS)]
    spread = np.maximum(np.std(by_member, 0, ddof=1), returns.std((1, 2)) / independent**0.5)
    logged = logged_returns(steps, task.gamma)[rollouts.episodes]
    missed = 0.0 if task.continuing else _clearly_missed(returns[-1] - logged, weights, independent)
    # The members share most of the log, and so its luck.
    error = np.sqrt(
        spread**2
        + logged.var() / len(np.unique(steps.units))
        + missed**2
        + (FLOOR**2 + (OFF_LOG * off) ** 2) * scale**2
    )[:-1]
    if not np.isfinite(missed + value[-1]):
        return Remarks(notes=("The model of the dynamics diverged, and is left out.",))
    note = (
        f"Candidates were rolled out in {MEMBERS} models of the dynamics, fitted on {len(steps.lengths):,} episodes, "
        + (
            f"for up to {limit:,} steps."
            if limit
            else "with no time limit" + ", as the log shows none" * (not task.continuing) + "."
        )
        + f" There a clone of the logging policy is worth {value[-1]:.4g}." * (not task.continuing)
    )
    findings = (*_findings(off[:-1], rollouts.unfinished[:-1]),)
    details = {"off_log": off[:-1].tolist()}
    return Remarks(findings, (note,), details, values={"rollouts": ModelValues(value[:-1], error, scale)})


def _clearly_missed(gaps: np.ndarray, weights: np.ndarray, count: int) -> float:
    """How far the clone's simulated returns are from the logged ones, less what chance explains."""
    return float(np.sqrt(np.maximum((gaps * weights).sum() ** 2 - gaps.var() / count, 0)))


def _off_log(
    simulator: Simulator, members: list[Member], logged: np.ndarray, rollouts: Rollouts, seed: int
) -> np.ndarray:
    """[K + 1] the discounted share of simulated steps at which the members disagree more than they do on the log."""

    def disagreement(inputs: np.ndarray) -> np.ndarray:
        def in_block(_: int, at: np.ndarray) -> np.ndarray:
            found = [predict_change(simulator.dynamics, member.params, inputs[at])[0] for member in members]
            return np.sqrt(np.var(jax.device_get(found), 0).mean(1))[None]

        return blockwise(in_block, [np.arange(len(inputs))], RESIDUALS, len(inputs))[0]

    usual = disagreement(logged[np.random.default_rng(seed % 2**32).integers(len(logged), size=RESIDUALS)])
    levels = (np.arange(CHECKED) + 0.5) / CHECKED
    visited = np.concatenate(
        [
            inputs.take(np.searchsorted(presence.cumsum(), levels * presence.sum()), 0, mode="clip")
            for inputs, presence in zip(rollouts.visited, rollouts.presence.astype(float), strict=True)
        ]
    )
    off = disagreement(visited) > max(np.quantile(usual, USUAL_QUANTILE), LEAST_DISAGREEMENT)
    # The models see an action only as far as the logged ones go, unless the task clips it sooner.
    if not simulator.basis.choices and simulator.basis.limit is None:
        actions, ends = (
            visited[:, len(simulator.space.mean) :],
            simulator.basis.of_actions(simulator.basis.range[2:]),
        )
        rare = np.isclose(logged[:, len(simulator.space.mean) :, None], ends.T).mean(0) < 0.01
        off |= (np.isclose(actions[..., None], ends.T) & rare).any((1, 2))
    return off.reshape(-1, CHECKED).mean(1)


def _findings(off: np.ndarray, unfinished: np.ndarray) -> Iterator[Finding]:
    for k in np.flatnonzero(off > MOSTLY_OFF).tolist():
        reason = (
            f"In the model it spends {off[k]:.0%} of its time in states, or on actions, unlike those in the log. "
            "Log with a policy nearer to it, or with more exploration."
        )
        yield Finding(reason, Verdict.UNRELIABLE, "guess", k)
    for k in np.flatnonzero(unfinished > UNFINISHED).tolist():
        reason = (
            "In the model its episodes run on far past the longest logged, and the log shows no time limit. "
            "Use a discount, or log some episodes that reach the limit."
        )
        yield Finding(reason, Verdict.UNRELIABLE, "guess", k)
