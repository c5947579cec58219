"""Files as Vowpal Wabbit, ReAgent, RLlib, Minari and d3rlpy write them."""

import json

import gymnasium.spaces as spaces
import h5py
import numpy as np
import pandas as pd
import pytest
from minari.serialization import serialize_space

import ope_jax as ope
from tests.logs.samples import figures


def lines(*records):
    return "".join((each if isinstance(each, str) else json.dumps(each)) + "\n" for each in records)


def uniform_value(log, estimator="wis", **options):
    return ope.evaluate(log, gamma=1, **options).to_dict()["candidates"][0]["estimates"][estimator]["value"]


def test_dsjson_with_lines_that_are_no_events(read_text):
    context = {"u": {"age": 3, "_tag": "x"}, "_multi": [{}, {}]}
    event = {
        "_label_Cost": -2,
        "_label_probability": 0.7,
        "_label_Action": 1,
        "a": [1, 0],
        "p": [0.7, 0.3],
        "c": context,
    }
    text = lines(
        "[checkpoint, 3]",
        event,
        {"RewardValue": 1, "EventId": "e"},
        '{"x": 1, "x": 2, ' + json.dumps(event)[1:],
    )
    log = read_text(text, "log.json", columns={"observation": "c"})
    assert log.steps.actions.tolist() == [1, 1] and log.steps.behavior_probs.tolist() == [[0.3, 0.7]] * 2
    assert log.origin.features == ("c.u.age",) and log.steps.rewards.tolist() == [2, 2]
    assert "1 lines hold no event" in log.notes[0] and "1 lines have no cost" in log.notes[1]


def test_vowpal_wabbit_text(read_text):
    log = read_text("2:-1:0.25 | a b:3\n| a\n1:0.5:0.5 |u c\n", "log.txt", columns={"observation": "c"})
    assert (log.steps.actions.tolist(), log.steps.rewards.tolist()) == ([1, 0], [1, -0.5])
    assert log.steps.observations.tolist() == [[1, 3, 0], [0, 0, 1]]


def test_vowpal_wabbit_files(data):
    def read(name):
        return ope.read(data / "vw" / name, baselines="uniform")

    assert read("cb_features_w_zero_vals.dsjson").steps.actions.tolist() == [0, 0]
    assert figures(read("cb_test256.json"))["is"] == pytest.approx(-1 / 3)
    blocks = [block.splitlines()[1:] for block in (data / "vw/cb_load.dat").read_text().strip().split("\n\n")]
    labels = [
        (len(block), *line.split()[0].split(":")) for block in blocks for line in block if line[0] != "|"
    ]
    expected = np.mean([-float(cost) / float(prob) / count for count, _, cost, prob in labels])
    assert uniform_value(read("cb_load.dat"), "is") == pytest.approx(expected)
    with pytest.raises(ope.InputError, match="several slots"):
        read("ccb_data.json")


@pytest.mark.parametrize("named", [lambda name: name, lambda name: {str(ord(name)): 1.0}])
def test_reagent_as_documented(read_text, named):
    def row(time, action, possible, features):
        fields = {"action": action and named(action), "possible_actions": list(map(named, possible))}
        prob = 0.5 if action else None
        return {
            "mdp_id": "m",
            "sequence_number": time,
            "state_features": features,
            "reward": 1,
            "action_probability": prob,
        } | fields

    text = lines(row(1700, "c", "ac", {"2": 5.0}), row(1500, "a", "abc", {"1": 4.0}), row(1900, None, "", {}))
    log = read_text(text, "log.json", baselines="uniform")
    assert log.steps.actions.tolist() == [0, 2] and log.steps.rewards.tolist() == [1, 2]
    assert log.steps.observations.tolist() == [[4, 0], [0, 5]]
    np.testing.assert_allclose(log.step_candidates.probs[0], [[1 / 3] * 3, [0.5, 0, 0.5]])


