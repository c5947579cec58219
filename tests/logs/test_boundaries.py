"""Where episodes begin and end: the log's own evidence is used, or it is refused with a way out that works."""

import numpy as np
import pandas as pd
import pytest

import ope_jax as ope
from tests.logs.samples import assert_same, contents

HALF = {"baselines": "logging"}


def read(source, batch_rows=7, **options):
    """The same whether read or streamed."""
    log = ope.read(source, **HALF, **options)
    if isinstance(source, dict):
        frame = pd.DataFrame({name: list(x) for name, x in source.items()})
        source = [frame[start : start + 5] for start in range(0, len(frame), 5)]
    assert_same(contents(*ope.stream(source, batch_rows=batch_rows, **HALF, **options)), contents(log))
    return log


def returns(log, gamma=1.0):
    return np.add.reduceat(log.steps.rewards * gamma**log.steps.step, log.steps.starts)


def walks(lengths, limit):
    """In D4RL's layout."""
    rng = np.random.default_rng(0)
    states = [rng.normal(size=(n + 1, 2)) for n in lengths]
    last = np.concatenate([np.arange(n) == n - 1 for n in lengths])
    cut = np.repeat(np.equal(lengths, limit), lengths)
    return {
        "observations": np.concatenate([x[:-1] for x in states]),
        "next_observations": np.concatenate([x[1:] for x in states]),
        "actions": rng.integers(2, size=len(last)),
        "rewards": np.ones(len(last)),
        "behavior_prob": np.full(len(last), 0.5),
        "terminals": last & ~cut,
        "timeouts": last & cut,
    }


def test_dropped_time_limit_rows_do_not_fuse_episodes():
    table = walks([6, 6, 3, 6, 2, 6, 6], 6)
    kept = ~table.pop("timeouts")
    log = read({name: x[kept] for name, x in table.items()})
    assert log.steps.lengths.tolist() == [5, 5, 3, 5, 2, 5, 5]
    assert log.steps.truncated.tolist() == [1, 1, 0, 1, 0, 1, 1] and "no end flag" in " ".join(log.notes)


def test_transitions_that_are_shuffled_or_have_no_ends_are_refused():
    table = walks([6] * 9, 9)
    order = np.random.default_rng(0).permutation(54)
    with pytest.raises(ope.InputError, match="rows are not in order"):
        ope.read({name: x[order] for name, x in table.items()})
    with pytest.raises(ope.InputError, match=r"at episode 0, step \d is not the next row's"):
        ope.read({name: x[order] for name, x in table.items() if name[0] != "t"} | {"episode": order // 6})
    del table["terminals"], table["timeouts"]
    with pytest.raises(ope.InputError, match="nothing says where episodes end"):
        ope.read(table)
    assert len(read(table, columns={"next_observation": "none"}).ids) == 54


def test_a_goal_flag_that_stays_on_until_the_time_limit():
    table = walks([20] * 10, 20)
    table["terminals"] = np.concatenate([np.arange(20) >= n for n in [30, 12, 30, 15, 16, 30, 9, 30, 17, 30]])
    with pytest.raises(ope.InputError, match=r"terminals is true .* Set terminated to none"):
        ope.read(table)
    assert read(table, columns={"terminated": "none"}).steps.lengths.tolist() == [20] * 10
    bouncing = walks([1, 1, 1, 20, 1, 1, 20, 1, 1, 1, 1, 20], 20)
    assert len(read(bouncing).ids) == 12


@pytest.mark.parametrize("episodes", [1, 3])
def test_ids_that_restart_in_each_file(tmp_path, episodes):
    for part in range(2):
        table = {"episode": np.arange(episodes).repeat(2), "reward": part, "behavior_prob": 0.5}
        pd.DataFrame(table).to_csv(tmp_path / f"{part}.csv")
    with pytest.raises(ope.InputError, match="--column episode=filename,episode"):
        ope.read(tmp_path)
    assert (
        returns(read(tmp_path, columns={"episode": ["filename", "episode"]})).tolist()
        == [0] * episodes + [2] * episodes
    )


def test_an_episode_may_run_on_into_the_next_file(tmp_path):
    for part, ids in enumerate(([1, 1, 2], [2, 2, 3])):
        pd.DataFrame({"episode": ids, "reward": 1, "behavior_prob": 0.5}).to_csv(tmp_path / f"{part}.csv")
    assert returns(read(tmp_path)).tolist() == [2, 3, 1]


@pytest.mark.parametrize("form", ["numbers", "text", "typed", "zoned"])
def test_time_orders_an_episode(form, tmp_path):
    seconds = np.arange(30).reshape(10, 3) ** 2 * 4000
    stamps = pd.Timestamp("2024-03-01") + pd.to_timedelta(seconds.ravel(), "s")
    times = {
        "numbers": seconds.ravel(),
        "text": stamps.astype(str),
        "typed": stamps,
        "zoned": stamps.tz_localize("Asia/Tokyo"),
    }
    table = {
        "episode": np.arange(10).repeat(3),
        "timestamp": times[form],
        "reward": [0, 0, 1] * 10,
        "behavior_prob": 0.5,
    }
    frame = pd.DataFrame(table).sample(frac=1, random_state=0)
    frame.to_csv(tmp_path / "log.csv"), frame.to_parquet(tmp_path / "log.parquet", index=False)
    for source in frame, tmp_path / "log.csv", tmp_path / "log.parquet":
        with pytest.raises(ope.InputError, match=r"timestamp runs backwards .* --column time=timestamp"):
            ope.read(source)
        assert returns(read(source, columns={"time": "timestamp"}), 0.5).tolist() == [0.25] * 10
        assert len(ope.read(source, columns={"time": "none"}).ids) == 10
    with pytest.raises(ope.InputError, match="Two rows have the same time"):
        ope.read({"episode": [1] * 3, "time": [2, 1, 1], "reward": [0] * 3, "behavior_prob": [0.5] * 3})


@pytest.mark.parametrize("keys", ["episode,step", "episode", "step"])
def test_closing_rows_carry_the_outcome(read_text, keys):
    rows = [(0, 0, "0,0,0.5,0.3"), (0, 1, ",-100,,"), (1, 0, "1,0,0.5,0.7"), (1, 1, ",100,,")]
    lines = [",".join([*(str(row[key == "step"]) for key in keys.split(",")), row[2]]) for row in rows]
    text = "\n".join([f"{keys},action,reward,behavior_prob,prob_new", *lines])
    assert ope.evaluate(read_text(text), gamma=0.5).to_dict()["candidates"][0]["value"] == pytest.approx(40)
    with pytest.raises(ope.InputError, match="no action at episode 0"):
        read_text("episode,action,reward,behavior_prob\n0,1,0,.5\n0,,1,\n0,1,0,.5\n")


def test_a_versioned_table_is_named(tmp_path):
    (tmp_path / "_delta_log").mkdir()
    pd.DataFrame({"reward": [1], "behavior_prob": [0.5]}).to_parquet(tmp_path / "part.parquet")
    with pytest.raises(ope.InputError, match="Delta Lake table"):
        ope.read(tmp_path)
