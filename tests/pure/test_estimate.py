"""The pure layer against float64 loops, and the properties that it promises."""

from dataclasses import replace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from tests.reference import SEVEN, random_log, reference, reference_influence

seeds = st.integers(0, 2**31)


def assert_same(left, right, tolerance=2e-5):
    for field in ("value", "stderr", "lower", "upper"):
        for name in SEVEN:
            a, b = getattr(left, field)[name], getattr(right, field)[name]
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=f"{field} {name}")


@given(seeds, st.sampled_from([0.0, 0.5, 0.99, 1.0]), st.sampled_from([np.nan, np.inf, -np.inf, 1e30]))
def test_values_match_loops_whatever_the_padding_holds(seed, gamma, padding):
    episodes, scores = random_log(seed, padding=padding, weighted=True)
    result = ope.estimate(episodes, scores, gamma=gamma)
    for name, value in reference(episodes, scores, 1, gamma).items():
        assert result.value[name][1] == pytest.approx(value, rel=2e-5, abs=2e-5), name


@pytest.mark.parametrize("horizon", [1, 129, 4200])
def test_every_form_of_prefix_sum_matches_loops(horizon):
    episodes, scores = random_log(0, count=5, horizon=horizon, candidates=1, spread=0.02)
    result = ope.estimate(episodes, scores, gamma=0.999)
    for name, value in reference(episodes, scores, 0, 0.999).items():
        assert result.value[name][0] == pytest.approx(value, rel=1e-4), name


def test_standard_errors_are_the_delta_method():
    episodes, scores = random_log(1, weighted=True)
    result = ope.estimate(episodes, scores, gamma=0.9)
    for name, phi in reference_influence(episodes, scores, 2, 0.9).items():
        assert result.stderr[name][2] == pytest.approx(np.sqrt(phi @ phi * 20 / 19), rel=1e-4), name
        assert result.df[name][2] == pytest.approx((phi @ phi) ** 2 / (phi**4).sum(), rel=1e-3), name


def test_clustered_standard_errors_sum_influence_within_clusters():
    episodes, scores = random_log(1)
    ids = 2**40 * (np.arange(20) % 5)  # all equal if cut to 32 bits
    result = ope.estimate(replace(episodes, clusters=ids), scores, gamma=0.9)
    for name, phi in reference_influence(episodes, scores, 0, 0.9).items():
        sums = phi.reshape(4, 5).sum(0)
        assert result.stderr[name][0] == pytest.approx(np.sqrt(sums @ sums * 5 / 4), rel=1e-4), name


def test_float64_when_enabled():
    episodes, scores = random_log(2)
    with jax.enable_x64():
        result = ope.estimate(episodes, scores, gamma=0.9)
    for name, value in reference(episodes, scores, 0, 0.9).items():
        assert np.asarray(result.value[name])[0] == pytest.approx(value, rel=1e-12), name


@given(seeds)
def test_order_of_episodes_is_irrelevant(seed):
    episodes, scores = random_log(seed, weighted=True)
    order = np.random.default_rng(seed).permutation(20)
    shuffled = jax.tree.map(lambda x: x[order], episodes), jax.tree.map(lambda x: x[:, order], scores)
    assert_same(ope.estimate(episodes, scores, gamma=0.9), ope.estimate(*shuffled, gamma=0.9))


def test_more_padding_and_empty_rows_change_nothing():
    episodes, scores = random_log(3, weighted=True)

    def pad(x):
        return np.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 4), (0, 9)], constant_values=np.nan)

    lengths, weights = np.pad(episodes.lengths, (0, 4)), np.pad(episodes.weights, (0, 4), constant_values=1)
    wide = ope.Episodes(pad(episodes.rewards), lengths, pad(episodes.behavior_logp), weights=weights)
    assert_same(
        ope.estimate(episodes, scores, gamma=0.9), ope.estimate(wide, jax.tree.map(pad, scores), gamma=0.9)
    )


def test_block_size_changes_nothing():
    episodes, scores = random_log(4, candidates=6)
    whole = ope.estimate(episodes, scores, gamma=0.9, block=6)
    for block in (1, 3, 4):
        assert_same(whole, ope.estimate(episodes, scores, gamma=0.9, block=block))


