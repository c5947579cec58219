"""What every estimator in the registry must do."""

from dataclasses import replace

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.estimators.auxiliary import AUXILIARY
from ope_jax.estimators.plan import Plan
from ope_jax.estimators.registry import ESTIMATORS, NEEDS
from tests.estimators.samples import NAMES, assert_same, in_numpy, log_with_ratios, seeds
from tests.reference import random_log


@given(seeds)
def test_order_padding_and_empty_rows_are_irrelevant(seed):
    episodes, scores = log_with_ratios(seed, count=150)
    order = np.random.default_rng(seed).permutation(150)

    def moved(x):
        return np.pad(x[..., order, :], [(0, 0)] * (x.ndim - 2) + [(0, 40), (0, 3)], constant_values=np.inf)

    episodes = replace(episodes, behavior_logp=0 * episodes.behavior_logp)
    scores = replace(scores, logp=(scores.logp + 1).round() / 2)  # many equal weights
    other = ope.Episodes(
        moved(episodes.rewards), np.pad(episodes.lengths[order], (0, 40)), moved(episodes.behavior_logp)
    )
    with np.errstate(invalid="ignore"):
        assert_same(in_numpy(episodes, scores), in_numpy(other, jax.tree.map(moved, scores)), 1e-7)


@given(seeds, st.sampled_from([1e-6, -3.0, 1e6]))
def test_values_scale_with_rewards(seed, factor):
    episodes, scores = log_with_ratios(seed)
    plain = in_numpy(episodes, scores).value
    assert np.isfinite(list(plain.values())).all()
    scaled = (
        replace(episodes, rewards=factor * episodes.rewards),
        replace(scores, q=factor * scores.q, v=factor * scores.v),
    )
    for name, value in in_numpy(*scaled).value.items():
        np.testing.assert_allclose(value / factor, plain[name], 1e-6, err_msg=name)


def test_the_logging_policy_gets_its_mean_return():
    episodes, scores = random_log(0, count=200, padding=0.0, spread=0)
    zero = np.zeros_like(scores.logp)
    for name, value in in_numpy(
        episodes, ope.Scores(scores.logp, zero, zero, log_marginal=zero), 1.0
    ).value.items():
        expected = episodes.rewards.sum(1).mean() * ("behavior_logp" in ESTIMATORS[name].needs)  # Q is 0
        np.testing.assert_allclose(value, expected, 0.05 if name == "magic" else 1e-9)


def test_true_ratios_give_the_weighted_estimates_also_with_unfinished_episodes():
    episodes, scores = random_log(0, count=80, weighted=True)
    episodes = replace(episodes, terminated=np.arange(80) % 3 > 0)
    scores = replace(scores, log_marginal=(scores.logp - episodes.behavior_logp).cumsum(-1))
    found = in_numpy(episodes, scores, names=["mis", "mdr", "auto", "wpdis", "wdr"]).value
    np.testing.assert_allclose(
        [found["mis"], found["mdr"], found["auto"]], [found["wpdis"], *[found["wdr"]] * 2]
    )


def test_compiled_float32_agrees_and_hopeless_candidates_stay_apart():
    episodes, scores = log_with_ratios(3, candidates=6, weighted=True)
    episodes.behavior_logp[0, 0] = scores.logp[:5, 0, 0] = scores.log_marginal[:5, 0, 0] = -np.inf
    scores.logp[2] += 40
    scores.logp[3] = scores.log_marginal[3] = -np.inf
    scores.logp[4, 1, 0] = np.nan
    found = jax.device_get(ope.estimate(episodes, scores, gamma=0.9, estimators=NAMES))
    exact = in_numpy(episodes, jax.tree.map(lambda x: x[:2], scores))
    assert_same(jax.tree.map(lambda x: x[:2], found), exact, 1e-3)
    for name in NAMES:
        components = ESTIMATORS[name].components
        if name == "dm" or not all(part.normalised for each in components[:1] for part in each.parts):
            continue  # it has no weights, or they overflow
        assert np.isfinite(found.value[name][2]) and np.isnan(found.value[name][4:]).all(), name
        assert found.verdict[name][3] == ope.Verdict.NO_OVERLAP, name
        assert found.verdict[name][5] == ope.Verdict.UNSUPPORTED, name


def test_gradients_are_finite_and_ignore_padding():
    episodes, scores = log_with_ratios(4, count=30, horizon=3, candidates=1)
    scores.logp[0, 0, 0] = scores.log_marginal[0, 0, 0] = -np.inf

    def total(s):
        return sum(ope.estimate(episodes, s, gamma=0.9, estimators=NAMES).value.values())[0]

    for leaf in jax.tree.leaves(jax.device_get(jax.jit(jax.grad(total))(scores))):
        assert np.isfinite(leaf).all() and leaf.any() and not leaf[np.isnan(scores.q)].any()


def test_a_name_means_one_thing():
    parts = Plan(tuple(ESTIMATORS.values()), frozenset(NEEDS), AUXILIARY).parts
    for kind in {part.weights for part in parts}, {part.term for part in parts}:
        names = [each.name for each in kind]
        assert not {name for name in names if names.count(name) > 1}
