"""Fitted Q evaluation of K candidates at once, with a network."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.candidates.batch import Batch
from ope_jax.candidates.interface import Choices
from ope_jax.candidates.scores import broken_finding, is_broken
from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.blockwise import blockwise, take_rows
from ope_jax.core.compiling import quick_jit
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding
from ope_jax.core.steps import Steps
from ope_jax.models.actions import action_basis
from ope_jax.models.cross_fitting import fitting_rows, fold_steps, require_folds
from ope_jax.models.features import StateCoder, input_width
from ope_jax.models.interface import Remarks, Task
from ope_jax.models.networks import convergence
from ope_jax.models.networks.retrace import RETRACE, q_of, reach, v_of
from ope_jax.models.networks.ridge import Linear, fit_linear
from ope_jax.models.networks.targets import Timeline, ValueNormaliser, require_continuable, with_final_steps
from ope_jax.models.networks.trainer import WINDOW, History, least_rounds, train
from ope_jax.models.networks.trunk import Arrays, Network, as_network, forward, initial_params
from ope_jax.models.products import action_ratios
from ope_jax.models.returns import time_limit
from ope_jax.models.training import Training

LINEAR_BLOCKS = 4
MOST_OVERLAP = 0.5


@dataclass(frozen=True, repr=False)
class NetworkQ:
    network: Network
    params: list[PyTree]  # for each fold, fitted on the other
    linear: Linear  # in the network's place, for the candidates where it is better
    coder: StateCoder
    basis: ActionBasis
    normaliser: ValueNormaliser
    task: Task
    episodes: int  # how many it was fitted on
    failed: np.ndarray  # [K]
    remarks: Remarks

    def annotate(self, batch: Batch) -> Batch:
        if batch.scoring.choices != self.basis.choices:
            raise InputError("Q was fitted for another action space than that of these candidates.")
        v_end = self._end_values(batch) if self.task.continuing else None
        choices, q, v = self._held_out(batch, fold_steps(batch.steps, self.task.seed))
        return replace(batch, annotated=replace(batch.scores_of(choices), q=q, v=v, v_end=v_end))

    def _end_values(self, batch: Batch) -> np.ndarray:
        require_continuable(batch, self.task)
        longer, real = with_final_steps(batch.steps)
        final = [rows[~real[rows]] for rows in fold_steps(longer, self.task.seed)]
        return self._held_out(Batch(longer, batch.candidates, batch.scoring), final)[2][:, longer.lasts]

    def _held_out(self, batch: Batch, folds: list[np.ndarray]) -> tuple[Choices, np.ndarray, np.ndarray]:
        """The choices, Q and V [K, T] at the folds' positions, from one run of the candidates."""
        steps, better = batch.steps, self.linear.better

        def in_block(fold: int, at: np.ndarray) -> PyTree:
            choices = batch.choose(at, self.basis)
            example = _example(steps, at, self.coder, self.basis, choices.expected)
            both = np.asarray(_q_and_v(self.network, self.params[fold], example), float)
            if better.any():
                both[:, better] = np.asarray(_q_and_v(None, self.linear.weights[fold], example))[:, better]
            both[:, self.failed] = np.nan
            return choices._replace(expected=None), *(
                self.normaliser.at(steps.step[at]) + self.normaliser.scale * both
            )

        return blockwise(in_block, folds, batch.block_size(self.basis), len(steps.rewards), batch.score_type)


def _example(steps: Steps, at: np.ndarray, coder: StateCoder, basis: ActionBasis, expected: Any) -> Arrays:
    """What the network reads at the positions `at`, where the candidates' own actions are `expected` [K, B, ...]."""
    logged, own = ("taken", "expected") if basis.choices else ("action", "draws")
    return {
        "inputs": coder(take_rows(steps.observations, at), steps.step[at]),
        logged: basis.of_actions(np.asarray(steps.actions)[at]),
        own: np.ascontiguousarray(np.asarray(expected).swapaxes(0, 1)),
    }


@quick_jit(0)
def _q_and_v(network: Network | None, params: PyTree, example: Arrays) -> Array:
    outputs = forward(network, params, example)
    return jnp.stack([q_of(outputs, example).T, v_of(outputs, example).T])


