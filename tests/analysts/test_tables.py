"""From a frame to values: choices, features as they come, files and windows."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ope_jax as ope
from tests.analysts.tables import by_name, coupons, holds


def test_a_frame_needs_no_discount_and_its_report_speaks_of_rows():
    report = ope.evaluate(coupons())
    found = by_name(report)
    assert holds(found["young"], 0.35) and holds(found["old"], 0.25) and found["young"]["estimator"] == "wdr"
    assert report.to_frame().set_index("name")["decision"].to_dict() == {
        "young": "recommended",
        "old": "worse",
    }
    for text in str(report), str(ope.evaluate(coupons(12))):
        assert "rows" in text and "discount" not in text and text.count("episode") == 1  # "no episode column"
    with pytest.raises(ope.InputError, match="an episode has 2 steps: give gamma"):
        ope.evaluate(coupons().assign(episode=np.arange(4000) // 2))


@settings(max_examples=15)
@given(st.integers(0, 999), st.integers(2, 5), st.booleans())
def test_choices_give_what_their_probabilities_give(seed, count, labelled):
    rng = np.random.default_rng(seed)
    actions, own = np.append(np.arange(count), rng.integers(0, count, 95)), rng.integers(0, count, 95 + count)
    spell = (lambda x: np.array(list("abcde"))[x]) if labelled else (lambda x: x)
    table = {"action": spell(actions), "reward": rng.normal(size=len(own)), "obs": rng.normal(size=len(own))}
    table |= {"behavior_prob": np.full(len(own), 1 / count)}
    listed = {f"probs_a[{spell(a)}]": 1.0 * (own == a) for a in range(count)}
    chosen, spelt = (
        by_name(ope.evaluate(table | more, baselines=["uniform"]))
        for more in ({"choice_a": spell(own)}, listed)
    )
    assert chosen["a"]["estimates"]["is"]["value"] == pytest.approx(
        np.mean(count * (own == actions) * table["reward"])
    )
    for name in "wis", "dm", "dr":
        assert chosen["a"]["estimates"][name]["value"] == pytest.approx(
            spelt["a"]["estimates"][name]["value"], abs=1e-5
        )


def young(x):
    return ope.Deterministic(jnp.where(x[:, 0] < 40, 0, 1))


def test_choices_mix_with_every_form():
    frame = coupons()
    probs = np.eye(2)[1 * (frame.obs_age >= 40)][None, :, None]
    logp = np.where(frame.choice_young == frame.action, 0, -np.inf)
    expected = by_name(ope.evaluate(frame))["young"]["estimates"]["wis"]["value"]
    forms = ope.Policies.from_functions([young]), ope.ActionProbs(probs), ope.Scores(logp[None, :, None])
    for form, modelled in zip(forms, (True, True, False), strict=True):
        found = by_name(ope.evaluate(frame, form, names=["own"], baselines=["uniform"]))
        assert (
            list(found) == ["own", "young", "old", "uniform"]
            and ("dr" in found["own"]["estimates"]) == modelled
        )
        assert [found[name]["estimates"]["wis"]["value"] for name in ("own", "young")] == pytest.approx(
            [expected] * 2
        )
    assert by_name(ope.evaluate(frame.assign(prob_own=np.exp(logp))))["own"]["value"] == pytest.approx(
        expected
    )
    log = ope.read(frame, baselines=["uniform"])
    assert len(by_name(ope.evaluate(log, log.candidates))) == 3
    pure = ope.estimate(log.episodes, ope.score(log.episodes, log.candidates), gamma=1)
    assert pure.value["wis"][0] == pytest.approx(expected)
    streamed = ope.evaluate(ope.stream([frame[:1000], frame[1000:]], batch_rows=900), forms[0])
    assert by_name(streamed)["young"]["value"] == pytest.approx(
        by_name(ope.evaluate(frame, forms[0]))["young"]["value"]
    )


def test_choices_from_a_large_catalogue_and_of_doses():
    rng = np.random.default_rng(0)
    items = rng.integers(0, 2000, 40_000)
    table = {
        "action": items,
        "reward": items % 2,
        "behavior_prob": np.full(40_000, 1 / 2000),
        "obs": rng.random(40_000),
    }
    found = by_name(ope.evaluate(table | {"choice_odd": items * 0 + 7}, actions=2000))
    assert found["odd"]["value"] == 1 and "dr" not in found["odd"]["estimates"]
    x, dose = rng.random((2, 2000))
    table = {
        "action": dose,
        "reward": x - (dose - x) ** 2,
        "behavior_prob": 0 * x + 1,
        "obs": x,
        "choice_fit": x,
    }
    assert by_name(ope.evaluate(table))["fit"]["value"] == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"choice_old": "voucher"}, "choice_old is 'voucher' at .* no known action; those are coupon, none"),
        ({"action": np.arange(50) % 2, "choice_old": 2, "choice_young": 1}, "'2' at .* no known action"),
        ({"choice_old": None}, "choice_old is .* at row 1"),
        ({"prob_old": 0.5}, "name one candidate"),
    ],
)
def test_a_bad_choice_is_named(change, message):
    with pytest.raises(ope.InputError, match=message):
        ope.evaluate(coupons(50).assign(**change))


def test_the_ways_out_of_a_bad_choice_work():
    frame = coupons().assign(choice_old="voucher")
    assert by_name(ope.evaluate(frame, actions=["none", "coupon", "voucher"]))["old"]["value"] is None
    assert list(by_name(ope.evaluate(frame, columns={"choice_old": "none"}))) == ["young"]


def test_empty_cells_dates_and_many_categories_in_a_frame_a_file_and_a_stream(tmp_path):
    frame = coupons(3000).drop(columns="time")
    frame["obs_spent"] = np.where(np.arange(3000) % 3, np.arange(3000) % 3 * 2.0, np.nan)
    frame["obs_joined"] = pd.Series(pd.to_datetime(["2026-03-02 06:00", None, "2026-03-08 00:00"] * 1000))
    frame["obs_plan"] = ["gold", None, "free"] * 1000
    frame["obs_shop"] = [f"s{i % 7 if i % 2 else i}" for i in range(3000)]
    frame.to_csv(tmp_path / "a.csv", index=False)
    log = ope.read(frame)
    named = pd.DataFrame(log.steps.observations[:3], columns=log.origin.encoded)
    assert named["obs_spent"].tolist() == [3, 2, 4] and named["obs_spent = (empty)"].tolist() == [1, 0, 0]
    assert named["obs_joined[1]"].tolist() == [0, 3, 6] and named["obs_joined[2]"][0] == 6
    assert named["obs_plan = (empty)"].tolist() == [0, 1, 0] and named["obs_shop = s1"][1] == 1
    assert named.shape[1] < 150 and holds(by_name(ope.evaluate(log))["young"], 0.35)
    np.testing.assert_allclose(ope.read(tmp_path / "a.csv").steps.observations, log.steps.observations)
    parts = [part.steps.observations for part in ope.stream([frame[:1400], frame[1400:]], batch_rows=1000)]
    np.testing.assert_allclose(np.concatenate(parts), log.steps.observations)


def test_files_by_pattern_and_a_window_on_time(tmp_path):
    frame = coupons()
    for day, rows in frame.groupby("time"):
        rows.to_csv(tmp_path / f"{day:%m-%d}.csv", index=False)
    pattern = str(tmp_path / "*.csv")
    week = frame[frame.time >= "2026-03-14"].reward.to_numpy()
    for window in (
        {"last": "7d"},
        {"since": "2026-03-14"},
        {"last": "1w", "until": pd.Timestamp("2026-03-21")},
    ):
        np.testing.assert_array_equal(
            ope.read([pattern, tmp_path / "03-20.csv"], **window).steps.rewards, week
        )
        assert sum(len(part.ids) for part in ope.stream(pattern, batch_rows=500, **window)) == len(week)
    assert len(ope.read(frame.assign(time=np.arange(4000)), last=10).ids) == 10
    episodes = ope.read(frame.assign(episode=np.arange(4000) // 300), since="2026-03-14")
    assert set(episodes.steps.lengths[:-1]) == {300}
    bad = [
        ({"since": "2030-01-01"}, "runs from 2026-03-01 to 2026-03-20"),
        ({"last": 7}, "such as 7d"),
        ({"until": "May"}, "a date"),
    ]
    for window, message in bad:
        with pytest.raises(ope.InputError, match=message):
            ope.read(frame, **window)
    assert len(ope.read(frame.assign(time="morning")).ids) == 4000


def test_a_column_of_zeros_and_ones_as_probabilities_gets_a_hint():
    frame = coupons().assign(prob_treat=lambda x: 1 * (x.obs_age < 40))
    assert "name the column choice_treat" in " ".join(str(ope.evaluate(frame)).split())
    assert "choice_treat" not in str(ope.evaluate(frame.assign(prob_treat=0.5)))


def test_estimated_propensities_name_the_features_used_and_left_out():
    frame = coupons().drop(columns="behavior_prob").rename(columns={"country": "state", "obs_age": "age"})
    report = ope.evaluate(frame).to_dict()
    assert any("estimated from state. Left out: age, churn" in note for note in report["notes"])
    assert report["selection"]["recommended"] is None


def test_rows_and_files_outside_the_window_may_be_incomplete(tmp_path):
    frame = coupons().assign(reward=lambda x: x.reward.where(x.time < "2026-03-20"))
    frame[:1000].drop(columns="choice_old").to_csv(tmp_path / "1.csv", index=False)
    frame[1000:].assign(choice_old=frame.choice_old[2000:]).to_parquet(tmp_path / "2.parquet")
    window = {"until": "2026-03-20", "last": "7d"}
    assert (
        len(ope.read(tmp_path, **window).ids)
        == sum(len(x.ids) for x in ope.stream(tmp_path, batch_rows=700, **window))
        == 1400
    )
    with pytest.raises(ope.InputError, match="reward is nan at row 2,801"):
        ope.read(tmp_path, last="7d")
    assert "the window moves" in str(ope.evaluate(tmp_path, anytime=True, **window))


@pytest.mark.parametrize("actions", [(False, True), (0.0, 0.15), (1000, 4006381333931)])
def test_flags_amounts_and_ids_as_actions_give_one_result_from_a_frame_and_a_file(actions, tmp_path):
    frame = coupons().drop(columns="choice_old")
    expected = by_name(ope.evaluate(frame))["young"]
    for name in "action", "choice_young":
        frame[name] = np.where(frame[name] == "coupon", *actions[::-1])
    frame.assign(action=frame.action * 1).to_csv(tmp_path / "a.csv", index=False)
    for source in frame, tmp_path / "a.csv":
        found = by_name(ope.evaluate(source))["young"]
        assert found["estimator"] == "wdr" and found["value"] == pytest.approx(expected["value"], abs=0.004)


def test_a_confounder_is_never_lost_among_categories(tmp_path):
    rng = np.random.default_rng(0)
    seconds = rng.integers(-1000, 1000, 6000) * 1000
    frame = pd.DataFrame(
        {"obs_tenure": pd.to_timedelta(seconds, "s"), "obs_x": rng.random(6000), "reward": 1.0}
    )
    frame["action"] = rng.random(6000) < np.where(seconds > 0, 0.8, 0.2)
    frame.to_csv(tmp_path / "a.csv", index=False)
    for source in frame, tmp_path / "a.csv":
        np.testing.assert_array_equal(ope.read(source).steps.observations[:, 0], seconds)
    with pytest.raises(ope.InputError, match="The actions depend on obs_tenure"):
        ope.read(frame.assign(obs_tenure=[f"shop {x}" for x in seconds]))
    assert ope.read(frame.assign(obs_tenure=[f"shop {x}" for x in rng.permutation(seconds)])).notes


def test_exact_propensities_in_a_huge_catalogue_are_not_refuted():
    rng = np.random.default_rng(0)
    items = np.where(rng.random(6000) < 0.3, 7, rng.integers(0, 10**6, 6000))
    table = {"action": items, "behavior_prob": 0.7e-6 + 0.3 * (items == 7), "choice_top": 0 * items + 7}
    found = by_name(ope.evaluate(table | {"reward": rng.random(6000) < np.where(items == 7, 0.4, 0.1)}))[
        "top"
    ]
    assert found["verdict"] == "reliable" and holds(found, 0.4)
