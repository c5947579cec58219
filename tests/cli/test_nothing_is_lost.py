"""Outputs never replace inputs, temporary files go, and text from a file stays text."""

import gzip
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

LOG = "episode,obs,action,reward,behavior_prob,prob_new\n100,0.5,0,1,0.5,0.5\n200,1.5,1,0,0.5,0.5\n"
RULE = "def f(x):\n    return x * np.array([2, 3])\n"


@pytest.mark.parametrize(
    ("policy", "target"), [("p.py:f", "p.py"), ("p:f", "p.py"), ("p.py:f", "helper_of_p.py")]
)
def test_a_policy_is_an_input(run, policy, target):
    Path("log.csv").write_text(LOG), Path("helper_of_p.py").write_text("import numpy as np\n")
    Path("p.py").write_text("from helper_of_p import np\n" + RULE)
    before = Path(target).read_text()
    status, _, err = run("evaluate", "log.csv", "--gamma", 1, "--policy", policy, "--output", target)
    sys.modules.pop("p", None), sys.modules.pop("helper_of_p", None)
    assert status == 2 and "is an input" in err and Path(target).read_text() == before


def test_a_redirected_standard_output_is_not_replaced(tmp_path):
    (tmp_path / "runs.log").write_text("earlier\n")
    with (tmp_path / "runs.log").open("a") as out:
        done = subprocess.run(
            [sys.executable, "-m", "ope_jax", "demo", "--output", "/dev/stdout"], stdout=out
        )
    assert done.returncode == 2 and (tmp_path / "runs.log").read_text() == "earlier\n"


def test_temporary_files_go_on_a_hangup(run, tmp_path, monkeypatch):
    Path("log.csv.gz").write_bytes(gzip.compress(LOG.encode()))
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))

    def hang_up(*_):
        assert any(scratch.iterdir())
        os.kill(os.getpid(), signal.SIGHUP)

    monkeypatch.setattr("ope_jax.logs.scan.parse", hang_up)
    assert run("evaluate", "log.csv.gz", "--gamma", 1)[0] == 128 + signal.SIGHUP and not any(
        scratch.iterdir()
    )


def test_unusual_but_ordinary_arguments(run):
    Path("~a.csv").write_text(LOG.replace("obs", "obs_\x1b[2J"))
    status, out, err = run("evaluate", "~a.csv", "--gamma", 1, "--reward-bounds", "-inf", 10, "--seed", -1)
    assert status == 0, err
    shown = (
        out
        + run("inspect", "~a.csv")[1]
        + run("evaluate", "~a.csv", "--gamma", 1, "--column", "reward=zzzzzz")[2]
    )
    assert "\x1b" not in shown and shown.count("\\x1b") >= 3


def test_a_bad_action_is_named_by_its_episode(run):
    (
        Path("log.csv").write_text(LOG.replace("100,0.5,0", "100,0.5,7")),
        Path("p.py").write_text("import numpy as np\n" + RULE),
    )
    assert "actions is 7 at episode 100" in run("evaluate", "log.csv", "--gamma", 1, "--policy", "p.py:f")[2]
