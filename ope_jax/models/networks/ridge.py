"""The constant and ridge models that a network must beat on held-out steps, or give way to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.compiling import quick_jit
from ope_jax.models.networks.trainer import Objective
from ope_jax.models.networks.trunk import Arrays, Network, forward

BLOCK = 2048  # steps at once, so that one compilation serves any log
PENALTIES = 1e6, 3000.0, 500.0, 100.0, 20.0, 4.0, 1.0  # in steps of data; the first leaves a constant
ITERATIONS = 25
MAX_WEIGHTS = 2**20  # a larger model has no weights on the inputs


class Linear(NamedTuple):
    weights: list[np.ndarray]  # for each fold, [inputs + 1, K, F]
    better: np.ndarray  # [K] whether it beats that head of the network


def fit_linear(
    objective: Objective,
    data: dict[str, np.ndarray],
    folds: list[np.ndarray],
    network: Network,
    params: list[PyTree],
    *,
    blocks: int,
    intercept_penalty: float = np.inf,
) -> Linear:
    """On the network's own targets, from at most `blocks` blocks of each fold's rows."""
    inputs, heads = data["inputs"].shape[1], params[0]["own"].shape[1:]
    size = min(BLOCK, 1 << max(6, (budgets.ROUND_CELLS // (inputs + int(np.prod(heads)))).bit_length() - 1))

    def examples(fitted: PyTree, rows: np.ndarray) -> list[tuple[Arrays, Array]]:
        places = (start + np.arange(size + 1) for start in range(0, min(len(rows), blocks * size), size))
        windows = (
            ({name: x[rows.take(at, mode="wrap")] for name, x in data.items()}, at < len(rows))
            for at in places
        )
        return [_examples(objective, network, fitted, *window) for window in windows]

    held = [examples(fitted, rows) for fitted, rows in zip(params, folds, strict=True)]
    fitting = [examples(fitted, rows) for fitted, rows in zip(params, folds[::-1], strict=True)]
    actions = data["action"].shape[1] if "action" in data else 0
    shape = (actions + inputs * (inputs * np.prod(heads) <= MAX_WEIGHTS) + 1, *heads)
    weights = best = np.zeros((len(folds), *shape), np.float32)
    least = np.full(heads[0], np.inf)
    for penalty in PENALTIES:
        penalties = np.append(np.full(shape[0] - 1, penalty), min(penalty, intercept_penalty))[:, None, None]
        weights = np.stack(
            [_ridge(objective, *each, penalties) for each in zip(weights, fitting, strict=True)]
        )
        loss = sum(_summed(objective, *each)[0] for each in zip(weights, held, strict=True))
        if not (loss < least).any() and penalty < PENALTIES[2]:
            break
        best, least = np.where((loss < least)[:, None], weights, best), np.fmin(loss, least)
    return Linear(list(best), least < sum(np.asarray(loss, float) for fold in held for _, loss in fold))


def _ridge(
    objective: Objective, start: np.ndarray, blocks: list[tuple[Arrays, Array]], penalties: np.ndarray
) -> np.ndarray:
    # In these units all weights have about the same curvature.
    unit = (penalties + sum(float(example["weight"].sum()) for example, _ in blocks) / start.shape[1]) ** -0.5

    def penalised(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = unit * flat.reshape(start.shape)
        loss, gradient = _summed(objective, weights.astype(np.float32), blocks)
        return loss.sum() + (penalties * weights**2).sum(), (
            unit * (gradient + 2 * penalties * weights)
        ).ravel()

    options = {"maxiter": ITERATIONS, "maxfun": ITERATIONS, "ftol": 1e-6, "gtol": 0.02}
    found = minimize(penalised, (start / unit).ravel(), jac=True, method="L-BFGS-B", options=options)
    return (unit * found.x.reshape(start.shape)).astype(np.float32)


def _summed(
    objective: Objective, weights: np.ndarray, blocks: list[tuple[Arrays, Array]]
) -> list[np.ndarray]:
    """Each head's loss [K], and the gradient of their sum."""
    found = [_loss_and_gradient(objective, weights, example) for example, _ in blocks]
    return [np.sum(jax.device_get(each), 0, float) for each in zip(*found, strict=True)]


@quick_jit(0, 1)
def _examples(
    objective: Objective, network: Network, params: PyTree, window: Arrays, real: Array
) -> tuple[Arrays, Array]:
    """With no weight on padding or where the network diverged; and the network's own loss [K]."""
    outputs = forward(network, params, window)
    outputs = jnp.where(jnp.abs(outputs) < 1e6, outputs, 0)
    examples = jax.tree.map(
        lambda x: x[:, 0], objective.examples(*jax.tree.map(lambda x: x[:, None], (outputs, window)))[0]
    )
    examples["weight"] = (examples["weight"].T * real[:-1]).T
    return examples, objective.loss(outputs[:-1], examples).sum(0)


@quick_jit(0)
def _loss_and_gradient(objective: Objective, weights: Array, example: Arrays) -> tuple[Array, Array]:
    losses, pull = jax.vjp(lambda w: objective.loss(forward(None, w, example), example).sum(0), weights)
    return losses, pull(jnp.ones_like(losses))[0]
