import gc
import tempfile
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ope_jax as ope
from ope_jax.logs.formats import sources
from ope_jax.logs.stream import Stream, read_or_stream
from tests.logs.samples import assert_same, contents, padded_log, random_table


def cut(table, parts):
    return [padded_log(table, index) for index in np.array_split(np.arange(len(table["reward"])), parts)]


@given(
    st.integers(0, 1000),
    st.sampled_from(["sorted", "shuffled", "interleaved", "text ids", "flags only", "bandit"]),
    st.integers(1, 9),
    st.integers(1, 60),
)
def test_batches_hold_what_read_gives(seed, order, parts, batch_rows):
    table, rng = random_table(seed, episodes=15), np.random.default_rng(seed)
    if order in ("shuffled", "text ids"):
        table = padded_log(table, rng.permutation(len(table["step"])))
    if order == "text ids":
        table["episode"] = np.array([f"e{i}" for i in table["episode"]], object)
    if order == "interleaved":
        table = padded_log(table, np.argsort(table.pop("step"), kind="stable"))
    if order in ("flags only", "bandit"):
        for name in (
            "episode",
            "step",
            "row_weight",
            "cluster",
            *("terminated", "truncated") * (order == "bandit"),
        ):
            del table[name]
    whole, streamed = ope.read(table), ope.stream(cut(table, parts), batch_rows=batch_rows)
    for _ in range(2):
        batches = list(streamed)
        assert_same(contents(*batches), contents(whole))
    assert list(np.concatenate([log.ids for log in batches])) == list(whole.ids)
    assert batches[-1].notes == whole.notes and batches[0].action_labels == whole.action_labels


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_folder_of_parquet_files(shuffled, tmp_path):
    table = random_table(0, episodes=700)
    frame = pd.DataFrame(table).sample(frac=1, random_state=0) if shuffled else pd.DataFrame(table)
    frame[:1500].to_parquet(tmp_path / "part-2.parquet", row_group_size=170, index=False)
    frame[1500:].iloc[:, ::-1].to_parquet(tmp_path / "part-10.parquet", index=False)
    (tmp_path / "_SUCCESS").touch()
    batches = list(ope.stream(tmp_path, batch_rows=400))
    assert max(len(log.steps.rewards) for log in batches) < 850
    assert_same(contents(*batches), contents(ope.read(table)))


def test_partition_folders_are_columns(tmp_path):
    table = random_table(1, episodes=4)
    pd.DataFrame(table).to_parquet(tmp_path, partition_cols=["episode"])
    assert_same(contents(*ope.stream(tmp_path)), contents(ope.read(table)))


def test_kinds_are_decided_over_the_whole_log():
    first = {"episode": [1], "action": [1.0], "reward": [0], "behavior_prob": [2.0], "prob_a": [1]}
    batches = list(ope.stream([first, first | {"episode": ["x"], "action": [0.5]}], batch_rows=1))
    assert [log.steps.actions.dtype.kind for log in batches] == ["f", "f"]


@pytest.mark.parametrize("damage", ["truncated", "pages", "empty", "columns", "unknown"])
def test_a_bad_file_is_named_and_never_skipped(damage, tmp_path):
    frames = [pd.DataFrame(part) for part in cut(random_table(2), 3)]
    for i, frame in enumerate(frames):
        frame.to_parquet(tmp_path / f"{i}.parquet")
    bad = tmp_path / "1.parquet"
    content = bad.read_bytes()
    if damage == "columns":
        frames[1].drop(columns="prob_a").to_parquet(bad)
    elif damage == "unknown":
        bad.rename(tmp_path / "1.parquet.partial")
    else:
        zeroed = content[:4] + bytes(400) + content[404:]
        bad.write_bytes({"truncated": content[:-20], "pages": zeroed, "empty": b""}[damage])
    with pytest.raises(ope.InputError, match=r"1\.parquet"):
        list(ope.stream(tmp_path))


def test_sources_that_cannot_be_read_again_are_refused():
    parts = cut(random_table(3), 3)
    with pytest.raises(ope.InputError, match="only once"):
        ope.stream(iter(parts))
    streamed = ope.stream(parts)
    parts.pop()
    with pytest.raises(ope.InputError, match="changed between passes"):
        list(streamed)


def test_sorted_files_go_with_the_stream(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    streamed = ope.stream(cut(random_table(4), 3)[::-1], batch_rows=20)
    assert list(tmp_path.iterdir())
    del streamed
    gc.collect()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("order", [1, -1])
def test_memory_does_not_follow_the_size_of_the_log(order):
    class Batches:
        def __init__(self, count):
            self.count = count

        def __iter__(self):
            for i in range(self.count)[::order]:
                row = np.arange(i * 50_000, (i + 1) * 50_000)
                half = {name: np.full(len(row), 0.5) for name in ("reward", "behavior_prob", "prob_a")}
                yield {"episode": row // 7, "step": row % 7} | half

    def peak(count):
        tracemalloc.start()
        steps = sum(len(log.steps.rewards) for log in ope.stream(Batches(count), batch_rows=50_000))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert steps == count * 50_000
        return found

    peak(1)
    assert peak(40) < 1.5 * peak(4)


def test_only_large_files_are_streamed(tmp_path, monkeypatch):
    pd.DataFrame(random_table(5)).to_parquet(tmp_path / "log.parquet")
    assert isinstance(read_or_stream(tmp_path), ope.Log)
    monkeypatch.setattr(sources, "LARGE_VALUES", 100)
    assert isinstance(read_or_stream(tmp_path), Stream)
