"""A small random table, and float64 loops that say what it holds."""

import jax
import numpy as np

CSV = """\
episode,step,action,reward,behavior_prob,prob_new
1,0,left,1.5,0.5,0.75
1,1,right,0.25,0.5,0.25
2,0,right,2.125,0.25,0.5
2,1,left,1200.5,0.75,0.5
3,0,left,-1.5,0.5,0.125
"""


def random_table(seed, episodes=30, longest=6):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, longest + 1, episodes)
    episode = np.repeat(np.arange(episodes), lengths)
    step = np.concatenate([np.arange(length) for length in lengths])
    last = step == lengths[episode] - 1
    count = len(step)
    return {
        "episode": episode,
        "step": step,
        "action": rng.choice(["up", "down", "stay"], count).astype(object),
        "reward": rng.normal(size=count),
        "behavior_prob": rng.uniform(0.1, 1, count),
        "prob_a": rng.uniform(0, 1, count),
        "logp_b": -rng.exponential(size=count),
        "obs_size": rng.normal(size=count),
        "obs_colour": rng.choice(["red", "green", "blue"], count, p=[0.9, 0.08, 0.02]).astype(object),
        "terminated": last & (episode % 3 == 0),
        "truncated": last & (episode % 3 == 1),
        "row_weight": 1.0 + episode % 4,
        "cluster": np.array([f"user {i % 7}" for i in episode], object),
    }


def padded_log(table, index):
    return {name: column[index] for name, column in table.items()}


def per_episode(log, candidate=0):
    """Each episode's weight, return and per-decision sum, undiscounted."""
    steps, offered = log.steps, log.step_candidates
    if hasattr(offered, "probs"):
        prob = offered.probs[candidate, np.arange(len(steps.rewards)), steps.actions]
    else:
        prob = np.exp(offered.logp[candidate])
    found = []
    for start, length in zip(steps.starts, steps.lengths, strict=True):
        weight, total, decided = 1.0, 0.0, 0.0
        for i in range(start, start + length):
            weight *= prob[i] / np.exp(steps.behavior_logp[i])
            total, decided = total + steps.rewards[i], decided + weight * steps.rewards[i]
        found.append((weight, total, decided))
    return np.array(found).T


def figures(log, candidate=0):
    weights, returns, decided = per_episode(log, candidate)
    return {
        "is": np.mean(weights * returns),
        "wis": np.sum(weights * returns) / weights.sum(),
        "pdis": decided.mean(),
        "ess": weights.sum() ** 2 / np.sum(weights**2),
    }


def contents(*logs):
    """Every array of the batches `logs`, joined."""
    fields = [
        {name: getattr(log.steps, name) for name in log.steps.__dataclass_fields__}
        | {"candidates": np.moveaxis(jax.tree.leaves(log.step_candidates)[0], 0, 1)}
        for log in logs
    ]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *fields)


def assert_same(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for name, values in expected.items():
        if values is not None and values.dtype.kind == "f":
            np.testing.assert_allclose(found[name], values, rtol=1e-12, err_msg=name)
        else:
            np.testing.assert_array_equal(found[name], values, err_msg=name)
