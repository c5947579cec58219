"""Default intervals, the bootstrap and guaranteed bounds."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ope_jax as ope
from ope_jax.candidates.scores import StepScores
from ope_jax.core import budgets
from ope_jax.core.arrays import hash_ids
from ope_jax.core.steps import pack
from ope_jax.inference import bounds
from ope_jax.inference.bootstrap import bootstrap_intervals, poisson_counts
from ope_jax.inference.intervals import normal_quantile, t_quantile
from tests.evaluation.test_evaluate import batches, skewed_log
from tests.reference import SEVEN, from_ratios, random_log, reference


def first(*log, **options):
    return ope.evaluate(*log, **{"gamma": 1, **options}).to_dict()["candidates"][0]


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.999])
def test_t_quantile_matches_scipy(confidence):
    df = np.array([8, 20, 1e6])
    np.testing.assert_allclose(
        t_quantile(normal_quantile(confidence), df), stats.t.isf((1 - confidence) / 2, df), 1e-3
    )


def test_each_resample_is_renormalised():
    found = first(*from_ratios([[4], [1], [0.5], [0.5]], [[1]] * 4), bootstrap=200)["estimates"]["wis"]
    for ends in found, found["bootstrap"]["percentile"], found["bootstrap"]["bca"]:
        assert (ends["lower"], ends["upper"]) == pytest.approx((1, 1))


def test_empty_resamples_are_counted_not_taken_as_zero():
    found = first(*from_ratios([[0], [2]], [[1], [3]]), bootstrap=1000)["estimates"]["wis"]
    assert found["value"] == pytest.approx(3) == found["bootstrap"]["percentile"]["lower"]
    assert found["bootstrap"]["empty"] == pytest.approx(1000 / np.e, rel=0.15)


def test_counts_are_independent_poisson():
    counts = poisson_counts(hash_ids(np.arange(500), 0), hash_ids(np.arange(2000), 1), float)
    assert np.bincount(counts.astype(int).ravel())[:5] / counts.size == pytest.approx(
        stats.poisson.pmf(range(5), 1), abs=2e-3
    )
    assert counts.sum(1).var() == pytest.approx(2000, rel=0.2)
    assert np.abs(np.corrcoef(counts) - np.eye(500)).max() < 5.5 / np.sqrt(2000)


@pytest.mark.parametrize("compile", [False, True])
def test_bootstrap_matches_loops_over_the_same_resamples(compile):
    episodes, scores = random_log(0, 30)
    episodes = replace(episodes, clusters=np.arange(30) // 2)
    found = first(episodes, scores, gamma=0.9, bootstrap=40, compile=compile)["estimates"]
    counts = poisson_counts(hash_ids(np.arange(40), 2), hash_ids(episodes.clusters, 3), float)
    draws = [reference(episodes, scores, 0, 0.9, each) for each in counts]
    for name in SEVEN:
        expected = np.quantile([draw[name] for draw in draws], [0.025, 0.975])
        assert list(found[name]["bootstrap"]["percentile"].values()) == pytest.approx(expected, rel=1e-4), (
            name
        )


def test_bootstrap_ignores_batching(monkeypatch):
    log = skewed_log(0, ["weights", "unfinished"])
    whole = first(*log, bootstrap=50)["estimates"]["wdr"]["bootstrap"]["bca"]
    monkeypatch.setattr(budgets, "RESAMPLE_PASS_CELLS", 1)
    assert first(batches(*log, 70), bootstrap=50)["estimates"]["wdr"]["bootstrap"]["bca"] == pytest.approx(
        whole
    )


def test_bca_matches_scipy():
    x = np.random.default_rng(0).lognormal(size=60)
    theirs = stats.bootstrap((x,), np.mean, n_resamples=4000, rng=np.random.default_rng(0))
    phi = x - x.mean()
    ours = bootstrap_intervals(
        theirs.bootstrap_distribution, x.mean(), (phi**3).sum() / (phi @ phi) ** 1.5, 0.95
    )
    assert ours.bca == pytest.approx(tuple(theirs.confidence_interval), rel=1e-3)


def bandit(seed, count, low=-5.0):
    """Returns of `low` or -1; the candidate's value is -1 + 0.26 (low + 1)."""
    rng = np.random.default_rng(seed)
    action = rng.random((count, 1)) < 0.5
    rewards = np.where(rng.random((count, 1)) < np.where(action, 0.2, 0.5), low, -1.0)
    return ope.Episodes(rewards, np.ones(count, int), np.log(0.5) + 0 * rewards), ope.Scores(
        np.log(np.where(action, 0.8, 0.2))[None]
    )


