"""PPO on CartPole in one jitted scan, which values eight variants of its policy from its own rollouts.

The variants act more or less greedily than the policy that is being trained. None of them touches the
environment until training is over, when they are played to check the estimates.

    python -m examples.ppo_cartpole
"""

from functools import partial
from typing import NamedTuple

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ope_jax as ope

GAMMA, LAMBDA, CLIP = 0.99, 0.95, 0.2
SHARPNESS = np.linspace(0.85, 1.2, 8, dtype=np.float32)  # each candidate's multiple of the logits
ENV, _ = gymnax.make("CartPole-v1")
OPTIMISER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(1e-4))


class Config(NamedTuple):
    updates: int = 30
    envs: int = 128
    steps: int = 128
    time_limit: int = 100
    hidden: int = 64
    epochs: int = 4
    minibatches: int = 4
    evaluate_every: int = 10  # 0: never

    @property
    def task(self):
        return ENV.default_params.replace(max_steps_in_episode=self.time_limit)


class Step(NamedTuple):
    observation: jax.Array
    action: jax.Array
    logp: jax.Array
    reward: jax.Array
    done: jax.Array


def init_network(key, sizes, gain):
    gains = [2**0.5] * (len(sizes) - 2) + [gain]
    keys = jax.random.split(key, len(gains))
    return [
        (gain * jax.random.normal(key, (m, n)) / m**0.5, jnp.zeros(n))
        for key, m, n, gain in zip(keys, sizes, sizes[1:], gains, strict=False)
    ]


def network(layers, x):
    for weights, bias in layers[:-1]:
        x = jnp.tanh(x @ weights + bias)
    return x @ layers[-1][0] + layers[-1][1]


def log_prob(logits, action):
    return -optax.softmax_cross_entropy_with_integer_labels(logits, action)


def population(actor):
    """Eight actors, stacked. Any parameters would do that were chosen before the rollout was seen."""
    *body, head = actor
    return jax.vmap(lambda scale: [*body, jax.tree.map(lambda x: scale * x, head)])(SHARPNESS)


def evaluate(actor, rollout, fresh, config):
    """All that off-policy evaluation adds to the loop."""
    episodes, left_out = ope.from_rollout(
        rewards=rollout.reward,
        done=rollout.done,
        behavior_logp=rollout.logp,
        actions=rollout.action,
        observations=rollout.observation,
        starts_at_reset=fresh,
        horizon=config.time_limit,
        max_episodes=2 * config.envs,
    )
    scores = ope.score(episodes, ope.Policies(network, population(actor)))
    return ope.estimate(episodes, scores, gamma=GAMMA, estimators=["wpdis"]), left_out


def reset(key, count, config):
    return jax.vmap(ENV.reset, (0, None))(jax.random.split(key, count), config.task)


def collect(actor, world, key, steps, config):
    def step(world, key):
        observation, state = world
        keys = jax.random.split(key, len(observation) + 1)
        logits = network(actor, observation)
        action = jax.random.categorical(keys[0], logits)
        *world, reward, terminated, truncated, _ = jax.vmap(ENV.step, (0, 0, 0, None))(
            keys[1:], state, action, config.task
        )
        return tuple(world), Step(
            observation, action, log_prob(logits, action), reward, terminated | truncated
        )

    return jax.lax.scan(step, world, jax.random.split(key, steps))


def advantages(critic, rollout, last_observation):
    values = network(critic, jnp.concatenate([rollout.observation, last_observation[None]]))[..., 0]
    discounts = GAMMA * ~rollout.done
    errors = rollout.reward + discounts * values[1:] - values[:-1]
    _, advantage = jax.lax.scan(
        lambda later, x: (x[0] + LAMBDA * x[1] * later,) * 2,
        jnp.zeros_like(errors[0]),
        (errors, discounts),
        reverse=True,
    )
    return advantage, advantage + values[:-1]


