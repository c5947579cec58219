"""PPO on a JAX task, keeping the actor as it stood before every update."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from benchmarks.control.acting import log_prob
from benchmarks.control.checkpoints import outputs
from benchmarks.control.jobs import GAMMA
from benchmarks.control.simulator import reset_all, step_all

ENVS, STEPS, EPOCHS, MINIBATCHES = 64, 64, 3, 8
HIDDEN, LAMBDA, CLIP, FIRST_STD = (64, 64), 0.95, 0.2, 0.6


class Settings(NamedTuple):
    updates: int
    learning_rate: float = 1e-3
    reward_scale: float = 1.0  # brings values within easy reach of the critic
    entropy_bonus: float = 0.01


def init_network(key, sizes, last_gain):
    params = {}
    for layer, shape in enumerate(pairwise(sizes)):
        gain = last_gain if layer == len(sizes) - 2 else 2**0.5
        params[f"W{layer}"] = jax.nn.initializers.orthogonal(gain)(jax.random.fold_in(key, layer), shape)
        params[f"b{layer}"] = jnp.zeros(shape[1])
    return params


def init_networks(simulator, key):
    actor_key, critic_key = jax.random.split(key)
    body = [jax.eval_shape(simulator.reset, key)[0].size, *HIDDEN]
    actor = init_network(actor_key, [*body, simulator.action_size], 0.01)
    if simulator.continuous:
        actor["log_std"] = jnp.full(simulator.action_size, jnp.log(FIRST_STD), jnp.float32)
    return actor, init_network(critic_key, [*body, 1], 1.0)


def as_checkpoint(actor):
    checkpoint = dict(actor)
    if "log_std" in checkpoint:
        checkpoint["std"] = jnp.exp(checkpoint.pop("log_std"))
    return checkpoint


def where_rows(rows, chosen, otherwise):
    return jax.tree.map(lambda x, y: jax.vmap(jnp.where)(rows, x, y), chosen, otherwise)


def collect(simulator, checkpoint, running, key):
    """STEPS steps of each environment, and which of them ended an episode. Ended episodes start afresh."""

    def step(running, key):
        world, ages = running
        step_key, reset_key = jax.random.split(key)
        world, steps = step_all(simulator, checkpoint, "stochastic", world, step_key)
        ended = steps.terminated | (ages + 1 >= simulator.time_limit)
        world = where_rows(ended, reset_all(simulator, reset_key, ENVS), world)
        return (world, jnp.where(ended, 0, ages + 1)), (steps, ended)

    return jax.lax.scan(step, running, jax.random.split(key, STEPS))


def advantages_and_targets(critic, steps, ended, reward_scale):
    values_of = jax.vmap(lambda observations: outputs(critic, observations)[:, 0])
    values = values_of(steps.observations)
    following = GAMMA * ~steps.terminated * values_of(steps.next_observations)
    errors = reward_scale * steps.rewards + following - values

    def accumulate(later, step):
        error, ended = step
        advantage = error + GAMMA * LAMBDA * ~ended * later
        return advantage, advantage

    _, advantages = jax.lax.scan(accumulate, jnp.zeros(ENVS), (errors, ended), reverse=True)
    return advantages, advantages + values


def entropy(actor, output):
    if "log_std" in actor:
        return actor["log_std"].sum()
    return optax.softmax_cross_entropy(output, jax.nn.softmax(output)).mean()


def loss(networks, batch, entropy_bonus):
    actor, critic = networks
    observations, actions, old_logp, advantages, targets = batch
    output = outputs(actor, observations)
    ratios = jnp.exp(log_prob(as_checkpoint(actor), output, actions) - old_logp)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    gain = jnp.minimum(ratios * advantages, jnp.clip(ratios, 1 - CLIP, 1 + CLIP) * advantages).mean()
    critic_error = ((outputs(critic, observations)[:, 0] - targets) ** 2).mean()
    return 0.25 * critic_error - gain - entropy_bonus * entropy(actor, output)


def minibatch_rows(key):
    orders = jax.vmap(lambda key: jax.random.permutation(key, STEPS * ENVS))(jax.random.split(key, EPOCHS))
    return orders.reshape(EPOCHS * MINIBATCHES, -1)


@partial(jax.jit, static_argnames=("simulator", "settings"))
def train(simulator, settings, key):
    """Checkpoints stacked by update. The first is untrained."""
    init_key, reset_key, train_key = jax.random.split(key, 3)
    optimiser = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(settings.learning_rate))

    def descend(data, learner, rows):
        networks, moments = learner
        gradient = jax.grad(loss)(networks, [x[rows] for x in data], settings.entropy_bonus)
        change, moments = optimiser.update(gradient, moments)
        return (optax.apply_updates(networks, change), moments), None

    def update(carry, key):
        learner, running = carry
        (actor, critic), _ = learner
        collect_key, shuffle_key = jax.random.split(key)
        running, (steps, ended) = collect(simulator, as_checkpoint(actor), running, collect_key)
        advantages, targets = advantages_and_targets(critic, steps, ended, settings.reward_scale)
        data = steps.observations, steps.actions, steps.behavior_logp, advantages, targets
        data = [x.reshape(STEPS * ENVS, *x.shape[2:]) for x in data]
        learner, _ = jax.lax.scan(partial(descend, data), learner, minibatch_rows(shuffle_key))
        return (learner, running), as_checkpoint(actor)

    networks = init_networks(simulator, init_key)
    # Staggered ages keep the environments from all meeting the time limit in one update.
    running = reset_all(simulator, reset_key, ENVS), jnp.arange(ENVS) * simulator.time_limit // ENVS
    start = (networks, optimiser.init(networks)), running
    return jax.lax.scan(update, start, jax.random.split(train_key, settings.updates))[1]
