"""`estimate` beside the plain `jit(vmap(cumsum))`. Shapes may be given, as in 32x10000x100."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import ope_jax as ope
from benchmarks.timing import best, header, once, row

GAMMA = 0.99
SEVEN = ("is", "wis", "pdis", "wpdis", "dm", "dr", "wdr")
GRID = [
    (32, 10_000, 100),
    (29, 12_007, 90),
    (300, 2_003, 47),
    (256, 4_096, 16),
    (401, 3_001, 20),
    (32, 1_000, 1_000),
    (17, 1_009, 1_013),
]
# Where the kernel gains least: very narrow rows, few candidates on a large log, one step, a tiny job.
EDGES = [(500, 5_003, 10), (8, 2_000, 1_000), (4, 100_003, 60), (64, 100_003, 1), (8, 500, 20)]
SHORT = [(5, 1_000_003, 1), (40, 50_021, 2), (23, 80_000, 3), (100, 10_007, 5), (9, 40_009, 17)]


def make_log(count, episodes, horizon, seed=0):
    """Float32 NumPy inputs. Lengths run from half the horizon to all of it."""
    rng = np.random.default_rng(seed)

    def normal(*lead):
        return rng.standard_normal((*lead, episodes, horizon), np.float32)

    spread = np.float32(1 / np.sqrt(horizon))
    mu = np.log(rng.uniform(0.1, 0.4, (episodes, horizon))).astype(np.float32)
    lengths = rng.integers(horizon // 2 + 1, horizon + 1, episodes, np.int32)
    scores = ope.Scores(mu + spread * normal(count) - spread**2 / 2, normal(count), normal(count))
    return ope.Episodes(1 + normal(), lengths, mu), scores


def plain_values(xp, rewards, lengths, mu, logp, q, v):
    """The seven values of one candidate, as one would first write them: no errors, no verdicts."""
    steps = xp.arange(rewards.shape[1])
    real, discounts = steps < lengths[:, None], GAMMA**steps
    log_w = xp.cumsum(xp.where(real, logp - mu, 0), 1)
    w, share = xp.exp(log_w), xp.exp(log_w - xp.amax(log_w, 0))
    share = share / share.sum(0)
    r, v = xp.where(real, rewards, 0), xp.where(real, v, 0)
    delta = xp.where(real, r + GAMMA * xp.concatenate([v[:, 1:], 0 * v[:, :1]], 1) - q, 0) * discounts
    r = r * discounts
    returns, dm = r.sum(1), v[:, 0].mean()
    weighted = (
        (w[:, -1] * returns).mean(),
        (share[:, -1] * returns).sum(),
        (w * r).sum(1).mean(),
        (share * r).sum(),
    )
    return xp.stack([*weighted, dm, dm + (w * delta).sum(1).mean(), dm + (share * delta).sum()])


@jax.jit
def plain(episodes, scores):
    log = episodes.rewards, episodes.lengths, episodes.behavior_logp
    return jax.vmap(lambda *one: plain_values(jnp, *log, *one))(scores.logp, scores.q, scores.v)


def stacked(estimates):
    return np.stack([estimates.value[name] for name in SEVEN], 1)


def compare(shape):
    log = jax.device_put(make_log(*shape))
    calls = partial(ope.estimate, *log, gamma=GAMMA), partial(plain, *log)
    cold = once(calls[0])[0]
    np.testing.assert_allclose(stacked(calls[0]()), calls[1](), rtol=1e-3, atol=1e-3)
    # In turns, since the machine's speed drifts.
    ours, theirs = np.min([[best(call, 2)[1] for call in calls] for _ in range(3)], 0)
    row(" x ".join(f"{n:,}" for n in shape), 1e3 * theirs, 1e3 * ours, f"{theirs / ours:.1f}x", cold - ours)


if __name__ == "__main__":
    header("K x N x H", "plain, ms", "`estimate`, ms", "ratio", "compile, s")
    for shape in [tuple(map(int, word.split("x"))) for word in sys.argv[1:]] or GRID + EDGES + SHORT:
        compare(shape)
