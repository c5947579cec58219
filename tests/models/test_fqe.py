"""Most tests share one shape (one input, two candidates, two actions), and so one compilation."""

from dataclasses import replace

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.candidates.action_basis import ActionBasis
from ope_jax.core import budgets
from ope_jax.core.steps import pack
from ope_jax.models.features import StateCoder, time_features
from ope_jax.models.returns import to_go
from ope_jax.worlds.catalog import random_mdp, random_policy
from ope_jax.worlds.linear import linear_policies, linear_world
from tests.fitting import annotated


def by_state(log_probs, seen):
    return log_probs[(seen[:, 0] > 0.5).astype(int)]


def policies(*tables):
    """Each table is [2 states, 2 actions], or one row for both."""
    with np.errstate(divide="ignore"):
        return ope.Policies(by_state, np.log([np.broadcast_to(table, (2, 2)) for table in tables]))


def coin_log(states, pay, count=64, **ends):
    """Fair coin flips through fixed `states`, paying `pay[state][action]`."""
    actions = np.random.default_rng(0).integers(2, size=(count, len(states)))
    states = np.broadcast_to(states, actions.shape)
    ends = {name: np.full(count, flag) for name, flag in ends.items()}
    return ope.Episodes(
        rewards=np.array(pay, float)[states, actions],
        lengths=np.full(count, states.shape[1]),
        behavior_logp=np.full(actions.shape, np.log(0.5)),
        actions=actions,
        observations=states[..., None].astype(float),
        final_observations=np.zeros((count, 1)),
        **ends,
    )


TWO = policies([0.7, 0.3], [0.0, 1.0])


def test_the_next_action_comes_from_the_next_state():
    model = ope.fit_q(coin_log([0, 1], [[0, 0], [1, 10]]), policies(np.eye(2), 1 - np.eye(2)), gamma=0.9)
    assert model.values == pytest.approx([9, 0.9], abs=0.05)
    assert not model.findings


@pytest.mark.parametrize("training", [None, ope.Training()])
def test_v_is_the_expectation_over_the_candidate(training):
    model = ope.fit_q(coin_log([0], [[0, 1]]), TWO, gamma=1, training=training)
    assert model.values == pytest.approx([0.3, 1], abs=0.01)


@pytest.mark.parametrize(
    ("terminated", "continuing", "steps", "value"),
    [(False, False, 5, 4.0951), (False, True, 5, 10), (True, True, 1, 1)],
)
def test_ends_of_episodes(terminated, continuing, steps, value):
    episodes = coin_log([0] * steps, [[0, 1]], terminated=terminated, truncated=True)
    model = ope.fit_q(episodes, TWO, gamma=0.9, continuing=continuing)
    assert model.values == pytest.approx([0.3 * value, value], rel=0.02)
    result = ope.estimate(episodes, model.score(episodes, TWO), gamma=0.9)
    assert result.value["dr"] == pytest.approx([0.3 * value, value], rel=0.02)


def test_episodes_that_the_logger_left_unfinished_do_not_count_as_over():
    episodes = coin_log([0] * 4, [[1, 1]], count=200)
    cut = np.arange(200) % 4 < 2
    episodes = replace(episodes, lengths=np.where(cut, 2, 4), terminated=~cut, truncated=np.zeros(200, bool))
    assert ope.fit_q(episodes, TWO, gamma=1).values == pytest.approx([4, 4], rel=0.05)


def test_too_few_updates_are_reported():
    episodes = coin_log([0] * 5, [[0, -1]], terminated=False, truncated=True)
    model = ope.fit_q(episodes, TWO, gamma=0.99, continuing=True, training=ope.Training(max_updates=100))
    assert [(f.candidate, "not converged" in f.reason) for f in model.findings] == [(0, True), (1, True)]
    enough = ope.fit_q(episodes, TWO, gamma=0.99, continuing=True)
    assert enough.values == pytest.approx([-30, -100], rel=0.02) and not enough.findings


