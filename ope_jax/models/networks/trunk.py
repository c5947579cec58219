"""One trunk for each fold, with a linear head for each candidate."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core.arrays import Array, PyTree
from ope_jax.core.compiling import quick_jit
from ope_jax.core.errors import InputError
from ope_jax.models.cross_fitting import FOLDS

WIDTH = 64

Arrays = dict[str, Array]


class Trunk(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for _ in range(2):
            x = nn.silu(nn.LayerNorm(use_scale=False, use_bias=False)(nn.Dense(WIDTH)(x)))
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


def initial_params(
    network: Network, inputs: int, heads: int, outputs: int, seed: int, actions: int = 0
) -> list[PyTree]:
    """For each fold. The heads start at 0, and so does every prediction. `actions` are further inputs."""
    x = np.zeros((2, inputs), np.float32)
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), x))
    hidden = jax.eval_shape(network.apply, shapes, x)
    if len(getattr(hidden, "shape", ())) != 2 or hidden.shape[0] != len(x):
        raise InputError(f"The network must map inputs [B, {inputs}] to features [B, W]; it gave {hidden}.")
    rng = np.random.default_rng(seed % 2**32)

    def trunk() -> PyTree:
        if network is DEFAULT:  # drawn on the host, which saves compiling a random number generator
            return jax.tree.map(lambda x: lecun_normal(rng, x.shape), shapes)
        return network.init(jax.random.key(rng.integers(2**31)), x)

    def one_fold() -> PyTree:
        width = WIDTH if actions else hidden.shape[1]
        sizes = {"state": hidden.shape[1], "action": actions}
        joint = {name: lecun_normal(rng, (size, WIDTH)) for name, size in sizes.items() if actions}
        shared, own = (np.zeros((width + 1, count, outputs), np.float32) for count in (1, heads))
        return {"trunk": trunk(), "joint": joint, "shared": shared, "own": own}

    return [one_fold() for _ in range(FOLDS)]


def lecun_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (rng.normal(size=shape) * (len(shape) > 1) / np.sqrt(shape[0])).astype(np.float32)


def forward(network: Network | None, params: PyTree, example: Arrays) -> Array:
    """[B, K, F] from "inputs" [B, D]. With no network, `params` are the weights of a linear model.

    Given a continuous "action" [B, C], that is an input too, and F is 1. Given "draws" [B, K, n, C] as well, each
    head's mean over its own draws follows as a second output.
    """
    if network is None:
        return _linear(params, example)
    heads = params["own"] + params["shared"]  # all candidates learn the second part together
    hidden = network.apply(params["trunk"], example["inputs"])
    if "action" not in example:
        return _affine(heads, hidden)
    state, action = hidden @ params["joint"]["state"], params["joint"]["action"]
    taken = _affine(heads, nn.silu(state + example["action"] @ action))
    if "draws" not in example:
        return taken
    drawn = nn.silu(state[:, None, None] + example["draws"] @ action).mean(2)
    return jnp.stack([taken[..., 0], (drawn * heads[:-1, :, 0].T).sum(-1) + heads[-1, :, 0]], -1)


def _linear(weights: Array, example: Arrays) -> Array:
    """Any weights of the action come first."""
    if "action" not in example:
        return _affine(weights, example["inputs"])
    size = example["action"].shape[-1]
    state, slopes = _affine(weights[size:], example["inputs"])[..., 0], weights[:size, :, 0]
    drawn = [(example["draws"].mean(2) * slopes.T).sum(-1)] if "draws" in example else []
    return jnp.stack([state + effect for effect in (example["action"] @ slopes, *drawn)], -1)


def _affine(weights: Array, features: Array) -> Array:
    flat = weights.reshape(len(weights), -1)
    return (features[:, : len(flat) - 1] @ flat[:-1] + flat[-1]).reshape(-1, *weights.shape[1:])


predict = quick_jit(0)(forward)


def squared_size(params: PyTree) -> Array:
    """What the prior penalises. The heads count as one, as their losses do."""
    trunk = sum(jnp.sum(x**2) for x in jax.tree.leaves((params["trunk"], params["joint"])) if x.ndim > 1)
    return trunk + jnp.sum(params["shared"][:-1] ** 2) + jnp.mean(jnp.sum(params["own"][:-1] ** 2, (0, 2)))
