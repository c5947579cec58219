"""Each interface beside the least that it could cost."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import ope_jax as ope
from benchmarks.kernel import GAMMA, make_log
from benchmarks.tables import write_table
from benchmarks.timing import best, header, row, run_process
from ope_jax.inference.selection import Selection
from ope_jax.report.decision import selection_summary
from ope_jax.worlds.catalog import icu_sepsis, mixtures

START_JAX = "import jax; jax.numpy.zeros(1).block_until_ready()"
PARSE = "; import sys, duckdb; duckdb.execute('FROM query_table(?)', [sys.argv[1]]).fetchnumpy()"


def show(label, seconds, floor_label, floor, cold=""):
    row(label, 1e3 * seconds, floor_label, 1e3 * floor, f"{seconds / floor:.2f}x", cold)


def kernel_seconds(*log):
    on_device = jax.device_put(log)
    return best(lambda: ope.estimate(*on_device, gamma=GAMMA))[1]


def against_kernel(label, episodes, scores, floor_label="`estimate`"):
    floor = kernel_seconds(episodes, scores)
    cold, warm = best(lambda: str(ope.evaluate(episodes, scores, gamma=GAMMA)), 7)
    show(f"`evaluate`, {label}", warm, floor_label, floor, cold)


def sepsis(count=20_000, candidates=32):
    world, expert, _ = icu_sepsis(Path(os.environ["OPE_JAX_DATA"], "icu_sepsis", "dynamics.npz"))
    sharper = expert**2 / (expert**2).sum(1, keepdims=True)
    policies = mixtures(expert, sharper, np.linspace(0, 0.3, candidates)).astype(np.float32)
    episodes = replace(world.sample(expert, count, 0), terminated=None, truncated=None)
    logp = ope.score(episodes, ope.Tabular(policies)).logp
    q, v = np.random.default_rng(0).random((2, *logp.shape), np.float32)
    against_kernel(
        f"ICU-Sepsis, {candidates} x {count:,}", episodes, ope.Scores(logp, q, v), "`estimate`, padded to 500"
    )


def selection(shape=(1000, 3000, 30)):
    log = make_log(*shape)
    evidence = ope.evaluate(*log, gamma=GAMMA).evidence
    floor = kernel_seconds(*log)
    seconds = best(lambda: selection_summary(Selection(evidence)))[1]
    show("selection, 1,000 x 3,000 x 30", seconds, "`estimate`", floor)


def command():
    def fastest(*words):
        return min(run_process(*words)[0] for _ in range(5))

    show("`--help`", fastest("-m", "ope_jax", "--help"), "importing JAX", fastest("-c", "import jax"))
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in ("small.csv", 2000), ("large.csv", 5_000_000), ("large.parquet", 5_000_000):
            path = write_table(Path(folder, name), rows, 4)
            floor = ("starting JAX", START_JAX) if rows < 10**6 else ("that, and parsing", START_JAX + PARSE)
            seconds = fastest("-m", "ope_jax", "evaluate", path, "--gamma", GAMMA)
            show(
                f"the command, {rows:,} rows of {path.suffix[1:]}",
                seconds,
                floor[0],
                fastest("-c", floor[1], path),
            )


if __name__ == "__main__":
    header("what", "ms", "floor", "ms", "ratio", "first call, s")
    for shape in (
        (32, 10_000, 100),
        (300, 2_003, 47),
        (17, 1_009, 1_013),
        (12, 61_001, 77),
        (21, 30_011, 9),
        (16, 500_003, 1),
    ):
        against_kernel(" x ".join(f"{n:,}" for n in shape), *make_log(*shape))
    if os.environ.get("OPE_JAX_DATA"):
        sepsis()
    selection()
    command()
