"""Time to fit Q for 16 deterministic candidates: python -m benchmarks.fqe_speed

Each of our runs is a fresh process, so it includes compiling, and loading flax and optax.
OPE_JAX_PEER_PYTHON, a Python that has d3rlpy, adds d3rlpy's FQE on the same log, for a few of the candidates
and scaled to 16. It is given the step as an input and the time limit as an end, so that it estimates the same
value. It is stopped with hindsight, once its error stays as low as ours or as its own last one: a value that
only passes through the truth has not arrived.
"""

import argparse
import multiprocessing
import os
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import ope_jax as ope
from benchmarks.fqe_worlds import COUNT, deterministic
from benchmarks.timing import header, once, row
from ope_jax.core.steps import pack

SEED = 100
REPORT_EVERY = 500


def ours(count, whole):
    """Seconds when cold and when warm, and the direct method's values."""
    problem = deterministic(SEED)
    policies = ope.Policies(problem.candidates.apply, problem.candidates.params[-count:])

    def run():
        if not whole:
            return ope.fit_q(problem.episodes, policies, gamma=problem.gamma).values
        report = ope.evaluate(problem.episodes, policies, gamma=problem.gamma, progress=False)
        return np.array([each["estimates"]["dm"]["value"] for each in report.to_dict()["candidates"]])

    cold, values = once(run)
    return cold, once(run)[0], values


def in_fresh_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(ours, *args).result()


def peer_curves(steps, layers, gamma, updates, bound=None):
    """[candidate, report, (seconds, value)] for tanh networks, whose `layers` are W0, b0, W1, ... [K, ...]."""
    time_features = (steps.step / steps.lengths.max()).astype(np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/log.npz"
        np.savez(
            path,
            observations=np.column_stack([steps.observations, time_features]),
            actions=steps.actions.clip(-bound, bound) if bound else steps.actions,
            rewards=steps.rewards.astype(np.float32),
            ends=steps.step == steps.lengths[steps.episode] - 1,
            gamma=gamma,
            bound=bound or 0,
            **layers | {"W0": np.pad(layers["W0"], ((0, 0), (0, 1), (0, 0)))},
        )
        script = Path(__file__).with_name("fqe_peer.py")
        command = [os.environ["OPE_JAX_PEER_PYTHON"], script, path, str(updates), str(REPORT_EVERY)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return np.load(path + ".npy")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-fits", type=int, default=2)
    parser.add_argument("--peer-updates", type=int, default=16_000)
    args = parser.parse_args()
    problem = deterministic(SEED)
    which = ((np.arange(args.peer_fits) + 0.5) * COUNT / args.peer_fits).astype(int)

    def error(values, which=slice(None)):
        return np.abs(values - problem.truth[which]).mean(-1) / np.ptp(problem.truth)

    header("Fit", "Seconds", "Again, compiled", "Error", f"Error on candidates {which.tolist()}")
    row("`fit_q`, 1 candidate", *in_fresh_process(1, False)[:2], "", "")
    seconds = {}
    for name in ("evaluate", "fit_q"):
        seconds[name], warm, values = in_fresh_process(COUNT, name == "evaluate")
        bar = error(values[which], which)
        row(f"`{name}`, {COUNT} candidates", seconds[name], warm, f"{error(values):.1%}", f"{bar:.1%}")
    if "OPE_JAX_PEER_PYTHON" not in os.environ:
        return
    weights = problem.candidates.params[which]
    layers = {"W0": weights, "b0": 0 * weights[:, 0]}
    curves = peer_curves(pack(problem.episodes), layers, problem.gamma, args.peer_updates)
    errors = error(curves[..., 1].T, which)
    worst_later = np.maximum.accumulate(errors[::-1])[::-1]
    stop = int(np.argmax(worst_later <= max(bar, errors[-1])))
    total = COUNT * curves[:, stop, 0].mean()
    label = f"d3rlpy, {(stop + 1) * REPORT_EVERY:,} updates, {len(which)} fits scaled to {COUNT}"
    row(label, f"{total:.0f}", "", "", f"{errors[stop]:.1%}")
    print("\n" + "; ".join(f"`{name}` is {total / spent:.0f}x faster" for name, spent in seconds.items()))
    print(f"d3rlpy's error every {REPORT_EVERY} updates:", " ".join(f"{x:.1%}" for x in errors))


if __name__ == "__main__":
    main()
