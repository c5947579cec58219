"""Intervals and decisions when the heavy episodes happen not to show what could happen."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ope_jax as ope
from benchmarks.coverage.development import loop_world
from benchmarks.coverage.task import bandit, coin_flips, epsilon_greedy, normal_noise, one_step, tabular
from ope_jax.inference.unseen import HEAVY_TAIL, tail_shapes
from ope_jax.worlds.catalog import coin_policy
from tests.decisions.logs import USABLE, first, misses, recommendations, summaries


def explored(actions, usual, others, count, noise=coin_flips):
    """An epsilon-greedy logger, and a candidate that moves half the rows to action 1."""
    behavior, means = epsilon_greedy([0], actions, 0.1), np.array([[usual] + [others] * (actions - 1)])
    return bandit(means, behavior, (behavior + np.eye(actions)[1])[None] / 2, count, noise)


@pytest.mark.parametrize("q", [None, "auto"])
def test_rare_failures_of_a_rare_action(q):
    task = explored(10, 0.97, 0.96, 5000)
    found = summaries(task, 40, q=q)
    assert task.truth[0] < task.logged and recommendations(found) <= 1 and misses(found, task.truth[0]) <= 2


def test_rare_clicks_of_a_rare_action_do_not_show_it_worse():
    task = explored(20, 0.01, 0.015, 20_000)
    found = summaries(task, 25, q=None)
    assert not any("Shown worse" in each["selection"]["decision"] for each in found)
    assert misses(found, task.truth[0]) <= 1


def test_a_candidate_that_reverses_the_logger():
    task = bandit(
        np.array([[0.98, 0.97]]), np.array([[0.95, 0.05]]), np.array([[[0.05, 0.95]]]), 1000, coin_flips
    )
    assert recommendations(summaries(task, 40, q=None)) == 0


def all_succeed(heavy=50):
    """The rare action's uses all succeed, and 3% of the others fail."""
    actions = (np.arange(5000) < heavy).astype(int)
    episodes = one_step(
        1.0 * (np.arange(5000) < 4850), np.where(actions, heavy / 5000, 1 - heavy / 5000), actions
    )
    return episodes, lambda shares: ope.Scores(
        jnp.log(jnp.where(actions, shares[:, None], 1 - shares[:, None]))[..., None]
    )


@pytest.mark.parametrize("heavy", [20, 50, 200])
def test_the_lower_end_is_about_the_exact_binomial_one(heavy):
    episodes, scores = all_succeed(heavy)
    found = ope.estimate(episodes, scores(np.ones(1)), gamma=1, estimators=["wpdis"])
    assert 1 - found.lower["wpdis"][0] == pytest.approx(1 - stats.beta.ppf(0.025, heavy, 1), rel=0.1)


def test_a_running_state_and_a_gradient_allow_for_it_too():
    episodes, scores = all_succeed()
    half = scores(np.array([0.5]))
    state = ope.Running.init(candidates=1, horizon=1, gamma=1, estimators=["wpdis"])
    for at in np.arange(5000).reshape(-1, 4).T:
        state = state.update(jax.tree.map(lambda x, at=at: x[at], episodes), ope.Scores(half.logp[:, at]))

    def lower(shares):
        return ope.estimate(episodes, scores(shares), gamma=1, estimators=["wpdis"]).lower["wpdis"][0]

    value, slope = jax.value_and_grad(lower)(jnp.array([0.5]))
    assert value < 0.96 and np.isfinite(slope).all() and slope[0] != 0
    assert state.result().lower["wpdis"][0] == pytest.approx(float(value), abs=1e-3)


def test_comparisons_and_contenders_allow_for_it():
    episodes, scores = all_succeed()
    report = ope.evaluate(
        episodes, scores(np.array([0.02, 0.4, 0.5])), gamma=1, names=["near", "far", "farther"]
    )
    assert len(report.to_dict()["selection"]["contenders"]) == 3
    wide, narrow = report.compare("farther", "near"), report.compare("farther", "far")
    assert wide["better"] is narrow["better"] is None
    assert narrow["lower"] == pytest.approx(wide["lower"] * 0.1 / 0.48, rel=0.1)


