"""Fitted Q evaluation of K candidates at once, with a network."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from ope_jax.candidates.scores import Scores
from ope_jax.core.arrays import Array, PyTree, namespace
from ope_jax.core.errors import InputError
from ope_jax.core.findings import Finding
from ope_jax.core.steps import Steps
from ope_jax.models.choices import Choices, Chooser, Gathered
from ope_jax.models.cross_fitting import fold_rows, require_folds, thinned
from ope_jax.models.features import ActionBasis, StateCoder, input_width, time_features
from ope_jax.models.logged import action_ratios, broken, broken_finding, take_rows
from ope_jax.models.networks import convergence
from ope_jax.models.networks.retrace import RETRACE, q_of, reach
from ope_jax.models.networks.ridge import Linear, fit_linear, linear_outputs
from ope_jax.models.networks.targets import Timeline, ValueNormaliser, require_continuable, with_final_steps
from ope_jax.models.networks.trainer import WINDOW, History, least_rounds, train
from ope_jax.models.networks.trunk import Network, as_network, forward, initial_params
from ope_jax.models.training import ModelOptions, Training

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
    options: ModelOptions
    episodes: int  # how many it was fitted on
    failed: np.ndarray  # [K]
    findings: list[Finding]
    convergence: dict[str, list[Any]]

    def scores(self, steps: Steps, candidates: Any, chooser: Chooser) -> Scores:
        """Flat scores with q and v, and v_end if continuing."""
        if chooser.choices != self.basis.choices:
            raise InputError("Q was fitted for another action space than that of these candidates.")
        if not self.options.continuing:
            return self._scores(steps, candidates, chooser, None)
        require_continuable(steps, candidates, self.options.gamma)
        return self._scores(steps, candidates, chooser, self._end_values(steps, candidates, chooser))

    def _scores(self, steps: Steps, candidates: Any, chooser: Chooser, v_end: Array | None) -> Scores:
        gathered = Gathered(steps, len(chooser.kinds))
        q, v = np.empty((2, *gathered.logp.shape), gathered.logp.dtype)
        for fold, rows in enumerate(fold_rows(steps, self.options.seed)):
            for at, choices in chooser.blocks(steps, candidates, rows, self.basis):
                gathered.add(at, choices)
                q[:, at], v[:, at] = self._values(fold, steps, at, choices)
        return replace(gathered.scores(), q=q, v=v, v_end=v_end)

    def _end_values(self, steps: Steps, candidates: Any, chooser: Chooser) -> np.ndarray:
        longer, real = with_final_steps(steps)
        v_end = np.zeros((len(chooser.kinds), len(steps.lengths)))
        for fold, rows in enumerate(fold_rows(longer, self.options.seed)):
            for at, choices in chooser.blocks(longer, candidates, rows[~real[rows]], self.basis):
                v_end[:, longer.episode[at]] = self._values(fold, longer, at, choices)[1]
        return v_end

    def _values(self, fold: int, steps: Steps, at: np.ndarray, choices: Choices) -> np.ndarray:
        """[2, K, B] Q and V at the positions `at`."""
        padded = np.resize(at, choices.logp.shape[1])
        inputs = self.coder(take_rows(steps.observations, padded), steps.step[padded])
        taken = self.basis.of_actions(np.asarray(steps.actions)[padded])
        both = np.asarray(_q_and_v(self.network, self.params[fold], inputs, taken, choices.expected), float)
        if (better := self.linear.better).any():
            outputs = linear_outputs(self.linear.weights[fold][:, better], inputs)
            both[:, better] = _read_heads(outputs, taken, np.asarray(choices.expected)[better])
        both[:, self.failed] = np.nan
        return self.normaliser.at(steps.step[at]) + self.normaliser.scale * both[..., : len(at)]


@partial(jax.jit, static_argnums=0)
def _q_and_v(network: Network, params: PyTree, inputs: Array, taken: Array, expected: Array) -> Array:
    return _read_heads(forward(network, params, inputs), taken, expected)


def _read_heads(outputs: Array, taken: Array, expected: Array) -> Array:
    return namespace(outputs).stack([q_of(outputs, taken).T, (outputs.swapaxes(0, 1) * expected).sum(-1)])


def fit_network_q(
    steps: Steps, candidates: Any, chooser: Chooser, options: ModelOptions, start: NetworkQ | None = None
) -> NetworkQ:
    """Fit from nothing, or carry on from `start`."""
    require_folds(steps, options.seed, "Q")
    if options.continuing:
        require_continuable(steps, candidates, options.gamma)
    settings = options.q if isinstance(options.q, Training) else Training()
    basis = start.basis if start else ActionBasis.fit(np.asarray(steps.actions), chooser.choices)
    horizon, count = 1 if options.continuing else int(steps.lengths.max()), len(chooser.kinds)
    cells = input_width(steps.observations) + (count + 1) * (basis.size + 2)
    steps, candidates = thinned(steps, candidates, cells, options.seed)
    line = Timeline.of(steps, options.gamma, options.continuing, horizon)
    times = time_features(horizon, options.gamma)
    coder = (
        replace(start.coder, time_features=times) if start else StateCoder.fit(line.steps.observations, times)
    )
    normaliser = ValueNormaliser.fit(line)
    data, bad = _training_data(line, candidates, chooser, coder, basis, normaliser)
    usable = np.asarray(~bad.any(0))

    network = start.network if start else as_network(settings.network)
    params = start.params if start else initial_params(network, coder.width, count, basis.size, options.seed)
    crossing = line.span / reach(data["ratio"], line.discounts.mean())
    least = np.maximum(convergence.SWEEPS * crossing, least_rounds(steps))
    rule = partial(convergence.settled, convergence.WARM_ROUNDS if start else least)
    label = "Fitting Q" if options.progress else None
    settings = replace(settings, network=network)
    params, history = train(RETRACE, data, line.steps, params, rule, settings, options.seed, label, usable)

    failed, updates = usable & convergence.diverged(history), WINDOW * len(history.fitted["loss"])
    linear = fit_linear(
        RETRACE, data, fold_rows(line.steps, options.seed), network, params, blocks=LINEAR_BLOCKS
    )
    slow = usable & ~failed & convergence.unfinished(history, crossing)
    findings = [broken_finding(line.steps, k, bad[:, k].argmax()) for k in _which(~usable)]
    findings += [convergence.divergence_finding(k, options.continuing) for k in _which(failed)]
    findings += [
        convergence.unfinished_finding(k, updates, settings.max_updates, options.continuing)
        for k in _which(slow)
    ]
    curves = _curves(history, normaliser, usable)
    episodes = len(steps.lengths)
    return NetworkQ(
        network,
        params,
        linear,
        coder,
        basis,
        normaliser,
        options,
        episodes,
        failed | ~usable,
        findings,
        curves,
    )


def _training_data(
    line: Timeline,
    candidates: Any,
    chooser: Chooser,
    coder: StateCoder,
    basis: ActionBasis,
    normaliser: ValueNormaliser,
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """What `RETRACE` reads, and [T, K] where candidates gave no number. Those are blanked out whole."""
    steps = line.steps
    logp, expected = chooser.everywhere(steps, candidates, basis)
    bad = broken(logp) | ~np.isfinite(expected.sum(-1))
    logp[:, bad.any(0)], expected[:, bad.any(0)] = -np.inf, 0
    ratios = action_ratios(logp, steps, chooser.choices is not None) * line.real[:, None]
    # A smoothed candidate's V is that of its exact action. Where its kernel is about the logging policy, targets
    # would follow all the logged actions in full, and diverge; so the farther ones count for less.
    near = [k for k in chooser.smoothed if np.minimum(ratios[:, k], 1).mean() > MOST_OVERLAP]
    ratios[:, near] *= np.exp(logp[:, near] - logp[:, near].max(0))
    limits = (line.value_range() - normaliser.at(steps.step)[:, None]) / normaliser.scale
    facts = np.column_stack([normaliser.rewards(line), line.discounts, line.weights, limits])
    data = {
        "inputs": coder(steps.observations, steps.step),
        "taken": basis.of_actions(np.asarray(steps.actions)),
        "expected": expected,
        "ratio": ratios,
        "facts": facts.astype(np.float32),
    }
    return data, bad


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
