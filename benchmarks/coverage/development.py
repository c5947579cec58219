"""The families of settings on which the rule was chosen. Each takes a generator and its task's number."""

from dataclasses import replace
from functools import cache

import numpy as np
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

import ope_jax as ope
from benchmarks.coverage.task import (
    GAMMA,
    SIZES,
    Task,
    bandit,
    choose,
    coin_flips,
    epsilon_greedy,
    four_shares,
    normal_noise,
    one_step,
    random_problem,
    softmax,
    tabular,
    without_propensities,
)
from ope_jax.worlds.catalog import coin_policy, mixtures
from ope_jax.worlds.linear import linear_policies, linear_world
from ope_jax.worlds.tabular import TabularWorld

NO_Q = {"q": None}
STATE, CONFOUNDING = ("complete_state",), ("no_confounding",)


def dense_rewards(rng, _):
    options = NO_Q | {"reward_bounds": (0, 1)}
    return tabular(*random_problem(rng), rng.choice(SIZES), coin_flips, options=options)


def sparse_rewards(rng, _):
    world, *policies = random_problem(rng, (3, 5, 10, 20), (0.2,))
    world = replace(world, reward=world.reward * world.terminal)
    return tabular(world, *policies, rng.choice(SIZES), coin_flips, options=NO_Q)


def rare_rewards(rng, number):
    world, *policies = random_problem(rng)
    world = replace(world, reward=world.reward * (0.003, 0.01, 0.05)[number % 3])
    return tabular(world, *policies, rng.choice(SIZES), coin_flips, options=NO_Q)


def lognormal_rewards(rng, number):
    tail = (1.0, 1.5, 2.0)[number % 3]

    def noise(rng, mean):
        return mean * rng.lognormal(-(tail**2) / 2, tail, mean.shape)

    return tabular(*random_problem(rng), rng.choice(SIZES), noise, options=NO_Q)


def pareto_rewards(rng, number):
    """Only the first action's reward is heavy-tailed; in every other task it is a loss."""
    index, sign = (1.2, 1.5, 2.5)[number % 3], (1, -1)[number % 2]

    def noise(rng, mean):
        tail = (1 + rng.pareto(index, mean.shape)) * (index - 1) / index
        return np.where(np.abs(mean) == 1, mean * tail, mean + 0.2 * rng.normal(size=mean.shape))

    policies = np.array([[[p, 1 - p]] for p in (0.1, 0.4, 0.7, 0.95)])
    means, behavior = sign * np.array([[1, 0.85]]), np.full((1, 2), 0.5)
    return bandit(means, behavior, policies, rng.choice(SIZES[1:]), noise, options=NO_Q)


def normal_rewards(rng, number):
    options = NO_Q if number % 2 else {}
    task = tabular(*random_problem(rng), rng.choice(SIZES), normal_noise, options=options, normal=True)
    return replace(task, true=() if options else STATE)


def deterministic_candidates(rng, _):
    world, behavior, policies = random_problem(rng, (1, 2, 3, 5))
    policies = np.eye(behavior.shape[1])[policies.argmax(-1)]
    return tabular(world, behavior, policies, rng.choice(SIZES), coin_flips, options=NO_Q)


def continuous_actions(rng, _):
    world = linear_world(int(rng.integers(2**30)), horizon=int(rng.choice([1, 3, 5, 10])))
    gains, count = world.gains(np.append(0.3 + 0.4 * four_shares(rng), 0.3)), rng.choice(SIZES)

    def draw(rng):
        episodes = world.sample(gains[-1], 1.0, count, rng)
        gap = episodes.actions - np.einsum("kds,nhs->knhd", gains[:-1], episodes.observations)
        return episodes, ope.Scores((-0.5 * gap**2 - np.log(np.sqrt(2 * np.pi))).sum(-1))

    values = world.values(gains, 1.0, GAMMA)
    return Task(values[:-1], values[-1], draw, {"gamma": GAMMA})


def counted_q(rng, _):
    return tabular(*random_problem(rng), rng.choice(SIZES), coin_flips, true=STATE)


def counted_propensities(rng, number):
    options, true = (NO_Q, CONFOUNDING) if number % 2 else ({}, STATE + CONFOUNDING)
    problem = random_problem(rng, (1, 3, 5, 10))
    return tabular(*problem, rng.choice(SIZES), coin_flips, without_propensities, options=options, true=true)


def long_horizons(rng, number):
    problem = random_problem(rng, (50, 100), (0, 0.02), reach=0.3)
    noise = (normal_noise, coin_flips)[number % 2]
    return tabular(*problem, rng.choice(SIZES[:3]), noise, options=NO_Q, normal=noise is normal_noise)


