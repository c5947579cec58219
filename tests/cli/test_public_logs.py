"""Other people's logs, opened by the command alone, against published or float64 figures."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ope_jax.core.steps import pack
from ope_jax.worlds.catalog import icu_sepsis, mixtures

CONFIGS = Path(__file__).parents[2] / "configs"


def assert_figures(candidate, plain, weighted, ess):
    assert candidate["estimates"]["is"]["value"] == pytest.approx(plain, rel=1e-4)
    assert candidate["estimates"]["wis"]["value"] == pytest.approx(weighted, rel=1e-4)
    assert candidate["ess"] == pytest.approx(ess, rel=1e-3)
    assert candidate["verdict"] != "reliable"


@pytest.mark.parametrize(
    ("log", "figures"),
    [
        ("random_all", (0.00455288, 0.00477583, 1639.5)),
        ("random_men", (0.00453356, 0.00460423, 2467.4)),
        ("bts_all", (0.00235964, 0.00233371, 340.4)),
        ("bts_men", (0.00300863, 0.00318942, 655.7)),
    ],
)
def test_open_bandit(log, figures, data, result):
    policy, campaign = log.split("_")
    how = ["--config", CONFIGS / "open_bandit.toml"]
    if policy == "random":
        how = ["--config", CONFIGS / "open_bandit_policy.toml"]
        how += ["--join", data / f"obd/derived_bts_action_dist_{campaign}.csv"]
    assert_figures(result("evaluate", data / f"obd/{log}.csv.gz", *how)["candidates"][0], *figures)


def test_reagent_cartpole(data, result):
    how = [data / "reagent/cartpole_discrete_training.json.bz2", "--config", CONFIGS / "reagent.toml"]
    uniform, logging = result("evaluate", *how, "--baseline", "uniform,logging")["candidates"]
    assert_figures(uniform, 0.253381, 9.83196, 1.575)
    assert logging["value"] == pytest.approx(119.655, rel=1e-5)


def test_reagent_pendulum(data, result):
    how = [data / "reagent/pendulum_eval.json.bz2", "--config", CONFIGS / "reagent.toml"]
    found = result("inspect", *how)
    assert (found["episodes"], found["steps"], found["propensities"]) == (43, 8600, None)
    assert any("placeholder" in note for note in found["notes"])
    (logging,) = result("evaluate", *how, "--baseline", "logging")["candidates"]
    assert logging["value"] == pytest.approx(found["returns"]["mean"], rel=1e-5)


def test_icu_sepsis_from_the_experts_log(data, result):
    world, expert, _ = icu_sepsis(data / "icu_sepsis/dynamics.npz")
    sharper = expert**2 / (expert**2).sum(1, keepdims=True)
    policies = np.concatenate([mixtures(expert, sharper, [0.1]), np.full((1, *expert.shape), 1 / 25)])
    steps = pack(world.sample(expert, 4000, seed=0))
    near, random = policies[:, steps.observations, steps.actions]
    table = {"episode": steps.episode, "step": steps.step, "reward": steps.rewards}
    table |= {"behavior_logp": steps.behavior_logp, "prob_near": near, "prob_random": random}
    pd.DataFrame(table).to_csv("icu.csv")
    near, random = result("evaluate", "icu.csv", "--gamma", 1)["candidates"]
    assert near["verdict"] == "reliable" and near["lower"] < world.values(policies[:1], 1)[0] < near["upper"]
    assert random["verdict"] in ("unreliable", "unsupported") and random["reasons"]


def test_rllib(data, result):
    found = result("inspect", data / "rllib")
    assert (found["episodes"], found["steps"], found["ends"]["unfinished"]) == (3, 200, 1)
    assert (found["actions"]["shape"], found["actions"]["count"]) == ([2], 20)
    assert any("1 of 3 episodes start late" in note for note in found["notes"])
    uniform, logging = result("evaluate", data / "rllib", "--gamma", 1, "--baseline", "uniform,logging")[
        "candidates"
    ]
    assert uniform["verdict"] != "reliable" and logging["value"] > 0


def test_vowpal_wabbit(data, result):
    def plain(name, *more):
        found = result("evaluate", data / f"vw/{name}.json", "--gamma", 1, "--baseline", "uniform", *more)
        return found["candidates"][0]["estimates"]["is"]["value"]

    assert plain("dsjson_cb") == pytest.approx(0.153453, rel=1e-5)
    assert plain("cb_simple_pdrop") == pytest.approx(1)
    events = [
        json.loads(line)["_label_ca"] for line in (data / "vw/cats_room_temp.json").read_text().splitlines()
    ]
    expected = sum(-event["cost"] * 0.01 / event["pdf_value"] for event in events) / len(events)
    assert plain("cats_room_temp", "--action-range", 0, 100) == pytest.approx(expected, rel=1e-5)
