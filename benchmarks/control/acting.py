"""How a checkpoint turns its outputs into actions: as it is, without noise, or with more for a log."""

import jax
import jax.numpy as jnp
from jax.scipy.stats import norm

from benchmarks.control.checkpoints import outputs

EXPLORING_EPSILON = 0.1  # the chance of a uniform discrete action
EXPLORING_STD_FACTOR = 1.5


def log_prob(params, output, actions):
    if "std" in params:
        return norm.logpdf(actions, output, params["std"]).sum(-1)
    return jnp.take_along_axis(jax.nn.log_softmax(output), actions[:, None], axis=1)[:, 0]


def sample(params, output, key):
    if "std" in params:
        return output + params["std"] * jax.random.normal(key, output.shape)
    return jax.random.categorical(key, output)


def exploring(params, output):
    if "std" in params:
        return params | {"std": EXPLORING_STD_FACTOR * params["std"]}, output
    uniform = 1 / output.shape[-1]
    return params, jnp.log((1 - EXPLORING_EPSILON) * jax.nn.softmax(output) + EXPLORING_EPSILON * uniform)


def act(params, observations, key, kind):
    """Actions and their log-probabilities. `kind` is "deterministic", "stochastic" or "exploring"."""
    output = outputs(params, observations)
    if kind == "deterministic":
        return (output if "std" in params else output.argmax(-1)), jnp.zeros(len(output))
    if kind == "exploring":
        params, output = exploring(params, output)
    actions = sample(params, output, key)
    return actions, log_prob(params, output, actions)
