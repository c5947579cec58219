"""Off-policy evaluation of many candidate policies at once.

Names load on first use, so that the pure layer needs no file-reading library and `--help` needs no JAX.
"""

from importlib import import_module
from typing import Any

_HOMES = {
    "core.candidates": ["ActionProbs", "Scores", "Tabular"],
    "core.distributions": ["Categorical", "Deterministic", "Gaussian", "Greedy", "TanhGaussian"],
    "core.episodes": ["Episodes"],
    "core.errors": ["InputError"],
    "core.log": ["Log"],
    "core.policies": ["Policies"],
    "core.rollouts": ["from_buffer", "from_rollout"],
    "core.scoring": ["score"],
    "core.verdict": ["Verdict"],
    "engine.estimate": ["estimate"],
    "engine.evaluate": ["evaluate"],
    "engine.running": ["Running"],
    "inference.estimates": ["Estimates"],
    "inference.metrics": ["accuracy"],
    "logs.read": ["read"],
    "logs.stream": ["stream"],
    "models.config": ["Training"],
    "engine.scorer_q": ["QModel", "fit_q"],
    "report.report": ["Report"],
}
_HOME_OF = {name: home for home, names in _HOMES.items() for name in names}
__all__ = sorted(_HOME_OF)


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'ope_jax' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"ope_jax.{_HOME_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
