"""Time and memory of the command on logs up to far beyond memory, and the cost of one very long episode."""

import tempfile
from pathlib import Path

import numpy as np

import ope_jax as ope
from benchmarks.tables import write_table
from benchmarks.timing import best, header, row, run_process
from ope_jax.candidates.scores import StepScores
from ope_jax.core.steps import Steps

STREAM = "import sys, ope_jax as ope; print(ope.evaluate(ope.stream(sys.argv[1]), gamma=0.99))"


def streaming():
    header("steps, 8 candidates", "`ope.stream`, s", "peak, MB", "the command, s", "peak, MB")
    for steps in 3_000_000, 30_000_000, 100_000_000:
        with tempfile.TemporaryDirectory() as folder:
            path = write_table(Path(folder, "log.parquet"), steps, 8)
            command = run_process("-m", "ope_jax", "evaluate", path, "--gamma", 0.99)
            row(f"{steps:,}", *run_process("-c", STREAM, path)[:2], *command[:2])


def long_episode():
    header("100,000 episodes of 5 to 15 steps, 8 candidates", "steps", "first call, s", "later calls, ms")
    rng = np.random.default_rng(0)
    short = rng.integers(5, 16, 100_000)
    for label, lengths in ("alone", short), ("and one of 20,000", np.append(short, 20_000)):
        rewards, *logp = rng.standard_normal((9, lengths.sum()), np.float32)
        log = ope.Log(Steps(rewards, lengths, 0 * rewards), StepScores(0.01 * np.stack(logp)))
        cold, warm = best(lambda log=log: str(ope.evaluate(log, gamma=0.99)))
        row(label, f"{lengths.sum():,}", cold, 1e3 * warm)


if __name__ == "__main__":
    streaming()
    long_episode()
