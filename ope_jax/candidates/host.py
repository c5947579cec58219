"""Policies that JAX cannot trace, such as PyTorch's, called back from compiled code."""

from collections.abc import Callable
from threading import Lock
from typing import Any

import jax
import numpy as np

from ope_jax.candidates.distributions import Distribution, in_full
from ope_jax.core.arrays import PyTree
from ope_jax.core.errors import InputError

TRIAL_ROWS = 7


class HostFunction:
    """One such policy, as a function that JAX can trace."""

    def __init__(self, function: Callable[[PyTree], Any], number: int) -> None:
        if not callable(function):
            raise InputError(f"Candidate {number} is a {type(function).__name__}, not a function.")
        self.function, self.number, self.failures = function, number, list[InputError]()
        self._lock = Lock()  # few such libraries are safe in threads

    def __call__(self, observations: PyTree) -> Any:
        rows = len(jax.tree.leaves(observations)[0])
        trial = self._run(jax.tree.map(lambda x: np.zeros((TRIAL_ROWS, *x.shape[1:]), x.dtype), observations))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape[1:]), x.dtype), trial)

        def call(observations: PyTree) -> PyTree:
            try:
                found = self._run(observations)
                if _form(found) == _form(trial):
                    return found
                raise InputError(
                    f"Candidate {self.number} returned {_form(trial)} once, and then {_form(found)}."
                )
            except InputError as error:  # raised here, it would come out as an error of XLA's
                self.failures[:] = [error]
                return jax.tree.map(
                    lambda x: np.full(x.shape, np.nan if x.dtype.kind == "f" else -1, x.dtype), shapes
                )

        return jax.pure_callback(call, shapes, observations, vmap_method="sequential")

    def _run(self, observations: PyTree) -> PyTree:
        observations = jax.tree.map(np.array, observations)
        try:
            with self._lock:
                output = self.function(observations)
            if not (isinstance(output, Distribution) or hasattr(output, "__array__")):
                raise TypeError(
                    f"it returned a {type(output).__name__}; expected logits or one of ope's distributions."
                )
            output = in_full(output, (len(jax.tree.leaves(observations)[0]),))
            return jax.tree.map(
                lambda x: np.asarray(x, np.int32 if x.dtype.kind in "iub" else np.float32), output
            )
        except Exception as error:
            seen = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", observations)
            cause = f"{type(error).__name__}: " * (not isinstance(error, InputError)) + str(error)
            raise InputError(f"Candidate {self.number} failed on observations {seen}: {cause}") from error


def _form(output: PyTree) -> str:
    return f"{type(output).__name__}({', '.join(f'{x.dtype}{list(x.shape[1:])}' for x in jax.tree.leaves(output))})"