def long_horizons_with_q(rng, _):
    return tabular(*random_problem(rng, (50, 100), (0, 0.02)), rng.choice(SIZES[:2]), coin_flips, true=STATE)


def _explored(rng, usual, spread, noise, options):
    """An epsilon-greedy logger, and candidates that move rows to an action that it rarely takes."""
    states, actions = int(rng.choice([1, 1, 5])), int(rng.choice([2, 5, 10, 20]))
    epsilon, uses = rng.choice([0.05, 0.1, 0.2]), rng.choice([15, 30, 60, 150])
    behavior = epsilon_greedy(np.zeros(states, int), actions, epsilon)
    means = (usual + spread * rng.uniform(-1, 1, (states, actions))).clip(0.001, 0.999)
    policies = mixtures(behavior, np.eye(actions)[np.ones(states, int)], [0.05, 0.2, 0.5, 1])
    count = min(int(uses * actions / epsilon), 20_000)
    return bandit(means, behavior, policies, count, noise, options=options, normal=noise is normal_noise)


def epsilon_greedy_successes(rng, number):
    usual, spread = ((0.96, 0.03), (0.9, 0.08), (0.6, 0.3))[number % 3]
    return _explored(rng, usual, spread, coin_flips, NO_Q if number % 2 else {})


def epsilon_greedy_clicks(rng, number):
    usual = (0.01, 0.03, 0.1)[number % 3]
    return _explored(rng, usual, 0.8 * usual, coin_flips, {} if number % 2 else NO_Q)


def epsilon_greedy_revenue(rng, number):
    def revenue(rng, mean):
        return coin_flips(rng, mean) * rng.lognormal(-0.5, 1, mean.shape)

    usual = (0.03, 0.1, 0.3)[number % 3]
    return _explored(rng, usual, 0.8 * usual, revenue, NO_Q if number % 2 else {})


def epsilon_greedy_normal(rng, number):
    return _explored(rng, 0.5, 0.45, normal_noise, {} if number % 2 else NO_Q)


def epsilon_greedy_episodes(rng, number):
    world, behavior, _ = random_problem(rng, (2, 3, 5, 10))
    states, actions = behavior.shape
    world = replace(world, reward=(0.05 * world.reward, 1 - 0.05 * world.reward, world.reward)[number % 3])
    behavior = epsilon_greedy(behavior.argmax(1), actions, 0.2)
    policies = mixtures(behavior, np.eye(actions)[rng.integers(actions, size=states)], [0.03, 0.1, 0.3, 0.6])
    options, true = (NO_Q, ()) if number % 2 else ({}, STATE)
    return tabular(world, behavior, policies, rng.choice(SIZES[1:]), coin_flips, options=options, true=true)


@cache
def _labelled(number):
    load = (datasets.load_digits, datasets.load_breast_cancer, datasets.load_wine, datasets.load_iris)
    features, labels = load[number % 4](return_X_y=True)
    return scale(features).astype(np.float32), labels


def classification(rng, number, network=False):
    """A classifier trained on few examples logs its guesses; it earns 1 for the right label."""
    features, labels = _labelled(number)
    classes = labels.max() + 1

    def guesses(each):
        rows = np.concatenate([rng.choice(np.flatnonzero(labels == c), each) for c in range(classes)])
        return LogisticRegression().fit(features[rows], labels[rows]).predict(features)

    behavior = epsilon_greedy(guesses(3), classes, rng.choice([0.05, 0.2]))
    policies = np.stack(
        [epsilon_greedy(guesses(n), classes, e) for n, e in ((1, 0), (3, 0.1), (10, 0), (40, 0))]
    )
    count = rng.choice(SIZES[1:])

    def draw(rng):
        rows = rng.integers(len(labels), size=count)
        actions = choose(rng, behavior[rows])
        seen = features[rows] if network else None
        episodes = one_step(1.0 * (actions == labels[rows]), behavior[rows, actions], actions, seen)
        return episodes, ope.ActionProbs(policies[:, rows, None])

    right = np.arange(len(labels)), labels
    return Task(policies[:, *right].mean(1), behavior[right].mean(), draw, network=network)


def streak_world(length, horizon, seen):
    """Action 1 pays 0.3, but costs 2 from the `length`-th in a row."""
    transition, reward = np.zeros((2, length, 2, length))
    transition[:, 0, 0] = transition[np.arange(length), 1, np.minimum(np.arange(length) + 1, length - 1)] = 1
    reward[:-1, 1], reward[-1, 1] = 0.3, -2
    observed = None if seen else np.zeros(length, int)
    return TabularWorld(np.eye(length)[0], transition, reward, np.zeros(length, bool), horizon, 0, observed)


