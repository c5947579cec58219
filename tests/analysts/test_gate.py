"""Which way is better, than what, in which metrics and segments, and at how many looks."""

import json

import numpy as np
import pandas as pd
import pytest

import ope_jax as ope
from ope_jax.cli.main import main
from ope_jax.inference.question import Question
from tests.analysts.tables import by_name, coupons, holds


def test_minimizing_mirrors_maximizing_the_negative():
    frame = coupons().assign(choice_all="coupon")
    lower, higher = (
        ope.evaluate(frame, minimize=True, q=None),
        ope.evaluate(frame.assign(reward=-frame.reward), q=None),
    )
    assert "lower is better" in str(lower) and "higher is better" in str(higher)
    ours, theirs = lower.to_dict()["selection"], higher.to_dict()["selection"]
    assert ours["recommended"] == "old" and ours.pop("best")["value"] == pytest.approx(
        -theirs.pop("best")["value"], abs=1e-3
    )
    assert ours == theirs and lower.compare("young", "old")["better"] == "old"
    np.testing.assert_allclose(lower.to_frame()["value"], -higher.to_frame()["value"])
    np.testing.assert_allclose(*(x.to_frame()[["gain", "gain_lower"]] for x in (lower, higher)), atol=1e-6)


def upgraded(rows=40_000, seed=0):
    """Action 1 pays 0.2, action 0 nothing. The old logger took it 35% of the time; the live one, 90%."""
    rng = np.random.default_rng(seed)
    live = np.arange(rows) >= rows * 0.6
    actions = 1 * (rng.random(rows) < np.where(live, 0.9, 0.35))
    probs = {
        f"prob_{name}": np.where(actions, p, 1 - p)
        for name, p in {"old": 0.35, "live": 0.9, "new": 0.8}.items()
    }
    frame = pd.DataFrame({"action": actions, "reward": actions * (rng.random(rows) < 0.2), **probs})
    return frame.assign(
        behavior_prob=np.where(live, frame.prob_live, frame.prob_old), logger=np.where(live, "live", "old")
    )


def test_beating_the_pooled_log_is_not_beating_the_live_policy():
    frame = upgraded()
    plain = ope.evaluate(frame).to_dict()
    assert "new" in plain["selection"]["better_than_logged"] and any(
        "drifts" in note for note in plain["notes"]
    )
    assert "drifts" not in str(ope.evaluate(frame.sample(frac=1, random_state=0)))
    timed = frame.assign(time=pd.Timestamp("2026-01-01") + pd.to_timedelta(frame.index, "min")).sample(
        frac=1, random_state=0
    )
    assert "before about 2026-01-17" in " ".join(str(ope.evaluate(timed)).split())
    report = ope.evaluate(frame, against="live", require="new")
    assert not report.passed and report.to_dict()["selection"]["recommended"] is None
    assert holds(by_name(report)["new"]["gain"], -0.02) and by_name(report)["new"]["decision"] == "worse"
    assert ope.evaluate(frame, against="live", require="new", margin=-0.03).passed
    assert [ope.evaluate(frame, against="old", require="new", margin=m).passed for m in (0.05, 0.1)] == [
        True,
        False,
    ]


