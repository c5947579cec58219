"""`jax.jit` for programs that hold users' functions, or that run for less time than they take to compile."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial, wraps
from typing import Any

import jax

# Together these cut the time to compile to a third, and small programs run no slower.
CPU_OPTIONS: dict[str, Any] = {
    "xla_backend_optimization_level": 1,
    "xla_cpu_use_fusion_emitters": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
REMEMBERED = 16  # static arguments and functions, for each program


@cache
def _quick_options() -> dict[str, Any]:
    """Those that this version of XLA knows."""
    trial, known = jax.jit(lambda: 0).lower(), {}
    for name, value in CPU_OPTIONS.items() if jax.default_backend() == "cpu" else ():
        with suppress(jax.errors.JaxRuntimeError):
            trial.compile({name: value})
            known[name] = value
    return known


class Compiled:
    """A jitted function that forgets. JAX keeps code for thousands, and a loop may bring a new `apply` each turn."""

    def __init__(
        self, function: Callable[..., Any], static: tuple[int, ...] = (), quick: bool = False
    ) -> None:
        self.function, self.static = function, static

        @lru_cache(REMEMBERED)
        def jitted(_: object) -> Any:
            own = wraps(function)(
                lambda *arguments: function(*arguments)
            )  # JAX's caches live as long as this
            return jax.jit(own, static_argnums=static, compiler_options=_quick_options() if quick else None)

        self.jitted = jitted

    def _for(self, arguments: tuple) -> Any:
        return self.jitted(
            tuple(x if i in self.static else jax.tree.structure(x) for i, x in enumerate(arguments))
        )

    def __call__(self, *arguments: Any) -> Any:
        return self._for(arguments)(*arguments)

    def shapes(self, *arguments: Any) -> Any:
        """Of the result, with nothing run."""
        return self._for(arguments).eval_shape(*arguments)


def quick_jit(*static: int) -> Callable[[Callable[..., Any]], Compiled]:
    """A decorator, given the positions of the static arguments. The result cannot be called under `jit`."""
    return partial(Compiled, static=static, quick=True)
