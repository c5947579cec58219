"""Exact expectations: every trajectory of a small MDP, weighted by its probability."""

from dataclasses import replace

import jax
import numpy as np
import pytest

import ope_jax as ope
from ope_jax.worlds.catalog import random_mdp, random_policy

GAMMA = 0.9
WORLD = random_mdp(0, states=2, actions=2, horizon=3, stop=0.2, noise=0)
BEHAVIOR = random_policy(WORLD, 1)
POLICIES = np.stack([random_policy(WORLD, 2), np.eye(2)[[0, 1, 0]]])
TRUTH = WORLD.values(POLICIES, GAMMA)
RIGHT_Q = WORLD.q_values(POLICIES, GAMMA)
WRONG_Q = np.random.default_rng(0).normal(size=RIGHT_Q.shape)


def trajectories(state, chance, path=()):
    if WORLD.terminal[state] or len(path) == WORLD.horizon:
        yield chance, path
        return
    for action, after in np.argwhere(WORLD.transition[state] > 0):
        step = BEHAVIOR[state, action] * WORLD.transition[state, action, after]
        yield from trajectories(
            after, chance * step, (*path, (state, action, WORLD.reward[state, action, after]))
        )


def expectations(q, believed=BEHAVIOR, cut=None):
    """Each estimator's value on the log of all trajectories. `cut`: the logger's chances of stopping early."""
    paths = [(*each, True) for s in range(2) for each in trajectories(s, WORLD.start[s])]
    if cut is not None:
        stopped = [(p * cut[t - 1], path[:t], False) for p, path, _ in paths for t in range(1, len(path))]
        paths = stopped + [(p * (1 - sum(cut[: len(path) - 1])), path, True) for p, path, _ in paths]
    chances, paths, finished = zip(*paths, strict=True)
    assert sum(chances) == pytest.approx(1)
    table = np.array([[*path, *[(0, 0, 0)] * (3 - len(path))] for path in paths])
    s, a, t = table[..., 0].astype(int), table[..., 1].astype(int), np.arange(3)
    lengths = np.array([len(path) for path in paths])
    episodes = ope.Episodes(table[..., 2], lengths, np.log(believed[s, a]), a, s, weights=np.array(chances))
    episodes = replace(episodes, terminated=np.array(finished))
    v = (POLICIES[:, None] * q).sum(-1)
    scores = replace(ope.score(episodes, ope.Tabular(POLICIES)), q=q[:, t, s, a], v=v[:, t, s])
    with jax.enable_x64():
        return jax.device_get(ope.estimate(episodes, scores, gamma=GAMMA).value)


@pytest.mark.parametrize("name", ["is", "pdis", "dr"])
def test_unbiased_with_right_weights_and_a_wrong_model(name):
    found = expectations(WRONG_Q)
    np.testing.assert_allclose(found[name], TRUTH, rtol=1e-10)
    assert np.abs(found["dm"] - TRUTH).min() > 0.1


def test_dr_is_unbiased_with_a_right_model_and_wrong_weights():
    found = expectations(RIGHT_Q, believed=random_policy(WORLD, 3))
    np.testing.assert_allclose(found["dr"], TRUTH, rtol=1e-10)
    assert np.abs(found["pdis"] - TRUTH).min() > 0.01


def test_dr_without_a_model_is_pdis():
    found = expectations(0 * RIGHT_Q, believed=random_policy(WORLD, 3))
    np.testing.assert_allclose(found["dr"], found["pdis"], rtol=1e-12)
    np.testing.assert_allclose(found["wdr"], found["wpdis"], rtol=1e-12)


def test_unfinished_episodes_leave_every_weighted_estimator_on_the_whole_value():
    found = expectations(WRONG_Q, cut=(0.3, 0.2))
    for name in ("is", "wis", "pdis", "wpdis", "dr", "wdr"):
        np.testing.assert_allclose(found[name], TRUTH, rtol=1e-10, err_msg=name)
