"""The network that a checkpoint's arrays stand for."""

import jax.numpy as jnp


def network_arrays(arrays):
    """The arrays of a policies file that are parameters, and not true values or training progress."""
    return {name: x for name, x in arrays.items() if name != "update" and not name.startswith("true_")}


def outputs(params, observations):
    """[B, A] one checkpoint's logits, or its mean actions if it has a `std`."""
    x = observations.reshape(len(observations), -1).astype(jnp.float32)
    if "obs_mean" in params:
        x = (x - params["obs_mean"]) / params["obs_std"]
    last = sum(name.startswith("W") for name in params) - 1
    for layer in range(last):
        x = jnp.tanh(x @ params[f"W{layer}"] + params[f"b{layer}"])
    return x @ params[f"W{last}"] + params[f"b{last}"]


def checkpoint_at(stacked, index):
    return {name: x[index] for name, x in stacked.items()}
