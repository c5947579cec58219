import inspect
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import orbax.checkpoint as orbax
import pandas as pd
import pytest
from flax.serialization import to_bytes

import ope_jax as ope
from benchmarks.tables import write_table
from ope_jax.cli import settings
from ope_jax.logs.formats import sources
from tests.logs.samples import CSV, figures, random_table

ROOT = Path(__file__).parents[2]


@pytest.fixture
def log(run):
    Path("log.csv").write_text(CSV)
    return "log.csv"


def values(found, estimator="is"):
    return {each["name"]: each["estimates"][estimator]["value"] for each in found["candidates"]}


def test_flags_and_config_give_the_librarys_answer(log, result, run):
    by_flags = result("evaluate", log, "--gamma", 1, "--confidence", 0.8, "--return-bounds", -2, 2000)
    assert values(by_flags)["new"] == pytest.approx(figures(ope.read(log))["is"], rel=1e-5)
    assert (
        by_flags == ope.evaluate(ope.read(log), gamma=1, confidence=0.8, return_bounds=(-2, 2000)).to_dict()
    )
    Path("sub").mkdir()
    Path("sub/c.toml").write_text(
        'log = "../log.csv"\ngamma = 0.5\nconfidence = 0.8\nreturn_bounds = [-2, 2000]'
    )
    assert result("evaluate", "sub/c.toml", "--gamma", 1) == by_flags
    assert "new" in run("evaluate", "sub/c.toml")[1]


def test_every_setting_is_an_option_of_the_library():
    assert {setting.name for setting in settings.EVALUATING} <= set(
        inspect.signature(ope.evaluate).parameters
    )


def test_the_shipped_configs_load(result):
    assert len(result("evaluate", ROOT / "configs/example.toml")["candidates"]) == 3
    assert all("gamma" in settings.load_config(path) for path in (ROOT / "configs").glob("*.toml"))


def test_a_large_log_is_streamed_to_the_same_answer(result, monkeypatch):
    pd.DataFrame(random_table(0, episodes=200)).sample(frac=1, random_state=0).to_parquet("log.parquet")
    whole, summary = result("evaluate", "log.parquet", "--gamma", 0.9), result("inspect", "log.parquet")
    monkeypatch.setattr(sources, "LARGE_VALUES", 1)
    assert values(result("evaluate", "log.parquet", "--gamma", 0.9)) == pytest.approx(values(whole), rel=1e-5)
    assert result("inspect", "log.parquet") == summary


def test_checkpoints_become_candidates(result, run):
    rng = np.random.default_rng(0)
    seen, actions, rewards = rng.normal(size=(50, 2)), rng.integers(0, 3, 50), rng.random(50)
    table = {
        "obs_1": seen[:, 1],
        "obs_0": seen[:, 0],
        "action": actions,
        "reward": rewards,
        "behavior_prob": 1 / 3,
    }
    pd.DataFrame(table).to_csv("log.csv")
    kernels = rng.normal(size=(2, 2, 3)).astype(np.float32)
    Path("step_10.msgpack").write_bytes(to_bytes({"dense": {"kernel": kernels[1]}}))
    np.savez("step_2.npz", **{"dense/kernel": kernels[0]})
    Path("policy.py").write_text("def apply(params, seen):\n    return seen @ params['dense']['kernel']\n")
    Path("c.toml").write_text(
        'log="log.csv"\ngamma=1\nq="none"\npolicy="policy.py:apply"\ncheckpoints="step_*"'
    )
    odds = np.exp(seen @ kernels)
    expected = (3 * rewards * odds[:, np.arange(50), actions] / odds.sum(-1)).mean(1)
    found = values(result("evaluate", "c.toml"))
    assert list(found) == ["step_2", "step_10"] and list(found.values()) == pytest.approx(expected, rel=1e-4)
    assert "step_2.npz is an input" in run("evaluate", "c.toml", "--output", "step_2.npz")[2]
    for name, content, message in [
        ("step_3.pkl", b"", "a .msgpack file"),
        ("step_3.msgpack", b"\x80\x04junk", "cannot be read"),
        ("step_3.msgpack", to_bytes({"other": kernels}), "differ"),
    ]:
        Path(name).write_bytes(content)
        status, _, err = run("evaluate", "c.toml")
        assert status == 2 and name in err and message in err
        Path(name).unlink()
    with orbax.CheckpointManager(Path("run").absolute()) as manager:
        for step, kernel in zip((2, 10), kernels, strict=True):
            manager.save(step, args=orbax.args.StandardSave({"dense": {"kernel": kernel}}))
    found = values(result("evaluate", "c.toml", "--checkpoints", "run"))
    assert list(found) == ["2", "10"] and list(found.values()) == pytest.approx(expected, rel=1e-4)
    assert "no orbax checkpoint" in run("evaluate", "c.toml", "--checkpoints", "run/2/default/d")[2]


