"""Families that were written after the rule was settled. Each takes a generator and its task's number."""

from dataclasses import replace

import numpy as np

import ope_jax as ope
from benchmarks.coverage.development import CONFOUNDING, NO_Q, STATE
from benchmarks.coverage.task import (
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
from ope_jax.worlds.tabular import TabularWorld


def _contexts(rng, states, actions, sharpness=1.0):
    """Mean rewards in [0, 1], a softmax logger, and candidates on the way to the best actions."""
    means, behavior = rng.random((states, actions)), softmax(sharpness * rng.normal(size=(states, actions)))
    return means, behavior, mixtures(behavior, np.eye(actions)[means.argmax(1)], four_shares(rng))


def returning_users(rng, number):
    """Each user has a taste of their own, and a number of visits that varies widely."""

    def cluster(rng, episodes):
        users = rng.choice(150, len(episodes.lengths), p=rng.dirichlet(np.full(150, 2)))
        return replace(
            episodes, rewards=episodes.rewards + 0.4 * rng.normal(size=(150, 1))[users], clusters=users
        )

    return bandit(
        *_contexts(rng, 4, 3), 2000, normal_noise, cluster, options=NO_Q if number else {}, normal=True
    )


def randomised_by_user(rng, number):
    """A user gets one action on all eight visits."""
    behavior, means = np.array([0.85, 0.15]), np.array([(0.93, 0.9), (0.3, 0.5)][number])
    policies = np.array([[[1 - p, p]] for p in (0.05, 0.3, 0.6, 1)])

    def draw(rng):
        actions = choose(rng, np.tile(behavior, (300, 1)))
        chances, actions = rng.beta(means[actions], 1 - means[actions]).repeat(8), actions.repeat(8)
        seen, users = np.zeros(2400, int), np.arange(300).repeat(8)
        return one_step(
            coin_flips(rng, chances), behavior[actions], actions, seen, clusters=users
        ), ope.Tabular(policies)

    return Task(policies[:, 0] @ means, behavior @ means, draw, NO_Q if number else {})


def downsampled_rows(rng, number):
    """Only one row in ten without a click is kept, with a weight of ten."""

    def thin(rng, episodes):
        clicked = episodes.rewards[:, 0] > 0
        kept = clicked | (rng.random(len(clicked)) < 0.1)
        fields = {name: x[kept] for name, x in vars(episodes).items() if x is not None}
        return ope.Episodes(**fields, weights=np.where(clicked, 1.0, 10)[kept])

    means, *policies = _contexts(rng, 3, 4)
    return bandit(0.05 * means, *policies, 12_000, coin_flips, thin, options=NO_Q if number else {})


def annealed_logger(rng, number):
    """Exploration decays from all rows to one in twenty over the course of the log."""
    means, count = rng.uniform(*((0.85, 1), (0, 0.6))[number], 6), 2000
    behavior = epsilon_greedy(0, 6, np.geomspace(1, 0.05, count)[:, None])
    policies = mixtures(behavior.mean(0)[None], np.eye(6)[[1 + means[1:].argmax()]], four_shares(rng))[:, 0]

    def draw(rng):
        actions = choose(rng, behavior)
        episodes = one_step(coin_flips(rng, means[actions]), behavior[np.arange(count), actions], actions)
        return episodes, ope.Scores(np.log(policies[:, actions, None]))

    return Task(policies @ means, behavior.mean(0) @ means, draw)


def overdispersed_counts(rng, number):
    def counts(rng, mean):
        return rng.poisson(mean * rng.gamma(0.3, 1 / 0.3, mean.shape)).astype(float)

    problem, (options, true) = random_problem(rng, (1, 4, 8)), (({}, STATE), (NO_Q, ()))[number]
    return tabular(*problem, rng.choice(SIZES[1:]), counts, options=options, true=true)


def waiting_costs(rng, number):
    """Exponential delays, on top of a large fixed cost."""
    means, *policies = _contexts(rng, 5, 4, 1.5)

    def delays(rng, mean):
        return -1000 - rng.exponential(-1000 - mean)

    return bandit(-1002 + means, *policies, rng.choice(SIZES[1:]), delays, options=NO_Q if number else {})


def star_ratings(rng, number):
    """Mostly five stars, over 200 items of very unequal popularity."""
    behavior = 1 / np.arange(1, 201)[None] ** 1.2
    behavior, means = behavior / behavior.sum(), 5 - 4 * rng.beta(1, 12, (1, 200))
    policies = mixtures(behavior, softmax(6 * means), four_shares(rng))

    def stars(rng, mean):
        return 5 - 4 * coin_flips(rng, (5 - mean) / 4)

    return bandit(means, behavior, policies, (3000, 10_000)[number], stars, options=NO_Q if number else {})


def slates(rng, number):
    """Three slots, each filled by itself from five items; a click on any one counts."""
    appeal, behavior, _ = _contexts(rng, 3, 5, 0.7)
    appeal = appeal * (0.05, 0.7)[number]
    policies = mixtures(behavior, np.eye(5)[appeal.argmax(1)], 0.8 * four_shares(rng))

    def value(policy):
        return 1 - (1 - (policy * appeal).sum(-1)).prod(-1)

    def draw(rng):
        actions, slot = choose(rng, np.broadcast_to(behavior, (3000, 3, 5))), np.arange(3)
        clicks = coin_flips(rng, appeal[slot, actions]).max(1)
        episodes = one_step(clicks, behavior[slot, actions].prod(1), actions)
        return episodes, ope.Scores(np.log(policies[:, slot, actions]).sum(-1)[..., None])

    return Task(value(policies), value(behavior), draw)


def cliff_walk(rng, number):
    """Each step costs 1. Running covers two of twelve cells, but may end in a fall that costs 30."""
    transition, reward = np.zeros((14, 2, 14)), np.full((14, 2, 14), -1.0)
    fall, cell = (0.01, 0.04)[number], np.arange(14)
    transition[cell, 0, np.minimum(cell + 1, 12)] = 1
    transition[cell, 1, np.minimum(cell + 2, 12)], transition[:, 1, 13], reward[:, :, 13] = (
        1 - fall,
        fall,
        -30,
    )
    world = TabularWorld(np.eye(14)[0], transition, reward, cell >= 12, 12)
    policies = np.stack([coin_policy(world, p) for p in (0.95, 0.7, 0.5, 0.2)])
    return tabular(world, coin_policy(world, 0.8), policies, 500, lambda _, r: r, gamma=1, true=STATE)


def survival(rng, number):
    """Each step pays 1 until the episode ends, as in CartPole."""
    world, *policies = random_problem(rng, (60,), ((0.004, 0.03)[number],), reach=0.35)
    world = replace(world, reward=np.ones_like(world.reward))
    return tabular(world, *policies, 300, lambda _, r: r, options=NO_Q)


def continuing_values(rng, number):
    world, behavior, policies = random_problem(rng, ((5, 15)[number],), (0,), reach=0.6)
    task = tabular(
        world, behavior, policies, 300, coin_flips, gamma=0.9, options={"continuing": True}, true=STATE
    )
    values = replace(world, horizon=400).values(np.concatenate([policies, behavior[None]]), 0.9)
    return replace(task, truth=values[:-1], logged=values[-1])


def limited_stock(rng, number):
    """Some actions are not on offer in each state, and the log holds the logger's whole distribution."""
    means, behavior, _ = _contexts(rng, 8, 6, 1.5)
    offered = (rng.random((8, 6)) < 0.5) | np.eye(8, 6, dtype=bool) | (np.arange(6) == 5)
    behavior = behavior * offered / (behavior * offered).sum(1, keepdims=True)
    policies = mixtures(behavior, np.eye(6)[(means * offered).argmax(1)], four_shares(rng))

    def whole(_, episodes):
        return replace(episodes, behavior_logp=None, behavior_probs=behavior[episodes.observations])

    return bandit(
        means, behavior, policies, rng.choice(SIZES[1:3]), coin_flips, whole, options=NO_Q if number else {}
    )


def strong_discount(rng, number):
    problem = random_problem(rng, (100,), (0,), reach=0.25)
    return tabular(
        *problem, 300, (coin_flips, normal_noise)[number], gamma=0.7, options=NO_Q, normal=bool(number)
    )


def many_small_groups(rng, number):
    """No propensities, and 80 groups whose outcomes go with their chance of treatment."""
    lean = rng.normal(size=(80, 1))
    behavior, means = softmax(0.5 * lean * [0, 1]), 0.5 * lean + [0, 0.2]
    policies = np.array([[[1 - p, p]] * 80 for p in (0, 0.45, 0.7, 1)])
    options = NO_Q if number else {}
    return bandit(
        means, behavior, policies, 1200, normal_noise, without_propensities, options=options, true=CONFOUNDING
    )


def refunds(rng, number):
    """The context fixes the price, so a model explains all but the rare refund."""
    prices, refunded = rng.uniform(5, 50, (6, 1)) * [1, 1.03], np.array([(0.02, 0.06), (0.03, 0.02)][number])
    behavior = epsilon_greedy(np.zeros(6, int), 2, 0.04)

    def refund(rng, episodes):
        state, action = episodes.observations, episodes.actions
        return replace(episodes, rewards=prices[state, action] * coin_flips(rng, 1 - refunded[action]))

    policies = mixtures(behavior, np.eye(2)[np.ones(6, int)], [0.05, 0.2, 0.5, 1])
    return bandit(prices * (1 - refunded), behavior, policies, 2500, lambda _, r: r, refund)


FAMILIES = dict.fromkeys(
    [
        returning_users,
        randomised_by_user,
        downsampled_rows,
        annealed_logger,
        overdispersed_counts,
        waiting_costs,
        star_ratings,
        slates,
        cliff_walk,
        survival,
        continuing_values,
        limited_stock,
        strong_discount,
        many_small_groups,
        refunds,
    ],
    2,
)
