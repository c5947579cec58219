"""d3rlpy's FQE beside `evaluate`: python -m benchmarks.control.peer FOLDER

Only deterministic jobs, since d3rlpy values no other kind. It gets standardised observations, the step as an input,
and 30,000 updates for a candidate: 300 backups, which reach 95% of the discounted horizon. Two candidates a job are
fitted, and their time is scaled to twelve. Both sides' errors are on those two.
"""

import json
import sys
from dataclasses import replace

import numpy as np

from benchmarks.control.jobs import GAMMA, jobs_in, load_job
from benchmarks.fqe_speed import peer_curves
from benchmarks.timing import header, row, run_process
from ope_jax.core.steps import pack

UPDATES, FITTED = 30_000, [3, 9]


def theirs(job):
    steps, params = pack(job.episodes), {name: x[FITTED] for name, x in job.policies.params.items()}
    mean, std = steps.observations.mean(0), steps.observations.std(0) + 1e-6
    # Both standardisations are folded into the candidates' first layer.
    own_mean, own_std = params.get("obs_mean", 0 * mean[None]), params.get("obs_std", 1 + 0 * std[None])
    layers = {name: x for name, x in params.items() if name[0] in "Wb"}
    layers["b0"] = layers["b0"] + (((mean - own_mean) / own_std)[:, None] @ layers["W0"])[:, 0]
    layers["W0"] = (std / own_std)[..., None] * layers["W0"]
    steps = replace(steps, observations=(steps.observations - mean) / std)
    seconds, values = peer_curves(steps, layers, GAMMA, UPDATES, job.action_bound)[:, -1].T
    return seconds.mean() * len(job.truth), values


if __name__ == "__main__":
    header("job", "error", "d3rlpy's", "s", "d3rlpy, scaled, s", "ratio")
    for triple in jobs_in(sys.argv[1]):
        if triple[2] == "deterministic":
            job, (seconds, _, output) = (
                load_job(sys.argv[1], *triple),
                run_process("-m", "benchmarks.control.run", sys.argv[1], *triple),
            )
            peer_seconds, values = theirs(job)
            both = np.array(json.loads(output)["value"])[FITTED], values
            errors = np.abs(both - job.truth[FITTED]).mean(1) / np.ptp(job.truth)
            row(job.name, *errors, seconds, peer_seconds, f"{peer_seconds / seconds:.0f}x")
