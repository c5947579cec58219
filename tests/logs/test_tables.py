import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from tests.logs.samples import assert_same, contents, figures, padded_log, random_table

BANDIT = {
    "action": [0, 1, 1],
    "reward": [1.0, 0.0, 2.0],
    "behavior_prob": [0.5] * 3,
    "prob_a": [0.2, 0.8, 0.8],
}
STEPS = BANDIT | {"episode": [7, 7, 8], "step": [0, 1, 0]}


def without(table, *names):
    return {name: column for name, column in table.items() if name not in names}


def test_every_column_lands_in_its_field():
    table = random_table(0)
    log = ope.read(table)
    steps, last = log.steps, np.cumsum(np.bincount(table["episode"])) - 1
    assert log.names == ("a", "b") and log.action_labels == ("down", "stay", "up")
    assert steps.actions.dtype.kind == "i" and steps.clusters.dtype == np.int64
    assert [log.action_labels[action] for action in steps.actions] == list(table["action"])
    np.testing.assert_array_equal(steps.rewards, table["reward"])
    np.testing.assert_array_equal(steps.behavior_logp, np.log(table["behavior_prob"]))
    np.testing.assert_array_equal(log.step_candidates.logp, [np.log(table["prob_a"]), table["logp_b"]])
    colours = table["obs_colour"][:, None] == np.array(sorted(set(table["obs_colour"])))
    np.testing.assert_array_equal(steps.observations, np.c_[table["obs_size"], colours].astype(np.float32))
    for field, column in [("terminated",) * 2, ("truncated",) * 2, ("weights", "row_weight")]:
        np.testing.assert_array_equal(getattr(steps, field), table[column][last])
    assert len(set(zip(steps.clusters, table["cluster"][last], strict=True))) == len(set(steps.clusters)) == 7
    assert any("10 of 30 episodes never finish" in note for note in log.notes)


@given(st.integers(0, 1000), st.sampled_from(["rows", "episodes"]), st.sampled_from(["int", "huge", "text"]))
def test_row_order_and_the_kind_of_id_do_not_matter(seed, shuffled, kind):
    table, rng = random_table(seed), np.random.default_rng(seed)
    expected = contents(ope.read(table))
    by = rng.permutation(30)[table["episode"]] if shuffled == "episodes" else rng.random(len(table["step"]))
    if kind == "huge":
        table["episode"] = (table["episode"] - 15) * 2**59 + 1
    elif kind == "text":
        table["episode"] = np.array([f"run-{i}" for i in table["episode"]])
    table["step"] = table["step"] + seed % 2
    assert_same(contents(ope.read(padded_log(table, np.argsort(by, kind="stable")))), expected)


SAVERS = {
    "log.csv": lambda frame, path: frame.to_csv(path),
    "log.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    **{f"log.csv.{end}": lambda frame, path: frame.to_csv(path) for end in ("gz", "bz2", "xz", "zip")},
    "log.jsonl": lambda frame, path: pl.from_pandas(frame).write_ndjson(path),
    "log.json": lambda frame, path: pl.from_pandas(frame).write_json(path),
    "it's [1] *.parquet": lambda frame, path: frame.to_parquet(path),
    "log.feather": lambda frame, path: frame.to_feather(path),
}


@pytest.mark.parametrize("name", SAVERS)
def test_file_formats_agree(name, tmp_path):
    table = random_table(1)
    folder = tmp_path / "step=5"  # not a partition of this log
    folder.mkdir()
    SAVERS[name](pd.DataFrame(table), folder / name)
    assert_same(contents(ope.read(folder / name)), contents(ope.read(table)))


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        lambda table: pd.DataFrame(table).astype({"action": "category"}).set_index(["episode", "step"]),
        lambda table: pl.from_arrow(pa.table(table)),
        lambda table: pl.from_arrow(pa.table(table)).lazy(),
        pa.table,
        pa.record_batch,
    ],
)
def test_frames_agree(make):
    table = random_table(2)
    assert_same(contents(ope.read(make(table))), contents(ope.read(table)))


def test_names_that_look_like_sql_are_only_names(tmp_path):
    name = "r\"); SELECT 1; --'"
    pd.DataFrame(without(BANDIT, "reward") | {name: [4, 5, 6]}).to_parquet(tmp_path / "log.parquet")
    assert list(ope.read(tmp_path / "log.parquet", columns={"reward": name}).steps.rewards) == [4, 5, 6]


