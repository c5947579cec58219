"""Comparison, selection, planning and accuracy metrics."""

import numpy as np
import pytest
from scipy import stats

import ope_jax as ope
from ope_jax.inference.selection import correlated_noise, joint_quantile


def log_of(seed, gains, count=600, size=0.2):
    """One step, two actions, each logged half the time; action 1 pays 1 more. Contexts add shared noise.

    Candidate k takes action 1 with chance 0.5 + gains[k], give or take `size` by its own independent coin.
    """
    rng = np.random.default_rng(seed)
    action = rng.random((count, 1)) < 0.5
    rewards = action + 2 * rng.normal(size=(count, 1))
    chance = 0.5 + np.array(gains)[:, None, None] + size * rng.choice([-1, 1], (len(gains), count, 1))
    return ope.Episodes(rewards, np.ones(count, int), np.log(0.5) + 0 * rewards), ope.Scores(
        np.log(np.where(action, chance, 1 - chance))
    )


def summary(*log):
    return ope.evaluate(*log, gamma=1, estimators=["wpdis"]).to_dict()


def test_equal_candidates_are_rarely_called_better_and_the_winner_is_corrected():
    found = [summary(*log_of(seed, [0] * 20)) for seed in range(100)]
    assert sum(bool(each["selection"]["better_than_logged"]) for each in found) <= 8
    assert sum("candidate 0" in each["selection"]["contenders"] for each in found) >= 92
    ends = [[c["simultaneous"] for c in each["candidates"] if c["verdict"] == "reliable"] for each in found]
    assert sum(all(e["lower"] < 0.5 < e["upper"] for e in each) for each in ends) >= 90
    luck = np.mean([max(c["value"] for c in each["candidates"]) - each["logged"]["value"] for each in found])
    left = np.mean([each["selection"]["best"]["value"] - each["logged"]["value"] for each in found])
    assert luck > 0.05 and abs(left) < luck / 5


def test_pairing_finds_a_gain_that_separate_intervals_miss():
    report = ope.evaluate(*log_of(0, [0.02, 0, -0.02], size=0), gamma=1, names=["up", "same", "down"])
    found = report.to_dict()
    assert found["candidates"][0]["lower"] < found["logged"]["value"]
    assert found["selection"]["better_than_logged"] == found["selection"]["contenders"] == ["up"]
    assert found["selection"]["recommended"] == "up"
    assert str(report).startswith(
        "Recommended: up\nShown better than the logging policy: up. The best is up."
    )
    difference = report.compare("down", "up")
    assert difference["lower"] < -0.04 < difference["upper"] < 0 and difference["better"] == "up"


@pytest.mark.parametrize("compile", [False, True])
def test_copies_of_the_logging_policy_tie(compile):
    found = ope.evaluate(*log_of(0, [0] * 50, size=0), gamma=1, compile=compile).to_dict()["selection"]
    assert found["better_than_logged"] == [] and len(found["contenders"]) == 50


def test_an_unreliable_candidate_is_never_recommended():
    episodes, scores = log_of(0, [0, 0])
    scores.logp[1, episodes.rewards.argmax()] += 8
    found = summary(episodes, scores)
    assert found["candidates"][1]["value"] > 4 and found["candidates"][1]["verdict"] == "unreliable"
    assert found["selection"]["contenders"] == ["candidate 0"] and found["selection"]["unjudged"] == [
        "candidate 1"
    ]


def test_no_usable_candidate_is_an_answer():
    report = ope.evaluate(*log_of(0, [0, 0.1], count=3), gamma=1)
    assert (
        str(report).startswith("No candidate is recommended\nThe log cannot tell")
        and report.to_dict()["selection"]["best"] is None
    )
    assert report.compare("candidate 0", "candidate 1")["value"] is None
    with pytest.raises(ope.InputError, match="did you mean 'candidate 1'"):
        report.compare("candidate 0", "candidat1")


def test_the_joint_quantile_spans_identical_to_independent():
    assert joint_quantile(correlated_noise(np.ones((30, 30)), 0), 0.95) == pytest.approx(1.96, abs=0.07)
    assert joint_quantile(correlated_noise(np.eye(30), 0), 0.95) == pytest.approx(
        stats.norm.isf((1 - 0.95 ** (1 / 30)) / 2), abs=0.07
    )


def test_planned_episodes_do_separate_two_candidates():
    plans = (
        ope.evaluate(*log_of(seed, [0.06, 0]), gamma=1).compare("candidate 0", "candidate 1")
        for seed in range(99)
    )
    plan = next(each for each in plans if each["more_episodes"] and abs(each["value"] - 0.06) < 0.005)
    again = [
        ope.evaluate(*log_of(seed, [0.06, 0], 600 + plan["more_episodes"]), gamma=1) for seed in range(40)
    ]
    assert (
        24
        <= sum(each.compare("candidate 0", "candidate 1")["better"] == "candidate 0" for each in again)
        < 40
    )


def test_planned_episodes_make_a_candidate_reliable():
    found = summary(*log_of(1, [0], count=24))["candidates"][0]
    assert found["verdict"] == "caution"
    assert (
        summary(*log_of(1, [0], count=24 + 3 * found["more_episodes"]))["candidates"][0]["verdict"]
        == "reliable"
    )


def test_accuracy_metrics():
    values, truth = np.array([3, 2, 2, 0, np.nan]), np.array([1.0, 4, 2, 0, 5])
    found = ope.accuracy(values, truth, top=2, baseline=2)
    assert found["rank_correlation"] == pytest.approx(stats.spearmanr(values[:4], truth[:4]).statistic)
    expected = {
        "rmse": 2**0.5,
        "regret": 4,
        "top_regret": 1,
        "top_worst": 1,
        "top_unsafe": 0.5,
        "top_sharpe": 2 / 1.5,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)


def test_the_order_of_candidates_changes_no_result():
    episodes, scores = log_of(0, [0, 0.05, 0.1, -0.1])
    forward, backward = (
        summary(episodes, ope.Scores(logp))["selection"]["best"] for logp in (scores.logp, scores.logp[::-1])
    )
    assert [forward[key] for key in ("value", "lower")] == pytest.approx(
        [backward[key] for key in ("value", "lower")]
    )
