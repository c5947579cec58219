"""Fitting a small flax network to fixed targets."""

from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ope_jax.core import budgets
from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.compiling import quick_jit
from ope_jax.models.networks.soap import refreshing_scan, scale_by_soap
from ope_jax.models.networks.trunk import Arrays, lecun_normal

BATCH, ROUND, HELD_OUT = 256, 128, 2048  # steps in an update; updates in a call; steps that judge each call
WARM_UP = 32
OPTIMIZER = scale_by_soap(b1=0.95)


class Perceptron(nn.Module):
    """Its last layer also reads the inputs, so that a linear law is learnt exactly. It starts at 0."""

    outputs: int
    width: int
    depth: int

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        hidden = inputs
        for layer in range(self.depth):
            hidden = nn.silu(self._affine(f"hidden_{layer}", hidden, self.width))
        return self._affine("last", jnp.concatenate([hidden, inputs], -1), self.outputs)

    def _affine(self, name: str, x: Array, size: int) -> Array:
        # The bias is a row of the matrix, so that the optimiser rotates it with the rest.
        weights = self.param(name, nn.initializers.zeros, (x.shape[-1] + 1, size), jnp.float32)
        return x @ weights[:-1] + weights[-1]


def regress(
    model: nn.Module,
    data: dict[str, np.ndarray],
    chances: np.ndarray,
    held: np.ndarray | None,
    updates: int,
    rates: Callable[[str], tuple[float, float]],
    rng: np.random.Generator,
) -> PyTree:
    """The parameters that minimise `model.loss` on rows drawn with these `chances`.

    Given rows that are `held` out, they are those that did best there. `rates` gives a parameter's learning rate and
    weight decay, from its path.
    """

    def rows(at: np.ndarray) -> Arrays:
        return {name: x.take(at, 0) for name, x in data.items()}

    def start(path: tuple, x: jax.ShapeDtypeStruct) -> np.ndarray:
        return lecun_normal(rng, x.shape) * np.float32("hidden" in jax.tree_util.keystr(path))

    shapes = jax.eval_shape(lambda: model.init(jax.random.key(0), rows(np.arange(2)), method="loss"))
    params = jax.tree.map_with_path(start, shapes)
    settings = jax.tree.map_with_path(
        lambda path, _: np.array(rates(jax.tree_util.keystr(path)), np.float32), shapes
    )
    state, best = jax.device_put(((params, OPTIMIZER.init(params)), (params, np.float32(np.inf))))
    judge = None if held is None else jax.device_put(rows(np.resize(rng.permutation(held), HELD_OUT)))
    data = jax.device_put(data) if (resident := budgets.device().resident) else data
    done = np.arange(-(-updates // ROUND) * ROUND)
    schedule = np.minimum(np.minimum((done + 1) / WARM_UP, 1.5 * (1 - done / len(done))), 1).astype(
        np.float32
    )
    pool = np.repeat(np.arange(len(chances)), rng.multinomial(len(done) * BATCH, chances / chances.sum()))
    for shares, at in zip(
        schedule.reshape(-1, ROUND), rng.permutation(pool).reshape(-1, ROUND, BATCH), strict=True
    ):
        # On a CPU, calls that queue up would hold their batches, and keep other threads waiting.
        state, best = _round(
            model,
            state if resident else jax.block_until_ready(state),
            best,
            rows(at),
            judge,
            shares,
            settings,
        )
    return state[0] if held is None else best[0]


@quick_jit(0)
def _round(
    model: nn.Module,
    state: PyTree,
    best: PyTree,
    batches: Arrays,
    judge: Arrays | None,
    shares: Array,
    settings: PyTree,
) -> tuple[PyTree, PyTree]:
    def update(state: PyTree, now: tuple[Arrays, Array]) -> tuple[PyTree, None]:
        (params, moments), (batch, share) = state, now
        gradients = jax.grad(lambda p: model.apply(p, batch, method="loss")[0])(params)
        # An outlier, or a loss that has all but vanished, should not set the size of the next steps.
        parts = gradients["params"].items()
        units = {
            name: jax.tree.map(partial(jnp.multiply, 1 / (optax.tree.norm(x) + 1e-20)), x)
            for name, x in parts
        }
        changes, moments = OPTIMIZER.update({"params": units}, moments)
        params = jax.tree.map(
            lambda x, change, its: x - share * its[0] * (change + its[1] * x), params, changes, settings
        )
        return (params, moments), None

    state = refreshing_scan(update, state, (batches, shares))[0]
    if judge is None:
        return state, best
    error = model.apply(state[0], judge, method="loss")[1]
    return state, jax.tree.map(partial(jnp.where, error < best[1]), (state[0], error), best)
