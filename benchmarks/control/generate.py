"""Train checkpoints on each task, and write them with their true values and two logs.

    python -m benchmarks.control.generate FOLDER [--tasks breakout acrobot chain cheetah] [--seed 0]

TASK_policies.npz holds twelve checkpoints on axis 0. TASK_log_medium.npz holds 300 episodes, end to end, of a
middle checkpoint exploring, and TASK_log_replay.npz 25 of each checkpoint. Actions are logged unclipped.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.control.checkpoints import checkpoint_at
from benchmarks.control.jobs import log_path, policies_path
from benchmarks.control.tasks import TASKS
from benchmarks.control.truth import CHECKPOINTS, chosen_updates, real_steps, true_values

EPISODES, MIDDLE = 300, 5


def logged(task, checkpoints, source, kind, count, key):
    """The arrays of a log file, for `count` episodes of checkpoint number `source`."""
    steps = jax.device_get(task.play(checkpoint_at(checkpoints, source), kind, count, key))
    real = real_steps(steps).T
    lengths = real.sum(1, dtype=np.int32)
    last = lengths - 1, np.arange(count)
    by_step = ("observations", "actions", "rewards", "behavior_logp")
    return {name: getattr(steps, name).swapaxes(0, 1)[real] for name in by_step} | {
        "lengths": lengths,
        "terminated": steps.terminated[last],
        "final_observations": steps.next_observations[last],
        "source": np.full(count, source, np.int32),
    }


def replay_log(task, checkpoints, key):
    parts = [
        logged(task, checkpoints, source, "stochastic", EPISODES // CHECKPOINTS, source_key)
        for source, source_key in enumerate(jax.random.split(key, CHECKPOINTS))
    ]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def generate(folder, name, seed):
    task = TASKS[name]()
    train_key, survey_key, truth_key, medium_key, replay_key = jax.random.split(jax.random.key(seed), 5)
    history = jax.device_get(task.train(train_key))
    updates = chosen_updates(task, history, survey_key)
    checkpoints = checkpoint_at(history, updates)
    truth = true_values(task, checkpoints, truth_key)
    medium = logged(task, checkpoints, MIDDLE, "exploring", EPISODES, medium_key)
    np.savez_compressed(log_path(folder, name, "medium"), **medium)
    np.savez_compressed(log_path(folder, name, "replay"), **replay_log(task, checkpoints, replay_key))
    np.savez_compressed(policies_path(folder, name), update=updates, **checkpoints, **truth)
    return truth


def describe(values, stderrs):
    listed = " ".join(f"{value:.2f}" for value in values)
    return f"{listed}; standard errors up to {stderrs.max() / np.ptp(values):.1%} of the spread"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    for name in args.tasks:
        start = time.perf_counter()
        truth = generate(args.folder, name, args.seed)
        print(f"{name}: {time.perf_counter() - start:.0f} s")
        for array in ("true_stoch", "true_det"):
            print(f"  {array}: {describe(truth[array], truth[f'{array}_se'])}", flush=True)


if __name__ == "__main__":
    main()
