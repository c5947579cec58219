"""`jax.jit` for programs that hold users' functions, or that run for less time than they take to compile."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

import jax

# On a CPU, these cut the time to compile by half or more. The kernel runs no slower, and small networks faster.
KERNEL: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # our own threads keep the cores busy
    "xla_cpu_multi_thread_eigen": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}
NETWORKS = KERNEL | {
    "xla_backend_optimization_level": 1,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",  # sums are slow in it
}
REMEMBERED = 16  # static arguments and functions, for each program


@cache
def _is_known(name: str, value: Any) -> bool:
    """To this version of XLA."""
    with suppress(jax.errors.JaxRuntimeError, ValueError):
        return bool(jax.jit(lambda: 0).lower().compile({name: value}))
    return False


class Compiled:
    """A jitted function that forgets. JAX keeps code for thousands, and a loop may bring a new `apply` each turn."""

    def __init__(
        self,
        function: Callable[..., Any],
        static: tuple[int, ...] = (),
        options: dict[str, Any] | None = None,
    ) -> None:
        """With `options`, it cannot be called under `jit`."""
        self.function, self.static = function, static

        @lru_cache(REMEMBERED)
        def jitted(fixed: tuple, structure: Any) -> Any:
            # JAX is shown only the arrays. Its caches would keep the rest, and all that a function closes over.
            def call(*leaves: Any) -> Any:
                arguments = structure.unflatten(leaves)
                for place, x in zip(static, fixed, strict=True):
                    arguments.insert(place, x)
                return function(*arguments)

            call.__name__, on_cpu = function.__name__, jax.default_backend() == "cpu"
            known = dict(each for each in (options or {}).items() if on_cpu and _is_known(*each))
            return jax.jit(call, compiler_options=known or None)

        self.jitted, self.lock = jitted, threading.Lock()

    def bound(self, *arguments: Any) -> tuple[Any, list[Any]]:
        """A jitted function of arrays alone, and those arrays."""
        leaves, structure = jax.tree.flatten([x for i, x in enumerate(arguments) if i not in self.static])
        with self.lock:  # or threads that start together would each compile their own
            return self.jitted(tuple(arguments[i] for i in self.static), structure), leaves

    def __call__(self, *arguments: Any) -> Any:
        call, leaves = self.bound(*arguments)
        return call(*leaves)

    def shapes(self, *arguments: Any) -> Any:
        """Of the result, with nothing run."""
        call, leaves = self.bound(*arguments)
        return call.eval_shape(*leaves)


def quick_jit(*static: int) -> Callable[[Callable[..., Any]], Compiled]:
    """A decorator, given the positions of the static arguments. The result cannot be called under `jit`."""
    return partial(Compiled, static=static, options=NETWORKS)