def test_the_demo_is_honest_about_the_truth(run):
    status, text, _ = run("demo", "--output", "demo.json")
    candidates = json.loads(Path("demo.json").read_text())["candidates"]
    trusted = [each for each in candidates if each["verdict"] == "reliable"]
    covered = [each["lower"] <= each["true_value"] <= each["upper"] for each in trusted]
    assert status == 0 and "better 20%" in text and len(candidates) >= 24
    assert len(trusted) >= 8 and np.mean(covered) >= 0.8
    assert {"dm", "dr"} <= set(trusted[0]["estimates"])
    assert all(each["verdict"] not in ("reliable", "caution") for each in candidates[-2:])


def test_inspect_describes_the_log(log, run):
    status, text, _ = run("inspect", log)
    assert status == 0 and "3, with 5 steps" in text and "0 = left, 1 = right" in text


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ("log.csv", "", "--gamma"),
        ("log.csv --gamma 1.5", "", "gamma is 1.5"),
        ("log.csv --gamma high", "", "invalid float value"),
        ("log.csv --gama 1", "", "--gama"),
        ("absent.csv --gamma 1", "", "no such file"),
        ("log.csv --gamma 1 --column reward=click", "", "no column 'click'"),
        ("log.csv --gamma 1 --column reward", "", "NAME=OWN"),
        ("log.csv --gamma 1 --column prob_new=none", "", "no candidates"),
        ("log.csv --gamma 1 --estimators wsi", "", "wsi"),
        ("log.csv --gamma 1 --output log.csv", "", "is an input"),
        ("log.csv --gamma 1 --html nowhere/a.html", "", "cannot be written"),
        ("log.csv --gamma 1 --policy absent.py:f", "", "cannot be loaded"),
        ("c.toml", "gamma = 1", "No log"),
        ("c.toml", "gama = 1", "did you mean 'gamma'"),
        ("c.toml", "gamma = '1'", "expected number"),
        ("c.toml", "gamma = ", "cannot be read"),
        ("c.toml", "[columns]\ngamma = 1", "Move it up"),
    ],
)
def test_bad_input_gives_one_message(arguments, config, message, log, run):
    Path("c.toml").write_text(config)
    status, out, err = run("evaluate", *arguments.split())
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert Path(log).read_text() == CSV


def test_an_interrupt_leaves_the_old_output(log, run, monkeypatch):
    assert run("evaluate", log, "--gamma", 1, "--html", "report.html")[0] == 0
    page = Path("report.html").read_bytes()
    monkeypatch.setattr(os, "replace", lambda *_: signal.raise_signal(signal.SIGINT))
    assert run("evaluate", log, "--gamma", 0.5, "--html", "report.html") == (
        130,
        "",
        "ope-jax: Interrupted.\n",
    )
    assert sorted(os.listdir()) == [log, "report.html"] and Path("report.html").read_bytes() == page


@pytest.mark.parametrize(
    ("arguments", "unneeded"),
    [
        ("evaluate --help", {"jax", "numpy", "duckdb"}),
        ("evaluate log.csv --gamma 1", {"pandas", "pyarrow", "flax", "optax", "matplotlib", "h5py"}),
    ],
)
def test_nothing_heavy_is_imported_without_need(arguments, unneeded, log):
    command = [sys.executable, "-X", "importtime", "-m", "ope_jax", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "argparse" in imported and not imported & unneeded


def test_a_second_run_compiles_nothing(tmp_path):
    table = write_table(tmp_path / "log.parquet", 2000, 2)
    script = "import ope_jax.core.budgets as b; b.COMPILE_COMMAND_CELLS = b.COMPILE_CELLS = 0; import ope_jax.__main__"
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "JAX_ENABLE_COMPILATION_CACHE": "true"}

    def run():
        command = [sys.executable, "-c", script, "evaluate", table, "--gamma", "0.9"]
        return subprocess.check_output(command, env=env), sorted((tmp_path / "ope-jax").iterdir())

    first = run()
    assert first[1] and run() == first