def test_logs_are_taken_in_float64_and_zero_stays_zero():
    given = np.array([1e-30, 0.0, 0.3], np.float32)
    logp = ope.read(BANDIT | {"prob_a": given}).step_candidates.logp[0]
    assert list(logp) == [np.log(float(given[0])), -np.inf, np.log(float(given[2]))]


def test_rows_without_episodes_are_episodes_and_it_is_said():
    log = ope.read(BANDIT)
    assert list(log.steps.lengths) == [1, 1, 1] and "each row is a decision" in log.notes[0]


@pytest.mark.parametrize(
    "marks",
    [{"done": [0, 1, 1]}, {"done": ["FALSE", "TRUE", "yes"]}, {"step": [1, 2, 1]}, {"episode": [1, 1, 2]}],
)
def test_one_column_is_enough_to_mark_episodes(marks):
    assert list(ope.read(BANDIT | marks).steps.lengths) == [2, 1]


def test_done_and_truncated_give_terminated():
    steps = ope.read(STEPS | {"done": [0, 1, 1], "truncated": [0, 0, 1]}).steps
    assert (list(steps.terminated), list(steps.truncated)) == ([True, False], [False, True])


def test_late_episodes_can_be_dropped_or_kept():
    table = STEPS | {"step": [0, 1, 4]}
    dropped, kept = ope.read(table, late="drop"), ope.read(table, late="keep")
    assert list(dropped.ids) == [7] and "left out: 1 of 3 steps" in dropped.notes[-1]
    assert list(kept.ids) == [7, 8] and "1 of 2 episodes start late" in kept.notes[-1]


@pytest.mark.parametrize(
    "form", ["probs_new[{}]", "prob_new[{}]", "probs_new_{}", "probs_new.{}", "PROBS NEW {}"]
)
def test_per_action_columns_go_by_label_not_position(form):
    table = {"action": ["b", "a"], "behavior_prob": [0.5, 0.5], "reward": [1, 0]}
    log = ope.read(table | {form.format("b"): [0.9, 0.9], form.format("a"): [0.1, 0.1]})
    assert isinstance(log.candidates, ope.ActionProbs)
    assert figures(log)["is"] == pytest.approx(0.9)


def test_whole_distributions_from_patterns_and_lists():
    table = {"action": [3, 1], "reward": [1, 0], "m1": [0.2, 1], "m3": [0.8, 0], "probs_x": [[0.4, 0.6]] * 2}
    log = ope.read(pa.table(table), columns={"behavior_probs": "m*"}, baselines=["uniform", "logging"])
    np.testing.assert_allclose(np.exp(log.steps.behavior_logp), [0.8, 1])
    np.testing.assert_allclose(log.step_candidates.probs[:, 0], [[0.4, 0.6], [0.5, 0.5], [0.2, 0.8]])
    assert log.action_labels == ("1", "3") and list(log.steps.actions) == [1, 0]


def test_uniform_is_over_logged_declared_or_available_actions():
    table = without(BANDIT, "prob_a") | {"action": [1, 2, 4]}
    assert np.exp(ope.read(table, baselines="uniform").step_candidates.logp[0, 0]) == pytest.approx(1 / 3)
    assert np.exp(
        ope.read(table, baselines="uniform", actions=8).step_candidates.logp[0, 0]
    ) == pytest.approx(1 / 8)
    masked = ope.read(table | {"action_mask": [[0, 1, 1, 1, 1]] * 3}, baselines="uniform")
    assert list(masked.step_candidates.probs[0, 0]) == [0, 0.25, 0.25, 0.25, 0.25]
    ranged = ope.read(table, baselines="uniform", action_range=(0, 2))
    assert list(np.exp(ranged.step_candidates.logp[0])) == [0.5, 0.5, 0]


