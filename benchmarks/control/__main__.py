"""Which checkpoint to deploy: python -m benchmarks.control FOLDER ... [--blind] [--commit COMMIT]

Each job runs in a fresh process, with default settings. Errors, regrets and widths are shares of the spread of
the true values. `python -m benchmarks.control.generate` and `.baselines` fill a folder.
"""

import argparse
import json
import os
import subprocess
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np

from benchmarks.control.baselines import read_results, relative_error
from benchmarks.control.jobs import job_name, jobs_in
from benchmarks.timing import header, row, run_process

ROOT = Path(__file__).parents[2]
COLUMNS = "Error", "Fitted Q alone", "Regret", "Usable", "Held", "Median width", "Falsely shown"


def judged(found):
    value, lower, upper, dm, truth, noise = (
        np.array(found[key], float) for key in ("value", "lower", "upper", "dm", "truth", "truth_stderr")
    )
    spread, usable = np.ptp(truth), np.isin(found["verdict"], ["reliable", "caution"])
    # The logging policy's true value is known only within its own interval.
    false = sum(truth[k] + 2 * noise[k] < found["logged"]["lower"] for k in found["better"])
    shown_worse = np.delete(truth - 2 * noise, found["unjudged"]) if found["worse"] else np.zeros(0)
    return {
        "error": np.nanmean(np.abs(value - truth)) / spread,
        "dm": np.nanmean(np.abs(dm - truth)) / spread,
        "regret": (truth.max() - truth[found["first"]]) / spread,
        "usable": usable,
        "held": ((lower <= truth + 2 * noise) & (truth - 2 * noise <= upper))[usable],
        "width": (upper - lower)[usable] / spread,
        "false": false + (shown_worse > found["logged"]["upper"]).sum(),
    }


def cells(jobs):
    means = [f"{np.mean([job[key] for job in jobs]):.3f}" for key in ("error", "dm", "regret")]
    usable, held, width = (np.concatenate([job[key] for job in jobs]) for key in ("usable", "held", "width"))
    intervals = (f"{held.mean():.0%}", f"{np.median(width):.2f}") if len(held) else ("-", "-")
    return *means, f"{usable.mean():.0%}", *intervals, sum(job["false"] for job in jobs)


def measure(folders, words, blind, saved):
    header("Job", *COLUMNS, "Seconds", "Plain ensemble", "Plain FQE")
    everything = []
    for folder in folders:
        baselines, jobs = read_results(folder), []
        for job in jobs_in(folder):
            if not all(word in (name := job_name(*job)) for word in ("", *words)):
                continue
            seconds, _, output = run_process(
                "-m", "benchmarks.control.run", folder, *job, *["--blind"] * blind
            )
            saved[name] = found = json.loads(output)
            plain = [
                relative_error(np.array(each["values"]), np.array(found["truth"]))
                for each in baselines.get(name, {}).values()
            ]
            jobs.append(judged(found) | {"seconds": seconds, "plain": plain})
            row(name, *cells(jobs[-1:]), seconds, *(f"{x:.3f}" for x in plain))
        if jobs:
            plain = (f"{x:.3f}" for x in np.mean([job["plain"] for job in jobs], 0))
            row(f"all of {folder.name}", *cells(jobs), sum(job["seconds"] for job in jobs), *plain)
        everything += jobs
    row("all", *cells(everything))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="*", default=[], help="the jobs whose names hold all these words")
    parser.add_argument("--blind", action="store_true", help="leave the propensities out")
    parser.add_argument("--commit", help="measure that commit's package")
    parser.add_argument("--save", type=Path, help="write every job's results as JSON")
    given, saved = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as folder:
        if given.commit:
            archive = subprocess.check_output(["git", "archive", given.commit, "ope_jax"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        os.environ["PYTHONPATH"] = str(ROOT)
        with chdir(folder):  # which Python searches first
            measure(given.folders, given.only, given.blind, saved)
    if given.save:
        given.save.write_text(json.dumps(saved), "utf-8")


if __name__ == "__main__":
    main()
