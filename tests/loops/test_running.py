from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.pure.estimate import estimate_plan
from tests.reference import SEVEN, random_log, reference, reference_influence

pytestmark = pytest.mark.usefixtures("quick_compilation")

K, H, BATCH = 3, 6, 20
GAMMA = 0.9


def empty(**changes):
    return ope.Running.init(**{"candidates": K, "horizon": H, "gamma": GAMMA, "estimators": SEVEN, **changes})


def batches(episodes, scores, size=BATCH):
    for at in range(0, len(episodes.lengths), size):
        rows = slice(at, at + size)
        yield jax.tree.map(lambda x: x[rows], episodes), jax.tree.map(lambda x: x[:, rows], scores)  # noqa: B023


def fed(parts, state=None):
    state = state or empty()
    for part in parts:
        state = state.update(*part)
    return state


def log_of(seed, count=200, **options):
    return random_log(seed, count, H, K, weighted=True, **options)


def whole(episodes, scores):
    """In float64, on NumPy."""
    with np.errstate(all="ignore"):
        return estimate_plan(episodes, scores, GAMMA, empty().plan, 0.95, 1)


def assert_agree(found, expected, rtol=1e-5):
    for name in SEVEN:
        np.testing.assert_allclose(found.value[name], expected.value[name], rtol, 1e-6, err_msg=name)
        np.testing.assert_allclose(found.stderr[name], expected.stderr[name], rtol, err_msg=name)
    np.testing.assert_allclose(found.ess, expected.ess, rtol)


def test_matches_float64_loops():
    episodes, scores = log_of(0, 40)
    found = fed(batches(episodes, scores)).result()
    values, influence = reference(episodes, scores, 1, GAMMA), reference_influence(episodes, scores, 1, GAMMA)
    for name in SEVEN:
        assert found.value[name][1] == pytest.approx(values[name], rel=1e-5)
        assert found.stderr[name][1] == pytest.approx(
            np.sqrt((influence[name] ** 2).sum() * 40 / 39), rel=1e-5
        )


@given(st.integers(0, 10**6), st.floats(0.05, 0.8), st.integers(0, 10))
def test_any_split_merges_to_the_whole(seed, spread, cut):
    episodes, scores = log_of(seed, spread=spread)
    parts = list(batches(episodes, scores))
    state = fed(parts[cut:]).merge(fed(parts[:cut]))
    assert state.episodes == 200
    assert_agree(state.result(), whole(episodes, scores))


def test_is_a_scan_carry_and_stays_exact_over_many_batches():
    episodes, scores = log_of(1, 1000 * BATCH)
    stacked = jax.tree.map(lambda *x: np.stack(x), *batches(episodes, scores))
    state, _ = jax.lax.scan(lambda state, batch: (state.update(*batch), None), empty(), stacked)
    assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, empty())
    assert_agree(state.result(), whole(episodes, scores))


def test_spread_survives_a_large_mean():
    episodes, scores = log_of(2, spread=0.0)
    episodes = replace(episodes, rewards=np.float32(np.nan_to_num(episodes.rewards) + 1000).astype(float))
    episodes = replace(
        episodes, lengths=np.full(200, H), behavior_logp=np.zeros((200, H)), weights=np.ones(200)
    )
    scores = jax.tree.map(np.zeros_like, scores)
    assert_agree(fed(batches(episodes, scores)).result(), whole(episodes, scores), rtol=1e-3)


@pytest.mark.parametrize("offset", [-60.0, 60.0])
def test_weights_far_from_one_and_drifting(offset):
    episodes, scores = log_of(3)
    scores.logp[:, :, 0] += offset + np.linspace(0, 8, 200)
    assert_agree(fed(batches(episodes, scores)).result(), whole(episodes, scores), rtol=1e-4)


