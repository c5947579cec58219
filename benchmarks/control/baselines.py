"""Run two plain, untuned baselines that use no propensities on every job in a folder.

    python -m benchmarks.control.baselines FOLDER

FOLDER/baselines.json maps "task/log/kind", then the baseline's name, to its `values` and its `seconds`,
compilation included. Jobs that are already there are not run again.
"""

import argparse
import json
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.control.ensemble import ensemble_values
from benchmarks.control.jobs import job_name, jobs_in, load_job
from benchmarks.control.plain_fqe import plain_fqe_values

BASELINES = {"ensemble": ensemble_values, "plain_fqe": plain_fqe_values}


def results_path(folder):
    return Path(folder) / "baselines.json"


def read_results(folder):
    path = results_path(folder)
    return json.loads(path.read_text()) if path.exists() else {}


def write_results(folder, results):
    # By renaming, so that an interrupted run leaves the finished jobs readable.
    draft = results_path(folder).with_suffix(".part")
    draft.write_text(json.dumps(results, indent=1))
    draft.replace(results_path(folder))


def timed(baseline, job):
    jax.clear_caches()  # so that a job's time does not depend on which ran before it
    start = time.perf_counter()
    values = baseline(job).tolist()
    return {"values": values, "seconds": round(time.perf_counter() - start, 1)}


def relative_error(values, truth):
    """The mean absolute error, as a share of the spread of true values."""
    return np.abs(np.asarray(values) - truth).mean() / np.ptp(truth)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    triples, results = jobs_in(folder), read_results(folder)
    if not triples:
        parser.error(f"{folder} holds no tasks. Write some with benchmarks.control.generate.")
    for triple in triples:
        job, name = load_job(folder, *triple), job_name(*triple)
        if name not in results:
            results[name] = {label: timed(baseline, job) for label, baseline in BASELINES.items()}
            write_results(folder, results)
        cells = [
            f"{label} {relative_error(result['values'], job.truth):.3f} ({result['seconds']:.0f} s)"
            for label, result in results[name].items()
        ]
        print(f"{name:32}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
