"""Improve a policy from a fixed log, by gradient ascent on the lower end of its interval.

A bound that has been climbed no longer holds on the episodes it was climbed on. So half of the log is held
out, and only that half judges the result. The world is tabular, which gives exact values to compare with.

    python -m examples.improve_policy
"""

from functools import partial

import jax
import numpy as np
import optax

import ope_jax as ope
from ope_jax.worlds.catalog import random_mdp, random_policy

GAMMA = 0.95
OPTIMISER = optax.adam(0.05)


def logits_of(table, observations):
    return table[observations]


def lower_bound(table, episodes):
    scores = ope.score(episodes, ope.Policies(logits_of, table[None]))
    return ope.estimate(episodes, scores, gamma=GAMMA, estimators=["wpdis"]).lower["wpdis"][0]


@partial(jax.jit, static_argnums=2)
def climb(table, episodes, steps):
    """The table of logits before each step, and its bound."""

    def step(carry, _):
        table, optimiser = carry
        bound, gradient = jax.value_and_grad(lower_bound)(table, episodes)
        change, optimiser = OPTIMISER.update(-gradient, optimiser)
        return (optax.apply_updates(table, change), optimiser), (table, bound)

    return jax.lax.scan(step, (table, OPTIMISER.init(table)), length=steps)[1]


def main(count=8000, steps=25, seed=0):
    world = random_mdp(seed=1, states=8, actions=3, horizon=6, stop=0.05)
    behavior = random_policy(world, seed=2, sharpness=0.5)
    log = world.sample(behavior, count, seed)
    training, held_out = (jax.tree.map(lambda x, half=half: x[half::2], log) for half in (0, 1))

    tables, bounds = jax.device_get(climb(np.log(behavior), training, steps + 1))
    policies = np.asarray(jax.nn.softmax(tables))
    exact = world.values(policies, GAMMA)
    print("step  training bound  exact value")
    for step in range(0, steps + 1, 5):
        print(f"{step:4d} {bounds[step]:15.3f} {exact[step]:12.3f}")

    print("\nOn the held-out episodes:\n")
    report = ope.evaluate(
        held_out, ope.Tabular(policies[[0, -1]]), gamma=GAMMA, names=["start", "improved"], q=None
    )
    print(report.table(truth=exact[[0, -1]]))
    return report, exact


if __name__ == "__main__":
    main()
