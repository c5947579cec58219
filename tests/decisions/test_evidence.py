"""What the log says of itself counts for every candidate."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from benchmarks.coverage.task import choose, epsilon_greedy, one_step, softmax
from ope_jax.core.steps import pack
from ope_jax.inference.action_counts import count_actions, refuted_propensities
from tests.decisions.logs import USABLE, everywhere, first, rows


def two_of_three(features):
    rng = np.random.default_rng(0)
    actions, seen = (
        rng.integers(2, size=(500, 5)),
        rng.normal(size=(500, 5, 2)) if features else rng.integers(3, size=(500, 5)),
    )
    return ope.Episodes(
        actions + rng.normal(size=(500, 5)), np.full(500, 5), np.full((500, 5), np.log(0.5)), actions, seen
    )


STRAYING = [0.2, 0.78, 0.02]


@pytest.mark.parametrize("form", ["table", "network", "rule", "logged action"])
def test_an_action_that_is_never_logged_is_unsupported(form):
    episodes, table = two_of_three(form in ("network", "rule")), ope.Tabular(np.tile(STRAYING, (1, 3, 1)))
    candidates = {
        "table": table,
        "network": ope.Policies(
            lambda w, x: jnp.log(w) + 0.1 * x[:, :1] * jnp.arange(3), np.array([STRAYING])
        ),
        "rule": ope.Policies.from_functions([lambda x: ope.Deterministic(jnp.where(x[:, 0] > 2, 2, 1))]),
        "logged action": ope.Scores(np.log(STRAYING)[episodes.actions][None]),
    }
    found = first(episodes, candidates[form], q=None)
    assert found["verdict"] == "unsupported" and "only actions 0, 1 anywhere" in found["reasons"][0]


@pytest.mark.parametrize("dtype", [int, float])
def test_a_rare_action_does_not_hide_one_that_is_never_logged(dtype):
    episodes = rows(0, 2500, [0.5, 0.499, 0.001], [0.4, 0.6, 0.5])
    assert 0 < (episodes.actions == 2).sum() < 5
    episodes = replace(episodes, actions=episodes.actions.astype(dtype))
    assert first(episodes, everywhere(episodes, [0.2, 0.75, 0, 0.05]))["verdict"] == "unsupported"


def test_restricting_it_as_advised_works():
    assert first(two_of_three(False), ope.Tabular(np.tile([0.3, 0.7, 0], (1, 3, 1))))["verdict"] == "reliable"


@pytest.mark.parametrize("q", [None, "auto"])
def test_items_unseen_by_chance_stay_usable(q):
    episodes = rows(
        2, 10_000, np.full(3000, 1 / 3000), np.full(3000, 0.3), observations=np.zeros(10_000, int)
    )
    found = first(
        episodes, ope.Tabular(softmax(0.5 * np.random.default_rng(1).normal(size=(1, 1, 3000)))), q=q
    )
    assert len(np.unique(episodes.actions)) < 2950 and found["verdict"] == "reliable"
    assert found["lower"] < 0.3 < found["upper"] and found["stderr"] < 0.0057  # as with no table at all


@pytest.mark.parametrize("stated", [[0.5, 0.5, 0], [1, 0, 0]])
def test_propensities_that_leave_no_room_in_one_state(stated):
    rng = np.random.default_rng(0)
    states, behavior = rng.integers(10, size=3000), np.array([stated] + [[1 / 3] * 3] * 9)
    actions = choose(rng, behavior[states])
    episodes = one_step(rng.random(3000), behavior[states, actions], actions, states)
    assert first(episodes, ope.Tabular(np.tile([0.4, 0.3, 0.3], (1, 10, 1))))["verdict"] == "unsupported"
    assert first(episodes, ope.Tabular(behavior[None]))["verdict"] == "reliable"


def coupons(barred):
    rng = np.random.default_rng(0)
    table = {
        "country": rng.choice(["Chad", "Peru", "Fiji"], 5000, p=[0.5, 0.47, 0.03]),
        "age": rng.uniform(20, 70, 5000),
    }
    table["old"] = 1 * (table["age"] > 67)
    coupon = (rng.random(5000) < 0.4) & (barred(table) == 0)
    return table | {
        "action": np.where(coupon, "coupon", "none"),
        "reward": coupon + rng.normal(size=5000),
        "prob_all": 1.0 * coupon,
    }


@pytest.mark.parametrize(
    "columns, barred, named",
    [
        (["country"], lambda x: x["country"] == "Fiji", "country = Fiji"),
        (["age", "country"], lambda x: x["country"] == "Fiji", "country = Fiji"),
        (["age", "country"], lambda x: x["age"] > 68, "age > 6"),
        (["age", "country"], lambda x: abs(x["age"] - 41) < 1, "age > 39"),
        (["old", "country"], lambda x: x["old"] & (x["country"] == "Chad"), "old = 1 and country"),
    ],
)
def test_a_group_that_never_gets_an_action_is_named(columns, barred, named):
    log = ope.read(coupons(barred), columns={"observation": columns})
    for candidates in (None, everywhere(log.episodes, [1, 0])):
        found = first(log, candidates, q=None, assume=["complete_state", "no_confounding"])
        assert found["verdict"] == "unsupported" and f"only action none where {named}" in found["reasons"][0]


def test_propensities_that_the_action_counts_refute():
    episodes = rows(0, 2000, [0.85, 0.1, 0.05], [0.7, 0.3, 0.2], stated=[1 / 3] * 3)
    found = first(episodes, everywhere(episodes, [1 / 3] * 3))
    assert found["verdict"] == "unreliable" and "action 0 is taken 2.5" in found["reasons"][0]
    mended = first(
        replace(episodes, behavior_logp=None), everywhere(episodes, [1 / 3] * 3), assume=["no_confounding"]
    )
    assert mended["verdict"] == "reliable" and mended["lower"] < 0.4 < mended["upper"]


@pytest.mark.parametrize("stated", [0.8, 0.1])
@pytest.mark.parametrize("with_actions", [True, False])
def test_one_candidates_evidence_counts_for_both(stated, with_actions):
    rng = np.random.default_rng(0)
    greedy, explores = rng.integers(2, size=5000), rng.random(5000) < 0.1
    propensities = np.where(explores, 1 - stated, stated)
    episodes = one_step(1.0 * explores, propensities, greedy ^ explores)
    scores = ope.Scores(np.log([np.where(explores, 0.01, 0.99), propensities])[..., None])
    found = ope.evaluate(
        episodes if with_actions else replace(episodes, actions=None), scores, gamma=1
    ).to_dict()
    assert [(c["verdict"], "propensities" in c["reasons"][0]) for c in found["candidates"]] == [
        ("unreliable", True)
    ] * 2


@given(st.integers(0, 2**31), st.integers(20, 3000), st.integers(2, 30), st.floats(0, 4), st.booleans())
def test_true_propensities_are_not_refuted_and_counts_merge(seed, count, actions, sharpness, copied):
    rng = np.random.default_rng(seed)
    behavior, states = softmax(sharpness * rng.normal(size=(5, actions))), rng.integers(5, size=count)
    taken = choose(rng, behavior[states])
    steps = pack(one_step(np.zeros(count), behavior[states, taken], taken, states))
    whole, parts = (
        count_actions(steps),
        [count_actions(steps.take(at)) for at in np.split(np.argsort(taken), [9])],
    )
    np.testing.assert_allclose(parts[0].merge(parts[1]).cells, whole.cells)
    if copied:
        clusters = np.arange(count).repeat(20)
        whole = count_actions(replace(steps.take(clusters), clusters=clusters))
    assert not refuted_propensities(whole)


@pytest.mark.parametrize("actions, saved", [(3, 0.333), (3, 0.33), (6, 0.167), (7, 0.14)])
def test_rounded_probabilities_are_usable(actions, saved):
    rng = np.random.default_rng(0)
    taken = rng.integers(actions, size=(1000, 5))
    episodes = ope.Episodes(
        taken + rng.normal(size=taken.shape),
        np.full(1000, 5),
        np.full(taken.shape, np.log(1 / actions)),
        taken,
    )
    rounded = replace(episodes, behavior_logp=np.full(taken.shape, np.log(saved)))
    for log, candidates in (
        (rounded, everywhere(episodes, [1 / actions] * actions)),
        (episodes, everywhere(episodes, [saved] * actions)),
        (episodes, ope.Scores(rounded.behavior_logp[None])),
    ):
        found = first(log, candidates)
        assert found["verdict"] == "reliable" and found["value"] == pytest.approx(
            episodes.rewards.sum(1).mean()
        )


def test_wrong_propensities_are_found_in_few_clusters_and_void_the_guarantee():
    episodes = rows(0, 2000, [0.85, 0.1, 0.05], [0.7, 0.3, 0.2], stated=[1 / 3] * 3)
    uniform = everywhere(episodes, [1 / 3] * 3)
    assert first(replace(episodes, clusters=np.arange(2000) // 100), uniform)["verdict"] == "unreliable"
    assert first(episodes, uniform, reward_bounds=(0, 1))["guaranteed"]["lower"] is None


def test_rounding_widens_the_estimates_that_it_scales():
    rewards = np.random.default_rng(0).random((1000, 30))
    episodes = ope.Episodes(rewards, np.full(1000, 30), np.full((1000, 30), np.log(0.33)))
    found = first(episodes, ope.Scores(np.full((1, 1000, 30), -np.log(3))), reward_bounds=(0, 1))
    assert all(e["lower"] < rewards.sum(1).mean() < e["upper"] for e in found["estimates"].values())
    assert found["estimates"]["is"]["value"] > 19 and found["guaranteed"]["upper"] is None


def test_an_exploring_logger_is_not_taken_for_one_with_gaps():
    behavior = epsilon_greedy(0, 10, 0.1)
    logs = [rows(seed, 300, behavior, np.full(10, 0.5)) for seed in range(20)]
    assert all(first(log, everywhere(log, behavior))["verdict"] in USABLE for log in logs)