def test_bounds_hold_and_shrink_with_negative_returns():
    found = [first(*bandit(0, count), reward_bounds=(-5, -1))["guaranteed"] for count in (1, 30, 1000, 30000)]
    for ends in (found, *([each[method] for each in found] for method in ("bernstein", "hoeffding"))):
        assert all(-5 <= each["lower"] <= -2.04 <= each["upper"] <= -1 for each in ends)
        assert (np.diff([each["upper"] - each["lower"] for each in ends]) <= 0).all()
    assert found[-1]["upper"] - found[-1]["lower"] < 0.12


def test_bounds_ignore_order_and_batching():
    episodes, scores = bandit(1, 400)
    order = np.argsort(episodes.rewards[:, 0])
    ordered = replace(episodes, rewards=episodes.rewards[order]), ope.Scores(scores.logp[:, order])
    a, b = (
        first(*log, return_bounds=(-5, 0))["guaranteed"]
        for log in [(episodes, scores), (batches(*ordered, 90),)]
    )
    assert (a["lower"], a["upper"]) == pytest.approx((b["lower"], b["upper"]))


@given(st.integers(0, 2**31), st.integers(20, 400), st.floats(0.01, 3))
def test_betting_from_histograms_is_the_exact_bound_or_just_below(seed, count, spread):
    rng = np.random.default_rng(seed)
    log_weight, returns = spread * rng.normal(size=count) - spread**2 / 2, rng.random(count)
    counts = bounds.histograms(log_weight[None], returns, (0, 1e3))
    bound = bounds.guaranteed(counts, count, (0, 1e3), 0.9)["betting"][0, 0]
    stakes = np.append(0.7 / 2.0 ** np.arange(int(np.log2(count) / 2) + 3), 0.95)[:, None]

    def wealth(mean):
        return (1 - stakes + stakes * np.exp(log_weight) * returns / mean).prod(1).mean()

    assert wealth(bound) >= 20 > wealth(1.03 * bound)


def test_bounds_allow_for_a_loss_that_the_log_never_shows():
    found = first(*bandit(0, 200, low=-1.0), reward_bounds=(-1000, -1))
    assert found["verdict"] == "caution" and "Every logged reward is -1" in found["reasons"][0]
    assert found["lower"] < -1 - 999 * 3 / 200
    assert found["guaranteed"]["lower"] < -1 - 999 * 3 / 200  # the rule of three


def test_bounds_are_refused_or_withheld_where_they_would_not_hold():
    episodes, scores = bandit(0, 50)
    with pytest.raises(ope.InputError, match=r"the reward is -5.0 at episode \d+, step 0.*promise \[-2, 0\]"):
        first(episodes, scores, reward_bounds=(-2, 0))
    with pytest.raises(ope.InputError, match=r"the discounted return is -5.0 at episode"):
        first(episodes, scores, return_bounds=(-2, 0))
    with pytest.raises(ope.InputError, match="low < high"):
        first(episodes, scores, reward_bounds=(0, -5))
    report = ope.evaluate(
        replace(episodes, clusters=np.arange(50) // 5), scores, gamma=1, reward_bounds=(-5, 0)
    )
    assert "guaranteed" not in report.to_dict()["candidates"][0] and "the rows are clustered" in str(report)


def test_one_episode_has_no_interval():
    found = first(*from_ratios([[1]], [[2]]), bootstrap=20)
    assert (found["value"], found["lower"], found["upper"], found["verdict"]) == (2, None, None, "unreliable")


@pytest.mark.parametrize("confidence", [0, 1, 95, np.nan])
def test_confidence_outside_the_unit_interval_is_refused(confidence):
    with pytest.raises(ope.InputError, match="confidence is"):
        first(*bandit(0, 5), confidence=confidence)


def test_bounds_do_not_assume_a_time_limit_that_the_log_does_not_show():
    episodes, scores = from_ratios([[1], [1, 1], [1, 1, 1]], [[1], [1, 0], [1, 1, 1]])
    log = ope.Log(pack(episodes), StepScores(np.zeros((1, 6))))
    assert first(episodes, scores, reward_bounds=(0, 1))["guaranteed"]["upper"] <= 3  # the padded horizon
    assert first(log, gamma=0.9, reward_bounds=(0, 1))["guaranteed"]["upper"] > 5
    assert first(log, reward_bounds=(0, 1))["guaranteed"]["upper"] is None
    assert first(log, reward_bounds=(-1, 1))["guaranteed"]["lower"] is None