def test_empty_rows_zero_weights_and_unsupported_candidates():
    episodes, scores = log_of(4)
    episodes.lengths[:BATCH] = 0
    scores.logp[0, :, 0] = -np.inf
    episodes.behavior_logp[50, 0] = scores.logp[1, 50, 0] = -np.inf
    found, expected = fed(batches(episodes, scores)).result(), whole(episodes, scores)
    assert_agree(found, expected)
    assert list(found.verdict["wpdis"][::2]) == [ope.Verdict.NO_OVERLAP, ope.Verdict.UNSUPPORTED]


def test_before_any_batch_nothing_is_claimed():
    found = empty().result()
    for name in SEVEN:
        assert (found.verdict[name] >= ope.Verdict.UNRELIABLE).all() and np.isinf(found.stderr[name]).all()


def test_degrees_of_freedom_err_low():
    ratios, kinder = [], []
    for seed in range(40):
        episodes, scores = log_of(seed, spread=0.1 + seed / 50)
        found, expected = fed(batches(episodes, scores)).result(), whole(episodes, scores)
        ratios += [found.df[name] / expected.df[name] for name in SEVEN]
        kinder += [found.verdict[name] < expected.verdict[name] for name in SEVEN]
    assert 0.7 < np.median(ratios) <= 1 and np.quantile(ratios, 0.99) < 1 and np.mean(kinder) < 0.01


def test_narrow_batches_uncovered_mass_and_one_batch_with_unfinished_episodes():
    episodes, scores = random_log(5, 60, H - 2, K)
    episodes = replace(episodes, terminated=np.arange(60) % 3 > 0)
    scores = replace(scores, uncovered=np.outer([0, 0.001, 0.1], np.ones(60)))
    found, expected = empty().update(episodes, scores).result(), whole(episodes, scores)
    assert_agree(found, expected)
    assert all((found.verdict[name] == expected.verdict[name]).all() for name in SEVEN)
    assert found.verdict["wdr"][2] == ope.Verdict.UNSUPPORTED


def test_batches_too_short_to_show_the_longest_episodes_are_unreliable():
    episodes, scores = random_log(7, 60, H - 2, K, spread=0.01)
    cut = replace(episodes, terminated=episodes.lengths < H - 2)
    alone = empty().update(cut, scores)
    assert (alone.result().verdict["wpdis"] < ope.Verdict.UNRELIABLE).all()
    longer = alone.update(*log_of(8, BATCH, spread=0.01))
    assert (longer.result().verdict["wpdis"] == ope.Verdict.UNRELIABLE).all()


def test_marginal_estimators():
    episodes, scores = log_of(9)
    scores = replace(scores, log_marginal=scores.logp - episodes.behavior_logp)
    state = empty(estimators=["mis", "mdr"])
    found = fed(batches(episodes, scores), state).result()
    with np.errstate(all="ignore"):
        expected = estimate_plan(episodes, scores, GAMMA, state.plan, 0.95, 1)
    for name in ("mis", "mdr"):
        np.testing.assert_allclose(found.value[name], expected.value[name], rtol=1e-5)
        np.testing.assert_allclose(found.stderr[name], expected.stderr[name], rtol=1e-5)


def test_refusals():
    episodes, scores = log_of(6, BATCH)
    for call, message in [
        (lambda: empty(estimators=["magic"]), "'magic' tunes itself"),
        (lambda: empty(estimators=["psis"]), "'psis' tunes itself"),
        (lambda: empty(horizon=0), "horizon is 0"),
        (lambda: empty(horizon=20_000), "the limit is"),
        (lambda: empty(gamma=2), "gamma is 2"),
        (lambda: empty().update(replace(episodes, clusters=np.arange(BATCH)), scores), "clusters"),
        (lambda: empty().update(episodes, ope.Scores(scores.logp)), "needs a Q-model"),
        (lambda: empty().update(episodes, scores.map_logged(lambda x: x[:2])), "has 2 candidates"),
        (lambda: empty(horizon=H - 1).update(episodes, scores), "at most 5 steps"),
        (lambda: empty().merge(empty(gamma=0.5)), "gamma 0.5"),
    ]:
        with pytest.raises(ope.InputError, match=message):
            call()