def test_actions_are_integers_if_discrete_and_floats_if_not():
    assert ope.read(BANDIT | {"action": [0.0, 1.0, 1.0]}).steps.actions.dtype.kind == "i"
    assert ope.read(BANDIT | {"action": ["0", "2", "2"]}).steps.actions.tolist() == [0, 2, 2]
    assert ope.read(BANDIT | {"action": list("aAb")}, actions=["b", "a"]).steps.actions.tolist() == [1, 1, 0]
    assert ope.read(BANDIT | {"action": [-1, 0, 1]}).action_labels == ("-1", "0", "1")
    assert ope.read(BANDIT, actions="continuous").steps.actions.dtype.kind == "f"
    dense = ope.read(BANDIT | {"action": [0.1, 0.2, 0.3], "behavior_prob": [4.0, 2, 1]})
    assert dense.steps.actions.dtype.kind == "f" and dense.steps.behavior_logp[0] == np.log(4)


def test_one_column_gives_states_and_nested_ones_give_features():
    assert ope.read(BANDIT | {"state": [5, 0, 2], "state_next": [0, 2, 1]}).steps.observations.tolist() == [
        5,
        0,
        2,
    ]
    assert ope.read(BANDIT | {"state": ["b", "a", "b"]}).steps.observations.tolist() == [1, 0, 1]
    nested = pa.table(BANDIT | {"obs": [{"at": [i, 2.5], "kind": kind} for i, kind in enumerate("xyx")]})
    found = ope.read(nested).steps.observations
    assert found.dtype == np.float32 and found.tolist() == [[0, 2.5, 1, 0], [1, 2.5, 0, 1], [2, 2.5, 1, 0]]
    mapped = pa.array([[("2", 1.5), ("10", 2.5)]] * 3, pa.map_(pa.string(), pa.float64()))
    assert ope.read(pa.table(BANDIT | {"obs": mapped})).steps.observations[0].tolist() == [1.5, 2.5]


def test_the_final_observation_may_be_empty_after_a_terminal_step():
    table = STEPS | {"state": ["a", "b", "a"], "next_state": ["b", None, "c"]}
    log = ope.read(table | {"terminated": [0, 1, 0], "truncated": [0, 0, 1]})
    assert log.steps.final_observations[1] == 2


def test_propensities_are_absent_only_where_they_can_be_estimated():
    table = without(BANDIT, "behavior_prob")
    assert ope.read(table | {"obs": [1, 2, 3]}).steps.behavior_logp is None
    assert ope.read(table, columns={"behavior_prob": None}).steps.behavior_logp is None
    placeholder = ope.read(table | {"action": [0.1, 0.2, 0.3], "behavior_prob": [1, 1, 1]})
    assert placeholder.steps.behavior_logp is None and "all 3 rows" in placeholder.notes[-1]