def test_normal_rewards_keep_the_width_of_students_interval():
    found = [
        each["candidates"][0] for each in summaries(explored(5, 0.5, 0.6, 5000, normal_noise), 15, q=None)
    ]
    assert np.median([(c["upper"] - c["lower"]) / (2 * 1.96 * c["stderr"]) for c in found]) < 1.2


@pytest.mark.parametrize("index", [1.2, 1.5])
def test_pareto_rewards_are_flagged_or_covered(index):
    def noise(rng, mean):
        return mean * (1 + rng.pareto(index, mean.shape)) * (index - 1) / index

    task = bandit(np.array([[1, 0.95]]), np.full((1, 2), 0.5), np.array([[[0.2, 0.8]]]), 2000, noise)
    found = summaries(task, 40, q=None)
    assert misses(found, task.truth[0]) <= 3 and recommendations(found) <= 2


@given(st.integers(0, 2**31), st.integers(100, 5000), st.floats(-1e3, 1e3))
def test_a_rare_outcome_of_fixed_size_is_no_heavy_tail(seed, count, size):
    rng = np.random.default_rng(seed)
    assert tail_shapes(rng.random(count) + size * (np.arange(count) < 8)).max() < HEAVY_TAIL


def test_capping_heavy_tailed_rewards_as_advised_gives_a_usable_estimate():
    rewards = np.random.default_rng(0).pareto(1.1, 3000)
    episodes, scores = (
        one_step(rewards, np.full(3000, 0.5), np.arange(3000) % 2),
        ope.Scores(np.full((1, 3000, 1), np.log(0.5))),
    )
    assert "Cap the rewards" in first(episodes, scores)["reasons"][0]
    assert (
        first(replace(episodes, rewards=episodes.rewards.clip(0, 500)), scores, reward_bounds=(0, 500))[
            "verdict"
        ]
        in USABLE
    )


def test_a_declared_loss_counts_though_the_log_lacks_it():
    def noise(rng, mean):
        return np.where(
            mean == 0.5, coin_flips(rng, mean), np.where(rng.random(mean.shape) < 1e-3, -500, 0.9)
        )

    task = bandit(np.array([[0.5, 0.3991]]), np.full((1, 2), 0.5), np.array([[[0.1, 0.9]]]), 1000, noise)
    assert recommendations(summaries(task, 10, q=None)) > 3  # nothing else could tell
    for bounds in ("reward_bounds", "return_bounds"):
        found = summaries(task, 10, q=None, **{bounds: (-500, 1)})
        assert recommendations(found) == misses(found, task.truth[0]) == 0


def test_a_final_reward_is_weighted_by_whole_episodes():
    world = loop_world(0.9, horizon=200)
    task = tabular(world, coin_policy(world, 0.5), coin_policy(world, 1)[None], 2000, lambda _, r: r, gamma=1)
    assert [each["candidates"][0]["value"] for each in summaries(task, 5, q=None)] == pytest.approx([1] * 5)


@pytest.mark.parametrize("flags", [("truncated",), ("terminated", "truncated")])
def test_episodes_truncated_at_many_lengths_were_cut(flags):
    rng = np.random.default_rng(0)
    natural, cut = rng.geometric(0.1, 4000), rng.integers(1, 40, 4000).clip(max=20)
    ends = {"terminated": natural <= cut, "truncated": natural > cut}
    logp = np.full((4000, 20), np.log(0.5))
    episodes = ope.Episodes(
        np.ones((4000, 20)), np.minimum(natural, cut), logp, **{x: ends[x] for x in flags}
    )
    found, truth = ope.evaluate(episodes, ope.Scores(logp[None]), gamma=1).to_dict(), (1 - 0.9**20) / 0.1
    assert found["candidates"][0]["verdict"] == "reliable" and not misses([found], truth)
    assert "A time limit has one length" in found["notes"][0]
    pure = ope.estimate(episodes, ope.Scores(logp[None]), gamma=1, estimators=["wpdis"])
    assert pure.value["wpdis"][0] == pytest.approx(found["candidates"][0]["value"], rel=1e-4)