def hidden_state(rng, number):
    world = streak_world((6, 9, 12)[number % 3], 50, seen=False)
    policies = np.stack([coin_policy(world, 1 - p) for p in (0.55, 0.65, 0.8, 0.95)])
    return tabular(world, coin_policy(world, 0.5), policies, 300, lambda _, r: r, gamma=1, false=STATE)


def unreached_states(rng, number):
    world = streak_world((8, 12, 20)[number % 3], 50, seen=True)
    policies = np.stack([coin_policy(world, 1 - p) for p in (0.55, 0.65, 0.8, 0.9)])
    return tabular(world, coin_policy(world, 0.5), policies, 300, normal_noise, gamma=1, true=STATE)


def declared_rare_loss(rng, number):
    chance, loss = ((1e-3, 500), (5e-3, 60), (1e-2, 10))[number % 3]

    def noise(rng, mean):
        return np.where(
            mean == 0.5, coin_flips(rng, mean), np.where(rng.random(mean.shape) < chance, -loss, 0.75)
        )

    policies = np.array([[[1 - p, p]] for p in (0.2, 0.6, 0.8, 1)])
    means, options = np.array([[0.5, 0.75 - chance * (loss + 0.75)]]), NO_Q | {"reward_bounds": (-loss, 1)}
    return bandit(means, np.full((1, 2), 0.5), policies, 1000, noise, options=options)


def unlogged_actions(rng, number):
    """The last action is ruinous, and never logged: anywhere, or in the first state, or with no propensities."""
    means = np.column_stack([rng.random((6, 2)), np.full(6, -5.0)])
    behavior = softmax(0.5 * rng.normal(size=(6, 3)))
    barred = slice(1 if number % 3 else None)
    means[barred.stop or 6 :, 2], behavior[barred, 2] = 0.5, 0
    behavior /= behavior.sum(1, keepdims=True)
    greedy = mixtures(behavior, np.eye(3)[means.argmax(1)], [0.5])[0]
    policies = mixtures(greedy, np.eye(3)[np.full(6, 2)], [0, 0.02, 0.1, 0.5])
    change, true = (without_propensities, CONFOUNDING) if number % 3 == 2 else (None, ())
    return bandit(means, behavior, policies, 3000, normal_noise, change, true=true)


def wrong_propensities(rng, number):
    """The usual action's propensity is misstated, all are called equal, or all are merely rounded."""
    behavior = epsilon_greedy(rng.integers(3, size=4), 3, (0.15, 0.3, 0.5)[number % 3])
    stated = (epsilon_greedy(behavior.argmax(1), 3, 0.3), np.full((4, 3), 1 / 3), behavior.round(2))[
        number % 3
    ]

    def change(_, episodes):
        return replace(episodes, behavior_logp=np.log(stated)[episodes.observations, episodes.actions])

    policies = mixtures(
        stated / stated.sum(1, keepdims=True), softmax(rng.normal(size=(4, 3))), [0, 0.1, 0.5, 1]
    )
    return bandit(rng.random((4, 3)), behavior, policies, 3000, coin_flips, change, options=NO_Q)


def hidden_confounder(rng, _):
    """The logger favours action 1 where an unseen feature raises the reward; action 1 itself does harm."""
    lean, count = rng.uniform(0.1, 0.3), rng.choice(SIZES[1:])
    chances = np.array([0.1, 0.6, 0.8, 1])

    def draw(rng):
        hidden = rng.random(count) < 0.5
        actions = (rng.random(count) < np.where(hidden, 0.5 + lean, 0.5 - lean)).astype(int)
        episodes = one_step(
            normal_noise(rng, hidden - 0.1 * actions), None, actions, rng.integers(3, size=count)
        )
        return episodes, ope.Tabular(np.array([[[1 - p, p]] * 3 for p in chances]))

    return Task(0.5 - 0.1 * chances, 0.45, draw, false=CONFOUNDING)


def cut_episodes(rng, number):
    """The logger stops at random, and flags those episodes as truncated."""

    def cut(rng, episodes):
        lengths = np.minimum(episodes.lengths, rng.geometric(0.05, len(episodes.lengths)))
        early = lengths < episodes.lengths
        flags = {"terminated": episodes.terminated & ~early, "truncated": episodes.truncated | early}
        return replace(episodes, lengths=lengths, final_observations=None, **flags)

    options, true = (NO_Q, ()) if number % 2 else ({}, STATE)
    problem = random_problem(rng, (10, 20), (0.1,), reach=0.5)
    return tabular(*problem, rng.choice(SIZES[1:3]), coin_flips, cut, options=options, true=true)


