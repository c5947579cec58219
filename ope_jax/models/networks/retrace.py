"""Q as a task for the trainer: regression on Retrace targets (Munos et al. 2016)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ope_jax.core.arrays import Array
from ope_jax.models.networks.trainer import WINDOW, Objective
from ope_jax.models.networks.trunk import Arrays

TRACE_DECAY = 0.9
LOOKAHEAD = 8  # steps whose targets are worked out together
LEAST_WEIGHT, MOST_WEIGHT = 0.05, 10.0


def q_of(outputs: Array, example: Arrays) -> Array:
    """[..., K] of the logged action, from the heads' outputs [..., K, F]."""
    return outputs[..., 0] if "action" in example else (outputs * example["taken"][..., None, :]).sum(-1)


def v_of(outputs: Array, example: Arrays) -> Array:
    return outputs[..., 1] if "action" in example else (outputs * example["expected"]).sum(-1)


def traces(ratio: Array) -> Array:
    return TRACE_DECAY * ratio.clip(max=1)


def reach(ratio: np.ndarray, discount: float) -> np.ndarray:
    """[K] about how many steps a round's targets look ahead, from the ratios [T, K]."""
    onward = discount * traces(ratio).mean(0)
    return (
        WINDOW
        / LOOKAHEAD
        * np.mean([(1 - onward**left) / (1 - onward) for left in range(1, LOOKAHEAD + 1)], 0)
    )


def _examples(outputs: Array, window: Arrays) -> tuple[Arrays, Arrays]:
    """target_t = r_t + gamma (V_t+1 + c_t+1 (target_t+1 - Q_t+1)), with c = lambda min(1, rho)."""
    q, v = q_of(outputs, window), v_of(outputs, window)
    reward, discount, weight, low, high = (window["facts"][..., i, None] for i in range(5))
    # No return lies outside these limits. Q moves with V, or their errors would no longer cancel in a trace.
    bounded = jnp.clip(v, low, high)
    shifted = (q + bounded - v)[:-1]
    surprise = reward[:-1] + discount[:-1] * bounded[1:] - shifted

    def back(later: jax.Array, now: tuple[Array, Array]) -> tuple[Any, Array]:
        total = now[0] + now[1] * later
        return total, total

    onward = discount[:-1] * traces(window["ratio"][1:])
    target = shifted + jax.lax.scan(back, jnp.zeros_like(v[0]), (surprise, onward), reverse=True)[1]
    # Leaning on the candidate's own actions makes V right even where Q's shape in the action is not.
    weight = (weight * (LEAST_WEIGHT + jnp.minimum(window["ratio"], MOST_WEIGHT)))[:-1]
    gap = target - q[:-1]
    watched = {"loss": (weight * gap**2).mean(0), "gap": (weight * gap).mean(0), "value": v[0]}
    given = {name: window[name][:-1] for name in window.keys() & {"inputs", "taken", "action"}}
    return given | {"target": target, "weight": weight}, watched


def _loss(outputs: Array, example: Arrays) -> Array:
    return example["weight"] * (q_of(outputs, example) - example["target"]) ** 2


RETRACE = Objective(_examples, _loss, prior=2.0, squared=True, window=LOOKAHEAD)
