"""Memory and time to score 256 two-layer checkpoints on a million steps: python -m benchmarks.policies [MODE]

The modes are `score` (the default), `evaluate` (with no model) and `fitted` (`evaluate` as it comes, which
fits Q and takes minutes). Peak memory is that of the whole process, so each mode is a run of its own.
"""

import argparse

import jax.numpy as jnp
import numpy as np

import ope_jax as ope
from benchmarks.timing import header, once, peak_megabytes, row

HORIZON, INPUTS, WIDTH, ACTIONS = 100, 8, 64, 4


def network(layers, x):
    for weights in layers[:-1]:
        x = jnp.maximum(x @ weights, 0)
    return x @ layers[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", nargs="?", default="score", choices=["score", "evaluate", "fitted"])
    parser.add_argument("--candidates", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10**6)
    args = parser.parse_args()
    rng, shape = np.random.default_rng(0), (args.steps // HORIZON, HORIZON)
    episodes = ope.Episodes(
        rewards=rng.random(shape, np.float32),
        lengths=np.full(shape[0], HORIZON),
        behavior_logp=np.full(shape, -np.log(ACTIONS), np.float32),
        actions=rng.integers(ACTIONS, size=shape, dtype=np.int32),
        observations=rng.standard_normal((*shape, INPUTS), np.float32),
    )
    sizes = [(INPUTS, WIDTH), (WIDTH, WIDTH), (WIDTH, ACTIONS)]
    layers = [0.1 * rng.standard_normal((args.candidates, *size), np.float32) for size in sizes]
    policies = ope.Policies(network, layers)
    if args.mode == "score":
        seconds, _ = once(lambda: ope.score(episodes, policies))
    else:
        q = "auto" if args.mode == "fitted" else None
        seconds, _ = once(lambda: ope.evaluate(episodes, policies, gamma=0.99, q=q))
    header("Mode", "Candidates", "Steps", "Seconds", "Peak MB")
    row(args.mode, args.candidates, f"{args.steps:,}", seconds, round(peak_megabytes()))


if __name__ == "__main__":
    main()
