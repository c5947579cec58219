"""How much likelier each state is at each step under a candidate, by fitted iteration forward in time.

The ratio obeys w_0 = 1 and w_t+1(s') = E[w_t(s) rho | s'] over logged steps. A network gives log w, and the
Poisson loss makes it that mean.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.outputs import block_size
from ope_jax.core.arrays import Array, PyTree, divide
from ope_jax.core.steps import Steps
from ope_jax.models.choices import Chooser
from ope_jax.models.cross_fitting import fold_rows, thinned
from ope_jax.models.features import StateCoder, input_width, time_features
from ope_jax.models.logged import action_ratios, broken, log_ratios, take_rows
from ope_jax.models.networks.targets import last_steps, relative_weights
from ope_jax.models.networks.trainer import Arrays, History, Objective, train
from ope_jax.models.networks.trunk import Network, as_network, initial_params, predict
from ope_jax.models.training import ModelOptions, Training

TRACE_DECAY = 0.7
MOST_LOG = 5.0  # a state this much likelier than in the log is too rare there to be learnt
MOST_TARGET = 1e3
ROUNDS = 24
CHECK_CELLS = 32  # as if each ratio were this many numbers, which keeps that check quick


def _examples(outputs: Array, window: Arrays) -> tuple[Arrays, Arrays]:
    """target_t+1 = rho w_t + c (target_t - w_t), with c = lambda min(1, rho), which cancels errors in w_t."""
    first, weight = window["facts"][..., :1] > 0, window["facts"][1:, :, 1:]
    fitted = jnp.where(first, 1, jnp.exp(jnp.minimum(outputs[..., 0], MOST_LOG)))
    # rho has mean 1. Its chance departure from that in one log would compound at every step.
    mass = fitted * window["facts"][..., 1:]
    ratios = window["ratio"] * divide(mass.sum((0, 1)), (mass * window["ratio"]).sum((0, 1)))

    def onward(target: Array, now: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        ratio, fitted, opens = now
        later = ratio * fitted + TRACE_DECAY * jnp.minimum(ratio, 1) * (target - fitted)
        later = jnp.where(opens, 1, jnp.minimum(later, MOST_TARGET))
        return later, later

    target = jax.lax.scan(onward, fitted[0], (ratios[:-1], fitted[:-1], first[1:]))[1]
    examples = {"inputs": window["inputs"][1:], "target": target, "weight": weight}
    return examples, {"loss": _loss(outputs[1:], examples).mean(0)}


def _loss(outputs: Array, example: Arrays) -> Array:
    log = outputs[..., 0]
    capped = jnp.minimum(log, MOST_LOG)
    # Past the cap the loss goes on rising, but not exponentially.
    return example["weight"] * (jnp.exp(capped) * (1 + log - capped) - example["target"] * capped)


RATIOS = Objective(_examples, _loss, prior=5.0, first=1)


@dataclass(frozen=True)
class StateRatios:
    network: Network
    params: list[PyTree]
    coder: StateCoder
    seed: int

    def __call__(self, steps: Steps) -> np.ndarray:
        """[K, T] log w, cross-fitted."""
        count = self.params[0]["own"].shape[1]
        found, size = np.zeros((count, len(steps.rewards)), np.float32), block_size(steps.observations, count)
        for params, rows in zip(self.params, fold_rows(steps, self.seed), strict=True):
            rows = rows[steps.step[rows] > 0]
            for start in range(0, len(rows), size):
                at = rows[start : start + size]
                padded = np.resize(at, size)
                inputs = self.coder(take_rows(steps.observations, padded), steps.step[padded])
                found[:, at] = np.asarray(predict(self.network, params, inputs))[: len(at), :, 0].T
        return np.minimum(found, MOST_LOG, out=found)


def fit_state_ratios(steps: Steps, candidates: Any, chooser: Chooser, options: ModelOptions) -> StateRatios:
    """With the user's network for Q, if any, since it knows the observations' shape."""
    network = as_network(options.q.network if isinstance(options.q, Training) else None)
    times, count = time_features(int(steps.lengths.max()), options.gamma), len(chooser.kinds)
    steps, candidates = thinned(steps, candidates, input_width(steps.observations) + 3 * count, options.seed)
    coder = StateCoder.fit(steps.observations, times)
    logp = np.ascontiguousarray(chooser.scores(steps, candidates).logp.T, np.float32)
    usable = np.asarray(~broken(logp).any(0))
    logp[:, ~usable] = -np.inf
    data = {
        "inputs": coder(steps.observations, steps.step),
        "ratio": action_ratios(logp, steps, chooser.choices is not None),
        "facts": np.column_stack([steps.step == 0, relative_weights(steps)]).astype(np.float32),
    }
    params = initial_params(network, coder.width, count, 1, options.seed)
    label = "Fitting state ratios" if options.progress else None
    rule = partial(_after, ROUNDS)
    params, _ = train(RATIOS, data, steps, params, rule, Training(network), options.seed, label, usable)
    return StateRatios(network, params, coder, options.seed)


def _after(rounds: int, history: History) -> np.ndarray:
    loss = history.held_out["loss"]
    return np.full(loss.shape[1], len(loss) >= rounds)


def past_ratios(steps: Steps, ratios: np.ndarray) -> np.ndarray:
    """[K, T] the sum of the log `ratios` before each step: a state ratio with the whole history as state."""
    past = np.zeros_like(ratios)
    starts, lengths = steps.starts, steps.lengths
    for step in range(1, int(lengths.max())):
        starts, lengths = starts[lengths > step], lengths[lengths > step]
        past[:, starts + step] = past[:, starts + step - 1] + ratios[:, starts + step - 1]
    return past


def effective_shares(steps: Steps, candidates: Any, chooser: Chooser) -> np.ndarray:
    """[K] the share of the episodes that products of ratios effectively keep; NaN for a broken candidate."""
    steps, candidates = thinned(steps, candidates, CHECK_CELLS * len(chooser.kinds), chooser.seed)
    ratios = log_ratios(chooser.scores(steps, candidates).logp, steps.behavior_logp)
    ratios[:, last_steps(steps)] = 0  # the last action is weighted either way
    with np.errstate(invalid="ignore"):
        last = np.add.reduceat(ratios, steps.starts, 1)
        weights = np.exp(last - last.max(1, keepdims=True))
        shares = np.nan_to_num(weights.mean(1) ** 2 / (weights**2).mean(1))
    return np.where(broken(last).any(1), np.nan, shares)
