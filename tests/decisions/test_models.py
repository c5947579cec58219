"""Fitted models and policy functions cannot mislead in silence."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ope_jax as ope
from benchmarks.coverage.task import coin_flips, one_step, random_problem, tabular
from ope_jax.core.episode_keys import Keyer
from ope_jax.core.steps import pack
from tests.decisions.logs import USABLE, everywhere, first, misses, rows

ASSUMED = {"assume": ["no_confounding"]}


def three_actions():
    episodes = rows(
        0, 300, [1 / 3] * 3, [1, 0, 0], observations=np.random.default_rng(0).normal(size=(300, 1))
    )
    return replace(
        episodes, actions=np.arange(300)[:, None] % 3, rewards=1.0 * (np.arange(300)[:, None] % 3 == 0)
    )


def constant(row, wrap=lambda x: x):
    return ope.Policies(lambda row, x: wrap(jnp.broadcast_to(row, (len(x), 3))), np.array([row], np.float32))


@pytest.mark.parametrize("row", [[0.899, 0.05, 0.05], [1, 0, 0], [0.7, 0.2, 0.1]])
def test_rows_that_could_be_either_are_refused(row):
    with pytest.raises(ope.InputError, match=r"Candidate 0 .* ope.Categorical\(probs="):
        ope.evaluate(three_actions(), constant(row), gamma=1)
    assert np.isnan(jax.jit(ope.score)(three_actions(), constant(row)).logp).all()


@pytest.mark.parametrize(
    "row, wrap, value",
    [
        ([0.899, 0.05, 0.05], lambda x: ope.Categorical(probs=x), 0.9),
        ([1, 0, 0], ope.Categorical, 0.576),
        ([1, 0, 0], jax.nn.softmax, 0.576),
        ([1, 0, 0], jax.jit(lambda x: jax.nn.softmax(x).astype(jnp.float16)), 0.576),
        ([6, 2, 2], lambda x: x / x.sum(-1, keepdims=True), 0.6),
        ([2, 0, 0], lambda x: x, 0.787),
        ([4, 0, 0], lambda x: x / 2, 0.787),
    ],
)
def test_named_forms_softmax_and_plain_logits_are_read_as_they_are(row, wrap, value):
    assert first(three_actions(), constant(row, wrap), q=None)["value"] == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("integer", [True, False])
@pytest.mark.parametrize("form", ["functions", "probabilities"])
def test_q_fitted_for_other_candidates_is_refused(form, integer):
    episodes = replace(three_actions(), observations=np.zeros((300, 1), int)) if integer else three_actions()

    def make(row):
        function = ope.Policies.from_functions(
            [lambda x: ope.Categorical(probs=jnp.tile(np.array(row), (len(x), 1)))]
        )
        return function if form == "functions" else everywhere(episodes, row)

    model = ope.fit_q(episodes, make([0.8, 0.1, 0.1]), gamma=1)
    assert first(episodes, make([0.8, 0.1, 0.1]), q=model)["value"] == pytest.approx(0.8, abs=0.01)
    for call in (lambda x: ope.evaluate(episodes, x, gamma=1, q=model), lambda x: model.score(episodes, x)):
        with pytest.raises(ope.InputError, match="fitted for other candidates"):
            call(make([0.7, 0.2, 0.1]))


def test_a_q_that_is_worse_than_a_constant_is_replaced(data):
    columns = {"action": "item_id", "reward": "click", "behavior_prob": "propensity_score"}
    path = data / "obd" / "random_all.csv.gz"
    episodes = ope.read(path, columns=columns | {"observation": ["position", "user_feature_*"]}).episodes
    table = np.loadtxt(data / "obd" / "derived_bts_action_dist_all.csv", delimiter=",", skiprows=1)[:, 1:]
    probs = table.T[episodes.observations[..., 0].astype(int) - 1]
    found = first(episodes, ope.ActionProbs(probs[None]))
    assert found["estimates"]["wdr"]["value"] == pytest.approx(0.0046, abs=0.0005) == found["value"]


def coin_with_features(seed, count, size, chance):
    rng = np.random.default_rng(seed)
    actions = (rng.random(count) < chance).astype(int)
    return one_step(actions + rng.normal(size=count), None, actions, rng.normal(size=(count, size)))


@pytest.mark.parametrize("seed", range(3))
def test_a_model_of_a_coin_does_not_overfit(seed):
    episodes = coin_with_features(seed, 747, 25, 0.2)
    found = first(episodes, everywhere(episodes, [0, 1]), q=None, **ASSUMED)
    assert found["verdict"] in USABLE and found["ess"] > 0.9 * episodes.actions.sum()


def test_rows_sorted_by_action_give_the_same_report_with_networks():
    episodes = coin_with_features(0, 747, 25, 0.2)
    ordered = jax.tree.map(lambda x: x[np.argsort(episodes.actions[:, 0])], episodes)
    one, other = (first(log, everywhere(log, [0, 1]), **ASSUMED) for log in (episodes, ordered))
    assert one["verdict"] == other["verdict"] in USABLE
    assert [one[key] for key in ("value", "lower")] == pytest.approx(
        [other[key] for key in ("value", "lower")], rel=1e-5
    )


@settings(max_examples=10)
@given(st.integers(0, 2**31), st.booleans())
def test_the_order_of_episodes_changes_no_count(seed, logged):
    rng = np.random.default_rng(seed)
    episodes, candidates = tabular(*random_problem(rng, (1, 3)), 400, coin_flips).draw(rng)
    episodes = episodes if logged else replace(episodes, behavior_logp=None)
    ordered = jax.tree.map(
        lambda x: x[np.argsort(episodes.actions[:, 0] + episodes.rewards[:, 0] / 2)], episodes
    )
    one, other = (ope.evaluate(log, candidates, gamma=1, **ASSUMED) for log in (episodes, ordered))
    assert str(one) == str(other)


@given(st.integers(0, 2**31), st.integers(1, 99))
def test_keys_are_distinct_and_the_same_in_any_batching(seed, cut):
    steps, keyer = pack(rows(seed, 100, [0.5, 0.5], [0.5, 0.5])), Keyer()
    keys = np.concatenate([keyer(steps.take(at)).keys for at in np.split(np.arange(100), [cut])])
    assert len(set(keys)) == 100 and (keys == Keyer()(steps).keys).all()


def test_a_fair_coin_is_calibrated():
    logs = [coin_with_features(seed, 2000, 25, 0.5) for seed in range(4)]
    logs += [replace(coin_with_features(seed, 2000, 1, 0.5), observations=None) for seed in range(30)]
    assert all(
        first(log, everywhere(log, [0.2, 0.8]), q=None, **ASSUMED)["verdict"] in USABLE for log in logs
    )


def test_copies_in_a_cluster_leave_the_choice_of_blends_alone():
    rng, names = np.random.default_rng(1), ["clip", "shrink", "magic", "auto"]
    episodes, candidates = tabular(*random_problem(rng, (10,)), 150, coin_flips).draw(rng)
    scores, copies = (
        ope.fit_q(episodes, candidates, gamma=1).score(episodes, candidates),
        np.arange(150).repeat(20),
    )
    copied = (
        replace(jax.tree.map(lambda x: x[copies], episodes), clusters=copies),
        jax.tree.map(lambda x: x[:, copies], scores),
    )
    once, twenty = (
        ope.evaluate(*log, gamma=1, estimators=names).evidence for log in ((episodes, scores), copied)
    )
    pure = ope.estimate(*copied, gamma=1, estimators=["clip"])
    for name in names:
        np.testing.assert_allclose([*twenty.shares[name].values()], [*once.shares[name].values()], atol=1e-6)
        np.testing.assert_allclose(twenty.estimates.lower[name], once.estimates.lower[name], rtol=0.02)
    np.testing.assert_allclose(pure.value["clip"], once.estimates.value["clip"], rtol=1e-4)


def checkpoints(saved, x):
    x = (x - saved.get("obs_mean", 0)) / saved.get("obs_std", 1)
    layers = sum(name.startswith("W") for name in saved)
    for i in range(layers):
        x = (jnp.tanh(x) if i else x) @ saved[f"W{i}"] + saved[f"b{i}"]
    return ope.Deterministic(x)


def test_a_deterministic_checkpoint_is_not_shown_worse_by_a_kernel(data):
    log, saved = (
        dict(np.load(data / "control" / f"pendulum_{name}.npz")) for name in ("log_medium", "policies")
    )
    fields = {
        name: log[name].reshape(300, 200, *log[name].shape[1:])
        for name in ("rewards", "behavior_logp", "actions", "observations")
    }
    params = {name: x for name, x in saved.items() if name[0] in "Wb" or name.startswith("obs_")}
    found = ope.evaluate(
        ope.Episodes(lengths=log["lengths"], **fields),
        ope.Policies(checkpoints, params),
        gamma=0.99,
        estimators=["dm", "wpdis", "wdr"],
    ).to_dict()
    fifth, truth = found["candidates"][5], saved["true_det"][5]
    assert truth > found["logged"]["value"] and "Shown worse" not in found["selection"]["decision"]
    assert not misses([found], truth, 5) and fifth["value"] == pytest.approx(truth, abs=30)
