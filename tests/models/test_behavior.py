from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.core.steps import pack
from ope_jax.models.calibration import Forecast, miscalibration
from ope_jax.worlds.catalog import random_mdp, random_policy
from ope_jax.worlds.linear import linear_policies, linear_world
from tests.fitting import annotated


def estimated(episodes, candidates=None):
    candidates = candidates or ope.Scores(np.zeros((1, *episodes.rewards.shape)))
    batch, remarks = annotated(replace(episodes, behavior_logp=None), candidates, q=None)
    return batch.steps, batch.scores, remarks


def verdicts(remarks):
    return [str(finding.verdict) for finding in remarks.findings]


def test_the_worked_case_without_propensities():
    episodes = ope.Episodes(
        np.array([[1.0], [1], [1], [5]]), np.ones(4, int), None, np.array([[0], [0], [0], [1]])
    )
    steps, scores, remarks = estimated(episodes, ope.ActionProbs(np.full((1, 4, 1, 2), 0.5)))
    assert np.mean(np.exp(scores.logp - steps.behavior_logp) * steps.rewards) == pytest.approx(3)
    assert verdicts(remarks) == ["caution"] and "estimated logging policy" in remarks.findings[0].reason


@pytest.mark.parametrize("kind", ["counts", "a ridge model"])
def test_discrete_propensities_are_recovered(kind):
    world = random_mdp(3, states=4, horizon=5)
    behavior = random_policy(world, 0)
    episodes = world.sample(behavior, 2000, 0)
    if kind != "counts":
        episodes = replace(episodes, observations=np.eye(5)[episodes.observations])
    steps, _, remarks = estimated(episodes)
    assert np.abs(steps.behavior_logp - episodes.behavior_logp.ravel()).mean() < 0.06
    assert verdicts(remarks) == ["caution"] and remarks.details["behavior"]["model"] == kind


def test_a_network_is_kept_where_no_linear_model_will_do():
    rng = np.random.default_rng(0)
    seen = rng.normal(size=(2000, 5, 5))
    chance = np.where(seen[..., 0] * seen[..., 1] > 0, 0.8, 0.2)
    episodes = ope.Episodes(
        np.zeros((2000, 5)), np.full(2000, 5), None, 1 * (rng.random((2000, 5)) < chance), seen
    )
    steps, _, remarks = estimated(episodes)
    assert remarks.details["behavior"]["model"] == "a network" and steps.behavior_logp.mean() > -0.6


def test_features_that_tell_nothing_are_not_memorised():
    rng = np.random.default_rng(0)
    actions, seen = rng.integers(3, size=(500, 5)), rng.normal(size=(500, 5, 5))
    episodes = ope.Episodes(np.zeros((500, 5)), np.full(500, 5), None, actions, seen)
    steps = estimated(episodes)[0]
    assert steps.behavior_logp.mean() == pytest.approx(-np.log(3), abs=0.015)


def test_densities_are_recovered_and_a_logger_without_noise_is_called_out():
    world = linear_world(1, horizon=5)
    gains = world.gains([0.8])
    episodes = world.sample(gains[0], 0.3, 2000, 0)
    steps, _, remarks = estimated(episodes, linear_policies(gains, 0.3))
    assert np.abs(steps.behavior_logp - episodes.behavior_logp.ravel()).mean() < 0.08
    assert verdicts(remarks) == ["caution"]
    remarks = estimated(world.sample(gains[0], 1e-9, 2000, 0), linear_policies(gains, 0.3))[2]
    assert any("almost no noise" in finding.reason for finding in remarks.findings)


@pytest.mark.parametrize("cause", ["the previous action", "the step"])
def test_a_logger_that_saw_more_than_the_observation_is_called_out(cause):
    rng = np.random.default_rng(0)
    hidden = {
        "the previous action": rng.integers(2, size=(400, 1)),
        "the step": np.arange(6) % 6 > 2,
    }
    actions = (rng.random((400, 6)) < 0.25 + 0.5 * hidden[cause]).astype(int)
    episodes = ope.Episodes(np.zeros((400, 6)), np.full(400, 6), None, actions)
    remarks = estimated(episodes)[2]
    assert verdicts(remarks) == ["caution", "unreliable"] and cause in remarks.findings[1].reason


@given(st.integers(0, 1000), st.integers(2, 200), st.integers(2, 12), st.integers(1, 2))
def test_true_probabilities_raise_no_alarm(seed, count, choices, parts):
    rng = np.random.default_rng(seed)
    probs = rng.dirichlet(np.full(choices, 0.5), (count * 5, parts))
    outcomes = (probs.cumsum(-1) < rng.random((count * 5, parts, 1))).sum(-1)
    steps = pack(ope.Episodes(np.zeros((count, 5)), np.full(count, 5)))
    assert not miscalibration(steps, Forecast(probs, outcomes))


def test_overconfidence_is_measured():
    rng = np.random.default_rng(0)
    steps = pack(ope.Episodes(np.zeros((4000, 1)), np.ones(4000, int)))
    forecast = Forecast(np.tile([0.9, 0.1], (4000, 1, 1)), (rng.random((4000, 1)) < 0.3).astype(int))
    assert miscalibration(steps, forecast)["its own forecasts"] == pytest.approx(0.2, abs=0.02)


def test_estimating_can_be_refused():
    episodes = ope.Episodes(np.zeros((4, 1)), np.ones(4, int), None, np.zeros((4, 1), int))
    with pytest.raises(ope.InputError, match="no propensities"):
        ope.evaluate(episodes, ope.Scores(np.zeros((1, 4, 1))), gamma=1, behavior=None)
