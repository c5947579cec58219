import itertools
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.estimators.log_weights import INFINITE, ZERO
from ope_jax.inference.distribution import return_distribution
from ope_jax.worlds import catalog
from tests.reference import random_log, reference


def test_matches_enumeration_of_a_small_mdp():
    world, exact = catalog.model_win(6), {}
    for outcomes in itertools.product([1, -1], repeat=3):
        win = 0.3 * 0.4 + 0.7 * 0.6
        total = round(sum(0.9 ** (2 * i) * r for i, r in enumerate(outcomes)), 9)
        exact[total] = np.prod([win if r == 1 else 1 - win for r in outcomes])
    support, chances = np.array(sorted(exact.items())).T
    episodes = world.sample(catalog.coin_policy(world, 0.6), 100_000, 0)
    log_weights = (np.log(np.array([0.3, 0.7])[episodes.actions]) - episodes.behavior_logp).sum(1)
    found = return_distribution(log_weights[None], (episodes.rewards @ 0.9 ** np.arange(6)).round(9))
    np.testing.assert_allclose(found.returns, support)
    assert (np.abs(found.cdf[0] - chances.cumsum()) < found.margin[0]).all() and found.margin[0] < 0.015
    assert found.variance[0] == pytest.approx(chances @ (support - chances @ support) ** 2, rel=0.02)
    assert found.quantile(0.15)[0] == support[1]
    worst = (chances[0] * support[0] + (0.15 - chances[0]) * support[1]) / 0.15
    lower, upper = found.cvar_interval(0.15)
    assert lower[0] < worst < upper[0] < lower[0] + 0.1


def test_small_case_by_hand():
    found = return_distribution(np.log([[1, 2, 3, 4]]) + 900, [5, 1, 5, 3])
    np.testing.assert_allclose(found.cdf, [[0.2, 0.6, 1]])
    assert [found.quantile(level)[0] for level in (0.2, 0.21, 0.6, 1)] == [1, 3, 3, 5]
    assert found.cvar(0.4) == pytest.approx(2)
    assert found.cdf_at(4) == pytest.approx(0.6)


@given(st.integers(0, 999))
def test_mean_is_wis_and_the_whole_cvar(seed):
    episodes, scores = random_log(seed, padding=0.0, weighted=True)
    log_weights = (scores.logp - episodes.behavior_logp).sum(-1) + np.log(episodes.weights)
    found = return_distribution(log_weights, episodes.rewards.sum(1))
    assert found.mean[1] == pytest.approx(reference(episodes, scores, 1, 1.0)["wis"])
    np.testing.assert_allclose(found.cvar(1), found.mean)
    assert (found.cvar(0.3) <= found.quantile(0.3) + 1e-12).all()


@pytest.mark.parametrize(("shift", "copies"), [(0, 1), (0.7, 1), (-0.7, 1), (0.3, 4)])
def test_band_and_intervals_cover(shift, copies):
    rng, truth, covered = np.random.default_rng(0), NormalDist(shift), []
    edge = truth.inv_cdf(0.25)
    for _ in range(150):
        returns, clusters = rng.normal(size=600).repeat(copies), np.arange(600).repeat(copies)
        found = return_distribution(shift * returns[None], returns, clusters=clusters)
        exact = np.array([truth.cdf(x) for x in found.returns])
        (low, high), (least, most) = found.quantile_interval(0.25), found.cvar_interval(0.25)
        inside = ((found.lower <= exact) & (exact <= found.upper)).all()
        covered.append(
            [inside, low[0] <= edge <= high[0], least[0] <= shift - 4 * truth.pdf(edge) <= most[0]]
        )
    assert np.mean(covered, 0).min() >= 0.92
    assert found.margin[0] < 0.2


def test_weights_that_cannot_be_trusted_give_no_band():
    log_weights = np.zeros((6, 100))
    log_weights[1, 0], log_weights[2], log_weights[3, 5], log_weights[4, 5] = 9, ZERO, INFINITE, np.nan
    found = return_distribution(log_weights, np.arange(100), verdict=np.array([0, 0, 0, 0, 0, 2]))
    verdicts = ", ".join(str(ope.Verdict(code)) for code in found.verdict)
    assert verdicts == "reliable, unreliable, no_overlap, unsupported, unsupported, unreliable"
    assert (found.lower[[1, 5]] == 0).all() and (found.upper[[1, 5]] == 1).all()
    assert found.quantile_interval(0.5)[0][1] == found.cvar_interval(0.5)[0][1] == -np.inf
    for values in (found.mean, found.quantile(0.5), found.cvar(0.5), found.cdf[:, 0], found.lower[:, 0]):
        assert np.isnan(values).tolist() == [False, False, True, True, True, False]


def test_bad_input_is_named():
    with pytest.raises(ope.InputError, match="level is 10"):
        return_distribution(np.zeros((1, 2)), [1, 2]).cvar(10)