def loss(params, batch, advantage, target):
    actor, critic = params
    ratio = jnp.exp(log_prob(network(actor, batch.observation), batch.action) - batch.logp)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * advantage)
    return 0.25 * ((network(critic, batch.observation)[:, 0] - target) ** 2).mean() - gain.mean()


def learn(learner, rollout, last_observation, key, config):
    data = rollout, *advantages(learner[0][1], rollout, last_observation)
    data = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), data)
    size = config.steps * config.envs
    orders = jax.vmap(lambda key: jax.random.permutation(key, size))(jax.random.split(key, config.epochs))

    def descend(learner, rows):
        params, optimiser = learner
        gradient = jax.grad(loss)(params, *jax.tree.map(lambda x: x[rows], data))
        change, optimiser = OPTIMISER.update(gradient, optimiser)
        return (optax.apply_updates(params, change), optimiser), None

    return jax.lax.scan(descend, learner, orders.reshape(config.epochs * config.minibatches, -1))[0]


@partial(jax.jit, static_argnums=1)
def train(key, config):
    """The trained actor; and at each evaluation its update, the actor, the estimates and episodes left out."""
    keys, every = jax.random.split(key, 4), config.evaluate_every
    body = [4, config.hidden, config.hidden]
    params = init_network(keys[0], [*body, 2], 0.01), init_network(keys[1], [*body, 1], 1.0)

    def update(carry, number):
        learner, world, fresh = carry
        act_key, learn_key = jax.random.split(jax.random.fold_in(keys[3], number))
        actor, record = learner[0][0], None
        world, rollout = collect(actor, world, act_key, config.steps, config)
        if every:
            run = partial(evaluate, actor, rollout, fresh, config)
            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(run))
            record = number, actor, *jax.lax.cond(number % every == 0, run, lambda: blank)
        return (learn(learner, rollout, world[0], learn_key, config), world, rollout.done[-1]), record

    start = (params, OPTIMISER.init(params)), reset(keys[2], config.envs, config), jnp.ones(config.envs, bool)
    (learner, *_), records = jax.lax.scan(update, start, jnp.arange(1, config.updates + 1))
    return learner[0][0], jax.tree.map(lambda x: x[every - 1 :: every], records)


@partial(jax.jit, static_argnums=(2, 3))
def true_values(actors, key, count, config):
    """[evaluations, 8] the mean discounted return of `count` episodes that each candidate plays itself."""

    def play(actor):
        reset_key, act_key = jax.random.split(key)
        _, rollout = collect(actor, reset(reset_key, count, config), act_key, config.time_limit, config)
        first_episode = jnp.cumsum(rollout.done, 0) - rollout.done == 0
        return GAMMA ** jnp.arange(config.time_limit) @ (rollout.reward * first_episode).mean(1)

    return jax.lax.map(lambda actor: jax.lax.map(play, population(actor)), actors)


def main(config=None, plays=1000, seed=0):
    config = config or Config()
    train_key, play_key = jax.random.split(jax.random.key(seed))
    _, (updates, actors, found, left_out) = jax.device_get(train(train_key, config))
    truth = np.asarray(true_values(actors, play_key, plays, config))
    value, lower, upper, verdict = (
        x["wpdis"] for x in (found.value, found.lower, found.upper, found.verdict)
    )
    for i, update in enumerate(updates):
        print(f"\nupdate {update}, {left_out[i]} episodes left out")
        print("sharpness  estimate   95% interval   true  verdict")
        for k, sharpness in enumerate(SHARPNESS):
            print(
                f"{sharpness:9.2f} {value[i, k]:9.1f} {lower[i, k]:6.1f} to {upper[i, k]:4.1f} "
                f"{truth[i, k]:6.1f}  {ope.Verdict(verdict[i, k])!s}"
            )
    covered = (lower <= truth) & (truth <= upper)
    print(f"\n{covered.sum()} of {covered.size} intervals hold the true value.")
    return found, truth


if __name__ == "__main__":
    main()
