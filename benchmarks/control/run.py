"""One job through `evaluate`, printed as JSON: python -m benchmarks.control.run FOLDER TASK LOG KIND [--blind]"""

import json
import sys
from dataclasses import replace

import ope_jax as ope
from benchmarks.control.jobs import GAMMA, load_job

KEPT = ("value", "lower", "upper", "verdict", "estimator")


def outcome(job, blind=False, **options):
    """What the report says, beside the truth. `blind` leaves the propensities out."""
    episodes = replace(job.episodes, behavior_logp=None) if blind else job.episodes
    names = [str(k) for k in range(len(job.truth))]
    report = ope.evaluate(episodes, job.policies, gamma=GAMMA, names=names, **options).to_dict()
    candidates, selection = report["candidates"], report["selection"]
    numbered = [c for c in candidates if c["value"] is not None]
    ranking = selection.get("ranking") or [c["name"] for c in sorted(numbered, key=lambda c: -c["value"])]
    return {
        **{key: [c[key] for c in candidates] for key in KEPT},
        "dm": [c["estimates"].get("dm", {}).get("value") for c in candidates],
        "gains": [c["gain"] for c in candidates],
        "first": int(ranking[0]),
        "better": list(map(int, selection["better_than_logged"])),
        "worse": "Shown worse" in selection["decision"],
        "unjudged": list(map(int, selection["unjudged"])),
        "logged": report["logged"],
        "models": {key: x for key, x in report["models"].items() if key != "convergence"},
        "usual": [
            {name: [e[key] for key in KEPT[:4]] for name, e in c["estimates"].items()} for c in candidates
        ],
        "truth": job.truth.tolist(),
        "truth_stderr": job.truth_stderr.tolist(),
    }


if __name__ == "__main__":
    print(json.dumps(outcome(load_job(*sys.argv[1:5]), "--blind" in sys.argv)))
