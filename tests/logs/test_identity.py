"""Ids and labels come back as they were written, in every format; and an unused column never matters."""

import json
import tracemalloc
from decimal import Decimal

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope

AWKWARD = [
    ["7", "07", "007", "70"],
    ["12", "1_2", "+12", "1.2e1"],
    ["09:00", "9:00", "09:00:00", "21:00"],
    ["10-1-2", "2010-01-02", "2010-1-2", "10-01-02"],
    ["0,1", "0,10", "1,0", 'a "b"'],
    ["NA", "null", "None", "true"],
    [2**60, 2**60 + 1, 2**60 + 2, -(2**60)],
]
ROWS = {"reward": [1.0, 0.0], "behavior_prob": [0.5, 0.5]}


def write(frame, kind, folder):
    path = folder / f"log.{kind}"
    if kind in ("jsonl", "json"):
        rows = frame.to_dict("records")
        path.write_text(json.dumps(rows) if kind == "json" else "\n".join(map(json.dumps, rows)))
    elif kind == "npz":
        np.savez(path, **{name: np.array(x.tolist()) for name, x in frame.items()})
    elif kind in ("csv", "parquet", "feather"):
        getattr(frame, f"to_{kind}")(path, **{"index": False} if kind == "csv" else {})
    else:
        return {"pandas": frame, "polars": polars.from_pandas(frame), "rows": frame.to_dict("records")}[kind]
    return path


@pytest.mark.parametrize(
    "kind", ["csv", "jsonl", "json", "parquet", "feather", "npz", "pandas", "polars", "rows"]
)
@given(st.sampled_from(AWKWARD), st.sampled_from(AWKWARD), st.integers(0, 2**31))
def test_a_random_log_comes_back(kind, tmp_path_factory, ids, labels, seed):
    rng = np.random.default_rng(seed)
    # The first is long, so that the rest come after any lines that a reader samples.
    episode = np.repeat(range(4), lengths := [220, *rng.integers(1, 5, 3)])
    action = np.where(episode > 0, rng.integers(4, size=len(episode)), 0)
    action[-3:] = 1, 2, 3
    table = {
        "episode": np.array(ids)[episode],
        "action": np.array(labels)[action],
        "reward": rng.normal(size=len(episode)),
    }
    frame = pd.DataFrame(table | {"behavior_prob": 0.25})
    log = ope.read(write(frame, kind, tmp_path_factory.mktemp("log")), actions=list(map(str, labels)))
    assert sorted(map(str, log.ids)) == sorted(map(str, ids))
    for k, each in enumerate(ids):
        at = log.steps.where(np.flatnonzero(log.ids.astype(str) == str(each)))
        assert len(at) == lengths[k] and log.steps.actions[at].tolist() == action[episode == k].tolist()
        np.testing.assert_allclose(log.steps.rewards[at], table["reward"][episode == k], 1e-12)


@pytest.mark.parametrize("states", [[-2, 0, 2], [5_000_000, 3, 4], [2**60, 2**60 + 1, 0]])
def test_whole_number_observations_keep_their_values(read_text, states):
    log = read_text("obs,action,reward,behavior_prob\n" + "".join(f"{state},0,1,1\n" for state in states))
    assert log.steps.observations.tolist() == states
    if max(states) > 2**31:
        with pytest.raises(ope.InputError, match="cut it to 32 bits"):
            ope.evaluate(log, ope.Policies.from_functions([lambda x: ope.Deterministic(x * 0)]), gamma=1)


def test_ids_that_are_huge_or_missing(read_text):
    text = "\n".join(json.dumps({"episode": 2**70 + i, "reward": i, "behavior_prob": 1}) for i in range(2))
    assert read_text(text, "log.jsonl").ids.tolist() == [str(2**70), str(2**70 + 1)]
    with pytest.raises(ope.InputError, match=r"episode is 'NA' at row 2"):
        read_text("episode,reward,behavior_prob\n1,0,1\nNA,0,1\nNA,0,1\n")
    with pytest.raises(ope.InputError, match="episode is empty at row 2"):
        ope.read(ROWS | {"episode": pd.array(["a", pd.NA])})


def test_stray_quotes_are_refused_and_real_ones_read(read_text):
    with pytest.raises(ope.InputError, match="quote in column 'note'"):
        read_text('reward,note,behavior_prob\n1,",.5\n2,x,.5\n3,",.5\n4,y,.5\n')
    text = f'reward,note,behavior_prob\nTRUE,"one, two\nthree",.5\nFALSE,{"x" * 200_000},.5\n'
    assert read_text(text).steps.rewards.tolist() == [1, 0]


@pytest.mark.parametrize("kind", ["parquet", "jsonl", "pandas", "polars"])
def test_names_that_differ_only_in_case(kind, tmp_path):
    source = write(pd.DataFrame({"Reward": [5.0, 6.0], **ROWS}), kind, tmp_path)
    with pytest.raises(ope.InputError, match="2 columns named"):
        ope.read(source)
    for name, rewards in {"reward": [1, 0], "Reward": [5, 6]}.items():
        assert ope.read(source, columns={"reward": name}).steps.rewards.tolist() == rewards


def test_unused_columns_of_any_type():
    unused = {
        "band": pd.cut([1, 2], 2),
        "month": pd.period_range("2024-01", periods=2, freq="M"),
        "sparse": pd.arrays.SparseArray([0, 1]),
        "thing": [object(), {1}],
        "wave": [1j, 2j],
    }
    half = np.float16(ROWS["reward"])
    frames = (
        pd.DataFrame(ROWS | unused | {"reward": half}),
        pd.DataFrame(ROWS | {"reward": [Decimal(1), Decimal(0)]}),
        pyarrow.table(ROWS | {"reward": half, "big": pyarrow.array([1, 2], pyarrow.decimal256(60))}),
        polars.DataFrame(ROWS | {"thing": polars.Series([object(), 1], dtype=polars.Object)}),
    )
    assert [ope.read(frame).steps.rewards.tolist() for frame in frames] == [[1, 0]] * 4
    lookup = {"action": [0, 1], "prob_new": [0.2, 0.8], "tags": [[1], [1, 2]]}
    assert ope.read(ROWS | {"action": [0, 1]}, join=lookup).names == ("new",)


def test_unused_features_cost_no_memory(read_text):
    label = {"_label_cost": -1, "_label_probability": 0.5, "_label_Action": 1, "a": [1, 2], "p": [0.5, 0.5]}
    text = "\n".join(json.dumps(label | {"c": {"u": {f"f{i}": 1}}}) for i in range(3000))
    tracemalloc.start()
    assert len(read_text(text, "log.json").ids) == 3000
    assert tracemalloc.get_traced_memory()[1] < 20e6
    tracemalloc.stop()
