"""SOAP (Vyas et al. 2024): Adam, in the eigenbasis of each weight matrix's gradient covariances.

On these small regressions it reaches a given error in several times fewer updates than Adam.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from ope_jax.core.arrays import Array, PyTree

LONGEST_SIDE = 160  # a longer side of a matrix is not rotated, which would cost more than it saves
REFRESH = 32  # updates between eigendecompositions


class Side(NamedTuple):
    covariance: Array
    basis: Array


class Rotated(NamedTuple):
    """The state of one parameter."""

    momentum: Array
    square: Array  # in the rotated basis
    sides: tuple[Side | None, Side | None]


def scale_by_soap(b1: float = 0.9, b2: float = 0.99) -> optax.GradientTransformation:
    def init(params: PyTree) -> PyTree:
        return jnp.zeros((), "float32"), [_start(x) for x in jax.tree.leaves(params)]

    def update(gradients: PyTree, state: PyTree, params: PyTree = None) -> tuple[PyTree, PyTree]:
        count, (leaves, structure) = state[0] + 1, jax.tree.flatten(gradients)
        states = [_observe(each, _matrix(x), b1, b2) for each, x in zip(state[1], leaves, strict=True)]
        changes = [
            _direction(each, 1 - b1**count, 1 - b2**count).reshape(x.shape)
            for each, x in zip(states, leaves, strict=True)
        ]
        sides = jax.lax.cond(count % REFRESH == 0, _refreshed, lambda x: x, [each.sides for each in states])
        states = [each._replace(sides=both) for each, both in zip(states, sides, strict=True)]
        return jax.tree.unflatten(structure, changes), (count, states)

    return optax.GradientTransformation(init, update)


def _matrix(x: Array) -> Array:
    return x.reshape(len(x) if x.ndim else 1, -1)


def _start(x: Array) -> Rotated:
    zeros = jnp.zeros_like(_matrix(x))
    # Past two axes, the later ones are candidates' heads, which must not mix.
    turned = x.ndim > 1, x.ndim == 2
    left, right = (
        Side(jnp.zeros((n, n), x.dtype), jnp.eye(n, dtype=x.dtype))
        if turn and 1 < n <= LONGEST_SIDE
        else None
        for n, turn in zip(zeros.shape, turned, strict=True)
    )
    return Rotated(zeros, zeros, (left, right))


def _rotate(x: Array, sides: tuple[Side | None, Side | None], back: bool = False) -> Array:
    left, right = sides
    x = (left.basis if back else left.basis.T) @ x if left else x
    return x @ (right.basis.T if back else right.basis) if right else x


def _observe(state: Rotated, gradient: Array, b1: float, b2: float) -> Rotated:
    left, right = (
        side and side._replace(covariance=0.95 * side.covariance + x @ x.T)
        for side, x in zip(state.sides, (gradient, gradient.T), strict=True)
    )
    square = b2 * state.square + (1 - b2) * _rotate(gradient, state.sides) ** 2
    return Rotated(b1 * state.momentum + (1 - b1) * gradient, square, (left, right))


def _direction(state: Rotated, first_bias: Array, second_bias: Array) -> Array:
    step = _rotate(state.momentum, state.sides) / first_bias / (jnp.sqrt(state.square / second_bias) + 1e-8)
    return _rotate(step, state.sides, back=True)


def _refreshed(sides: PyTree) -> PyTree:
    def refresh(side: Side) -> Side:
        basis = jnp.linalg.eigh(side.covariance)[1]
        return side._replace(basis=jnp.where(jnp.isfinite(basis).all(), basis, side.basis))

    return jax.tree.map(refresh, sides, is_leaf=lambda x: isinstance(x, Side))
