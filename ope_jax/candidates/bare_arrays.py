"""Reading a policy's bare array, which could hold logits or probabilities. No guess is made from its values."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.candidates.distributions import Categorical, floats
from ope_jax.core.arrays import Array, PyTree

Policy: TypeAlias = Callable[[PyTree], Any]  # of a batch of observations

NEAR_ONE = 0.2  # a row of probabilities may have been rounded or clipped
RESHAPING = {"broadcast_in_dim", "convert_element_type", "reshape"}


def read_array(policy: Policy, observations: PyTree, output: Array) -> Categorical:
    """Probabilities if its code normalises them; else logits, or NaN if they look like probabilities."""
    if _is_normalised(policy, observations):
        return Categorical(probs=output)
    return Categorical(jnp.where(_looks_normalised(output), jnp.nan, floats(output)))


@dataclass(frozen=True)
class Settled:
    """A policy's function, once its bare arrays are known not to be ambiguous."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        policy, observations = partial(self.function, *arguments[:-1]), arguments[-1]
        output = policy(observations)
        return Categorical(output) if _is_unnamed(policy, observations, output) else output


def _is_unnamed(policy: Policy, observations: PyTree, output: Any) -> bool:
    return isinstance(output, (jax.Array, np.ndarray)) and not _is_normalised(policy, observations)


def is_ambiguous(policy: Policy, observations: PyTree) -> Array:
    """Whether it returns an array that `read_array` would not read."""
    output = policy(observations)
    return _looks_normalised(output) if _is_unnamed(policy, observations, output) else jnp.zeros((), bool)


def _looks_normalised(output: Array) -> Array:
    """Most rows, that is: a few logits do by chance. Equal entries mean the same either way."""
    rows = jnp.atleast_2d(floats(output))
    fresh = (rows != jnp.roll(rows, 1, 0)).any(-1).at[0].set(True)  # a run, such as padding, counts once
    telling = fresh & (rows.max(-1) > rows.min(-1))
    alike = telling & (rows.min(-1) >= 0) & (jnp.abs(rows.sum(-1) - 1) <= NEAR_ONE)
    return 2 * alike.sum() > telling.sum()


def _is_normalised(policy: Policy, observations: PyTree) -> bool:
    """Whether its last act is to divide rows by their own sums, as a softmax does."""
    jaxpr = jax.make_jaxpr(lambda seen: policy(seen))(observations).jaxpr
    jaxpr, last = _source(jaxpr, jaxpr.outvars[0])
    if last is None or last.primitive.name != "div":
        return False
    top, total = (_source(jaxpr, each)[1] for each in last.invars)
    summed = total is not None and total.primitive.name == "reduce_sum"
    return (
        summed
        and tuple(total.params["axes"]) == (last.outvars[0].aval.ndim - 1,)
        and _source(jaxpr, total.invars[0])[1] is top
    )


def _source(jaxpr: Any, variable: Any) -> tuple[Any, Any]:
    """The equation that computes `variable`, past reshapes and into calls, and the jaxpr that holds it."""
    equation = next((each for each in jaxpr.eqns if any(out is variable for out in each.outvars)), None)
    if equation is None:
        return jaxpr, None
    if equation.primitive.name in RESHAPING:
        return _source(jaxpr, equation.invars[0])
    inner = equation.params.get("call_jaxpr", equation.params.get("jaxpr"))
    if inner is None:
        return jaxpr, equation
    inner = getattr(inner, "jaxpr", inner)
    return _source(inner, inner.outvars[equation.outvars.index(variable)])