def test_a_stalled_optimiser_and_a_diverging_one_are_both_reported():
    episodes = coin_log([0, 1], [[0, 0], [1, 10]])
    stalled = annotated(episodes, TWO, 0.9, ope.Training(nn.Dense(4), optax.sgd(0.0)), marginal=False)[1]
    assert 1 in [f.candidate for f in stalled.findings if "not converged" in f.reason]
    batch, wild = annotated(episodes, TWO, 0.9, ope.Training(nn.Dense(4), optax.sgd(1e6)), marginal=False)
    scores = batch.scores
    assert [(f.candidate, "diverged" in f.reason) for f in wild.findings] == [(0, True), (1, True)]
    assert "For candidates 0, 1: Training of Q diverged" in " ".join(wild.notes)
    assert wild.headlines == {0: "wpdis", 1: "wpdis"}
    assert np.isnan(scores.v).all() and not np.isnan(scores.logp).any()


@pytest.mark.parametrize("training", [None, ope.Training()])
def test_a_broken_candidate_leaves_the_other_its_value(training):
    model = ope.fit_q(coin_log([0], [[0, 1]]), policies([0.7, 0.3], [np.nan, 1]), gamma=1, training=training)
    assert model.values[0] == pytest.approx(0.3, abs=0.01) and np.isnan(model.values[1])
    assert [(f.candidate, "NaN" in f.reason) for f in model.findings] == [(1, True)]


def test_a_fit_repeats_exactly_and_a_warm_start_is_shorter_and_compiles_nothing():
    episodes, later = (coin_log([0, 1], [[0, 0], [1, 10]], count) for count in (64, 90))
    first = ope.fit_q(episodes, TWO, gamma=0.9)
    kept = jax.tree.map(np.array, first.fitted.params)
    with jax.no_tracing():
        warm = ope.fit_q(later, policies([0.6, 0.4], [0.1, 0.9]), gamma=0.9, start=first)
    assert warm.values == pytest.approx([0.9 * 4.6, 0.9 * 9.1], rel=0.01)
    assert warm.convergence["updates"][-1] < first.convergence["updates"][-1]
    jax.tree.map(np.testing.assert_array_equal, kept, first.fitted.params)
    assert (ope.fit_q(episodes, TWO, gamma=0.9).values == first.values).all()


def test_an_episode_is_scored_by_a_model_that_never_saw_it():
    episodes = coin_log([0], [[0, 0]])
    episodes = replace(episodes, clusters=np.arange(len(episodes.lengths)))  # which fix the folds
    fold = pack(episodes).folds(2, 0)
    episodes = replace(episodes, rewards=fold[:, None].astype(float))
    model = ope.fit_q(episodes, TWO, gamma=1, training=ope.Training())
    assert model.fitted.linear.better.all()  # on the other fold, a constant does better
    model.fitted.linear.better[:] = False
    v = model.score(episodes, TWO).v
    np.testing.assert_allclose(v[0, :, 0], 1 - fold, atol=0.02)


def test_evaluate_fits_q_by_default_and_sets_a_broken_candidate_aside():
    episodes = coin_log([0, 1], [[0, 0], [1, 10]])
    good, bad = ope.evaluate(episodes, policies([0.7, 0.3], [np.nan, 1]), gamma=0.9).to_dict()["candidates"]
    assert [good["estimates"][name]["value"] for name in ("dm", "dr")] == pytest.approx([3.33] * 2, rel=0.01)
    assert (bad["value"], bad["verdict"]) == (None, "unsupported")


def test_a_given_model_must_match_the_question():
    episodes = coin_log([0], [[0, 1]])
    model = ope.fit_q(episodes, TWO, gamma=1)
    assert not annotated(episodes, TWO, q=model, marginal=False)[1].findings
    with pytest.raises(ope.InputError, match="other candidates"):
        annotated(episodes, policies([0, 1], [1, 0]), q=model)
    with pytest.raises(ope.InputError, match=r"gamma=1, not 0\.5"):
        annotated(episodes, TWO, 0.5, q=model)


