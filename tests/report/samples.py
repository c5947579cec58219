"""Reports that the tests share."""

from dataclasses import replace
from functools import cache

import numpy as np

import ope_jax as ope
from ope_jax.worlds.catalog import mixtures, random_mdp, random_policy

WORLD = random_mdp(0, horizon=5, stop=0.05)
BEHAVIOR = random_policy(WORLD, 1, 0.5)
GOOD = np.eye(3)[WORLD.q_values(BEHAVIOR[None], 0.9)[0, 0].argmax(1)]
AWKWARD = [
    "</style><script>document.title = 1</script>",
    '"><img src=x onerror=alert(1)>',
    r"$\frac{a$ & $b$",
    "_hidden",
    "W" * 3000,
    "日本語 \u202e\x00\ud800",
]


def evaluate(shares, episodes=800, changes=None, **options):
    log = replace(WORLD.sample(BEHAVIOR, episodes, 0), **changes or {})
    return ope.evaluate(log, ope.Tabular(mixtures(BEHAVIOR, GOOD, shares)), gamma=0.9, **options)


def _without_overlap():
    scores = ope.Scores(np.full((2, 50, 2), -np.inf))
    rewards = np.random.default_rng(0).normal(size=(50, 2))
    return ope.evaluate(ope.Episodes(rewards, np.full(50, 2), np.full((50, 2), -0.7)), scores, gamma=1)


def _extreme(scale):
    """Weights that overflow and vanish, on rewards of any size."""
    rng = np.random.default_rng(0)
    episodes = ope.Episodes(scale * rng.normal(size=(40, 60)), np.full(40, 60), np.full((40, 60), -20.0))
    return ope.evaluate(
        episodes, ope.Scores(rng.uniform(-1, 0, (3, 40, 60)) - [[[0]], [[19.5]], [[40]]]), gamma=1
    )


def _continuing():
    rng = np.random.default_rng(0)
    q, v = rng.normal(size=(2, 2, 50, 1))
    logp = np.full((2, 50, 1), -0.7)
    episodes = ope.Episodes(rng.normal(size=(50, 1)), np.ones(50, int), logp[0])
    return ope.evaluate(episodes, ope.Scores(logp, q=q, v=v, v_end=v[..., 0]), gamma=0.9)


MAKERS = {
    "three": lambda: evaluate(
        [0.1, 1, 0.3], names=["small", "greedy", "medium"], reward_bounds=(-2, 3), bootstrap=50
    ),
    "many": lambda: evaluate(np.linspace(0, 1, 500), 200),
    "awkward": lambda: evaluate(np.linspace(0.1, 0.3, 6), names=AWKWARD, q=None),
    "one episode": lambda: evaluate([0.1, 1], 1),
    "no overlap": _without_overlap,
    "extreme": lambda: _extreme(1e20),
    "constant": lambda: _extreme(0),
    "continuing": _continuing,
    "no weights": lambda: ope.Report(replace(report("three").evidence, sample=None, weights={})),
}


@cache
def report(name):
    return MAKERS[name]()
