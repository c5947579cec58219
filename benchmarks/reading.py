"""Reading and packing beside the parser alone, streaming's memory, and the command beside starting JAX.

python -m benchmarks.reading [--rows N] [--stream N ...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import ope_jax as ope
from benchmarks.timing import best, header, row
from ope_jax.logs.database import connect, literal

# The kernel counts a parent's memory into a child's peak, so children are started from a small launcher.
LAUNCHER = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
sys.exit(bool(status))
"""
PARSE = "import jax, duckdb, sys; jax.numpy.zeros(1).block_until_ready(); "


def write(path, rows, candidates=2, shuffled=False, text=False):
    """Episodes of 20 steps, with candidates near the logging policy."""
    i = f"(range * 2654435761 % {rows})" if shuffled else "range"
    episode, action = f"{i} // 20", "(hash(range) % 4)::INTEGER"
    if text:
        episode, action = f"'run-' || ({episode})", f"['up', 'down', 'left', 'right'][{action} + 1]"
    probs = "".join(f", round(0.2 + 0.1 * random(), 4) AS prob_{name}" for name in "abcdefgh"[:candidates])
    connect().execute(
        f"COPY (SELECT {episode} AS episode, {i} % 20 AS step, {action} AS action, "
        f"round(random(), 4) AS reward, 0.25::DOUBLE AS behavior_prob{probs} FROM range({rows})) "
        f"TO {literal(str(path))}"
    )
    return path


def process(*arguments, repeats=1):
    """The seconds and peak megabytes of a fresh Python process."""
    command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, arguments)]
    return min(tuple(map(float, subprocess.check_output(command).split())) for _ in range(repeats))


def evaluate(path, repeats=1):
    return process("-m", "ope_jax", "evaluate", path, "--gamma", "0.99", repeats=repeats)


def reading(folder, rows):
    header(f"{rows:,} rows", "DuckDB to NumPy, s", "ope.read, s", "ratio")
    for kind in ("csv", "parquet"):
        for name, how in ("in order", {}), ("text labels", {"text": True}), ("shuffled", {"shuffled": True}):
            path = write(folder / f"{name}.{kind}", rows, **how)
            _, parser = best(
                lambda path=path: connect().execute(f"FROM {literal(str(path))}").fetchnumpy(), 2
            )
            _, ours = best(lambda path=path: ope.read(path).steps.rewards, 2)
            row(f"{kind}, {name}", parser, ours, ours / parser)


def command(folder):
    header("command", "floor, s", "ours, s", "ratio")
    floor, ours = process("-c", "import jax", repeats=2)[0], process("-m", "ope_jax", "--help", repeats=2)[0]
    row("--help, against importing JAX", floor, ours, ours / floor)
    floor, ours = (
        process("-c", PARSE.replace(" duckdb,", ""), repeats=2)[0],
        evaluate(write(folder / "s.csv", 1000), 2)[0],
    )
    row("1,000 rows, against starting JAX", floor, ours, ours / floor)
    for kind in ("csv", "parquet"):
        path = folder / f"in order.{kind}"
        floor = process("-c", PARSE + "duckdb.sql('FROM ' + repr(sys.argv[1])).fetchnumpy()", path)[0]
        ours = evaluate(path)[0]
        row(f"the {kind} file, against starting JAX and parsing", floor, ours, ours / floor)


def streaming(folder, sizes):
    header("streamed steps, 8 candidates", "seconds", "peak MB")
    for rows in sizes:
        path = write(folder / "large.parquet", rows, candidates=8)
        code = "import ope_jax as ope, sys; ope.evaluate(ope.stream(sys.argv[1]), gamma=0.99)"
        seconds, megabytes = process("-c", code, path)
        row(f"{rows:,}", seconds, round(megabytes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--stream", type=int, nargs="*", default=[3_000_000, 30_000_000])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        reading(Path(folder), arguments.rows)
        command(Path(folder))
        streaming(Path(folder), arguments.stream)


if __name__ == "__main__":
    main()
