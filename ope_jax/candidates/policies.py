"""Candidates as functions of the observation."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core.arrays import PyTree, namespace
from ope_jax.core.errors import InputError

STACK_HINT = "If they are not stacked yet, use ope.Policies.from_checkpoints(apply, [params, ...])."
Policy = Callable[[PyTree], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Policies:
    """K policies, as `apply(params_k, batch of observations)` with `params` stacked on a leading K axis.

    `apply` returns logits, one of this package's distributions, or any object with `log_prob(actions)` and
    `sample(seed=key)`. It must be traceable by JAX and treat the rows of a batch separately.
    """

    apply: Any = field(metadata={"static": True})  # or, from `from_functions`, a tuple of policies
    params: PyTree

    @classmethod
    def from_checkpoints(cls, apply: Callable[..., Any], checkpoints: Sequence[PyTree]) -> "Policies":
        """One network, and a list of parameter trees for it."""
        if isinstance(checkpoints, Mapping):
            raise InputError(
                "checkpoints is a dict: pass a list, as [params] for one or list(by_name.values())."
            )
        checkpoints = list(checkpoints)
        if any(isinstance(leaf, (str, bytes, PathLike)) for leaf in jax.tree.leaves(checkpoints)):
            raise InputError(
                "A checkpoint holds text or bytes, not arrays. Load a file first, as with "
                "flax.serialization.msgpack_restore(path.read_bytes())."
            )
        if not checkpoints:
            raise InputError("There are no candidates: the list of checkpoints is empty.")
        for index, checkpoint in enumerate(checkpoints[1:], 1):
            _require_alike(checkpoints[0], checkpoint, index)
        return cls(apply, jax.tree.map(lambda *leaves: namespace(leaves).stack(leaves), *checkpoints))

    @classmethod
    def from_modules(cls, modules: Sequence[Any]) -> "Policies":
        """Models of one architecture that are pytrees of arrays and are called on observations, as in nnx."""
        return cls.from_checkpoints(_call, modules)

    @classmethod
    def from_functions(cls, functions: Sequence[Policy]) -> "Policies":
        """Unrelated functions of a batch of observations. Each is compiled by itself."""
        return cls(tuple(functions), None)


def _call(module: Policy, observations: PyTree) -> Any:
    return module(observations)


def _require_alike(first: PyTree, other: PyTree, index: int) -> None:
    expected, found = (
        {jax.tree_util.keystr(path): np.shape(leaf) for path, leaf in jax.tree.leaves_with_path(tree)}
        for tree in (first, other)
    )
    hint = "For unlike networks, use ope.Policies.from_functions."
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise InputError(
                f"Parameter {name} of candidate {index} is {found.get(name, 'missing')}, "
                f"but that of candidate 0 is {expected.get(name, 'missing')}. {hint}"
            )
    if len({jax.tree.structure(first), jax.tree.structure(other)}) > 1:
        raise InputError(f"The parameter trees of candidate {index} and candidate 0 differ in kind. {hint}")


def count_policies(policies: Policies) -> int:
    """K. Refuses parameters that are not stacked."""
    if isinstance(policies.apply, tuple):
        sizes = {(len(policies.apply),)}
    elif callable(policies.apply):
        sizes = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(policies.params)}
    else:
        raise InputError(f"Policies.apply must be a function, not {type(policies.apply).__name__}.")
    if sizes <= {(0,)}:
        raise InputError("There are no candidates: Policies needs stacked parameters or a list of functions.")
    if len(sizes) > 1 or sizes == {()}:
        found = ", ".join(str(size[0]) if size else "none" for size in sorted(sizes))
        raise InputError(
            f"Policies.params must be stacked on one axis of candidates; its leading axes are {found}. "
            + STACK_HINT
        )
    return sizes.pop()[0]


def distinct_policies(policies: Policies) -> list[Policy]:
    """One policy for each piece of code: all the functions, or the first of the stacked candidates."""
    if isinstance(policies.apply, tuple):
        return list(policies.apply)
    return [lambda seen: policies.apply(jax.tree.map(lambda x: x[0], policies.params), seen)]


def map_policies(job: Callable[[Policy], PyTree], policies: Policies) -> PyTree:
    """`job(policy)` for each candidate in turn, stacked, so that only one's activations are ever held."""
    if isinstance(policies.apply, tuple):
        return jax.tree.map(lambda *results: jnp.stack(results), *map(job, policies.apply))
    return jax.lax.map(lambda params: job(lambda seen: policies.apply(params, seen)), policies.params)
