"""What evaluating 8 candidates every tenth update adds to PPO on CartPole (examples/ppo_cartpole.py).

python -m benchmarks.training_loop
"""

import time

import jax
import numpy as np

from benchmarks.timing import header, once, row
from examples.ppo_cartpole import Config, train

ROUNDS = 4


def main():
    key = jax.random.key(0)
    configs = {"training alone": Config(evaluate_every=0), "with evaluation": Config(evaluate_every=10)}
    compiling, wall, cpu = {}, {name: [] for name in configs}, {name: [] for name in configs}
    programs = {}
    for name, config in configs.items():
        start = time.perf_counter()
        programs[name] = train.lower(key, config).compile()
        compiling[name] = time.perf_counter() - start
    actors = {}
    for _ in range(ROUNDS):  # in turn, so that a drift in the machine's speed hits both
        for name, program in programs.items():
            start = time.process_time()
            seconds, (actors[name], _) = once(lambda program=program: program(key))
            wall[name].append(seconds)
            cpu[name].append(time.process_time() - start)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=0.05), *actors.values())

    header(f"{Config().updates} updates", "compile, s", "run, s", "CPU, s")
    for name in configs:
        row(name, compiling[name], min(wall[name]), min(cpu[name]))
    added = [min(times["with evaluation"]) / min(times["training alone"]) - 1 for times in (wall, cpu)]
    row(
        "added",
        f"{compiling['with evaluation'] - compiling['training alone']:.3g}",
        *(f"{x:.1%}" for x in added),
    )


if __name__ == "__main__":
    main()