def loop_world(stay, horizon=60):
    """Sutton & Barto's Example 5.5: action 0 loops or ends with reward 1, and action 1 ends with none."""
    transition, reward = np.zeros((2, 2, 2, 2))
    transition[:, 0], transition[:, 1, 1], reward[0, 0, 1] = [stay, 1 - stay], 1, 1
    return TabularWorld(np.eye(2)[0], transition, reward, np.arange(2) == 1, horizon)


def final_reward(rng, number):
    world = loop_world((0.9, 0.7, 0.5)[number % 3])
    policies = np.stack([coin_policy(world, p) for p in (0.55, 0.7, 0.9, 1)])
    count = rng.choice(SIZES[1:])
    return tabular(world, coin_policy(world, 0.5), policies, count, lambda _, r: r, gamma=1, options=NO_Q)


def network_classification(rng, number):
    return classification(rng, number, network=True)


def network_control(rng, number):
    world = linear_world(int(rng.integers(2**30)), horizon=(5, 30)[number % 2])
    gains = world.gains(np.array([0.2, 0.4, 0.6, 1, 0.3]))
    values, candidates = world.values(gains, 0.7, GAMMA), linear_policies(gains[:-1], 0.7)

    def draw(rng):
        return world.sample(gains[-1], 0.7, 300, rng), candidates

    return Task(values[:-1], values[-1], draw, {"gamma": GAMMA}, true=STATE, network=True)


def network_propensities(rng, number):
    """A treatment whose chance, and whose effect, follow the features. No propensity is logged."""
    size, count = (5, 20)[number % 2], (2000, 800)[number % 2]
    lean, outcome, effect = rng.normal(size=(3, size)) / np.sqrt(size)

    def world(features):
        gain = 0.2 + 0.5 * features @ effect
        treats = np.stack([np.ones_like(gain), np.full_like(gain, 0.1), gain > 0, gain < 0.2])
        return 1 / (1 + np.exp(0.5 - features @ lean)), features @ (outcome + lean), gain, treats

    def draw(rng):
        features = rng.normal(size=(count, size))
        chance, base, gain, treats = world(features)
        actions = (rng.random(count) < chance).astype(int)
        episodes = one_step(normal_noise(rng, base + gain * actions), None, actions, features)
        return episodes, ope.ActionProbs(np.stack([1 - treats, treats], -1)[:, :, None])

    chance, _, gain, treats = world(rng.normal(size=(10**6, size)))
    options = NO_Q if number % 4 > 1 else {}
    return Task((treats * gain).mean(1), (chance * gain).mean(), draw, options, CONFOUNDING, network=True)


def network_nonlinear(rng, number):
    """The better of two actions depends on a product of features. One task logs no propensities."""
    thresholds = np.array([-1, 0, 0.5, 3])

    def world(x):
        product = x[:, 0] * x[:, 1]
        chance = 0.15 + 0.6 * (x[:, 2] ** 2 > 1)
        means = 0.3 + 0.3 * (x[:, 2:3] ** 2 > 1) + 0.25 * np.tanh(product)[:, None] * [0, 1]
        return chance, means, (product > thresholds[:, None]).astype(float)

    def draw(rng):
        x = rng.normal(size=(3000, 4))
        chance, means, treats = world(x)
        actions = coin_flips(rng, chance).astype(int)
        stated = None if number else np.where(actions, chance, 1 - chance)
        episodes = one_step(coin_flips(rng, means[np.arange(3000), actions]), stated, actions, x)
        return episodes, ope.ActionProbs(np.stack([1 - treats, treats], -1)[:, :, None])

    chance, means, treats = world(rng.normal(size=(10**6, 4)))
    values = means[:, 0].mean() + np.vstack([treats, chance]) @ (means[:, 1] - means[:, 0]) / 10**6
    return Task(values[:-1], values[-1], draw, true=CONFOUNDING * number, network=True)


# How many tasks of each.
FAMILIES = {
    dense_rewards: 3,
    sparse_rewards: 3,
    rare_rewards: 3,
    lognormal_rewards: 6,
    pareto_rewards: 6,
    normal_rewards: 6,
    deterministic_candidates: 3,
    continuous_actions: 3,
    counted_q: 3,
    counted_propensities: 4,
    long_horizons: 4,
    long_horizons_with_q: 2,
    epsilon_greedy_successes: 6,
    epsilon_greedy_clicks: 6,
    epsilon_greedy_revenue: 6,
    epsilon_greedy_normal: 4,
    epsilon_greedy_episodes: 6,
    classification: 4,
    hidden_state: 3,
    unreached_states: 3,
    declared_rare_loss: 3,
    unlogged_actions: 3,
    wrong_propensities: 3,
    hidden_confounder: 2,
    cut_episodes: 2,
    final_reward: 3,
    network_classification: 2,
    network_control: 2,
    network_propensities: 4,
    network_nonlinear: 2,
}