@pytest.mark.parametrize(
    "name",
    ["behaviour_prob", "behavior_porb", "propensity", "pscore", "action_prob", "prob_behavior", "log_prob"],
)
def test_a_near_miss_never_switches_to_estimated_propensities(name):
    with pytest.raises(ope.InputError, match=f"but there is '{name}'"):
        ope.read(without(BANDIT, "behavior_prob") | {name: [0.5] * 3, "obs": [1, 2, 3]})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (STEPS | {"reward": [1, np.nan, 2]}, r"reward is nan at row 2 \(episode 7, step 1\)"),
        (STEPS | {"reward": [1, 2, np.inf]}, "reward is inf at row 3"),
        (STEPS | {"reward": [1, 2]}, "differ in their number of rows"),
        (STEPS | {"reward": [[1, 2]] * 3}, "one value for each row"),
        (STEPS | {"behavior_prob": [0.5, -0.69, 0.5]}, "behavior_prob is -0.69 at row 2.*behavior_logp"),
        (STEPS | {"prob_a": [0.5, 0.5, 2]}, r"prob_a is 2.0 at row 3.*\[0, 1\]"),
        (STEPS | {"logp_b": [0.5] * 3}, "logp_b is 0.5 at row 1.*at most 0"),
        (STEPS | {"behavior_prob": [1, 2, 1], "behavior_logp": [0, 0, 0]}, "2.0 at row 2.*contradicts"),
        (STEPS | {"behavior_probs": [[0.9, 0.1]] * 3}, "episode 7, step 0.*contradicts"),
        (STEPS | {"probs_b": [[0.5, 0.2]] * 3}, "sum to 1"),
        (STEPS | {"probs_b": [[0.5, 0.5]] * 3, "action": [0, 2, 1]}, "action is 2 at episode 7, step 1"),
        (STEPS | {"probs_b": [[0.5, 0.5]] * 3, "action": list("xyx")}, "which action is which"),
        (STEPS | {"probs_b[x]": [1] * 3, "probs_b[y]": [0] * 3, "action": list("xyz")}, "'z' at episode 8"),
        (STEPS | {"prob_b_0": [0.3] * 3, "prob_b_1": [0.7] * 3}, "may be 2 candidates"),
        (STEPS | {"action_mask": [[1, 0]] * 3}, "not available"),
        (STEPS | {"action": ["1", "n/a", "0"]}, "holds numbers, but also 'n/a'"),
        (STEPS | {"action": ["left", "Left", "right"]}, "look alike: 'Left', 'left'"),
        (STEPS | {"reward": ["1", "-", "0"]}, "reward is '-' at row 2"),
        (STEPS | {"step": [0, 0, 0]}, "two rows for episode 7, step 0"),
        (STEPS | {"step": [0, 2, 0]}, "episode 7, step 2: there is no step 1"),
        (STEPS | {"step": [0, 0.5, 0]}, "whole number"),
        (STEPS | {"step": [0, 1, 1]}, r"1 of 2 episodes start late, after step 0 \(episode 8, step 1\)"),
        (STEPS | {"episode": ["a", None, "b"]}, "episode is empty at row 2"),
        (STEPS | {"done": [1, 1, 1]}, "end flag is set at episode 7, step 0"),
        (STEPS | {"done": [0, 0, 1], "terminated": [0, 1, 0]}, "done is False at row 2.*contradicts"),
        (STEPS | {"row_weight": [1, 2, 1]}, "same throughout an episode"),
        (STEPS | {"row_weight": [0, 0, 1]}, "positive"),
        (STEPS | {"obs_a": [1, 2, np.inf]}, "obs_a is inf at row 3"),
        (STEPS | {"Reward": [1, 2, 3]}, "2 columns named"),
        (without(STEPS, "reward") | {"rewrad": [1, 2, 3]}, "no column 'reward', but there is 'rewrad'"),
        (without(STEPS, "episode") | {"epsiode": [1, 1, 2]}, "no column 'episode', but there is 'epsiode'"),
        (without(STEPS, "behavior_prob"), "no column 'behavior_prob'"),
        ({name: [] for name in STEPS}, "empty"),
        (3, "Expected a path"),
        ("nowhere.csv", "no such file"),
    ],
)
def test_bad_input_is_named(table, message):
    with pytest.raises(ope.InputError, match=message):
        ope.read(table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"colums": {}}, "did you mean 'columns'"),
        ({"columns": {"rewad": "reward"}}, "did you mean 'reward'"),
        ({"columns": {"reward": "rewards"}}, "no column 'rewards': did you mean 'reward'"),
        ({"baselines": ["unifrom"]}, "did you mean 'uniform'"),
        ({"actions": 1}, "action is 1 at episode 7, step 1"),
        ({"action_range": (2, 1)}, "action_range"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ope.InputError, match=message):
        ope.read(STEPS, **options)


def test_a_second_table_is_joined_by_key():
    table = random_table(3)
    second = padded_log(
        {name: table[name] for name in ("episode", "step", "prob_a", "logp_b")}, slice(None, None, -1)
    )
    log = without(table, "prob_a", "logp_b")
    assert_same(contents(ope.read(log, join=second)), contents(ope.read(table)))
    with pytest.raises(ope.InputError, match=r"2 rows have no match.*episode 29"):
        ope.read(log, join=padded_log(second, slice(2, None)))
    with pytest.raises(ope.InputError, match="1 rows repeat"):
        ope.read(log, join=padded_log(second, [0, 0, 1]))


def test_a_second_table_is_joined_by_action_and_context():
    log = without(BANDIT, "prob_a") | {"action": list("xyy"), "slot": [1, 1, 2]}
    wide = {"action": ["y", "x"], "s1": [0.1, 0.9], "s2": [0.3, 0.7]}
    long = {"action": list("xxyy"), "slot": [1, 2, 1, 2], "prob_p": [0.9, 0.7, 0.1, 0.3]}
    for found in ope.read(log, join=wide, columns={"prob_p": "s{slot}"}), ope.read(log, join=long):
        np.testing.assert_allclose(np.exp(found.step_candidates.logp), [[0.9, 0.1, 0.3]])
