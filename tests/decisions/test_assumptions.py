"""What the log shows is kept apart from the best guess."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from benchmarks.coverage.development import hidden_confounder, streak_world
from benchmarks.coverage.task import (
    bandit,
    coin_flips,
    normal_noise,
    random_problem,
    tabular,
    without_propensities,
)
from ope_jax.cli.main import main
from ope_jax.estimators.registry import ESTIMATORS
from ope_jax.report.text import outward
from ope_jax.worlds.catalog import coin_policy, model_win
from ope_jax.worlds.tabular import TabularWorld
from tests.decisions.logs import USABLE, first, misses, recommendations, summaries

BOTH = ["complete_state", "no_confounding"]


def test_hidden_state_recommends_nothing_by_default():
    def noise_for_state(rng, episodes):
        return replace(
            episodes, observations=rng.integers(3, size=episodes.actions.shape), final_observations=None
        )

    world = streak_world(12, 50, seen=False)
    world.reward[-1, 1] += 0.3
    task = tabular(
        world, coin_policy(world, 0.5), coin_policy(world, 0.05)[None], 1000, lambda _, r: r, gamma=1
    )
    assert task.truth[0] == pytest.approx(-27.9, abs=0.1)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        found = ope.evaluate(
            noise_for_state(rng, task.draw(rng)[0]), ope.Tabular(np.tile([0.05, 0.95], (1, 3, 1))), gamma=1
        ).to_dict()
        (c,) = found["candidates"]
        assert not recommendations([found]) and (
            c["verdict"] == "unreliable" or (c["verdict"], c["rests_on"]) == ("caution", ["complete_state"])
        )


def test_states_that_the_log_never_reaches_limit_the_headline_whatever_is_assumed():
    transition, reward = np.zeros((2, 21, 2, 21))
    transition[:, 0, 0] = transition[np.arange(21), 1, np.minimum(np.arange(21) + 1, 20)] = 1
    reward[:, 1], reward[20] = 0.2, -10
    world = TabularWorld(np.eye(21)[0], transition, reward, np.zeros(21, bool), 50)
    task = tabular(
        world, coin_policy(world, 0.5), coin_policy(world, 0.1)[None], 300, lambda _, r: r, gamma=1
    )
    found = summaries(task, 10, assume=BOTH)
    assert task.truth[0] < -20 and recommendations(found) == misses(found, task.truth[0]) == 0
    assert any("never saw" in " ".join(each["candidates"][0]["reasons"]) for each in found)


def test_estimated_propensities_recommend_only_when_confounding_is_assumed_away():
    task = hidden_confounder(np.random.default_rng(0), 0)
    (found,), (assumed,) = summaries(task, 1), summaries(task, 1, assume=["no_confounding"])
    selection = found["selection"]
    assert (selection["recommended"], selection["better_than_logged"], selection["contenders"]) == (
        None,
        [],
        [],
    )
    assert all((c["verdict"], c["rests_on"]) == ("caution", ["no_confounding"]) for c in found["candidates"])
    assert (
        "--assume no_confounding" in selection["decision"]
        and selection["shortlist"] == selection["ranking"][:3]
    )
    assert assumed["selection"]["recommended"] == selection["ranking"][0] == "candidate 3"
    assert assumed["candidates"][3]["rests_on"] == assumed["assumed"] == ["no_confounding"]


@pytest.mark.parametrize("q", [None, "auto"])
def test_the_logger_itself_is_not_shown_better_under_estimated_propensities(q):
    behavior = np.array([[0.5, 0.5], [0.3, 0.7]])
    task = bandit(
        np.array([[0, 2.0], [1, -1]]), behavior, behavior[None], 500, normal_noise, without_propensities
    )
    assert recommendations(summaries(task, 40, q=q, assume=BOTH)) <= 3


def test_counted_ratios_recommend_once_the_state_is_assumed_complete():
    world = model_win(60)
    task = tabular(
        world, coin_policy(world, 0.73), coin_policy(world, 0.27)[None], 400, lambda _, r: r, gamma=1
    )
    (found,), (assumed,) = summaries(task, 1), summaries(task, 1, assume="complete_state")
    assert [each["candidates"][0]["verdict"] for each in (found, assumed)] == ["caution", "reliable"]
    assert [each["selection"]["recommended"] for each in (found, assumed)] == [None, "candidate 0"]
    assert found["selection"]["ranking"] == ["candidate 0"] and not misses([assumed], task.truth[0])


def test_a_model_cannot_be_assumed():
    with pytest.raises(ope.InputError, match="'model' cannot be assumed"):
        summaries(hidden_confounder(np.random.default_rng(0), 0), 1, assume=["model"])


@given(st.integers(0, 2**31), st.booleans(), st.sampled_from([[], BOTH[:1], BOTH]))
def test_the_contract_holds_on_random_logs(seed, logged, assume):
    rng = np.random.default_rng(seed)
    episodes, candidates = tabular(*random_problem(rng, (1, 3, 10)), 600, coin_flips).draw(rng)
    episodes = episodes if logged else replace(episodes, behavior_logp=None)
    found, plain = (
        ope.evaluate(episodes, candidates, gamma=0.9, assume=assume, q=q).to_dict() for q in ("auto", None)
    )
    selection = found["selection"]
    assert set(plain["selection"]["better_than_logged"]) <= set(selection["better_than_logged"])
    numbered = sorted((c for c in found["candidates"] if c["value"] is not None), key=lambda c: -c["value"])
    assert selection["ranking"] == [c["name"] for c in numbered] and set(selection["shortlist"]) <= set(
        selection["ranking"]
    )
    assert selection["recommended"] in [None, *selection["shortlist"]]
    for c in found["candidates"]:
        if set(c["rests_on"]) - set(assume):
            assert c["verdict"] != "reliable" and c["name"] in selection["unjudged"]
        if c["name"] in selection["better_than_logged"]:
            assert c["name"] not in selection["unjudged"] and c["gain"]["lower"] > 0
        assert all(e["reasons"] or e["verdict"] == "reliable" for e in c["estimates"].values())


def problem(seed=3, count=1000):
    rng = np.random.default_rng(seed)
    task = tabular(*random_problem(rng, (5,)), count, coin_flips)
    return task, *task.draw(rng)


def test_a_biased_estimate_takes_in_an_unbiased_interval_or_is_not_usable():
    task, episodes, candidates = problem(count=300)
    found = ope.evaluate(episodes, candidates, **task.options, estimators=list(ESTIMATORS)).to_dict()
    for c in found["candidates"]:
        for name, anchor in (("dm", "wdr"), ("mis", "mdr"), ("magic", "wdr"), ("clip", "wpdis")):
            own, unbiased = c["estimates"][name], c["estimates"][anchor]
            assert (
                own["verdict"] not in USABLE
                or own["lower"] <= unbiased["lower"] + 1e-9 <= unbiased["upper"] <= own["upper"] + 1e-9
            )
        assert c["estimates"]["dm"]["rests_on"] == ["model"]


@pytest.mark.parametrize("names", [["dm", "wis"], ["is", "dm"], ["mdr", "wis"]])
def test_weights_earn_their_recommendation_among_any_estimators(names):
    even = np.full((1, 2), 0.5)
    task = bandit(np.array([[0.0, 1]]), even, np.array([[[0.2, 0.8]]]), 1000, normal_noise)
    assert recommendations(summaries(task, 1, estimators=names)) == 1


def test_no_reason_blames_a_model_that_was_not_used():
    task, episodes, _ = problem(count=100)
    far = ope.Tabular(np.eye(episodes.actions.max() + 1)[np.zeros((1, 12), int)])
    found = first(episodes, far, **task.options, estimators=["clip"], q=None)
    assert (
        found["verdict"] != "reliable"
        and found["rests_on"] == []
        and "model" not in " ".join(found["reasons"])
    )


def test_a_model_from_fit_q_gives_what_the_default_gives():
    task, episodes, candidates = problem()
    model = ope.fit_q(episodes, candidates, **task.options)
    given, default = (
        ope.evaluate(episodes, candidates, **task.options, q=q).to_dict() for q in (model, "auto")
    )
    assert given == default and "auto" in given["candidates"][0]["estimates"]


@given(st.floats(-1e9, 1e9), st.floats(1e-3, 1e12))
def test_guaranteed_bounds_are_rounded_outward(lower, width):
    low, high = json.loads(outward({"lower": lower, "upper": lower + width}))
    assert low <= lower <= low + 0.011 * abs(lower) and high >= lower + width and high - low < 1.03 * width


def test_a_report_names_its_sources_and_shows_one_value_and_the_gain(tmp_path, capsys):
    rng = np.random.default_rng(0)
    region, action = rng.integers(3, size=2000), rng.integers(2, size=2000)
    columns = [region, action, action + rng.normal(size=2000), 0.2 + 0.6 * action, 0.4 + 0.2 * action]
    np.savetxt(
        path := tmp_path / "log.csv",
        np.transpose(columns),
        "%g",
        ",",
        header="region,action,spend,prob_bold,prob_mild",
        comments="",
    )
    flags = [
        "evaluate",
        str(path),
        "--gamma",
        "1",
        "--column",
        "reward=spend",
        "--column",
        "observation=region",
    ]
    assert main([*flags, "--assume", "no_confounding", "--output", str(tmp_path / "out.json")]) == 0
    text, found = " ".join(capsys.readouterr().out.split()), json.loads((tmp_path / "out.json").read_text())
    assert (
        text.startswith("Recommended: bold") and f"+{found['candidates'][0]['gain']['value']:.3f} [" in text
    )
    assert (
        "Reward: spend. Features: region. By ope-jax 0." in text
        and "log.csv" in text
        and "must not have been trained" in text
    )
    assert "luck" not in text and (found["reward"], found["features"]) == ("spend", ["region"])


def test_caution_is_in_the_heading():
    rng = np.random.default_rng(0)
    actions = rng.integers(2, size=(400, 3))
    episodes = ope.Episodes(
        actions + rng.normal(size=(400, 3)),
        np.full(400, 3),
        np.full((400, 3), np.log(0.5)),
        terminated=np.zeros(400, bool),
    )
    report = ope.evaluate(episodes, ope.Scores(np.log(0.3 + 0.4 * actions)[None]), gamma=1, names=["up"])
    assert (
        str(report).startswith("Recommended with caution: up")
        and "<h1>Recommended with caution: " in report.to_html()
    )