def fit_network_q(batch: Batch, task: Task, settings: Training, start: NetworkQ | None = None) -> NetworkQ:
    """Fit from nothing, or carry on from `start`."""
    steps, count = batch.steps, batch.count
    require_folds(steps, task.seed, "Q")
    if task.continuing:
        require_continuable(batch, task)
    horizon = None if task.continuing else time_limit(steps)
    basis = start.basis if start else action_basis(batch)
    batch = batch.take(
        fitting_rows(steps, input_width(steps.observations) + (count + 1) * (basis.cells + 2), task.seed)
    )
    steps = batch.steps
    line = Timeline.of(steps, task.gamma, task.continuing, horizon)
    times = line.time_features()
    coder = (
        replace(start.coder, time_features=times) if start else StateCoder.fit(line.steps.observations, times)
    )
    normaliser = ValueNormaliser.fit(line)
    data, bad = _training_data(line, replace(batch, steps=line.steps), coder, basis, normaliser)
    usable = np.asarray(~bad.any(0))

    network = start.network if start else as_network(settings.network)
    outputs, actions = (basis.size, 0) if basis.choices else (1, basis.size)
    params = (
        start.params if start else initial_params(network, coder.width, count, outputs, task.seed, actions)
    )
    crossing = line.span / reach(data["ratio"], line.discounts.mean())
    least = np.maximum(convergence.SWEEPS * crossing, least_rounds(steps))
    rule = partial(convergence.settled, convergence.WARM_ROUNDS if start else least)
    label = "Fitting Q" if task.progress else None
    settings = replace(settings, network=network)
    params, history = train(RETRACE, data, line.steps, params, rule, settings, task.seed, label, usable)

    failed, updates = usable & convergence.diverged(history), WINDOW * len(history.fitted["loss"])
    linear = fit_linear(
        RETRACE, data, fold_steps(line.steps, task.seed), network, params, blocks=LINEAR_BLOCKS
    )
    slow = usable & ~failed & convergence.unfinished(history, crossing)
    findings = [broken_finding(line.steps, k, bad[:, k]) for k in _which(~usable)]
    findings += [convergence.divergence_finding(k, task.continuing) for k in _which(failed)]
    findings += [convergence.unfinished_finding(k, updates, settings, task.continuing) for k in _which(slow)]
    failed, episodes = failed | ~usable, len(steps.lengths)
    details = {"convergence": _curves(history, normaliser, usable)}
    notes = _notes(episodes, linear.better, findings)
    remarks = Remarks(tuple(findings), tuple(notes), details, dict.fromkeys(_which(failed), "wpdis"))
    return NetworkQ(network, params, linear, coder, basis, normaliser, task, episodes, failed, remarks)


def _notes(episodes: int, ridge: np.ndarray, findings: list[Finding]) -> Iterator[str]:
    instead = f" For {ridge.sum()} of {len(ridge)} candidates a ridge model did better, and is used instead."
    yield f"Q was fitted by a network, cross-fitted on {episodes:,} episodes." + instead * bool(ridge.any())
    # A finding that leaves the headline's verdict alone would otherwise go unprinted.
    for reason in dict.fromkeys(finding.reason for finding in findings if finding.about != "all"):
        which = [str(finding.candidate) for finding in findings if finding.reason == reason]
        yield f"For candidate{'s' * (len(which) > 1)} {', '.join(which)}: {reason}"


def _training_data(
    line: Timeline, batch: Batch, coder: StateCoder, basis: ActionBasis, normaliser: ValueNormaliser
) -> tuple[dict[str, Any], np.ndarray]:
    """What `RETRACE` reads, and [T, K] where candidates gave no number. Those are blanked out whole."""
    steps = line.steps
    logp, _, expected = batch.choices(basis)
    logp, expected = np.ascontiguousarray(logp.T), np.asarray(expected)
    if not basis.choices:  # one draw a step is enough to learn from
        expected = np.array(expected[:, :, :1])
    bad = is_broken(logp) | ~np.isfinite(expected.reshape(*expected.shape[:2], -1).sum(-1)).T
    logp[:, bad.any(0)], expected[bad.any(0)] = -np.inf, 0
    ratios = action_ratios(logp, steps, batch.scoring.choices is not None) * line.real[:, None]
    # A smoothed candidate's V is that of its exact action. Where its kernel is about the logging policy, targets
    # would follow all the logged actions in full, and diverge; so the farther ones count for less.
    near = [k for k in batch.scoring.smoothed if np.minimum(ratios[:, k], 1).mean() > MOST_OVERLAP]
    ratios[:, near] *= np.exp(logp[:, near] - logp[:, near].max(0))
    limits = (line.value_range() - normaliser.at(steps.step)[:, None]) / normaliser.scale
    facts = np.column_stack([normaliser.rewards(line), line.discounts, line.weights, limits])
    example = _example(steps, np.arange(len(logp)), coder, basis, expected)
    return example | {"ratio": ratios, "facts": facts.astype(np.float32)}, bad


def _which(flags: np.ndarray) -> list[int]:
    return np.flatnonzero(flags).tolist()


def _curves(history: History, normaliser: ValueNormaliser, usable: np.ndarray) -> dict[str, list[Any]]:
    """The held-out loss, and V on a few held-out first steps, before each round. None: no number."""

    def listed(curves: np.ndarray) -> list[Any]:
        return np.ma.masked_array(curves, ~(np.isfinite(curves) & usable)).T.tolist()

    loss, value = (history.held_out[name].astype(float) for name in ("loss", "value"))
    return {
        "updates": list(range(0, WINDOW * len(loss), WINDOW)),
        "loss": listed(loss * normaliser.scale**2),
        "value": listed(normaliser.baseline[0] + value * normaliser.scale),
    }
