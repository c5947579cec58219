"""One-sided SOAP (Vyas et al. 2024): Adam, in the eigenbasis of the gradient's covariance over a layer's inputs.

On these small regressions it reaches a given error in several times fewer updates than Adam. A layer's outputs are
not rotated, so candidates' heads never mix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ope_jax.core.arrays import Array, PyTree, namespace

MOST_INPUTS = 160  # a wider layer gets plain Adam: rotating it would cost more than it saves
REFRESH = 16  # updates between changes of basis


class Rotated(NamedTuple):
    """The state of one parameter, as [inputs, outputs]."""

    momentum: Array
    square: Array  # in the rotated basis
    covariance: Array | None
    basis: Array | None


def scale_by_soap(b1: float = 0.9, b2: float = 0.99) -> optax.GradientTransformation:
    """Run it in `refreshing_scan`."""

    def init(params: PyTree) -> PyTree:
        return np.zeros((), np.float32), [_start(x) for x in jax.tree.leaves(params)]

    def update(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        count, (leaves, structure) = state[0] + 1, jax.tree.flatten(gradients)
        states, changes = zip(
            *(_step(*each, b1, b2) for each in zip(state[1], leaves, strict=True)), strict=True
        )
        unbiasing = jnp.sqrt(1 - b2**count) / (1 - b1**count)
        return jax.tree.unflatten(structure, [unbiasing * x for x in changes]), (count, list(states))

    return optax.GradientTransformation(init, update)


def refreshing_scan(
    step: Callable[[PyTree, PyTree], PyTree], state: PyTree, items: PyTree, updates: int = 1
) -> PyTree:
    """`lax.scan` of steps of so many `updates`, which keeps the bases in `state` fresh.

    A condition on the count would do, but a GPU waits for the host at each.
    """
    every = REFRESH // updates
    if not 0 < every <= len(jax.tree.leaves(items)[0]):  # left to a loop inside this one, or around it
        return jax.lax.scan(step, state, items)

    def some(state: PyTree, items: PyTree) -> PyTree:
        state, found = jax.lax.scan(step, state, items)
        return jax.tree.map(_refreshed, state, is_leaf=lambda x: isinstance(x, Rotated)), found

    state, found = jax.lax.scan(
        some, state, jax.tree.map(lambda x: x.reshape(-1, every, *x.shape[1:]), items)
    )
    return state, jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), found)


def _start(x: Array) -> Rotated:
    xp, size = namespace(x), len(x) if x.ndim > 1 else 1  # NumPy needs no compiling
    zeros, eye = (
        xp.zeros_like(x).reshape(size, -1),
        xp.eye(size, dtype=x.dtype) if 1 < size <= MOST_INPUTS else None,
    )
    return Rotated(zeros, zeros, None if eye is None else 0 * eye, eye)


def _step(state: Rotated, gradient: Array, b1: float, b2: float) -> tuple[Rotated, Array]:
    flat, basis = gradient.reshape(state.momentum.shape), state.basis
    momentum = b1 * state.momentum + (1 - b1) * flat
    turned = (flat, momentum) if basis is None else (basis.T @ flat, basis.T @ momentum)
    square = b2 * state.square + (1 - b2) * turned[0] ** 2
    change = turned[1] / (jnp.sqrt(square) + 1e-8)
    covariance = None if state.covariance is None else 0.95 * state.covariance + flat @ flat.T
    return Rotated(momentum, square, covariance, basis), (
        change if basis is None else basis @ change
    ).reshape(gradient.shape)


def _refreshed(state: PyTree) -> PyTree:
    """One step of the QR algorithm, which follows the eigenvectors as they drift."""
    if not isinstance(state, Rotated) or state.basis is None or state.covariance is None:
        return state
    return state._replace(basis=jnp.linalg.qr(state.covariance @ state.basis)[0])
