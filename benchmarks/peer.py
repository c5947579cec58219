"""The seven estimates and their bootstrap beside SCOPE-RL, whose Python is named by OPE_JAX_PEER_PYTHON.

SCOPE-RL takes one candidate a call, so one is timed and the time multiplied by their number.
"""

import json
import os
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

import ope_jax as ope
from benchmarks.kernel import GAMMA, SEVEN
from benchmarks.timing import best, header, peak_megabytes, row
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy

COUNT, EPISODES, HORIZON = 32, 10_000, 100


def run_peer(episodes, policy, q):
    states = episodes.observations.ravel()
    with tempfile.TemporaryDirectory() as folder:
        np.savez(
            path := Path(folder, "inputs.npz"),
            step_per_trajectory=HORIZON,
            action=episodes.actions.ravel().astype(int),
            reward=episodes.rewards.ravel(),
            pscore=np.exp(episodes.behavior_logp).ravel(),
            evaluation_policy_action_dist=policy[states],
            state_action_value_prediction=q[np.arange(HORIZON), episodes.observations].reshape(
                len(states), -1
            ),
            gamma=GAMMA,
        )
        command = [os.environ["OPE_JAX_PEER_PYTHON"], Path(__file__).with_name("peer_worker.py"), path]
        return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])


def main():
    world = random_mdp(0, actions=4, horizon=HORIZON)
    behavior = random_policy(world, 1, 0.5)
    policies = mixtures(behavior, random_policy(world, 2), np.linspace(0.1, 0.01, COUNT))
    episodes = replace(world.sample(behavior, EPISODES, 0), terminated=None, truncated=None)
    q, at = 0.9 * world.q_values(policies, GAMMA), (slice(None), np.arange(HORIZON), episodes.observations)
    peer = run_peer(episodes, policies[0], q[0])
    scores = ope.score(episodes, ope.Tabular(policies))
    scores = replace(scores, q=q[*at, episodes.actions], v=(policies[:, None] * q).sum(-1)[at])
    scores = jax.tree.map(lambda x: np.ascontiguousarray(x, np.float32), scores)
    on_device = jax.device_put((episodes, scores))

    header("32 x 10,000 x 100", "SCOPE-RL, s", "ope_jax, s", "ratio", "first call, s")
    for label, theirs, call in [
        ("seven estimates", peer["seconds"], lambda: ope.estimate(*on_device, gamma=GAMMA)),
        (
            "with 1,000 resamples",
            peer["bootstrap"],
            lambda: str(ope.evaluate(episodes, scores, gamma=GAMMA, bootstrap=1000)),
        ),
    ]:
        before = peak_megabytes()
        cold, seconds = best(call)
        row(label, COUNT * theirs, seconds, f"{COUNT * theirs / seconds:.0f}x", cold)
    ours = ope.estimate(*on_device, gamma=GAMMA).value
    gap = max(abs(float(ours[name][0]) / peer["values"][name] - 1) for name in SEVEN)
    assert gap < 1e-4, gap
    print(
        f"\nValues differ by {gap:.1g}, relative. Resampling raised peak memory by {peak_megabytes() - before:.0f} MB."
    )


if __name__ == "__main__":
    main()
