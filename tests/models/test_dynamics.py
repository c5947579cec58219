"""The estimate `model`, against exact values."""

from dataclasses import replace

import numpy as np
import pytest

import ope_jax as ope
from benchmarks.control.jobs import load_job
from benchmarks.control.run import outcome
from ope_jax.core.steps import pack
from ope_jax.models.actions import action_limit
from ope_jax.models.dynamics import values
from ope_jax.models.networks.soap import refreshing_scan, scale_by_soap
from ope_jax.worlds.linear import linear_policies, linear_world

WORLD = linear_world(0, horizon=25)
GAINS = WORLD.gains([0.0, 0.4, 1.0])
EPISODES = WORLD.sample(WORLD.gains([0.3])[0], 0.8, 200, 0)
TRUTH = WORLD.values(GAINS, 0, 0.95)


def evaluate(episodes=EPISODES, gains=GAINS, **options):
    return ope.evaluate(episodes, linear_policies(gains, 0), gamma=0.95, names=list("abc"), **options)


@pytest.fixture(scope="module")
def report():
    return evaluate()


def test_noisy_dynamics_give_intervals_that_hold_and_a_shortlist_but_no_recommendation(report):
    found = report.to_dict()
    for candidate, truth in zip(found["candidates"], TRUTH, strict=True):
        assert (candidate["estimator"], candidate["rests_on"]) == ("model", ["model"])
        assert candidate["lower"] < truth < candidate["upper"]
    assert found["models"]["values"]["rollouts"]["value"] == pytest.approx(list(TRUTH), abs=2)
    assert found["selection"]["ranking"] == list("cba") and found["selection"]["recommended"] is None
    assert str(report).startswith("Test online first: c") and "rollouts in fitted dynamics" in str(report)
    assert "Test online first: c" in report.to_html()


def test_a_candidate_that_leaves_the_log_is_flagged_and_moves_no_other(report):
    wild = evaluate(gains=np.stack([-8 * GAINS[2], *GAINS[1:]])).to_dict()
    first = wild["candidates"][0]
    assert first["verdict"] == "unreliable" and "unlike those in the log" in " ".join(first["reasons"])
    before, after = (each["models"]["values"]["rollouts"]["value"][1:] for each in (report.to_dict(), wild))
    assert before == pytest.approx(after, rel=1e-4)


def test_a_broken_candidate_and_a_diverged_model_spoil_nothing_else(monkeypatch):
    broken, *others = evaluate(gains=np.stack([GAINS[0] * np.nan, *GAINS[1:]])).to_dict()["candidates"]
    assert broken["verdict"] == "unsupported" and [c["value"] for c in others] == pytest.approx(
        TRUTH[1:], rel=0.1
    )
    monkeypatch.setattr(values, "_clearly_missed", lambda *_: np.nan)
    found = evaluate().to_dict()
    assert "The model of the dynamics diverged, and is left out." in found["notes"]
    assert [list(c["estimates"]["model"]["used"]) for c in found["candidates"]] == [["dm"]] * 3


def test_too_few_episodes_leave_fitted_q_and_a_note():
    found = evaluate(WORLD.sample(GAINS[1], 0.8, 25, 0), estimators=["model"]).to_dict()
    assert "No model of the dynamics was fitted: there are too few episodes or steps." in found["notes"]
    assert list(found["models"]["values"]) == ["dm"] and len(found["selection"]["ranking"]) == 3


@pytest.mark.parametrize("limit", [None, 0.6, 1.0])
def test_the_limit_of_actions_is_found(limit):
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(100, 30, 2))
    felt = actions.clip(-limit, limit) if limit else actions
    states = (np.roll(felt, 1, 1) + 0.1 * rng.normal(size=felt.shape)).cumsum(1)
    episodes = ope.Episodes(np.zeros((100, 30)), np.full(100, 30), actions=actions, observations=states)
    assert action_limit(pack(episodes)) == pytest.approx(limit, abs=0.06)


def test_soap_finds_the_principal_axes_of_the_gradients():
    rng, soap = np.random.default_rng(0), scale_by_soap()
    axes = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    gradients = np.float32(axes * [27, 9, 3, 1] @ rng.normal(size=(128, 4, 50)))
    state = refreshing_scan(
        lambda state, x: (soap.update(x, state)[1], None), soap.init(gradients[0]), gradients
    )[0]
    np.testing.assert_allclose(np.abs(axes.T @ state[1][0].basis), np.eye(4), atol=0.05)


def test_greedy_checkpoints_that_outlast_every_logged_episode(data):
    job = load_job(data / "control", "cartpole", "medium", "deterministic")
    found = outcome(job._replace(episodes=replace(job.episodes, final_observations=None)))
    assert np.abs(found["value"] - job.truth).mean() < 0.02 * np.ptp(job.truth) and found["first"] >= 6