def test_reagent_and_d3rlpy_files(data):
    zipped = ope.read(data / "reagent/discrete_action_dqn_workflow.zip").steps
    assert zipped.rewards.sum() / len(zipped.lengths) == pytest.approx(17.9, abs=0.05)
    closed = ope.read(data / "reagent/sample_datasets_cartpole_pre_timeline.json.gz").steps
    assert closed.behavior_logp is None and len(closed.rewards) == 16_043 - 94  # which close an episode
    assert len(ope.read(data / "d3rlpy/cartpole_random_v1.1.0.h5").ids) == 4512
    column = {
        "actions": np.array([[0], [1]]),
        "rewards": [1, 1],
        "behavior_prob": [0.5] * 2,
        "terminals": [0, 1],
    }
    assert uniform_value(ope.read(column, baselines="uniform"), "is") == 2


def test_rllib_files(data):
    def read(name, **options):
        return ope.read(data / "rllib_written" / name, **options)

    packed, table = (read(name).steps for name in ("default_episodes", "tab_cartpole"))
    assert sorted(packed.lengths) == sorted(table.lengths) and packed.behavior_probs is not None
    for name in "behavior_logp", "observations":
        np.testing.assert_allclose(*(np.sort(getattr(each, name), 0) for each in (packed, table)), atol=1e-6)
    assert uniform_value(read("tab_long_maxrows", baselines="logging"), "wpdis", q=None) == pytest.approx(
        20, abs=0.3
    )
    with pytest.raises(ope.InputError, match="repeats the rows of"):
        read("tab_cartpole_3calls")
    assert "normalised" in " ".join(read("tab_pendulum").notes)
    estimated = read("old_dqn_toy", columns={"behavior_prob": "none"}, baselines="uniform")
    assert estimated.steps.behavior_logp is None and uniform_value(estimated, "wdr") == pytest.approx(
        1.5, abs=0.15
    )


def test_rllib_dict_actions_and_infos(read_text):
    batch = {"type": "SampleBatch", "eps_id": [1, 1], "t": [0, 1], "rewards": [1, 2], "dones": [False, True]}
    batch |= {
        "actions": [{"a": 0, "b": 1}, {"a": 2, "b": 0}],
        "infos": [{"p": 0.5}, {"p": 0.25, "note": "x"}],
    }
    steps = read_text(lines(batch), "log.json", columns={"behavior_prob": "infos.p"}).steps
    assert steps.actions.tolist() == [[0, 1], [2, 0]] and np.exp(steps.behavior_logp).tolist() == [0.5, 0.25]


def minari(folder, observation, action, episode):
    """As version 0.4 stores it."""
    with h5py.File(folder / "main_data.hdf5", "w") as file:
        file.attrs.update(
            observation_space=serialize_space(observation),
            action_space=serialize_space(action),
            total_episodes=1,
        )
        for name, x in (
            episode | {"rewards": [1.0, 1.0], "terminations": [0, 1], "truncations": [0, 0]}
        ).items():
            file[f"episode_0/{name}"] = x
    return folder


def test_minari_spaces(tmp_path):
    keys = ["dist_to_next_gate", "x1", "x10", "x2"]
    parts = spaces.Dict({key: spaces.Box(0, 9, (1,)) for key in keys})
    episode = {f"observations/{key}": np.full((3, 1), i + 0.5) for i, key in enumerate(keys)}
    episode |= {"actions": [[0, 4], [1, 0]], "infos/prob": [1.0, 0.3, 0.3]}
    log = ope.read(minari(tmp_path, parts, spaces.MultiDiscrete([2, 5]), episode), baselines="uniform")
    assert log.steps.observations.tolist() == [[0.5, 1.5, 2.5, 3.5]] * 2 and log.steps.behavior_logp is None
    np.testing.assert_allclose(np.exp(log.step_candidates.logp), 0.1)
    shifted = minari(
        tmp_path,
        spaces.Discrete(5, start=-2),
        spaces.Discrete(2),
        {"observations": [-2, 2, 0], "actions": [0, 1]},
    )
    assert ope.read(shifted).steps.observations.tolist() == [-2, 2]


def test_a_reagent_config_of_the_first_release_still_works(data):
    columns = {
        "episode": "mdp_id",
        "step": "sequence_number",
        "behavior_prob": "propensity",
        "observation": "state_features",
    }
    old, new = (
        ope.read(data / "reagent/cartpole_discrete_training.json.bz2", columns=each) for each in (columns, {})
    )
    pd.testing.assert_series_equal(*(pd.Series(each.steps.behavior_logp) for each in (old, new)))
