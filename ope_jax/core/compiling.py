"""`jax.jit` for the checked layer, whose programs mostly run for less time than they take to compile."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import jax

# LLVM's further passes double the time to compile, and these programs run no faster for them. Nor do they for
# splitting small operations between threads.
CPU_OPTIONS = {"xla_backend_optimization_level": 1, "xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def quick_jit(*static: int) -> Callable[[Callable[..., Any]], Any]:
    """A decorator, given the positions of the static arguments. The result cannot be called under `jit`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @cache
        def compiled() -> Any:  # on first use, since asking for the backend starts it
            options = CPU_OPTIONS if jax.default_backend() == "cpu" else None
            return jax.jit(function, static_argnums=static, compiler_options=options)

        return wraps(function)(lambda *arguments: compiled()(*arguments))

    return decorate