def test_scratch_memory_does_not_grow_with_candidates():
    def scratch(count):
        flat, cube = (jax.ShapeDtypeStruct(s, jnp.float32) for s in [(4000, 50), (count, 4000, 50)])
        episodes = ope.Episodes(flat, jax.ShapeDtypeStruct((4000,), jnp.int32), flat)
        call = jax.jit(lambda e, s: ope.estimate(e, s, gamma=0.9))
        return (
            call.lower(episodes, ope.Scores(cube, cube, cube)).compile().memory_analysis().temp_size_in_bytes
        )

    assert scratch(128) < 1.1 * scratch(4)


def test_gradients_match_finite_differences_and_ignore_padding():
    episodes, scores = random_log(5, count=8, horizon=4, candidates=2)
    scores.logp[0, 0, 0] = -np.inf
    real = np.arange(4) < episodes.lengths[:, None]
    direction = jax.tree.map(lambda x: np.random.default_rng(0).normal(size=x.shape), scores)

    def total(s):
        result = ope.estimate(episodes, s, gamma=0.9, block=1)
        return sum(result.value[name].sum() + result.stderr[name].sum() for name in SEVEN)

    with jax.enable_x64():
        gradient = jax.tree.map(np.asarray, jax.grad(total)(scores))
        up, down = (
            float(total(jax.tree.map(lambda x, d, h=h: x + h * d, scores, direction))) for h in (1e-6, -1e-6)
        )
    leaves = jax.tree.leaves(gradient)
    assert all((g[:, ~real] == 0).all() for g in leaves)
    slope = sum((g * d).sum() for g, d in zip(leaves, jax.tree.leaves(direction), strict=True))
    assert slope == pytest.approx((up - down) / 2e-6, rel=1e-5)


def test_a_hopeless_candidate_does_not_poison_gradients():
    episodes, scores = random_log(6, count=8, horizon=4)
    scores.logp[0] += 60  # `is` overflows
    scores.logp[1] = -np.inf
    gradient = jax.grad(lambda s: ope.estimate(episodes, s, gamma=0.9).value["wpdis"].sum())(scores)
    assert np.isfinite(gradient.logp).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gamma": 1.5}, "gamma is 1.5"),
        ({"estimators": ["wpids"]}, "did you mean 'wpdis'"),
        ({"estimators": ["dr"]}, "'dr' needs a Q-model"),
        ({"confidence": 95}, "confidence is 95"),
    ],
)
def test_bad_options_are_named(change, message):
    episodes, scores = random_log(0)
    with pytest.raises(ope.InputError, match=message):
        ope.estimate(episodes, ope.Scores(scores.logp), **{"gamma": 0.9, **change})


def test_bad_shapes_are_named():
    episodes, scores = random_log(0)
    with pytest.raises(ope.InputError, match=r"Scores.logp has shape \(20, 6\); expected \(1, 20, 6\)"):
        ope.estimate(episodes, ope.Scores(scores.logp[0]), gamma=0.9)
    with pytest.raises(ope.InputError, match=r"lengths has shape \(19,\)"):
        ope.estimate(replace(episodes, lengths=episodes.lengths[1:]), scores, gamma=0.9)


def test_new_values_and_discounts_are_not_traced_again():
    call = jax.jit(chex.assert_max_traces(lambda log, gamma: ope.estimate(*log, gamma=gamma), n=1))
    for seed, gamma in enumerate([0.5, 0.9]):
        log = random_log(seed)
        chex.assert_trees_all_close(
            call(log, gamma).value["wdr"][0], reference(*log, 0, gamma)["wdr"], rtol=1e-4
        )


def test_candidates_two_abreast_match_loops():
    episodes, scores = random_log(0, count=101, horizon=30, candidates=5)
    many = jax.tree.map(lambda x: np.tile(x.astype("float32"), (601, 1, 1)), scores)
    found = ope.estimate(episodes, many, gamma=0.9, estimators=["wdr"]).value["wdr"]
    np.testing.assert_allclose(
        found.reshape(601, 5), [[reference(episodes, scores, k, 0.9)["wdr"] for k in range(5)]] * 601, 1e-4
    )
