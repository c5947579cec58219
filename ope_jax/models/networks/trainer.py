"""The one optax loop. It runs in rounds whose cost and shapes ignore the size of the log.

A round takes windows of consecutive steps, works out their targets with the parameters as they stand, and
then makes one update for each place in a window. A penalty on the parameters grows while held-out windows show
overfitting.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm.auto import tqdm

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree, device_float
from ope_jax.core.compiling import quick_jit
from ope_jax.core.steps import Steps
from ope_jax.models.cross_fitting import FOLDS, fold_steps
from ope_jax.models.networks.soap import refreshing_scan, scale_by_soap
from ope_jax.models.networks.trunk import Arrays, Network, as_network, forward, squared_size
from ope_jax.models.threads import side_by_side
from ope_jax.models.training import Training

WINDOW = 32
BATCHES = (64, 256)  # windows in a round, for small logs and for the rest
SMALL_LOG = 2048
LEAST_ROUNDS, STEPS_A_ROUND = (24, 96), 1500
COOLING = 24  # rounds, plus a share of those that went before
CHECKED_EVERY = 4  # rounds
NOISE_FLOOR = 1e-3
SHRINK = 0.9
TIGHTEN, LOOSEN, MOST_STRICT = 1.4, 0.95, 200.0  # factors on a task's prior
OPTIMIZER = optax.chain(scale_by_soap(), optax.scale(-3e-3))


class Objective(NamedTuple):
    """What to learn. Arrays lead with [window + 1, windows]; outputs end with [K, F]."""

    # From outputs and windows: `window` examples, each with "inputs"; and [windows, K] numbers to watch.
    examples: Callable[[Array, Arrays], tuple[Arrays, Arrays]]
    loss: Callable[[Array, Arrays], Array]  # [..., K] from the outputs and examples
    prior: float  # the weight of the penalty on the parameters, in steps of data
    first: int = 0  # the place in a window of the first example
    squared: bool = False  # the loss is a squared error, to be judged against each head's own noise
    window: int = WINDOW  # divides WINDOW: targets are worked out afresh after this many updates


@dataclass(frozen=True)
class History:
    """[rounds, K] each, averaged over the folds."""

    fitted: dict[str, np.ndarray]  # on the windows about to be trained on
    held_out: dict[str, np.ndarray]  # on fixed windows that open episodes of the other fold
    settled: np.ndarray  # [K] what the stopping rule last said


def train(
    objective: Objective,
    data: dict[str, np.ndarray],
    steps: Steps,
    params: list[PyTree],
    settled: Callable[[History], np.ndarray],
    settings: Training,
    seed: int,
    label: str | None,
    heads: np.ndarray | None = None,
) -> tuple[list[PyTree], History]:
    """Fit each fold's `params` on the other's rows of `data` [T, ...], with a progress bar if labelled.

    The rate stays full until all of `settled` is true, and then falls to 0. Only `heads` [K] are trained.
    """
    network, optimizer = as_network(settings.network), settings.optimizer or OPTIMIZER
    heads = np.ones(params[0]["own"].shape[1], bool) if heads is None else heads
    shares = (heads / max(heads.sum(), 1)).astype(np.float32)
    penalty = np.float32(objective.prior * FOLDS / len(steps.rewards))
    states = jax.device_put([((p, optimizer.init(p)), np.float32(1)) for p in jax.device_get(params)])
    most = -(-settings.max_updates // WINDOW)
    hot, end = most - most // 3, most
    data = jax.device_put(data) if budgets.device().resident else data
    outputs = math.prod(params[0]["own"].shape[1:])
    batches = [_batches(data, steps, outputs, fold, seed) for fold in range(FOLDS)]
    x64, records, done = (
        device_float() == np.float64,
        list[tuple[Arrays, Arrays]](),
        np.zeros(len(heads), bool),
    )

    def run(rates: list[float], state: PyTree, batches: Iterator[Arrays]) -> PyTree:
        """Rounds of one fold. The host waits for the device only after them all."""
        watched = []
        with jax.enable_x64(x64):  # which is per thread
            for rate, batch in zip(rates, batches, strict=False):
                state, seen = _round(
                    objective, network, optimizer, np.float32(rate), shares, state, batch, penalty
                )
                watched.append(seen)
        return state, jax.device_get(watched)

    with (
        tqdm(desc=label, unit="update", disable=label is None, leave=False) as bar,
        side_by_side(FOLDS) as pool,
    ):
        while len(records) < end:
            stop = min(len(records) + CHECKED_EVERY, hot if len(records) < hot else end)
            rates = [min(1, (end - at) / (end - hot + 1)) for at in range(len(records), stop)]
            states, watched = zip(*pool.map(partial(run, rates), states, batches), strict=True)
            records += jax.tree.map(lambda *folds: sum(folds) / FOLDS, *watched)
            bar.update(WINDOW * len(rates))
            if not np.isfinite(records[-1][1]["loss"][heads]).any():
                break
            if stop <= hot and (done := settled(_history(records, done)))[heads].all():
                hot, end = stop, min(most, stop + min(stop, COOLING + stop // 4))
                bar.total = end * WINDOW
    return [p for (p, _), _ in states], _history(records, done)


def least_rounds(steps: Steps) -> int:
    """A larger log is sampled for longer, or the noise of training would outweigh its own."""
    return int(np.clip(len(steps.rewards) // STEPS_A_ROUND, *LEAST_ROUNDS))


def levelled(trace: np.ndarray, tolerance: chex.Numeric) -> np.ndarray:
    """[K] whether the last third of `trace` [rounds, K] has no trend beyond `tolerance` and its own noise."""
    span = len(trace) // 6
    if span < 2:
        return np.zeros(trace.shape[1], bool)
    recent, time = trace[-2 * span :], np.linspace(-0.5, 0.5, 2 * span)[:, None]
    rise = (time * recent).sum(0) / (time**2).sum()
    return np.abs(rise) <= tolerance + 3 * (recent - rise * time).std(0)


def _history(records: list[tuple[Arrays, Arrays]], settled: np.ndarray) -> History:
    fitted, held_out = (
        {name: np.stack([r[name] for r in side]) for name in side[0]} for side in zip(*records, strict=True)
    )
    return History(fitted, held_out, settled)


def _batches(
    data: dict[str, np.ndarray], steps: Steps, outputs: int, fold: int, seed: int
) -> Iterator[Arrays]:
    """[WINDOW + 1, windows, ...]: fresh ones to train on, then a quarter as many held out."""
    rng = np.random.default_rng([seed % 2**32, fold])
    cells = outputs + sum(x.size // len(x) for x in data.values())
    count = BATCHES[len(steps.rewards) > SMALL_LOG]
    while count > 16 and count * WINDOW * cells > budgets.ROUND_CELLS:
        count //= 2
    others = fold_steps(steps, seed)[::-1]
    openings = [np.flatnonzero(steps.step[rows] == 0) for rows in others]

    def windows(f: int, early: int, anywhere: int) -> np.ndarray:
        # Some windows open an episode, since the value is read there. All run on into the next episode.
        starts = np.append(rng.choice(openings[f], early), rng.integers(len(others[f]), size=anywhere))
        return others[f].take(np.arange(WINDOW + 1)[:, None] + starts, mode="wrap")

    held = windows(1 - fold, count // 4, 0)
    while True:
        rows = np.hstack([windows(fold, count // 4, count - count // 4), held])
        yield {name: x.take(rows, 0) for name, x in data.items()}


@quick_jit(0, 1, 2)
def _round(
    objective: Objective,
    network: Network,
    optimizer: optax.GradientTransformation,
    rate: Array,
    shares: Array,
    state: PyTree,
    batch: Arrays,
    penalty: Array,
) -> tuple[PyTree, tuple[Arrays, Arrays]]:
    state, strictness = state
    total, size = batch["inputs"].shape[1], objective.window
    count = total * 4 // 5

    def stretch(state: PyTree, start: Array) -> tuple[PyTree, PyTree]:
        window = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size + 1), batch)
        outputs = forward(network, state[0], jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), window))
        outputs = outputs.reshape(size + 1, total, *outputs.shape[1:])
        examples, watched = objective.examples(outputs, window)
        fitted = {name: x[:count].mean(0) for name, x in watched.items()}
        held_out = {name: x[count:].mean(0) for name, x in watched.items()}
        # A squared error is judged against its own size, which also keeps a diverging head from drowning the others.
        scales = (
            shares / (jnp.maximum(fitted["loss"], held_out["loss"]) + NOISE_FLOOR)
            if objective.squared
            else shares
        )

        def loss(params: PyTree, example: Arrays) -> Array:
            losses = objective.loss(forward(network, params, example), example)
            return jnp.sum(losses.mean(0) * scales) + penalty * strictness * squared_size(params)

        def update(state: PyTree, example: Arrays) -> tuple[PyTree, None]:
            params, moments = state
            changes, moments = optimizer.update(jax.grad(loss)(params, example), moments, params)
            return (optax.apply_updates(params, jax.tree.map(lambda x: rate * x, changes)), moments), None

        # Each update takes one step from every window, staggered so that it sees all places in a window.
        staggered = (np.arange(size)[:, None] + np.arange(count)) % size * total + np.arange(count)
        minibatches = jax.tree.map(lambda x: x.reshape(size * total, *x.shape[2:])[staggered], examples)
        gains = _shrinking_gains(objective, outputs[objective.first :][:size], examples) @ scales
        return refreshing_scan(update, state, minibatches)[0], (fitted, held_out, gains)

    state, (*watched, gains) = refreshing_scan(stretch, state, jnp.arange(0, WINDOW, size), size)
    # Only the first stretch opens episodes.
    fitted, held_out = (
        {name: x[0] if name == "value" else x.mean(0) for name, x in side.items()} for side in watched
    )
    strictness *= jnp.where(
        _overfits(*jnp.split(gains.mean(0), [count])), *np.array([TIGHTEN, LOOSEN], np.float32)
    )
    return (state, strictness.clip(1, MOST_STRICT)), (fitted, held_out)


def _shrinking_gains(objective: Objective, outputs: Array, examples: Arrays) -> Array:
    """[windows, K]."""
    loss = jax.vmap(objective.loss)
    return (loss(outputs, examples) - loss(SHRINK * outputs, examples)).mean(0)


def _overfits(fitted: Array, held: Array) -> Array:
    """Whether shrinking the outputs would clearly help the held-out windows."""
    # The optimiser's own noise makes shrinking help on all windows alike.
    return held.mean() - jnp.maximum(fitted.mean(), 0) > 2 * held.std() / len(held) ** 0.5
