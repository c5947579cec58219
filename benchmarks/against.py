"""This checkout beside another commit, in one process: the times of the same jobs, or their reports.

python -m benchmarks.against COMMIT [WORD ...]     the jobs whose names hold all the words
python -m benchmarks.against COMMIT --reports      exits 1 if a seeded report differs
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import features, kernel, reports
from benchmarks.timing import header, once, row

ROOT = Path(__file__).parents[1]
LARGE = 32, 10_000, 100
JOBS = {
    **{f"kernel: {' x '.join(map(str, s))}": partial(features.pure, s) for s in kernel.GRID + kernel.EDGES},
    **{name: partial(make, features.USUAL) for name, make in features.FEATURES.items()},
    **{
        f"large {name}": partial(features.FEATURES[name], LARGE)
        for name in ("evaluate: Scores", "evaluate: Tabular", "evaluate: Q in a table", "read: parquet")
    },
}
SECONDS, REPEATS = 6, (3, 41)  # for a job


def as_of(commit, folder):
    """This module, bound to that commit's package. Both are copied into `folder` under other names."""
    archive = subprocess.check_output(["git", "archive", commit, "ope_jax"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    (folder / "ope_jax").rename(folder / "then_ope_jax")
    shutil.copytree(ROOT / "benchmarks", folder / "then_benchmarks")
    for path in (*folder.rglob("*.py"), *folder.rglob("*.pyi")):
        path.write_text(re.sub(r"\b(ope_jax|benchmarks)\b", r"then_\1", path.read_text("utf-8")), "utf-8")
    sys.path.append(str(folder))
    os.environ["PYTHONPATH"] = str(folder)  # for the command
    return import_module("then_benchmarks.against")


def compare_times(commit, then, words):
    header("job", f"{commit}, ms", "now, ms", "ratio", f"first call: {commit}, s", "now, s")
    for name in JOBS:
        if all(word in name for word in words):
            calls = then.JOBS[name](), JOBS[name]()
            cold, times = [once(call)[0] for call in calls], []
            while len(times) < REPEATS[0] or (len(times) < REPEATS[1] and np.sum(times) < SECONDS):
                times.append([once(call)[0] for call in calls])
            # The machine's speed drifts, so the ratio is the median over neighbouring pairs.
            theirs, ours = 1e3 * np.array(times).T
            row(name, np.median(theirs), np.median(ours), f"{np.median(ours / theirs):.2f}x", *cold)


def compare_reports(then, words):
    header("job", "entries that differ", "the first")
    changed = False
    for name, job in reports.JOBS.items():
        if all(word in name for word in words):
            found = list(reports.differences(then.reports.JOBS[name](), job()))
            row(name, len(found), "".join(found[:1]))
            changed |= bool(found)
    return changed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("commit")
    parser.add_argument("words", nargs="*")
    parser.add_argument("--reports", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        then = as_of(given.commit, Path(folder))
        return (
            compare_reports(then, given.words)
            if given.reports
            else compare_times(given.commit, then, given.words)
        )


if __name__ == "__main__":
    sys.exit(main())
