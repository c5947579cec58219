"""How often `evaluate`'s intervals miss and its decisions err, in the worst setting of each family.

To compare with an earlier version, run this folder there with --save, and name that folder here as --against.
"""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.coverage import development, held_out
from benchmarks.coverage.judging import summarise
from benchmarks.timing import header, row

PARTS = {"development": development.FAMILIES, "held out": held_out.FAMILIES}


def show(label, tasks):
    x = {name: np.concatenate([each[name] for each in tasks]) for name in tasks[0]}
    cells = [
        f"{x['usable'].mean():.0%}",
        *(f"{x[name].max():.1%}" for name in ("missed", "gain_missed", "wrong")),
    ]
    if "width" in x:
        widths = x["width"][np.isfinite(x["width"])]
        cells += [
            f"{x['missed_then'].max():.1%}, {x['wrong_then'].max():.1%}",
            f"{x['found_now'].sum() / x['found_then'].sum():.0%}" if x["found_then"].sum() >= 0.25 else "-",
            f"{widths.mean():.2f} ({widths.max():.2f})" if len(widths) else "-",
        ]
    row(label, len(x["usable"]), *cells)
    return x


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="parts of names; by default all")
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--save", type=Path, help="keep each task's results here, and reuse those found")
    parser.add_argument("--against", type=Path, help="results saved by an earlier version")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args()
    folder = arguments.save or Path(tempfile.mkdtemp())
    folder.mkdir(exist_ok=True)
    compared = ["earlier: missed, wrong", "gains kept", "width (worst)"] * bool(arguments.against)
    header("family", "settings", "usable", "missed", "gain missed", "wrongly better", *compared)
    with ProcessPoolExecutor(arguments.workers, get_context("spawn")) as pool:
        jobs = {
            (part, family.__name__.replace("_", " ")): [
                pool.submit(summarise, family, number, arguments.logs, folder, arguments.against)
                for number in range(count)
            ]
            for part, families in PARTS.items()
            for family, count in families.items()
            if any(word in family.__name__ for word in arguments.families or [""])
        }
        for (_, name), tasks in jobs.items():
            show(name, [each.result() for each in tasks])
    for part in (*dict.fromkeys(part for part, _ in jobs), None):
        tasks = [each.result() for key, tasks in jobs.items() for each in tasks if part in (key[0], None)]
        every = show(f"**{part or 'all'}**", tasks)
    print(
        f"\nAt worst, the best of those judged was not a contender in {every['dropped'].max():.1%} of logs,"
    )
    print(f"and guaranteed bounds missed in {every['unbounded'].max():.1%}.")


if __name__ == "__main__":
    main()
