"""`jax.jit` for the checked layer, whose programs mostly run for less time than they take to compile."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from typing import Any

import jax

# Together these cut the time to compile to a third, and such programs run no slower.
CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}


@cache
def _options() -> dict[str, Any]:
    """Those that this version of XLA knows."""
    trial, known = jax.jit(lambda: 0).lower(), {}
    for name, value in CPU_OPTIONS.items() if jax.default_backend() == "cpu" else ():
        with suppress(jax.errors.JaxRuntimeError):
            trial.compile({name: value})
            known[name] = value
    return known


def quick_jit(*static: int) -> Callable[[Callable[..., Any]], Any]:
    """A decorator, given the positions of the static arguments. The result cannot be called under `jit`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @cache
        def compiled() -> Any:  # on first use, since asking for the backend starts it
            return jax.jit(function, static_argnums=static, compiler_options=_options())

        call: Any = wraps(function)(lambda *arguments: compiled()(*arguments))
        call.compiled = compiled
        return call

    return decorate