def test_too_few_episodes():
    episodes = coin_log([0], [[0, 1]], count=1)
    assert "too few" in annotated(episodes, TWO)[1].notes[0]
    with pytest.raises(ope.InputError, match=r"Too few independent episodes \(1\)"):
        ope.fit_q(episodes, TWO, gamma=1)


def test_a_large_log_is_thinned_for_the_fit_and_scored_whole(monkeypatch):
    monkeypatch.setattr(budgets, "FIT_CELLS", 1000)
    episodes = coin_log([0], [[0, 1]], count=500)
    probs = ope.ActionProbs(np.broadcast_to(np.array([[0.7, 0.3], [0, 1]])[:, None, None], (2, 500, 1, 2)))
    model = ope.fit_q(episodes, probs, gamma=1, training=ope.Training())
    assert model.fitted.episodes < 100 and model.values == pytest.approx([0.3, 1], abs=0.01)


def test_integer_states_get_the_exact_table_in_any_form():
    world = random_mdp(0, states=4, horizon=3)
    tables = np.stack([random_policy(world, seed) for seed in (1, 2)])
    episodes = world.sample(random_policy(world, 0, 0.3), 2000, 0)
    forms = [
        ope.Tabular(tables),
        ope.ActionProbs(tables[:, episodes.observations]),
        ope.Policies(lambda logits, state: logits[state], np.log(tables)),
    ]
    exact, *others = (ope.fit_q(episodes, form, gamma=0.9) for form in forms)
    assert exact.values == pytest.approx(world.values(tables, 0.9), abs=0.05)
    for model in others:
        assert model.convergence is None and model.values == pytest.approx(exact.values, rel=1e-5)


def test_continuous_actions_with_features_of_very_different_scales():
    world = linear_world(7, horizon=8)
    gains, unit = world.gains([0.1, 0.9]), np.array([1e-3, 1e4])
    episodes = world.sample(world.gains([0.5])[0], 0.8, 1500, 0)
    episodes = replace(episodes, observations=episodes.observations * unit, rewards=episodes.rewards + 1e4)
    noisy = linear_policies(gains, 0.5)
    functions = [
        lambda x: ope.Gaussian(x / unit @ gains[0].T, 0.5),
        lambda x: ope.Deterministic(x / unit @ gains[1].T),
    ]
    model = ope.fit_q(episodes, ope.Policies.from_functions(functions), gamma=1)
    truth = [world.values(noisy.params[0], 0.5, 1)[0], world.values(gains, 0, 1)[1]]
    assert model.values - 8e4 == pytest.approx(truth, abs=0.1 * np.ptp(truth))


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(2, 4))
def test_mean_features_match_enumeration(seed, parts, choices):
    probs = np.random.default_rng(seed).dirichlet(np.ones(choices), parts)
    every = np.indices((choices,) * parts).reshape(parts, -1).T
    basis = ActionBasis.fit(every, choices)
    chance = probs[np.arange(parts), every].prod(1)
    np.testing.assert_allclose(basis.of_probs(probs[None])[0], chance @ basis.of_actions(every), atol=1e-6)


@given(st.integers(0, 1000), st.integers(1, 40))
def test_to_go_matches_a_loop(seed, size):
    rng = np.random.default_rng(seed)
    values, discounts = rng.normal(size=size), rng.choice([0, 0.9, 1.2], size, p=[0.1, 0.8, 0.1])
    expected = np.zeros(size + 1)
    for t in reversed(range(size)):
        expected[t] = values[t] + discounts[t] * expected[t + 1]
    np.testing.assert_allclose(to_go(values, discounts), expected[:-1])


@given(st.floats(1e-6, 1e6), st.floats(-1e3, 1e3))
def test_inputs_ignore_units(scale, shift):
    seen, step = np.random.default_rng(0).standard_cauchy((50, 2)), np.zeros(50, int)
    coded = [StateCoder.fit(x, time_features(1, 1))(x, step) for x in (seen, (seen + shift) * scale)]
    np.testing.assert_allclose(*coded, atol=1e-4)
