"""One trunk for each fold, with a linear head for each candidate."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.errors import InputError
from ope_jax.models.cross_fitting import FOLDS

WIDTH = 64


class Trunk(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.silu(nn.Dense(WIDTH)(x))
        return x


class Network(NamedTuple):
    init: Callable[..., PyTree]
    apply: Callable[..., PyTree]


DEFAULT = Network(Trunk().init, Trunk().apply)


def as_network(given: Any) -> Network:
    if given is None:
        return DEFAULT
    if isinstance(given, Network):
        return given
    return Network(*given) if isinstance(given, tuple) else Network(given.init, given.apply)


def initial_params(network: Network, inputs: int, heads: int, outputs: int, seed: int) -> list[PyTree]:
    """For each fold. The heads start at 0, and so does every prediction."""
    x = np.zeros((2, inputs), np.float32)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), x))
    hidden = jax.eval_shape(network.apply, shapes, x)
    if len(getattr(hidden, "shape", ())) != 2 or hidden.shape[0] != len(x):
        raise InputError(f"The network must map inputs [B, {inputs}] to features [B, W]; it gave {hidden}.")
    rng = np.random.default_rng(seed % 2**32)

    def trunk() -> PyTree:
        if network is DEFAULT:  # drawn on the host, which saves compiling a random number generator
            return jax.tree.map(lambda x: _lecun_normal(rng, x.shape), shapes)
        return network.init(jax.random.key(rng.integers(2**31)), x)

    def head(count: int) -> np.ndarray:
        return np.zeros((hidden.shape[1] + 1, count, outputs), np.float32)

    return [{"trunk": trunk(), "shared": head(1), "own": head(heads)} for _ in range(FOLDS)]


def _lecun_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (rng.normal(size=shape) * (len(shape) > 1) / np.sqrt(shape[0])).astype(np.float32)


def forward(network: Network, params: PyTree, inputs: Array) -> Array:
    """[B, D] to [B, K, F]. A head is the sum of its own part and one that all candidates learn together."""
    heads = params["own"] + params["shared"]
    flat = heads.reshape(len(heads), -1)
    return (network.apply(params["trunk"], inputs) @ flat[:-1] + flat[-1]).reshape(-1, *heads.shape[1:])


predict = partial(jax.jit, static_argnums=0)(forward)


def squared_size(params: PyTree) -> Array:
    """What the prior penalises. The heads count as one, as their losses do."""
    trunk = sum(jnp.sum(x**2) for x in jax.tree.leaves(params["trunk"]) if x.ndim > 1)
    return trunk + jnp.sum(params["shared"][:-1] ** 2) + jnp.mean(jnp.sum(params["own"][:-1] ** 2, (0, 2)))
