"""A job is one log, twelve candidates of one kind, and their true values, read from a folder of tasks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import ope_jax as ope
from benchmarks.control.checkpoints import network_arrays, outputs

GAMMA = 0.99
LOGS = ("medium", "replay")
TRUTH_OF_KIND = {"stochastic": "true_stoch", "deterministic": "true_det"}
# Actions are logged unclipped, and the files do not say where the task clips them.
ACTION_BOUNDS = {"pendulum": 2.0, "hopper": 1.0, "chain": 1.0, "cheetah": 1.0}


class Job(NamedTuple):
    task: str
    log: str
    kind: str  # "stochastic" or "deterministic"
    episodes: ope.Episodes
    policies: ope.Policies
    truth: np.ndarray  # [12], at GAMMA
    truth_stderr: np.ndarray
    action_bound: float | None  # None if actions are discrete

    @property
    def name(self):
        return job_name(self.task, self.log, self.kind)


def job_name(task, log, kind):
    return f"{task}/{log}/{kind}"


def categorical(params, observations):
    return ope.Categorical(logits=outputs(params, observations))


def greedy(params, observations):
    return ope.Greedy(outputs(params, observations))


def gaussian(params, observations):
    return ope.Gaussian(outputs(params, observations), params["std"])


def deterministic(params, observations):
    return ope.Deterministic(outputs(params, observations))


DISCRETE = {"stochastic": categorical, "deterministic": greedy}
CONTINUOUS = {"stochastic": gaussian, "deterministic": deterministic}


def padded(steps, lengths):
    """[N, H, ...] from episodes laid end to end, with zeros after each."""
    real = np.arange(lengths.max()) < lengths[:, None]
    result = np.zeros(real.shape + steps.shape[1:], steps.dtype)
    result[real] = steps
    return result


def episodes_of(log):
    by_step = ("observations", "actions", "rewards", "behavior_logp")
    return ope.Episodes(
        **{name: padded(log[name], log["lengths"]) for name in by_step},
        lengths=log["lengths"],
        terminated=log["terminated"],
        truncated=~log["terminated"],
        final_observations=log["final_observations"],
    )


def read_arrays(path):
    with np.load(path) as file:
        return dict(file)


def policies_path(folder, task):
    return Path(folder) / f"{task}_policies.npz"


def log_path(folder, task, log):
    return Path(folder) / f"{task}_log_{log}.npz"


def load_job(folder, task, log, kind):
    arrays = read_arrays(policies_path(folder, task))
    continuous = "std" in arrays
    return Job(
        task,
        log,
        kind,
        episodes=episodes_of(read_arrays(log_path(folder, task, log))),
        policies=ope.Policies((CONTINUOUS if continuous else DISCRETE)[kind], network_arrays(arrays)),
        truth=arrays[TRUTH_OF_KIND[kind]],
        truth_stderr=arrays[f"{TRUTH_OF_KIND[kind]}_se"],
        action_bound=ACTION_BOUNDS[task] if continuous else None,
    )


def jobs_in(folder):
    """The (task, log, kind) of every job whose files are in the folder."""
    tasks = sorted(path.name.removesuffix("_policies.npz") for path in Path(folder).glob("*_policies.npz"))
    return [
        (task, log, kind)
        for task in tasks
        for log in LOGS
        if log_path(folder, task, log).exists()
        for kind in TRUTH_OF_KIND
    ]