def test_pooled_loggers_are_their_mixture():
    frame = upgraded().assign(choice_none=0).assign(reward=lambda x: x.reward + np.sin(x.index))
    pooled = ope.read(frame, pool="logger")
    np.testing.assert_allclose(
        np.exp(pooled.steps.behavior_logp), 0.6 * frame.prob_old + 0.4 * frame.prob_live
    )
    assert (
        by_name(ope.evaluate(pooled))["none"]["stderr"] < 0.8 * by_name(ope.evaluate(frame))["none"]["stderr"]
    )
    pairs = ope.read(frame.drop(columns="behavior_prob").assign(episode=frame.index // 2), pool="logger")
    old, live = (frame[name].to_numpy().reshape(-1, 2).prod(1) for name in ("prob_old", "prob_live"))
    np.testing.assert_allclose(np.exp(pairs.episodes.behavior_logp.sum(1)), 0.6 * old + 0.4 * live)
    bad = [
        ({"logger": "gone"}, "needs a column such as prob_gone"),
        ({"logger": "new"}, "contradicts"),
        ({"obs": frame.index}, "other kinds"),
    ]
    for change, message in bad:
        with pytest.raises(ope.InputError, match=message):
            ope.read(frame.assign(**change), pool="logger")


@pytest.mark.parametrize("steps", [1, 2])
def test_metrics_and_segments_are_as_if_run_apart_but_allow_for_their_number(steps):
    frame = coupons().assign(episode=np.arange(4000) // steps, obs_age=lambda x: 1 * (x.obs_age < 40))
    frame["country"] = frame.groupby("episode").country.transform("first")
    report = ope.evaluate(frame, gamma=1, metrics=["reward", "churn"], minimize="churn", by="country")
    rows = report.to_frame()
    assert len(rows) == 16 and rows.segment.isna().sum() == 4 and "(lower is better)" in report.to_html()
    for metric, segment in ("reward", "FR"), ("churn", None), ("churn", "PE"):
        apart = frame if segment is None else frame[frame.country == segment]
        apart = ope.evaluate(apart, gamma=1, columns={"reward": metric}, minimize=metric == "churn")
        ours, theirs = (by_name(x)["young"] for x in (report.part(metric, segment), apart))
        assert ours["estimates"]["wis"] == theirs["estimates"]["wis"] | {
            k: pytest.approx(x) for k, x in theirs["estimates"]["wis"].items() if isinstance(x, float)
        }
        assert ours["value"] == pytest.approx(theirs["value"], abs=ours["stderr"])
        assert np.ptp(list(ours["simultaneous"].values())) > 1.05 * np.ptp(
            list(theirs["simultaneous"].values())
        )
    with pytest.raises(ope.InputError, match="No rows are of the segment 'US'"):
        report.part(segment="US")


def test_of_many_segments_with_no_gain_none_is_shown_better():
    frame = coupons(12_000, effect=0).assign(shop=np.arange(12_000) % 60, tiny=lambda x: x.index == 0)
    rows = ope.evaluate(frame, by="shop").to_frame()
    assert (rows.gain_lower > 0).any() and set(rows.decision) == {"cannot tell"}
    assert by_name(ope.evaluate(frame, by="tiny").part(segment=True))["young"]["decision"] == "unjudged"


def test_networks_run_once_for_all_metrics():
    calls = []
    rule = ope.Policies.from_host(
        [lambda x: calls.append(len(x)) or np.stack([40 - x[:, 0], 0 * x[:, 0]], 1)]
    )
    frame = coupons(2000).drop(columns=["choice_young", "choice_old"])
    ope.evaluate(frame, rule)
    alone = sum(calls)
    assert holds(
        by_name(ope.evaluate(frame, rule, metrics=["reward", "churn"], by="country"))["candidate 0"], 0.345
    )
    assert sum(calls) - alone <= alone


def test_a_sequence_holds_at_every_look_where_an_interval_does_not():
    sizes = 200 * np.arange(1, 201)
    sums = np.random.default_rng(0).normal(size=(4000, 200)).cumsum(1) / np.sqrt(sizes / 200)
    quantiles = [Question(anytime=True).quantile(1.96, n) for n in sizes]
    assert 0.01 < (np.abs(sums) > quantiles).any(1).mean() < 0.05 < 0.3 < (np.abs(sums) > 1.96).any(1).mean()
    once, always = (by_name(ope.evaluate(coupons(), q=None, anytime=so))["young"] for so in (False, True))
    for get in (lambda x: x), (lambda x: x["gain"]):
        ratio = (get(always)["upper"] - get(always)["lower"]) / (get(once)["upper"] - get(once)["lower"])
        assert ratio == pytest.approx(quantiles[19] / 1.96, rel=0.05)


def test_a_candidate_that_would_pass_on_a_lucky_day_does_not_with_anytime():
    def looks(seed, anytime):
        frame = coupons(2800, seed, effect=0).drop(columns="choice_old")
        return any(
            ope.evaluate(frame[:n], q=None, require="young", anytime=anytime).passed
            for n in range(200, 2801, 200)
        )

    lucky = next(seed for seed in range(50) if looks(seed, False))
    assert not looks(lucky, True)


def test_the_weekly_job_is_one_command(tmp_path, capsys):
    for day, rows in coupons(30_000).groupby("time"):
        rows.to_csv(tmp_path / f"{day:%d}.csv", index=False)
    job = f"evaluate {tmp_path}/*.csv --last 7d --metrics reward,churn --minimize churn --by country".split()
    assert main([*job, "--require", "young", "--margin", "churn=-0.03"]) == 0
    text = capsys.readouterr().out
    print(text)
    assert text.startswith("Gate passed") and "10,500 rows" in text
    assert main([*job, "--require", "young", "--output", str(tmp_path / "out.json")]) == 3
    assert (
        "On churn, young is not shown better"
        in json.loads((tmp_path / "out.json").read_text())["gate"]["reason"]
    )
    assert main(["evaluate", "--minimize", str(tmp_path / "01.csv"), "--require", "young"]) == 3
    assert (
        main(["evaluate", *map(str, tmp_path.glob("0*.csv")), "--require", "young", "--against", "old"]) == 0
    )
    capsys.readouterr()
    bad = {
        "--require yung": "did you mean 'young'",
        "--against live": "against is 'live'",
        "--margin 0.1": "name its candidate in require",
        "--require old --margin clicks=1": "no metric here",
        "--require old --margin much": "expected one number",
        f"--output {tmp_path}/20.csv": "is an input",
    }
    for flags, message in bad.items():
        assert main([*job, *flags.split()]) == 2 and message in capsys.readouterr().err


def test_a_row_with_no_segment_is_named():
    with pytest.raises(ope.InputError, match=r"country is empty at row 3.*every row needs a segment"):
        ope.evaluate(coupons(4).assign(country=["a", "b", None, "a"]), by="country")


def test_a_guardrail_with_no_events_passes_once_its_bounds_are_given():
    gate = {
        "metrics": ["reward", "churn"],
        "minimize": "churn",
        "require": "young",
        "margin": {"churn": -0.01},
    }
    frame = coupons().assign(churn=0)
    assert "the estimate for young is unreliable" in ope.evaluate(frame, **gate).to_dict()["gate"]["reason"]
    assert ope.evaluate(frame, reward_bounds=(0, 1), **gate).passed
    assert not ope.evaluate(frame, reward_bounds=(0, 100), **gate).passed
